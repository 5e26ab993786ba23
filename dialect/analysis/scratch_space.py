"""Where in shared memory the tiles lie that only pass through it, and how many bytes they take."""

import functools
import math

from mlir import ir

from tilewright.dialect import attributes, inspect, rewrite, types
from tilewright.dialect.analysis.memory import is_scratch, readers


def footprint(tile: ir.Type, alignment: int) -> int:
    return -(-types.bytes_of(tile) // alignment) * alignment


def slots_of(move: ir.Operation) -> int:
    """One for each stage from a scratch tile's write to its last read. Several make a ring."""
    if (first := attributes.get(move, attributes.STAGE)) is None:
        return 1
    local = (rewrite.ancestor_in(move.block, x) for x in readers(move.result))
    return 1 + max((attributes.get(x, attributes.STAGE, 0) - first for x in local), default=0)


def pack(
    function: ir.Operation, spread_over: int = 0, largest: float = math.inf
) -> tuple[dict, int]:
    """Byte offsets for the moves into shared memory, and the bytes that they span, with those
    of the rings that some will become.

    Within the first `spread_over` bytes a tile up to the `largest` goes after the one before it, so
    that filling it need not wait for that one's readers.
    """
    alignment = (target := inspect.target_of(function)).shared_alignment
    offsets: dict[ir.Operation, int] = {}
    live: list[tuple[int, int, range]] = []
    end = span = rings = 0
    for op, lifetime in _lifetimes(function).items():
        size = footprint(op.result.type, alignment)
        if (slots := slots_of(op)) > 1:
            rings += slots * (size + target.slot_barrier_bytes)
            continue
        live = [entry for entry in live if lifetime.start in entry[2]]
        candidates = [end] if end + size <= spread_over and size <= largest else []
        candidates += [0, *sorted(stop for _, stop, _ in live)]
        offsets[op] = next(
            x for x in candidates if all(x >= stop or x + size <= start for start, stop, _ in live)
        )
        end = offsets[op] + size
        live.append((offsets[op], end, lifetime))
        span = max(span, end)
    return offsets, span + rings


def _lifetimes(function: ir.Operation) -> dict[ir.Operation, range]:
    """For each move into shared memory, the ops in program order during which its tile is live."""
    everything = list(inspect.walk(function))
    if not (moves := list(filter(is_scratch, everything))):
        return {}
    index = {op: number for number, op in enumerate(everything)}
    is_reordered, lifetimes = functools.cache(_is_reordered), {}
    for op in moves:
        # A use within a loop lasts until that loop ends.
        holders = {rewrite.ancestor_in(op.block, reader) for reader in readers(op.result)}
        if attributes.get(op, attributes.ORDER) is not None and is_reordered(op.block):
            holders = {op.parent}
        ends = [index[_last_in(holder)] for holder in holders]
        lifetimes[op] = range(index[op], max(ends, default=index[op]) + 1)
    return lifetimes


def _last_in(op: ir.Operation) -> ir.Operation:
    return inspect.terminator(inspect.blocks(op)[-1]) if op.regions else op


def _is_reordered(block: ir.Block) -> bool:
    """Whether a schedule that is not yet expanded takes the accesses of a loop's scratch tiles out
    of program order."""
    moves = list(filter(is_scratch, inspect.children(block)))
    accesses = [
        *moves,
        *(rewrite.ancestor_in(block, x) for op in moves for x in readers(op.result)),
    ]
    names = attributes.STAGE, attributes.ORDER
    places = {tuple(attributes.get(op, x) for x in names) for op in accesses}
    places |= {tuple(attributes.get(op, attributes.WAIT, (None, None))) for op in accesses}
    return len(places - {(None, None)}) > 1
