"""The adjoints of ops that move or combine elements: from a result's gradient, the operands'.

Tiles here have exactly the axes of their SSA values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.language import active
from tilewright.language.functions import along_axis, dots, elementwise, ranges, reductions
from tilewright.language.values import dtypes, shapes
from tilewright.language.values.dtypes import Type
from tilewright.language.values.tile import Tile

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle

Values = Mapping[str, Any]  # an op's attributes


def tile_of(handle: "Handle") -> Tile:
    shape, dtype = active.builder().type_of(handle)
    return Tile(handle, dtype, shape, tuple(range(len(shape))))


def _broadcast(g: Tile, values: Values, y: Tile, x: Tile) -> Sequence[Tile]:
    added = [axis for axis in range(y.ndim) if axis not in values["dims"]]
    return [reductions.sum(g, added)]


def _transpose(g: Tile, values: Values, y: Tile, x: Tile) -> Sequence[Tile]:
    return [shapes.transpose(g, [values["dims"].index(axis) for axis in range(x.ndim)])]


def _reduce(g: Tile, values: Values, y: Tile, x: Tile) -> Sequence[Tile]:
    """Extremes that tie share the gradient evenly."""
    axis = values["axis"]
    kept = along_axis.with_length(x.shape, axis, 1)
    if values["kind"] == "sum":
        return [shapes.broadcast(g.reshape(kept), x.shape)]
    is_chosen = x == y.reshape(kept)
    ties = reductions.sum(is_chosen, axis, keepdims=True)
    return [elementwise.where(is_chosen, g.reshape(kept) / ties, 0.0)]


def _slice(g: Tile, values: Values, y: Tile, x: Tile) -> Sequence[Tile]:
    for axis, offset in enumerate(values["offsets"]):
        g = _shifted(g, axis, x.shape[axis], offset)
    return [g]


def _shifted(g: Tile, axis: int, length: int, offset: int) -> Tile:
    """Among zeros, from `offset` on along an axis of this length."""
    if (length, offset) == (g.shape[axis], 0):
        return g
    moved = along_axis.take(g, axis, length, start=-offset)
    inside = along_axis.is_within(along_axis.positions(moved.shape, axis) - offset, g.shape[axis])
    return elementwise.where(inside, moved, 0.0)


def _take(g: Tile, values: Values, y: Tile, x: Tile, *given: Tile) -> Sequence[Tile]:
    """A loop sums the gradients of each element's copies."""
    axis = values["axis"]
    start, step = values.get("start", 0), values.get("step", 1)
    repeat, flips = values.get("repeat", 1), values.get("flips", 0)
    if not given and (step, repeat, flips) == (1, 1, 0):
        return [_shifted(g, axis, x.shape[axis], start)]
    index = (
        given[0]
        if given
        else (start + step * along_axis.positions(y.shape, axis)) // repeat ^ flips
    )

    def place(k: Tile, so_far: Sequence["Handle"]) -> list["Handle"]:
        total = reductions.sum(elementwise.where(index == k, g, 0.0), axis, keepdims=True)
        is_own = along_axis.positions(x.shape, axis) == k
        return [shapes.whole(elementwise.where(is_own, total, tile_of(so_far[0])))]

    zeros = shapes.whole(x.new_zeros(x.shape, dtypes.f32))
    return [tile_of(ranges.fold(x.shape[axis], [zeros], place)[0])]


def _dot(g: Tile, values: Values, y: Tile, a: Tile, b: Tile, acc: Tile) -> Sequence[Tile]:
    dtype = dtypes.bf16 if a.dtype.is_fp8 else a.dtype
    a, b, rounded = (x.astype(dtype) for x in (a, b, g))
    precision = values.get("precision") or "exact"
    return [dots.dot(*pair, precision=precision) for pair in ((rounded, b.T), (a.T, rounded))] + [g]


def _reshape(g: Tile, values: Values, y: Tile, x: Tile) -> Sequence[Tile]:
    result = Type(x.shape, dtypes.f32)
    return [tile_of(active.builder().emit("tile.reshape", [shapes.whole(g)], [result])[0])]


RULES: dict[str, Callable[..., Sequence[Tile]]] = {
    "tile.broadcast": _broadcast,
    "tile.dot": _dot,
    "tile.reduce": _reduce,
    "tile.reshape": _reshape,
    "tile.slice": _slice,
    "tile.take": _take,
    "tile.transpose": _transpose,
}
