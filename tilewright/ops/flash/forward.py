"""The attention program, and its launch."""

import math
from typing import Any

import tilewright as tw
from tilewright.dialect.targets import Target
from tilewright.ops.flash import fp8
from tilewright.ops.flash.batches import Batch, Ragged, Work, keys_between
from tilewright.ops.flash.merge import merge_parts, merge_tile
from tilewright.ops.flash.options import Options
from tilewright.ops.flash.shares import Piece, Shares, merge, rows_of, share_programs, shares_for
from tilewright.ops.flash.tile_lists import TileLists, item_tiles, list_tiles
from tilewright.ops.flash.tiles import Tiles, choose_splits, choose_tiles, takes_turns
from tilewright.ops.flash.variant import Keys, Variant
from tilewright.ops.tiling import with_load_role
from tilewright.ops.views import is_start_of, reshaped, with_unit_axis
from tilewright.runtime.arrays import Array, empty

_FEW_RESULTS = 2**17  # of a call


@with_load_role
@tw.kernel
def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    batch: Batch,
    variant: Variant,
    lists: TileLists | None,
    splits: int | None,
    shares: Shares | None = None,
    *,
    tiles: Tiles,
) -> None:
    """Each split of the keys has its own results, which follow each other along the first axis.

    Without `v`, the values are the first columns of the keys, which are then loaded once.
    """
    v = k if v is None else v
    BM, BN, D, DV = tiles.BM, tiles.BN, tiles.D, tiles.DV
    mask, groups, dropout = variant.mask, q.shape[2] // tiles.G, variant.dropout
    width = (DV + tiles.SUMS) // tiles.PARTS
    columns = [n * width for n in tw.unroll(range(tiles.PARTS))]

    def attend(work: Work, piece: Piece | None) -> None:
        has_keys = piece is not None or batch.is_dense() or not work.is_padding(tiles)
        work = work if lists is None else lists.reordered(work, has_keys)
        kv_head = work.group * tiles.G // (q.shape[2] // k.shape[2])
        tokens, heads = batch.query_index(work, tiles), work.heads(tiles)
        q_tile = q[work.entry, tokens, heads, :D]
        q_tile = q_tile.astype(tw.f16) if tiles.widens else q_tile
        rows = mask.rows(work, tiles)
        scoring = variant.scoring.for_heads(rows.b, rows.h, kv_head)
        seen = item_tiles(mask, work, tiles) if lists is None else lists
        first, end = mask.key_range(work, tiles) if seen is None else seen.range(work, tiles)
        first, end = work.share(first, end if has_keys else first, splits, tiles)
        if piece is not None:
            first, end = keys_between(first, end, piece.first, piece.end, tiles)

        top = tw.full((BM,), -math.inf, tw.f32)
        total = tw.zeros((BM,), tw.f32)
        accs = [tw.zeros((BM, width), tw.f32) for _ in columns]
        for step in range(first, end, BN):
            n, is_whole = (step, True) if seen is None else seen.tile(work, step, tiles)
            keys = Keys(n, tw.arange(BN)[None, :], tiles.RUN)
            index = batch.key_index(work, n, tiles)
            scores = tiles.dot(q_tile, fp8.keys_for(q_tile, k[*index, kv_head, :D]).T)
            scores = scoring.modify(scores, rows, keys)
            visible = mask.is_interior(work, n, tiles) | mask.in_window(rows, keys)
            scores = tw.where(visible, scores, -math.inf)
            if seen is not None:
                scores = tw.where(is_whole | mask.allows(rows, keys), scores, -math.inf)
            scores = batch.without_holes(scores, work, n, tiles)
            p, top, total, rescale = tw.online_softmax(scores, top, total, scoring.unit())
            if dropout is not None:
                p = tw.where(dropout.keeps(rows.b, rows.h, rows.i, keys), p, 0.0)
            values = [v[*index, kv_head, d : d + width] for d in columns]
            p, values = fp8.second_operands(q, p, values, tiles)
            accs = [tiles.dot(p, x, acc * rescale[:, None]) for x, acc in zip(values, accs)]

        acc, divisor = fp8.without_sums(tw.concatenate(accs, 1), total, tiles)
        finish = variant._replace(scoring=scoring).finish
        weight, log_sum = finish(1 / divisor, top, total, work, kv_head, tiles)
        acc *= tw.where(divisor == 0, 0.0, weight)[:, None]
        if piece is None and isinstance(batch, Ragged):
            tokens = batch.query_index(work._replace(sequence=batch.padded(work.sequence)), tiles)
            exists = work.tokens(tiles) < work.sequence.queries
            acc, log_sum = tw.where(exists[:, None], acc, 0.0), tw.where(exists, log_sum, -math.inf)
        if piece is None or piece.is_whole():
            entry = work.entry if splits is None else work.split * q.shape[0] + work.entry
            out[entry, tokens, heads, :DV] = acc
            if lse is not None:
                lse[entry, heads, tokens, 0] = log_sum
            if splits is not None:
                lse[entry, heads, tokens, 1] = scoring.mass(top, total, log_sum, work, tiles)
        elif shares is not None:
            part = piece.place, rows_of(work, tiles)
            shares.outs[*part, :DV], shares.lses[*part, 0] = acc, log_sum
            shares.lses[*part, 1] = scoring.mass(top, total, log_sum, work, tiles)

    if shares is None:
        work = batch.locate(groups, splits, tiles, with_padding=True)
        if work.has_rows:
            attend(work, None)
    else:
        plan = shares.plan(batch, mask, groups, tiles)
        for item in range(plan.first, plan.steps):
            work, piece = shares.piece(plan, item, batch, groups, tiles)
            if work.has_rows:
                attend(work, piece)


