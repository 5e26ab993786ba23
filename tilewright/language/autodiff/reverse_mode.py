"""Reverse-mode differentiation of the ops that a function has built.

Gradients are f32. One that is 0 stays 0 whatever the slope, so that padding, masked elements and
the unused side of a `where` cannot spread NaN.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.autodiff import adjoints, rerun, slopes
from tilewright.language.autodiff.adjoints import tile_of
from tilewright.language.functions import constructors, elementwise, ranges
from tilewright.language.functions.ranges import Handles
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile
from tilewright.language.values.view import Access, View

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle, Step

Gradients = dict["Handle", Tile]


class Scatter(NamedTuple):
    """The gradient of one load or gather: `array[indices] += values`."""

    array: View
    indices: tuple[Tile, ...]  # each as small as broadcasting allows
    values: Tile

    def add(self) -> None:
        """Atomically. A value of 0 makes no access."""
        shape = self.values.shape
        *first, last = (shapes.broadcast(x, shape) for x in self.indices)
        access = Access(shape, [*first, elementwise.where(self.values == 0, -1, last)], {})
        self.array.update(access, "add", [self.values.astype(self.array.dtype)])


class Sweep:
    """One pass over some steps, from the last. `into` has an array for each learned one."""

    def __init__(
        self, steps: Iterable["Step"], varied: Iterable["Handle"], into: Mapping["Handle", View]
    ) -> None:
        self._steps, self._into = list(steps), into
        self._origins = {x: step for step in self._steps for x in step.results}
        self._varied = {*varied, *into}  # the values that depend on an input
        for step in self._steps:
            if step.name not in slopes.FLAT and not self._varied.isdisjoint(_inputs(step)):
                self._varied.update(step.results)
        self.scatters: list[Scatter] = []

    def run(self, seeds: Iterable[tuple["Handle", Tile]]) -> Gradients:
        """From the gradients of some values, those of the values that the steps took."""
        found: Gradients = {}
        self._add(found, seeds)
        for step in reversed(self._steps):
            if arriving := {x: found.pop(x) for x in step.results if x in found}:
                with active.builder().at(step.places):
                    self._add(found, self._through(step, arriving))
        return found

    def _add(self, found: Gradients, terms: Iterable[tuple["Handle", Tile]]) -> None:
        for x, term in terms:
            if x in self._varied:
                found[x] = found[x] + term if x in found else term

    def _through(self, step: "Step", arriving: Gradients) -> Iterable[tuple["Handle", Tile]]:
        if step.regions:
            return (self._loop if step.name == "scf.for" else self._branch)(step, arriving)
        g = next(iter(arriving.values()))
        if step.name in ("tile.load", "tile.gather"):
            if step.operands[0] in self._into:
                self.scatters.append(Scatter(self._into[step.operands[0]], self._indices(step), g))
            return []
        tiles = list(map(tile_of, [*step.results, *step.operands]))
        if step.name in adjoints.RULES:
            return zip(step.operands, adjoints.RULES[step.name](g, step.values, *tiles))
        if (rule := step.values.get("rule") or slopes.RULES.get(step.name)) is None:
            raise CompileError(
                f"a gradient reaches {step.name}, which has no derivative; compute it another way, "
                "or `.detach()` its result",
                step.places[0],
            )
        operands = list(_inputs(step))
        given = (_widened(x) for x in (tiles[0], *tiles[-len(operands) :]))
        return [
            (x, _times(g, slope, self._is_scaling(step, x)))
            for x, slope in zip(operands, rule(*given))
            if x in self._varied and slope is not None
        ]

    def _is_scaling(self, step: "Step", x: "Handle") -> bool:
        """Whether the step multiplies or divides `x` by a constant that is neither 0 nor huge."""
        if step.name not in ("arith.mulf", "arith.divf"):
            return False
        other = step.operands[step.name == "arith.divf" or step.operands[0] is x]
        origin = self._origins.get(self._compact(other).handle)
        if origin is None or origin.name != "arith.constant":
            return False
        return 1e-30 < abs(origin.values["value"].value) < 1e30

    def _compact(self, handle: "Handle") -> Tile:
        """The value before any broadcast."""
        origin, tile = self._origins.get(handle), tile_of(handle)
        if origin is None or origin.name != "tile.broadcast":
            return tile
        return Tile(origin.operands[0], tile.dtype, tile.shape, tuple(origin.values["dims"]))

    def _indices(self, step: "Step") -> tuple[Tile, ...]:
        indices = list(map(self._compact, step.operands[1:]))
        if step.name == "tile.load":
            slices = {view_axis: k for k, view_axis in enumerate(step.values["dims"])}
            indices = Access(tile_of(step.results[0]).shape, indices, slices).indices()
        return tuple(map(_shrunk, indices))

    def _outer(self, step: "Step") -> list["Handle"]:
        """The values from outside a loop or branch that get gradients from within it."""
        inner = (x for region in step.regions for each in region.steps for x in _inputs(each))
        varied = (x for x in dict.fromkeys(inner) if x in self._varied and x not in self._into)
        return list(filter(_is_float, varied))

    def _inner(self, start: int, varied: Handles, seeds: Any) -> Gradients:
        """Sweep what the open region has from `start` on. Its scatters cannot leave it."""
        sweep = Sweep(active.builder().region.steps[start:], [*self._varied, *varied], self._into)
        found = sweep.run(seeds)
        for scatter in sweep.scatters:
            scatter.add()
        return found

    def _branch(self, step: "Step", arriving: Gradients) -> Iterable[tuple["Handle", Tile]]:
        builder, outer = active.builder(), self._outer(step)
        sides = [builder.new_region() for _ in step.regions]
        for old, new in zip(step.regions, sides):
            with builder.inside(new):
                yielded = zip(step.results, rerun.again(old, {}))
                found = self._inner(0, [], [(y, arriving[x]) for x, y in yielded if x in arriving])
                builder.emit("scf.yield", _held(found, outer))
        types = [builder.type_of(x)._replace(dtype=dtypes.f32) for x in outer]
        return zip(outer, map(tile_of, builder.branch(step.operands[0], types, sides)))

    def _loop(self, step: "Step", arriving: Gradients) -> Iterable[tuple["Handle", Tile]]:
        """Each iteration's state is computed again from the start. For a sum that is dead code."""
        builder, outer, initial = active.builder(), self._outer(step), step.operands[3:]
        count = rerun.iterations(step)

        def floats(carried: Handles) -> list["Handle"]:
            return list(filter(_is_float, carried))

        def undo(k: Tile, so_far: Handles) -> Handles:
            number, gradients = count - 1 - k, list(map(tile_of, so_far))
            state = ranges.fold(number, initial, functools.partial(rerun.iteration, step))
            start = len(builder.region.steps)
            yielded = floats(rerun.iteration(step, number, state))
            seeds = [*zip(yielded, gradients), *zip(outer, gradients[len(yielded) :])]
            return _held(self._inner(start, floats(state), seeds), [*floats(state), *outer])

        totals = ranges.fold(count, _held(arriving, [*floats(step.results), *outer]), undo)
        return zip([*floats(initial), *outer], map(tile_of, totals))


