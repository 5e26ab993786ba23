"""Copies of listed rows by `cp.async`, which zero-fills what is out of range."""

import functools
import operator

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis
from tilewright.dialect.shared_access import WIDEST
from tilewright.dialect.standard_layouts import listed_copy
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt import tiles
from tilewright.lowering.simt.emitter import advance, join, split
from tilewright.lowering.simt.global_memory import Element
from tilewright.lowering.simt.shared_memory import SharedTile

_BYTES = WIDEST // 8


def copy_in(emitter: NvvmEmitter, op: ir.Operation, slot: SharedTile) -> None:
    """Each lane finds the address of another row, and tells the lanes that copy that row."""
    down, view = ops.listed_axis(op), ops.operand(op, "view")
    assert down is not None
    along, bits = attributes.get(op, "dims")[1 - down], 8 * slot.element_bytes
    copy, offsets = listed_copy(slot.layout, bits, emitter.target.group), ops.operand(op, "offsets")
    held = types.tile(copy.held.shape, slot.element, copy.held)
    side = copy.held.select([down]).count(Axis.LANE)  # rows that one instruction covers
    steps = copy.lines.count(Axis.LANE) // side  # instructions that one register of lines serves
    warp, lane = emitter.warp_and_lane()
    row_lane = copy.held.select([down]).coordinates(0, lane, 0)[0]
    first_column = emitter.scalar(offsets[along]) + copy.held.coordinates(warp, lane, 0)[1 - down]

    @functools.cache
    def own_row(register: int) -> ir.Value:
        """Null if it is out of range."""
        indices = [
            Expr(0 if axis == along else emitter.values[x][register])
            for axis, x in enumerate(offsets)
        ]
        start = Element(emitter, view, indices)
        return start.inside.select(llvm.ptrtoint(types.integer(64), start.pointer), 0).value

    @functools.cache
    def row(step: int) -> Expr:
        words = split(llvm.bitcast(ir.VectorType.get([2], types.i32()), own_row(step // steps)))
        told = [emitter.from_lane(x, row_lane + step % steps * side) for x in words]
        return Expr(llvm.bitcast(types.integer(64), join(told)))

    access, pointers = slot.pointers(held)
    for element, pointer in zip(tiles.held(held)[:: access.width], pointers):
        start, column = row(element[down] // side), first_column + element[1 - down]
        tests = start.differs(0), column.below(emitter.values[view].sizes[along])
        source = advance(
            llvm.inttoptr(llvm.PointerType.get(1), start.value), first_column, slot.stored
        )
        nvvm.cp_async_shared_global(
            pointer,
            advance(source, element[1 - down], slot.stored),
            _BYTES,
            nvvm.LoadCacheModifierKind.CG,
            cp_size=functools.reduce(operator.and_, tests).select(_BYTES, 0).value,
        )
