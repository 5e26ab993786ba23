"""A loop that only sums gives the same whole numbers however a cluster divides it."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.dialect import interpreter
from tilewright.dialect.context import new_context
from tilewright.dialect.parse import parse
from tilewright.errors import CompileError, SimulationError


@tw.kernel
def product(a, b, out, *, BLOCKS: int):
    """Two sums, of which one does not start at zero; and a later dot with a ring of its own."""
    m = tw.grid(tw.cdiv(a.shape[0], 64)) * 64
    acc, rows = out[m : m + 64, :64], tw.zeros((64, 8))
    for k in tw.range(0, a.shape[1], 64, split=BLOCKS):
        acc = tw.dot(a[m : m + 64, k : k + 64], b[k : k + 64, :64], acc)
        rows += a[m : m + 64, k : k + 8]
    out[m : m + 64, :64] = tw.dot(b[:64, :64], b[:64, :64], acc) + tw.sum(rows, axis=1)[:, None]


def operands(rows, depth):
    random = np.random.default_rng(0)
    a, b, out = (
        random.integers(-2, 3, x) for x in ((rows, depth), (max(depth, 64), 64), (rows, 64))
    )
    firsts = a[:, np.arange(depth) % 64 < 8].sum(1, keepdims=True)
    expected = out + a @ b[:depth] + np.tile(b[:64] @ b[:64], (rows // 64, 1)) + firsts
    return [a.astype(np.float16), b.astype(np.float16), out.astype(np.float32)], expected


@pytest.mark.parametrize(
    "blocks", [3, *(pytest.param(x, marks=pytest.mark.costly) for x in (2, 8))]
)
def test_any_count_of_iterations(device, blocks):
    for depth in 8, 256, 456:
        arrays, expected = operands(64 * (500 if device == "cuda" else 2), depth)
        tensors = [torch.from_numpy(x).to(device) for x in arrays]
        product(*tensors, BLOCKS=blocks)
        np.testing.assert_array_equal(tensors[-1].cpu(), expected)


@pytest.mark.parametrize("roles", [True, pytest.param(False, marks=pytest.mark.costly)])
def test_the_ptx_has_no_race(roles):
    arrays, expected = operands(128, 192)
    with tw.simulate("sm_90a", emulate=True):
        product.with_options(roles=roles)(*arrays, BLOCKS=2)
    np.testing.assert_array_equal(arrays[-1], expected)


def test_the_simulator_reports_a_load_role_that_does_not_stand_by():
    arrays, _ = operands(128, 192)
    text = product.with_options(roles=True).compile(*arrays, BLOCKS=2, target="sm_90a").ir
    text = "\n".join(x for x in text.splitlines() if "tile.stand_by" not in x)
    with pytest.raises(SimulationError, match="the rest of its cluster"):
        interpreter.run(parse(text, "product", new_context()), arrays, workers=2)


@pytest.mark.parametrize("blocks", [0, 9])
def test_a_cluster_has_at_most_eight_blocks(blocks):
    with pytest.raises(CompileError, match="`split` must be from 1 to 8"):
        product(*operands(64, 64)[0], BLOCKS=blocks)
