"""Finds, on the device, the tiles of keys that an irregular mask leaves visible.

One program marks the tiles within each window as hidden, partial or whole. Another compacts the
marks into a list for each tile of queries, which the attention loop walks. A third sorts the tiles
of queries by the lengths of their lists. Multi-item scoring's forward pass needs none of them.
"""

import dis
import functools
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.flash.batches import Batch, Dense, Work
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.flash.variant import Keys, Mask
from tilewright.ops.views import reshaped
from tilewright.runtime.arrays import Array, empty

_HIDDEN, _PARTIAL, _WHOLE = 0, 1, 2
_CHUNK = 64  # marks that are compacted at once
_MARKING_PROGRAMS = 1024  # enough to fill any chip
_BATCH, _HEAD = 0, 1  # among the parameters of a mask_mod


class TileLists(NamedTuple):
    """Each list is its length, then `2 * tile + is_whole` for each visible tile."""

    lists: Any  # (entries, groups, slots, 1 + tiles, 1); an axis of length 1 is shared
    order: Any  # (entries, groups, slots, 1, 1): each sequence's blocks, shortest list first

    def reordered(self, work: Work, is_listed: Any = True) -> Work:
        """Programs come in pairs from both ends of a sequence. In this order, pairs cost alike."""
        block = max(_read(self.order, work, 0), 0) if is_listed else work.block
        return work._replace(slot=work.slot - work.block + block, block=block)

    def range(self, work: Work, tiles: Tiles) -> tuple[Any, Any]:
        """The steps of the loop, which count keys as if the listed tiles followed each other."""
        return 0, _read(self.lists, work, 0) * tiles.BN

    def tile(self, work: Work, step: Any, tiles: Tiles) -> tuple[Any, Any]:
        """A step's first key, and whether its tile is wholly visible."""
        code = max(_read(self.lists, work, 1 + step // tiles.BN), 0)
        return code // 2 * tiles.BN, code % 2 == 1


class ItemTiles(NamedTuple):
    """What a list would hold for multi-item scoring: all but a gap between prefix and items."""

    first: Any
    end: Any
    prefix: Any
    gap_start: Any  # in tiles
    gap: Any
    shared: Any  # the first key that is in the items of all the rows

    def range(self, work: Work, tiles: Tiles) -> tuple[Any, Any]:
        return self.first, self.end - self.gap * tiles.BN

    def tile(self, work: Work, step: Any, tiles: Tiles) -> tuple[Any, Any]:
        tile = step // tiles.BN
        n = (tile + tw.where(tile < self.gap_start, 0, self.gap)) * tiles.BN
        return n, (n <= self.prefix - tiles.BN) | (n >= self.shared)


def item_tiles(mask: Mask, work: Work, tiles: Tiles) -> ItemTiles | None:
    """In a kernel that has no lists."""
    if mask.items is None:
        return None
    first, end = mask.key_range(work, tiles)
    tokens = min(work.tokens(tiles), work.sequence.queries - 1)
    prefix, before = mask.items.bounds(mask.rows_at(work, tokens, 0))
    clamped: Any = max(min(prefix, end), 0), max(min(before, end - 1), -1) + 1
    prefix, starts = (x.astype(tw.i32) for x in clamped)
    gap_start = tw.cdiv(max(prefix, first), tiles.BN)
    gap = max(tw.min(starts) // tiles.BN - gap_start, 0)
    return ItemTiles(first, end, prefix, gap_start, gap, tw.max(starts))


def _read(array: Any, work: Work, place: Any) -> Any:
    entries, groups = array.shape[:2]
    return array[min(work.entry, entries - 1), min(work.group, groups - 1), work.slot, place, 0]


def _count(visible: Any, tiles: Tiles) -> Any:
    """With one axis, each thread sums its own elements before any shuffle."""
    return tw.sum(tw.broadcast_to(visible, (tiles.BM, tiles.BN)).reshape((tiles.BM * tiles.BN,)))


@tw.kernel
def mark_tiles(marks: Any, batch: Batch, mask: Mask, splits: int, *, tiles: Tiles) -> None:
    BM, BN = tiles.BM, tiles.BN
    work = batch.locate(marks.shape[1], splits, tiles)
    if work.has_rows:
        rows, queries = mask.rows(work, tiles), work.sequence.queries
        elements = min(queries * tiles.G - work.block * BM, BM) * BN
        first, end = work.share(*mask.key_range(work, tiles), splits, tiles)
        for n in range(first, end, BN):
            keys = Keys(n, tw.arange(BN)[None, :])
            if mask.is_interior(work, n, tiles) & (elements == BM * BN):
                count = _count(mask.allows(rows, keys), tiles)
            else:
                exists = mask.in_window(rows, keys) & (rows.i < queries)
                count = _count(exists & mask.allows(rows, keys), tiles)
            mark = tw.where(count == 0, _HIDDEN, tw.where(count == elements, _WHOLE, _PARTIAL))
            marks[work.entry, work.group, work.slot, n // BN, 0] = mark


@tw.kernel
def compact_marks(marks: Any, lists: Any, batch: Batch, mask: Mask, *, tiles: Tiles) -> None:
    work = batch.locate(marks.shape[1], None, tiles)
    if work.has_rows:
        own, index = (work.entry, work.group, work.slot), tw.arange(_CHUNK)
        first, end = (tw.cdiv(x, tiles.BN) for x in mask.key_range(work, tiles))
        count = 0
        for tile in range(first, end, _CHUNK):
            chunk = marks[*own, tile : tile + _CHUNK, 0]
            listed = (chunk != _HIDDEN) & (tile + index < end)
            before = tw.sum(listed & (index < index[:, None]), axis=1)
            codes = 2 * (tile + index) + (chunk == _WHOLE)
            lists[*own, tw.where(listed, 1 + count + before, -1), 0] = codes
            count += tw.sum(listed)
        lists[*own, 0, 0] = count


@tw.kernel
def order_blocks(lists: Any, order: Any, batch: Batch, *, tiles: Tiles) -> None:
    work = batch.locate(lists.shape[1], None, tiles)
    if work.has_rows:
        own, first = (work.entry, work.group), work.slot - work.block
        length, blocks = (
            lists[*own, work.slot, 0, 0],
            tw.cdiv(work.sequence.queries * tiles.G, tiles.BM),
        )
        rank = 0
        for start in range(0, blocks, _CHUNK):
            others = start + tw.arange(_CHUNK)
            lengths = lists[*own, first + start : first + start + _CHUNK, 0, 0]
            is_before = (lengths < length) | ((lengths == length) & (others < work.block))
            rank += tw.sum(is_before & (others < blocks))
        order[*own, first + rank, 0, 0] = work.block


@tw.kernel
def transpose_marks(marks: Any, result: Any, batch: Batch, window: Mask, *, tiles: Tiles) -> None:
    """For a tile of keys, a tile of queries is hidden or whole if it is so in all their heads."""
    group = marks.shape[1] // result.shape[1]
    work = batch.transposed().locate(result.shape[1], None, tiles)
    if work.has_rows:
        first_slot = batch.first_slot(work.sequence.b, tiles._replace(BM=tiles.BN))
        first, end = (tw.cdiv(x, tiles.BN) for x in window.key_range(work, tiles))
        for tile in range(first, end, _CHUNK):
            slots = first_slot + tile + tw.arange(_CHUNK)
            joint = marks[work.entry, work.group * group, slots, work.block, 0]
            for h in range(work.group * group + 1, (work.group + 1) * group):
                joint = tw.where(
                    marks[work.entry, h, slots, work.block, 0] == joint, joint, _PARTIAL
                )
            result[work.entry, work.group, work.slot, tile : tile + _CHUNK, 0] = joint


def list_tiles(q: Array, batch: Batch, mask: Mask, tiles: Tiles) -> TileLists:
    """For each tile of queries, the tiles of keys that it sees."""
    marks, batch = _marked(q, batch, mask, tiles)
    return _compacted(marks, batch, mask._replace(items=None, mask_mod=None), tiles)


def list_query_tiles(q: Array, kv_heads: int, batch: Batch, mask: Mask, tiles: Tiles) -> TileLists:
    """For each tile of BM keys, the tiles of BN queries that see it."""
    marks, batch = _marked(q, batch, mask, tiles._replace(BM=tiles.BN, BN=tiles.BM))
    entries, groups = marks.shape[:2]
    result = _table(q, entries, min(groups, kv_heads), batch.transposed(), tiles)
    transpose_marks(marks, result, batch, mask.transposed(), tiles=tiles)
    return _compacted(result, batch.transposed(), mask.transposed(), tiles)


def _marked(q: Array, batch: Batch, mask: Mask, tiles: Tiles) -> tuple[Array, Batch]:
    """Heads, and the sequences of a dense batch, share their marks if the mask ignores them."""
    entries, groups = q.shape[0], q.shape[2] // tiles.G if _reads(mask.mask_mod, _HEAD) else 1
    if batch.is_uniform() and mask.items is None and not _reads(mask.mask_mod, _BATCH):
        entries, batch = 1, Dense(1, batch.queries, batch.keys)
    marks = _table(q, entries, groups, batch, tiles)
    slots, key_tiles = batch.slots(tiles), tw.cdiv(batch.keys, tiles.BN)
    splits = max(1, min(key_tiles, _MARKING_PROGRAMS // (entries * groups * slots)))
    mark_tiles(marks, batch, mask, splits, tiles=tiles)
    return marks, batch


def _compacted(marks: Array, batch: Batch, window: Mask, tiles: Tiles) -> TileLists:
    entries, groups, slots = marks.shape[:3]
    lists = _table(marks, entries, groups, batch, tiles)
    compact_marks(marks, lists, batch, window, tiles=tiles)
    order = reshaped(empty(marks, (entries, groups, slots), "i32"), entries, groups, slots, 1, 1)
    order_blocks(lists, order, batch, tiles=tiles)
    return TileLists(lists, order)


def _table(like: Array, entries: int, groups: int, batch: Batch, tiles: Tiles) -> Array:
    # With a last axis of one, its alignment, and so the kernels, are the same at every length.
    shape = entries, groups, batch.slots(tiles), 1 + tw.cdiv(batch.keys, tiles.BN), 1
    return reshaped(empty(like, shape, "i32"), *shape)


def _reads(function: Any, position: int) -> bool:
    """Whether a function may use the parameter at this position."""
    if isinstance(function, FunctionType):
        return _code_reads(function.__code__, position)
    return function is not None


@functools.lru_cache(maxsize=256)
def _code_reads(code: CodeType, position: int) -> bool:
    if position >= code.co_argcount:
        return True
    name = code.co_varnames[position]
    # One instruction may name two variables.
    named = (
        x.argval if isinstance(x.argval, tuple) else [x.argval] for x in dis.get_instructions(code)
    )
    return name in code.co_cellvars or any(name in each for each in named)
