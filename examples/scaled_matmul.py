"""A product of two MX matrices. Try `tilewright run examples/scaled_matmul.py --check`."""

import numpy as np

import tilewright as tw

BITS = {"mxfp8_e4m3": 8, "mxfp8_e5m2": 8, "mxfp6_e2m3": 6, "mxfp6_e3m2": 6, "mxfp4": 4}


def part(array, row, rows, step, width):
    return array[row : row + rows, step * width : (step + 1) * width]


@tw.kernel
def scaled_matmul(
    a, a_scales, b, b_scales, out, *, a_format="mxfp4", b_format="mxfp4", BM=128, BN=128, BK=128
):
    """out = A @ B.T, for matrices packed along K, with a scale for each 32 elements."""
    row, column = tw.grid(tw.cdiv(out.shape[0], BM), tw.cdiv(out.shape[1], BN))
    m, n = row * BM, column * BN

    acc = tw.zeros((BM, BN), tw.f32)
    for step in range(tw.cdiv(a_scales.shape[1], BK // 32)):
        acc = tw.scaled_dot(
            part(a, m, BM, step, BK * BITS[a_format] // 8),
            part(b, n, BN, step, BK * BITS[b_format] // 8),
            acc,
            a_scales=part(a_scales, m, BM, step, BK // 32),
            b_scales=part(b_scales, n, BN, step, BK // 32),
            a_format=a_format,
            b_format=b_format,
        )
    out[m : m + BM, n : n + BN] = acc


scaled_matmul.set_defaults("gfx950", BM=192, BN=256, BK=256)
scaled_matmul.set_defaults("sm_80", "sm_86", "sm_75", BM=64, BK=64)


@scaled_matmul.example
def example():
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, (rows, 512), np.uint8) for rows in (200, 136))
    a_scales, b_scales = (random.integers(120, 128, (len(x), 32), np.uint8) for x in (a, b))
    out = np.zeros((200, 136), np.float32)
    return {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "out": out}
