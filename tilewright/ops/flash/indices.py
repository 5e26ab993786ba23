"""Checks of a ragged batch's index arrays and layout.

Their contents are checked only on the host: reading a GPU's would wait for it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.ops.flash.batches import BlockTable, Pages
from tilewright.ops.operands import array_of
from tilewright.runtime.arrays import HOST, Array, to_numpy


def page_axes(layout: Any) -> tuple[tuple[int, ...], str]:
    """Where a layout has its pages, slots, heads and columns, and its shape in words."""
    if not isinstance(layout, str) or layout not in ("NHD", "HND"):
        raise LaunchError(f"layout is {layout!r}; it must be 'NHD' or 'HND'")
    if layout == "NHD":
        return (0, 1, 2, 3), "(pages, page size, heads, head size)"
    return (0, 2, 1, 3), "(pages, heads, page size, head size)"


def index_array(value: Any, name: str, rank: int = 1, elements: Sequence[str] = ("i32",)) -> Array:
    array = array_of(value, name, elements)
    if len(array.shape) != rank:
        axes = "one axis" if rank == 1 else f"{rank} axes"
        raise LaunchError(f"{name} has shape {array.shape}; it must have {axes}")
    array = array.with_axes(array.shape, array.strides)
    array.may_be_aligned = False  # its length changes with the batch, and no load of it is wide
    return array


def check_sequence_counts(**counts: tuple[Array, int]) -> None:
    """Each array comes with how many more entries than sequences it has."""
    sequences = [array.shape[0] - extra for array, extra in counts.values()]
    if sequences[0] < 0 or any(x != sequences[0] for x in sequences[1:]):
        found = ", ".join(f"{name} has {x.shape[0]}" for name, (x, _) in counts.items())
        wanted = ", ".join("B + 1" if extra else "B" for _, extra in counts.values())
        raise LaunchError(f"for B sequences the index arrays need {wanted} entries, but {found}")


def check_indptr(indptr: Array, name: str, total: int, of: str, *, from_0: bool = False) -> None:
    """Offsets rise within the `total` items `of` an array."""
    if indptr.device != HOST:
        return
    offsets = to_numpy(indptr)
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        i = falls[0]
        raise LaunchError(
            f"{name} falls from {offsets[i]} to {offsets[i + 1]} at entry {i + 1}; "
            "it must hold the running sums of the lengths"
        )
    first, last = offsets[0], offsets[-1]
    if first < 0 or last > total or (from_0 and first):
        raise LaunchError(
            f"{name} runs from {first} to {last}, but there are {total} {of}; "
            f"it must {'start at 0 and ' * from_0}stay within 0 to {total}"
        )


def check_pages(table: Pages, pool: int) -> None:
    """Entries that no sequence uses may hold anything."""
    check_indptr(table.indptr, "kv_indptr", table.indices.shape[0], "entries in kv_indices")
    if table.indptr.device != HOST:
        return
    offsets, lengths = to_numpy(table.indptr), to_numpy(table.last_page_len)
    used = to_numpy(table.indices)[offsets[0] : offsets[-1]]
    if (bad := np.flatnonzero((used < 0) | (used >= pool))).size:
        raise LaunchError(
            f"kv_indices[{offsets[0] + bad[0]}] is {used[bad[0]]}, but k_pages has {pool} pages; "
            f"it must be from 0 to {pool - 1}"
        )
    has_pages = np.diff(offsets) > 0
    if (bad := np.flatnonzero(has_pages & ((lengths < 1) | (lengths > table.size)))).size:
        raise LaunchError(
            f"kv_last_page_len[{bad[0]}] is {lengths[bad[0]]}; "
            f"it must be from 1 to the page size, {table.size}"
        )


def check_range(array: Array, name: str, least: int, most: int, why: str, used: Any = True) -> None:
    if array.device != HOST:
        return
    values = to_numpy(array)
    if (bad := np.argwhere(used & ((values < least) | (values > most)))).size:
        raise LaunchError(
            f"{name}{bad[0].tolist()} is {values[tuple(bad[0])]}, but {why}; "
            f"it must be from {least} to {most}"
        )


def check_block_table(table: BlockTable, pool: int) -> None:
    """Entries past a length may hold anything."""
    if table.indices.device != HOST:
        return
    width, size = table.indices.shape[1], table.size
    room = f"a row of block_table has {width} pages of {size}"
    check_range(table.kv_lens, "kv_lens", 0, width * size, room)
    used = np.arange(width) * size < to_numpy(table.kv_lens)[:, None]
    least = -1 if size == 1 else 0
    check_range(table.indices, "block_table", least, pool - 1, f"k_pages has {pool} pages", used)


def longest(batch: Any) -> tuple[int, int]:
    """The most queries and keys of a ragged batch's sequences; zeros if only a GPU knows."""
    if batch.indptr.device != HOST:
        return 0, 0
    queries, table = np.diff(to_numpy(batch.indptr)), batch.storage
    if isinstance(table, BlockTable):
        keys = to_numpy(table.kv_lens)
    else:
        keys = np.diff(to_numpy(table.indptr)).astype(np.int64)
    if isinstance(table, Pages):
        keys = np.where(keys > 0, (keys - 1) * table.size + to_numpy(table.last_page_len), 0)
    return int(queries.max(initial=0)), int(keys.max(initial=0))
