"""How much of tensor memory a tile takes. It has 128 lanes, a quarter for each warp of a warpgroup.

A tile has the digits that it has in registers. A thread with a whole row has a lane to itself,
with a column for each word. Otherwise a warp's 16 rows take half of its lanes.
"""

from mlir import ir

from tilewright.dialect import inspect, ops, types
from tilewright.dialect.layout import Axis, Digit, Layout
from tilewright.dialect.targets import Target

_BY_EIGHT_ROWS = (Digit(8, Axis.LANE, 4),)


def takes_half_the_lanes(layout: Layout) -> bool:
    return layout.dims[0][-1:] == _BY_EIGHT_ROWS


def columns(layout: Layout, bits: int) -> int:
    return layout.registers * bits // 32 * (1 + takes_half_the_lanes(layout))


def has_pairs(layout: Layout, bits: int) -> bool:
    """Whether a thread holds two neighbouring columns, as of an accumulator of 16 rows a warp."""
    return bits == 32 and [x.axis for x in layout.dims[-1][-1:]] == [Axis.REGISTER]


def is_movable(layout: Layout, bits: int) -> bool:
    words = (4 if has_pairs(layout, bits) else 2) if takes_half_the_lanes(layout) else 1
    return bits in (8, 16, 32) and layout.registers * bits % (32 * words) == 0


def columns_of(tile: ir.Value) -> int:
    return columns(types.layout_of(tile.type), types.bits_of(tile.type))


def shares(warps: int, target: Target, layouts: list[Layout]) -> int:
    """Into how many parts a kernel with these tiles divides the columns. Each warpgroup has one, or
    two have the halves of the same lanes."""
    groups = warps // target.group_warps
    return -(-groups // 2) if all(map(takes_half_the_lanes, layouts)) else groups


def shares_of(function: ir.Operation) -> int:
    layouts = [types.layout_of(x.result.type) for x in filter(ops.is_issue, inspect.walk(function))]
    return shares(inspect.threads_of(function).warps, inspect.target_of(function), layouts)


def blocks_of(function: ir.Operation) -> int:
    """How many each dot spans."""
    rings = filter(ops.ring.matches, inspect.walk(function))
    return 2 if any("halves" in x.attributes for x in rings) else 1


def allocation(used: int) -> int:
    """The columns that a block must ask for."""
    return max(1 << (used - 1).bit_length(), 32)
