"""Copies by `cp.async`, which zero-fills what is out of range."""

import functools

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.layout.standard_layouts import listed_copy
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt import register_tiles, shared_memory
from tilewright.lowering.simt.emitter import advance, assembly, join, split, when
from tilewright.lowering.simt.global_memory import Element
from tilewright.lowering.simt.shared_memory import SharedTile

_BYTES = WIDEST // 8
_UNROLLED = 8
_COPY_UNLESS = f"cp.async.cg.shared.global.L2::128B [$0], [$1], {_BYTES}, $2;"


def copy_in(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile) -> None:
    if (down := ops.gathered_axis(op)) is not None:
        return (_row_gather if slot.layout.swizzle else _line_gather)(emitter, op, slot, down)
    if slot.layout.swizzle and not emitter.has_mbarriers:  # so all the warps copy
        return _in_rows(emitter, op, slot)
    run = memory.copied_run(op, slot.layout, emitter.divisors)
    threads = emitter.target.copiers(emitter.threads).warps * emitter.threads.lanes
    thread = emitter.thread() % threads
    with shared_memory.shares(op, slot.layout.shape, thread, threads, _UNROLLED, run) as starts:
        for start in starts:
            source = Element.of(emitter, op, start)
            _start(slot.pointer(start), source.pointer, run * slot.element_bytes, source.inside)


def _start(pointer: ir.Value, source: ir.Value, size: int, inside: Expr) -> None:
    kinds = nvvm.LoadCacheModifierKind
    kind = kinds.CG if size == _BYTES else kinds.CA  # only the widest can pass by L1
    nvvm.cp_async_shared_global(pointer, source, size, kind, cp_size=inside.select(size, 0).value)


def _copy_unless(outside: Expr, pointer: ir.Value, source: ir.Value) -> None:
    """Unlike a size of zero, this form costs no selects."""
    assembly(_COPY_UNLESS, ["l", "l", "b", "~{memory}"], [pointer, source, outside.value], [])


def _in_rows(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile) -> None:
    """A thread finds one address, and its others lie whole strides away."""
    layout = listed_copy(slot.layout, 8 * slot.element_bytes, emitter.threads).held
    held = types.tile(layout.shape, slot.element, layout)
    view = emitter.values[ops.operand(op, "view")]
    strides = [view.strides[axis] for axis in attributes.get(op, "dims")]
    access, pointers = slot.pointers(held)
    places = emitter.coordinates(layout, range(0, layout.registers, access.width))
    first = Element.of(emitter, op, places[0]).pointer
    for steps, place, pointer in zip(register_tiles.held(held)[:: access.width], places, pointers):
        source = first
        for step, stride in sorted(zip(steps, strides), key=lambda x: isinstance(x[1], int)):
            source = advance(source, stride * step, slot.stored)
        _copy_unless(Element.of(emitter, op, place).inside ^ 1, pointer, source)


def _line_gather(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile, down: int) -> None:
    """Rows of one element, each of which is copied by the first thread that has its indices."""
    layout = types.layout_of(ops.offsets_of(op)[0].type)
    warps = emitter.target.copiers(emitter.threads).warps
    with when(emitter.is_first_holder(layout, warps)):
        for line, (row,) in enumerate(emitter.coordinates(layout, range(layout.registers))):
            place = (0, row) if down else (row, 0)
            source = Element.of(emitter, op, place, line)
            _start(slot.pointer(place), source.pointer, slot.element_bytes, source.inside)


def _row_gather(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile, down: int) -> None:
    """Each lane finds the address of another row, and tells the lanes that copy that row."""
    view = ops.operand(op, "view")
    along, bits = attributes.get(op, "dims")[1 - down], 8 * slot.element_bytes
    copy = listed_copy(slot.layout, bits, emitter.target.copiers(emitter.threads))
    offsets = ops.operand(op, "offsets")
    held = types.tile(copy.held.shape, slot.element, copy.held)
    side = copy.held.select([down]).count(Axis.LANE)  # rows that one instruction covers
    steps = copy.lines.count(Axis.LANE) // side  # instructions that one register of lines serves
    warp, lane = emitter.warp_and_lane()
    row_lane = copy.held.select([down]).coordinates(0, lane, 0)[0]
    first_column = emitter.scalar(offsets[along]) + copy.held.coordinates(warp, lane, 0)[1 - down]

    @functools.cache
    def own_row(register: int) -> ir.Value:
        """Negative if it is out of range."""
        indices = [
            Expr(0 if axis == along else emitter.values[x][register])
            for axis, x in enumerate(offsets)
        ]
        start = Element(emitter, view, indices)
        return start.inside.select(llvm.ptrtoint(types.integer(64), start.pointer), -1).value

    @functools.cache
    def row(step: int) -> Expr:
        words = split(llvm.bitcast(ir.VectorType.get([2], types.i32()), own_row(step // steps)))
        told = [emitter.from_lane(x, row_lane + step % steps * side) for x in words]
        return Expr(llvm.bitcast(types.integer(64), join(told)))

    access, pointers = slot.pointers(held)
    for element, pointer in zip(register_tiles.held(held)[:: access.width], pointers):
        start, column = row(element[down] // side), first_column + element[1 - down]
        source = advance(
            llvm.inttoptr(llvm.PointerType.get(1), start.value), first_column, slot.stored
        )
        is_absent = (start >> 32).apply("arith.trunci", to=types.i32()) < 0
        outside = is_absent | column.below(emitter.values[view].sizes[along]) ^ 1
        _copy_unless(outside, pointer, advance(source, element[1 - down], slot.stored))
