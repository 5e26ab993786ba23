"""Lets independent reductions across warps share their barriers."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import liveness, memory, scratch_space
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import occupancy

_MOST_TOGETHER = 4
_FEW_REGISTERS = 8  # that moving ops may add to those that are live


@dataclass(frozen=True)
class ShareExchanges(Pass):
    """Write a reduction's partial results beside an earlier one's, if it does not need that one.

    Requires expanded loops. `synchronize` then puts one barrier between the writes and the reads.

        write %a; read %a; %b = ...; write %b; read %b   ->   write %a; %b = ...; write %b; read %a
    """

    name = "share-exchanges"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        target, written = inspect.target_of(function), memory.written_regions(function)
        writes = [op for op in everything if _is_exchange(op, target.shared_alignment)]
        if len(writes) < 2:
            return
        spare = _spare_bytes(function, everything) // target.shared_alignment
        first, count = writes[0], 1
        for write in writes[1:]:
            has_room = count < _MOST_TOGETHER and count <= spare
            if has_room and _hoist(write, inspect.users(first.result)[0], written):
                count += 1
            else:
                first, count = write, 1


def _is_exchange(op: ir.Operation, most_bytes: int) -> bool:
    """Whether the op puts a few partial results in shared memory, for all warps to reduce."""
    if not memory.is_scratch(op) or types.bytes_of(op.result.type) > most_bytes:
        return False
    reads = inspect.users(op.result)
    is_read_once = len(reads) == 1 and ops.move.matches(reads[0]) and reads[0].block == op.block
    return is_read_once and any(map(ops.reduce.matches, inspect.users(reads[0].result)))


def _spare_bytes(function: ir.Operation, everything: list[ir.Operation]) -> int:
    target, used = inspect.target_of(function), scratch_space.pack(function)[1]
    for ring in filter(ops.ring.matches, everything):
        slot = scratch_space.footprint(attributes.get(ring, "tile"), target.shared_alignment)
        used += attributes.get(ring, "depth") * (slot + target.slot_barrier_bytes)
    return occupancy.free_bytes(function, used) - used


def _hoist(write: ir.Operation, read: ir.Operation, written: set) -> bool:
    """Move a write, and what it needs, in front of an earlier exchange's read."""
    if write.block != read.block:
        return False
    block = inspect.children(read.block)
    between = block[block.index(read) : block.index(write) + 1]
    needed = set(rewrite.needed_by(write.results, write.block))
    moved, crossed = ([op for op in between if (op in needed) == side] for side in (True, False))
    if not moved or any(map(_is_landmark, between)):
        return False
    if not all(_is_movable(op, written) for op in moved[:-1]):
        return False
    # Either may then be live beside the other's tiles.
    early = [x for op in moved for x in op.results if not needed.issuperset(inspect.users(x))]
    late = [x for op in crossed for x in (*op.operands, *op.results)]
    if min(_registers(early), _registers(late)) > _FEW_REGISTERS:
        return False
    for op in moved:
        op.move_before(read)
    return True


def _is_landmark(op: ir.Operation) -> bool:
    """Whether a schedule has placed the op, so that work should stay on its side of it."""
    is_ordered = ops.effect_of(op) == Effect.ORDERED
    is_ring_op = ops.await_.matches(op) or ops.release.matches(op)
    return bool(op.regions) or ops.is_dot(op) or (is_ordered and not is_ring_op)


def _is_movable(op: ir.Operation, written: set) -> bool:
    shared = [x for x in (*op.operands, *op.results) if types.is_shared(x.type)]
    if any(memory.is_scratch(memory.origin(x)) for x in shared):
        return False
    return ops.effect_of(op) in (Effect.NONE, Effect.READ) and memory.region_of(op) not in written


def _registers(values: list[ir.Value]) -> int:
    held = {x for x in values if types.is_tile(x.type) and not types.is_shared(x.type)}
    return liveness.registers(x for x in held if not ops.has(inspect.producer(x), Trait.REPEATS))
