"""Each kind of op, in shapes that do and do not suit the threads, on every target."""

import math

import pytest
import torch
from accuracy import normal

import tilewright as tw


@tw.kernel
def apply(x, outs, *, shape, functions):
    """Each function has a load of its own, and so its own layouts."""
    for function, out in zip(functions, outs):
        tile = function(x[: shape[0], : shape[1]])
        tile = tile.reshape((1,) * (2 - tile.ndim) + tile.shape)
        out[: tile.shape[0], : tile.shape[1]] = tile


def run_all(functions, x, results):
    expected = [torch.atleast_2d(each) for each in results]
    outs = [x.new_zeros(each.shape, dtype=each.dtype) for each in expected]
    apply(x, outs, shape=tuple(x.shape), functions=tuple(functions))
    return outs, expected


def run(function, x, expected):
    [out], [expected] = run_all([function], x, [expected])
    return out, expected


def whole_numbers(shape, device, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return (normal(*shape, dtype=torch.float32, device=device) * 8).round().to(dtype)


REARRANGEMENTS = {
    "transpose": (lambda x: x.T, lambda x: x.T),
    "row sums": (lambda x: tw.sum(x, 1), lambda x: x.sum(1)),
    "centre columns": (lambda x: x - tw.max(x, 0), lambda x: x - x.amax(0)),
    "total": (lambda x: x + tw.sum(x) - tw.min(x), lambda x: x + x.sum() - x.min()),
    "reshape": (lambda x: x.reshape(x.shape[::-1]) + x.T,) * 2,
    "slices": (lambda x: x[1:, :-2] - x[:-1, 2:],) * 2,
    "outer": (lambda x: x[:, 1][:, None] * x[-1][None, :],) * 2,
}


@pytest.mark.parametrize("shape", [(7, 5), (48, 80), (2, 2048)], ids=str)
def test_rearrangements(device, shape):
    x, (ours, theirs) = whole_numbers(shape, device), zip(*REARRANGEMENTS.values())
    for name, *pair in zip(REARRANGEMENTS, *run_all(ours, x, [each(x) for each in theirs])):
        assert torch.equal(*pair), name


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16, torch.bool], ids=str)
def test_each_width_crosses_warps(device, dtype):
    x = whole_numbers((32, 32), device).clamp(min=0).to(dtype)
    assert torch.equal(*run(lambda x: tw.where(x == x.T, x, x.T), x, x.T))


def test_sums_of_wide_integers(device):
    x = whole_numbers((16, 256), device, torch.int64) << 33
    assert torch.equal(*run(lambda x: tw.sum(x, 0) + tw.max(x), x, x.sum(0) + x.max()))


def test_integer_division_rounds_down(device):
    x = whole_numbers((8, 64), device, torch.int32)
    assert torch.equal(*run(lambda x: x // -3 * 100 + x % 5, x, x // -3 * 100 + x % 5))


def test_whole_quotients_of_floats_are_exact(device):
    x = torch.arange(1.0, 2049.0, device=device).reshape(8, 256)
    assert torch.equal(*run(lambda x: x * 3 // x + x * -7 % x, x, torch.full_like(x, 3)))


MATH = {
    tw.exp: torch.exp,
    lambda x: tw.exp(-(x * 0.5 + 2)): lambda x: torch.exp(-(x * 0.5 + 2)),
    lambda x: tw.log(abs(x) + 2): lambda x: torch.log(x.abs() + 2),
    tw.tanh: torch.tanh,
    tw.erf: torch.erf,
    tw.sigmoid: torch.sigmoid,
    lambda x: tw.rsqrt(abs(x)): lambda x: torch.rsqrt(x.abs()),
    lambda x: tw.floor(x) + tw.ceil(x) / 3: lambda x: x.floor() + x.ceil() / 3,
}


def test_math_functions(device):
    magnitudes = [*torch.logspace(-6, 1, 253).tolist(), 0.0, math.inf, math.nan]
    x = torch.tensor([magnitudes, [-value for value in magnitudes]], device=device)
    expected = [theirs(x.double()).float() for theirs in MATH.values()]
    torch.testing.assert_close(*run_all(MATH, x, expected), rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("score", [1e4, 1e7, 3e9])
def test_a_maximum_cancels_a_scaled_score_exactly(device, score):
    x = torch.full((2, 8), score, device=device)
    assert torch.equal(*run(lambda x: tw.exp(x * 0.3 + -tw.max(x * 0.3)), x, torch.ones_like(x)))


@tw.kernel
def shuffle_rows(x, rows, gathered, scattered, counts):
    picks = rows[:24]
    gathered[:24, :40] = x[picks, :40]
    scattered[picks, :40] = x[:24, :40]
    tw.atomic_add(counts, (picks // 2,), 1)


def test_gather_scatter_and_atomics(device):
    x = whole_numbers((24, 40), device, torch.float16)
    rows = torch.tensor(
        [5 * i % 24 for i in range(22)] + [-1, 24], dtype=torch.int32, device=device
    )
    gathered, scattered, counts = torch.ones_like(x), torch.zeros_like(x), rows.new_zeros(12)
    shuffle_rows(x, rows, gathered, scattered, counts)
    valid = rows[:22].long()
    assert torch.equal(gathered, torch.cat([x[valid], x.new_zeros(2, 40)]))
    assert torch.equal(scattered, torch.zeros_like(x).index_copy(0, valid, x[:22]))
    assert torch.equal(counts.long(), torch.bincount(valid // 2, minlength=12))


@tw.kernel
def masked_sum(x, out, low, high, *, mask):
    total = tw.zeros((16, 32))
    for n in range(0, x.shape[1], 32):
        visible = mask(tw.arange(16)[:, None], n + tw.arange(32)[None, :], low, high)
        total += tw.where(visible, x[:16, n : n + 32], 0.0) + tw.where(visible, 1000.0, total * 0)
    out[:16, :32] = total


@pytest.mark.parametrize(
    "mask",
    [
        lambda i, j, low, high: (j - i >= low) & (j < high + 2 * i),
        lambda i, j, low, high: ~((j > high) | (i * -3 + j <= low)),
        lambda i, j, low, high: i + j + low < high,
    ],
)
def test_guarded_masks_hide_what_they_should(device, mask):
    x = whole_numbers((16, 160), device)
    i, j = (torch.arange(n, dtype=torch.int32, device=device) for n in x.shape)
    for low, high in [(0, 160), (17, 95), (16, 96), (-46, 127), (32, 128), (2**31 - 50, 0)]:
        out = x.new_empty(16, 32)
        masked_sum(x, out, low, high, mask=mask)
        expected = torch.where(mask(i[:, None], j[None, :], low, high), x + 1000, 0)
        assert torch.equal(out, expected.reshape(16, 5, 32).sum(1)), (low, high)
