"""MX, fp8 and expert products as final assembly in the emulator, against ml_dtypes in float64."""

import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import check_matmul, normal
from ops.mx_codes import ELEMENTS, bits_of
from ops.mx_reference import check_moe, random_operand, values_of
from support.emulations import emulations
from support.fp8_conversions import check_conversions
from support.wide_integers import check_rounded_once

import tilewright as tw
from tilewright.ops.gemm import moe, scaled

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "scaled_matmul.py"))
FORMATS = tuple(ELEMENTS)
BITS = tuple(map(bits_of, FORMATS))
FP8 = {
    "gfx942": ("float8_e4m3fnuz", "float8_e5m2fnuz"),
    "gfx950": ("float8_e4m3fn", "float8_e5m2"),
}


@pytest.fixture
def emulated():
    with emulations() as runs:
        yield runs


def operand(format, rows, k, seed=0):
    """Scales span 2^16, and one of them is NaN."""
    x = random_operand(format, rows, k, seed=seed)
    x.scales[:] = torch.from_numpy(np.random.default_rng(seed).integers(119, 136, x.scales.shape))
    x.scales[3 + seed, seed % (k // 32)] = 255
    return x


def check_product(out, a, b):
    """The products are exact, and the sums of at most 512 of them are f32."""
    a, b = values_of(a), values_of(b)
    exact, bound = a @ b.T, 2**-21 * (a.abs() @ b.abs().T)
    assert exact.isnan().any()
    assert torch.equal(out.isnan(), exact.isnan())
    assert not ((out - exact).abs() > bound).any()


@tw.kernel
def with_each_format(a, a_scales, b, b_scales, out, *, a_format, a_bits):
    """`b` has a matrix of each format. Unlike a kernel for each pair, five compile quickly."""
    sums = [tw.zeros((32, 32)) for _ in FORMATS]
    for step in range(tw.cdiv(a_scales.shape[1], 4)):
        blocks = slice(step * 4, step * 4 + 4)
        left, left_scales = (
            a[:32, step * 16 * a_bits : (step + 1) * 16 * a_bits],
            a_scales[:32, blocks],
        )
        sums = [
            tw.scaled_dot(
                left,
                b[i, :32, step * 16 * bits : (step + 1) * 16 * bits],
                sums[i],
                a_scales=left_scales,
                b_scales=b_scales[i, :32, blocks],
                a_format=a_format,
                b_format=FORMATS[i],
            )
            for i, bits in enumerate(BITS)
        ]
    for i, total in enumerate(sums):
        out[i, :32, :32] = total


@pytest.mark.parametrize("left", FORMATS)
@pytest.mark.costly("mxfp6_e2m3", "mxfp8_e5m2")
def test_every_pair_of_formats(emulated, left):
    k = 320
    a, rights = operand(left, 29, k), [operand(x, 28, k, 1 + i) for i, x in enumerate(FORMATS)]
    data = torch.stack([torch.nn.functional.pad(x.data, (0, k - x.data.shape[1])) for x in rights])
    scales, out = torch.stack([x.scales for x in rights]), torch.zeros(5, 29, 28)
    with tw.simulate("gfx950"):
        with_each_format(a.data, a.scales, data, scales, out, a_format=left, a_bits=bits_of(left))
    products = re.findall(r"v_mfma_scale_f32_16x16x128.*", emulated[0].assembly)
    assert len({tuple(re.findall(r"(?:cbsz|blgp):\d", x)) for x in products}) == 5
    for result, b in zip(out, rights):
        check_product(result, a, b)


@pytest.mark.parametrize(
    ("left", "right", "tile", "instruction"),
    [
        ("mxfp8_e4m3", "mxfp4", (64, 64, 64), "32x32x64"),
        ("mxfp6_e3m2", "mxfp8_e5m2", (64, 64, 64), "32x32x64"),
        ("mxfp4", "mxfp8_e4m3", (64, 32, 256), "16x16x128"),
    ],
)
def test_the_example_with_each_instruction(emulated, left, right, tile, instruction):
    constants = dict(zip(("BM", "BN", "BK"), tile), a_format=left, b_format=right)
    for steps in (0, 1, 3):
        k = steps * tile[2] + 64
        a, b, out = operand(left, 70, k), operand(right, 36, k, 1), torch.zeros(70, 36)
        with tw.simulate("gfx950"):
            EXAMPLE["scaled_matmul"](a.data, a.scales, b.data, b.scales, out, **constants)
        assert f"v_mfma_scale_f32_{instruction}" in emulated[-1].assembly
        check_product(out, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gfx942_decodes_weights_in_registers(emulated, dtype):
    a, b, out = normal(35, 160, dtype=dtype), operand("mxfp4", 36, 160), torch.zeros(1, 35, 36)
    constants = {"a_format": None, "b_format": "mxfp4", "BM": 32, "BN": 32, "BK": 64}
    with tw.simulate("gfx942"):
        scaled.scaled_gemm(a, 0, b.data, b.scales, out, **constants)
    assert re.search(r"v_mfma_f32_\w+bf16", emulated[0].assembly)
    check_product(out[0], a, b)


@pytest.mark.parametrize("chip", FP8)
def test_fp8_matmul_of_mixed_types(emulated, chip):
    left, right = (getattr(torch, name) for name in FP8[chip])
    a, b = normal(70, 272, dtype=left), normal(136, 272, dtype=right).T
    with tw.simulate(chip):
        out = tw.ops.matmul(a, b, a_scale=0.5)
    assert re.search(r"v_mfma_\w+_(bf8_fp8|f8f6f4)", emulated[0].assembly)
    check_matmul(out, a, b, lambda x: x / 2)


@pytest.mark.parametrize(("chip", "name"), [(chip, x) for chip in FP8 for x in FP8[chip]])
def test_native_fp8_conversions(emulated, chip, name):
    def launch(kernel, *arrays, check):
        kernel(*arrays)
        check(*arrays)

    with tw.simulate(chip):
        check_conversions(launch, getattr(ml_dtypes, name))
    assert re.search(r"v_cvt_\w*pk_(fp8|bf8)_f32", emulated[0].assembly)
    assert re.search(r"v_cvt_\w*f32_(fp8|bf8)", emulated[0].assembly)


def test_experts(monkeypatch):
    monkeypatch.setattr(moe, "tiles_for", lambda *_: {"BM": 32, "BN": 32, "BK": 64})
    ids = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, (40, 3), np.int32))
    a, w = random_operand(torch.bfloat16, 40, 160), random_operand("mxfp4", 3, 40, 160)
    arguments = a, w, ids, normal(40, 3, dtype=torch.float32)
    with tw.simulate("gfx950"):
        check_moe(tw.ops.moe_matmul(*arguments), *arguments)


@pytest.mark.parametrize("target", FP8)
def test_an_integer_is_rounded_to_bf16_once(target):
    with tw.simulate(target):
        check_rounded_once("cpu")
