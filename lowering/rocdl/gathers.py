"""Loads and async copies that gather rows, with no branch.

Each lane finds the address of one line, and tells the lanes that read that line. Addresses
have 64 bits, except in a loop's version for arrays of under 2 GiB.
"""

import functools
import operator
from collections.abc import Iterator

import numpy as np
from mlir import ir
from mlir.dialects import llvm, rocdl

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import indices
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.layout import Axis, shared_access
from tilewright.lowering.rocdl.emitter import ARITHMETIC, RocdlEmitter, as_words, resource, wait
from tilewright.lowering.simt import global_memory
from tilewright.lowering.simt.emitter import Registers, advance, assembly, join, run_type, split
from tilewright.lowering.simt.global_memory import Element

# Offsets that are out of reach, whether alone, together or added to one in reach.
_NO_LINE, _NO_COLUMN = -(2**31), 2**31 - 256


class _Lines:
    """The lines of one access, whose offsets every warp holds across its lanes."""

    def __init__(self, emitter: RocdlEmitter, op: ir.Operation) -> None:
        view, offsets = ops.operand(op, "view"), ops.offsets_of(op)
        held, along = types.layout_of(indices.row_offsets(op)[0].type), _axes(op)[1]
        self.lanes, self.starts = held.count(Axis.LANE), []
        self.is_near = op in emitter.near
        for register in range(held.registers):
            others = (dim for dim in range(len(offsets)) if dim != along)
            steps = {dim: Expr(emitter.values[offsets[dim]][register]) for dim in others}
            # Unsigned, they take fewer multiplies. A negative index is not inside anyway.
            start = Element(emitter, view, [Expr(0)] * len(offsets), steps)
            if self.is_near:
                terms = (
                    x * _narrow(emitter.values[view].strides[dim], view) for dim, x in steps.items()
                )
                offset = start.inside.select(functools.reduce(operator.add, terms), _NO_LINE)
                self.starts.append(join([offset.value]))
                continue
            address = start.inside.select(llvm.ptrtoint(types.integer(64), start.pointer), 0)
            self.starts.append(llvm.bitcast(ir.VectorType.get([2], types.i32()), address.value))

    def start(self, line: Expr, is_uniform: bool = False) -> Expr:
        """`is_uniform` says that all lanes ask for the same line."""
        start = self._told(self.starts[0], line, is_uniform)
        for register, own in enumerate(self.starts[1:], 1):
            start = (line < register * self.lanes).select(start, self._told(own, line, is_uniform))
        return start

    def _told(self, own: ir.Value, line: Expr, is_uniform: bool) -> Expr:
        """The address that the line's lane has found; 0 or `_NO_LINE` if out of range."""
        lane = line % self.lanes
        words = [
            rocdl.readlane(x.type, x, lane.value)
            if is_uniform
            else rocdl.ds_bpermute(x.type, (lane * 4).value, x)
            for x in split(own)
        ]
        return Expr(words[0] if self.is_near else llvm.bitcast(types.integer(64), join(words)))


def _axes(op: ir.Operation) -> tuple[int, int]:
    """The tile's axis that lists lines, and the view's axis along a line."""
    down = ops.gathered_axis(op)
    assert down is not None
    return down, attributes.get(op, "dims")[1 - down]


