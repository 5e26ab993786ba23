"""The examples that no library op repeats, at ragged sizes, against float64."""

import functools
import math
import runpy
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, assert_rows_accurate, normal, product

import tilewright as tw

F16, BF16 = torch.float16, torch.bfloat16
EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = "rmsnorm_projection", "linear_attention", "block_sparse_attention"
NAMES += "stream_k", "gated_delta_rule"
KERNELS = {name: runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in NAMES}


def assert_follows(result, formula, *arrays):
    exact, plain = formula(*(x.double() for x in arrays)), formula(*arrays)
    assert_accurate(result, exact, plain)
    assert_rows_accurate(result, exact, plain)


def check_rmsnorm_projection(device, dtype, rows=150, width=328, columns=136):
    x, gain, w = (
        normal(*shape, dtype=dtype, device=device)
        for shape in ((rows, width), (width,), (width, columns))
    )
    x[0], x[1], x[2] = 0, x[1] * 300, x[2] / 100  # only eps, squares beyond f16, both terms
    out = x.new_full((rows, columns), math.nan)
    KERNELS["rmsnorm_projection"](x, gain, w, out, 1e-4)

    def formula(x, gain, w):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = wide / (wide.square().mean(1, keepdim=True) + 1e-4).sqrt()
        return product(normed.to(x.dtype) * gain, w)

    assert_follows(out, formula, x, gain, w)


def check_linear_attention(device, dtype, batch=1, tokens=333, decays=(0.01, 0.97, 1), size=56):
    q, k, v = (
        normal(batch, tokens, len(decays), x, dtype=dtype, device=device, seed=seed)
        for seed, x in enumerate((48, 48, size))
    )
    decay = torch.tensor(decays, device=device)
    out = torch.full_like(v, math.nan)
    KERNELS["linear_attention"](q, k, v, decay, out)

    token = torch.arange(tokens, device=device)
    weights = (decay.double()[:, None, None] ** (token[:, None] - token).abs()).tril()

    def formula(*arrays):
        q, k, v = (x.transpose(1, 2) for x in arrays)
        return product(product(q, k.mT) * weights.to(q.dtype), v).transpose(1, 2)

    assert_follows(out, formula, q, k, v)


# Of 420 keys: more blocks than a ring has slots, none, only the ragged one, and that one first.
LISTS = [0, 6, 2, 3, 5, 1], [], [6], [6, 4]


def check_block_sparse_attention(device, dtype, batch=1, heads=1, index=torch.int32):
    q, k, v = (
        normal(batch, tokens, heads, 56, dtype=dtype, device=device, seed=seed)
        for seed, tokens in enumerate((400, 420, 420))
    )
    starts = torch.tensor([0, *map(len, LISTS)]).cumsum(0).to(device, index)
    blocks = torch.tensor([block for row in LISTS for block in row]).to(device, index)
    out = torch.full_like(q, math.nan)
    KERNELS["block_sparse_attention"](q, k, v, starts, blocks, out, 0.125)

    listed = torch.tensor([[block in row for block in range(7)] for row in LISTS])
    hidden = ~listed[torch.arange(400) // 128][:, torch.arange(420) // 64].to(device)

    def formula(*arrays):
        q, k, v = (x.transpose(1, 2) for x in arrays)
        scores = (product(q, k.mT) * 0.125).masked_fill(hidden, -math.inf)
        return product(scores.softmax(-1).masked_fill(hidden, 0), v).transpose(1, 2)

    assert_follows(out, formula, q, k, v)


def test_rmsnorm_projection(device):
    check_rmsnorm_projection(device, F16)


def test_rmsnorm_projection_of_unaligned_arrays(device):
    check_rmsnorm_projection(device, BF16, rows=5, width=131, columns=67)


def test_linear_attention(device):
    check_linear_attention(device, BF16)
    check_linear_attention(device, BF16, batch=2, tokens=5, decays=(0.5, 0.9), size=72)


def test_block_sparse_attention(device):
    check_block_sparse_attention(device, BF16, batch=2, heads=2, index=torch.int64)


def test_rmsnorm_projection_on_amd():
    with tw.simulate("gfx942"):
        check_rmsnorm_projection("cpu", BF16, width=200, columns=72)


def test_linear_attention_on_amd():
    with tw.simulate("gfx950"):
        check_linear_attention("cpu", F16, tokens=200, decays=(0.97,))


def test_block_sparse_attention_on_amd():
    with tw.simulate("gfx950"):
        check_block_sparse_attention("cpu", F16)


def check_stream_k(device, m, n, k, teams, members):
    a, w = (normal(rows, k, dtype=BF16, device=device, seed=rows) for rows in (m, n))
    parts = torch.full((teams, members, 2, 128, 128), math.nan, device=device)
    arrivals = torch.zeros(teams, members, dtype=torch.int32, device=device)
    first, again = a.new_full((2, m, n), math.nan)
    for out in (first, again):
        KERNELS["stream_k"](a, w, out, parts, arrivals)
    assert torch.equal(first, again) and not arrivals.any()
    assert_follows(first, lambda a, w: product(a, w.T), a, w)


def test_stream_k(device):
    check_stream_k(device, 200, 520, 328, teams=7, members=2)
    check_stream_k(device, 136, 264, 136, teams=3, members=1)  # some tiles are not shared


@pytest.mark.gpu
def test_stream_k_on_every_multiprocessor():
    for _ in range(20):
        check_stream_k("cuda", 512, 2304, 4096, teams=33, members=4)


def check_gated_delta_rule(device, tokens, alike):
    """Keys that are much `alike` make the triangular system hard."""
    q, k, v = (normal(1, tokens, 2, 128, device=device, dtype=BF16, seed=x) for x in range(3))
    k = torch.nn.functional.normalize(k.float() + alike, dim=3).to(BF16)
    g, beta = torch.rand(2, 1, tokens, 2, generator=torch.Generator().manual_seed(0)).to(device)
    g, first = -0.1 * g, normal(1, 2, 128, 128, device=device, dtype=torch.float32)
    states, out = first.clone(), torch.full_like(v, math.nan)
    empty = functools.partial(torch.empty, device=device)
    KERNELS["gated_delta_rule"](q, k, v, g, beta, states, out, empty)

    def formula(q, k, v):
        state, outs = first.to(q.dtype), []
        for t in range(tokens):
            key, state = k[:, t, :, None], (state * g[:, t, :, None, None].exp()).to(q.dtype)
            error = (v[:, t, :, None] - key @ state) * beta[:, t, :, None, None]
            state = state + key.mT * error.to(q.dtype)
            outs.append((q[:, t, :, None] @ state)[:, :, 0] * 128**-0.5)
        return torch.stack(outs, 1), state

    exact, plain = formula(q.double(), k.double(), v.double()), formula(q, k, v)
    for each in zip((out, states), exact, plain):
        assert_accurate(*each)


@pytest.mark.costly("150")
@pytest.mark.parametrize(("tokens", "alike"), [(150, 0), (70, 3)])
def test_gated_delta_rule(device, tokens, alike):
    check_gated_delta_rule(device, tokens, alike)


@pytest.mark.costly
@pytest.mark.parametrize("target", ["sm_80", "gfx942", "gfx950"])
def test_scans_and_atomics_on_other_targets(target):
    with tw.simulate(target):
        check_stream_k("cpu", 136, 264, 136, teams=4, members=2)
        check_gated_delta_rule("cpu", tokens=70, alike=0)
