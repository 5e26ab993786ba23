"""The programs that give attention's gradients.

Each recomputes the probabilities from the LSE. `key_gradients` alone can give all three with five
dots, by adding to dQ atomically. With `query_gradient` beside it they take seven, but every element
is summed by one program in a fixed order, so results repeat bit for bit.
"""

import math
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.ops.flash.backward_tiles import Plan
from tilewright.ops.flash.batches import Batch, Work
from tilewright.ops.flash.distances import Distances
from tilewright.ops.flash.row_terms import RowTerms, Terms, in_base, is_huge
from tilewright.ops.flash.tile_lists import TileLists
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.flash.variant import Keys, Scoring, Variant
from tilewright.ops.tiling import with_load_role

_LOG2_E, _LARGEST_F32 = math.log2(math.e), (2 - 2.0**-23) * 2.0**127


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    dout: Any
    terms: RowTerms


class Recomputed(NamedTuple):
    """A tile of scores, which may be transposed."""

    weights: Any  # the probabilities that dropout keeps, without its gain
    dlogits: Any
    dbias: Any  # before `score_mod`
    dscores: Any  # before the soft cap too, and without the scale


def _masked(logits: Any, masks: list[Any]) -> Any:
    for visible in masks:
        logits = tw.where(visible, logits, -math.inf)
    return logits


def _less_peaks(logits: Any, peak: Any, scoring: Scoring) -> Any:
    """`logits * unit` is rounded as it was for the LSE, so that huge scores cancel exactly."""
    unit = scoring.unit()
    return tw.where(peak == 0, logits, (logits * unit - peak) * (1 / unit))


def _probabilities(logits: Any, lse: Any, scoring: Scoring, dtype: Any) -> Any:
    """The LSE is `in_base`. It is not huge, so 16-bit operands hide the roundings of one FMA."""
    if dtype == tw.f32:
        return tw.exp(logits * scoring.unit() - lse)
    return tw.exp2(tw.fma(logits, min(scoring.unit() * _LOG2_E, _LARGEST_F32), lse))


def _recompute(
    dots: tuple[Any, Any],
    p: Any,
    pullback: Any,
    delta: Any,
    keep: Any,
    variant: Variant,
) -> Recomputed:
    """From the scores and dP, and the probabilities. Without `delta`, dP has lost it already."""
    (scores, dp), (_, scoring, dropout), weights = dots, variant, p
    if dropout is None:
        dp = dp if delta is None else dp - delta
        dlogits = p * dp
    else:  # the mask has one use, and so need not be kept
        weights = tw.where(keep, p, 0.0)
        dlogits = tw.fma(weights, dp * dropout.gain_of_dp(), -(p * delta))
    dbias = dscores = dlogits if pullback is None else pullback(dlogits)[0]
    if scoring.softcap is not None:
        slope = scoring.softcap.slope(scores, scoring.scale)
        dscores = p * slope * dp if pullback is None and dropout is None else dbias * slope
    return Recomputed(weights, dlogits, dbias, dscores)


def masked_tile(
    dots: tuple[Any, Any], terms: Terms, work: Work, keys: Keys, variant: Variant, tiles: Tiles
) -> Recomputed:
    """For a program that sums over both axes, and so must mask the padding of both."""
    mask, rows = variant.mask, variant.mask.rows(work, tiles)
    exists = mask.in_window(rows, keys) & (rows.i < work.sequence.queries)
    logits, pullback = variant.scoring.modify_and_pull_back(dots[0], rows, keys)
    logits = _masked(logits, [exists & mask.allows(rows, keys)])
    logits = _less_peaks(logits, terms.peak, variant.scoring)
    p = _probabilities(logits, terms.lse, variant.scoring, tw.f32)
    keep = variant.dropout and variant.dropout.keeps(rows.b, rows.h, rows.i, keys)
    return _recompute(dots, p, pullback, terms.delta, keep, variant)


