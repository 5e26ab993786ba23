"""Dots keep their fast form when they are subtracted or summed, beside masks and beside scans."""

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


@tw.kernel
def chosen_rows(a, b, rows, out):
    acc, kept = tw.zeros((64, 64)), tw.arange(64)[:, None] % 3 > 0
    for k in range(0, a.shape[1], 64):
        acc += tw.where(kept, a[rows[:64], k : k + 64], 0) @ b[k : k + 64, :64]
    out[:64, :64] = acc


def test_a_masked_row_gather():
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, x).astype(np.float16) for x in ((70, 128), (128, 64)))
    rows, out = random.permutation(70).astype(np.int32), np.ones((64, 64), np.float32)
    with tw.simulate("sm_90a"):
        chosen_rows(a, b, rows, out)
    assert np.array_equal(out, (np.arange(64)[:, None] % 3 > 0) * (a[rows[:64]].astype(float) @ b))
    assert "cp.async" in chosen_rows.compile(a, b, rows, out, target="sm_90a").code.assembly


@tw.kernel
def gated_linear_attention(q, k, v, g, out):
    state, t = tw.zeros((128, 128)), tw.arange(64)
    for n in range(0, q.shape[0], 64):
        chunk = slice(n, n + 64), slice(0, 128)
        decay = tw.cumsum(g[chunk], 0)
        queries = (q[chunk] * tw.exp(decay)).astype(q.dtype)
        scores = queries @ (k[chunk] * tw.exp(-decay)).astype(q.dtype).T
        within = tw.where(t[:, None] >= t, scores, 0).astype(q.dtype) @ v[chunk]
        out[chunk] = queries @ state.astype(q.dtype) + within
        keys = (k[chunk] * tw.exp(decay[63] - decay)).astype(q.dtype)
        state = state * tw.exp(decay[63])[:, None] + keys.T @ v[chunk]


@pytest.mark.costly
def test_a_scan_beside_dots_gets_a_second_warpgroup():
    random = np.random.default_rng(0)
    q, k, v, out = random.integers(-1, 2, (4, 100, 128)).astype(np.float16)
    g = -0.02 * random.random((100, 128), np.float32)
    artifact = gated_linear_attention.compile(q, k, v, g, out, target="sm_90a")
    assert artifact.code.threads == 3 * 128
    assert "serialized" not in str(artifact.remarks)
    with tw.simulate("sm_90a"):
        gated_linear_attention(q, k, v, g, out)
    states = np.zeros((128, 128))
    for step in range(100):
        states = states * np.exp(g[step])[:, None] + np.outer(k[step], v[step])
        np.testing.assert_allclose(out[step], q[step] @ states, atol=0.25)
