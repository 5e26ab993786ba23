"""Leaves nothing but the additions between dots that each start from zero."""

from tilewright.dialect import inspect, ops, types
from tilewright.dialect.analysis import dot_flow, fetches, memory
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.scheduling.timetable import Position, Timetable


def await_ahead(table: Timetable) -> bool:
    """For loops whose threads scale and add up dots of a load role's tiles. The next iteration's
    tiles are waited for, and its scales read, under the last dot:

    dot[1] await[0] read[0] wait dot[1] add[1]
    """
    loads = list(filter(fetches.is_fetch, table.ops))
    if not table.dots or not all(map(memory.by_load_role, loads)):
        return False
    factors = {memory.origin(x) for dot in table.dots for x in dot_flow.factors(dot)}
    others = [user for x in loads if x not in factors for user in inspect.users(x.result)]
    if not factors.issubset(loads) or not all(map(fetches.reads_a_line, others)):
        return False
    if any(inspect.constant_of(x.operands[dot_flow.ACCUMULATOR]) != 0 for x in table.dots):
        return False
    for op in table.downstream(table.dots):
        is_light = ops.has(op, Trait.ELEMENTWISE) and not ops.has(op, Trait.TRANSCENDENTAL)
        if not (is_light and types.is_float(op.result.type)):
            return False
    for number, dot in enumerate(table.dots):
        table.positions[dot] = Position(1, 3 * number + 1)
        table.waits[dot] = Position(1, 3 * number + 3)
    under_the_last = Position(0, 3 * len(table.dots) - 1)
    table.positions |= dict.fromkeys(table.sources_of(loads), Position(0, 0))
    table.positions |= dict.fromkeys(others, under_the_last)
    table.waits |= dict.fromkeys(loads, under_the_last)
    return True
