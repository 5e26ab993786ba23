"""What the backward programs need to know of each query, and the gradient of the sinks.

With P the probabilities, the gradient of the logits is `P * (dP - delta)`, where a row's delta is
`sum(dO * O)` less the gradient of its LSE.
"""

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.flash.batches import Batch, Work
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.flash.variant import Variant
from tilewright.runtime.arrays import Array, empty

_SINK_ROWS = 1024  # rows that are summed at once


class Terms(NamedTuple):
    """The terms of some queries."""

    lse: Any
    delta: Any  # None if dP has lost it already
    share: Any  # None without a bias

    def along(self, axis: int) -> "Terms":
        """As lines of a tile of scores that has its queries along this axis."""
        return Terms(*(x if x is None else x[None, :] if axis else x[:, None] for x in self))


class RowTerms(NamedTuple):
    """A table with a line for each slot of queries: their LSEs, and then their deltas.

    So a slot's terms are aligned, and one address serves both. Padding, and a row that saw no key,
    have an LSE of +inf, which makes their probabilities 0.

    A huge bias on a whole row makes its logits tie, and its LSE rounds the log of their number
    away. So with a bias, the program for dQ sums each row's `exp(logit - lse)`, and the later ones
    multiply by the inverse, the row's share.
    """

    table: Any
    heads: Any
    slots: Any  # of a head of an entry
    shares: Any  # with a bias; it has the table's lines

    def line(self, entry: Any, h: Any, slot: Any) -> Any:
        return (entry * self.heads + h) * self.slots + slot

    def of_rows(self, batch: Batch, work: Work, rows: int, slots: Tiles) -> Terms:
        """The terms of a block of any number of `rows`."""
        exists, line, place = self.locate(batch, work, rows, slots)
        lse, delta = self.table[line, place], self.table[line, slots.BM + place]
        share = None if self.shares is None else self.shares[line, place]
        return Terms(tw.where(exists, lse, math.inf), delta, share)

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
    if work.has_rows:
        entry, h, tokens = work.entry, work.group, batch.query_index(work, tiles)
        products = float(out[entry, tokens, h, : tiles.DV]) * dout[entry, tokens, h, : tiles.DV]
        delta = tw.sum(products, axis=1)
        if dlse is not None:
            delta -= dlse[entry, h, tokens, 0]
        log_sum = lse[entry, h, tokens, 0]
        counts = (work.tokens(tiles) < work.sequence.queries) & (log_sum != -math.inf)
        line, BM = terms.line(entry, h, work.slot), tiles.BM
        terms.table[line, :BM] = tw.where(counts, log_sum, math.inf)
        terms.table[line, BM : 2 * BM] = tw.where(counts, delta, 0.0)
        if terms.shares is not None:
            terms.shares[line, :BM] = 0.0  # padding keeps it


def row_terms(
    out: Array,
    dout: Array,
    lse: Array,
    dlse: Array | None,
    batch: Batch,
    variant: Variant,
    tiles: Tiles,
) -> RowTerms:
    heads, slots = out.shape[2], batch.slots(tiles)
    lines = out.shape[0] * heads * slots
    shares = None if variant.scoring.bias is None else empty(out, (lines, tiles.BM), "f32")
    terms = RowTerms(empty(out, (lines, 2 * tiles.BM), "f32"), heads, slots, shares)
    prepare_rows(out, dout, lse, dlse, terms, batch, tiles=tiles)
    return terms


@tw.kernel
def sink_gradient(dsinks: Any, sinks: Any, terms: RowTerms, batch: Batch, *, slots: Tiles) -> None:
    """A sink is a key whose value is 0, so its dP is 0. One sink may serve all the heads."""
    own = tw.grid(dsinks.shape[0])
    total = tw.zeros((_SINK_ROWS,), tw.f32)
    for h in range(own, sinks.shape[0], dsinks.shape[0]):
        for b in range(batch.size()):
            for block in range(tw.cdiv(batch.sequence(b, slots).queries, _SINK_ROWS)):
                work = batch.work_at(b, block, h, slots)
                lse, delta, share = terms.of_rows(batch, work, _SINK_ROWS, slots)
                total -= tw.exp(float(sinks[h]) - lse) * (delta if share is None else delta * share)
    dsinks[own] = tw.sum(total)
