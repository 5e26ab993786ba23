"""Times a pipelined loop's steps, by running a multiprocessor's blocks on the machine model.

A block's warpgroups are taken to run in step, as Hopper's were measured to: it interleaves their
dots, so they finish together, and ping-pong changes that little. Other blocks are independent.
"""

import enum
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.dialect.analysis import memory, work
from tilewright.dialect.analysis.work import Work
from tilewright.passes.scheduling.timetable import Timetable

_WARM_STEPS, _TIMED_STEPS = 2, 2


class Kind(enum.Enum):
    ISSUE = enum.auto()  # of an asynchronous dot
    WAIT = enum.auto()
    WORK = enum.auto()


class Event(NamedTuple):
    kind: Kind
    work: Work = Work()
    dot: int = 0  # that it issues or waits for
    lag: int = 0  # how many steps ago that was issued


# Where dots read what other warpgroups have just written, all must meet, before and after.
MEETING = Event(Kind.WORK, Work(latency=400))


class Estimate(NamedTuple):
    """Of one iteration of one block, in cycles."""

    cycles: float
    floors: dict[str, float]  # for which each unit is held

    @property
    def bound(self) -> str:
        """The busiest unit, unless even that is idle for a fifth of the time."""
        unit = max(self.floors, key=self.floors.__getitem__)
        return unit if self.floors[unit] >= 0.8 * self.cycles else "dependences"


def cycles_of(events: Sequence[Event], groups: int, blocks: int, dot_latency: int) -> float:
    """Each block runs the events in order, and each unit serves whoever asked first."""
    steps = _WARM_STEPS + _TIMED_STEPS
    finished: dict[tuple[int, int, int], float] = {}  # by block, dot and step
    ends = [0.0] * steps
    matrix = vector = 0.0  # when each is next free
    ready = [(0.0, block, 0) for block in range(blocks)]
    while ready:
        clock, block, number = heapq.heappop(ready)
        step, place = divmod(number, len(events))
        if not place and step:
            ends[step - 1] += clock
        if step == steps:
            continue
        kind, asked, dot, lag = events[place]
        if asked.matrix:
            matrix = max(matrix, clock) + groups * asked.matrix
        if kind is Kind.ISSUE:
            finished[block, dot, step] = matrix + dot_latency
        elif kind is Kind.WAIT:
            clock = max(clock, finished.get((block, dot, step - lag), 0))
        else:
            clock = matrix if asked.matrix else clock
            vector = max(vector, clock) + groups * asked.busy
            clock = max(vector, clock + asked.serial) + asked.latency
        heapq.heappush(ready, (clock, block, number + 1))
    elapsed = (ends[-1] - ends[_WARM_STEPS - 1]) / (blocks * _TIMED_STEPS)
    # A few steps can borrow time from those that follow, but no unit works faster than it can.
    held = [sum(x.work.matrix for x in events), sum(x.work.busy for x in events)]
    return max(elapsed / blocks, groups * max(held))


def estimate(table: Timetable, blocks: int = 1) -> Estimate:
    """For any complete timetable, with this many blocks on a multiprocessor."""
    model, timed = work.Model(table.function), []
    for number, op in enumerate(table.ops):
        at, asked = table.positions[op], model.of(op)
        if op in table.dots:
            done = table.done(op)
            timed.append(((at.order, number, 0), Event(Kind.ISSUE, asked, number)))
            wait = Event(Kind.WAIT, dot=number, lag=done.stage - at.stage)
            timed.append(((done.order, number, 1), wait))
        elif any(asked):
            timed.append(((at.order, number, 0), Event(Kind.WORK, asked)))
            if memory.is_scratch(op) and table.may_be_a_ring(op):
                stages = {table.positions[x].stage for x in memory.readers(op.result)}
                timed += [((at.order, number, 1), MEETING)] * (stages == {at.stage})
    events = merged([event for _, event in sorted(timed, key=lambda x: x[0])]) or [Event(Kind.WORK)]
    everything = work.total(x.work for x in events)
    floors = {
        unit: table.groups * x for unit, x in everything._asdict().items() if unit != "latency"
    }
    floors["copy"] = memory.ring_traffic(table.ops) / model.timing.copied_bytes
    cycles = cycles_of(events, table.groups, blocks, model.timing.dot_latency)
    return Estimate(max(cycles, floors["copy"]), floors)


def merged(events: Iterable[Event]) -> list[Event]:
    """The assembler interleaves neighbouring work, so its units overlap."""
    found: list[Event] = []
    for event in events:
        pair = *found[-1:], event
        if len(pair) == 2 and all(x.kind is Kind.WORK and not x.work.matrix for x in pair):
            event = event._replace(work=work.total([found.pop().work, event.work]))
        found.append(event)
    return found
