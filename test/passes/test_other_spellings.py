"""A matmul keeps its fast form when it subtracts, sums several dots, or masks its operands."""

import numpy as np
import pytest

import tilewright as tw

SUMS = {
    "subtract": lambda acc, a, b: acc - a @ b,
    "add two": lambda acc, a, b: acc + (a @ b + b @ a),
    "add a difference": lambda acc, a, b: acc + (a @ b - b @ a),
    "subtract a difference": lambda acc, a, b: acc - (a @ b - b @ a) - a @ a,
    "reflect": lambda acc, a, b: a @ b - acc,
}


@tw.kernel
def accumulate(x, y, out, steps, *, step):
    acc = out[:64, :64]
    for k in range(steps):
        acc = step(acc, x[k, :64, :64], y[k, :64, :64])
    out[:64, :64] = acc


@pytest.mark.parametrize("name", SUMS)
def test_sums_of_dots(name):
    x, y = np.random.default_rng(0).integers(-3, 4, (2, 3, 64, 64)).astype(np.float16)
    expected = np.arange(4096.0).reshape(64, 64)
    for steps in range(4):
        out = np.arange(4096, dtype=np.float32).reshape(64, 64)
        accumulate(x, y, out, steps, step=SUMS[name])
        assert np.array_equal(out, expected)
        expected = SUMS[name](expected, *(z[steps % 3].astype(float) for z in (x, y)))


@pytest.mark.parametrize(
    ("name", "work"), [("subtract", 0), ("add two", 0), ("add a difference", 2)]
)
def test_they_need_no_second_accumulator(name, work):
    x, out = np.zeros((3, 64, 64), np.float16), np.zeros((64, 64), np.float32)
    text = accumulate.compile(x, x.copy(), out, 3, step=SUMS[name]).ir
    loop = text[text.index("scf.for") : text.index("scf.yield")]
    assert "arith.addf" not in loop
    assert loop.count("arith.subf") == work


@tw.kernel
def ragged(a, b, out, length):
    acc, rows = tw.zeros((64, 64)), tw.arange(64)
    for k in range(0, a.shape[1], 64):
        ks = k + tw.arange(64)
        left = tw.where((rows[:, None] < a.shape[0]) & (ks < a.shape[1]), a[:64, k : k + 64], 0)
        acc += left @ tw.where(ks[:, None] < length, b[ks[:, None], tw.arange(64)], 0)
    out[:64, :64] = acc


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx950"])
def test_masked_operands(target):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, x).astype(np.float16) for x in ((60, 136), (136, 64)))
    out = np.zeros((60, 64), np.float32)
    for length in (200, 129, 64, 1, 0, -5):
        valid = max(length, 0)
        b[valid:] = np.nan
        with tw.simulate(target):
            ragged(a, b, out, length)
        assert np.array_equal(out, a[:, :valid].astype(float) @ b[:valid])


def test_masked_operands_stay_in_their_rings():
    a, b, out = np.zeros((3, 64, 64), np.float16)
    report = tw.explain(ragged, "sm_90a", arguments={"a": a, "b": b, "out": out, "length": 9})
    assert "chain" in [recipe.name for recipe in report.loops[0].recipes]
