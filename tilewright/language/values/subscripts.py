"""Subscripts of tiles, to read a part or to make a tile with that part changed."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.errors import CompileError
from tilewright.language.functions import along_axis, elementwise, scans
from tilewright.language.values import conversion, dtypes, hidden_lengths, shapes
from tilewright.language.values.tile import Tile, constant_int, describe


class Span(NamedTuple):
    """The indices that a slice or a scalar takes along one axis."""

    start: Tile | int
    length: int
    step: int = 1

    @property
    def is_plain(self) -> bool:
        return isinstance(self.start, int) and (self.step == 1 or self.length == 1)


def step_of(entry: slice) -> int:
    step = 1 if entry.step is None else constant_int(entry.step, "a step")
    if step == 0:
        raise CompileError("a step cannot be 0")
    return step


def run_time_span(start: Any, stop: Any, step: int, what: str) -> Span:
    low, high = (start, stop) if step > 0 else (stop, start)
    distance = conversion.length_between(low, high, what)
    return Span(conversion.as_index(start, f"the start of {what}"), -(-distance // abs(step)), step)


def position_of_gathered_axes(entries: Sequence[Any]) -> int:
    """NumPy's rule: where the indices stand if they are next to each other, else first."""
    at = [
        k for k, entry in enumerate(entries) if entry is not None and not isinstance(entry, slice)
    ]
    return at[0] if at and at[-1] - at[0] == len(at) - 1 else 0


def read(tile: Tile, key: Any) -> Tile:
    if tile.low_bytes is not None:  # so that ops on bytes still see their load
        return conversion.unsigned(read(tile.low_bytes, key))
    entries = shapes.expand_key(key, tile.ndim, tile)
    if any(map(_is_list, entries)):
        return _gather(tile, entries)
    spans, shape = _spans(tile, entries)
    box = [x[:2] if x.is_plain else (0, n) for x, n in zip(spans, tile.shape)]
    tile = shapes.box(tile, box)
    for axis, span in enumerate(spans):
        if isinstance(span.start, Tile):
            steps = along_axis.positions(
                along_axis.with_length(tile.shape, axis, span.length), axis
            )
            tile = along_axis.take_or_zero(tile, axis, span.start + steps * span.step)
        elif not span.is_plain:
            tile = along_axis.take(tile, axis, span.length, start=span.start, step=span.step)
    return tile.reshape(shape)


def _is_list(entry: Any) -> bool:
    return isinstance(entry, Tile) and bool(entry.shape)


def _spans(tile: Tile, entries: Sequence[Any]) -> tuple[list[Span], list[int]]:
    """One for each axis, and the shape of what they take."""
    spans: list[Span] = []
    shape: list[int] = []
    for entry in entries:
        if entry is not None:
            spans.append(_span(entry, tile.shape[len(spans)]))
        if entry is None or isinstance(entry, slice):
            shape.append(1 if entry is None else spans[-1].length)
    return spans, shape


def _span(entry: Any, length: int) -> Span:
    if isinstance(entry, slice) and entry.start is entry.stop is entry.step is None:
        return Span(0, length)
    hidden_lengths.refuse_any([length], "depends on where an element lies in the piece")
    if isinstance(entry, Tile):
        return Span(along_axis.from_start(entry, length), 1)
    if isinstance(entry, list):
        raise CompileError(f"{describe(entry)} is no index; make a tile of it with tw.stack")
    if not isinstance(entry, slice):
        index = constant_int(entry, "an index into a tile")
        if not -length <= index < length:
            raise CompileError(f"index {index} is outside a tile's axis of length {length}")
        return Span(index % length, 1)
    start, stop, step = entry.start, entry.stop, step_of(entry)
    if isinstance(start, Tile) or isinstance(stop, Tile):
        ends = (0, length) if step > 0 else (length - 1, -1)
        start, stop = (end if x is None else x for x, end in zip((start, stop), ends))
        return run_time_span(start, stop, step, "a tile's slice")
    start, stop = (
        x if x is None else constant_int(x, "a bound of a tile's slice") for x in (start, stop)
    )
    if not (span := range(length)[start:stop:step]):
        raise CompileError(f"the slice {start}:{stop} of a tile's axis of length {length} is empty")
    return Span(span.start, len(span), step)