@with_load_role
@tw.kernel
def query_gradient(
    dq: Any, inputs: Inputs, batch: Batch, variant: Variant, lists: TileLists | None, *, plan: Plan
) -> None:
    """A program has a tile of queries, and walks their keys as the forward program does.

    It also splits their huge LSEs, so it runs before the other programs. With no `dq`, that is all.
    """
    tiles, steps, (mask, scoring, dropout) = plan.dq, plan.dq_steps, variant
    BM, BN, D, DV = tiles.BM, tiles.BN, tiles.D, tiles.DV
    q, k, v, dout, terms = inputs
    work = batch.locate(q.shape[2], None, tiles)
    has_work = work.has_rows
    if dq is None:
        has_work &= terms.may_be_huge(batch, work, BM, plan.by_queries())
    if has_work:
        work = work if lists is None else lists.reordered(work)
        kv_head = work.group // (q.shape[2] // k.shape[2])
        own = work.entry, batch.query_index(work, tiles), work.group
        q_tile, do_tile = q[*own, :D], dout[*own, :DV]
        own_terms = terms.of_rows(batch, work, BM, plan.by_queries())
        may_be_huge = terms.may_be_huge(batch, work, BM, plan.by_queries())
        rows, (lse, delta, _) = mask.rows(work, tiles), own_terms.along(0)
        peak = tw.where(is_huge(lse), lse, 0.0)
        lse = in_base(lse - peak, q.dtype)
        first, end = mask.key_range(work, tiles) if lists is None else lists.range(work, tiles)

        acc, total = tw.zeros((BM, D), tw.f32), tw.zeros((BM,), tw.f32)
        for step in tw.range(first, end, BN, stagger=steps.stagger):
            n, is_whole = (step, False) if lists is None else lists.tile(work, step, tiles)
            keys, index = Keys(n, tw.arange(BN)[None, :]), batch.key_index(work, n, tiles)
            k_tile, v_tile = k[*index, kv_head, :D], v[*index, kv_head, :DV]
            with steps.scores():
                scores = tiles.dot(q_tile, k_tile.T)
            with steps.dp():
                dp = tiles.dot(do_tile, v_tile.T)
            masks = [mask.is_interior(work, n, tiles) | mask.in_window(rows, keys)]
            if mask.is_irregular():
                masks += [is_whole | mask.allows(rows, keys)]
            logits, pullback = scoring.modify_and_pull_back(scores, rows, keys)
            if may_be_huge:
                logits = _less_peaks(logits, peak, scoring)
            p = _probabilities(_masked(logits, masks), lse, scoring, q.dtype)
            if may_be_huge:
                total += tw.sum(p, axis=1)
            keep = dropout and dropout.keeps(rows.b, rows.h, rows.i, keys)
            tile = _recompute((scores, dp), p, pullback, delta, keep, variant)
            ds = tile.dscores.astype(q.dtype)
            with steps.dqk():
                acc = tiles.dot(ds, k_tile, acc)
        factor = tw.full((BM,), scoring.scale)
        if may_be_huge:
            if scoring.sinks is not None:
                total += tw.exp(float(scoring.sinks[work.group]) - own_terms.lse)
            _, line, place = terms.locate(batch, work, BM, plan.by_queries())
            terms.split(own_terms.lse, total, line, place, q.dtype)
            factor = tw.where(is_huge(own_terms.lse) & (total != 0), factor / total, factor)
        if dq is not None:
            dq[*own, :D] = acc * factor[:, None]


