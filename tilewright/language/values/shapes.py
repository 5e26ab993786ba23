"""Broadcasting, transposing, reshaping and slicing tiles, with virtual axes kept virtual."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.values import conversion, dtypes, hidden_lengths
from tilewright.language.values.dtypes import DType, Type
from tilewright.language.values.tile import Shape, Tile, constant_int

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle

_MISPLACES = "depends on where an element lies in the piece"


def _on_low_bytes(rearrange: Callable[[Tile, Any], Tile]) -> Callable[[Tile, Any], Tile]:
    """Rearrange unsigned bytes before widening them, so that ops on bytes still see their load."""

    @functools.wraps(rearrange)
    def wrapper(tile: Tile, how: Any) -> Tile:
        if tile.low_bytes is None:
            return rearrange(tile, how)
        return conversion.unsigned(rearrange(tile.low_bytes, how))

    return wrapper


def as_shape(given: Any) -> Shape:
    shape = _integers(given, "a tile's length")
    if any(length < 1 for length in shape):
        raise CompileError(f"a tile's lengths must be at least 1, but this shape is {shape}")
    return shape


def as_axes(given: Any, tile: Tile) -> Shape:
    """Distinct axes of a tile, where negative ones count from the end."""
    axes = _integers(given, "an axis")
    for axis in axes:
        if not -tile.ndim <= axis < tile.ndim:
            raise CompileError(f"{tile} has no axis {axis}")
    axes = tuple(axis % tile.ndim for axis in axes)
    if len(set(axes)) < len(axes):
        raise CompileError(f"the axes {given} name one axis twice")
    return axes


def _integers(given: Any, what: str) -> tuple[Any, ...]:
    items = given if isinstance(given, tuple | list) else [given]
    return tuple(
        x if type(x) is hidden_lengths.HiddenLength else constant_int(x, what) for x in items
    )


def long_axes(shape: Shape) -> Shape:
    return tuple(axis for axis, length in enumerate(shape) if length > 1)


def along(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def stored_type(type_: Type) -> Type:
    """The type of an SSA value that can hold any tile of this type."""
    return Type(along(type_.shape, long_axes(type_.shape)), type_.dtype)


def from_stored(handle: "Handle", type_: Type) -> Tile:
    return Tile(handle, type_.dtype, type_.shape, long_axes(type_.shape))


def stored(tile: Tile) -> "Handle":
    return materialize(tile, long_axes(tile.shape))


def whole(tile: Tile) -> "Handle":
    """An SSA value of exactly the tile's shape, for an op that sees all of it."""
    hidden_lengths.refuse_any(tile.shape, "combines elements of the piece")
    return materialize(tile, range(tile.ndim))


def from_whole(handle: "Handle", shape: Shape, dtype: DType) -> Tile:
    """The tile for an SSA value that may have axes of length 1, which become virtual."""
    builder = active.builder()
    type_ = Type(shape, dtype)
    kept = stored_type(type_).shape
    if not shape or kept == shape:
        return from_stored(handle, type_)
    if dtype.is_fp8 and not kept:  # as bytes, because narrowing again would saturate an infinity
        [handle] = builder.emit("arith.bitcast", [handle], [Type(shape, dtypes.i8)])
        return conversion.apply("arith.bitcast", [from_whole(handle, shape, dtypes.i8)], dtype)
    if shape != (1,):
        [handle] = builder.emit("tile.reshape", [handle], [Type(kept or (1,), dtype)])
    if kept:
        return from_stored(handle, type_)
    # Only a reduction turns a tile into a scalar.
    single = conversion.widen(Tile(handle, dtype, (1,), (0,)))
    [handle] = builder.emit("tile.reduce", [single.handle], axis=0, kind="sum")
    return conversion.convert(Tile(handle, single.dtype, shape), dtype)


def materialize(tile: Tile, axes: Sequence[int]) -> "Handle":
    """An SSA value that holds `axes` of the tile, which include those that it holds already."""
    if tuple(axes) == tile.axes:
        return tile.handle
    result = Type(along(tile.shape, axes), tile.dtype)
    dims = [axes.index(axis) for axis in tile.axes]
    return active.builder().emit("tile.broadcast", [tile.handle], [result], dims=dims)[0]


