"""Tiles whose sizes threads cannot divide, cut up, transposed and reduced."""

import math
import random

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.backend import Pipeline

TARGETS = "sm_90a", "sm_80", "gfx942", "gfx950"


@tw.kernel
def heads(x, out, *, M, H, D):
    product = x[:M, :64] @ x[M : M + 64, : H * D]
    out[:H, :M, :D] = tw.transpose(product.reshape((M, H, D)), (1, 0, 2))


@tw.kernel
def block_maxima(x, out, *, M, H, D):
    out[:M, :H] = tw.max(tw.abs(x[:M, : H * D]).reshape((M * H, D)), axis=-1).reshape((M, H))


@tw.kernel
def centred(x, out, *, M, H, D):
    cut = x[:M, : H * D].astype(tw.f32).reshape((M, H, D))
    out[:M, : H * D] = (cut - tw.max(cut, axis=2, keepdims=True)).reshape((M, H * D))


@tw.kernel
def transposed(x, out, *, M, H, D):
    out[: H * D, :M] = x[:M, : H * D].T.astype(tw.f32)


@tw.kernel
def counted(x, out, *, M, H, D):
    out[:M, :D] = tw.sum((x[:M, : H * D] > 0).reshape((M, H, D)).astype(tw.f32), axis=1)


def expected_of(kernel, x, M, H, D):
    cut = x[:M, : H * D].reshape(M, H, D)
    return {
        heads: (x[:M, :64] @ x[M : M + 64, : H * D]).reshape(M, H, D).transpose(0, 1),
        block_maxima: cut.abs().amax(2),
        centred: (cut - cut.amax(2, keepdim=True)).reshape(M, -1),
        transposed: cut.reshape(M, -1).T,
        counted: (cut > 0).sum(1).float(),
    }[kernel]


def check(kernel, sizes, device="cpu"):
    """The arrays go on past the tiles, so padding holds other numbers and must not be stored."""
    shape = sizes[0] + 72, max(64, sizes[1] * sizes[2]) + 24
    x = torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0)).float()
    expected = expected_of(kernel, x, *sizes)
    out = torch.full([size + 3 for size in expected.shape], 0.5, device=device)
    arguments = {"x": x.to(device, torch.bfloat16), "out": out} | dict(zip("MHD", sizes))
    kernel(**arguments)
    assert torch.equal(out.cpu(), torch.nn.functional.pad(expected, [0, 3] * out.ndim, value=0.5))
    return arguments


def check_on(target, kernel, sizes):
    with tw.simulate(target):
        arguments = check(kernel, sizes)
    assert tw.compile(kernel, target, arguments=arguments, link=False).spill_bytes == 0


CASES = {
    "heads": (heads, (50, 3, 13)),
    "block_maxima": (block_maxima, (3, 90, 32)),
    "few_maxima": (block_maxima, (7, 9, 31)),
    "centred": (centred, (13, 5, 33)),
    "transposed": (transposed, (3, 45, 31)),
    "counted": (counted, (33, 7, 13)),
}


@pytest.mark.parametrize("name", CASES)
def test_results(name, device):
    check(*CASES[name], device)


@pytest.mark.costly("sm_80", "gfx942")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_nothing_spills(name, target):
    check_on(target, *CASES[name])


def test_a_large_tile_that_threads_divide_stays_out_of_shared_memory():
    """Padding its few maxima would send all 67 KiB of it that way."""

    @tw.kernel
    def kernel(x, out):
        out[:6, :90] = tw.max(x[:6, :2880].reshape((540, 32)), axis=-1).reshape((6, 90))

    x = np.random.default_rng(0).standard_normal((6, 2880), np.float32)
    out = np.zeros((6, 90), np.float32)
    with tw.simulate("gfx942"):
        kernel(x, out)
    np.testing.assert_array_equal(out, x.reshape(6, 90, 32).max(2))


@pytest.mark.costly
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(40))
def test_drawn_shapes(seed, target):
    draw, kernel = (
        random.Random(seed),
        (heads, block_maxima, centred, transposed, counted)[seed % 5],
    )
    sizes = (0, 0, 0)
    while not 100 < math.prod(sizes) <= 6000 or (kernel is heads and sizes[1] * sizes[2] > 128):
        sizes = draw.randint(1, 64), draw.randint(1, 45), draw.randint(2, 40)
    check_on(target, kernel, sizes)


def test_padded_ir_runs_on_the_cpu_too():
    kernel, sizes = CASES["centred"]
    arguments = check(kernel, sizes)
    padded = Pipeline("sm_90a").emit(kernel, "pad-tiles", arguments=arguments)
    assert "tile.reflow" in padded
    out = torch.full_like(arguments["out"], 0.5)
    tw.compile(padded, "cpu")(arguments["x"], out)
    assert torch.equal(out, arguments["out"])
