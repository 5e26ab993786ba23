"""Operands that threads make from a loaded matrix are fetched ahead like any other."""

import numpy as np
import pytest
from support.final_ir import final_ir

import tilewright as tw


@tw.kernel
def weighted_gram(x, weights, out):
    """`x` is an operand as it is, and again once it is weighted."""
    t = tw.arange(64)
    halvings = tw.exp2(-1.0 * abs(t[:, None] - t))
    acc = tw.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        tile = x[:64, k : k + 64]
        acc += (tile * weights[k : k + 64]) @ tile.T * (halvings > 0.3)
    out[:64, :64] = acc


@tw.kernel
def scaled_product(x, w, out):
    acc = tw.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        acc += (x[:64, k : k + 64] * 2) @ w[k : k + 64, :64]
    out[:64, :64] = acc


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx950"])
def test_a_tile_with_both_kinds_of_use(target):
    x, weights, out = whole_numbers(60, 200), whole_numbers(200), np.zeros((60, 60), np.float32)
    with tw.simulate(target):
        weighted_gram(x, weights, out)
    gram = (x.astype(float) * weights) @ x.T.astype(float)
    assert np.array_equal(out, np.tril(np.triu(gram, -1), 1))


def test_a_slow_function_stays_outside_the_loop():
    x = whole_numbers(64, 64)
    text = final_ir(weighted_gram, x, x[0], x.astype(np.float32))
    assert text.rindex("math.exp2") < text.rindex("scf.for")


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx950"])
def test_a_scaled_tile_comes_through_shared_memory_without_conflicts(target):
    x, w, out = whole_numbers(3, 64, 64)
    report = tw.explain(scaled_product, target, arguments={"x": x, "w": w, "out": out})
    assert "x" in [access.name for access in report.accesses]
    assert not any(access.lost for access in report.accesses)
