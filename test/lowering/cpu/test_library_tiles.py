"""The tiles that the library gives the CPU only on large inputs."""

import numpy as np
import pytest
from support.cpu_harness import random

from tilewright import ops
from tilewright.ops.gemm import dense_tiles


@pytest.mark.parametrize(
    ("m", "n", "workers", "rows"), [(500, 1000, 2, 256), (500, 1000, 16, 128), (3, 1000, 1, 16)]
)
def test_matmuls_take_the_largest_tile_that_fills_the_workers(m, n, workers, rows, monkeypatch):
    monkeypatch.setattr(dense_tiles, "worker_count", lambda: workers)
    dense_tiles.choose_tiles.cache_clear()
    a, b = random((m, 70)), random((70, n), seed=1)
    assert dense_tiles.choose_tiles(None, "f32", (m, n), 70, True)[0]["BM"] == rows
    assert (ops.matmul(a, b) == a.astype(np.float64) @ b).all()


def test_attention_with_many_queries():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, n, 1, 16), np.float32) for n in (2100, 300, 300))
    scores = q[0, :, 0].astype(np.float64) @ k[0, :, 0].T / 4
    weights = np.tril(np.exp(scores))
    expected = weights / weights.sum(1, keepdims=True) @ v[0, :, 0]
    actual = ops.attention(q, k, v, causal=True, diagonal=0)
    np.testing.assert_allclose(actual[0, :, 0], expected, rtol=0, atol=1e-5)
