"""Block-sparse attention. Try `tilewright run examples/block_sparse_attention.py --check`.

The loop's bounds and addresses come from memory. They are scalars, so its loads still run ahead.
"""

import math

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def block_sparse_attention(q, k, v, starts, blocks, out, scale, *, D=64, BM=128, BN=64):
    """Attention on (batch, sequence, head, D) arrays, in blocks of BM queries and BN keys.

    Query block i sees the key blocks `blocks[starts[i] : starts[i + 1]]`. With none, it gets zeros.
    """
    batch, queries, heads, _ = q.shape
    i, h, b = tw.grid(tw.cdiv(queries, BM), heads, batch)
    m = i * BM
    tw.assume(q.shape[3] <= D)

    q_tile = q[b, m : m + BM, h, :D]
    top = tw.full((BM,), -math.inf, tw.f32)
    total = tw.zeros((BM,), tw.f32)
    acc = tw.zeros((BM, D), tw.f32)
    for entry in range(starts[i], starts[i + 1]):
        n = blocks[entry] * BN
        scores = tw.dot(q_tile, k[b, n : n + BN, h, :D].T)
        scores = tw.where(n + tw.arange(BN) < k.shape[1], scores, -math.inf)
        p, top, total, rescale = tw.online_softmax(scores, top, total, scale)
        acc = tw.dot(p.astype(v.dtype), v[b, n : n + BN, h, :D], acc * rescale[:, None])

    inverse = tw.where(total == 0, 0.0, 1 / total)
    out[b, m : m + BM, h, :D] = acc * inverse[:, None]


@block_sparse_attention.example
def example():
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, 300, 2, 64)).astype(ml_dtypes.bfloat16)
    lists = {"starts": np.int32([0, 2, 5, 7]), "blocks": np.int32([0, 1, 0, 2, 3, 0, 4])}
    return {"q": q, "k": k, "v": v, **lists, "out": np.zeros_like(q), "scale": 64**-0.5}
