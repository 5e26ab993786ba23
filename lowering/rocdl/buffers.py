"""Loads, stores and direct copies through buffer resources, which check ranges with no branch.

A resource reaches only 4 GiB, so each tile gets its own, based at the tile's first element.
"""

import functools
import operator
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, rocdl

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr, constant, value_of
from tilewright.dialect.layout import Layout
from tilewright.lowering.rocdl.emitter import RocdlEmitter
from tilewright.lowering.simt import global_memory
from tilewright.lowering.simt.emitter import Registers, Rule, View, advance, run_type

_REACH = 2**31 - 16  # bytes from a tile's first element
_OUTSIDE = -(2**31)  # an offset past any reach
_FLAGS = 0x00027000  # raw 32-bit data


class Window:
    """The part of an aligned view that one access covers."""

    def __init__(self, emitter: RocdlEmitter, op: ir.Operation, shape: Sequence[int]) -> None:
        view = ops.operand(op, "view")
        lowered: View = emitter.values[view]
        self.dims, self.size = attributes.get(op, "dims"), types.bits_of(view.type) // 8
        self.offsets = [emitter.scalar(x) for x in ops.operand(op, "offsets")]
        self.sizes, self.strides = lowered.sizes, lowered.strides
        for dim, length in zip(self.dims, shape):
            limit, key = _REACH // self.size // len(shape) // length, (view.arg_number, dim)
            emitter.stride_limits[key] = min(limit, emitter.stride_limits.get(key, limit))

        wide = (x.apply("arith.extsi", to=types.integer(64)) for x in self.offsets)
        start = functools.reduce(operator.add, map(operator.mul, wide, self.strides))
        base = advance(lowered.base, start, view.type.element_type)
        reach = Expr(constant(_REACH, types.integer(64)))
        for dim in sorted(set(range(view.type.rank)) - set(self.dims)):
            reach = self.offsets[dim].below(self.sizes[dim]).select(reach, 0)
        self.resource = rocdl.make_buffer_rsrc(
            llvm.PointerType.get(8),
            base,
            constant(0, types.integer(16)),
            reach.value,
            value_of(_FLAGS),
        )

    def offset(self, coordinates: Sequence[Expr], allowed: Expr | None = None) -> ir.Value:
        """An element's bytes from the tile's first, or an offset out of range if the element is."""
        offset, tests = Expr(0), [] if allowed is None else [allowed]
        for dim, coordinate in zip(self.dims, coordinates):
            stride = self.strides[dim]
            narrow = (
                stride if isinstance(stride, int) else stride.apply("arith.trunci", to=types.i32())
            )
            offset += coordinate * narrow * self.size
            tests.append((coordinate + self.offsets[dim]).below(self.sizes[dim]))
        return functools.reduce(operator.and_, tests).select(offset, _OUTSIDE).value


def _is_windowed(op: ir.Operation) -> bool:
    """Only aligned views promise positive strides. Others take plain 64-bit addresses."""
    view = ops.operand(op, "view")
    fits = attributes.get(op, "dims") and view.type.element_type.width >= 8
    return bool(fits and attributes.of_argument(view, attributes.ALIGNED))


def _load(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    if not _is_windowed(op):
        return global_memory.load(emitter, op)
    tile = op.result.type
    (width, starts), window = global_memory.runs(emitter, op, tile), Window(emitter, op, tile.shape)
    run, zero = run_type(tile.element_type, width), value_of(0)
    loaded = (
        rocdl.raw_ptr_buffer_load(run, window.resource, window.offset(x), zero, zero)
        for x in starts
    )
    return [value for each in loaded for value in emitter.scatter(each, tile.element_type)]


def _store(emitter: RocdlEmitter, op: ir.Operation) -> None:
    if not _is_windowed(op):
        return global_memory.store(emitter, op)
    tile = op.operands[0]
    (width, starts), window = (
        global_memory.runs(emitter, op, tile.type),
        Window(emitter, op, tile.type.shape),
    )
    first, zero = emitter.is_first_holder(types.layout_of(tile.type)), value_of(0)
    for number, start in enumerate(starts):
        run = emitter.fuse(emitter.values[tile][number * width : (number + 1) * width])
        rocdl.raw_ptr_buffer_store(run, window.resource, window.offset(start, first), zero, zero)


def slot_start(emitter: RocdlEmitter, op: ir.Operation) -> Expr:
    ring = op.operands[0].owner
    index = emitter.scalar(op.operands[1]) % attributes.get(ring, "depth")
    return index * attributes.get(ring, "pitch") + attributes.get(ring, "offset")


def _copy_in(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """Lanes write side by side, so the swizzle is applied to the addresses that they read."""
    tile = attributes.get(op.operands[0].owner, "tile")
    window, chunk = Window(emitter, op, tile.shape), emitter.target.direct_copy_bytes or 0
    lanes, zero = emitter.threads.lanes, value_of(0)
    start = slot_start(emitter, op) + emitter.warp * (lanes * chunk)
    for done in range(0, types.bytes_of(tile), emitter.threads.warps * lanes * chunk):
        element = _element_at(
            types.layout_of(tile), (emitter.thread() * chunk + done) // window.size
        )
        pointer, offset = emitter.shared(start + done), window.offset(element)
        rocdl.raw_ptr_buffer_load_lds(
            window.resource,
            pointer,
            value_of(chunk),
            offset,
            zero,
            zero,
            zero,
            alias_scopes=emitter.copies,
        )


def _element_at(layout: Layout, offset: Expr) -> list[Expr]:
    plain = layout.swizzle.apply(offset) if layout.swizzle else offset  # it undoes itself
    digits = (layout.weighted(dim) for dim in range(len(layout.dims)))
    return [Expr(sum(plain // x.stride % x.size * weight for x, weight in each)) for each in digits]


RULES: dict[str, Rule] = {ops.load.name: _load, ops.store.name: _store, ops.copy_in.name: _copy_in}
