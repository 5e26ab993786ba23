"""Layouts that suit memory: coalesced registers, and plain or swizzled shared tiles."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dialect.layout import Axis, Digit, Layout, Space, Swizzle
from tilewright.dialect.layout.layout_tables import Threads


def blocked(
    shape: Sequence[int],
    threads: Threads,
    order: Sequence[int] | None = None,
    width: int = 1,
    minor_lanes: int | None = None,
    slabs: bool = True,
) -> Layout:
    """Runs of `width` registers, then lanes, along the axes in `order`, fastest first.

    Warps take the slowest axes, as whole slabs, so that rows stay within a warp; without `slabs`
    they follow the lanes, so that columns stay within a thread. At most `minor_lanes` lanes go
    along the fastest axis.
    """
    order = tuple(reversed(range(len(shape))) if order is None else order)
    return _blocked(tuple(shape), threads, order, width, minor_lanes or threads.lanes, slabs)


@functools.lru_cache(maxsize=4096)
def _blocked(
    shape: tuple[int, ...],
    threads: Threads,
    order: tuple[int, ...],
    width: int,
    minor_lanes: int,
    slabs: bool,
) -> Layout:
    left = list(shape)
    strides = dict.fromkeys(Axis, 1)

    def take(dim: int, axis: Axis, most: int) -> Digit:
        digit = Digit(math.gcd(left[dim], most), axis, strides[axis])
        left[dim] //= digit.size
        strides[axis] *= digit.size
        return digit

    run = take(order[0], Axis.REGISTER, width)
    lanes = {order[0]: take(order[0], Axis.LANE, minor_lanes)}
    for dim in order[1:]:
        lanes[dim] = take(dim, Axis.LANE, threads.lanes // strides[Axis.LANE])
    for_warps = order[::-1] if slabs else order
    warps = {dim: take(dim, Axis.WARP, threads.warps // strides[Axis.WARP]) for dim in for_warps}
    rest = {dim: take(dim, Axis.REGISTER, left[dim]) for dim in order}
    outer, inner = (warps, rest) if slabs else (rest, warps)
    return Layout.of(
        [outer[dim], inner[dim], lanes[dim], *([run] if dim == order[0] else [])]
        for dim in range(len(shape))
    )


def row_major(shape: Sequence[int]) -> Layout:
    digits = [[Digit(size, Axis.OFFSET, math.prod(shape[i + 1 :]))] for i, size in enumerate(shape)]
    return Layout.of(digits, Space.SHARED)


def swizzled(shape: Sequence[int], minor: int, bits: int) -> Layout | None:
    """A matrix in panels 128, 64 or 32 bytes wide along axis `minor`, the widest that divides it.

    Within a panel, 16-byte chunks are swizzled over eight rows. None if no panel fits.
    """
    rows, columns = shape[1 - minor], shape[minor]
    panel_bits = math.gcd(columns * bits, 1024)
    if panel_bits < 256 or rows % 8:
        return None
    panel, chunk = panel_bits // bits, 128 // bits
    across = [Digit(columns // panel, Axis.OFFSET, rows * panel), Digit(panel, Axis.OFFSET, 1)]
    down = [Digit(rows, Axis.OFFSET, panel)]
    swizzle = Swizzle((panel // chunk).bit_length() - 1, chunk.bit_length() - 1, 3)
    return Layout.of([down, across] if minor else [across, down], Space.SHARED, swizzle)


def panels_of(layout: Layout, bits: int) -> tuple[int, int] | None:
    """The minor axis and the panel width, in elements, of a layout that `swizzled` gives."""
    if len(layout.dims) == 2 and layout.swizzle:
        for minor in (1, 0):
            if layout == swizzled(layout.shape, minor, bits):
                return minor, 1 << layout.swizzle.base + layout.swizzle.bits
    return None


def part_of(
    layout: Layout, corner: Sequence[int], shape: Sequence[int], bits: int
) -> Layout | None:
    """The layout of a part of a swizzled tile, if its bytes are a swizzled tile themselves: whole
    panels, or rows of the only panel."""
    if not (panels := panels_of(layout, bits)):
        return None
    (minor, width), part = panels, swizzled(shape, panels[0], bits)
    has_no_gaps = shape[1 - minor] == layout.shape[1 - minor] or shape[minor] == width
    is_inside = all(0 <= at <= x - size for at, size, x in zip(corner, shape, layout.shape))
    is_aligned = corner[minor] % width == 0 and corner[1 - minor] % 8 == 0
    fits = part and panels_of(part, bits) == panels and has_no_gaps and is_inside and is_aligned
    return part if fits else None


class ListedCopy(NamedTuple):
    held: Layout  # who copies which elements
    lines: Layout  # who has each line's offsets: another lane for each, in the warp that copies it


def listed_copy(shared: Layout, bits: int, threads: Threads) -> ListedCopy:
    """How threads fill a swizzled tile from lines that lie anywhere, 16 bytes at a time."""
    panels = panels_of(shared, bits)
    assert panels is not None
    (minor, width), run = panels, 128 // bits
    held = blocked(shared.shape, threads, (minor, 1 - minor), run, width // run)
    rows = held.select([1 - minor])
    side, steps = rows.count(Axis.LANE), rows.registers
    spread = math.gcd(steps, threads.lanes // side)
    lines = [Digit(steps // spread, Axis.REGISTER, 1), Digit(spread * side, Axis.LANE, 1)]
    return ListedCopy(held, Layout.of([[*rows.digits(Axis.WARP), *lines]]))


def across_lanes(lines: int, lanes: int) -> Layout:
    """For the offsets of a row gather: every warp has them all, and a lane as few as it can."""
    return blocked([lines], Threads(1, lanes))
