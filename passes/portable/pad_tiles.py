"""Rounds up the sizes of tiles that threads, or matrix instructions, could not divide."""

import math
from dataclasses import dataclass, field

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, targets, types
from tilewright.dialect.analysis import axes, indices, memory
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.errors import CompileError
from tilewright.passes.base import Pass, remark
from tilewright.passes.portable import unit_axes
from tilewright.passes.portable.padded_sizes import (
    Shapes,
    has_narrow_rows,
    is_awkward,
    needs_padding,
    padded_shapes,
    runs,
)


@dataclass(frozen=True)
class PadTiles(Pass):
    """Round awkward tile sizes up, and mask what was added.

    A layout deals out only whole factors, so two lanes would share all of a 47x78 tile, and no
    matrix instruction takes a dot of three rows. A row of 2,880 would move an element at a time.

    Such an axis is rounded up, with all those that must agree with it; for a dot, to whole
    fragments in the orientation that wastes least. Padding holds anything, and is masked only where
    it could be seen: in reductions, along a dot's K, and in stores. A reshape that would mix it
    with the elements becomes a `reflow`.

        reduce (load: 47x78)   ->   reduce (select (iota < 78), (load: 48x80), 0)
        store (dot: 3x64)      ->   scatter (dot: 8x64), (select (iota < 3), rows, -1), columns
    """

    name = "pad-tiles"
    accepts = (Level.PORTABLE,)

    target: str = targets.SM_90A.name
    # If these refuse the result, as for want of shared memory, dots keep their sizes.
    later: tuple[Pass, ...] = field(default=(), repr=False)

    def run(self, function: ir.Operation) -> None:
        target = targets.gpu_target(self.target)
        has_misfit = any(needs_padding(dot, target) for dot in _dots_in(function))
        self._pad(function, for_dots=not has_misfit or self._fits_padded(function))

    def _fits_padded(self, function: ir.Operation) -> bool:
        trial = ir.Module.create()
        copy = inspect.Op(function.clone(ir.InsertionPoint(trial.body)))
        self._pad(copy, for_dots=True)
        try:
            for each in self.later:
                each.run(copy)
        except CompileError:
            return False
        return True

    def _pad(self, function: ir.Operation, for_dots: bool) -> None:
        target = targets.gpu_target(self.target)

        def awkward_tile() -> ir.Value | None:
            results = (x for op in inspect.walk(function) for x in op.results)
            return next((x for x in results if is_awkward(types.shape_of(x.type), target)), None)

        dots = _dots_in(function) if for_dots else []
        if misfits := [dot for dot in dots if needs_padding(dot, target)]:
            unit_axes.keep(function, misfits)
        elif awkward_tile() is None and not has_narrow_rows(function, target):
            return
        padded = padded_shapes(function, target, dots)
        written = {tile: types.shape_of(tile.type) for tile in padded}
        for tile, shape in padded.items():
            tile.set_type(types.tile(shape, tile.type.element_type))
        if tile := awkward_tile():
            problem = f"threads cannot divide a {'x'.join(map(str, written[tile]))} tile"
            remark(function, inspect.Op(tile.owner), f"{problem}; use multiples of 16")
        for op in reversed(list(inspect.walk(function))):  # so each finds its written operands
            if any(padded[x] != written[x] for x in axes.tiles_of(op)):
                rewrite.rebuild(op, _hide_padding, written)


def _dots_in(function: ir.Operation) -> list[ir.Operation]:
    return list(filter(ops.is_dot, inspect.walk(function)))


def _hide_padding(op: ir.Operation, written: Shapes) -> list[ir.Value] | None:
    def fill(index: int, axis: int, number: float) -> None:
        tile = op.operands[index]
        op.operands[index] = _filled(tile, axis, written[tile][axis], number)

    if op.name == "arith.constant":
        return [constant(op.attributes["value"].get_splat_value().value, op.result.type)]
    if ops.reshape.matches(op):
        source, before, after = op.operands[0], written[op.operands[0]], written[op.result]
        if runs(before, source.type.shape) == runs(after, op.result.type.shape):
            return None
        if before == (1, 1) and after == (1,) and source.type.element_type == types.f32():
            return [ops.reduce(_filled(source, 0, 1, -0.0), axis=0, kind="sum")]
        return [ops.reflow(source, to=op.result.type, before=before, after=after)]
    elif ops.reduce.matches(op):
        fill(0, attributes.get(op, "axis"), _identity(op))
    elif ops.online_softmax.matches(op):
        fill(0, 1, -math.inf)
    elif ops.dot.matches(op):
        fill(0, 1, 0)
        fill(1, 0, 0)
    elif ops.atomic.matches(op):
        address = _masked(ops.operand(op, "indices"), written[op.result])
        return [ops.atomic(*list(op.operands)[:3], *address, kind=attributes.get(op, "kind"))]
    elif ops.load.matches(op) and _is_written(op):  # the padding may be another program's
        view, *offsets = op.operands
        address = indices.of_block(offsets, attributes.get(op, "dims"), op.result.type)
        return [ops.gather(view, *_masked(address, written[op.result]), to=op.result.type)]
    elif ops.has(op, Trait.WRITES):
        _write(op, written[op.operands[0]])
        return []
    return None


def _is_written(load: ir.Operation) -> bool:
    return memory.region_of(load) in memory.written_regions(inspect.function_of(load))


def _write(op: ir.Operation, shape: tuple[int, ...]) -> None:
    """Write only the elements within `shape`."""
    tile, view, *address = op.operands
    if ops.store.matches(op):
        address = indices.of_block(address, attributes.get(op, "dims"), tile.type)
    write = ops.TABLE[op.name] if ops.has(op, Trait.INDEXED) else ops.scatter
    write(tile, view, *_masked(address, shape))


def _masked(address: list[ir.Value], shape: tuple[int, ...]) -> list[ir.Value]:
    for axis, size in enumerate(shape):
        if size < address[0].type.shape[axis]:
            _mask(address, axis, size)
    return address


def _mask(tiles: list[ir.Value], axis: int, size: int) -> None:
    """Send the padding out of range: in a line of indices if there is one, so that `list-rows`
    can make a bounded store or a row scatter of it."""
    for place, spread in enumerate(map(inspect.producer, tiles)):
        if spread and ops.broadcast.matches(spread) and attributes.get(spread, "dims") == (axis,):
            line = _filled(spread.operands[0], 0, size, -1)
            tiles[place] = ops.broadcast(line, to=spread.result.type, dims=(axis,))
            return
    place = next((k for k, x in enumerate(tiles) if indices.scalar_in(x) is None), 0)
    tiles[place] = _filled(tiles[place], axis, size, -1)


def _filled(tile: ir.Value, axis: int, size: int, number: float) -> ir.Value:
    """With `number` beyond this size of an axis."""
    if size == tile.type.shape[axis]:
        return tile
    index = Expr(ops.iota(to=types.with_element(tile.type, types.i32()), axis=axis))
    return (index < size).select(tile, number).value


def _identity(reduce: ir.Operation) -> float:
    element, kind = types.element_of(reduce.result.type), attributes.get(reduce, "kind")
    if types.is_float(element):
        return -0.0 if kind == "sum" else math.nan  # which `max` and `min` skip
    largest = (1 << element.width - 1) - 1
    return {"sum": 0, "min": largest, "max": -largest - 1}[kind]
