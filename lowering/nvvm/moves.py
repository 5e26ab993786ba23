"""Rules for moving tiles between registers and shared or tensor memory."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import shared_access
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.lowering.nvvm.emitter import NvvmEmitter, keep_alive
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Registers, Rule, advance, intrinsic, when
from tilewright.lowering.simt.shared_memory import SharedTile

_SWIZZLED_BYTES = 128


def _move(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    if types.is_tensor(op.operands[0].type):
        return emitter.tensor_memory.load(op)
    if types.is_tensor(op.result.type):
        return emitter.tensor_memory.store(op)
    if types.is_shared(op.result.type):
        tile = SharedTile(emitter, op.result.type, Expr(attributes.get(op, "offset")))
        with when(emitter.group.equals(0)) if attributes.get(op, "by_leader") else nullcontext():
            write_tile(emitter, op, op.operands[0], tile)
        return [tile.start.value]
    if attributes.get(op, attributes.ACCESS) == "ldmatrix":
        return _ldmatrix(emitter, op)
    values = shared_memory.move(emitter, op)
    if attributes.get(op, attributes.ANCHOR) == "packed":
        return emitter.unpack(keep_alive(emitter.pack(values)), values[0].type)
    return values


def _slice(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    if attributes.get(op, attributes.ACCESS) == "ldmatrix":
        return _ldmatrix(emitter, op)
    return shared_memory.slice_(emitter, op)


def _ldmatrix(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    source, held = op.operands[0], op.result.type
    corner, bits = attributes.get(op, "offsets", ()), types.bits_of(held)
    tile, layout = SharedTile.of(emitter, source), types.layout_of(held)
    access = shared_access.matrix_read(layout, tile.layout, emitter.threads, bits, corner)
    assert access is not None
    name = "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4" + ".trans" * access.transposing + ".b16"
    four, words = llvm.StructType.get_literal([types.i32()] * 4), []
    for pointer in _row_pointers(tile, held, access, corner or (0, 0)):
        matrices = intrinsic(name, four, pointer)
        words += [llvm.extractvalue(types.i32(), matrices, [i]) for i in range(4)]
    if bits == 32:
        return [llvm.bitcast(tile.element, word) for word in words]
    return emitter.unpack(words, tile.stored)


def _row_pointers(
    tile: SharedTile, held: ir.Type, access: shared_access.SharedAccess, corner: Sequence[int]
) -> Registers:
    """In terms of the tile's very first read where that is possible, so that all its slices share
    a few registers: one for each way in which the swizzle flips that address."""
    emitter, layout, size = tile.emitter, types.layout_of(held), tile.element_bytes

    def element(warp: object, lane: object, register: int) -> list:
        source = shared_access.matrix_source(lane, register, 8 * size, access.transposing)
        return layout.coordinates(warp, *source)

    everyone = np.indices(access.offsets.shape[:2])
    table = tile.layout.offset(element(everyone[0], everyone[1], 0)) * size
    thread, pointers = emitter.warp_and_lane(), []
    base = Expr(tile.layout.offset(element(*thread, 0))) * size
    for number, offsets in enumerate(np.moveaxis(access.offsets * size, 2, 0)):
        flips = int(offsets[0, 0]) % _SWIZZLED_BYTES
        distances = np.unique(offsets - (table ^ flips))
        if len(distances) == 1:
            flipped = emitter.shared(tile.start + (base ^ flips))
            pointers.append(advance(flipped, int(distances[0]), types.integer(8)))
        else:
            own = element(*thread, number * access.width)
            pointers.append(tile.pointer([*map(operator.add, own, corner)]))
    return pointers


def write_tile(emitter: NvvmEmitter, op: ir.Operation, source: ir.Value, tile: SharedTile) -> None:
    """`stmatrix` stores 16-bit fragments, four 8x8 matrices at a time."""
    if (instruction := attributes.get(op, attributes.ACCESS)) != "stmatrix":
        return tile.write_all(source, swaps=instruction == "swapping")
    held, panels = types.layout_of(source.type), panels_of(tile.layout, 16)
    assert panels
    transposes = shared_access.is_in_fragments(held.dims) != (panels[0] == 1)
    words, (warp, lane) = emitter.pack(emitter.values[source]), emitter.warp_and_lane()
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    order = nvvm.MMALayout.col if transposes else nvvm.MMALayout.row
    for first in range(0, len(words), 4):
        # Lane l gives the address of row l % 8 of matrix l // 8.
        holder, register = (lane % 8 // 2, lane % 2) if transposes else (lane % 8 * 4, 0)
        row = held.coordinates(warp, holder, lane // 8 * 2 + 2 * first + register)
        matrices = words[first : first + 4]
        nvvm.stmatrix(tile.pointer(row), matrices, order, shape, nvvm.LdStMatrixEltType.B16)


RULES: dict[str, Rule] = {ops.move.name: _move, ops.slice_.name: _slice}
