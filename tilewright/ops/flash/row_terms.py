"""What the backward programs need to know of each query, and the gradients that follow from that.

With P the probabilities, the gradient of the logits is `P * (dP - delta)`, where a row's delta is
`sum(dO * O)` less the gradient of its LSE.
"""

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.flash.backward_tiles import Plan
from tilewright.ops.flash.batches import Batch, Work
from tilewright.ops.flash.tiles import Tiles
from tilewright.runtime.arrays import Array, empty

_SINK_ROWS = 1024  # rows that are summed at once
_LARGEST_PLAIN_LSE = 128.0  # up to here, its rounding moves a probability by 2^-18 at most


def is_huge(lse: Any) -> Any:
    return (tw.abs(lse) > _LARGEST_PLAIN_LSE) & (tw.abs(lse) < math.inf)


def in_base(lse: Any, dtype: Any) -> Any:
    """As an exponent takes it: beside 16-bit operands, negated and in base two, for one FMA."""
    return lse if dtype == tw.f32 else lse * -math.log2(math.e)


class Terms(NamedTuple):
    """The terms of some queries."""

    lse: Any
    delta: Any
    peak: Any  # what a huge LSE has been split into, beside `lse`; else 0

    def along(self, axis: int) -> "Terms":
        """As lines of a tile of scores that has its queries along this axis."""
        return Terms(*(x[None, :] if axis else x[:, None] for x in self))


