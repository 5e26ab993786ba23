"""Places a ring's reads and waits among the phases of a skewed loop."""

import bisect

from tilewright.dialect import ops
from tilewright.dialect.analysis import memory
from tilewright.passes.scheduling.timetable import Position, Timetable, position_of

# One warpgroup runs a phase behind, so two barriers order their accesses to a slot.
SKEWED_DISTANCE = 2


def read_ahead(table: Timetable) -> None:
    """Move each read that has no stated position from its dot's phase to the one before, if that
    has no dot. The other warpgroup's dot then hides it. Requires a complete timetable."""
    at, count = table.positions, len(_starts(table))
    busy = {number(table, at[x]) % count for x in table.ops if ops.is_dot(x)}
    for load in filter(memory.is_ring_load, table.ops):
        for read in memory.readers(load.result):
            if read not in table.index or position_of(read) or not ops.move.matches(read):
                continue
            phase = number(table, at[read]) - 1
            is_landed = phase - SKEWED_DISTANCE >= number(table, at[load])
            if is_landed and (phase + 1) % count in busy and phase % count not in busy:
                for op in {read, *table.upstream([read])}:
                    at[op] = min(at[op], _end_of(table, phase))


def await_ahead(table: Timetable) -> None:
    """Wait for each copy as late as the loop's own barriers can still order it before its reads."""
    at = table.positions
    for load in (x for x in table.ops if memory.is_ring_load(x) and x not in table.waits):
        first = min((at[table.local(x)] for x in memory.readers(load.result)), default=at[load])
        phase = number(table, first) - SKEWED_DISTANCE
        if phase >= number(table, at[load]):
            table.waits[load] = max(_end_of(table, phase), at[load])
            for op in table.downstream([load]):
                at[op] = max(at[op], table.waits[load])


def _starts(table: Timetable) -> list[int]:
    return sorted(set(table.phases or ()))


def number(table: Timetable, at: Position) -> int:
    """Of a phase, counted through all the stages."""
    starts = _starts(table)
    return at.stage * len(starts) + bisect.bisect_right(starts, at.order) - 1


def _end_of(table: Timetable, phase: int) -> Position:
    starts = _starts(table)
    stage, within = divmod(phase, len(starts))
    last = max(starts[-1], *(at.order for at in table.positions.values()))
    return Position(stage, starts[within + 1] - 1 if within + 1 < len(starts) else last)
