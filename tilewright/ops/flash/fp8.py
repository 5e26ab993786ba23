"""The operands of attention's two dots, where some are fp8.

Hopper's fp8 dot wants V's keys contiguous, and each thread's probabilities in fours, where the
first dot leaves them in pairs. A sum does not depend on its order, so both operands are
interleaved alike: of each 16 keys, place `4t + 2c + b` holds key `8c + 2t + b`.

The softmax takes longer than such dots, so a column of ones after V's has the second dot
sum the probabilities too.
"""

from typing import Any

import tilewright as tw
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.views import permuted
from tilewright.runtime.arrays import Array, describe, empty

_PROBABILITY_SCALE = 256.0  # moves probabilities to the top of e4m3's range


def keys_for(q: Any, keys: Any) -> Any:
    return keys if q.dtype.is_fp8 else keys.astype(q.dtype)


def second_operands(q: Any, p: Any, values: list[Any], tiles: Tiles) -> tuple[Any, list[Any]]:
    if not tiles.fp8_values:
        dtype = tw.f16 if q.dtype.is_fp8 else q.dtype
        return p.astype(dtype), [x.astype(dtype) for x in values]
    M, N = p.shape
    pairs = tw.bitcast((p * _PROBABILITY_SCALE).astype(tw.f8e4m3), tw.i16)
    pairs = tw.transpose(pairs.reshape((M, N // 16, 2, 4)), (0, 1, 3, 2))
    return tw.bitcast(pairs.reshape((M, N // 2)), tw.f8e4m3), values


def without_sums(acc: Any, total: Any, tiles: Tiles) -> tuple[Any, Any]:
    """The weighted values, and the sum of each row's weights as the second dot saw them."""
    if tiles.SUMS:
        return acc[:, : tiles.DV], tw.sum(acc[:, tiles.DV :], axis=1)
    return acc, total * _PROBABILITY_SCALE if tiles.fp8_values else total


@tw.kernel
def interleave(v: Any, out: Any, *, BN: int, DV: int) -> None:
    batch, keys, heads, _ = out.shape
    h, block, b = tw.grid(heads, keys // BN, batch)
    n, place = block * BN, tw.arange(BN)
    key = (place & ~14) | ((place & 2) << 2) | ((place & 12) >> 1)
    out[b, n : n + BN, h, :DV] = v[b, n + key, h, :DV]
    out[b, n : n + BN, h, DV] = 1.0  # out of range unless there are columns for the row sums


def interleaved_values(v: Array, tiles: Tiles) -> Array:
    """A copy of dense values whose keys are contiguous, interleaved and padded to whole tiles."""
    batch, keys, heads, size = v.shape
    padded, size = tw.cdiv(keys, tiles.BN) * tiles.BN, tiles.DV + 1 if tiles.SUMS else size
    out = permuted(describe(empty(v, (batch, heads, size, padded), v.element)), 0, 3, 1, 2)
    if 0 not in out.shape:
        interleave(v, out, BN=tiles.BN, DV=tiles.DV)
    return out
