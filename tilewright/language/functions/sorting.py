"""`tw.argmax`, `tw.sort` and their kin. NaN counts as the largest value, as in NumPy's sort.

Sorting is a bitonic network on integer keys. An index is packed below its key, so ties keep their
order and a comparison is one minimum or maximum.
"""

from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.functions import (
    along_axis,
    bitcasts,
    constructors,
    elementwise,
    reductions,
)
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.dtypes import DType, Kind
from tilewright.language.values.tile import Tile, constant_int


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """The i32 index of the largest element along one axis, or among all: the first of ties, or the
    first NaN."""
    return _index_of(reductions.max, x, axis, keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Tile:
    """As `tw.argmax`, for the smallest."""
    return _index_of(reductions.min, x, axis, keepdims)


def _index_of(extreme: Callable[..., Tile], x: Any, axis: Any, keepdims: bool) -> Tile:
    tile = conversion.widen(conversion.as_tile(x))
    line, along = along_axis.one_axis(tile, axis)
    length, position = line.shape[along], along_axis.positions(line.shape, along)
    if axis is None:
        position = position.reshape(tile.shape)
    found = elementwise.where(tile == extreme(tile, axis, keepdims=True), position, length)
    if tile.dtype.kind is not Kind.FLOAT:
        return reductions.min(found, axis, keepdims)
    first = reductions.min(
        elementwise.where(tile != tile, position - length, found), axis, keepdims
    )
    return elementwise.where(first < 0, first + length, first)


def sort(x: Any, axis: Any = -1, descending: bool = False) -> Tile:
    """The elements in order along one axis."""
    tile, axis = along_axis.one_axis(conversion.as_tile(x), axis)
    keys = _least(_flipped(_keys(tile), descending), axis, tile.shape[axis])
    return _values(_flipped(keys, descending), tile.dtype)


def argsort(x: Any, axis: Any = -1, descending: bool = False) -> Tile:
    """The i32 indices that sort one axis. Equal elements keep their order."""
    tile, axis = along_axis.one_axis(conversion.as_tile(x), axis)
    if tile.dtype.kind is Kind.FLOAT:
        tile = elementwise.where(tile == 0, tile.new_zeros(()), tile)  # -0 equals 0
    return _ranked(tile, axis, tile.shape[axis], descending)[1]


def topk(x: Any, k: Any, axis: Any = -1, largest: bool = True) -> tuple[Tile, Tile]:
    """The `k` largest or smallest elements along one axis, best first, and their i32 indices. Of
    ties, the first come first."""
    tile, axis = along_axis.one_axis(conversion.as_tile(x), axis)
    if not 1 <= (k := constant_int(k, "tw.topk's k")) <= tile.shape[axis]:
        raise CompileError(f"k is {k}, but must be from 1 to {tile.shape[axis]} for {tile}")
    return _ranked(tile, axis, k, largest)


def _ranked(tile: Tile, axis: int, count: int, descending: bool) -> tuple[Tile, Tile]:
    length = tile.shape[axis]
    if tile.dtype.bits == 64:  # no room for an index, so by the low half and then by the high
        order = argsort(tile.astype(dtypes.i32) ^ -(2**31), axis, descending)
        high = along_axis.take((tile >> 32).astype(dtypes.i32), axis, length, order)
        order = along_axis.take(order, axis, count, _ranked(high, axis, count, descending)[1])
        return along_axis.take(tile, axis, count, order), order
    is_short = tile.dtype.bits <= 16 and length <= 1 << 16
    packed, shift = (dtypes.i32, 16) if is_short else (dtypes.i64, 32)
    keys = _flipped(_keys(tile), descending).astype(packed) << shift
    best = _least(keys | along_axis.positions(tile.shape, axis), axis, count)
    values = _values(_flipped((best >> shift).astype(dtypes.i32), descending), tile.dtype)
    return values, (best & (1 << shift) - 1).astype(dtypes.i32)


def _keys(tile: Tile) -> Tile:
    """Integers of at least 32 bits, in the same order and with no more significant bits."""
    if tile.dtype.kind is not Kind.FLOAT:
        return conversion.widen(conversion.with_signed_order(tile))
    tile = tile.astype(dtypes.f16) if tile.dtype.is_minifloat else tile
    bits = conversion.widen(bitcasts.bitcast(tile, _integer_like(tile.dtype)))
    return elementwise.where(tile != tile, _largest(tile.dtype), _mirrored(bits, tile.dtype))


def _values(keys: Tile, dtype: DType) -> Tile:
    if dtype.kind is not Kind.FLOAT:
        return conversion.from_signed_order(keys, dtype).astype(dtype)
    held = dtypes.f16 if dtype.is_minifloat else dtype
    return bitcasts.bitcast(_mirrored(keys, held).astype(_integer_like(held)), held).astype(dtype)


def _mirrored(bits: Tile, dtype: DType) -> Tile:
    """A negative float's bits rise as it falls."""
    return bits ^ (bits >> 31 & _largest(dtype))


def _integer_like(dtype: DType) -> DType:
    return dtypes.i16 if dtype.bits == 16 else dtypes.i32


def _largest(dtype: DType) -> int:
    return (1 << dtype.bits - 1) - 1


def _flipped(keys: Tile, flips: bool) -> Tile:
    return ~keys if flips else keys


def _least(keys: Tile, axis: int, count: int) -> Tile:
    """The `count` least, in order. Runs of that many are sorted, and then merged in pairs."""
    order = [*(k for k in range(keys.ndim) if k != axis), axis]
    keys = shapes.transpose(keys, order)
    *others, length = keys.shape
    whole, run = (1 << (n - 1).bit_length() for n in (length, count))
    if whole > length:
        is_real = constructors.arange(whole) < length
        keys = elementwise.where(
            is_real, along_axis.take(keys, len(others), whole), _largest(keys.dtype)
        )
    keys = keys.reshape((-1, whole // run, run))
    for level in range(1, run.bit_length()):
        keys = _merged(_exchanged(keys, (1 << level) - 1), 1 << level - 1)
    while (half := keys.shape[1] // 2) > 0:
        first, second = (along_axis.take(keys, 1, half, start=k, step=2) for k in range(2))
        keys = _merged(
            elementwise.minimum(first, along_axis.take(second, 2, run, flips=run - 1)), run
        )
    best = keys.reshape((*others, run))[..., :count]
    return shapes.transpose(best, [order.index(k) for k in range(best.ndim)])


def _merged(keys: Tile, length: int) -> Tile:
    """Sorts each stretch of this length that first rises and then falls, or the reverse."""
    for level in reversed(range(length.bit_length() - 1)):
        keys = _exchanged(keys, 1 << level)
    return keys


def _exchanged(keys: Tile, flips: int) -> Tile:
    """Of each two whose positions differ in these bits, the lower gets the lesser."""
    other = along_axis.take(keys, 2, keys.shape[2], flips=flips)
    is_lower = along_axis.positions(keys.shape, 2) & 1 << flips.bit_length() - 1 == 0
    return elementwise.where(
        is_lower, elementwise.minimum(keys, other), elementwise.maximum(keys, other)
    )
