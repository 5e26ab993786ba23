"""A variant that the library has no option for: packed documents with a learned relative bias.

`python examples/custom_variant.py` runs it and checks it.
"""

import sys

import ml_dtypes
import numpy as np

import tilewright as tw

REACH = 31  # all greater distances share one bias
BF16 = ml_dtypes.bfloat16


def document_attention(q, k, v, document, table):
    """`document` is (B, S) ids and `table` is (H, REACH + 1). It takes NumPy or PyTorch arrays.

    Both functions are fused into the kernel. The arrays that they capture are passed to it on each
    call, so new ones do not recompile.
    """

    def relative_bias(score, b, h, q_idx, kv_idx):
        return score + table[h, tw.minimum(tw.abs(q_idx - kv_idx), REACH)]

    def same_document(b, h, q_idx, kv_idx):
        return document[b, q_idx] == document[b, kv_idx]

    # Tiles that lie after the diagonal, or wholly between two documents, are skipped.
    return tw.ops.attention(q, k, v, causal=True, score_mod=relative_bias, mask_mod=same_document)


def reference(q, k, v, document, table, dtype):
    """The same in NumPy, with each step rounded to `dtype`."""

    def rounded(values):
        return values.astype(dtype).astype(np.float64)

    q, k, v = (rounded(x).swapaxes(1, 2) for x in (q, k, v))
    position = np.arange(q.shape[2])
    distance = position[:, None] - position
    bias = table[:, np.minimum(np.abs(distance), REACH)]
    scores = rounded(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias)
    visible = (distance >= 0) & (document[:, None, :, None] == document[:, None, None, :])
    weights = np.exp(scores) * visible
    return rounded(rounded(weights / weights.sum(-1, keepdims=True)) @ v).swapaxes(1, 2)


def random_inputs(batch=2, length=400, heads=4, size=64):
    """Arguments for `document_attention`."""
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, batch, length, heads, size)).astype(BF16)
    document = (random.random((batch, length)) < 0.01).cumsum(1, dtype=np.int32)
    return q, k, v, document, random.standard_normal((heads, REACH + 1), np.float32)


def main():
    """The error may be at most twice that of the plain computation in the working type."""
    inputs = random_inputs()
    exact = reference(*inputs, np.float64)
    allowed = 2 * np.abs(reference(*inputs, BF16) - exact).max() + 1e-5
    error = np.abs(document_attention(*inputs).astype(np.float64) - exact).max()
    verdict = "right" if error <= allowed else "WRONG"
    print(f"variant against float64: {verdict} (error {error:.1e}, allowed {allowed:.1e})")
    return 0 if error <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
