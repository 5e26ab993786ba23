"""How sequences lie in memory. A batch finds a program's work, and addresses its rows and keys.

Queries are (entries, tokens, heads, size). A dense batch has an entry for each sequence, and the
others have one for all. Whatever is read from an index array is clamped, so that no content can
make a loop run long.
"""

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.flash.tiles import Tiles
from tilewright.runtime.arrays import MAX_SIZE

_MOST_KEYS = MAX_SIZE - 2**10  # leaves room to round up to whole tiles
_PADDING_ROWS, _PADDING_WIDTH = 16, 64  # cleared at a time


class Sequence(NamedTuple):
    b: Any
    q_start: Any
    queries: Any
    k_start: Any  # a row of k, or a place in the list of pages
    keys: Any


class Work(NamedTuple):
    """One program's part: a tile of rows, of one sequence and one group of packed heads."""

    sequence: Sequence
    entry: Any
    slot: Any  # numbers the tile among those of its entry
    block: Any  # numbers the tile among those of its sequence
    group: Any
    split: Any
    has_rows: Any

    def tokens(self, tiles: Tiles) -> Any:
        """Each row's position in the sequence."""
        rows = self.block * tiles.BM + tw.arange(tiles.BM)
        return rows if tiles.G == 1 else rows // tiles.G

    def token_index(self, tiles: Tiles) -> Any:
        """The same, or a scalar if the rows are all of one token."""
        return self.tokens(tiles) if tiles.G % tiles.BM else self.block * tiles.BM // tiles.G

    def is_padding(self, tiles: Tiles) -> Any:
        return self.block * tiles.BM >= self.sequence.queries * tiles.G

    def token_range(self, tiles: Tiles) -> tuple[Any, Any]:
        """The first and the last of those that exist."""
        m = self.block * tiles.BM
        return m // tiles.G, min((m + tiles.BM - 1) // tiles.G, self.sequence.queries - 1)

    def heads(self, tiles: Tiles) -> Any:
        """Each row's head, or a scalar if they share one."""
        if tiles.G == 1:
            return self.group
        if tiles.G % tiles.BM == 0:  # a range, which TMA can copy
            return self.group * tiles.G + self.block * tiles.BM % tiles.G + tw.arange(tiles.BM)
        return self.group * tiles.G + (self.block * tiles.BM + tw.arange(tiles.BM)) % tiles.G

    def share(self, first: Any, end: Any, splits: Any, tiles: Tiles) -> tuple[Any, Any]:
        """This split's part of a range of keys, in whole tiles."""
        if splits is None:
            return first, end
        each = tw.cdiv(tw.cdiv(max(end - first, 0), tiles.BN), splits)
        return keys_between(first, end, self.split * each, (self.split + 1) * each, tiles)


def keys_between(first: Any, end: Any, start: Any, stop: Any, tiles: Tiles) -> tuple[Any, Any]:
    """The part of a range of keys that its tiles from `start` up to `stop` hold."""
    count = tw.cdiv(max(end - first, 0), tiles.BN)
    start, stop = (max(min(x, count), 0) for x in (start, stop))
    return first + start * tiles.BN, first + stop * tiles.BN


class Dense(NamedTuple):
    sequences: Any
    queries: Any
    keys: Any
    kv_lens: Any = None  # how many of its keys each sequence has

    def locate(self, groups: Any, splits: Any, tiles: Tiles, with_padding: bool = False) -> Work:
        extents = self.slots(tiles), groups, self.sequences
        block, group, b, split = (
            (*tw.grid(*extents), 0) if splits is None else tw.grid(*extents, splits)
        )
        return self.work_at(b, block, group, tiles)._replace(split=split)

    def sequence(self, b: Any, tiles: Tiles) -> Sequence:
        keys = self.keys if self.kv_lens is None else _clamp(self.kv_lens[b], 0, self.keys)
        return Sequence(b, 0, self.queries, 0, keys)

    def work_at(self, b: Any, block: Any, group: Any, tiles: Tiles) -> Work:
        return Work(self.sequence(b, tiles), b, block, block, group, 0, True)

    def first_slot(self, b: Any, tiles: Tiles) -> Any:
        return 0

    def transposed(self) -> "Dense":
        """The batch with queries and keys in each other's places."""
        return Dense(self.sequences, self.keys, self.queries)

    def query_index(self, work: Work, tiles: Tiles) -> Any:
        m = work.block * tiles.BM
        return slice(m, m + tiles.BM) if tiles.G == 1 else work.token_index(tiles)

    def key_index(self, work: Work, n: Any, tiles: Tiles) -> tuple[Any, Any]:
        if self.kv_lens is None:
            return work.entry, slice(n, n + tiles.BN)
        return work.entry, _bounded_run(max(n, 0), work.sequence.keys, tiles.BN)

    def without_holes(self, scores: Any, work: Work, n: Any, tiles: Tiles) -> Any:
        return scores

    def slots(self, tiles: Tiles) -> Any:
        return tw.cdiv(self.queries * tiles.G, tiles.BM)

    def size(self) -> int:
        return self.sequences

    def mean_lengths(self) -> tuple[int, int]:
        return self.queries, self.keys

    def page_size(self) -> int:
        return 0

    def is_dense(self) -> bool:
        return True

    def is_uniform(self) -> bool:
        """Whether all sequences have the same lengths."""
        return self.kv_lens is None


