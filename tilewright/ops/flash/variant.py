"""What attention's options mean, as hooks of its tile program.

An option that is not in use is None, and compiles to nothing. Hooks that see scores take index
tiles that broadcast against them, so the scores may be transposed.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import tilewright as tw
from tilewright.language.values import pieces
from tilewright.ops.flash.batches import Work
from tilewright.ops.flash.tiles import Tiles

if TYPE_CHECKING:
    from tilewright.ops.flash.dropout import Dropout

_LOG2_E = math.log2(math.e)
SMALLEST_FUSED_SCALE = 2.0**-100  # far enough above f32's denormals


class Rows(NamedTuple):
    """The queries of a tile of scores."""

    b: Any
    h: Any
    i: Any  # the position in the sequence
    p: Any  # the key on the diagonal
    keys: Any  # how many the sequence has


def in_whole(origin: Any, b: Any, h: Any) -> tuple[Any, Any]:
    """The numbers of a sequence and a head, where the call is part of a larger batch."""
    return (b, h) if origin is None else (b + origin[0], h + origin[1])


class Keys(NamedTuple):
    """The keys of a tile of scores: a multiple of 16, and a range from 0 along one axis."""

    start: Any
    offsets: Any
    run: int = 0  # if lanes' keys are known to differ only within runs of so many

    def positions(self) -> Any:
        return self.start + self.offsets

    def distances(self, p: Any) -> Any:
        """Only which half of a run a key is in varies by lane, so the rest needs no conversion."""
        if not self.run:
            return float(p - self.start) - float(self.offsets)
        by_lane, within = self.run // 2, self.run // 2 - 1
        distance = float(p - self.start - (self.offsets & by_lane)) - float(self.offsets & within)
        return distance - float(self.offsets & -self.run)


class Items(NamedTuple):
    """Multi-item scoring: a token sees the shared prefix and its own item."""

    prefix_len: Any  # a number, or (B,)
    token_pos: Any  # (B, L)

    def bounds(self, rows: Rows) -> tuple[Any, Any]:
        """The prefix's length, and the last key before each row's item."""
        prefix = self.prefix_len[rows.b] if self.prefix_len.ndim else self.prefix_len
        return prefix, rows.p - self.token_pos[rows.b, rows.p - prefix]

    def visible(self, rows: Rows, j: Any) -> Any:
        prefix, before = self.bounds(rows)
        return (j < prefix) | (j > before)


class Mask(NamedTuple):
    """Which keys a row sees. A causal mask is a window with nothing to the right."""

    diagonal: Any = None
    left: Any = None
    right: Any = None
    items: Items | None = None
    mask_mod: Any = None
    origin: Any = None

    def is_irregular(self) -> bool:
        """Whether the window alone does not tell which tiles are visible."""
        return self.items is not None or self.mask_mod is not None

    def rows(self, work: Work, tiles: Tiles) -> Rows:
        """The program's queries, along the first axis."""
        i, h = work.tokens(tiles)[:, None], work.heads(tiles)
        return self.rows_at(work, i, h[:, None] if h.ndim else h)

    def rows_at(self, work: Work, i: Any, h: Any) -> Rows:
        """Any queries of the program's sequence."""
        return Rows(work.sequence.b, h, i, i + self._diagonal(work), work.sequence.keys)

    def transposed(self) -> "Mask":
        """The window alone, for a transposed batch: which queries see a key."""
        return Mask(None if self.diagonal is None else -self.diagonal, self.right, self.left)

    def key_range(self, work: Work, tiles: Tiles) -> tuple[Any, Any]:
        """The keys that some row's window holds, from the start of a tile."""
        low, high = (x + self._diagonal(work) for x in work.token_range(tiles))
        first = 0 if self.left is None else max(low - self.left, 0) // tiles.BN * tiles.BN
        return first, self._end(high, work.sequence.keys)

    def diagonals(self, work: Work, tiles: Tiles) -> tuple[Any, Any]:
        """The range of `(n - m) / BN` for the tiles at (m, n) that the window may reach."""
        sequence, BM, BN = work.sequence, tiles.BM, tiles.BN
        least, end = 1 - sequence.queries, sequence.keys
        if self.left is not None:
            least = max(least, self._diagonal(work) - self.left - BN + 1)
        if self.right is not None:
            end = min(end, self._diagonal(work) + self.right + BM)
        return tw.cdiv(least, BN), tw.cdiv(end, BN)

    def is_interior(self, work: Work, n: Any, tiles: Tiles) -> Any:
        """Whether every row's window holds the whole tile of keys from `n`."""
        low, high = (x + self._diagonal(work) for x in work.token_range(tiles))
        interior = n <= self._end(low, work.sequence.keys) - tiles.BN
        return interior if self.left is None else interior & (n >= high - self.left)

    def in_window(self, rows: Rows, keys: Keys) -> Any:
        j = keys.positions()
        visible = j < self._end(rows.p, rows.keys)
        return visible if self.left is None else visible & (j >= rows.p - self.left)

    def allows(self, rows: Rows, keys: Keys) -> Any:
        """What an irregular mask leaves of the window."""
        j = keys.positions()
        visible = True if self.items is None else self.items.visible(rows, j)
        if self.mask_mod is not None:
            given = pieces.hide("mask_mod", [*in_whole(self.origin, rows.b, rows.h), rows.i, j])
            with tw.wrapping(*given):
                allowed = pieces.reveal(self.mask_mod(*given), given)
            assert getattr(allowed, "dtype", None) == tw.boolean or isinstance(allowed, bool), (
                f"mask_mod returned {allowed}; it must return booleans, such as a comparison"
            )
            visible &= allowed
        return visible

    def _diagonal(self, work: Work) -> Any:
        sequence = work.sequence
        return sequence.keys - sequence.queries if self.diagonal is None else self.diagonal

    def _end(self, p: Any, keys: Any) -> Any:
        return keys if self.right is None else min(p + (self.right + 1), keys)