def common_shape(tiles: Sequence[Tile]) -> Shape:
    rank = max(tile.ndim for tile in tiles)
    padded = [(1,) * (rank - tile.ndim) + tile.shape for tile in tiles]
    if any(len(set(lengths) - {1}) > 1 for lengths in zip(*padded)):
        hidden_lengths.refuse_any(sum(padded, ()), _MISPLACES)
        listed = " and ".join(str(tile.shape) for tile in tiles if tile.shape)
        raise CompileError(
            f"the shapes {listed} do not broadcast together; "
            "shapes line up from the right, and x[:, None] adds an axis"
        )
    return tuple(map(max, zip(*padded)))


def broadcast(tile: Tile, shape: Shape) -> Tile:
    """The tile repeated to a shape. As in NumPy's stores, spare leading unit axes are dropped."""
    shift = len(shape) - tile.ndim
    if not shift and tile.shape == shape:
        return tile
    if any(a + shift < 0 or shape[a + shift] != tile.shape[a] for a in long_axes(tile.shape)):
        hidden_lengths.refuse_any(shape, _MISPLACES)
        raise CompileError(
            f"{tile} does not broadcast to the shape {shape}; "
            "shapes line up from the right, and each length must be the same or 1"
        )
    return Tile(tile.handle, tile.dtype, shape, tuple(axis + shift for axis in tile.axes))


def align(tiles: Sequence[Tile]) -> tuple[list["Handle"], Shape, Shape]:
    """SSA values of one shape for these tiles, their common shape, and the axes that are held."""
    shape = common_shape(tiles)
    tiles = [broadcast(tile, shape) for tile in tiles]
    axes = tuple(sorted({axis for tile in tiles for axis in tile.axes}))
    return [materialize(tile, axes) for tile in tiles], shape, axes


@_on_low_bytes
def transpose(tile: Tile, given: Any) -> Tile:
    order = tuple(reversed(range(tile.ndim))) if given is None else as_axes(given, tile)
    if len(order) != tile.ndim:
        raise CompileError(f"transposing {tile} takes {tile.ndim} axes, not {len(order)}")
    shape = along(tile.shape, order)
    axes = tuple(k for k, axis in enumerate(order) if axis in tile.axes)
    dims = [tile.axes.index(order[k]) for k in axes]
    handle = tile.handle
    if dims != sorted(dims):
        [handle] = active.builder().emit("tile.transpose", [handle], dims=dims)
    return Tile(handle, tile.dtype, shape, axes)


@_on_low_bytes
def reshape(tile: Tile, given: Any) -> Tile:
    shape = _integers(given, "a tile's length")
    if [n for n in shape if n != 1] != [n for n in tile.shape if n != 1]:
        size = math.prod(tile.shape)
        if shape.count(-1) == 1 and math.prod(shape) < 0:
            shape = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
        if math.prod(shape) != size or any(length < 1 for length in shape):
            raise CompileError(f"cannot reshape {tile}, which has {size} elements, to {given}")
    result = Type(shape, tile.dtype)
    if not tile.axes or stored_type(result) == stored_type(tile.type):
        renamed = dict(zip(long_axes(tile.shape), long_axes(shape)))
        return Tile(tile.handle, tile.dtype, shape, tuple(renamed[axis] for axis in tile.axes))
    [handle] = active.builder().emit("tile.reshape", [stored(tile)], [stored_type(result)])
    return from_stored(handle, result)


def expand_key(key: Any, rank: int, indexed: Any) -> list[Any]:
    """A subscript's entries, with full slices for `...` and for axes left off the end."""
    entries = list(key) if isinstance(key, tuple) else [key]
    count = sum(entry is not None and entry is not ... for entry in entries)
    gaps = [k for k, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1:
        raise CompileError("a subscript can hold only one `...`")
    if count > rank:
        raise CompileError(f"too many indices: {indexed} takes {rank}, not {count}")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (rank - count)
    return entries


def box(tile: Tile, spans: Sequence[tuple[Any, Any]]) -> Tile:
    """The part with this constant start and length along each axis."""
    lengths = tuple(length for _, length in spans)
    held = along(lengths, tile.axes)
    handle = tile.handle
    if held != along(tile.shape, tile.axes):
        hidden_lengths.refuse_any(held, _MISPLACES)
        offsets = [spans[axis][0] for axis in tile.axes]
        results = [Type(held, tile.dtype)]
        [handle] = active.builder().emit("tile.slice", [handle], results, offsets=offsets)
        handle = from_whole(handle, held, tile.dtype).handle
    axes = tuple(axis for axis in tile.axes if lengths[axis] > 1)
    return Tile(handle, tile.dtype, lengths, axes)
