"""`tw.sum`, `tw.mean`, `tw.max` and `tw.min`."""

import math
from typing import Any

from tilewright.language import active
from tilewright.language.values import conversion, dtypes, hidden_lengths, shapes
from tilewright.language.values.tile import Tile


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The sum along one axis, several or all. Narrow types are summed in, and give, f32 or i32."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The mean along one axis, several or all, in f32."""
    tile = conversion.convert(x, dtypes.f32)
    axes = range(tile.ndim) if axis is None else shapes.as_axes(axis, tile)
    return sum(tile, axis, keepdims) / math.prod(shapes.along(tile.shape, axes))


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The largest element along one axis, several or all. NaN is skipped."""
    return _extreme("max", x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The smallest element along one axis, several or all. NaN is skipped."""
    return _extreme("min", x, axis, keepdims)


def _extreme(kind: str, value: Any, axis: Any, keepdims: bool) -> Tile:
    tile = conversion.as_tile(value)
    result = _reduce(kind, conversion.with_signed_order(tile), axis, keepdims)
    result = conversion.from_signed_order(result, tile.dtype)
    return result if tile.dtype.is_minifloat else result.astype(tile.dtype)


def _reduce(kind: str, value: Any, given: Any, keepdims: bool) -> Tile:
    tile = conversion.as_tile(value)
    axes = range(tile.ndim) if given is None else shapes.as_axes(given, tile)
    hidden_lengths.refuse_any(shapes.along(tile.shape, axes), "reduces across the piece")
    tile = conversion.widen(tile)
    for axis in sorted(axes, reverse=True):
        if tile.shape[axis] > 1:
            tile = _collapse(kind, tile, axis)
    if keepdims:
        return tile
    return tile.reshape([length for axis, length in enumerate(tile.shape) if axis not in axes])


def _collapse(kind: str, tile: Tile, axis: int) -> Tile:
    """Reduce one axis to length 1."""
    held = sorted({*tile.axes, axis})
    left = tuple(other for other in held if other != axis)
    source = shapes.materialize(tile, held)
    [handle] = active.builder().emit("tile.reduce", [source], axis=held.index(axis), kind=kind)
    return Tile(handle, tile.dtype, (*tile.shape[:axis], 1, *tile.shape[axis + 1 :]), left)
