"""An expert layer on MXFP4 weights that are laid out as in gpt-oss checkpoints.

`python examples/mx_moe.py` runs the layer and checks it. `tilewright run examples/mx_moe.py
--check` runs its gated activation alone.
"""

import sys

import ml_dtypes
import numpy as np

import tilewright as tw

ALPHA, LIMIT = 1.702, 7.0


@tw.kernel
def gated_activation(pairs, bias, ids, out, *, BM=16, BN=128):
    """The gated activation of (T, k, I, 2) pairs of a gate and a value, after their bias."""
    tokens, k, width = out.shape
    column, choice, row = tw.grid(tw.cdiv(width, BN), k, tw.cdiv(tokens, BM))
    m, n = row * BM, column * BN
    experts = ids[m : m + BM, choice]
    gate, value = (
        pairs[m : m + BM, choice, n : n + BN, i].astype(tw.f32)
        + bias[experts[:, None], n + tw.arange(BN), i]
        for i in (0, 1)
    )
    gate, value = min(gate, LIMIT), max(min(value, LIMIT), -LIMIT)
    out[m : m + BM, choice, n : n + BN] = gate * tw.sigmoid(ALPHA * gate) * (value + 1)


def expert_layer(x, ids, weights, checkpoint):
    """(T, H) tokens through their (T, k) experts. It takes NumPy arrays or PyTorch tensors."""
    gate_up, down = (
        tw.ops.MXTensor(checkpoint[f"{name}_blocks"], checkpoint[f"{name}_scales"], "mxfp4")
        for name in ("gate_up_proj", "down_proj")
    )
    pairs = tw.ops.moe_matmul(x, gate_up, ids).reshape(*ids.shape, -1, 2)
    bias = checkpoint["gate_up_proj_bias"].reshape(gate_up.shape[0], -1, 2)
    hidden = pairs[..., 0] * 0  # a new array of the same kind, on the same device
    gated_activation(pairs, bias, ids, hidden)
    outputs = tw.ops.moe_matmul(hidden, down, ids, weights, out_dtype=tw.f32)
    return (outputs + weights[..., None] * checkpoint["down_proj_bias"][ids]).sum(1)


def random_layer(tokens=40, k=2, experts=4, hidden=96, inner=160):
    """Arguments for `expert_layer`."""
    random = np.random.default_rng(0)
    checkpoint = {}
    for name, rows, length in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
        blocks = experts, rows, length // 32
        checkpoint[f"{name}_blocks"] = random.integers(0, 256, (*blocks, 16), np.uint8)
        checkpoint[f"{name}_scales"] = random.integers(120, 124, blocks, np.uint8)
        checkpoint[f"{name}_bias"] = random.standard_normal(blocks[:2]).astype(ml_dtypes.bfloat16)
    x = random.standard_normal((tokens, hidden)).astype(ml_dtypes.bfloat16)
    scores = random.random((tokens, experts), np.float32)
    ids = np.argsort(-scores)[:, :k]
    weights = np.take_along_axis(scores, ids, 1)
    return x, ids, weights / weights.sum(1, keepdims=True), checkpoint


def reference(x, ids, weights, checkpoint, dtype):
    """The layer in NumPy, with the first product and the activation rounded to `dtype`."""

    def rounded(values):
        return values.astype(dtype).astype(np.float64)

    def chosen(name):
        blocks, scales, bias = (checkpoint[f"{name}_{x}"] for x in ("blocks", "scales", "bias"))
        codes = np.stack([blocks & 15, blocks >> 4], -1).view(ml_dtypes.float4_e2m1fn)
        matrices = codes.astype(np.float64) * 2.0 ** (scales[..., None, None] - 127.0)
        return matrices.reshape(*bias.shape, -1)[ids], bias[ids].astype(np.float64)

    matrices, bias = chosen("gate_up_proj")
    pairs = rounded(np.einsum("th,tknh->tkn", rounded(x), matrices)) + bias
    gate, value = np.minimum(pairs[..., ::2], LIMIT), np.clip(pairs[..., 1::2], -LIMIT, LIMIT)
    hidden = rounded(gate / (1 + np.exp(-ALPHA * gate)) * (value + 1))
    matrices, bias = chosen("down_proj")
    return (weights[..., None] * (np.einsum("tki,tkhi->tkh", hidden, matrices) + bias)).sum(1)


@gated_activation.example
def example():
    _, ids, _, checkpoint = random_layer()
    bias = checkpoint["gate_up_proj_bias"].reshape(4, -1, 2)
    pairs = np.random.default_rng(1).normal(0, 4, bias[ids].shape).astype(bias.dtype)
    return {"pairs": pairs, "bias": bias, "ids": ids, "out": np.zeros_like(pairs[..., 0])}


def main():
    """The error may be at most twice that of the plain computation in the working type."""
    layer = random_layer()
    exact = reference(*layer, np.float64)
    allowed = 2 * np.abs(reference(*layer, ml_dtypes.bfloat16) - exact).max() + 1e-5
    error = np.abs(expert_layer(*layer) - exact).max()
    verdict = "right" if error <= allowed else "WRONG"
    print(f"expert layer against float64: {verdict} (error {error:.1e}, allowed {allowed:.1e})")
    return 0 if error <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
