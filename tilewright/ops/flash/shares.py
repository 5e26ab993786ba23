"""Divides the keys of a decode batch evenly among the multiprocessors, by their real lengths.

An item is one short sequence's keys for a few groups of heads. The items are laid end to end and
cut into equal shares, as in stream-K. So a share holds whole items, and at most two parts of items:

    items    |  long  |  long  |s|s|s|s|       each program finds its share's two cuts
    shares   |     |     |     |       |       and attends to the keys between them;
    parts       x   x x   x  x                 a second kernel merges the parts.

A team of programs runs a share side by side, one for each group and tile of rows, so that they read
the same pages at the same time. Sequences with more rows than a team's are dealt out afterwards.
"""

from functools import partial
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dialect.targets import Target
from tilewright.ops.flash.batches import Batch, Ragged, Sequence, Work
from tilewright.ops.flash.indices import index_array
from tilewright.ops.flash.merge import merge_tile, merged, numbers
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.flash.variant import Mask
from tilewright.runtime.arrays import MAX_SIZE, Array, empty

_SUMMED, _SCANNED = 64, 32  # sequences at a time
_LEAST_SHARE = 2  # tiles of keys
_WORTHWHILE_SHARE = 4  # tiles of keys, from which a longest one could cost more than a merge
_DECODING_KEYS = 16  # for each query, from which a batch is likely to hold decode steps
_START = 1  # what starting an item costs, in tiles of keys
_END = MAX_SIZE  # of an item, in tiles of keys
_SLACK = 16  # the part of a share that is worth waiting for, to cut no item
_MOST_IDLE = 1 / 8  # of the programs, for the sake of whole teams
_FEW_RESULTS = 1024  # of a program
_MOST_MERGERS = 8  # programs that merge rows singly, for each that attends; taller ones fit half


def _blocks(tiles: Tiles) -> int:
    """The tiles of rows that one token fills."""
    return tw.cdiv(tiles.G, tiles.BM)


def _is_long(sequence: Sequence, tiles: Tiles) -> Any:
    return sequence.queries * tiles.G > _blocks(tiles) * tiles.BM


def rows_of(work: Work, tiles: Tiles) -> Any:
    """Where a tile's rows lie in the results of a part, or -1 for those that do not exist."""
    rows = tw.arange(tiles.BM)
    return tw.where(rows < work.sequence.queries * tiles.G - work.block * tiles.BM, rows, -1)


class Cut(NamedTuple):
    """A place among the items."""

    item: Any
    tile: Any = 0  # of its keys
    start: Any = 0  # the cost of the items before it
    cost: Any = 0


class Piece(NamedTuple):
    """The tiles of an item's keys that one share holds."""

    first: Any
    end: Any
    place: Any  # of its results among the parts

    def is_whole(self) -> Any:
        return (self.first == 0) & (self.end == _END)


class Plan(NamedTuple):
    """A program takes the items from `first` to `end`, and then long tiles up to `steps`."""

    program: Any
    first: Any
    first_tile: Any
    end: Any
    end_tile: Any  # of the last item
    steps: Any


