"""What a `for` statement can go over: a range at run time, or compile-time items, unrolled."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active, conversion, dtypes, functions, limits, schedules
from tilewright.language.tile import Tile


@dataclass(frozen=True, eq=False)
class Range:
    """The bounds of a run-time loop. Each is a Python int or an integer scalar."""

    start: Any
    stop: Any
    step: Any
    schedule: tuple[tuple[str, Any], ...] = ()  # the loop's settings, by name

    def __iter__(self) -> Iterator[int]:
        active.builder()  # a helper being tried as plain Python is inlined instead
        raise CompileError(
            "this range is known only at run time, so it cannot be unrolled, zipped or enumerated; "
            "write `for i in range(...)`"
        )

    def __reversed__(self) -> "Range":
        if isinstance(self.step, Tile):
            raise CompileError("a range can be reversed only if its step is a compile-time integer")
        trips = functions.cdiv(self.stop - self.start, self.step)
        last = self.start + (trips - 1) * self.step
        return Range(last, self.start - self.step, -self.step, self.schedule)

    @property
    def descends(self) -> bool:
        return not isinstance(self.step, Tile) and self.step < 0

    def rising_bounds(self) -> list[Tile]:
        """The start, stop and positive step of a counter that makes as many trips."""
        bounds = (self.start, self.stop, self.step)
        if self.descends:
            bounds = (0, self.start - self.stop, -self.step)
        start, stop, step = (conversion.as_index(bound, "a loop's bound") for bound in bounds)
        if isinstance(self.step, Tile):
            functions.assume(step > 0)
            step = functions.maximum(step, 1)  # a broken promise must not hang the device
        return [start, stop, step]

    def index_at(self, counter: Tile) -> Tile:
        return (
            conversion.as_index(self.start, "a loop's bound") - counter
            if self.descends
            else counter
        )


def range(*bounds: Any, stagger: Any = None, phases: Any = None, groups: Any = None) -> Range:
    """Python's `range` for a run-time loop, with the loop's part of a schedule."""
    if not 1 <= len(bounds) <= 3:
        raise CompileError(f"range takes 1 to 3 bounds, not {len(bounds)}")
    checked = [_bound(bound) for bound in bounds]
    start, stop, step = (0, *checked, 1) if len(checked) == 1 else (*checked, 1)[:3]
    if dtypes.as_number(step) == 0:
        raise CompileError("a range's step cannot be 0")
    return Range(start, stop, step, schedules.of_loop(stagger, phases, groups))


def _bound(value: Any) -> Tile | int:
    if conversion.is_integer(value) and not isinstance(value, Tile):
        return int(value)
    return conversion.as_scalar_index(value, "a range's bound")


def unroll(items: Iterable[Any]) -> tuple[Any, ...]:
    """Make a `for` statement repeat its body at compile time: `for i in tw.unroll(range(4))`."""
    taken = tuple(itertools.islice(items, limits.UNROLLED_ITEMS + 1))
    if len(taken) > limits.UNROLLED_ITEMS:
        raise CompileError(
            f"cannot unroll more than {limits.UNROLLED_ITEMS} items; loop over range instead"
        )
    return taken
