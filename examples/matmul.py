"""Matrix multiplication as a tile program. Try `tilewright run examples/matmul.py --check`."""

import ml_dtypes
import numpy as np

import tilewright as tw


def grouped(program, rows, columns, group):
    """Walk the output in bands of `group` tile rows, so that neighbours share operands in L2."""
    band, within = divmod(program, group * columns)
    height = min(group, rows - band * group)
    return band * group + within % height, within // height


@tw.kernel
def matmul(a, b, out, *, BM=128, BN=256, BK=64, GROUP=8):
    """out = a @ b, for (M, K) and (K, N) arrays."""
    rows, columns = tw.cdiv(a.shape[0], BM), tw.cdiv(b.shape[1], BN)
    row, column = grouped(tw.grid(rows * columns), rows, columns, GROUP)
    m, n = row * BM, column * BN

    acc = tw.zeros((BM, BN), tw.f32)
    for k in range(0, a.shape[1], BK):
        acc = tw.dot(a[m : m + BM, k : k + BK], b[k : k + BK, n : n + BN], acc)
    out[m : m + BM, n : n + BN] = acc.astype(out.dtype)


@matmul.example
def example():
    random = np.random.default_rng(0)
    a = random.standard_normal((296, 200)).astype(ml_dtypes.bfloat16)
    b = random.standard_normal((200, 328)).astype(ml_dtypes.bfloat16)
    return {"a": a, "b": b, "out": np.zeros((296, 328), ml_dtypes.bfloat16)}
