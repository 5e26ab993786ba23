"""Attention with a sigmoid for its softmax.

Try `tilewright run examples/sigmoid_attention.py --check`.
"""

import math

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def sigmoid_attention(q, k, v, out, scale, bias, *, D=128, BM=128, BN=128, causal=False):
    """out = sigmoid(scale * q @ k.T + bias) @ v, for (batch, sequence, head, D) arrays."""
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    block, h, b = tw.grid(tw.cdiv(queries, BM), heads, batch)
    m = block * BM
    tw.assume(q.shape[3] <= D)

    q_tile = q[b, m : m + BM, h, :D]
    last_key = m + tw.arange(BM)[:, None] + (keys - queries)
    end = min(keys, m + BM + keys - queries) if causal else keys

    acc = tw.zeros((BM, D), tw.f32)
    for n in range(0, end, BN):
        scores = tw.dot(q_tile, k[b, n : n + BN, h, :D].T)
        p = tw.sigmoid(scores * scale + bias)
        if causal:  # keys past the end need no mask, since their rows of v read as zero
            p = tw.where(n + tw.arange(BN)[None, :] <= last_key, p, 0.0)
        acc = tw.dot(p.astype(v.dtype), v[b, n : n + BN, h, :D], acc)

    out[b, m : m + BM, h, :D] = acc.astype(out.dtype)


sigmoid_attention.set_defaults("sm_75", BM=64, BN=32)
sigmoid_attention.set_defaults("sm_120f", BN=64)


@sigmoid_attention.example
def example():
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, 300, 2, 128)).astype(ml_dtypes.bfloat16)
    arrays = {"q": q, "k": k, "v": v, "out": np.zeros_like(q)}
    return {**arrays, "scale": 128**-0.5, "bias": -math.log(300), "causal": True}
