"""No pass recurses along a chain of ops, or follows every path through values that are reused."""

import numpy as np
import pytest

import tilewright as tw

LONG, WIDE = 500, 40  # ops in a chain, and levels that each double the paths


def repeated(function, x, count):
    for _ in tw.unroll(range(count)):
        x = function(x)
    return x


def split_sum(x, scales, out):
    total = tw.zeros(64)
    for k in tw.range(0, 8, split=2):
        total += repeated(lambda t: t + t, x[k, :64], WIDE)
    out[:64] = total


def chosen_indices(x, scales, out):
    def swap(pair):
        return tw.where(scales[0] > 0, *pair), tw.where(scales[0] < 0, *pair)

    out[:1024] = x[1, repeated(swap, (tw.arange(1024), tw.arange(1024) + 8), WIDE)[1]]


def doubled_scale(x, scales, out):
    total = tw.zeros(4096)
    for k in range(8):
        total += x[k, :4096] * repeated(lambda s: s + s, scales[k], WIDE)
    out[:4096] = total


def address_before_a_break(x, scales, out):
    total = tw.zeros(64)
    for k in range(8):
        total += x[repeated(lambda i: i ^ 1, k, LONG), :64]
        if tw.max(total) > 0:
            break
    out[:64] = total


def transposed_operand(x, scales, out):
    tile = repeated(lambda t: t.T.T, x[:8, :512].reshape((64, 64)).astype(tw.f16), LONG)
    out[:4096] = (tile @ tile).reshape(-1)


X = np.random.default_rng(0).integers(1, 4, (8, 4096)).astype(np.float32)
SQUARE = X[:, :512].reshape(64, 64)
EXPECTED = {
    split_sum: X[:, :64].sum(0) * 2.0**WIDE,
    chosen_indices: X[1, 8:1032],
    doubled_scale: X.sum(0) * 2.0**WIDE,
    address_before_a_break: X[0, :64],
    transposed_operand: (SQUARE @ SQUARE).ravel(),
}


@pytest.mark.parametrize("function", EXPECTED)
def test_it_compiles_and_is_right(function):
    out = np.zeros_like(EXPECTED[function])
    with tw.simulate("sm_90a"):
        tw.kernel(function)(X, np.ones(8, np.float32), out)
    np.testing.assert_array_equal(out, EXPECTED[function])
