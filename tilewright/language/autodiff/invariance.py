"""Proves that what a function builds does not change with one integer, as `(t + i) - (t + j)`."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from tilewright.language import active
from tilewright.language.autodiff import reverse_mode
from tilewright.language.evaluator import calls
from tilewright.language.values.tile import Tile

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle, Step

_SIGNS = {"arith.addi": 1, "arith.subi": -1}
_COPIES = "tile.broadcast", "tile.reshape", "arith.extsi"


def is_invariant(function: Callable[[], Iterable[Tile]], t: Tile) -> bool:
    """Whether the function writes nothing, and gives the same tiles for any `t` that overflows no
    sum. Call it in the region that first uses `t`."""
    steps, build = active.builder().region.steps, active.build()
    assert build is not None
    start, results = len(steps), calls.call(build, function, [], {})
    slopes: dict[Handle, int | None] = {t.handle: 1}  # None if it is not linear in `t`
    for step in steps:
        given = [slopes.get(x, 0) for x in _operands(step)]
        slopes |= {x: _slope(step, given) for x in step.results if x is not t.handle}
    is_pure = not any(reverse_mode.writes(steps[start:]))
    return is_pure and all(slopes.get(x.handle, 0) == 0 for x in results)


def _operands(step: "Step") -> Iterator["Handle"]:
    yield from step.operands
    for region in step.regions:
        for inner in region.steps:
            yield from _operands(inner)


def _slope(step: "Step", given: list[int | None]) -> int | None:
    if len(known := [x for x in given if x is not None]) < len(given):
        return None
    if step.name in _SIGNS:
        return known[0] + _SIGNS[step.name] * known[1]
    if step.name in _COPIES:
        return known[0]
    is_difference = step.name == "arith.cmpi" and known[0] == known[1]
    return 0 if is_difference or not any(known) else None
