"""Loads, stores and async copies through buffer resources, which check ranges with no branch.

A resource reaches only 4 GiB, so each tile gets its own, based at its first element in range.
"""

import functools
import operator
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, rocdl

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import indices, memory, scalars
from tilewright.dialect.analysis.memory import contiguous_axis
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.layout import shared_access
from tilewright.lowering.rocdl import gathers, wide_stores
from tilewright.lowering.rocdl.emitter import ARITHMETIC, RocdlEmitter, as_words, resource
from tilewright.lowering.simt import global_memory
from tilewright.lowering.simt.emitter import Registers, Rule, View, advance, register_type, run_type

_REACH = 2**30  # bytes that a tile may span
_OUTSIDE = -(2**31)  # added to any offset in a tile, still out of reach


class Window:
    """The rows of an aligned view that one access covers.

    The resource starts and ends with the rows that exist, so threads check only their columns.
    """

    def __init__(self, emitter: RocdlEmitter, op: ir.Operation, shape: Sequence[int]) -> None:
        view, given = ops.operand(op, "view"), ops.offsets_of(op)
        lowered: View = emitter.values[view]
        self.size, self.minor = types.bits_of(view.type) // 8, contiguous_axis(op) or 0
        dims, offsets = attributes.get(op, "dims"), [emitter.scalar(x) for x in given]
        across, down, height = dims[self.minor], dims[1 - self.minor], shape[1 - self.minor]
        self.first_column, self.columns = offsets[across], lowered.sizes[across]
        self.is_inside = op in emitter.taken
        stride = lowered.strides[down]
        stride = stride if isinstance(stride, int) else stride.apply("arith.trunci", to=types.i32())
        # The stride of a lone row means nothing, and may be shorter than the row.
        self.pitch = (lowered.sizes[down] > 1).select(stride, shape[self.minor]) * self.size
        limit, key = _REACH // self.size // (height + 1), (view.arg_number, down)
        emitter.stride_limits[key] = min(limit, emitter.stride_limits.get(key, limit))

        self.before = Expr(0)  # the tile's bytes that lie before the view, negated
        if not scalars.counts_up(given[down]):
            self.before = _before(offsets[down], height) * self.pitch
            offsets[down] = offsets[down].maximum(0)
        if not scalars.counts_up(given[across]):
            self.before += _before(offsets[across], shape[self.minor]) * self.size
            offsets[across] = offsets[across].maximum(0)
        rows = lowered.sizes[down]
        for dim in sorted(set(range(view.type.rank)) - set(dims)):
            rows = offsets[dim].below(lowered.sizes[dim]).select(rows, 0)
        count = ops.line_count(op)
        present = (rows - offsets[down]).minimum(emitter.scalar(count) if count else height)
        reach = offsets[down].below(rows).select(present * self.pitch, 0)
        wide = (x.apply("arith.extsi", to=types.integer(64)) for x in offsets)
        start = functools.reduce(operator.add, map(operator.mul, wide, lowered.strides))
        self.resource = resource(advance(lowered.base, start, register_type(view.type)), reach)

    def offset(self, coordinates: Sequence[Expr], allowed: Expr | None = None) -> ir.Value:
        """An element's bytes from the resource's start; out of reach if it is out of range."""
        row, column = coordinates[1 - self.minor], coordinates[self.minor]
        if self.is_inside:
            return (row * self.pitch + column * self.size + self.before).value
        inside = (column + self.first_column).below(self.columns)
        shift = (inside if allowed is None else inside & allowed).select(self.before, _OUTSIDE)
        return (row * self.pitch + column * self.size + shift).value


def _before(offset: Expr, length: int) -> Expr:
    """How many of a tile's lines lie before the view, negated. A plain clamp would become `v_med3`,
    and take all that follows out of the scalar unit."""
    return offset.like(0) - (offset.like(0) - offset.minimum(0)).apply("arith.minui", length)


class Line:
    """As `Window`, for a tile of one axis. The resource starts and ends with its elements."""

    def __init__(self, emitter: RocdlEmitter, op: ir.Operation, shape: Sequence[int]) -> None:
        view, (axis,) = ops.operand(op, "view"), attributes.get(op, "dims")
        offsets = [emitter.scalar(x) for x in ops.offsets_of(op)]
        self.size, self.before = types.bits_of(view.type) // 8, _before(offsets[axis], shape[0])
        offsets[axis] = offsets[axis].maximum(0)
        start = global_memory.Element(emitter, view, offsets)
        present = (emitter.values[view].sizes[axis] - offsets[axis]).minimum(shape[0])
        self.resource = resource(start.pointer, start.inside.select(present * self.size, 0))

    def offset(self, coordinates: Sequence[Expr]) -> ir.Value:
        return ((coordinates[0] + self.before) * self.size).value