class Shares(NamedTuple):
    count: Any
    inverse: float  # a little over 1 / count
    lane_bits: Any  # of the number of groups in an item
    rounds: Any  # in which the sequences follow each other, with other groups in each
    whole: Any  # items in a share, if none is cut
    # For each program that continues an item: the item's count of parts, the number of this one,
    # and the sequence's number, first row and count of rows, and the group.
    notes: Any
    # The results of parts: each program's first, if that continues an item, and then its last.
    outs: Any
    lses: Any

    def programs(self) -> Any:
        return self.notes.shape[0]

    def plan(self, batch: Batch, mask: Mask, groups: Any, tiles: Tiles) -> Plan:
        """No key is loaded before this is done, so it avoids divisions."""
        program = tw.grid(1, self.programs())[1]
        share = min(program // _blocks(tiles) >> self.lane_bits, self.count)
        items, has_share = batch.size() * self.rounds, share < self.count

        def costs_of(b: Any) -> tuple[Any, Any]:
            """Of the items that these sequences are, and whether they are long instead."""
            work = batch.work_at(b, 0, 0, tiles)
            first, end = mask.key_range(work, tiles._replace(BM=_blocks(tiles) * tiles.BM))
            exists = (b < batch.size()) & (work.sequence.queries > 0)
            is_long = _is_long(work.sequence, tiles)
            cost = tw.cdiv(max(end - first, 0), tiles.BN) + _START
            return tw.where(exists & ~is_long, cost, 0), exists & is_long

        total = longest = tw.zeros((_SUMMED,), tw.i32)
        for chunk in range(0, batch.size(), _SUMMED):
            costs, is_long = costs_of(chunk + tw.arange(_SUMMED))
            total, longest = total + costs, max(longest, tw.where(is_long, _END, costs))
        total, longest = tw.sum(total), tw.max(longest)
        size = max(int(total * self.rounds * self.inverse) + 1, _LEAST_SHARE)
        if (longest < _END) & (self.whole * longest <= size + size // _SLACK + _START):
            first, last = (Cut(min(x * self.whole, items)) for x in (share, share + 1))
        else:
            places = share * size, (share + 1) * size
            first, last = _cuts(places, costs_of, batch.size(), total, self.rounds)

        before = (first.start + _START) // size  # the share that begins the item
        parts = (first.start + first.cost - 1) // size + 1 - before
        work = self._work(program, first.item, batch, tiles)
        notes = tw.where(has_share & (first.tile > 0), parts, 0), share - before, *work.sequence[:3]
        for column, note in enumerate([*notes, work.group]):
            self.notes[program, column] = note
        end = tw.where(has_share, last.item + (last.tile > 0), first.item)
        end_tile, steps = tw.where(last.tile > 0, last.tile, _END), end
        if isinstance(batch, Ragged) and longest == _END:
            pairs, rest = divmod(batch.slots(tiles) * groups, 2 * self.programs())
            steps += 2 * pairs + tw.cdiv(rest, self.programs())
        return Plan(program, first.item, first.tile, end, end_tile, steps)

    def piece(
        self, plan: Plan, item: Any, batch: Batch, groups: Any, tiles: Tiles
    ) -> tuple[Work, Piece]:
        work, is_share = self._work(plan.program, item, batch, tiles), item < plan.end
        if isinstance(batch, Ragged) and not is_share:
            # In pairs, whose causal tiles cost the same. The last few go singly.
            turn, odd = divmod(item - plan.end, 2)
            start, count = 2 * turn * self.programs(), batch.slots(tiles) * groups
            is_paired = count - start > self.programs()
            number = start + tw.where(is_paired, 2 * plan.program + odd, plan.program)
            work = batch.work_of(number, groups, None, tiles)
            work = work._replace(has_rows=work.has_rows & (number < count))
        is_own = (_is_long(work.sequence, tiles) != is_share) & ~work.is_padding(tiles)
        first = tw.where(is_share & (item == plan.first), plan.first_tile, 0)
        end = tw.where(item == plan.end - 1, plan.end_tile, _END)
        piece = Piece(first, end, plan.program + tw.where(first > 0, 0, self.programs()))
        return work._replace(split=first, has_rows=work.has_rows & is_own), piece

    def _work(self, program: Any, item: Any, batch: Batch, tiles: Tiles) -> Work:
        member, block = divmod(program, _blocks(tiles))
        round_, b = (0, item) if self.rounds == 1 else divmod(item, batch.size())
        lane = member & (1 << self.lane_bits) - 1
        return batch.work_at(b, block, (round_ << self.lane_bits) + lane, tiles)


def _cuts(places: Any, costs_of: Any, sequences: Any, total: Any, rounds: Any) -> list[Cut]:
    """Where the cost of the items reaches each of these places. `total` is that of a round."""
    places = [min(x, total * rounds) for x in places]
    within = [(0, x) if rounds == 1 else divmod(x, max(total, 1)) for x in places]
    lane, so_far = tw.arange(_SCANNED), 0
    passed, starts, stops = ([tw.full((_SCANNED,), x, tw.i32)] * 2 for x in (0, 0, _END))
    for chunk in range(0, sequences, _SCANNED):
        ends = costs = costs_of(chunk + lane)[0]
        for bit in tw.unroll(range(_SCANNED.bit_length() - 1)):  # a third of `tw.cumsum`'s rounds
            ends += tw.where(lane >= 2**bit, ends[max(lane - 2**bit, 0)], 0)
        ends, so_far = so_far + ends, so_far + tw.sum(costs)
        passed = [n + (ends <= at) for n, (_, at) in zip(passed, within)]
        starts = [tw.where(ends <= at, ends, x) for x, (_, at) in zip(starts, within)]
        stops = [tw.where(ends > at, min(ends, x), x) for x, (_, at) in zip(stops, within)]

    def cut(place: tuple[Any, Any], b: Any, start: Any, stop: Any) -> Cut:
        round_, at = place
        item = min(round_ * sequences + min(b, sequences), rounds * sequences)
        return Cut(item, max(at - start - _START, 0), round_ * total + start, stop - start)

    found = zip(within, passed, starts, stops)
    return [cut(x, tw.sum(n), tw.max(start), tw.min(stop)) for x, n, start, stop in found]


@tw.kernel
def merge_shares(
    shares: Shares, out: Any, lse: Any, batch: Batch, mergers: Any, *, SIZES: Any, TILE: Any
) -> None:
    """The programs that continued an item divide its rows and columns between them."""
    (merger, program), (ROWS, WIDTH) = tw.grid(mergers, shares.programs()), TILE
    (G, DV, BLOCKS), tile_rows = SIZES, shares.outs.shape[1]  # one kernel for every height
    parts, own, b, q_start, queries, group = (shares.notes[program, n] for n in tw.unroll(range(6)))
    team, panels = BLOCKS << shares.lane_bits, tw.cdiv(DV, WIDTH)
    above, first = program % BLOCKS * tile_rows, program - own * team
    height = min(queries * G - above, tile_rows)
    units = tw.where(parts > 1, tw.cdiv(height, ROWS) * panels, 0)

    def part(rows: Any, d: Any, n: Any) -> tuple[Any, ...]:
        at = tw.where(n < 0, -1, first + tw.where(n == 0, shares.programs(), n * team))
        return shares.outs[at, rows, d : d + WIDTH], *(shares.lses[at, rows, x] for x in (0, 1))

    for unit in range(max(own - 1, 0) * mergers + merger, units, max(parts - 1, 1) * mergers):
        rows, d = numbers(unit // panels * ROWS, ROWS), unit % panels * WIDTH
        rows = tw.where(rows >= height, -1, rows)

        values, log_sum = merged([(parts, partial(part, rows, d))], *TILE)
        token, head = divmod(above + rows, G)
        entry, head = b if batch.is_dense() else 0, group * G + head
        token = tw.where(rows < 0, -1, q_start + token)
        out[entry, token, head, d : d + WIDTH] = values
        if lse is not None and d == 0:
            lse[entry, head, token, 0] = log_sum
    if isinstance(batch, Ragged):
        count = shares.programs()
        batch.clear_padding(out, lse, merger * count + program, mergers * count)


def share_programs(
    target: Target | None, groups: int, batch: Batch, tiles: Tiles, splits: int
) -> int:
    """How many programs take shares, or 0 if the batch is better served by `splits` equal parts."""
    if target is None or batch.is_uniform() or batch.size() == 1:
        return 0
    (queries, keys), sequences = batch.mean_lengths(), batch.size()
    has_role = "load" in target.roles  # or else two blocks share a multiprocessor
    programs = target.multiprocessors * (1 if has_role else 2)
    count = programs // _blocks(tiles)
    is_short = queries * tiles.G <= _blocks(tiles) * tiles.BM
    # Math warps that also load have no registers to spare beside a tall tile.
    is_mixed = has_role and not batch.is_dense() and splits == 1
    is_mixed = is_mixed and keys >= _DECODING_KEYS * queries
    has_work = sequences * groups * tw.cdiv(keys, tiles.BN) >= _WORTHWHILE_SHARE * count > 0
    most = sequences * groups * (tw.cdiv(batch.keys, tiles.BN) + _START) + _LEAST_SHARE * count
    return programs if (is_short or is_mixed) and has_work and 2 * most <= MAX_SIZE else 0


def shares_for(q: Array, programs: int, groups: int, batch: Batch, tiles: Tiles) -> Shares:
    room = programs // _blocks(tiles)
    teams = (n for n in range(room.bit_length()) if groups % 2**n == 0)
    bits = max(n for n in teams if room % 2**n <= _MOST_IDLE * room)
    count, rounds = room >> bits, groups >> bits
    sizes = count, (1 + 2**-20) / count, bits, rounds, tw.cdiv(batch.size() * rounds, count)
    notes = index_array(empty(q, (programs, 6), "i32"), "", 2)
    parts = (empty(q, (2 * programs, tiles.BM, width), "f32") for width in (tiles.DV, 2))
    return Shares(*sizes, notes, *parts)


def merge(shares: Shares, out: Array, lse: Any, batch: Batch, tiles: Tiles) -> None:
    rows = min(batch.mean_lengths()[0] * tiles.G, tiles.BM)
    tile = merge_tile(rows * tiles.DV, _FEW_RESULTS)
    most = _MOST_MERGERS if tile[0] == 1 else _MOST_MERGERS // 2
    mergers = min(tw.cdiv(rows, tile[0]) * tw.cdiv(tiles.DV, tile[1]), most)
    sizes = tiles.G, tiles.DV, _blocks(tiles)
    merge_shares(shares, out, lse, batch, mergers, SIZES=sizes, TILE=tile)
