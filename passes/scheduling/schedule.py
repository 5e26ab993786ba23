"""Chooses warp specialization, software pipelining and ping-pong, and writes them as attributes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, exits, fetches, indices, memory, scalars
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync
from tilewright.errors import CompileError
from tilewright.passes.base import Pass, remark
from tilewright.passes.scheduling import budget, modulo, occupancy, phases
from tilewright.passes.scheduling.modulo import steady_state
from tilewright.passes.scheduling.modulo.outline import outline
from tilewright.passes.scheduling.recipes.await_ahead import await_ahead
from tilewright.passes.scheduling.recipes.chain import chain
from tilewright.passes.scheduling.recipes.four_phases import four_phases, rotate
from tilewright.passes.scheduling.recipes.grouped_copies import (
    alternate,
    spread_copies,
)
from tilewright.passes.scheduling.recipes.multistage import multistage
from tilewright.passes.scheduling.recipes.overlap import overlap
from tilewright.passes.scheduling.recipes.ping_pong import ping_pong
from tilewright.passes.scheduling.recipes.register_prefetch import (
    fragment_prefetch,
    register_prefetch,
)
from tilewright.passes.scheduling.recipes.relay import relay
from tilewright.passes.scheduling.ring_depths import RingDepths
from tilewright.passes.scheduling.timetable import Timetable, position_of, set_position

# The share of the cycles that the modulo scheduler must get below. Recipes were tuned on a chip,
# and a second stage has costs that the model does not see.
_GAIN_OVER_RECIPE, _GAIN_BY_STAGES, _GAIN_BY_ORDER = 0.75, 0.8, 0.99
_MOST_ATTEMPTS = 8
_INDEX_OPS = ops.names_with(Trait.THREAD_LOCAL) | {ops.constant.name, ops.dim.name}
_MOST_OUTLINES = 128  # of the modulo scheduler's schedules, among which candidates are sought
_RECIPES: dict[Callable[[Timetable], bool], str] = {  # in the order of trying, and why each applies
    relay: "one dot feeds, through exponentials, an fp8 dot with an accumulator of its own",
    overlap: "dots feed, through other work, dots that only accumulate",
    chain: "the dots only accumulate loaded tiles",
    await_ahead: "threads only scale and add up dots of loaded tiles",
    alternate: "a dot that reads one ring feeds a dot that reads another",
    four_phases: "one dot feeds another, and each reads a ring",
    rotate: "one dot feeds another, and registers leave no second warp to hide the work between",
    ping_pong: "two warpgroups only accumulate what comes through rings",
    spread_copies: "the warps fill their own rings, and each ring feeds a dot",
    fragment_prefetch: "the two halves of a dot take only tiles that pass through registers",
    register_prefetch: "loaded tiles pass through registers into shared memory",
}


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
        double = {x: self._depths.asked(x) or 1 + inspect.repeats(x) for x in loads}
        share = occupancy.choose(function, budget.shared_bytes_needed(function, double), self.roles)
        # Only the math role learns where a loop stops.
        foreseen = [x for x in early if not exits.may_stop_around(x)]
        _assign_roles(function, everything, foreseen, share.has_load_role)
        automatic = []
        for loop in filter(ops.is_loop, everything):
            attributes.put(loop, attributes.RECIPES, None)
            table = Timetable(loop, function)
            if fetches.is_scheduled(loop):
                _complete_by_hand(function, table)
            elif _is_innermost_work(table):
                automatic.append(self._choose(table, loads, share.shared_bytes))
        for table in automatic:
            self._fetch_indices_ahead(table)
        self._depths.assign(function, loads, share.shared_bytes)
        for table in (table for table in automatic if not table.phases):
            self._prefetch(
                table, [x for x in early if x in table.index and not memory.by_load_role(x)]
            )

    @property
    def _depths(self) -> RingDepths:
        return RingDepths(self.stages, self.roles, self.overlap)

    def _choose(self, in_order: Timetable, loads: list, room: int) -> Timetable:
        """Write a recipe's schedule or the modulo scheduler's, or else program order."""
        function, loop = in_order.function, in_order.loop
        in_order.complete()
        declined: list[str] = []
        table, recipe = self._first_recipe(in_order, loads, room, declined) or (in_order, None)
        gain = _GAIN_OVER_RECIPE if recipe else _GAIN_BY_ORDER
        may_search = self.overlap and recipe not in self.recipes
        unpacks = not recipe and _unpacks_under_its_dot(table)
        if asked := may_search and self.candidate and self._candidate(table, loads, room):
            table, recipe = asked, None
            _record(loop, "modulo", "the option candidate asks for this order")
        elif unpacks and self.overlap:
            _record(loop, "program_order", "each part of the dot hides the unpacking of the next")
        elif searched := may_search and self._beat(table, gain, loads, room):
            table, recipe = searched, None
            _record(loop, "modulo", "the machine model rates this order best")
        elif recipe:
            _record(loop, recipe.__name__, _RECIPES.get(recipe, "the caller gave it"))
        else:
            for reason in declined:
                remark(function, loop, reason)
            reason = "no other order is rated faster" if table.dots else "no recipe applies"
            _record(loop, "program_order", reason if self.overlap else "the option overlap is off")
        table.write()
        if not self.turns or any(map(_is_staggered, inspect.ancestors(loop))):
            return table
        if table.phases and table.groups == 2:
            _stagger(loop, "skew", "the loop has phases and two warpgroups")
        elif recipe in (relay, overlap) and _can_take_turns(function, table):
            _stagger(loop, "turns", "the warpgroups never meet in the loop")
        elif len(table.dots) == 1 and inspect.has_leader(inspect.body(loop)):
            _stagger(loop, "turns", "the leader's next dot can then queue behind the others'")
        # Left alone, warpgroups would all do their own work at once, and then all wait for dots.
        elif not (recipe or unpacks) and _alternates(table) and _can_take_turns(function, table):
            _stagger(loop, "turns", "each warpgroup has work of its own between its dots")
        return table

    def _first_recipe(
        self, table: Timetable, loads: list, room: int, declined: list[str]
    ) -> tuple[Timetable, Callable[[Timetable], bool]] | None:
        takes_any = self.overlap and any(map(ops.is_dot, table.ops))
        for recipe in (*self.recipes, *(_RECIPES if takes_any else ())):
            attempt = Timetable(table.loop, table.function)
            if not recipe(attempt):
                continue
            try:
                with self._trial(attempt, loads):
                    if recipe not in (register_prefetch, await_ahead):  # which hold the least
                        _check_registers(table.function, attempt, loads)
                    if recipe in (relay, overlap) and self._starves_a_ring(attempt, loads, room):
                        continue
            except CompileError as error:
                declined.append(f"{recipe.__name__} declined: {error.message}")
                if recipe in self.recipes:
                    remark(table.function, table.loop, declined.pop())
                continue
            return attempt, recipe
        return None

    def _candidate(self, table: Timetable, loads: list, room: int) -> Timetable | None:
        """Of those that fit and really differ, the one that was asked for, or else the last."""
        found: dict[tuple, Timetable] = {}
        for attempt in itertools.islice(modulo.timetables(table, loads, room), _MOST_OUTLINES):
            attempt.complete()
            if (key := outline(attempt)) not in found:
                with contextlib.suppress(CompileError), self._trial(attempt, loads):
                    if not self._starves_a_ring(attempt, loads, room):
                        found[key] = attempt
            if len(found) == self.candidate:
                return attempt
        if any(map(ops.is_dot, table.ops)):
            problem = f"the modulo scheduler has {len(found) or 'none'} for this loop"
            remark(table.function, table.loop, f"candidate is {self.candidate}, but {problem}")
        return next(reversed(found.values()), None)

    def _beat(self, table: Timetable, gain: float, loads: list, room: int) -> Timetable | None:
        """The modulo scheduler's best that fits, if it takes at most this share of the cycles."""
        if not table.dots:
            return None
        blocks = table.target.shared_bytes // room
        cycles, floors = steady_state.estimate(table, blocks)
        if max(floors.values()) > gain * cycles:
            return None
        for attempt in itertools.islice(modulo.timetables(table, loads, room), _MOST_ATTEMPTS):
            with contextlib.suppress(CompileError), self._trial(attempt, loads):
                has_stages = any(at.stage for at in attempt.positions.values())
                limit = cycles * (min(gain, _GAIN_BY_STAGES) if has_stages else gain)
                is_faster = steady_state.estimate(attempt, blocks).cycles <= limit
                if is_faster and not self._starves_a_ring(attempt, loads, room):
                    return attempt
        return None

    @contextlib.contextmanager
    def _trial(self, attempt: Timetable, loads: list) -> Iterator[None]:
        """Complete a timetable, and write it for a while. It must be legal, and its rings fit."""
        try:
            attempt.complete()
            attempt.check()
            attempt.write()
            self._depths.least(attempt.function, loads)
            yield
        finally:
            _clear(attempt)

    def _starves_a_ring(self, table: Timetable, loads: list, room: int) -> bool:
        """Whether a tile would be waited for once it is requested, unlike in program order."""
        inner = [x for x in loads if x in table.index]
        least = self._depths.least(table.function, loads)

        def can_have(wanted: dict[ir.Operation, int]) -> bool:
            if any((self._depths.asked(x) or depth) < depth for x, depth in wanted.items()):
                return False
            depths = least | {x: self._depths.asked(x) or depth for x, depth in wanted.items()}
            return budget.shared_bytes_needed(table.function, depths) <= room

        if can_have({x: budget.prefetching_depth(x) for x in inner}):
            return False
        _clear(table)  # scratch tiles are shorter-lived in program order
        starves = can_have(dict.fromkeys(inner, 2))
        table.write()
        return starves

    def _fetch_indices_ahead(self, table: Timetable) -> None:
        """The indices that say which rows to load are themselves loaded an iteration earlier."""
        behind = table.upstream(filter(ops.load.matches, table.ops))
        lists = list(filter(indices.reads_tile, behind))
        is_free = all(x.name in _INDEX_OPS for x in table.sources_of(lists))
        is_free &= not _runs_under_a_dot(table, lists)
        if self.overlap and is_free and multistage(table, lists, 1):
            table.check()
            table.write()
            _record(table.loop, "multistage", "a row gather's indices can load an iteration ahead")

    def _prefetch(self, table: Timetable, loads: list) -> None:
        spare = [attributes.get(x, attributes.DEPTH) - budget.least_depth(x) for x in loads]
        if multistage(table, loads, ahead := min(spare, default=0)):
            table.check()
            table.write()
            _record(table.loop, "multistage", f"each ring has {ahead} or more slots to spare")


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