def _inputs(step: "Step") -> Iterator["Handle"]:
    yield from step.operands[step.name == slopes.ALIAS :]
    for region in step.regions:
        for inner in region.steps:
            yield from _inputs(inner)


def _is_float(handle: "Handle") -> bool:
    return active.builder().type_of(handle).dtype.kind is Kind.FLOAT


def _widened(x: Tile) -> Tile:
    return conversion.widen(x) if x.dtype.kind is Kind.FLOAT else x


def _shrunk(x: Tile) -> Tile:
    shape = tuple(length if axis in x.axes else 1 for axis, length in enumerate(x.shape))
    return Tile(x.handle, x.dtype, shape if x.axes else (), x.axes)


def _held(found: Gradients, values: Handles) -> list["Handle"]:
    return [
        shapes.whole(found[x] if x in found else constructors.zeros(tile_of(x).shape))
        for x in values
    ]


def _times(g: Tile, slope: Any, is_finite: bool) -> Tile:
    if not isinstance(slope, Tile):
        return g if slope == 1 else g * slope
    if slope.dtype == dtypes.boolean:
        return elementwise.where(slope, g, 0.0)
    return g * slope if is_finite else elementwise.where(g == 0, 0.0, g * slope)


def writes(steps: Sequence["Step"]) -> Iterator["Step"]:
    for step in steps:
        if step.writes:
            yield step
        for region in step.regions:
            yield from writes(region.steps)
