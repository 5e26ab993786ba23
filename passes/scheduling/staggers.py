"""Ping-pong: whether a loop's warpgroups take turns at their dots, or run a phase apart."""

from mlir import ir

from tilewright.dialect import attributes, inspect, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.targets import Sync
from tilewright.passes.scheduling.recipes.catalogue import Recipe
from tilewright.passes.scheduling.timetable import Timetable, record


def choose(table: Timetable, recipe: Recipe | None, unpacks_under_dot: bool) -> None:
    """For a loop whose schedule the compiler chose."""
    function, loop = table.function, table.loop
    if any(map(_is_staggered, inspect.ancestors(loop))):
        return
    if table.phases and table.groups == 2:
        _stagger(loop, "skew", "the loop has phases and two warpgroups")
    elif recipe and recipe.delays_a_dot and _can_take_turns(function, table):
        _stagger(loop, "turns", "the warpgroups never meet in the loop")
    elif len(table.dots) == 1 and inspect.has_leader(inspect.body(loop)):
        _stagger(loop, "turns", "the leader's next dot can then queue behind the others'")
    # Left alone, warpgroups would all do their own work at once, and then all wait for dots.
    elif (
        not (recipe or unpacks_under_dot)
        and _alternates(table)
        and _can_take_turns(function, table)
    ):
        _stagger(loop, "turns", "each warpgroup has work of its own between its dots")


def check(table: Timetable) -> None:
    """For a loop with a hand schedule."""
    if _is_staggered(table.loop) and any(map(_is_staggered, inspect.ancestors(table.loop))):
        problem = "the warpgroups are already out of step in a loop around this one"
        raise inspect.error_at(table.loop, f"{problem}; stagger only one of them")
    if table.phases and Sync.PHASE not in table.target.sync:
        raise inspect.error_at(table.loop, f"{table.target.name} has no phases; use turns")
    is_skewed = attributes.get(table.loop, attributes.STAGGER) == "skew"
    if is_skewed and not (table.phases and table.groups == 2):
        raise inspect.error_at(table.loop, "a skew needs phases, and exactly two warpgroups")


def _stagger(loop: ir.Operation, kind: str, reason: str) -> None:
    attributes.put(loop, attributes.STAGGER, kind)
    record(loop, kind, reason)


def _is_staggered(loop: ir.Operation) -> bool:
    return attributes.get(loop, attributes.STAGGER, "none") != "none"


def _alternates(table: Timetable) -> bool:
    """Whether threads work on the result of just one dot, or make the only dot's operand."""
    others = {table.end, *table.dots}
    worked_on = [x for x in table.dots if not others.issuperset(inspect.users(x.result))]
    is_decoding = len(table.dots) == 1 and not types.is_shared(table.dots[0].operands[0].type)
    return len(worked_on) == 1 or is_decoding


def _can_take_turns(function: ir.Operation, table: Timetable) -> bool:
    """Ping-pong needs several warpgroups, and a loop in which they never wait for each other."""
    written = memory.written_regions(function)
    body = list(inspect.walk(table.loop))
    meets = any(memory.is_scratch(op) or memory.region_of(op) in written for op in body)
    meets |= any(memory.is_scratch(memory.origin(x)) for dot in table.dots for x in dot.operands)
    return table.groups > 1 and not meets
