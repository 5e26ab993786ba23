"""The part of `synchronize` that moves a ring's arrivals to where their fence costs least."""

import itertools

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite
from tilewright.dialect.analysis import memory
from tilewright.dialect.ops.definition import Effect

_ARRIVALS = ops.publish.name, ops.release.name
_OWN_WAITS = *ops.ISSUES, *(x.name for x in (ops.dot_wait, ops.hold, ops.release, ops.copy_wait))


def delay_arrivals(everything: list[ir.Operation]) -> None:
    for block in {op.block for op in everything if ops.release.matches(op)}:
        for is_fenced, releases in itertools.groupby(inspect.children(block), _is_fenced_release):
            if is_fenced:
                _release_once_read(list(releases))
    for op in filter(ops.fill.matches, everything):
        _publish_behind_next_fence(op)


def _is_fenced_release(op: ir.Operation) -> bool:
    return ops.release.matches(op) and bool(memory.readers_to_fence(op.operands[0]))


def _release_once_read(releases: list[ir.Operation]) -> None:
    """Slots that TMA refills are released after a fence, which waits for the threads' reads.

    To avoid that stall, move the releases behind the next fence if no other wait comes first, or
    else behind the last dot wait before anything uses what the threads read.
    """
    block = inspect.children(releases[0].block)
    later = block[block.index(releases[-1]) + 1 : -1]
    readers = [op for x in releases for op in memory.readers_to_fence(x.operands[0])]
    place = _next_fence(later) or _last_free_wait(later, {x for op in readers for x in op.results})
    for release in releases[::-1] if place else ():
        release.move_after(place)


def _publish_behind_next_fence(fill: ir.Operation) -> None:
    """A fence stalls until the writes are done. Two become one, if no op between awaits others."""
    block = inspect.children(fill.block)
    own, *later = block[block.index(fill) + 1 :]
    arrivals = list(itertools.takewhile(lambda x: x.name in _ARRIVALS, later))
    place = next((x for x in later[len(arrivals) :] if not _is_private(x)), None)
    if ops.fence.matches(own) and ops.fence.matches(place):
        own.erase()
        for op in reversed(arrivals):
            op.move_after(place)


def _is_private(op: ir.Operation) -> bool:
    """Whether a warpgroup gets past it whatever the others do."""
    is_own = op.name in _OWN_WAITS or attributes.get(op, "scope") == "warp"
    return is_own or (ops.effect_of(op) == Effect.NONE and not op.regions)


def _next_fence(later: list[ir.Operation]) -> ir.Operation | None:
    for op in later:
        if ops.fence.matches(op):
            return op
        is_passed = ops.barrier.matches(op) or ops.fill.matches(op)
        if op.regions or (ops.effect_of(op) == Effect.ORDERED and not is_passed):
            break
    return None


def _last_free_wait(later: list[ir.Operation], read: set[ir.Value]) -> ir.Operation | None:
    found = None
    for op in later:
        if not read.isdisjoint(rewrite.inputs(op)) or ops.is_loop(op):
            break
        is_ordered = any(ops.effect_of(x) == Effect.ORDERED for x in (op, *inspect.walk(op)))
        if ops.dot_wait.matches(op):
            found = op
        elif is_ordered or memory.is_scratch(op):
            break
    return found
