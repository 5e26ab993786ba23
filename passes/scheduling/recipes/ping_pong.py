"""Lets one warpgroup multiply while the other copies and reads."""

from tilewright.dialect import ops
from tilewright.dialect.analysis import dot_flow, memory
from tilewright.dialect.targets import Sync
from tilewright.passes.scheduling import phases
from tilewright.passes.scheduling.timetable import Position, Timetable

_LAST = 2  # the stage of all but the fetching
_PHASE = 10  # orders in a phase


def ping_pong(table: Timetable) -> bool:
    """For two warpgroups whose dots only accumulate what comes through rings. Each dot has a phase,
    after one for all that it needs. A copy starts as soon as its slot is free:

    read A, B[2] copy A[1] | first dot[2] | read A[2] copy B[0] await A, B[1] | second dot[2]
    """
    dots = list(filter(ops.is_dot, table.ops))
    if Sync.PHASE not in table.target.sync or table.groups != 2:
        return False
    if not any(map(memory.is_ring_load, table.ops)) or any(map(dot_flow.feeds_a_dot, dots)):
        return False
    if any(x.regions or memory.is_scratch(x) or memory.writes(x) for x in table.ops):
        return False
    fetching = table.sources_of(filter(ops.load.matches, table.ops))
    after = table.downstream(dots).difference(dots)
    if not fetching.isdisjoint(dots) or not all(map(ops.join.matches, after)):
        return False
    at, table.phases = table.positions, tuple(range(0, 2 * len(dots) * _PHASE, _PHASE))
    at |= dict.fromkeys(table.ops, Position(_LAST, table.phases[-1]))
    for dot, start in reversed(list(zip(dots, table.phases[::2]))):
        at |= dict.fromkeys(table.upstream([dot]), Position(_LAST, start))
        at[dot] = Position(_LAST, start + _PHASE)
    # A lone dot has too few phases for its copies to land within a step.
    slots, count = 2 if len(dots) > 1 else 3, len(table.phases)
    starts = dict.fromkeys(filter(ops.load.matches, table.ops), Position(_LAST - 1, 1))
    for load in filter(memory.is_ring_load, starts):
        last_read = max(at[x].order for x in memory.readers(load.result)) // _PHASE
        steps, phase = divmod(last_read + phases.SKEWED_DISTANCE, count)
        starts[load] = Position(_LAST - slots + steps, phase * _PHASE + 1)
    for load in sorted(starts, key=starts.__getitem__, reverse=True):
        at |= dict.fromkeys(table.sources_of([load]), starts[load])
    phases.await_ahead(table)
    return True
