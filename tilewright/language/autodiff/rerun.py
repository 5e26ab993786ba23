"""Builds the ops of a loop's body or a branch again, since their values end with their region."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tilewright.language import active
from tilewright.language.autodiff import slopes
from tilewright.language.functions import elementwise, programs, ranges
from tilewright.language.functions.ranges import Handles
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.tile import Tile

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle, Region, Step


def again(region: "Region", given: Mapping["Handle", "Handle"], stops: bool = False) -> Handles:
    """What the region yields, with `given` in place of its arguments or of outer values."""
    builder, copies = active.builder(), dict(given)
    *steps, last = region.steps
    for step in steps:
        if step.name != "tile.print" and (stops or step.name != "tile.stop"):
            with builder.at(step.places):
                copies.update(zip(step.results, _copy(step, copies)))
    return [copies.get(x, x) for x in last.operands]


def _copy(step: "Step", copies: Mapping["Handle", "Handle"]) -> Handles:
    builder = active.builder()
    operands = [copies.get(x, x) for x in step.operands]
    results = list(map(builder.type_of, step.results))
    if step.name == slopes.ALIAS:
        return [builder.alias(step.name, operands, **step.values)]
    if not step.regions:
        return builder.emit(step.name, operands, results, **step.values)
    regions, is_loop = [], step.name == "scf.for"
    for old in step.regions:
        regions.append(builder.new_region([*map(builder.type_of, old.arguments)], is_loop=is_loop))
        with builder.inside(new := regions[-1]):
            given = {**copies, **dict(zip(old.arguments, new.arguments))}
            builder.emit("scf.yield", again(old, given, stops=True))
    if is_loop:
        return builder.loop(operands, results, regions[0], {})
    return builder.branch(operands[0], results, regions)


def iteration(loop: "Step", number: Tile, state: Handles, stops: bool = False) -> Handles:
    start, _, step = (Tile(x, dtypes.i32) for x in loop.operands[:3])
    [body], counter = loop.regions, start + number * step
    return again(body, dict(zip(body.arguments, [counter.handle, *state])), stops)


def iterations(loop: "Step") -> Tile:
    """How many there were. A loop that may stop early is run again to count them."""
    start, stop, step = (Tile(x, dtypes.i32) for x in loop.operands[:3])
    most = programs.cdiv(elementwise.maximum(stop - start, 0), step)
    if all(x.name != "tile.stop" for x in loop.regions[0].steps):
        return most
    *_, count = ranges.fold(
        most,
        [*loop.operands[3:], conversion.as_tile(0).handle],
        lambda k, state: [*iteration(loop, k, state[:-1], stops=True), (k + 1).handle],
    )
    return Tile(count, dtypes.i32)