class RowTerms(NamedTuple):
    """A table with a line for each slot of queries: their LSEs, deltas, and LSEs `in_base`.

    So a slot's terms are aligned, and one address serves all. Padding, and a row that saw no key,
    have an LSE of +inf, which makes their probabilities 0.

    A huge LSE has rounded away how many logits tie. So the program for dQ sums such a row's
    `exp(logit - lse)`, moves the LSE to `peaks`, and leaves the log of the sum in its place. The
    later programs subtract the two in turn. Flags keep all this out of the usual path.
    """

    table: Any
    heads: Any
    slots: Any  # of a head of an entry
    peaks: Any  # it has the table's lines
    flags: Any  # whether any row has a peak, and then whether each line has a huge LSE
    sums: Any  # a tile of dQ for each line, without the scale; or None

    def line(self, entry: Any, h: Any, slot: Any) -> Any:
        return (entry * self.heads + h) * self.slots + slot

    def of_rows(self, batch: Batch, work: Work, rows: int, slots: Tiles) -> Terms:
        """The terms of a block of any number of `rows`."""
        exists, line, place = self.locate(batch, work, rows, slots)
        lse, delta = self.table[line, place], self.table[line, slots.BM + place]
        return Terms(tw.where(exists, lse, math.inf), delta, self.peaks[line, place])

    def has_peaks(self) -> Any:
        return self.flags[0] != 0

    def may_be_huge(self, batch: Batch, work: Work, rows: int, slots: Tiles) -> Any:
        """Whether the lines that hold a block of `rows` have a huge LSE."""
        first = self.line(work.entry, work.group, batch.first_slot(work.sequence.b, slots))
        last = min((work.block + 1) * rows, work.sequence.queries) - 1
        steps = [*range(0, rows, slots.BM), *([rows - 1] if rows % slots.BM else [])]
        lines = [first + min(work.block * rows + step, last) // slots.BM for step in steps]
        return sum(self.flags[1 + line] for line in lines) != 0

    def split(self, lse: Any, total: Any, line: Any, place: Any, dtype: Any) -> None:
        """Given some rows' sums of `exp(logit - lse)`, put each huge LSE in two parts."""
        line = tw.where(is_huge(lse), line, -1)
        self.peaks[line, place] = lse
        self.table[line, place] = rest = tw.where(total == 0, math.inf, tw.log(total))
        self.table[line, 2 * self.peaks.shape[1] + place] = in_base(rest, dtype)
        self.flags[0] = 1

    def locate(self, batch: Batch, work: Work, rows: int, slots: Tiles) -> tuple[Any, Any, Any]:
        """Whether each row exists, its line and its place in that."""
        i = work.block * rows + tw.arange(rows)
        exists = i < work.sequence.queries
        first = self.line(work.entry, work.group, batch.first_slot(work.sequence.b, slots))
        return exists, tw.where(exists, first + i // slots.BM, -1), i % slots.BM


@tw.kernel
def prepare_rows(
    out: Any, dout: Any, lse: Any, dlse: Any, terms: RowTerms, batch: Batch, *, tiles: Tiles
) -> None:
    work = batch.locate(out.shape[2], None, tiles)
    terms.flags[0] = 0
    if work.has_rows:
        entry, h, tokens = work.entry, work.group, batch.query_index(work, tiles)
        products = float(out[entry, tokens, h, : tiles.DV]) * dout[entry, tokens, h, : tiles.DV]
        delta = tw.sum(products, axis=1)
        if dlse is not None:
            delta -= dlse[entry, h, tokens, 0]
        log_sum = lse[entry, h, tokens, 0]
        counts = (work.tokens(tiles) < work.sequence.queries) & (log_sum != -math.inf)
        line, BM = terms.line(entry, h, work.slot), tiles.BM
        terms.table[line, :BM] = log_sum = tw.where(counts, log_sum, math.inf)
        terms.table[line, 2 * BM : 3 * BM] = in_base(log_sum, out.dtype)
        terms.table[line, BM : 2 * BM] = tw.where(counts, delta, 0.0)
        terms.peaks[line, :BM] = 0.0
        if terms.sums is not None:
            terms.sums[line, :BM, : tiles.D] = 0.0
        terms.flags[1 + line] = tw.max(is_huge(log_sum))


def row_terms(
    out: Array,
    dout: Array,
    lse: Array,
    dlse: Array | None,
    batch: Batch,
    plan: Plan,
) -> RowTerms:
    tiles = plan.by_queries()
    heads, slots = out.shape[2], batch.slots(tiles)
    lines = out.shape[0] * heads * slots
    table, peaks = (empty(out, (lines, count * tiles.BM), "f32") for count in (3, 1))
    # In words of 16 bytes, so that the flags' alignment, and so the kernel, suits every length.
    flags = empty(out, (lines // 4 * 4 + 4,), "i32")
    sums = empty(out, (lines, tiles.BM, tiles.D), "f32") if plan.adds_dq else None
    terms = RowTerms(table, heads, slots, peaks, flags, sums)
    prepare_rows(out, dout, lse, dlse, terms, batch, tiles=tiles)
    return terms


@tw.kernel
def finish_sums(dq: Any, terms: RowTerms, batch: Batch, scale: Any, *, tiles: Tiles) -> None:
    work = batch.locate(dq.shape[2], None, tiles)
    if work.has_rows:
        sums = terms.sums[terms.line(work.entry, work.group, work.slot), : tiles.BM, : tiles.D]
        dq[work.entry, batch.query_index(work, tiles), work.group, : tiles.D] = sums * scale


@tw.kernel
def sink_gradient(dsinks: Any, sinks: Any, terms: RowTerms, batch: Batch, *, slots: Tiles) -> None:
    """A sink is a key whose value is 0, so its dP is 0. One sink may serve all the heads."""
    own = tw.grid(dsinks.shape[0])
    total = tw.zeros((_SINK_ROWS,), tw.f32)
    for h in range(own, sinks.shape[0], dsinks.shape[0]):
        for b in range(batch.size()):
            for block in range(tw.cdiv(batch.sequence(b, slots).queries, _SINK_ROWS)):
                work = batch.work_at(b, block, h, slots)
                lse, delta, peak = terms.of_rows(batch, work, _SINK_ROWS, slots)
                total -= tw.exp(float(sinks[h]) - peak - lse) * delta
    dsinks[own] = tw.sum(total)