def _gather(tile: Tile, entries: list[Any]) -> Tile:
    """The indexed axes go first and become one, so that one `take` serves."""
    is_index = [x is not None and not isinstance(x, slice) for x in entries]
    tile = read(tile, tuple(slice(None) if each else x for x, each in zip(entries, is_index)))
    order = sorted(range(tile.ndim), key=lambda axis: not is_index[axis])
    count, tile = sum(is_index), shapes.transpose(tile, order)
    hidden_lengths.refuse_any(tile.shape, "moves elements across the piece")
    flat: Any = 0
    is_inside: Any = True
    for axis, length in zip(order[:count], tile.shape):
        index = along_axis.from_start(entries[axis], length)
        flat, is_inside = flat * length + index, is_inside & along_axis.is_within(index, length)
    flat = elementwise.where(is_inside, flat, -1)
    rest, at = tile.shape[count:], position_of_gathered_axes(entries)
    lines = flat.reshape((-1, *[1] * len(rest)))
    taken = along_axis.take_or_zero(tile.reshape((-1, *rest)), 0, lines).reshape(
        (*flat.shape, *rest)
    )
    others = range(flat.ndim, taken.ndim)
    return shapes.transpose(taken, (*others[:at], *range(flat.ndim), *others[at:]))


@dataclass(frozen=True, eq=False)
class At:
    """`t.at`, and with a key, `t.at[key]`. Each method gives a new tile, as in JAX."""

    tile: Tile
    key: Any = ...

    def __getitem__(self, key: Any) -> "At":
        return At(self.tile, key)

    def get(self) -> Tile:
        return read(self.tile, self.key)

    def set(self, value: Any) -> Tile:
        return self._updated(value, lambda old, new: new)

    def add(self, value: Any) -> Tile:
        return self._updated(value, operator.add)

    def multiply(self, value: Any) -> Tile:
        return self._updated(value, operator.mul)

    def min(self, value: Any) -> Tile:
        return self._updated(value, elementwise.minimum)

    def max(self, value: Any) -> Tile:
        return self._updated(value, elementwise.maximum)

    def _updated(self, value: Any, combine: Callable[[Tile, Tile], Tile]) -> Tile:
        tile, key = self.tile, self.key
        if conversion.dtype_of(value).kind > tile.dtype.kind:
            raise CompileError(
                f"putting {describe(value)} in {tile} would lose information; use .astype first"
            )
        new = conversion.convert(value, tile.dtype)

        def merged(old: Tile, new: Tile) -> Tile:
            return combine(old, new).astype(tile.dtype)

        if _is_list(key) and key.dtype == dtypes.boolean:
            is_new, new = _masked(tile, key, new)
        elif any(map(_is_list, entries := shapes.expand_key(key, tile.ndim, tile))):
            is_new, new = _scattered(tile, entries, new, merged)
        else:
            is_new, new = _placed(tile, entries, new)
        return shapes.broadcast(elementwise.where(is_new, merged(tile, new), tile), tile.shape)


def _masked(tile: Tile, mask: Tile, new: Tile) -> tuple[Tile, Tile]:
    if mask.shape != tile.shape[: mask.ndim] or new.ndim > tile.ndim - mask.ndim:
        raise CompileError(f"{mask} cannot choose where {new} goes in {tile}; use tw.where")
    return mask.reshape(mask.shape + (1,) * (tile.ndim - mask.ndim)), new


def _placed(tile: Tile, entries: Sequence[Any], new: Tile) -> tuple[Any, Tile]:
    """Which elements the spans cover, and the new values moved there."""
    spans, shape = _spans(tile, entries)
    new = shapes.broadcast(new, tuple(shape)).reshape([x.length for x in spans])
    conditions: list[Any] = []
    for axis, ((start, length, step), whole) in enumerate(zip(spans, tile.shape)):
        if isinstance(start, int) and (start, length, step) == (0, whole, 1):
            continue
        sign, size = (1, step) if step > 0 else (-1, -step)
        distance = (along_axis.positions(tile.shape, axis) - start) * sign
        conditions.append(along_axis.is_within(distance, length * size) & (distance % size == 0))
        if isinstance(start, int):
            new = along_axis.take(new, axis, whole, start=-start * sign, step=sign, repeat=size)
        else:
            new = along_axis.take(new, axis, whole, distance // size)
    return functools.reduce(operator.and_, conditions or [True]), new


def _scattered(
    tile: Tile, entries: Sequence[Any], new: Tile, combine: Callable[[Tile, Tile], Tile]
) -> tuple[Tile, Tile]:
    """Each element of the tile looks through all the indices, and combines the values for it."""
    hidden_lengths.refuse_any(tile.shape, "moves elements across the piece")
    numbers = sum(
        (
            along_axis.positions(tile.shape, k) * math.prod(tile.shape[k + 1 :])
            for k in range(tile.ndim)
        ),
        1,
    )
    wanted = read(conversion.as_tile(numbers), tuple(entries))
    new = shapes.broadcast(new, wanted.shape).reshape((-1, 1))
    matches = wanted.reshape((-1, 1)) == conversion.as_tile(numbers).reshape(-1)

    def merged(a: tuple[Tile, Tile], b: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
        either = elementwise.where(b[0], b[1], a[1])
        return a[0] | b[0], elementwise.where(a[0] & b[0], combine(a[1], b[1]), either)

    is_new, new = scans.reduce((matches, new), merged, 0)
    return is_new.reshape(tile.shape), new.reshape(tile.shape)
