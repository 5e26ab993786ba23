"""Attention over dense batches."""

import functools
import math
import numbers
from typing import Any

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops.operands import float_arrays
from tilewright.runtime.arrays import Array, describe, empty, row_major_strides

MAX_HEAD_SIZE = 256
_SMALLEST_FUSED_SCALE = 2.0**-100  # far enough above f32's denormals


@tw.kernel
def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    scale: float,
    *,
    BM: int,
    BN: int,
    D: int,
    DV: int,
    causal: bool,
    fuse_scale: bool,
) -> None:
    batch, queries, heads, _ = q.shape
    keys, diagonal = k.shape[1], k.shape[1] - queries
    block, h, b = tw.grid(tw.cdiv(queries, BM), heads, batch)
    m, kv_head = block * BM, h // (heads // k.shape[2])

    q_tile = q[b, m : m + BM, h, :D]
    last_key = m + diagonal + tw.arange(BM)[:, None]
    end = min(keys, m + BM + diagonal) if causal else keys
    # The softmax step can apply the scale for free, but only a positive one keeps the maximum.
    softmax_scale = scale if fuse_scale else 1.0

    top = tw.full((BM,), -math.inf, tw.f32)
    total = tw.zeros((BM,), tw.f32)
    acc = tw.zeros((BM, DV), tw.f32)
    for n in range(0, end, BN):
        scores = tw.dot(q_tile, k[b, n : n + BN, kv_head, :D].T)
        if not fuse_scale:
            scores *= scale
        key = n + tw.arange(BN)[None, :]
        scores = tw.where(key <= last_key if causal else key < keys, scores, -math.inf)
        p, top, total, rescale = tw.online_softmax(scores, top, total, softmax_scale)
        acc = tw.dot(p.astype(v.dtype), v[b, n : n + BN, kv_head, :DV], acc * rescale[:, None])

    inverse = tw.where(total == 0, 0.0, 1 / total)
    out[b, m : m + BM, h, :DV] = acc * inverse[:, None]
    lse[b, h, m : m + BM, 0] = top * softmax_scale + tw.log(total)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for arrays shaped (batch, sequence, heads, head size).

    `k` and `v` may have fewer heads, each shared by neighbouring query heads. With `causal`, the
    last query sees the last key. A row that sees no key is 0. With `return_lse` the result is a
    pair, whose second part is each row's log of its sum, f32 and shaped (batch, heads, sequence).
    """
    (q, k, v), target = float_arrays("attention", q=q, k=k, v=v)
    _check_shapes(q, k, v)
    batch, queries, heads, size = q.shape
    if scale is None:
        scale = max(size, 1) ** -0.5
    elif not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise LaunchError(f"scale is {scale!r}; it must be a finite number")

    out = empty(q, (batch, queries, heads, v.shape[3]), q.element)
    lse = empty(q, (batch, heads, queries), "f32")
    if batch and queries and heads:
        # With a last axis of one, its alignment, and so the kernel, is the same at every length.
        column = (batch, heads, queries, 1)
        rows = describe(lse).with_axes(column, row_major_strides(column))
        tiles = _tiles(target, q.element, size, v.shape[3])
        fuse_scale = bool(scale > _SMALLEST_FUSED_SCALE)
        flash_attention(
            q, k, v, out, rows, float(scale), **tiles, causal=bool(causal), fuse_scale=fuse_scale
        )
    return (out, lse) if return_lse else out


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4:
        problem = "each must be (batch, sequence, heads, head size)"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must agree in batch, length and heads"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "q and k must agree in batch and head size"
    elif q.shape[2] and (k.shape[2] == 0 or q.shape[2] % k.shape[2]):
        problem = "the heads of q must be a multiple of those of k"
    elif max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
        problem = f"a head size is at most {MAX_HEAD_SIZE}"
    else:
        return
    raise LaunchError(f"attention got q {q.shape}, k {k.shape} and v {v.shape}, but {problem}")


@functools.cache
def _tiles(target: str, element: str, size: int, value_size: int) -> dict[str, int]:
    """Heads are padded by the zeros out of range. Wide ones leave room for fewer keys."""
    d, dv = (16 if x <= 16 else tw.cdiv(x, 32) * 32 for x in (size, value_size))
    widest = max(d, dv)
    if target == "cpu":
        rows, keys = 128, 128
    elif target != "sm_90a" and element == "f32":  # 64 KiB of shared memory holds Q, K and V
        rows = keys = 32 if widest <= 128 else 16
    elif target != "sm_90a":
        rows, keys = 256 if widest <= 128 else 128, 64 if widest <= 128 else 32
    elif element == "f32":
        rows, keys = 64, 64 if widest <= 128 else 32
    else:
        rows = 192 if widest <= 64 else 128  # small heads leave registers for a third group
        keys = 128 if widest <= 128 else 96 if widest <= 192 else 64
    return {"BM": rows, "BN": keys, "D": d, "DV": dv}
