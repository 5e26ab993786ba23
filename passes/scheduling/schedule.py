"""Chooses warp specialization, software pipelining and ping-pong, and writes them as attributes."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.dialect.analysis import exits, fetches, indices, memory, scalars
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget, hand_schedules, occupancy, staggers
from tilewright.passes.scheduling.choice import Chooser
from tilewright.passes.scheduling.recipes.catalogue import Recipe
from tilewright.passes.scheduling.recipes.multistage import multistage
from tilewright.passes.scheduling.ring_depths import RingDepths
from tilewright.passes.scheduling.timetable import Timetable, position_of, record

_INDEX_OPS = ops.names_with(Trait.THREAD_LOCAL) | {ops.constant.name, ops.dim.name}


@dataclass(frozen=True)
class Schedule(Pass):
    """Give loads a role and a ring depth, and the ops of each loop with dots a stage and an order.

    Requires routed operands. A loop that has any position already is scheduled by hand: it is
    completed and checked, and a broken dependence is an error. Elsewhere the first recipe that
    fits is taken, or program order, unless the modulo scheduler finds a clearly faster order.

        load; dot   ->   load {role, depth, stage, order}; dot {stage, order, wait}
    """

    name = "schedule"
    accepts = (Level.PLACED,)

    stages: int | None = None
    roles: bool | None = None
    overlap: bool = True
    turns: bool = True
    candidate: int | None = None  # which of the modulo scheduler's to take, however it is rated
    recipes: tuple[Callable[[Timetable], bool], ...] = field(default=(), repr=False)  # tried first

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        loads = list(filter(memory.is_ring_load, everything))
        early = [x for x in scalars.early_loads(function) if x in loads]
        depths = RingDepths(self.stages, self.roles, self.overlap)
        double = {x: depths.asked(x) or 1 + inspect.repeats(x) for x in loads}
        share = occupancy.choose(function, budget.shared_bytes_needed(function, double), self.roles)
        # Only the math role learns where a loop stops.
        foreseen = [x for x in early if not exits.may_stop_around(x)]
        _assign_roles(function, everything, foreseen, share.has_load_role)
        given = [Recipe(x, "the caller gave it") for x in self.recipes]
        chooser = Chooser(loads, share.shared_bytes, depths, given, self.overlap, self.candidate)
        automatic = []
        for loop in filter(ops.is_loop, everything):
            attributes.put(loop, attributes.RECIPES, None)
            table = Timetable(loop, function)
            if fetches.is_scheduled(loop):
                hand_schedules.complete(table)
            elif _is_innermost_work(table):
                choice = chooser.choose(table)
                choice.table.write()
                if self.turns:
                    staggers.choose(*choice)
                automatic.append(choice.table)
        for table in automatic if self.overlap else ():
            _fetch_indices_ahead(table)
        depths.assign(function, loads, share.shared_bytes)
        by_math_role = [x for x in early if not memory.by_load_role(x)]
        for table in (table for table in automatic if not table.phases):
            _use_spare_slots(table, [x for x in by_math_role if x in table.index])


def _fetch_indices_ahead(table: Timetable) -> None:
    """The indices that say which rows to load are themselves loaded an iteration earlier."""
    behind = table.upstream(filter(ops.load.matches, table.ops))
    lists = list(filter(indices.reads_tile, behind))
    is_free = all(x.name in _INDEX_OPS for x in table.sources_of(lists))
    if is_free and not _runs_under_a_dot(table, lists):
        _load_ahead(table, lists, 1, "a row gather's indices can load an iteration ahead")


def _use_spare_slots(table: Timetable, loads: list) -> None:
    spare = [attributes.get(x, attributes.DEPTH) - budget.least_depth(x) for x in loads]
    ahead = min(spare, default=0)
    _load_ahead(table, loads, ahead, f"each ring has {ahead} or more slots to spare")


def _load_ahead(table: Timetable, loads: list, iterations: int, reason: str) -> None:
    if multistage(table, loads, iterations):
        table.check()
        table.write()
        record(table.loop, "multistage", reason)


def _assign_roles(function: ir.Operation, everything: list, early: list, by_default: bool) -> None:
    for op in everything:
        if position_of(op) and not ops.is_loop(op.parent):
            raise inspect.error_at(op, "only an op directly in a loop has a stage or an order")
        asked = attributes.get(op, attributes.ROLE)
        if not memory.is_ring_load(op):
            _check_depth_in_registers(op)
        if asked == "load" and "load" not in inspect.target_of(function).roles:
            raise inspect.error_at(
                op, "this target has no load role; give the load an earlier stage"
            )
        if op in early and asked is None and by_default:
            attributes.put(op, attributes.ROLE, "load")
        elif op not in early and asked == "load":
            rule = "rings, from memory that is only read, at places that need no result"
            raise inspect.error_at(op, f"the load role cannot take this op; it fills {rule}")


def _check_depth_in_registers(op: ir.Operation) -> None:
    """Registers hold this iteration's tile and the next one's, if `prefetch-loads` can move it."""
    if depth := attributes.get(op, attributes.DEPTH):
        loop = fetches.loop_of(op)
        if loop is None or fetches.is_scheduled(loop):
            raise inspect.error_at(op, "this load does not go through a ring, so it has no depth")
        if depth > 2:
            raise inspect.error_at(op, "no ring takes this load, so its depth is 1 or 2")


def _runs_under_a_dot(table: Timetable, lists: list) -> bool:
    """Whether a recipe has put a dot or a stage between these loads and those they serve."""
    at, products = table.positions, list(filter(ops.is_dot, table.ops))
    return all(
        at[x].stage < at[load].stage
        or any(at[x].order < at[dot].order < at[load].order for dot in products)
        for x in lists
        for load in filter(ops.load.matches, table.downstream([x]))
    )


def _is_innermost_work(table: Timetable) -> bool:
    if attributes.get(table.loop, attributes.PROGRAMS) or inspect.loops_in(table.loop):
        return False
    if any(ops.stop.matches(x) and not attributes.get(x, "idle") for x in table.ops):
        return False
    return any(ops.is_dot(x) or memory.is_ring_load(x) for x in table.ops)
