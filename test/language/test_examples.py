"""The examples, in the interpreter, against float64 NumPy."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from language.harness import empty, floats, run
from numpy.testing import assert_allclose

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name].__wrapped__


@pytest.mark.parametrize("name", ["attention", "sigmoid_attention"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(19, 33), (33, 7)])
def test_attention(name, causal, queries, keys):
    q, (k, v) = floats(2, queries, 2, 8), floats(2, 2, keys, 2, 8)
    scores = 0.3 * np.einsum("bqhd,bkhd->bhqk", np.float64(q), k)
    visible = np.tri(queries, keys, keys - queries) if causal else 1
    if name == "attention":
        weights, scalars = np.exp(scores) * visible, [0.3]
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    else:
        weights, scalars = visible / (1 + np.exp(1.5 - scores)), [0.3, -1.5]
    out = run(example(name), q, k, v, empty(*q.shape), *scalars, D=8, BM=16, BN=16, causal=causal)
    assert_allclose(out, np.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)


def test_matmul_covers_a_ragged_last_band():
    a, b = floats(37, 21), floats(21, 19)
    out = run(example("matmul"), a, b, empty(37, 19), BM=8, BN=8, BK=8, GROUP=3)
    assert_allclose(out, np.float64(a) @ b, atol=1e-5)


def test_the_demo_runs(monkeypatch, capsys):
    """On one head and fewer tokens, which still span two tiles of keys."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setitem(sys.modules, "attention", None)  # to have it removed afterwards
    del sys.modules["attention"]
    main = runpy.run_path(str(EXAMPLES / "demo.py"))["main"]
    whole = main.__globals__["example"]()
    small = {name: x[:, :140, :1] if np.ndim(x) else x for name, x in whole.items()}
    main.__globals__["example"] = lambda: small | {"out": np.zeros_like(small["out"])}
    assert main() == 0 and "gfx950" in capsys.readouterr().out
