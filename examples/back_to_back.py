"""Two layers in one kernel. Try `tilewright run examples/back_to_back.py --check`.

The hidden layer never reaches memory: each piece of it goes from one product's accumulator straight
into the next product.
"""

import ml_dtypes
import numpy as np

import tilewright as tw


@tw.kernel
def mlp(x, w1, w2, out, *, WIDTH=128, BM=128, BH=64):
    """out = relu(x @ w1) @ w2, where x and out have at most WIDTH columns."""
    tw.assume(max(x.shape[1], out.shape[1]) <= WIDTH)
    m = tw.grid(tw.cdiv(x.shape[0], BM)) * BM
    rows = x[m : m + BM, :WIDTH]

    acc = tw.zeros((BM, WIDTH), tw.f32)
    for h in range(0, w1.shape[1], BH):
        hidden = tw.maximum(tw.dot(rows, w1[:WIDTH, h : h + BH]), 0.0)
        acc = tw.dot(hidden.astype(x.dtype), w2[h : h + BH, :WIDTH], acc)
    out[m : m + BM, :WIDTH] = acc.astype(out.dtype)


mlp.set_defaults("sm_75", BM=64, BH=32)


@mlp.example
def example():
    random = np.random.default_rng(0)
    shapes = {"x": (296, 128), "w1": (128, 256), "w2": (256, 128)}
    arrays = {name: random.standard_normal(shape) / 4 for name, shape in shapes.items()}
    arrays["out"] = np.zeros((296, 128))
    return {name: array.astype(ml_dtypes.bfloat16) for name, array in arrays.items()}