@with_load_role
@tw.kernel
def key_gradients(
    dk: Any,
    dv: Any,
    inputs: Inputs,
    batch: Batch,
    variant: Variant,
    lists: TileLists | None,
    learned: Distances | None,
    *,
    plan: Plan,
    GROUP: int,
) -> None:
    """A program has a tile of keys, and walks the queries of the GROUP heads that share them.

    Keys lie along the first axis, so that P and dS feed their dots from registers. Either
    result may be None. Its parts of dQ, if the plan has them, go to the terms' sums.
    """
    tiles, steps, by_queries = plan.dkv, plan.dkv_steps, plan.by_queries()
    BM, BN, D, DV = tiles.BM, tiles.BN, tiles.D, tiles.DV
    q, k, v, dout, terms = inputs
    mask, window, transposed = variant.mask, variant.mask.transposed(), batch.transposed()
    has_peaks, by_distance = terms.has_peaks(), learned and learned.suffice(variant.scoring)
    work = transposed.locate(k.shape[2], None, tiles)
    if work.has_rows:
        work = work if lists is None else lists.reordered(work)
        own = work.entry, transposed.query_index(work, tiles), work.group
        k_tile, v_tile = k[*own, :D], v[*own, :DV]
        keys, key_rows = Keys(work.block * BM, tw.arange(BM)[:, None]), window.rows(work, tiles)
        exists, is_full = key_rows.i < work.sequence.queries, True
        # One for each key: ptxas serialises a wgmma whose accumulator starts as one register.
        signs = tw.where(exists, -1.0, 0.0)
        if plan.adds_dq:  # to which a key that does not exist must add nothing
            is_full = keys.start + BM <= work.sequence.queries
            key_rows = key_rows._replace(keys=tw.where(exists, key_rows.keys, 0))
        origin = batch.work_at(work.sequence.b, 0, 0, by_queries)
        first, end = window.key_range(work, tiles) if lists is None else lists.range(work, tiles)

        dk_acc, dv_acc = tw.zeros((BM, D), tw.f32), tw.zeros((BM, DV), tw.f32)
        for number in tw.range(tw.cdiv(max(end - first, 0), BN) * GROUP, stagger=steps.stagger):
            step, h = first + number // GROUP * BN, work.group * GROUP + number % GROUP
            m, is_whole = (step, True) if lists is None else lists.tile(work, step, tiles)
            index = transposed.key_index(work, m, tiles)
            line = terms.line(work.entry, h, origin.slot) + m // BN
            # Two slots suffice, and keep dK's dot in its own iteration. A gather takes no depth.
            with tw.schedule(depth=2 if plan.adds_dq and batch.is_dense() else None):
                q_tile, do_tile = q[*index, h, :D], dout[*index, h, :DV]
            with steps.lse():
                lse = None if plan.adds_dq else terms.table[line, 2 * BN : 3 * BN]
            with steps.scores():
                scores = tiles.dot(k_tile, q_tile.T)
            queries = Keys(m, tw.arange(BN)[None, :])
            rows = mask.rows_at(origin, queries.positions(), h)
            is_interior = is_full & window.is_interior(work, m, tiles)
            masks = [is_interior | window.in_window(key_rows, queries)]
            masks += [] if lists is None else [is_whole | mask.allows(rows, keys)]
            logits, pullback = variant.scoring.modify_and_pull_back(scores, rows, keys)
            if has_peaks:
                logits = _less_peaks(logits, terms.peaks[line, :BN], variant.scoring)
            logits = _masked(logits, masks)
            if plan.adds_dq:  # which leaves no registers to hold it any sooner
                lse = terms.table[line, 2 * BN : 3 * BN]
            p = _probabilities(logits, lse, variant.scoring, q.dtype)
            with steps.delta():
                delta = terms.table[line, BN : 2 * BN]
            with steps.dp():
                if plan.from_delta and variant.dropout is None:
                    dp, delta = tiles.dot(v_tile, do_tile.T, signs * delta), None
                else:
                    dp = tiles.dot(v_tile, do_tile.T)
            keep = variant.dropout and variant.dropout.keeps_transposed(rows.b, h, queries, keys)
            tile = _recompute((scores, dp), p, pullback, delta, keep, variant)
            if learned and by_distance:
                learned.add(batch, h, m - keys.start, tile.dlogits)
            weights, ds = tile.weights.astype(q.dtype), tile.dscores.astype(q.dtype)
            if dv is not None:
                with steps.dv():
                    dv_acc = tiles.dot(weights, do_tile, dv_acc)
            if plan.adds_dq:
                tw.atomic_add(terms.sums, (line, slice(BN), slice(D)), tiles.dot(ds.T, k_tile))
            if dk is not None:
                with steps.dqk():
                    dk_acc = tiles.dot(ds, q_tile, dk_acc)
        if dv is not None:
            dv[*own, :DV] = dv_acc if variant.dropout is None else dv_acc * variant.dropout.gain
        if dk is not None:
            dk[*own, :D] = dk_acc * variant.scoring.scale


@with_load_role
@tw.kernel
def bias_gradient(
    dbias: Any,
    inputs: Inputs,
    batch: Batch,
    variant: Variant,
    *,
    plan: Plan,
    SUMMED: tuple[int, ...],
) -> None:
    """A program has a tile of the bias, and walks every tile of scores that it was added to.

    SUMMED lists the axes of a tile along which the bias was broadcast.
    """
    tiles, mask = plan.dq._replace(BN=min(plan.dq.BN, 32)), variant.mask
    BM, BN, D, DV = tiles.BM, tiles.BN, tiles.D, tiles.DV
    q, k, v, dout, terms = inputs
    sequences, heads, height, width = dbias.shape
    column, row, own_h, own_b = tw.grid(tw.cdiv(width, BN), tw.cdiv(height, BM), heads, sequences)

    acc = tw.zeros((BM, BN), tw.f32)
    for b in range(own_b, batch.size(), sequences):
        blocks = tw.cdiv(batch.sequence(b, tiles).queries, BM)
        for h in range(own_h, q.shape[2], heads):
            for block in range(row, blocks if 0 in SUMMED else min(row + 1, blocks)):
                work, kv_head = batch.work_at(b, block, h, tiles), h // (q.shape[2] // k.shape[2])
                own = work.entry, batch.query_index(work, tiles), h
                q_tile, do_tile = q[*own, :D], dout[*own, :DV]
                row_terms = terms.of_rows(batch, work, BM, plan.by_queries()).along(0)
                first, end = mask.key_range(work, tiles)
                if 1 not in SUMMED:
                    first, end = max(first, column * BN), min(end, (column + 1) * BN)
                for n in range(first, end, BN):
                    keys, index = Keys(n, tw.arange(BN)[None, :]), batch.key_index(work, n, tiles)
                    scores = tiles.dot(q_tile, k[*index, kv_head, :D].T)
                    dp = tiles.dot(do_tile, v[*index, kv_head, :DV].T)
                    acc += masked_tile((scores, dp), row_terms, work, keys, variant, tiles).dbias
    total = tw.sum(acc, axis=SUMMED, keepdims=True) if SUMMED else acc
    m, n = row * BM, column * BN
    dbias[own_b, own_h, m : m + total.shape[0], n : n + total.shape[1]] = total
