"""Completes and checks the schedule that a program gives a loop."""

from tilewright.dialect import attributes, inspect, rewrite
from tilewright.dialect.analysis import memory
from tilewright.passes.scheduling import phases, staggers
from tilewright.passes.scheduling.timetable import BY_HAND, Timetable, position_of, record


def complete(table: Timetable) -> None:
    staggers.check(table)
    table.complete()
    if _fill_once_a_stage(table):
        table = Timetable(table.loop, table.function)
        table.complete()
    if attributes.get(table.loop, attributes.STAGGER) == "skew":
        phases.read_ahead(table)
        phases.await_ahead(table)
    table.check()
    table.write()
    record(table.loop, BY_HAND, "the program gives the loop a schedule")


def _fill_once_a_stage(table: Timetable) -> bool:
    """A scratch tile has one slot, so each stage that reads it gets a move of its own."""
    copies = {}
    for move in (x for x in table.ops if memory.is_scratch(x) and not position_of(x)):
        for use in list(move.result.uses):
            stage = table.positions[table.local(inspect.Op(use.owner))].stage
            if stage != table.positions[move].stage:
                if (move, stage) not in copies:
                    with rewrite.after(move):
                        copies[move, stage] = move.clone().result
                use.owner.operands[use.operand_number] = copies[move, stage]
    return bool(copies)
