"""How threads reach a shared tile: the instruction's width, its addresses, its bank conflicts."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dialect import layout_tables
from tilewright.dialect.layout import Layout
from tilewright.dialect.layout_tables import Threads
from tilewright.dialect.targets import Target

WIDEST = 128  # bits
_BLOCK = 4  # a transposing read turns 4 x 4 blocks of elements


@dataclass(frozen=True, eq=False)
class SharedAccess:
    """A register tile's trip to or from shared memory, `width` registers to an instruction."""

    width: int
    transposing: bool
    offsets: np.ndarray  # [warp, lane, instruction] -> the element offset that the lane supplies


def transposed_source(lane: Any, first: Any) -> tuple[Any, Any]:
    """The lane and the register whose element's address `lane` gives to a transposing read."""
    return lane // 16 * 16 + lane % _BLOCK * _BLOCK, lane % 16 // _BLOCK + first


@functools.lru_cache(maxsize=1024)
def plan(
    held: Layout, shared: Layout, threads: Threads, bits: int, transposes: bool, corner: tuple = ()
) -> SharedAccess:
    """The widest access. `transposes` allows reads that turn the tile on the way. With a `corner`,
    the registers hold only the part of the shared tile that starts there."""
    part = tuple(slice(start, start + size) for start, size in zip(corner, held.shape))
    offsets = layout_tables.offsets(shared).reshape(shared.shape)[part].ravel()
    table = offsets[layout_tables.elements(held, threads)]
    width = layout_tables.run_length(table, WIDEST // bits)
    can_turn = transposes and bits == 16 and width < _BLOCK and held.registers % _BLOCK == 0
    if can_turn and layout_tables.run_length(table.swapaxes(1, 2), _BLOCK) == _BLOCK:
        lanes, firsts = np.arange(threads.lanes)[:, None], np.arange(0, held.registers, _BLOCK)
        return SharedAccess(_BLOCK, True, table[:, *transposed_source(lanes, firsts)])
    return SharedAccess(width, False, table[:, :, ::width])


def cycles(access: SharedAccess, bits: int, target: Target, reads: bool) -> int:
    """The passes through the banks that the first warp needs, conflicts included."""
    words = max(1, access.width * bits // 32)
    served = np.arange(target.lanes).reshape(-1, min(target.lanes, target.banks // words))
    if reads and words == 4 and target.wide_read_lanes:
        served = np.array(target.wide_read_lanes)
    units = (access.offsets[0] * bits // (32 * words)).T[:, served]
    units = np.sort(units.reshape(-1, served.shape[1]))
    distinct = np.diff(units, prepend=-1) != 0
    in_bank = units[..., None] % (target.banks // words) == np.arange(target.banks // words)
    return int((in_bank & distinct[..., None]).sum(1).max(1).sum())
