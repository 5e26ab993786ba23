"""RMSNorm fused into a projection. Try `tilewright run examples/rmsnorm_projection.py --check`.

A row's norm is one factor of the whole row, so it can wait until after the product. One pass over x
then gives both the product and the sum of squares.
"""

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def rmsnorm_projection(x, gain, w, out, eps, *, BM=128, BN=128, BK=64):
    """out = (x / sqrt(mean(x**2) + eps) * gain) @ w, for (M, K), (K,) and (K, N) arrays."""
    i, j = tw.grid(tw.cdiv(x.shape[0], BM), tw.cdiv(w.shape[1], BN))
    m, n, width = i * BM, j * BN, x.shape[1]

    acc, squares = tw.zeros((BM, BN), tw.f32), tw.zeros((BM,), tw.f32)
    for k in range(0, width, BK):
        rows = x[m : m + BM, k : k + BK]
        squares += tw.sum(rows.astype(tw.f32) ** 2, axis=1)  # f16 squares would overflow
        acc = tw.dot(rows * gain[k : k + BK], w[k : k + BK, n : n + BN], acc)
    out[m : m + BM, n : n + BN] = acc * tw.rsqrt(squares / width + eps)[:, None]


rmsnorm_projection.set_defaults("sm_80", "sm_86", BK=32)


@rmsnorm_projection.example
def example():
    random = np.random.default_rng(0)
    shapes = {"x": (150, 328), "gain": (328,), "w": (328, 136)}
    arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    arrays["out"] = np.zeros((150, 136))
    return {name: a.astype(ml_dtypes.bfloat16) for name, a in arrays.items()} | {"eps": 1e-6}