class Softcap(NamedTuple):
    limit: Any
    kind: str  # "tanh", "softsign", or "logistic": a cheaper tanh whose error grows with the limit

    def apply(self, scores: Any, factor: Any) -> Any:
        """The capped `scores * factor`, in units of twice the limit."""
        ratio = factor / self.limit
        if self.kind == "logistic":
            return 0.5 - 1 / (tw.exp2(scores * (2 * _LOG2_E * ratio)) + 1)
        x = scores * ratio
        return 0.5 * tw.tanh(x) if self.kind == "tanh" else x / tw.fma(tw.abs(x), 2.0, 2.0)

    def slope(self, scores: Any, factor: Any) -> Any:
        """The cap's derivative at `scores * factor`."""
        capped = 2 * self.apply(scores, factor)
        return (1 - tw.abs(capped)) ** 2 if self.kind == "softsign" else 1 - capped * capped


def scale_at(scales: Any, b: Any, h: Any) -> Any:
    """From a number, or from an array whose last axis is the heads."""
    return scales[*(b, h)[-scales.ndim :]] if scales.ndim else scales


class Scoring(NamedTuple):
    """From raw scores to logits, and from accumulators to results."""

    scale: Any
    deferred: Any = None  # the last factor, if the softmax applies it for free
    q_scale: Any = None  # (H,) or (B, H)
    k_scale: Any = None  # (Hk,) or (B, Hk)
    v_scale: Any = None  # a number, (Hk,) or (B, Hk)
    softcap: Softcap | None = None
    bias: Any = None  # (B or 1, H or 1, Sq, Sk), without Sq if all queries share it
    alibi_slopes: Any = None  # (B, H)
    score_mod: Any = None
    sinks: Any = None  # (H,)
    origin: Any = None

    def unit(self) -> Any:
        """What the results of `modify` are multiplied by to give logits."""
        if self._may_defer():
            return tw.where(self.scale > SMALLEST_FUSED_SCALE, self.scale, 1.0)
        return 1.0 if self.deferred is None else self.deferred

    def _may_defer(self) -> bool:
        """Whether the scale comes last, but only the device knows if it is positive."""
        is_last = self.softcap is None and self.bias is None and self.score_mod is None
        return is_last and self.deferred is None and not self.scale.ndim

    def for_heads(self, b: Any, h: Any, kv_head: Any) -> "Scoring":
        """With the scales of q and k joined to the scale, before any scores are modified."""
        scale = self.scale
        for scales, head in ((self.k_scale, kv_head), (self.q_scale, h)):
            scale = scale if scales is None else scale * scale_at(scales, b, head)
        return self._replace(scale=scale)

    def mass(self, top: Any, total: Any, log_sum: Any, work: Work, tiles: Tiles) -> Any:
        """Each row's sum of `exp(logit - log_sum)`, which is 1 unless the LSE is huge."""
        mass = total * tw.exp(top * self.unit() - log_sum)
        if self.sinks is not None:
            sink = tw.exp(float(self.sinks[work.heads(tiles)]) - log_sum)
            mass += tw.where(work.split == 0, sink, 0.0)
        return tw.where(log_sum == -math.inf, 0.0, mass)

    def _bias_at(self, rows: Rows, keys: Keys) -> Any:
        b, h = min(rows.b, self.bias.shape[0] - 1), min(rows.h, self.bias.shape[1] - 1)
        return self.bias[b, h, *(rows.i,)[: self.bias.ndim - 3], keys.positions()]

    def modify(self, scores: Any, rows: Rows, keys: Keys) -> Any:
        return self._by_mod(self._by_options(scores, rows, keys), rows, keys)

    def modify_and_pull_back(self, scores: Any, rows: Rows, keys: Keys) -> tuple[Any, Any]:
        """With the pullback of any `score_mod`, from the logits to what it was given."""
        scores = self._by_options(scores, rows, keys)
        if self.score_mod is None:
            return scores, None
        return tw.vjp(lambda x: self._by_mod(x, rows, keys), scores)

    def pullback_at(self, scores: Any, rows: Rows, keys: Keys) -> Any:
        """From the logits to the raw scores, and to the arrays on the way."""
        return tw.vjp(lambda x: self.modify(x, rows, keys) * self.unit(), scores)[1]

    def _by_options(self, scores: Any, rows: Rows, keys: Keys) -> Any:
        factor = self.scale
        if self.softcap is not None:
            scores, factor = self.softcap.apply(scores, factor), 2 * self.softcap.limit
        if self.bias is not None:
            scores = tw.fma(scores, factor, float(self._bias_at(rows, keys)))
        elif self._may_defer():
            if not factor > SMALLEST_FUSED_SCALE:
                scores *= factor
        elif self.deferred is None:
            scores *= factor
        if self.alibi_slopes is not None:
            slope = float(self.alibi_slopes[rows.b, rows.h]) / self.unit()
            scores = tw.fma(tw.abs(keys.distances(rows.p)), -slope, scores)
        return scores

    def _by_mod(self, scores: Any, rows: Rows, keys: Keys) -> Any:
        if self.score_mod is not None:
            b, h = in_whole(self.origin, rows.b, rows.h)
            given = pieces.hide("score_mod", [scores, b, h, rows.i, keys.positions()])
            with tw.wrapping(*given):
                changed = pieces.reveal(self.score_mod(*given), given)
            assert hasattr(changed, "astype") or isinstance(changed, int | float), (
                f"score_mod returned {changed}; it must return the new scores"
            )
            scores = tw.broadcast_to(float(changed), scores.shape)
        return scores


class Variant(NamedTuple):
    mask: Mask
    scoring: Scoring
    dropout: "Dropout | None"

    def finish(
        self, weight: Any, top: Any, total: Any, work: Work, kv_head: Any, tiles: Tiles
    ) -> tuple[Any, Any]:
        """The `weight` of each row's sum of values after sinks and scales, and the row's LSE."""
        sinks, v_scale = self.scoring.sinks, self.scoring.v_scale
        peak, excess = top * self.scoring.unit(), tw.log(total)
        log_sum = peak + excess
        if sinks is not None:
            sink = tw.where(work.split == 0, float(sinks[work.heads(tiles)]), -math.inf)
            # A huge peak, which the sink may cancel, has rounded the excess out of `log_sum`.
            gap = tw.where(sink == -math.inf, math.inf, peak - sink + excess)
            weight *= tw.sigmoid(gap)
            log_sum = max(log_sum, sink) + tw.log(1 + tw.exp(-tw.abs(gap)))
        if v_scale is not None:
            weight *= scale_at(v_scale, work.sequence.b, kv_head)
        if self.dropout is not None:
            weight *= self.dropout.gain
        return weight, log_sum
