"""How a layout spreads across each op, from one of its tiles to the others."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices, takes
from tilewright.dialect.layout import Axis, Layout

_MOST_COPIED = 16  # registers of a tile that several warps hold, to spare a slice its exchange
_MOST_COPIED_ELEMENTS = 256  # of a thread, however narrow: each may take instructions of its own
_MOST_PARTS = 16  # of a reduction across warps, that a thread reads
_MOST_GROWTH = 4  # of a thread's registers, for the sake of one `take`

# A layout for the first tile suggests one for the second, unless the function gives None.
Hint = tuple[ir.Value, ir.Value, Callable[[Layout], Layout | None]]


def alike(*groups: Iterable[ir.Value]) -> Iterator[Hint]:
    for group in groups:
        tiles = [x for x in group if types.is_tile(x.type)]
        yield from ((a, b, lambda layout: layout) for a in tiles for b in tiles if a != b)


def of_carried(op: ir.Operation) -> Iterator[Hint]:
    return alike(*(rewrite.carried(op, index) for index in range(len(op.results))))


def of_row_gather(op: ir.Operation) -> Iterator[Hint]:
    if (axis := ops.gathered_axis(op)) is not None:
        tile = op.result if op.results else op.operands[0]
        yield from (
            (tile, x, lambda layout: layout.select([axis])) for x in indices.row_offsets(op)
        )


def of_broadcast(op: ir.Operation) -> Iterator[Hint]:
    source, dims, shape = op.operands[0], attributes.get(op, "dims"), op.result.type.shape
    yield op.result, source, lambda layout: layout.select(dims)
    if dims and math.prod(source.type.shape) == math.prod(shape):  # it only adds unit axes
        yield source, op.result, lambda layout: layout.reshape(shape)


def of_reduce(op: ir.Operation) -> Iterator[Hint]:
    axis, remaining = attributes.get(op, "axis"), remaining_axes(op)
    yield (
        op.operands[0],
        op.result,
        lambda layout: None if reads_many_parts(layout, axis) else layout.select(remaining),
    )


def of_transpose(op: ir.Operation) -> Iterator[Hint]:
    source, dims = op.operands[0], attributes.get(op, "dims")
    yield source, op.result, lambda layout: layout.select(dims)
    yield op.result, source, lambda layout: layout.select([*map(dims.index, range(len(dims)))])


def of_slice(op: ir.Operation) -> Iterator[Hint]:
    source, offsets = op.operands[0], attributes.get(op, "offsets")

    def part(layout: Layout) -> Layout | None:
        axes = shuffled_axes(op, layout)
        corner = [0 if axis in axes else x for axis, x in enumerate(offsets)]
        return functools.reduce(Layout.without, axes, layout).slice(corner, op.result.type.shape)

    def whole(layout: Layout) -> Layout | None:
        """Unless threads have copies of the part, and would hold too much. A dot may want them."""
        new, function = layout.repeated(source.type.shape), inspect.function_of(op)
        threads = inspect.threads_of(function)
        if new is None:
            return None
        has_copies = new.registers * threads.warps * threads.lanes > math.prod(new.shape)
        if has_copies and new.registers > _MOST_COPIED_ELEMENTS:
            return None
        if layout.count(Axis.WARP) == threads.warps:
            return new
        words = new.registers * types.bits_of(source.type) / 32
        if words > _MOST_COPIED and not any(map(ops.is_dot, inspect.walk(function))):
            return None
        return new if words <= inspect.target_of(function).thread_registers else None

    yield source, op.result, part
    yield op.result, source, whole


def of_take(op: ir.Operation) -> Iterator[Hint]:
    """Each thread keeps its elements. A strided take drops a digit of the layout, so its result
    suggests nothing for its source."""
    (source, *given), axis = op.operands, attributes.get(op, "axis")
    pattern = takes.pattern_of(op) or takes.Pattern()

    def implied(tile: ir.Value, step: int) -> Callable[[Layout], Layout | None]:
        def imply(layout: Layout) -> Layout | None:
            new = (layout.thinned(axis, step) or layout).resized(axis, tile.type.shape[axis])
            return new if new and new.registers <= _MOST_GROWTH * layout.registers else None

        return imply

    yield from alike([*given, op.result])
    if pattern.repeat == 1:
        yield source, op.result, implied(op.result, abs(pattern.step) or 1)
    if abs(pattern.step) <= 1:
        yield op.result, source, implied(source, pattern.repeat)


def both_ways(reshaped: Callable[..., Layout | None]) -> Callable[[ir.Operation], list[Hint]]:
    return lambda op: [
        (op.operands[0], op.result, lambda layout: reshaped(layout, op.result.type.shape)),
        (op.result, op.operands[0], lambda layout: reshaped(layout, op.operands[0].type.shape)),
    ]


def shuffled_axes(slice_: ir.Operation, source: Layout) -> list[int]:
    """Those of which a slice takes one index, that another lane of the same warp has."""
    spreads = [{digit.axis for digit in digits} - {Axis.REGISTER} for digits in source.dims]
    shape = slice_.result.type.shape
    return [k for k, size in enumerate(shape) if size == 1 and spreads[k] == {Axis.LANE}]


def reads_many_parts(source: Layout, axis: int) -> bool:
    """Whether a reduction's threads had better divide its results among them, than each add up
    the warps' parts for all the results that it has a share in."""
    along = source.select([axis])
    return source.registers // along.registers * along.count(Axis.WARP) > _MOST_PARTS


def remaining_axes(reduce: ir.Operation) -> list[int]:
    axis = attributes.get(reduce, "axis")
    return [dim for dim in range(reduce.operands[0].type.rank) if dim != axis]