class Runs(NamedTuple):
    """Keys that follow each other in one array."""

    indptr: Any

    def extent(self, b: Any, total: Any, tiles: Tiles) -> tuple[Any, Any]:
        return _extent(self.indptr, b, total)


class Pages(NamedTuple):
    """Keys in pages, whose lists follow each other in one array."""

    indptr: Any
    indices: Any
    last_page_len: Any
    size: Any

    def extent(self, b: Any, total: Any, tiles: Tiles) -> tuple[Any, Any]:
        start, pages = _extent(self.indptr, b, self.indices.shape[0])
        full = min(pages, _MOST_KEYS // tiles.PAGE) - 1
        return start, max(full * tiles.PAGE + _clamp(self.last_page_len[b], 0, tiles.PAGE), 0)

    def page(self, sequence: Sequence, number: Any) -> Any:
        return self.indices[sequence.k_start + number]


class BlockTable(NamedTuple):
    """Keys in pages, with a row of the table for each sequence."""

    indices: Any
    kv_lens: Any
    size: Any

    def extent(self, b: Any, total: Any, tiles: Tiles) -> tuple[Any, Any]:
        return 0, _clamp(self.kv_lens[b], 0, total)

    def page(self, sequence: Sequence, number: Any) -> Any:
        return self.indices[sequence.b, number]


Storage = Runs | Pages | BlockTable


class Ragged(NamedTuple):
    """Sequences of any lengths, whose queries follow each other.

    A sequence's first slot follows from its first row, as if each earlier one had the most padding.
    That needs no prefix sum, so each program can search for its sequence and nothing is planned.
    """

    indptr: Any
    storage: Any  # a Storage
    queries: Any  # of all sequences, and the padding after them
    keys: Any  # at most, of all sequences; with a block table, of each
    search_steps: Any

    def locate(self, groups: Any, splits: Any, tiles: Tiles, with_padding: bool = False) -> Work:
        """`with_padding`, the last sequence's tiles go on to the last row."""
        lanes = groups if splits is None else groups * splits
        # Blocks take programs in pairs, and walk the first axis from its end.
        first, second = tw.grid(2, tw.cdiv(self.slots(tiles) * lanes, 2))
        return self.work_of(2 * second + 1 - first, groups, splits, tiles, with_padding)

    def padded(self, sequence: Sequence) -> Sequence:
        """With the padding among its queries, if it is the last."""
        rest = self.queries - sequence.q_start
        return sequence._replace(
            queries=rest if sequence.b == self.size() - 1 else sequence.queries
        )

    def clear_padding(self, out: Any, lse: Any, program: Any, programs: Any) -> None:
        """Give the rows after the last sequence the results of a row that sees no key."""
        _, tokens, heads, size = out.shape
        start = _clamp(self.indptr[self.size()], 0, tokens)
        for piece in range(program, tw.cdiv(tokens - start, _PADDING_ROWS) * heads, programs):
            m, h = start + piece // heads * _PADDING_ROWS, piece % heads
            for d in range(0, size, _PADDING_WIDTH):
                out[0, m : m + _PADDING_ROWS, h, d : d + _PADDING_WIDTH] = 0.0
            if lse is not None:
                lse[0, h, m : m + _PADDING_ROWS, 0] = -math.inf

    def work_of(
        self, program: Any, groups: Any, splits: Any, tiles: Tiles, with_padding: bool = False
    ) -> Work:
        lanes = groups if splits is None else groups * splits
        b = self._owner(program // lanes, tiles)
        sequence = self.sequence(b, tiles)

        first_slot = self.first_slot(b, tiles)
        covered = self.padded(sequence) if with_padding else sequence
        blocks = tw.cdiv(covered.queries * tiles.G, tiles.BM)
        lane, rank = divmod(program - first_slot * lanes, max(blocks, 1))
        # Alternately from both ends, so that each pair of causal tiles costs the same.
        block = max(tw.where(rank % 2 == 0, blocks - 1 - rank // 2, rank // 2), 0)
        split, group = (0, lane) if splits is None else divmod(lane, groups)
        has_rows = (blocks > 0) & (lane >= 0) & (lane < lanes)
        return Work(sequence, 0, first_slot + block, block, group, split, has_rows)

    def sequence(self, b: Any, tiles: Tiles) -> Sequence:
        q_start, queries = _extent(self.indptr, b, self.queries)
        return Sequence(b, q_start, queries, *self.storage.extent(b, self.keys, tiles))

    def work_at(self, b: Any, block: Any, group: Any, tiles: Tiles) -> Work:
        slot = self.first_slot(b, tiles) + block
        return Work(self.sequence(b, tiles), 0, slot, block, group, 0, True)

    def transposed(self) -> "Ragged":
        """The batch with queries and keys, which must be runs, in each other's places."""
        indptr, storage = self.storage.indptr, Runs(self.indptr)
        return Ragged(indptr, storage, self.keys, self.queries, self.search_steps)

    def first_slot(self, b: Any, tiles: Tiles) -> Any:
        return _slots_for(_clamp(self.indptr[b], 0, self.queries), b, tiles)

    def _owner(self, slot: Any, tiles: Tiles) -> Any:
        b: Any = 0
        for step in range(self.search_steps):
            later = min(b + (1 << (self.search_steps - 1 - step)), self.size() - 1)
            b = tw.where(self.first_slot(later, tiles) <= slot, later, b)
        return b

    def query_index(self, work: Work, tiles: Tiles) -> Any:
        start, queries = work.sequence.q_start, work.sequence.queries
        if tiles.G == 1:
            return _bounded_run(start + work.block * tiles.BM, start + queries, tiles.BM)
        tokens = work.token_index(tiles)
        return tw.where(tokens < queries, start + tokens, -1)

    def key_index(self, work: Work, n: Any, tiles: Tiles) -> tuple[Any, Any]:
        PAGE, sequence = tiles.PAGE, work.sequence
        if not PAGE:
            start = sequence.k_start
            return 0, _bounded_run(start + n, start + sequence.keys, tiles.BN)
        offsets = tw.arange(tiles.BN)
        exists = n + offsets < sequence.keys
        if PAGE % tiles.BN == 0:
            return self.storage.page(sequence, n // PAGE), tw.where(exists, n % PAGE + offsets, -1)
        pages = self.storage.page(sequence, (n + offsets) // PAGE)
        return tw.where(exists, pages, -1), 0 if PAGE == 1 else (n + offsets) % PAGE

    def without_holes(self, scores: Any, work: Work, n: Any, tiles: Tiles) -> Any:
        """In a block table of single keys, -1 is no key."""
        if tiles.PAGE != 1 or not isinstance(self.storage, BlockTable):
            return scores
        pages = self.storage.page(work.sequence, n + tw.arange(tiles.BN)[None, :])
        is_whole = tw.min(self.storage.page(work.sequence, n + tw.arange(tiles.BN))) >= 0
        return tw.where(is_whole | (pages >= 0), scores, -math.inf)

    def slots(self, tiles: Tiles) -> Any:
        return _slots_for(self.queries, self.size(), tiles)

    def size(self) -> Any:
        return self.indptr.shape[0] - 1

    def mean_lengths(self) -> tuple[int, int]:
        sharers = 1 if isinstance(self.storage, BlockTable) else self.size()
        return tw.cdiv(self.queries, self.size()), tw.cdiv(self.keys, sharers)

    def page_size(self) -> int:
        return 0 if isinstance(self.storage, Runs) else self.storage.size

    def is_dense(self) -> bool:
        return False

    def is_uniform(self) -> bool:
        return False


Batch = Dense | Ragged


def ragged(indptr: Any, storage: Storage, queries: int, keys: int) -> Ragged:
    search_steps = max(indptr.shape[0] - 2, 0).bit_length()
    return Ragged(indptr, storage, queries, min(keys, _MOST_KEYS), search_steps)


def _slots_for(tokens: Any, sequences: Any, tiles: Tiles) -> Any:
    """The most tiles that they can take. Exact for decode, where spare ones cost a round."""
    least_rows = math.gcd(tiles.G, tiles.BM)  # in a sequence's last tile
    return (tokens * tiles.G - sequences * least_rows) // tiles.BM + sequences


def _clamp(x: Any, least: Any, most: Any) -> Any:
    return max(min(x, most), least)


def _extent(indptr: Any, b: Any, total: Any) -> tuple[Any, Any]:
    """The start and the length of a sequence."""
    start = _clamp(indptr[b], 0, total)
    return start, _clamp(indptr[b + 1], start, total) - start


def _bounded_run(start: Any, stop: Any, length: int) -> Any:
    """Row -1 reads as zeros, so a neighbour's NaN is never loaded, and takes no writes."""
    rows = start + tw.arange(length)
    return tw.where(rows < stop, rows, -1)
