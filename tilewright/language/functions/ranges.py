"""What a `for` statement can go over: a range at run time, or compile-time items, unrolled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.dialect.sign import Sign
from tilewright.errors import CompileError
from tilewright.language import active, limits
from tilewright.language.functions import elementwise, programs, schedules
from tilewright.language.guards.varying import Varying
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.tile import Tile

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle

Handles = Sequence["Handle"]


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
        iterations = programs.cdiv(self.stop - self.start, self.step)
        last = self.start + (iterations - 1) * self.step
        return Range(last, self.start - self.step, -self.step, self.schedule)

    def counter(self) -> tuple[list[Tile], Callable[[Tile], Tile]]:
        """The start, stop and positive step of a counter that makes as many iterations, and the
        loop's index as a function of the counter."""
        if not isinstance(self.step, Tile):
            if self.step > 0:
                return _bounds(self.start, self.stop, self.step), lambda counter: counter
            bounds = _bounds(0, self.start - self.stop, -self.step)
            return bounds, lambda counter: _bounds(self.start)[0] - counter
        start, stop, step = _bounds(self.start, self.stop, self.step)
        # The maxima keep a broken promise from hanging the device.
        if step.handle.sign:
            programs.assume(step > 0)
            return [start, stop, elementwise.maximum(step, 1)], lambda counter: counter
        programs.assume(step != 0)
        # Inverting the bits reverses the order of integers, and cannot overflow.
        flip = step >> 31
        size = elementwise.maximum(abs(elementwise.maximum(step, 1 - 2**31)), 1)
        return [start ^ flip, stop ^ flip, size], lambda counter: counter ^ flip


def _bounds(*values: Any) -> list[Tile]:
    return [conversion.as_index(value, "a loop's bound") for value in values]


def range(
    *bounds: Any, stagger: Any = None, phases: Any = None, groups: Any = None, split: Any = 1
) -> Range:
    """Python's `range` for a run-time loop, with the loop's part of a schedule. One that only sums
    may be `split` among that many blocks of a cluster."""
    if not 1 <= len(bounds) <= 3:
        raise CompileError(f"range takes 1 to 3 bounds, not {len(bounds)}")
    checked = [_bound(bound) for bound in bounds]
    start, stop, step = (0, *checked, 1) if len(checked) == 1 else (*checked, 1)[:3]
    if dtypes.as_number(step) == 0:
        raise CompileError("a range's step cannot be 0")
    return Range(start, stop, step, schedules.of_loop(stagger, phases, groups, split))


def _bound(value: Any) -> Tile | int:
    if conversion.is_integer(value) and not isinstance(value, Tile | Varying):
        return int(value)
    return conversion.as_scalar_index(value, "a range's bound")


def fold(count: Any, initial: Handles, body: Callable[[Tile, Handles], Handles]) -> Handles:
    """A run-time loop from 0, whose body maps the carried values to the next ones."""
    builder = active.builder()
    carried = list(map(builder.type_of, initial))
    region = builder.new_region([dtypes.Type((), dtypes.i32), *carried], is_loop=True)
    with builder.inside(region):
        counter, *so_far = region.arguments
        counter.sign = Sign.NONNEGATIVE
        builder.emit("scf.yield", body(Tile(counter, dtypes.i32), so_far))
    return builder.loop([*(x.handle for x in _bounds(0, count, 1)), *initial], carried, region, {})


def unroll(items: Iterable[Any]) -> tuple[Any, ...]:
    """Make a `for` statement repeat its body at compile time: `for i in tw.unroll(range(4))`."""
    return tuple(one_by_one(items))


def one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(items):
        if count == limits.UNROLLED_ITEMS:
            raise CompileError(
                f"cannot unroll more than {limits.UNROLLED_ITEMS} items; loop over range instead"
            )
        yield item
