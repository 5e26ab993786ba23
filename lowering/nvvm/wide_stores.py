"""Stores a dot's 16-bit result 16 bytes a lane, after each four lanes have traded their words.

In the accumulator's layout a lane has only four neighbouring bytes, so a store would fill no whole
32-byte sector.
"""

from mlir import ir

from tilewright.dialect import attributes, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt import global_memory, register_tiles
from tilewright.lowering.simt.emitter import Registers

_RUN = 8


def store(emitter: NvvmEmitter, op: ir.Operation) -> None:
    if attributes.get(op, attributes.ACCESS) != "quads":
        return global_memory.store(emitter, op)
    tile, layout = op.operands[0], memory.in_quads(op, emitter.divisors)
    assert layout is not None
    wide, first = types.with_layout(tile.type, layout), emitter.is_first_holder(layout)
    held = dict(zip(register_tiles.held(tile.type), emitter.values[tile]))
    starts = global_memory.elements(emitter, op, wide, _RUN)
    lane = emitter.warp_and_lane()[1]
    for (row, column), start in zip(register_tiles.held(wide)[::_RUN], starts):
        pairs = [held[row, column + _RUN * block + x] for block in range(4) for x in range(2)]
        words = _transposed(emitter, emitter.pack(pairs), lane)
        start.write(emitter.unpack(words, pairs[0].type), first)


def _transposed(emitter: NvvmEmitter, words: Registers, lane: Expr) -> Registers:
    """Lane i of four gets word i of each."""
    for bit in 1, 2:
        is_low = (lane & bit).equals(0)
        for low in (x for x in range(4) if not x & bit):
            pair = words[low], words[low + bit]
            _, got = emitter.pair(is_low.select(pair[1], pair[0]).value, bit)
            words[low] = is_low.select(pair[0], got).value
            words[low + bit] = is_low.select(got, pair[1]).value
    return words
