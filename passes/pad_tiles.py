"""Rounds up the sizes of tiles that threads could not divide."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.dialect.expr import Expr, constant
from tilewright.passes.base import Pass, remark
from tilewright.passes.support import rewrite

_THREADS = 128  # the fewest that a block has
_FEW_THREADS, _MANY_REGISTERS = 16, 64
_PACKED = {x.name for x in (ops.reinterpret, ops.dequantize, ops.scaled_dot)}
_EXACT = attributes.ROLE, attributes.DEPTH, attributes.WAIT, "clipped"

Shapes = dict[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class PadTiles(Pass):
    """A layout deals out only whole factors, so two lanes would share all of a 47x78 tile.

    Such sizes are rounded up, in every tile that has them. Padding holds anything, and is
    masked only where it could be seen: in reductions, along a dot's K, and in stores.

        reduce (load: 47x78)   ->   reduce (select (iota < 78), (load: 48x80), 0)
    """

    name = "pad-tiles"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        values = [x for op in everything for x in op.results]
        awkward = [x for x in values if _is_awkward(types.shape_of(x.type))]
        if not awkward:
            return
        padded = _padded_sizes({size for x in awkward for size in x.type.shape}, everything)
        values += [x for op in everything for block in inspect.blocks(op) for x in block.arguments]
        written = {x: types.shape_of(x.type) for x in values}
        for tile in (x for x in values if types.is_tile(x.type)):
            shape = [padded.get(size, size) for size in written[tile]]
            tile.set_type(types.tile(shape, tile.type.element_type))
        if tile := next((x for x in awkward if _is_awkward(x.type.shape)), None):
            problem = f"threads cannot divide a {'x'.join(map(str, written[tile]))} tile"
            remark(function, inspect.Op(tile.owner), f"{problem}; use multiples of 16")
        for op in reversed(everything):  # so that each still finds the operands that were written
            if any(types.shape_of(x.type) != written[x] for x in _tiles_of(op)):
                rewrite.rebuild(op, _hide_padding, written)


def _is_awkward(shape: Sequence[int]) -> bool:
    threads = math.gcd(math.prod(shape), _THREADS)
    return threads <= _FEW_THREADS and math.prod(shape) // threads >= _MANY_REGISTERS


def _padded_sizes(awkward: set[int], everything: list[ir.Operation]) -> dict[int, int]:
    """A tile also grows to hold its padded slices, and if it cannot, they stay as they are."""
    cuts = sorted(
        (whole, part, offset)
        for op in filter(ops.slice_.matches, everything)
        for whole, part, offset in zip(
            op.operands[0].type.shape, op.result.type.shape, attributes.get(op, "offsets")
        )
    )
    fixed = {size for op in everything for size in _fixed_sizes(op)}
    for whole, part, _ in reversed(cuts):
        if whole in fixed:
            fixed.add(part)
    padded = {size: _rounded(size) for size in awkward - fixed}
    for whole, part, offset in cuts:
        if (reach := offset + padded.get(part, part)) > padded.get(whole, whole):
            padded[whole] = _rounded(reach)
    return padded


def _rounded(size: int) -> int:
    step = min(1 << max(size.bit_length() - 3, 0), _THREADS)
    return -(-size // step) * step


def _tiles_of(op: ir.Operation) -> list[ir.Value]:
    return [x for x in (*op.operands, *op.results) if types.is_tile(x.type)]


def _fixed_sizes(op: ir.Operation) -> Iterable[int]:
    """Those on which the op's meaning or its schedule depends."""
    shapes = [x.type.shape for x in _tiles_of(op)]
    is_fixed = any(attributes.get(op, x) is not None for x in _EXACT)
    if op.name in _PACKED and not is_fixed:  # packing runs along the last axis
        sums = [op.result, op.operands[2]] if ops.scaled_dot.matches(op) else []
        return (x.type.shape[-1] for x in _tiles_of(op) if x not in sums)
    if ops.reshape.matches(op):
        is_fixed = len({tuple(size for size in shape if size > 1) for shape in shapes}) > 1
    elif op.name in (ops.load.name, ops.store.name):
        is_fixed |= ops.listed_axis(op) is not None
    return (size for shape in shapes for size in shape if is_fixed)


def _hide_padding(op: ir.Operation, written: Shapes) -> list[ir.Value] | None:
    def fill(index: int, axis: int, number: float) -> None:
        tile = op.operands[index]
        op.operands[index] = _filled(tile, {axis: written[tile][axis]}, number)

    if op.name == "arith.constant":
        return [constant(op.attributes["value"].get_splat_value().value, op.result.type)]
    if ops.reduce.matches(op):
        fill(0, attributes.get(op, "axis"), _identity(op))
    elif ops.online_softmax.matches(op):
        fill(0, 1, -math.inf)
    elif ops.dot.matches(op):
        fill(0, 1, 0)
        fill(1, 0, 0)
    elif op.name in (ops.store.name, ops.scatter.name, ops.atomic_add.name):
        tile, view, *_ = op.operands
        first, *rest = _indices(op) if ops.store.matches(op) else ops.operand(op, "indices")
        write = ops.atomic_add if ops.atomic_add.matches(op) else ops.scatter
        write(tile, view, _filled(first, dict(enumerate(written[tile])), -1), *rest)
        return []
    return None


def _filled(tile: ir.Value, sizes: dict[int, int], number: float) -> ir.Value:
    """With `number` beyond these sizes of its axes."""
    for axis, size in sizes.items():
        if size < tile.type.shape[axis]:
            index = Expr(ops.iota(to=types.with_element(tile.type, types.i32()), axis=axis))
            tile = (index < size).select(tile, number).value
    return tile


def _identity(reduce: ir.Operation) -> float:
    element, kind = types.element_of(reduce.result.type), attributes.get(reduce, "kind")
    if types.is_float(element):
        return -0.0 if kind == "sum" else math.nan  # which `max` and `min` skip
    largest = (1 << element.width - 1) - 1
    return {"sum": 0, "min": largest, "max": -largest - 1}[kind]


def _indices(store: ir.Operation) -> list[ir.Value]:
    type_ = types.with_element(store.operands[0].type, types.i32())
    indices = [Expr(ops.broadcast(x, to=type_, dims=())) for x in ops.offsets_of(store)]
    for axis, dim in enumerate(attributes.get(store, "dims")):
        indices[dim] += ops.iota(to=type_, axis=axis)
    return [x.value for x in indices]