def _complete_by_hand(function: ir.Operation, table: Timetable) -> None:
    _check_stagger(table)
    table.complete()
    if _fill_once_a_stage(table):
        table = Timetable(table.loop, function)
        table.complete()
    if attributes.get(table.loop, attributes.STAGGER) == "skew":
        phases.read_ahead(table)
        phases.await_ahead(table)
    table.check()
    table.write()
    _record(table.loop, "by_hand", "the program gives the loop a schedule")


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


def _clear(table: Timetable) -> None:
    attributes.put(table.loop, attributes.PHASES, None)
    for op in table.ops:
        set_position(op, None)
        attributes.put(op, attributes.WAIT, None)


def _record(loop: ir.Operation, name: str, reason: str) -> None:
    earlier = attributes.get(loop, attributes.RECIPES, ())
    attributes.put(loop, attributes.RECIPES, (*earlier, (name, reason)))


def _stagger(loop: ir.Operation, kind: str, reason: str) -> None:
    attributes.put(loop, attributes.STAGGER, kind)
    _record(loop, kind, reason)


def _runs_under_a_dot(table: Timetable, lists: list) -> bool:
    """Whether a recipe has put a dot or a stage between these loads and those they serve."""
    at, products = table.positions, list(filter(ops.is_dot, table.ops))
    return all(
        at[x].stage < at[load].stage
        or any(at[x].order < at[dot].order < at[load].order for dot in products)
        for x in lists
        for load in filter(ops.load.matches, table.downstream([x]))
    )


