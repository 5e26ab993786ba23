"""Gives every shared tile an address."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory, scratch_space
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.machine import decision
from tilewright.passes.scheduling import occupancy

_SMALL_SLOTS = 4  # reductions that alternate among these need one barrier each, and not two


@dataclass(frozen=True)
class Allocate(Pass):
    """Lay out shared memory: the rings, then scratch tiles by their lifetimes, then the barriers.

    Requires expanded loops. Scratch tiles may share bytes; `synchronize` makes that safe.

        ring {depth = 2}; move   ->   ring {offset, pitch, barriers}; move {offset}
    """

    name = "allocate"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        rings = list(filter(ops.ring.matches, inspect.walk(function)))
        end = 0
        for ring in rings:
            pitch = scratch_space.footprint(attributes.get(ring, "tile"), target.shared_alignment)
            attributes.put(ring, "offset", end)
            attributes.put(ring, "pitch", pitch)
            end += pitch * attributes.get(ring, "depth")

        barrier_bytes = [
            target.slot_barrier_bytes * attributes.get(ring, "depth") for ring in rings
        ]
        room = target.shared_bytes - end - sum(barrier_bytes) - target.dot_barrier_bytes
        offsets, span = scratch_space.pack(function)
        taken = target.shared_bytes - room
        spread, largest = occupancy.free_bytes(function, taken + span) - taken, room
        if target.issue_costs and _exchanges_between_dots(function):
            spread = occupancy.even_share(target, taken + span) - taken
            largest = spread // 4  # the operands stay packed, and what is exchanged goes between
        elif not (rings and target.bulk_copy):
            spread = min(spread, _SMALL_SLOTS * target.shared_alignment)
        if (apart := scratch_space.pack(function, spread, largest))[1] <= spread:
            offsets, span = apart
        if span > room:
            raise inspect.error_at(
                max(offsets, key=offsets.__getitem__, default=function),
                f"the kernel needs {target.shared_bytes - room + span} bytes of shared memory and "
                f"{target.name} has {target.shared_bytes}; use smaller tiles or fewer stages",
            )
        for move, offset in offsets.items():
            attributes.put(move, "offset", end + offset)
        end += span

        for ring, size in zip(rings, barrier_bytes):
            attributes.put(ring, "barriers", end if size else None)
            end += size
        end = _place_sums(function, rings, end)
        attributes.put(function, attributes.SHARED_BYTES, end + target.dot_barrier_bytes)


def _place_sums(function: ir.Operation, rings: list[ir.Operation], end: int) -> int:
    """Put the parts of a cluster's sums in rings that are idle by then, or else after `end`."""
    if not (sums := list(filter(ops.cluster_sum.matches, inspect.walk(function)))):
        return end
    threads, target = inspect.threads_of(function), inspect.target_of(function)
    size = max(memory.sum_bytes(types.layout_of(x.result.type), threads) for x in sums)
    start = 0
    for ring in rings:
        stop = attributes.get(ring, "offset")
        stop += attributes.get(ring, "pitch") * attributes.get(ring, "depth")
        if len(set(map(_follows_sum, inspect.users(ring.result)))) > 1:
            start = stop
        elif stop - start >= size:
            break
    else:
        start = end + -end % (WIDEST // 8)
        if (end := start + size) > target.shared_bytes:
            raise inspect.error_at(
                sums[0],
                f"with the sums of this split loop the kernel needs {end} bytes of shared memory, "
                f"and {target.name} has {target.shared_bytes}; use smaller tiles or fewer stages",
            )
    for op in sums:
        attributes.put(op, "offset", start)
    return end


def _follows_sum(op: ir.Operation) -> bool:
    """Within its role and its program."""
    before = (x for holder in (op, *inspect.ancestors(op)) for x in decision.earlier(holder))
    meetings = ops.cluster_sum.name, ops.stand_by.name
    return any(x.name in meetings for each in before for x in (each, *inspect.walk(each)))


def _exchanges_between_dots(function: ir.Operation) -> bool:
    """Whether a loop passes a dot's result through shared memory. Each tile that takes over
    another's bytes then costs it a barrier."""
    writes = (x for x in inspect.walk(function) if memory.is_scratch(x) and inspect.repeats(x))
    sources = (rewrite.needed_by(x.operands, x.block) for x in writes)
    return any(ops.is_dot(op) for each in sources for op in each)
