"""Cuts a loop's dots, so that each part can hide different memory work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, formats, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, liveness
from tilewright.dialect.analysis.dot_flow import accumulates
from tilewright.dialect.layout import Layout
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.targets.matrix import MatrixInstruction
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import position_of

_KEPT_REGISTERS = 32  # a larger operand that a loop only reuses is read again on each iteration
_LANE_BITS = 64  # along K, in one slice


@dataclass(frozen=True)
class SliceDots(Pass):
    """Halve a dot that only accumulates along K, with the reads of its operands.

    Requires staged operands. A scaled one, whose lanes divide K between them, is halved along M, as
    is one with a single instruction along K. On NVIDIA every dot is cut into the thinnest
    slices, each read before the last one's dot. So is a dot of `decode_pairs`, a block at a time,
    and each block is decoded as it is read.

        dot (move %a), (move %b), %c
        ->   dot (slice %a), (slice %b), (dot (slice %a), (slice %b), %c)
    """

    name = "slice-dots"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        for dot in list(filter(ops.is_dot, inspect.walk(function))):
            instruction = target.instruction(attributes.get(dot, "instruction"))
            is_alone = len(dot_flow.dots_in(dot.block)) == 1
            if instruction is None or instruction.asynchronous or position_of(dot):
                continue
            if not target.issue_costs:
                rewrite.rebuild(dot, _reading_ahead, instruction)
                continue
            if ops.dot.matches(dot) and any(map(dot_flow.is_decoded, list(dot.operands)[:2])):
                rewrite.rebuild(dot, _decoding_ahead)
                continue
            reads = map(inspect.producer, list(dot.operands)[:2])
            if not (is_alone and accumulates(dot) and all(_is_read(x, dot) for x in reads)):
                continue
            if ops.dot.matches(dot) and dot.operands[0].type.shape[1] % (2 * instruction.k) == 0:
                rewrite.rebuild(dot, _along_k)
            else:
                rewrite.rebuild(dot, _along_m)
        rewrite.remove_dead_code(function)


def _is_read(op: ir.Operation | None, dot: ir.Operation) -> bool:
    if op is None or not ops.move.matches(op):
        return False
    return op.block == dot.block and types.is_shared(op.operands[0].type)


def _reading_ahead(dot: ir.Operation, instruction: MatrixInstruction) -> list[ir.Value] | None:
    a, b, _, *scales = dot.operands
    step = max(instruction.k, instruction.k_lanes * _LANE_BITS // types.bits_of(a.type))
    count, spare = divmod(inspect.signature_of(dot)[3], step)
    sides = [(a, 1), (b, int(bool(scales))), *((x, 1) for x in scales)]
    read = [x for x in (a, b) if _is_read(inspect.producer(x), dot) or _is_too_large_to_keep(x)]
    if count < 2 or spare or not read or not all(_part_of(x, axis, count) for x, axis in sides):
        return None
    return _one_ahead(dot, zip(*(_parts(x, axis, count, is_read=x in read) for x, axis in sides)))


def _decoding_ahead(dot: ir.Operation) -> list[ir.Value] | None:
    a, b, _ = dot.operands
    count, sides = a.type.shape[1] // formats.BLOCK, ((a, 1), (b, 0))
    if count < 2 or not all(_part_of(x, axis, count) for x, axis in sides):
        return None
    return _one_ahead(dot, zip(*(_made_in_parts(x, axis, count, dot) for x, axis in sides)))


def _made_in_parts(tile: ir.Value, axis: int, count: int, dot: ir.Operation) -> Iterator[ir.Value]:
    """As `_parts`, but each is also decoded by itself."""
    op = inspect.producer(tile)
    if op is None or op.block != dot.block or position_of(op) or not dot_flow.is_decoded(tile):
        yield from _parts(tile, axis, count, is_read=_is_read(op, dot))
        return
    inner, part = attributes.get(op, "dims", (0, 1))[axis], _part_of(tile, axis, count)
    assert part is not None
    for operands in zip(*(_made_in_parts(x, inner, count, dot) for x in op.operands)):
        yield _like(op, operands, types.with_layout(tile.type, part))


def _one_ahead(dot: ir.Operation, slices: Iterator[tuple[ir.Value, ...]]) -> list[ir.Value]:
    total, present = dot.operands[2], next(slices)
    for following in slices:
        total, present = _like(dot, [*present[:2], total, *present[2:]]), following
    return [_like(dot, [*present[:2], total, *present[2:]])]


def _is_too_large_to_keep(tile: ir.Value) -> bool:
    op = inspect.producer(tile)
    return op is not None and _is_read(op, op) and liveness.registers([tile]) > _KEPT_REGISTERS


def _parts(tile: ir.Value, axis: int, count: int = 2, is_read: bool = False) -> Iterator[ir.Value]:
    """Each is built when it is asked for. Those of a read come straight from shared memory."""
    part = _part_of(tile, axis, count)
    assert part is not None
    source = tile.owner.operands[0] if is_read else tile
    for start in range(0, tile.type.shape[axis], part.shape[axis]):
        corner = (0, start) if axis else (start, 0)
        yield ops.slice_(source, to=types.with_layout(tile.type, part), offsets=corner)


def _part_of(tile: ir.Value, axis: int, count: int = 2) -> Layout | None:
    shape = [size // count if dim == axis else size for dim, size in enumerate(tile.type.shape)]
    return types.layout_of(tile.type).slice((0, 0), shape)


def _like(op: ir.Operation, operands: Sequence[ir.Value], to: ir.Type | None = None) -> ir.Value:
    named = {name: op.attributes[name] for name in op.attributes}
    return ir.Operation.create(op.name, [to or operands[2].type], list(operands), named).result


def _along_k(dot: ir.Operation) -> list[ir.Value] | None:
    a, b, total = dot.operands
    if _part_of(a, 1) is None or _part_of(b, 0) is None:
        return None
    for halves in zip(_parts(a, 1, is_read=True), _parts(b, 0, is_read=True)):
        total = _like(dot, [*halves, total])
    return [total]


def _along_m(dot: ir.Operation) -> list[ir.Value] | None:
    a, b, total, *scales = dot.operands
    if _part_of(total, 0) is None:
        return None
    halves = zip(_parts(a, 0, is_read=True), *(_parts(x, 0) for x in (total, *scales[:1])))
    sums = [_like(dot, [left, b, *rest, *scales[1:]]) for left, *rest in halves]
    return [ops.join(*sums, to=total.type, axis=0)]