def _check_registers(function: ir.Operation, table: Timetable, loads: list) -> None:
    routes = budget.load_role_routes(loads)
    in_flight = budget.registers_in_flight(table.dots)
    need = in_flight if table.dots else budget.registers_across_steps(table)
    have = budget.math_registers(table.target, inspect.threads_of(function).warps, routes, need)
    if len(table.dots) != 1 and need > have:
        when = "both dots in flight" if table.dots else "the tiles that it keeps"
        raise inspect.error_at(
            table.loop, f"with {when} a thread needs {need} registers, and has {have}"
        )


def _is_staggered(loop: ir.Operation) -> bool:
    return attributes.get(loop, attributes.STAGGER, "none") != "none"


def _check_stagger(table: Timetable) -> None:
    if _is_staggered(table.loop) and any(map(_is_staggered, inspect.ancestors(table.loop))):
        problem = "the warpgroups are already out of step in a loop around this one"
        raise inspect.error_at(table.loop, f"{problem}; stagger only one of them")
    if table.phases and Sync.PHASE not in table.target.sync:
        raise inspect.error_at(table.loop, f"{table.target.name} has no phases; use turns")
    is_skewed = attributes.get(table.loop, attributes.STAGGER) == "skew"
    if is_skewed and not (table.phases and table.groups == 2):
        raise inspect.error_at(table.loop, "a skew needs phases, and exactly two warpgroups")


def _is_innermost_work(table: Timetable) -> bool:
    if attributes.get(table.loop, attributes.PROGRAMS) or inspect.loops_in(table.loop):
        return False
    if any(ops.stop.matches(x) and not attributes.get(x, "idle") for x in table.ops):
        return False
    return any(ops.is_dot(x) or memory.is_ring_load(x) for x in table.ops)


def _unpacks_under_its_dot(table: Timetable) -> bool:
    return len(table.dots) == 1 and dot_flow.is_unpacked_in_parts(table.dots[0], table.index)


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
