"""Divides each program's rows between two neighbouring programs, which a pair of blocks runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, targets, types
from tilewright.dialect.analysis import axes, memory
from tilewright.dialect.expr import Expr, constant, value_of
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass, remark

_LARGE = 256  # rows and columns of a result that no block's registers hold
_MAKERS = "arith.constant", ops.broadcast.name, ops.iota.name, ops.load.name
_ACCESSES = ops.load.name, ops.store.name


@dataclass(frozen=True)
class HalvePrograms(Pass):
    """Give the grid a first axis of two, and each program half the rows of every dot.

    No op may mix those rows, so the two take the same path. The loads that have none of the rows
    are marked as common: a multicast can share them, or a dot that spans both blocks.

        %i = program_id %n; load %a[%m]: 256x64; load %b
        ->   %h, %i = program_id 2, %n; load %a[%m + 128 * %h]: 128x64; load %b {tile.common}
    """

    name = "halve-programs"
    accepts = (Level.PORTABLE,)

    target: str = targets.SM_90A.name
    wanted: bool | None = True  # None: large results only, where a dot can span two blocks

    def run(self, function: ir.Operation) -> None:
        target, everything = targets.gpu_target(self.target), list(inspect.walk(function))
        dots = list(filter(ops.is_dot, everything))
        is_large = target.paired_dots and any(min(x.result.type.shape) >= _LARGE for x in dots)
        is_done = any(attributes.COMMON in x.attributes for x in everything)
        is_wanted = is_large if self.wanted is None else self.wanted
        if is_done or not (is_wanted and dots and target.clusters):
            return
        classes, length = axes.classes(function), dots[0].result.type.shape[0]
        rows = classes[dots[0].result][0]
        places = {x: [k for k, y in enumerate(each) if y == rows] for x, each in classes.items()}
        places = {x: found for x, found in places.items() if found}
        if length % (step := 2 * target.matrix[0].fragment.shape[0]):
            remark(function, dots[0], f"pairs declined: the rows are no multiple of {step}")
        elif obstacle := next(_obstacles(everything, places), None):
            remark(function, obstacle[0], f"pairs declined: {obstacle[1]}")
        else:
            _halve(function, everything, {x: k for x, (k,) in places.items()}, length // 2)


def _obstacles(
    everything: list[ir.Operation], places: dict[ir.Value, list[int]]
) -> Iterator[tuple[ir.Operation, str]]:
    """`places` says which axes of which tiles are the rows."""
    accesses = Counter(map(memory.region_of, everything))
    for op in everything:
        given, made = (any(x in places for x in each) for each in (op.operands, op.results))
        if ops.worker.matches(op) or attributes.SPLIT in op.attributes:
            yield op, "the kernel divides its work among blocks in another way"
        if ops.is_dot(op) and (places.get(op.result) != [0] or op.operands[1] in places):
            yield op, "all dots must have the same rows, and as rows only"
        if memory.writes(op):
            if not given or op.results or inspect.repeats(op) or accesses[memory.region_of(op)] > 1:
                yield op, "a write must have the rows, and be the only access to its array"
        elif not (op.regions or ops.yield_.matches(op)):
            is_lost = given and not all(x in places for x in op.results)
            is_new = made and not given and op.name not in _MAKERS
            is_moved = given and op.name in (ops.take.name, ops.reflow.name)
            if is_lost or is_new or is_moved or any(places.get(x, [])[1:] for x in op.results):
                yield op, "this mixes rows"
        has_rows = op.name in _ACCESSES and (given or made)
        if has_rows and (
            ops.gathered_axis(op) is not None or ops.line_count(op) or ops.fold_of(op)
        ):
            yield op, "these rows are gathered, bounded or in runs"


def _halve(
    function: ir.Operation, everything: list[ir.Operation], places: dict[ir.Value, int], size: int
) -> None:
    grid = next(filter(ops.program_id.matches, everything), None)
    extents = set(rewrite.needed_by(grid.operands, grid.block) if grid else ())
    body = inspect.children(inspect.body(function))
    start = next(x for x in body if x not in extents)
    for op in (x for x in body[body.index(start) :] if x in extents):  # tiles may precede the grid
        op.move_before(start)
    with rewrite.before(start):
        half, *coordinates = ops.program_id(value_of(2), *(grid.operands if grid else ()))
        first = Expr(half) * size
    for tile, axis in places.items():
        shape = [size if k == axis else n for k, n in enumerate(tile.type.shape)]
        tile.set_type(types.tile(shape, tile.type.element_type))
    for op in everything:
        tile = next((x for x in axes.tiles_of(op) if x in places), None)
        if tile is None:
            if ops.load.matches(op) and types.is_tile(op.result.type):
                attributes.put(op, attributes.COMMON, True)
        elif op.name in _ACCESSES:
            index = 1 + memory.writes(op) + attributes.get(op, "dims")[places[tile]]
            with rewrite.before(op):
                op.operands[index] = (first + op.operands[index]).value
        elif op.name in ("arith.constant", ops.iota.name):
            rewrite.rebuild(op, _remade, first, places[tile])
    if grid:
        rewrite.replace(grid, coordinates)


def _remade(op: ir.Operation, first: Expr, axis: int) -> list[ir.Value] | None:
    type_ = op.result.type
    if not ops.iota.matches(op):
        return [constant(op.attributes["value"].get_splat_value().value, type_)]
    if attributes.get(op, "axis") != axis:
        return None
    return [
        (Expr(ops.iota(to=type_, axis=axis)) + ops.broadcast(first.value, to=type_, dims=())).value
    ]
