"""The built-in recipes, in the order in which they are tried."""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.passes.scheduling.recipes.await_ahead import await_ahead
from tilewright.passes.scheduling.recipes.chain import chain
from tilewright.passes.scheduling.recipes.four_phases import four_phases, rotate
from tilewright.passes.scheduling.recipes.grouped_copies import alternate, spread_copies
from tilewright.passes.scheduling.recipes.overlap import overlap
from tilewright.passes.scheduling.recipes.ping_pong import ping_pong
from tilewright.passes.scheduling.recipes.register_prefetch import (
    fragment_prefetch,
    register_prefetch,
)
from tilewright.passes.scheduling.recipes.relay import relay
from tilewright.passes.scheduling.timetable import Timetable


class Recipe(NamedTuple):
    fill_in: Callable[[Timetable], bool]
    applies_when: str
    # It puts a dot a stage later. That dot's rings then need one more slot, and ping-pong pays.
    delays_a_dot: bool = False
    is_thrifty: bool = False  # no schedule needs fewer registers, so it is taken whatever it needs

    @property
    def name(self) -> str:
        return self.fill_in.__name__


RECIPES = (
    Recipe(
        relay,
        "one dot feeds, through exponentials, an fp8 dot with an accumulator of its own",
        delays_a_dot=True,
    ),
    Recipe(overlap, "dots feed, through other work, dots that only accumulate", delays_a_dot=True),
    Recipe(chain, "the dots only accumulate loaded tiles"),
    Recipe(await_ahead, "threads only scale and add up dots of loaded tiles", is_thrifty=True),
    Recipe(alternate, "a dot that reads one ring feeds a dot that reads another"),
    Recipe(four_phases, "one dot feeds another, and each reads a ring"),
    Recipe(
        rotate, "one dot feeds another, and registers leave no second warp to hide the work between"
    ),
    Recipe(ping_pong, "two warpgroups only accumulate what comes through rings"),
    Recipe(spread_copies, "the warps fill their own rings, and each ring feeds a dot"),
    Recipe(
        fragment_prefetch, "the two halves of a dot take only tiles that pass through registers"
    ),
    Recipe(
        register_prefetch, "loaded tiles pass through registers into shared memory", is_thrifty=True
    ),
)
