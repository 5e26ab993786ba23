"""Causal linear attention. Try `tilewright run examples/linear_attention.py --check`.

Tokens attend directly within a chunk. All earlier chunks reach them through one state tile, the
decayed sum of k.T @ v, so the cost is linear in the length.
"""

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def linear_attention(q, k, v, decay, out, *, D=64, BV=64, CHUNK=64):
    """out[i] = the sum over j <= i of decay**(i - j) * (q[i] @ k[j]) * v[j].

    Arrays are (batch, sequence, head, size), and each head has a decay above 0 and at most 1.
    """
    batch, tokens, heads, size = v.shape
    block, h, b = tw.grid(tw.cdiv(size, BV), heads, batch)
    columns = slice(block * BV, (block + 1) * BV)
    tw.assume(q.shape[3] <= D)

    rate, t = tw.log2(decay[h].astype(tw.f32)), tw.arange(CHUNK)[:, None]
    within = tw.where(t >= t.T, tw.exp2(rate * (t - t.T)), 0.0)
    since_start, until_end = tw.exp2(rate * t), tw.exp2(rate * (CHUNK - t))

    state = tw.zeros((D, BV), tw.f32)
    for n in range(0, tokens, CHUNK):
        chunk = slice(n, n + CHUNK)
        queries, keys, values = q[b, chunk, h, :D], k[b, chunk, h, :D], v[b, chunk, h, columns]
        scores = tw.dot(queries, keys.T) * within
        earlier = tw.dot(queries, state.astype(q.dtype)) * since_start
        out[b, chunk, h, columns] = tw.dot(scores.astype(v.dtype), values, earlier)
        faded = (keys * until_end).astype(v.dtype)
        state = tw.dot(faded.T, values, state * tw.exp2(rate * CHUNK))


linear_attention.set_defaults("sm_80", "sm_86", CHUNK=32)


@linear_attention.example
def example():
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, 300, 2, 64)).astype(ml_dtypes.bfloat16)
    return {"q": q, "k": k, "v": v, "decay": np.float32([0.9, 0.995]), "out": np.zeros_like(v)}