def column_limit(emitter: RocdlEmitter, load: ir.Operation) -> Expr:
    """A load or a copy whose first column is below this has whole rows."""
    minor = contiguous_axis(load)
    size = emitter.values[ops.view_of(load)].sizes[attributes.get(load, "dims")[minor]]
    tile = load.result.type if load.results else attributes.get(load.operands[0].owner, "tile")
    return (size - (tile.shape[minor] - 1)).maximum(0)


def _load(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    if attributes.get(op, attributes.ACCESS) == "scalar":
        place = global_memory.Element.of(emitter, op, [])
        pointer = emitter.or_zeros(place.pointer, place.inside)
        return [llvm.load(types.i32(), pointer, alignment=4, invariant=True)]
    if indices.is_gathered(op):
        return gathers.load(emitter, op)
    if attributes.get(op, attributes.ACCESS) == "words" and op in emitter.taken:
        return _load_whole_rows(emitter, op)
    if attributes.get(op, attributes.ACCESS) != "buffer":
        return global_memory.load(emitter, op)
    tile = op.result.type
    width, starts = global_memory.runs(emitter, op, tile)
    window = Line(emitter, op, tile.shape) if tile.rank == 1 else Window(emitter, op, tile.shape)
    element = register_type(tile)
    run, zero = run_type(element, width), value_of(0)
    words = as_words(width * window.size)
    loaded = (
        rocdl.raw_ptr_buffer_load(words, window.resource, window.offset(x), zero, zero)
        for x in starts
    )
    return [value for each in loaded for value in emitter.scatter(llvm.bitcast(run, each), element)]


def _load_whole_rows(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    """No column is out of range, so a run's first byte stands for all of it."""
    width, values = memory.whole_row_run(op, emitter.threads), []
    along, view = attributes.get(op, "dims")[contiguous_axis(op)], emitter.values[op.operands[0]]
    for start in global_memory.elements(emitter, op, op.result.type, width):
        tests = (x.below(view.sizes[dim]) for dim, x in enumerate(start.indices) if dim != along)
        inside = functools.reduce(operator.and_, tests)
        run = emitter.read_global(run_type(start.stored, width), start.pointer, 1, inside)
        values += emitter.scatter(run, start.stored)
    return values


def _store(emitter: RocdlEmitter, op: ir.Operation) -> None:
    is_buffered = attributes.get(op, attributes.ACCESS) == "buffer"
    if not is_buffered and not wide_stores.widened(emitter, op):
        return global_memory.store(emitter, op)
    tile, runs = wide_stores.runs_of(emitter, op)
    width, starts = global_memory.runs(emitter, op, tile)
    first, zero = emitter.is_first_holder(types.layout_of(tile)), value_of(0)
    if not is_buffered:
        for run, place in zip(runs, global_memory.elements(emitter, op, tile, width), strict=True):
            emitter.write_global(
                run, place.pointer, shared_access.WIDEST // 8, place.inside & first
            )
        return
    window = Window(emitter, op, tile.shape)
    for run, start in zip(runs, starts, strict=True):
        rocdl.raw_ptr_buffer_store(
            llvm.bitcast(as_words(width * window.size), run),
            window.resource,
            window.offset(start, first),
            zero,
            zero,
        )


def slot_start(emitter: RocdlEmitter, op: ir.Operation) -> Expr:
    ring = op.operands[0].owner
    index = emitter.scalar(op.operands[1]) % attributes.get(ring, "depth")
    return index * attributes.get(ring, "pitch") + attributes.get(ring, "offset")


def _copy_in(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """Lanes write side by side, so the swizzle is applied to the addresses that they read."""
    if any("priority" in x.attributes for x in inspect.children(op.block)):  # phases of a schedule
        rocdl.sched_barrier(ARITHMETIC)  # LLVM would put it before reads that are more urgent
    if ops.gathered_axis(op) is not None:
        return gathers.copy_in(emitter, op, slot_start(emitter, op))
    tile = attributes.get(op.operands[0].owner, "tile")
    window, chunk = Window(emitter, op, tile.shape), emitter.target.async_copy_bytes
    lanes, zero = emitter.threads.lanes, value_of(0)
    start = slot_start(emitter, op) + emitter.warp * (lanes * chunk)
    for done in range(0, types.bytes_of(tile), emitter.threads.warps * lanes * chunk):
        element = shared_access.element_at(
            types.layout_of(tile), (emitter.thread() * chunk + done) // window.size
        )
        pointer, offset = emitter.shared(start + done), window.offset(list(map(Expr, element)))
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


RULES: dict[str, Rule] = {ops.load.name: _load, ops.store.name: _store, ops.copy_in.name: _copy_in}
