"""How threads reach a shared tile: the instruction's width, its addresses, its bank conflicts."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.dialect.layout import Axis, Digit, Layout, layout_tables
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.targets import Target
from tilewright.dialect.targets.matrix import WGMMA

WIDEST = 128  # bits
_BLOCK = 4  # a transposing read transposes 4 x 4 blocks of elements


@dataclass(frozen=True, eq=False)
class SharedAccess:
    """A read or write of shared memory, `width` registers to an instruction."""

    width: int
    transposing: bool
    offsets: np.ndarray  # [warp, lane, instruction] -> the element offset that the lane supplies
    swap: tuple[int, int] | None = (
        None  # lanes with this bit take the register that has that flipped
    )


def transposed_source(lane: Any, first: Any) -> tuple[Any, Any]:
    """The lane and the register whose element's address `lane` gives to a transposing read."""
    return lane // 16 * 16 + lane % _BLOCK * _BLOCK, lane % 16 // _BLOCK + first


@functools.lru_cache(maxsize=1024)
def plan(
    held: Layout, shared: Layout, threads: Threads, bits: int, transposes: bool, corner: tuple = ()
) -> SharedAccess:
    """The widest access. `transposes` allows reads that transpose the tile. With a `corner`,
    the registers hold only the part of the shared tile that starts there."""
    table = _offsets(held, shared, threads, corner)
    width = layout_tables.run_length(table, WIDEST // bits)
    can_turn = transposes and bits == 16 and width < _BLOCK and held.registers % _BLOCK == 0
    if can_turn and layout_tables.run_length(table.swapaxes(1, 2), _BLOCK) == _BLOCK:
        lanes, firsts = np.arange(threads.lanes)[:, None], np.arange(0, held.registers, _BLOCK)
        return SharedAccess(_BLOCK, True, table[:, *transposed_source(lanes, firsts)])
    return SharedAccess(width, False, table[:, :, ::width])


def swapping(write: SharedAccess, bits: int, target: Target) -> SharedAccess:
    """The write with half of the lanes taking their runs in another order, if that halves its
    passes through the banks. It costs a select for each register."""
    numbers, lanes = np.arange(write.offsets.shape[2]), np.arange(target.lanes)[:, None]
    most = cycles(write, bits, target, reads=False) // 2
    steps = [1 << k for k in range(5) if len(numbers) % (2 << k) == 0]
    for bit, step in itertools.product((1, 2, 4, 8), steps):
        offsets = write.offsets[:, lanes, numbers ^ lanes // bit % 2 * step]
        swapped = replace(write, offsets=offsets, swap=(bit, step * write.width))
        if cycles(swapped, bits, target, reads=False) <= most:
            return swapped
    return write


def matrix_source(lane: Any, first: Any, bits: int, transposing: bool) -> tuple[Any, Any]:
    """As `transposed_source`, for a matrix read: lane l names row l % 8 of matrix l // 8."""
    row, register = lane % 8, lane // 8 * (32 // bits) + first
    return (row // 2, register + row % 2 * (16 // bits)) if transposing else (row * 4, register)


@functools.lru_cache(maxsize=1024)
def matrix_read(
    held: Layout, shared: Layout, threads: Threads, bits: int, corner: tuple = ()
) -> SharedAccess | None:
    """By four matrices of eight 16-byte rows at a time, if the layouts allow it. A transposing read
    moves 16 bits at a time, so bytes stay in pairs."""
    width = WIDEST // bits
    if held.registers % width:
        return None
    table = _offsets(held, shared, threads, corner)
    halves = min(2, 32 // bits)  # of a word
    words = table.reshape(
        threads.warps, 8, 4, -1, halves, 32 // bits // halves
    )  # 8 rows of 4 lanes
    lanes, firsts = np.arange(threads.lanes)[:, None], np.arange(0, held.registers, width)
    for transposing in (False, True) if bits <= 16 else (False,):
        rows = words.transpose((0, 3, 2, 4, 1, 5) if transposing else (0, 3, 1, 2, 4, 5))
        if layout_tables.run_length(rows.reshape(-1, width), width) == width:
            offsets = table[:, *matrix_source(lanes, firsts, bits, transposing)]
            return SharedAccess(width, transposing, offsets)
    return None


def is_in_fragments(dims: tuple[tuple[Digit, ...], ...]) -> bool:
    """Whether lanes hold 8x8 matrices as `stmatrix` takes them: eight rows of four pairs."""
    rows, columns = (Digit(8, Axis.LANE, 4),), WGMMA.fragment.dims[1]
    return len(dims) == 2 and dims[0][-1:] == rows and dims[1][-2:] == columns


def _offsets(held: Layout, shared: Layout, threads: Threads, corner: tuple) -> np.ndarray:
    """[warp, lane, register] -> the element's offset."""
    part = tuple(slice(start, start + size) for start, size in zip(corner, held.shape))
    offsets = layout_tables.offsets(shared).reshape(shared.shape)[part].ravel()
    return offsets[layout_tables.elements(held, threads)]


def cycles(access: SharedAccess, bits: int, target: Target, reads: bool) -> int:
    """The passes through the banks that the first warp needs, conflicts included."""
    words = max(1, access.width * bits // 32)
    served = np.arange(target.lanes).reshape(-1, min(target.lanes, target.banks // words))
    if reads and words == 4 and target.wide_read_lanes:
        served = np.array(target.wide_read_lanes)
    units = (access.offsets[0] * bits // (32 * words)).T[:, served]
    units = np.sort(units.reshape(-1, served.shape[1]))
    distinct = np.diff(units, prepend=-1) != 0
    banks = target.banks // words
    slots = units % banks + banks * np.arange(len(units))[:, None]
    load = np.bincount(slots[distinct], minlength=len(units) * banks)
    return int(load.reshape(-1, banks).max(1).sum())


def element_at(shared: Layout, offset: Any) -> list[Any]:
    """The element at an offset. Takes numbers, arrays or symbolic integers."""
    plain = shared.swizzle.apply(offset) if shared.swizzle else offset  # it undoes itself
    digits = (shared.weighted(dim) for dim in range(len(shared.dims)))
    return [sum(plain // x.stride % x.size * weight for x, weight in each) for each in digits]
