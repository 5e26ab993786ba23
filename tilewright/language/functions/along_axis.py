"""Taking elements along one axis of a tile, and putting tiles together."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilewright.dialect.sign import Sign
from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.functions import constructors, elementwise
from tilewright.language.values import conversion, hidden_lengths, shapes
from tilewright.language.values.dtypes import Type
from tilewright.language.values.tile import Shape, Tile, describe


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def positions(shape: Shape, axis: int) -> Tile:
    """Each element's index along an axis, in a tile whose other lengths are 1."""
    return constructors.arange(shape[axis]).reshape(
        with_length((1,) * len(shape), axis, shape[axis])
    )


def take(tile: Tile, axis: int, length: int, indices: Tile | None = None, **pattern: int) -> Tile:
    """As `tile.take`, so an index out of range may give anything."""
    hidden_lengths.refuse_any([tile.shape[axis]], "moves elements across the piece")
    shape = with_length(tile.shape, axis, length)
    if axis not in tile.axes:
        return Tile(tile.handle, tile.dtype, shape, tile.axes)
    given = [] if indices is None else [shapes.broadcast(indices, shape)]
    held = sorted({axis for each in (tile, *given) for axis in each.axes})
    operands = [shapes.materialize(each, held) for each in (tile, *given)]
    result = Type(shapes.along(shape, held), tile.dtype)
    [handle] = active.builder().emit(
        "tile.take", operands, [result], axis=held.index(axis), **pattern
    )
    handle = shapes.from_whole(handle, *result).handle
    return Tile(handle, tile.dtype, shape, tuple(k for k in held if shape[k] > 1))


def take_or_zero(tile: Tile, axis: int, indices: Tile) -> Tile:
    """`indices` broadcast with the tile on its other axes."""
    taken = take(tile, axis, indices.shape[axis], indices)
    return elementwise.where(is_within(indices, tile.shape[axis]), taken, taken.new_zeros(()))


def is_within(indices: Tile, length: int) -> Tile:
    if indices.handle.sign == Sign.NONNEGATIVE:
        return indices < length
    return (indices >= 0) & (indices < length)


def from_start(given: Any, length: int) -> Tile:
    """Indices into a tile, of which negative ones count from its end."""
    index = conversion.as_index(given, "an index into a tile")
    return index if index.handle.sign else elementwise.where(index < 0, index + length, index)


def one_axis(tile: Tile, axis: Any) -> tuple[Tile, int]:
    """For a function of one axis. As in NumPy, None means all elements in row-major order."""
    if axis is None:
        hidden_lengths.refuse_any(tile.shape, "combines elements of the piece")
        return tile.reshape(-1), 0
    [axis] = shapes.as_axes([axis], tile)
    hidden_lengths.refuse_any([tile.shape[axis]], "combines elements of the piece")
    return tile, axis


def take_along_axis(x: Any, indices: Any, axis: Any = -1) -> Tile:
    """The elements at `indices` along one axis; the other axes broadcast. A negative index counts
    from the end, and one out of range gives zero."""
    tile, axis = one_axis(conversion.as_tile(x), axis)
    index = from_start(indices, tile.shape[axis])
    if index.ndim != tile.ndim:
        raise CompileError(
            f"tw.take_along_axis needs as many axes in its indices as in {tile}, unlike {index}; "
            "indices[:, None] adds one"
        )
    others = shapes.common_shape([constructors.zeros(with_length(tile.shape, axis, 1)), index])
    return take_or_zero(
        shapes.broadcast(tile, with_length(others, axis, tile.shape[axis])), axis, index
    )


def concatenate(tiles: Sequence[Any], axis: Any = 0) -> Tile:
    """The tiles one after another along an axis. Their other lengths must be equal."""
    pairs = [one_axis(tile, axis) for tile in _unified(tiles, "tw.concatenate")]
    parts, axis = [tile for tile, _ in pairs], pairs[0][1]
    if len({with_length(x.shape, axis, 1) for x in parts}) > 1:
        listed = ", ".join(str(x.shape) for x in parts)
        raise CompileError(f"tw.concatenate needs shapes that differ only in axis {axis}: {listed}")
    *starts, length = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    if len(parts) == 1:
        return parts[0]
    result, *rest = (take(x, axis, length, start=-start) for x, start in zip(parts, starts))
    position = positions(result.shape, axis)
    for part, start in zip(rest, starts[1:]):
        result = elementwise.where(position < start, result, part)
    return result


def stack(tiles: Sequence[Any], axis: Any = 0) -> Tile:
    """Tiles or scalars of one shape, side by side along a new axis."""
    parts = _unified(tiles, "tw.stack")
    if len({x.shape for x in parts}) > 1:
        listed = ", ".join(str(x.shape) for x in parts)
        raise CompileError(f"tw.stack needs equal shapes, not {listed}; use tw.broadcast_to")
    [axis] = shapes.as_axes([axis], parts[0][None])
    return concatenate([x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def _unified(tiles: Any, function: str) -> list[Tile]:
    if not isinstance(tiles, tuple | list) or not tiles:
        raise CompileError(f"{function} takes a list or tuple of tiles, not {describe(tiles)}")
    return conversion.unify(tiles)
