"""The gradients of `alibi_slopes`, and of the arrays that `score_mod` captures.

Any score may read any element, so these are added atomically. A program walks a diagonal of tiles,
along which a function of `i - j` reads the same elements again, and holds each sum in a register
until its index changes. If the sums by distance suffice, it only reads those.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops import mods
from tilewright.ops.dispatch import determinism
from tilewright.ops.flash.backward import Inputs, masked_tile
from tilewright.ops.flash.backward_tiles import Plan
from tilewright.ops.flash.batches import Batch
from tilewright.ops.flash.distances import Distances
from tilewright.ops.flash.options import Options
from tilewright.ops.flash.variant import Keys, Variant
from tilewright.runtime.arrays import describe
from tilewright.runtime.elements import FLOATS

_LARGEST_TILE = 64  # the sums and their indices need registers beside the scores and dP
_PROGRAMS = 8  # for each multiprocessor, since diagonals differ in length


@tw.kernel
def learned_gradients(
    learned: Distances,
    inputs: Inputs,
    batch: Batch,
    variant: Variant,
    lanes: int,
    parts: int,
    *,
    plan: Plan,
) -> None:
    """A program takes one in `lanes` of a head's diagonals, in one in `parts` of the sequences."""
    tiles, (mask, scoring, _) = plan.dq, variant
    BM, BN, D, DV = tiles.BM, tiles.BN, tiles.D, tiles.DV
    q, k, v, dout, terms = inputs
    lane, part, h = tw.grid(lanes, parts, q.shape[2])
    if learned.suffice(scoring):
        learned.pull_back(batch, scoring, h, part * lanes + lane, parts * lanes, plan.dkv.BM)
        return
    kv_head, into, pullback_at = h // (q.shape[2] // k.shape[2]), learned.into, scoring.pullback_at
    corner = mask.rows(batch.work_at(part, 0, h, tiles), tiles), Keys(0, tw.arange(BN)[None, :])
    first_ones = pullback_at(tw.zeros((BM, BN)), *corner).scatters(0.0, into)
    held = [(x.indices, tw.zeros(x.values.shape)) for x in first_ones]
    for b in range(part, batch.size(), parts):
        sequence = batch.sequence(b, tiles)
        least, end = mask.diagonals(batch.work_at(b, 0, h, tiles), tiles)
        for diagonal in range(least + (lane - least) % lanes, end, lanes):
            shift = diagonal * BN  # from a tile's first query to its first key
            last = min(sequence.queries, sequence.keys - shift)
            for block in range(tw.cdiv(max(-shift, 0), BM), tw.cdiv(last, BM)):
                work, n = batch.work_at(b, block, h, tiles), block * BM + shift
                own = work.entry, batch.query_index(work, tiles), h
                keys, index = Keys(n, tw.arange(BN)[None, :]), batch.key_index(work, n, tiles)
                scores = tiles.dot(q[*own, :D], k[*index, kv_head, :D].T)
                dp = tiles.dot(dout[*own, :DV], v[*index, kv_head, :DV].T)
                row_terms = terms.of_rows(batch, work, BM, plan.by_queries()).along(0)
                dlogits = masked_tile((scores, dp), row_terms, work, keys, variant, tiles).dlogits
                new = pullback_at(scores, mask.rows(work, tiles), keys).scatters(dlogits, into)
                held = [_joined(*pair) for pair in zip(held, new)]
    for (indices, sums), scatter in zip(held, first_ones):
        scatter._replace(indices=indices, values=sums).add()


def _joined(held: Any, new: Any) -> tuple[Any, Any]:
    """Add the new terms to the sums in registers. Those whose index has changed leave first."""
    indices, sums = held
    stays: Any = True
    for before, now in zip(indices, new.indices):
        stays &= before == now
    new._replace(indices=indices, values=tw.where(stays, 0.0, sums)).add()
    return new.indices, tw.where(stays, sums, 0.0) + new.values


def add_learned(
    learned: Distances,
    inputs: Inputs,
    batch: Batch,
    variant: Variant,
    plan: Plan,
    target: Target | None,
) -> None:
    rows = min(plan.dq.BM, _LARGEST_TILE)
    tiles = plan.dq._replace(BM=rows, BN=min(plan.dq.BN, rows))
    lanes = max(tw.cdiv(sum(batch.mean_lengths()), tiles.BN), 1)
    wanted = _PROGRAMS * (target.multiprocessors if target else _PROGRAMS)
    parts = min(tw.cdiv(wanted, lanes * inputs.q.shape[2]), batch.size())
    learned_gradients(learned, inputs, batch, variant, lanes, parts, plan=plan._replace(dq=tiles))


def learned_arrays(op: str, names: Sequence[str], options: Options) -> dict[str, Any]:
    """The caller's arrays that have these names."""
    if not isinstance(names, tuple | list) or not all(isinstance(x, str) for x in names):
        raise LaunchError("learned must be a tuple of names, such as ('score_mod.table',)")
    if not names:
        return {}
    known = {} if options.score_mod is None else mods.arrays_of(options.score_mod, "score_mod")
    known |= {} if options.alibi_slopes is None else {"alibi_slopes": options.alibi_slopes}
    known = {n: x for n, x in known.items() if describe(x, n, lift_scalar=True).element in FLOATS}
    for name in names:
        if name not in known:
            raise LaunchError(
                f"{op} cannot give a gradient for '{name}'; the float arrays that it can learn "
                f"are {', '.join(known) or 'alibi_slopes and those that score_mod captures'}"
            )
    if options.deterministic or (switch := determinism()).is_on:
        asked = "deterministic=True" if options.deterministic else "use_deterministic_algorithms"
        problem = (
            f"the gradient of {names[0]} is added atomically, in no fixed order; "
            f"drop {asked}, or pass it as a bias"
        )
        if options.deterministic or not switch.only_warns:
            raise LaunchError(problem)
        warnings.warn(problem, stacklevel=2)
    return {name: known[name] for name in names}