def _narrow(elements: Expr | int, view: ir.Value) -> Expr:
    """In bytes, and 32 bits."""
    count = (
        Expr(elements)
        if isinstance(elements, int)
        else elements.apply("arith.trunci", to=types.i32())
    )
    return count * (types.bits_of(view.type) // 8)


def _span(emitter: RocdlEmitter, view: ir.Value) -> Expr:
    """Of an aligned view, in elements."""
    lowered = emitter.values[view]
    lasts = ((x - 1).apply("arith.extui", to=types.integer(64)) for x in lowered.sizes)
    return functools.reduce(operator.add, map(operator.mul, lasts, lowered.strides)) + 1


def is_near(emitter: RocdlEmitter, view: ir.Value) -> Expr:
    return _span(emitter, view).below(_NO_COLUMN * 8 // types.bits_of(view.type))


def _buffer(emitter: RocdlEmitter, op: ir.Operation) -> ir.Value:
    view = ops.operand(op, "view")
    return resource(emitter.values[view].base, _narrow(_span(emitter, view), view))


def _offset(emitter: RocdlEmitter, op: ir.Operation, start: Expr, step: Expr) -> ir.Value:
    """As `_pointer`, within the buffer."""
    view, along = ops.operand(op, "view"), _axes(op)[1]
    lowered, column = emitter.values[view], emitter.scalar(ops.offsets_of(op)[along]) + step
    distance = column * _narrow(lowered.strides[along], view)
    return (start + column.below(lowered.sizes[along]).select(distance, _NO_COLUMN)).value


def _pointer(emitter: RocdlEmitter, op: ir.Operation, start: Expr, step: Expr) -> ir.Value:
    """To an element of the line that has this address, or to zeros."""
    view, along = ops.operand(op, "view"), _axes(op)[1]
    lowered, stored = emitter.values[view], global_memory.stored_type(view.type.element_type)
    column = emitter.scalar(ops.offsets_of(op)[along]) + step
    distance = column.apply("arith.extui", to=start.type) * lowered.strides[along]
    pointer = advance(llvm.inttoptr(lowered.base.type, start.value), distance, stored)
    if op in emitter.taken:
        return emitter.or_zeros(pointer, start.differs(0))
    return emitter.or_zeros(pointer, start.differs(0) & column.below(lowered.sizes[along]))


def load(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    """Wait counts rely on these instructions. So that LLVM cannot merge two, each address goes
    through a statement of its own."""
    lines, (width, starts) = _Lines(emitter, op), global_memory.runs(emitter, op, op.result.type)
    stored, down = global_memory.stored_type(op.result.type.element_type), _axes(op)[0]
    run, size = run_type(stored, width), width * stored.width // 8
    values = []
    emitter.pin_gathers()
    buffer, locate = (_buffer(emitter, op), _offset) if lines.is_near else (None, _pointer)
    pointers = [locate(emitter, op, lines.start(x[down]), x[1 - down]) for x in starts]
    for number, pointer in enumerate(pointers):
        opaque = llvm.inline_asm(pointer.type, [pointer, value_of(number)], "", "=v,0,i")
        if buffer is None:
            loaded = llvm.load(run, opaque, alignment=size)
        else:
            loaded = rocdl.raw_ptr_buffer_load(as_words(size), buffer, opaque, *[value_of(0)] * 2)
        values += emitter.scatter(
            loaded if loaded.type == run else llvm.bitcast(run, loaded), stored
        )
    return values


def has_fixed_lines(op: ir.Operation) -> bool:
    """Whether it is a copy that gathers from the same lines in each iteration of its loop."""
    is_gather = ops.copy_in.matches(op) and ops.gathered_axis(op) is not None
    return is_gather and not indices.lines_move(op)


def sources(emitter: RocdlEmitter, op: ir.Operation) -> Iterator[tuple[Expr, Expr]]:
    """For each instruction of a copy, the address of a lane's line and its place along that."""
    tile, lines = attributes.get(op.operands[0].owner, "tile"), _Lines(emitter, op)
    layout, size, down = types.layout_of(tile), types.bits_of(tile) // 8, _axes(op)[0]
    chunk, lanes = emitter.target.async_copy_bytes, emitter.threads.lanes
    line_of = shared_access.element_at(layout, np.arange(0, types.bytes_of(tile), chunk) // size)
    is_uniform = not np.ptp(line_of[down].reshape(-1, lanes), axis=1).any()
    for done in range(0, types.bytes_of(tile), emitter.threads.warps * lanes * chunk):
        element, leading = (
            list(map(Expr, shared_access.element_at(layout, (byte + done) // size)))
            for byte in (emitter.thread() * chunk, emitter.warp * (lanes * chunk))
        )
        yield lines.start((leading if is_uniform else element)[down], is_uniform), element[1 - down]


def copy_in(emitter: RocdlEmitter, op: ir.Operation, slot: Expr) -> None:
    chunk, threads = emitter.target.async_copy_bytes, emitter.threads
    copies, lines = [], emitter.fixed_lines.get(op)
    if not lines:  # one wait then serves all the exchanges
        lines = list(sources(emitter, op))
        assembly("", ["v"] * len(lines), [start.value for start, _ in lines], [])
    locate = _offset if op in emitter.near else _pointer
    for number, source in enumerate(lines):
        first = (
            emitter.warp * (threads.lanes * chunk) + number * threads.warps * threads.lanes * chunk
        )
        copies.append((locate(emitter, op, *source), emitter.shared(slot + first)))
    if op in emitter.near:
        buffer, zeros = _buffer(emitter, op), [value_of(0)] * 3
        for offset, destination in copies:
            rocdl.raw_ptr_buffer_load_lds(
                buffer, destination, value_of(chunk), offset, *zeros, alias_scopes=emitter.copies
            )
        return
    # LLVM 22 counts these copies in lgkmcnt, and the chip does not (llvm-project #179305), so its
    # wait for an earlier LDS access would end too soon. None may be unfinished here.
    assembly("", ["v"] * len(copies) + ["~{memory}"], [source for source, _ in copies], [])
    rocdl.sched_barrier(ARITHMETIC)
    wait(shared=0)
    for source, destination in copies:
        rocdl.global_load_lds(source, destination, chunk, 0, 0, alias_scopes=emitter.copies)
    rocdl.sched_barrier(ARITHMETIC)
    assembly("", ["~{memory}"], [], [])
