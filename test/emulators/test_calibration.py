"""Triton's kernels are tested on real chips, so the emulator must give NumPy's answers for them."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from support.triton_kernels import peers

from tilewright.emulators import amdgcn as emulator
from tilewright.emulators.amdgcn import listing
from tilewright.errors import SimulationError

CHIPS = ["gfx942", "gfx950"]


@functools.cache
def compiled(name, chip, mfma):
    tile, warps = ((128, 128, 64), 4) if name == "matmul" else ((256, 64), 8)
    return peers.compile_peer(name, chip, peers.Config(tile, mfma, warps, stages=2))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(ml_dtypes.bfloat16)


def launch(kernel, values, blocks, assembly=None, buffers=None, seed=0):
    return emulator.run(
        assembly or kernel.assembly,
        arguments=peers.kernel_arguments(*values),
        buffers=buffers or [v for v in values if isinstance(v, np.ndarray)],
        blocks=blocks,
        threads=kernel.threads,
        dynamic_lds=kernel.lds,
        seed=seed,
    )


def matmul_values(m, n, k):
    a, b = normal(0, m, k), normal(1, k, n)
    return a, b, np.full((m, n), np.nan, a.dtype), m, n, k, k, n, n


@pytest.mark.parametrize("mfma", [16, 32])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.costly("gfx942-32")
def test_matmul(chip, mfma):
    kernel = compiled("matmul", chip, mfma)
    assert f"v_mfma_f32_{mfma}x{mfma}" in kernel.assembly
    a, b, out, *_ = values = matmul_values(150, 144, 208)
    launch(kernel, values, 4)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("mfma", [16, 32])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.costly("gfx942-32", "gfx950-16")
def test_attention(chip, mfma):
    kernel = compiled("attention", chip, mfma)
    assert f"v_mfma_f32_{mfma}x{mfma}" in kernel.assembly
    q, k, v = normal(0, 250, 2, 128), normal(1, 203, 2, 128), normal(2, 203, 2, 128)
    out = np.full_like(q, np.nan)
    launch(kernel, (q, k, v, out, 0.125, 250, 203, 256, 128), (1, 2))

    q, k, v, out = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v, out))
    weights = np.exp(0.125 * q @ k.swapaxes(1, 2))
    weights /= weights.sum(2, keepdims=True)
    # The weights and the result are each rounded to bf16 once.
    bound = 2**-8 * (weights @ np.abs(v) + np.abs(weights @ v))
    assert (np.abs(out - weights @ v) <= bound).all()


SMALL_FLOATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


@pytest.mark.parametrize(
    ("chip", "mfma", "step", "types", "pattern"),
    [
        ("gfx942", 16, 32, ("fp8e4b8", "fp8e5b16"), "16x16x32_bf8_fp8"),
        ("gfx942", 32, 32, ("fp8e5b16", "fp8e4b8"), "32x32x16_fp8_bf8"),
        ("gfx950", 16, 32, ("fp8e4nv", "fp8e4nv"), "16x16x32_fp8_fp8"),
        ("gfx950", 32, 32, ("fp8e5", "fp8e5"), "32x32x16_bf8_bf8"),
        ("gfx950", 32, 64, ("fp8e4nv", "fp8e5"), "(?s)tr_b8.*mfma_f32_32x32x64_f8f6f4"),
    ],
)
def test_fp8_matmul(chip, mfma, step, types, pattern):
    config = peers.Config((32, 32, step), mfma, warps=1, stages=1, operands=types)
    kernel = peers.compile_peer("matmul", chip, config)
    assert re.search(pattern, kernel.assembly)
    a, b, out, *sizes = matmul_values(40, 48, 144)
    a, b = (x.astype(np.float32).astype(SMALL_FLOATS[name]) for x, name in zip((a, b), types))
    launch(kernel, (a, b, out, *sizes), 4)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(out.astype(np.float64), expected, rtol=2**-8, atol=1e-4)


def scaled_operand(seed, rows, k, name):
    """The data, scales in rows of 16, and the numbers that they stand for."""
    data = 2 * normal(seed, rows, k)
    scales = np.random.default_rng(seed).integers(124, 131, (rows, 16), np.uint8)
    if name == "bf16":
        return data, scales, data.astype(np.float64)
    elements = data.astype(np.float32).astype(SMALL_FLOATS[name])
    factors = scales[:, : k // 32].view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    codes = elements.view(np.uint8)
    data = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes
    return data, scales, elements.astype(np.float64) * factors.repeat(32, 1)


@pytest.mark.parametrize(
    ("mfma", "formats", "pattern"),
    [
        (16, ("e2m1", "e2m1"), "mfma_scale_f32_16x16x128.*op_sel:.*cbsz:4 blgp:4"),
        (16, ("e4m3", "e2m1"), "mfma_scale_f32_16x16x128"),
        (16, ("e5m2", "e4m3"), "mfma_scale_f32_16x16x128"),
        (32, ("e2m1", "e5m2"), r"mfma_scale_f32_32x32x64.*op_sel_hi:\[0,1"),
        (32, ("e4m3", "e4m3"), "mfma_scale_f32_32x32x64"),
        (32, ("bf16", "e2m1"), "cvt_scalef32_pk_bf16_fp4"),
    ],
)
def test_scaled_matmul(mfma, formats, pattern):
    # With one warp, Triton does without the scaled MFMA.
    config = peers.Config((64, 64, 128), mfma, warps=2, stages=1, operands=formats)
    kernel = peers.compile_peer("scaled_matmul", "gfx950", config)
    assert re.search(pattern, kernel.assembly)
    m, n, k = 70, 48, 288
    a, a_scales, left = scaled_operand(0, m, k, formats[0])
    b, b_scales, right = scaled_operand(1, n, k, formats[1])
    out = np.full((m, n), np.nan, ml_dtypes.bfloat16)
    launch(kernel, (a, a_scales, b, b_scales, out, m, n, k, a.shape[1], b.shape[1], 16, n), 2)
    # The result is rounded to bf16, and partial sums to f32.
    bound = 2**-8 * np.abs(left @ right.T) + 2**-22 * (np.abs(left) @ np.abs(right).T)
    assert (np.abs(out.astype(np.float64) - left @ right.T) <= bound).all()


def without(assembly, instructions):
    lines = assembly.split("\n")
    for each in instructions:
        lines[each.line - 1] = ""
    return "\n".join(lines)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("vmcnt", "missing wait|no vmcnt wait"),
        ("lgkmcnt", "missing wait|no lgkmcnt wait"),
        ("s_barrier", "LDS race"),
    ],
)
def test_removing_synchronisation_from_the_loop_is_reported(chip, removed, message, seed):
    kernel = compiled("matmul", chip, 32)
    victims = [each for each in listing.steady_loop(kernel.assembly) if removed in each.text]
    with pytest.raises(SimulationError, match=rf"line \d+ `.*({message})"):
        launch(
            kernel, matmul_values(128, 128, 320), 1, without(kernel.assembly, victims), seed=seed
        )


def test_an_unknown_instruction_is_reported_with_its_line():
    kernel = compiled("matmul", "gfx942", 32)
    first = listing.steady_loop(kernel.assembly)[0]
    lines = kernel.assembly.split("\n")
    lines[first.line - 1] = "v_frobnicate v0"
    with pytest.raises(SimulationError, match=f"line {first.line} `v_frobnicate v0`: unknown"):
        launch(kernel, matmul_values(128, 128, 64), 1, "\n".join(lines))


def test_gfx950_code_is_refused_on_gfx942():
    kernel = compiled("matmul", "gfx950", 32)
    with pytest.raises(SimulationError, match="gfx942"):
        launch(kernel, matmul_values(128, 128, 64), 1, re.sub("gfx950", "gfx942", kernel.assembly))


@pytest.mark.parametrize("short", range(3))
@pytest.mark.parametrize("chip", CHIPS)
def test_an_array_one_row_short_is_a_wild_address(chip, short):
    values = matmul_values(128, 128, 64)
    buffers = [array[:-1] if n == short else array for n, array in enumerate(values[:3])]
    with pytest.raises(SimulationError, match="wild address"):
        launch(compiled("matmul", chip, 32), values, 1, buffers=buffers)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_report_counts_every_mfma(chip):
    kernel = compiled("matmul", chip, 32)
    report = launch(kernel, matmul_values(128, 128, 320), 1)
    mfmas = [each for each in listing.parse(kernel.assembly).instructions if each.kind == "mfma"]
    depth = 8 if chip == "gfx942" else 16
    assert sum(report.executions[each.line] for each in mfmas) == 4 * 4 * 320 // depth
    assert listing.mix(listing.steady_loop(kernel.assembly))["mfma"] == 4 * 64 // depth
