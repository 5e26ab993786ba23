"""Scans and reductions by any combiner.

Each round combines neighbours and halves the axis, so the work is linear. The rounds are `take`s
and elementwise ops: layouts decide which stay in a thread, and every target rounds alike.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active, trees
from tilewright.language.functions import along_axis, elementwise
from tilewright.language.values import conversion, hidden_lengths, shapes
from tilewright.language.values.tile import Tile, describe

Tiles = list[Tile]


def cumsum(x: Any, axis: Any = None, reverse: bool = False) -> Tile:
    """The running sums along one axis, or of all elements in order. Types widen as in `tw.sum`."""
    return scan(conversion.widen(conversion.as_tile(x)), operator.add, axis, reverse)


def cumprod(x: Any, axis: Any = None, reverse: bool = False) -> Tile:
    """The running products, as `tw.cumsum` gives sums."""
    return scan(conversion.widen(conversion.as_tile(x)), operator.mul, axis, reverse)


def scan(x: Any, combine: Callable[[Any, Any], Any], axis: Any = -1, reverse: bool = False) -> Any:
    """Each element combined with all before it along one axis, or with `reverse`, all after it.

    `x` is a tile or a tuple of them. `combine(earlier, later)` must be associative and elementwise,
    and keep its arguments' types. With `reverse`, `earlier` is nearer the end.
    """
    rounds = _Rounds(x, combine, axis, bool(reverse))
    tiles = rounds.tiles
    if rounds.length_of(tiles) > 1:
        tiles = rounds.continued(rounds.prefixes(tiles), tiles)
    return trees.rebuild(x, iter(tiles))


def reduce(
    x: Any, combine: Callable[[Any, Any], Any], axis: Any = None, keepdims: bool = False
) -> Any:
    """The last elements of `tw.scan`, along one axis or over all."""
    rounds = _Rounds(x, combine, axis, reverse=False)
    tiles = rounds.tiles
    while (length := rounds.length_of(tiles)) > 1:
        first, second = rounds.halves(tiles)
        tiles = rounds.combined(first, second)
        if length % 2:
            tiles = _where(rounds.positions(first) == length // 2, first, tiles)
    before, after = tiles[0].shape[: rounds.axis], tiles[0].shape[rounds.axis + 1 :]
    kept = (1,) * (rounds.rank if axis is None else 1) * bool(keepdims)
    return trees.rebuild(x, (tile.reshape((*before, *kept, *after)) for tile in tiles))


class _Rounds:
    def __init__(
        self, x: Any, combine: Callable[[Any, Any], Any], axis: Any, reverse: bool
    ) -> None:
        if not (tiles := list(map(conversion.as_tile, trees.leaves(x)))):
            raise CompileError(f"expected a tile or a tuple of tiles, not {describe(x)}")
        shape = shapes.common_shape(tiles)
        pairs = [along_axis.one_axis(shapes.broadcast(tile, shape), axis) for tile in tiles]
        self.tiles, self.axis, self.rank = [tile for tile, _ in pairs], pairs[0][1], len(shape)
        self._model, self._combine, self._reverse = x, combine, reverse

    def length_of(self, tiles: Tiles) -> int:
        return tiles[0].shape[self.axis]

    def positions(self, tiles: Tiles) -> Tile:
        return along_axis.positions(tiles[0].shape, self.axis)

    def halves(self, tiles: Tiles) -> tuple[Tiles, Tiles]:
        """The earlier and the later of each pair. At an odd length the last has no later."""
        half, start = -(-self.length_of(tiles) // 2), -self._overhang(tiles)
        low, high = (self._take(tiles, half, start=start + k, step=2) for k in range(2))
        return (high, low) if self._reverse else (low, high)

    def prefixes(self, tiles: Tiles) -> Tiles:
        """Of all that precedes each element; anything for the first."""
        length, overhang = self.length_of(tiles), self._overhang(tiles)
        if length == 2:
            return self._take(tiles, 2, start=int(self._reverse), step=0)
        first, second = self.halves(tiles)
        before = self.prefixes(self.combined(first, second))
        both = before, self.continued(before, first)
        is_first = (self.positions(tiles) + overhang) & 1 == int(self._reverse)
        return _where(is_first, *(self._take(x, length, start=overhang, repeat=2) for x in both))

    def continued(self, prefixes: Tiles, tiles: Tiles) -> Tiles:
        is_start = self.positions(tiles) == (self.length_of(tiles) - 1) * self._reverse
        return _where(is_start, tiles, self.combined(prefixes, tiles))

    def combined(self, earlier: Tiles, later: Tiles) -> Tiles:
        """The combiner may not know the axis's length, which changes from round to round."""
        from tilewright.language.evaluator import (
            calls,  # which imports this module, by way of tiles
        )

        shape, length = earlier[0].shape, self.length_of(earlier)
        unknown: Any = hidden_lengths.HiddenLength(length, "a combiner") if length > 1 else 1
        covered = along_axis.with_length(shape, self.axis, unknown)
        sides = ([dataclasses.replace(x, shape=covered) for x in side] for side in (earlier, later))
        build = active.build()
        assert build is not None
        result = calls.call(
            build, self._combine, [trees.rebuild(self._model, iter(x)) for x in sides], {}
        )
        new = trees.leaves(result)
        kinds = [x.dtype if isinstance(x, Tile) else old.dtype for x, old in zip(new, earlier)]
        if len(new) != len(earlier) or kinds != [x.dtype for x in earlier]:
            given = ", ".join(str(x.dtype) for x in earlier)
            raise CompileError(
                f"a combiner must give what it takes, here {given}, but gives {describe(result)}; "
                "convert with .astype, before the scan or in the combiner"
            )
        tiles = (shapes.broadcast(conversion.convert(*x), covered) for x in zip(new, kinds))
        return [Tile(x.handle, x.dtype, shape, x.axes) for x in tiles]

    def _overhang(self, tiles: Tiles) -> int:
        """Pairs are counted from where the scan starts."""
        return self.length_of(tiles) % 2 * self._reverse

    def _take(self, tiles: Tiles, length: int, **pattern: int) -> Tiles:
        return [along_axis.take(tile, self.axis, length, None, **pattern) for tile in tiles]


def _where(condition: Tile, a: Sequence[Tile], b: Sequence[Tile]) -> Tiles:
    return [elementwise.where(condition, *pair) for pair in zip(a, b)]