_without_turns = flash_attention.with_options(turns=False)


@tw.kernel
def only_padding(out: Any, lse: Any, batch: Ragged) -> None:
    batch.clear_padding(out, lse, tw.grid(out.shape[2]), out.shape[2])


def forward(
    arrays: tuple[Array, Array, Array],
    out: Array,
    lse: Any,
    batch: Batch,
    variant: Variant,
    options: Options,
    target: Target | None,
) -> None:
    """Fill `out`, which has some rows, and any fresh `lse`. `arrays` have four axes each."""
    q, k, v = arrays
    entries, tokens, heads, _ = q.shape
    out_shape, lse_shape = (entries, tokens, heads, v.shape[3]), (entries, heads, tokens)
    out = out if batch.is_dense() else with_unit_axis(out, 0)
    if isinstance(batch, Ragged) and not batch.size():
        only_padding(out, None if lse is None else reshaped(lse, *lse_shape, 1), batch)
        return
    tiles = choose_tiles(target, q, k, v, batch, variant, options.precision)
    groups, shares = heads // tiles.G, None
    splits = options.splits or choose_splits(target, groups, batch, tiles)
    may_share = not (options.splits or variant.mask.is_irregular())
    if programs := may_share and share_programs(target, groups, batch, tiles, splits):
        splits, shares = 1, shares_for(q, programs, groups, batch, tiles)
    lists = None if variant.mask.mask_mod is None else list_tiles(q, batch, variant.mask, tiles)
    if tiles.fp8_values:
        v = fp8.interleaved_values(v, tiles)

    parts, masses = (out, lse), (2,) if splits > 1 else ()
    if splits > 1:
        shapes = (splits, *out_shape), (splits, *lse_shape, *masses)
        parts = empty(q, shapes[0], "f32"), empty(q, shapes[1], "f32")
    outs = reshaped(parts[0], splits * entries, *out_shape[1:]) if splits > 1 else out
    # With a short last axis, its alignment, and so the kernel, is the same at every length.
    lses_shape = splits * entries, heads, tokens, *(masses or (1,))
    lses = None if parts[1] is None else reshaped(parts[1], *lses_shape)
    values = None if is_start_of(v, k) else v
    division = lists, splits if splits > 1 else None, shares
    kernel = flash_attention if takes_turns(target, tiles, variant) else _without_turns
    kernel(q, k, values, outs, lses, batch, variant, *division, tiles=tiles)
    if shares:
        merge(shares, out, lses, batch, tiles)
    if splits > 1:
        stack = tuple(reshaped(part, *shape) for part, shape in zip(parts, shapes))
        merged = None if lse is None else reshaped(lse, *lse_shape)
        merge_parts((stack,), out, merged, TILE=merge_tile(math.prod(out_shape), _FEW_RESULTS))
