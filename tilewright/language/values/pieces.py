"""Hands tiles to a function that must treat their elements alike, and takes its result back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.language.values import hidden_lengths, shapes
from tilewright.language.values.tile import Shape, Tile


def hide(reader: str, values: Sequence[Any], corner: Any = None) -> tuple[Any, ...]:
    """The same values, which broadcast together, with the length of each long axis hidden.

    `corner` is where they begin in the whole array, if they are a block of one.
    """
    shape = _common_shape(values)
    starts = corner or [None] * len(shape)
    lengths = [hidden_lengths.HiddenLength(length, reader, x) for length, x in zip(shape, starts)]

    def covered(shape: Shape) -> Any:
        own = lengths[len(lengths) - len(shape) :]
        return tuple(cover if length > 1 else 1 for length, cover in zip(shape, own))

    return tuple(_with_shape(value, covered) for value in values)


def reveal(result: Any, given: Sequence[Any]) -> Any:
    """What a function made of the values that `hide` gave, as an ordinary value."""
    if isinstance(result, Tile):
        shapes.broadcast(result, _common_shape(given))
    return _with_shape(result, hidden_lengths.revealed)


def _common_shape(values: Sequence[Any]) -> Shape:
    return shapes.common_shape([x for x in values if isinstance(x, Tile)])


def _with_shape(value: Any, change: Callable[[Shape], Shape]) -> Any:
    if not isinstance(value, Tile):
        return value
    low_bytes = _with_shape(value.low_bytes, change)
    return dataclasses.replace(
        value, shape=change(value.shape), same_zeros=None, low_bytes=low_bytes
    )
