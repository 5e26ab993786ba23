"""Chooses one loop's timetable: a recipe's, the modulo scheduler's, or program order."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import inspect, ops
from tilewright.dialect.analysis import dot_flow
from tilewright.errors import CompileError
from tilewright.passes.base import remark
from tilewright.passes.scheduling import budget, modulo
from tilewright.passes.scheduling.modulo import steady_state
from tilewright.passes.scheduling.modulo.outline import outline
from tilewright.passes.scheduling.recipes.catalogue import RECIPES, Recipe
from tilewright.passes.scheduling.ring_depths import RingDepths
from tilewright.passes.scheduling.timetable import Timetable, record

# The share of the cycles that the modulo scheduler must get below. Recipes were tuned on a chip,
# and a second stage has costs that the model does not see.
_GAIN_OVER_RECIPE, _GAIN_BY_STAGES, _GAIN_BY_ORDER = 0.75, 0.8, 0.99
_MOST_ATTEMPTS = 8
_MOST_OUTLINES = 128  # of the modulo scheduler's schedules, among which candidates are sought


class Choice(NamedTuple):
    table: Timetable
    recipe: Recipe | None = None
    unpacks_under_dot: bool = False


@dataclass(frozen=True)
class Chooser:
    """What the loops of one kernel have in common."""

    loads: list[ir.Operation]  # all those into rings
    room: int  # a block's shared memory
    depths: RingDepths
    callers_recipes: Sequence[Recipe]
    overlap: bool
    candidate: int | None

    def choose(self, in_order: Timetable) -> Choice:
        """Records the reason on the loop, but leaves the positions to be written."""
        in_order.complete()
        declined: list[str] = []
        table, recipe = self._first_recipe(in_order, declined) or (in_order, None)
        loop, unpacks = table.loop, not recipe and _unpacks_under_its_dot(table)
        gain = _GAIN_OVER_RECIPE if recipe else _GAIN_BY_ORDER
        may_search = self.overlap and recipe not in self.callers_recipes
        if asked := may_search and self.candidate and self._candidate(table):
            table, recipe = asked, None
            record(loop, "modulo", "the option candidate asks for this order")
        elif unpacks and self.overlap:
            record(loop, "program_order", "each part of the dot hides the unpacking of the next")
        elif searched := may_search and self._beat(table, gain):
            table, recipe = searched, None
            record(loop, "modulo", "the machine model rates this order best")
        elif recipe:
            record(loop, recipe.name, recipe.applies_when)
        else:
            for reason in declined:
                remark(table.function, loop, reason)
            reason = "no other order is rated faster" if table.dots else "no recipe applies"
            record(loop, "program_order", reason if self.overlap else "the option overlap is off")
        return Choice(table, recipe, unpacks)

    def _first_recipe(
        self, table: Timetable, declined: list[str]
    ) -> tuple[Timetable, Recipe] | None:
        takes_any = self.overlap and any(map(ops.is_dot, table.ops))
        for recipe in (*self.callers_recipes, *(RECIPES if takes_any else ())):
            attempt = Timetable(table.loop, table.function)
            if not recipe.fill_in(attempt):
                continue
            try:
                with self._trial(attempt):
                    if not recipe.is_thrifty:
                        _check_registers(attempt, self.loads)
                    if recipe.delays_a_dot and self._starves_a_ring(attempt):
                        continue
            except CompileError as error:
                declined.append(f"{recipe.name} declined: {error.message}")
                if recipe in self.callers_recipes:
                    remark(table.function, table.loop, declined.pop())
                continue
            return attempt, recipe
        return None

    def _candidate(self, table: Timetable) -> Timetable | None:
        """Of those that fit and really differ, the one that was asked for, or else the last."""
        found: dict[tuple, Timetable] = {}
        for attempt in self._searched(table, _MOST_OUTLINES):
            attempt.complete()
            if (key := outline(attempt)) not in found:
                with contextlib.suppress(CompileError), self._trial(attempt):
                    if not self._starves_a_ring(attempt):
                        found[key] = attempt
            if len(found) == self.candidate:
                return attempt
        if any(map(ops.is_dot, table.ops)):
            problem = f"the modulo scheduler has {len(found) or 'none'} for this loop"
            remark(table.function, table.loop, f"candidate is {self.candidate}, but {problem}")
        return next(reversed(found.values()), None)

    def _beat(self, table: Timetable, gain: float) -> Timetable | None:
        """The modulo scheduler's best that fits, if it takes at most this share of the cycles."""
        if not table.dots:
            return None
        blocks = table.target.shared_bytes // self.room
        cycles, floors = steady_state.estimate(table, blocks)
        if max(floors.values()) > gain * cycles:
            return None
        for attempt in self._searched(table, _MOST_ATTEMPTS):
            with contextlib.suppress(CompileError), self._trial(attempt):
                has_stages = any(at.stage for at in attempt.positions.values())
                limit = cycles * (min(gain, _GAIN_BY_STAGES) if has_stages else gain)
                is_faster = steady_state.estimate(attempt, blocks).cycles <= limit
                if is_faster and not self._starves_a_ring(attempt):
                    return attempt
        return None

    def _searched(self, table: Timetable, most: int) -> Iterator[Timetable]:
        return itertools.islice(modulo.timetables(table, self.loads, self.room), most)

    @contextlib.contextmanager
    def _trial(self, attempt: Timetable) -> Iterator[None]:
        """Complete a timetable, and write it for a while. It must be legal, and its rings fit."""
        try:
            attempt.complete()
            attempt.check()
            attempt.write()
            self.depths.least(attempt.function, self.loads)
            yield
        finally:
            attempt.erase()

    def _starves_a_ring(self, table: Timetable) -> bool:
        """Whether some ring would have no slot to fill ahead, though it has in program order."""
        inner = [x for x in self.loads if x in table.index]
        least = self.depths.least(table.function, self.loads)

        def can_have(wanted: dict[ir.Operation, int]) -> bool:
            given = {x: self.depths.asked(x) or depth for x, depth in wanted.items()}
            if any(given[x] < depth for x, depth in wanted.items()):
                return False
            return budget.shared_bytes_needed(table.function, least | given) <= self.room

        if can_have({x: budget.prefetching_depth(x) for x in inner}):
            return False
        table.erase()  # scratch tiles are shorter-lived in program order
        starves = can_have(dict.fromkeys(inner, 2))
        table.write()
        return starves


def _check_registers(table: Timetable, loads: list) -> None:
    routes = budget.load_role_routes(loads)
    in_flight = budget.registers_in_flight(table.dots)
    need = in_flight if table.dots else budget.registers_across_steps(table)
    have = budget.math_registers(
        table.target, inspect.threads_of(table.function).warps, routes, need
    )
    if len(table.dots) != 1 and need > have:
        when = "both dots in flight" if table.dots else "the tiles that it keeps"
        raise inspect.error_at(
            table.loop, f"with {when} a thread needs {need} registers, and has {have}"
        )


def _unpacks_under_its_dot(table: Timetable) -> bool:
    return len(table.dots) == 1 and dot_flow.is_unpacked_in_parts(table.dots[0], table.index)
