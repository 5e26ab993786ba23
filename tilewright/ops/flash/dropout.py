"""Dropout that depends on positions alone, so that every target and tiling gets one mask.

Element (b, h, i, j) takes word `(j & 1) + 2 * (j >> 3 & 1)` of Philox4x32-10, with the seed as key
and `(j & ~9, i, h, b)` as counter. The four keys that share a counter are in one thread's registers
on Hopper. An element is kept if its word, unsigned, is at least `floor(p * 2^32)`.
"""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops.flash.variant import Keys, in_whole
from tilewright.ops.operands import with_an_axis
from tilewright.runtime.arrays import MAX_SIZE, describe, empty


class Dropout(NamedTuple):
    seed: Any  # an i64, or an array of one
    threshold: Any  # a u32
    gain: Any
    origin: Any = None
    rest_of_gain: Any = None  # if the backward pass's values are multiplied by a part of it

    def gain_of_dp(self) -> Any:
        return self.gain if self.rest_of_gain is None else self.rest_of_gain

    def _words(self, b: Any, h: Any, i: Any, j: Any) -> tuple[Any, ...]:
        b, h = in_whole(self.origin, b, h)
        seed = self.seed[0] if self.seed.ndim else self.seed
        return tw.random(seed, (j, i, h, b), tw.u32, count=4)

    def keeps(self, b: Any, h: Any, i: Any, keys: Keys) -> Any:
        """The mask of a tile of scores."""
        M, N = math.prod(i.shape), math.prod(keys.offsets.shape)
        j = keys.start + 16 * tw.arange(N // 16)[:, None] + 2 * tw.arange(4)
        i, h = (x.reshape((M, 1, 1)) if x.ndim else x for x in (i, h))
        words = self._words(b, h, i, j)
        near, far = (words[w] | (words[w + 1].astype(tw.i64) << 32) for w in (0, 2))
        pairs = tw.where(tw.arange(2)[:, None] == 0, near[:, :, None, :], far[:, :, None, :])
        return tw.bitcast(pairs.reshape((M, N // 2)), tw.u32) >= self.threshold

    def keeps_transposed(self, b: Any, h: Any, queries: Keys, keys: Keys) -> Any:
        """With the keys first. Two neighbours each draw for one of two queries, and trade."""
        M, N = (math.prod(x.offsets.shape) for x in (queries, keys))
        row = tw.arange(8)[:, None]
        j = keys.start + 16 * tw.arange(N // 16)[:, None, None] + (row & 6)
        words = self._words(b, h, queries.start + 2 * tw.arange(M // 2) + (row & 1), j)
        is_near, is_even = tw.arange(2)[:, None, None] == 0, row & 1 == 0
        even, odd = (tw.where(is_near, words[w][:, None], words[w + 2][:, None]) for w in (0, 1))
        traded = tw.take_along_axis(tw.where(is_even, odd, even), (row ^ 1)[None, None], 2)
        pair = tw.where(is_even, even, traded), tw.where(is_even, traded, odd)
        first, second = (x.reshape((N, M // 2))[:, :, None] for x in pair)
        return tw.where(tw.arange(2) == 0, first, second).reshape((N, M)) >= self.threshold


def dropout_of(p: Any, seed: Any) -> Dropout:
    """Checks the options `dropout_p` and `seed`. A rate of 0 needs no seed."""
    if not isinstance(p, numbers.Real) or not 0 <= float(p) < 1:
        raise LaunchError(f"dropout_p is {p!r}; it must be at least 0 and less than 1")
    if seed is None and p:
        raise LaunchError(f"dropout_p is {p}, so seed is needed: an integer or an i64 array of one")
    if seed is None or isinstance(seed, numbers.Number):
        number = int(seed) if isinstance(seed, numbers.Integral) else 0 if seed is None else None
        if number is None or not -(2**63) <= number < 2**64:
            raise LaunchError(f"seed is {seed!r}; it must be an integer of at most 64 bits")
        seed = np.int64((number + 2**63) % 2**64 - 2**63)
    else:
        seed = with_an_axis(seed, "seed", ["i64"])
        if math.prod(seed.shape) != 1:
            raise LaunchError(f"seed has shape {seed.shape}; it must have one element")
        seed = seed.with_axes((1,), (1,))
    return Dropout(seed, np.uint32(int(float(p) * 2**32)), 1 / (1 - float(p)))


@tw.kernel
def write_mask(out: Any, dropout: Dropout, *, SIDE: int = 64) -> None:
    batch, heads, queries, keys = out.shape
    column, row, h, b = tw.grid(tw.cdiv(keys, SIDE), tw.cdiv(queries, SIDE), heads, batch)
    m, n, offsets = row * SIDE, column * SIDE, tw.arange(SIDE)
    keep = dropout.keeps(b, h, m + offsets[:, None], Keys(n, offsets[None, :]))
    out[b, h, m : m + SIDE, n : n + SIDE] = keep


def dropout_mask(like: Any, shape: Any, *, dropout_p: float, seed: Any) -> Any:
    """Which probabilities attention keeps: a boolean (B, H, Sq, Sk) array on `like`'s device."""
    sizes = tuple(shape) if isinstance(shape, tuple | list) else ()
    if len(sizes) != 4 or not all(
        isinstance(x, int | np.integer) and 0 <= x <= MAX_SIZE for x in sizes
    ):
        raise LaunchError(f"shape is {shape!r}; it must be four sizes, (B, H, Sq, Sk)")
    dropout = dropout_of(dropout_p, seed)
    out = empty(describe(like, "like"), [int(x) for x in sizes], "i1")
    if 0 not in sizes:
        write_mask(out, dropout)
    return out
