"""Looks for the order of a step's tasks that gives the fewest cycles an iteration.

From program order, with and without rings, it moves one task at a time, and goes on from the best
order that it has not yet varied. Its effort is counted in tasks, so the result is always the same.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.passes.scheduling.modulo import orders, steady_state
from tilewright.passes.scheduling.modulo.orders import Plan
from tilewright.passes.scheduling.modulo.tasks import Graph

_EFFORT = 12_000  # tasks placed, over all the orders that are timed
_CHEAP = 8  # how much less it takes to find an order's stages than to time it
_STAGE = 0.03  # of the cycles, for each stage's longer prologue and epilogue
_OVERFLOW = 0.02  # of the cycles, for each register or KiB too many, so that the search can pass by
_TIE = 1e-4  # of the cycles, for each register


class Room(NamedTuple):
    """What a loop has to itself. Storage counts from what program order takes."""

    groups: int
    blocks: int
    dot_latency: int
    least_cycles: float
    more_registers: int
    shared_bytes: int


def best_plans(graph: Graph, room: Room) -> list[Plan]:
    """Those that fit, best first. Empty if program order is not legal for the tasks."""
    start = tuple(range(len(graph.tasks)))
    if (first := next(iter(orders.plans(graph, start)), None)) is None:
        return []
    registers = first.registers + room.more_registers
    shared_bytes = max(first.shared_bytes, room.shared_bytes)

    def overflow(plan: Plan) -> float:
        return max(plan.registers - registers, 0) + max(plan.shared_bytes - shared_bytes, 0) / 1024

    def cost(plan: Plan) -> float:
        events = steady_state.merged(orders.events_of(graph, plan))
        cycles = steady_state.cycles_of(events, room.groups, room.blocks, room.dot_latency)
        cycles = max(cycles + room.groups * plan.copied_registers, room.least_cycles)
        penalty = _STAGE * max(plan.stages) + _OVERFLOW * overflow(plan) + _TIE * plan.registers
        return cycles * (1 + penalty)

    seeds = [first, *(x for order in _with_rings(graph) for x in orders.plans(graph, order))]
    found = sorted((cost(plan), number, plan) for number, plan in enumerate(seeds))
    frontier, seen, effort = list(found), {x.order for x in seeds}, 0.0
    while frontier and effort < _EFFORT:
        varied = heapq.heappop(frontier)[2].order[graph.fixed :]
        for order in (start[: graph.fixed] + rest for rest in _moves(varied)):
            if order in seen or effort >= _EFFORT:
                continue
            seen.add(order)
            effort += len(order) / _CHEAP
            for plan in orders.plans(graph, order):
                effort += len(order)
                found.append((cost(plan), len(found), plan))
                heapq.heappush(frontier, found[-1])
    return [plan for *_, plan in sorted(found) if not overflow(plan)]


def _with_rings(graph: Graph) -> Iterator[tuple[int, ...]]:
    """For each tile that may have a ring, program order with its write put off to the step's end,
    and with the threads' work that follows from it."""
    for tile in (x for x in graph.tiles if x.may_be_a_ring):
        later = {tile.maker}
        for number, task in enumerate(graph.tasks):
            later |= {number for source, distance in task.needs if source in later and not distance}
        is_late = [n in later and not task.is_dot for n, task in enumerate(graph.tasks)]
        yield tuple(sorted(range(len(is_late)), key=is_late.__getitem__))


def _moves(order: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The shortest first, and then the same cycle with the step beginning elsewhere."""
    count = len(order)
    for distance in range(1, count):
        for here in range(count):
            rest = order[:here] + order[here + 1 :]
            for there in (here - distance, here + distance):
                if 0 <= there < count:
                    yield (*rest[:there], order[here], *rest[there:])
    yield from (order[cut:] + order[:cut] for cut in range(1, count))
