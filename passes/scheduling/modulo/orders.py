"""What follows from the order of a step's tasks: their stages, their waits and their storage.

Each task takes the earliest stage that its dependences allow, and each dot is waited for as late
as it can be, but in the step that issues it, since ptxas keeps nothing else in flight.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.passes.scheduling.modulo.steady_state import MEETING, Event, Kind
from tilewright.passes.scheduling.modulo.tasks import Graph, Tile
from tilewright.passes.scheduling.timetable import Position, Timetable

_LAST_STAGE = 2
_REGISTERS_A_STAGE = 12  # for its own iteration number, slots and addresses
_REGISTERS_A_SLOT = 2  # of a scratch tile's ring, where a branch or a reduction crowds the rest


class Plan(NamedTuple):
    order: tuple[int, ...]  # of the tasks
    stages: list[int]  # by task
    waits: dict[int, int]  # by dot, the place in `order` in front of which it is waited for
    registers: int
    copied_registers: int  # of tiles that live longer than a step, and so change registers
    shared_bytes: int  # with one slot to fill ahead in each ring


def plans(graph: Graph, order: tuple[int, ...]) -> list[Plan]:
    """None if no stages make the order legal. Two if a dot's next operand can either wait for its
    registers, or take others."""
    places = sorted(range(len(order)), key=order.__getitem__)
    if (stages := _stages(graph, places)) is None:
        return []
    thrifty, eager = (_waits(graph, places, stages, reuses) for reuses in (True, False))
    choices = [thrifty] if thrifty == eager else [thrifty, eager]
    return list(filter(None, (_plan(graph, order, places, stages, x) for x in choices)))


def _plan(
    graph: Graph,
    order: tuple[int, ...],
    places: list[int],
    stages: list[int],
    waits: dict[int, int],
) -> Plan | None:
    count = len(order)
    live, copied, shared, slots = [0] * count, 0, 0, 0
    for tile in graph.tiles:
        ends = [
            (stages[task] + distance) * count + (waits[task] - 1 if is_operand else places[task])
            for task, distance, is_operand in tile.uses
        ]
        if tile.maker is None:
            first, last = min(ends) // count, max(ends) // count
            shared += tile.shared_bytes * max(last - first + 2, last + 1)
            continue
        if _is_scratch(tile):
            shared += tile.shared_bytes * _slots(tile, stages)
            slots += _slots(tile, stages) - 1
            continue
        start = stages[tile.maker] * count + places[tile.maker]
        # A task can replace what it reads, but not what a dot is still reading.
        if max(end + use.is_operand for end, use in zip(ends, tile.uses)) - start > count:
            if graph.tasks[tile.maker].is_dot:  # it would be moved while the next is in flight
                return None
            copied += tile.registers
            live[places[tile.maker]] += tile.registers
        for time in range(start + 1, max(ends) + 1):
            live[time % count] += tile.registers
    # Between dots and waits, neighbouring tasks run element by element.
    pinned = {*waits.values(), *(places[dot] + after for dot in waits for after in (0, 1))}
    passing = [graph.tasks[task].passing_registers for task in order]
    passing = [x and x + _REGISTERS_A_SLOT * slots for x in passing]
    registers = max(live[x] + passing[x] for x in range(count) if passing[x] or x in pinned)
    registers += _REGISTERS_A_STAGE * max(
        (_last_handover(x, stages) for x in graph.tiles), default=0
    )
    return Plan(order, stages, waits, registers, copied, shared)


def _is_scratch(tile: Tile) -> bool:
    return tile.maker is not None and tile.shared_bytes > 0


def _last_handover(tile: Tile, stages: list[int]) -> int:
    """The last stage that takes the tile from an earlier one, unless by a ring's counter alone."""
    first = -1 if tile.maker is None else stages[tile.maker]
    last = max(stages[x.task] for x in tile.uses)
    return last if last > first and not tile.may_be_a_ring else 0


def _slots(scratch: Tile, stages: list[int]) -> int:
    return 1 + max(stages[x.task] for x in scratch.uses) - stages[scratch.maker or 0]


def _stages(graph: Graph, places: list[int]) -> list[int] | None:
    least = [  # a task, another, and by how many stages the second follows
        (source, task, (places[task] <= places[source]) - distance)
        for task, each in enumerate(graph.tasks)
        for source, distance in each.needs
    ]
    # A scratch tile with one slot is read in the stage that writes it.
    single = (x for x in graph.tiles if _is_scratch(x) and not x.may_be_a_ring)
    least += [(x.task, tile.maker or 0, 0) for tile in single for x in tile.uses]
    stages, changed = [0] * len(places), True
    while changed:
        changed = False
        for first, second, gap in least:
            if stages[second] < stages[first] + gap:
                stages[second], changed = stages[first] + gap, True
                if stages[second] > _LAST_STAGE:
                    return None
    # What only reads rings gains nothing by being early.
    for task in reversed(range(len(places))):
        if not any(distance == 0 for _, distance in graph.tasks[task].needs):
            latest = [stages[b] - gap for a, b, gap in least if a == task != b]
            stages[task] = min([*latest, max(stages)]) if latest else stages[task]
    return stages


def _waits(graph: Graph, places: list[int], stages: list[int], reuses: bool) -> dict[int, int]:
    dots = sorted((n for n, x in enumerate(graph.tasks) if x.is_dot), key=places.__getitem__)
    waits = dict.fromkeys(dots, len(places))
    for task, each in enumerate(graph.tasks):
        for dot, distance in each.needs:
            is_chained = graph.tasks[dot].chains_into == task
            if dot in waits and stages[task] + distance == stages[dot] and not is_chained:
                waits[dot] = min(waits[dot], places[task])
    for tile in (x for x in graph.tiles if (_slots(x, stages) == 1 if _is_scratch(x) else reuses)):
        # The next operand takes the place of the one that a dot is reading.
        for dot, _, is_operand in tile.uses:
            if is_operand and tile.maker is not None and places[tile.maker] > places[dot]:
                waits[dot] = min(waits[dot], places[tile.maker])
    for later, earlier in itertools.pairwise(reversed(dots)):  # dots finish in order
        waits[earlier] = min(waits[earlier], waits[later])
    return waits


def events_of(graph: Graph, chosen: Plan) -> Iterator[Event]:
    meetings = {x.maker for x in graph.tiles if x.may_be_a_ring and _slots(x, chosen.stages) == 1}
    for place in range(len(chosen.order) + 1):
        yield from (Event(Kind.WAIT, dot=x) for x, at in chosen.waits.items() if at == place)
        for number in chosen.order[place : place + 1]:
            task = graph.tasks[number]
            yield Event(Kind.ISSUE if task.is_dot else Kind.WORK, task.work, number)
            if number in meetings:
                yield MEETING


def fill_in(table: Timetable, graph: Graph, chosen: Plan) -> None:
    """Tasks take the even orders, and waits the odd ones."""
    for place, number in enumerate(chosen.order):
        task, stage = graph.tasks[number], chosen.stages[number]
        table.positions |= dict.fromkeys(task.ops, Position(stage, 2 * place + 2))
        if task.is_dot:
            table.waits[task.ops[0]] = Position(stage, 2 * chosen.waits[number] + 1)
