"""fp8, bytes and MX formats against ml_dtypes: every code, every scale and every rounding."""

import ml_dtypes
import numpy as np
import pytest
import torch
from ops.mx_codes import ELEMENTS, bits_of
from support.fp8_conversions import CODES, assert_same, check_conversions
from support.wide_integers import check_rounded_once

import tilewright as tw
from tilewright.dialect import interpreter
from tilewright.emulators.simulator import for_interpreter
from tilewright.runtime import simulation
from tilewright.runtime.arrays import describe

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
# The simulator would double the time of the exhaustive tests, to run the same portable decoding.
on_chips = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def launch(device):
    """Runs a kernel on copies of NumPy arrays on the device, and gives them to `check`.

    The simulator sees only what the passes make, so the program as written is interpreted too.
    """

    def run(kernel, *arrays, check, **constants):
        tensors = [
            torch.tensor(x.view(np.uint8), device=device).view(getattr(torch, x.dtype.name))
            for x in arrays
        ]
        kernel(*tensors, **constants)
        check(*(t.view(torch.uint8).cpu().numpy().view(x.dtype) for t, x in zip(tensors, arrays)))
        if device == "cpu" and not simulation.ACTIVE.get():
            module = kernel.specialiser.variant_on(arrays, constants, "cpu").program.module()
            interpreter.run(module, for_interpreter([describe(x) for x in arrays]))
            check(*arrays)

    return run


def packed(codes, format):
    """Each row as one little-endian integer."""
    bits = bits_of(format)
    rows = [sum(code << bits * k for k, code in enumerate(row)) for row in codes.tolist()]
    return np.uint8([list(row.to_bytes(codes.shape[1] * bits // 8, "little")) for row in rows])


def values_of(codes, scales, format):
    factors = np.where(scales == 255, np.nan, 2.0 ** (scales.astype(int) - 127))
    return codes.view(ELEMENTS[format]).astype(np.float64) * factors.repeat(32, axis=1)


@on_chips
@pytest.mark.parametrize("name", FP8)
def test_fp8_widens_exactly_and_narrows_to_the_nearest(launch, name):
    check_conversions(launch, getattr(ml_dtypes, name))


@tw.kernel
def dequantize(data, scales, single, half, *, format, width):
    m = tw.grid(tw.cdiv(data.shape[0], 64)) * 64
    tiles = data[m : m + 64, :width], scales[m : m + 64, :2]
    single[m : m + 64, :64] = tw.dequantize(*tiles, format)
    half[m : m + 64, :64] = tw.dequantize(*tiles, format, tw.bf16)


@on_chips
@pytest.mark.parametrize("format", ELEMENTS)
def test_every_code_with_every_scale(launch, format):
    count = 2 ** bits_of(format)
    each = np.random.default_rng(0).permuted(
        np.tile(np.resize(CODES[:count], max(count, 32)), (256, 1)), axis=1
    )
    codes, scales = each.reshape(-1, 64), CODES.repeat(each.shape[1] // 32).reshape(-1, 2)
    with np.errstate(over="ignore"):
        expected = values_of(codes, scales, format).astype(np.float32)

    def check(data, scales, single, half):
        assert_same(single, expected)
        assert_same(half, expected.astype(ml_dtypes.bfloat16))

    data = packed(codes, format)
    outputs = np.zeros_like(expected), np.zeros(expected.shape, ml_dtypes.bfloat16)
    launch(dequantize, data, scales, *outputs, check=check, format=format, width=data.shape[1])


@tw.kernel
def scaled_product(a, a_scales, b, b_scales, out, *, formats, widths):
    out[:64, :32] = tw.scaled_dot(
        a[:64, : widths[0]],
        b[:32, : widths[1]],
        out[:64, :32],
        a_scales=a_scales[:64, :4] if formats[0] else None,
        b_scales=b_scales[:32, :4],
        a_format=formats[0],
        b_format=formats[1],
    )


@pytest.mark.parametrize("formats", [(None, "mxfp4"), ("mxfp8_e4m3", "mxfp6_e2m3")], ids=str)
def test_scaled_products(launch, formats):
    """The terms are small multiples of 1/32, so their sums are exact in any order."""
    random, arrays, values = np.random.default_rng(1), [], []
    for rows, format in zip((64, 32), formats):
        numbers = random.integers(-4, 5, (rows, 128)) / 2
        scales = random.integers(126, 129, (rows, 4), np.uint8)
        scales[5, 2] = 255
        if format is None:
            arrays += numbers.astype(ml_dtypes.bfloat16), scales
            values.append(numbers)
        else:
            codes = numbers.astype(ELEMENTS[format]).view(np.uint8)
            arrays += packed(codes, format), scales
            values.append(values_of(codes, scales, format))

    def check(*arrays):
        np.testing.assert_array_equal(arrays[-1], 1 + values[0] @ values[1].T)

    out, widths = np.ones((64, 32), np.float32), (arrays[0].shape[1], arrays[2].shape[1])
    launch(scaled_product, *arrays, out, check=check, formats=formats, widths=widths)


@tw.kernel
def product(a, b, out):
    out[:64, :64] = a[:64, :64] @ b[:64, :64].T


def test_fp8_products_mix_the_types_of_a_flavour(launch):
    a, b = np.random.default_rng(2).integers(-4, 5, (2, 64, 64))
    operands = a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2)

    def check(_, __, out):
        np.testing.assert_array_equal(out, a @ b.T)

    launch(product, *operands, np.zeros((64, 64), np.float32), check=check)


@tw.kernel
def move_about(x, moved, counts, sums):
    tile = x[:16, :16]
    for _ in range(x[0, 1].astype(tw.i32) + 3):
        tile = tile.T
    rows = 15 - tw.arange(16)
    moved[rows, :16] = tw.where(tw.arange(16) < 14, tile, 1.5)
    moved[16, :16] = x[rows, 3]
    moved[17, :16] = x[15, 15]
    sums[:256] = counts[:256] + counts[255]
    counts[:256] += 200


def test_fp8_codes_and_unsigned_bytes_are_carried(launch):
    codes, dtype = CODES.reshape(16, 16), ml_dtypes.float8_e5m2
    turned = np.where(np.arange(16) < 14, codes.T, 0x3E)[::-1]

    def check(x, moved, counts, sums):
        expected = np.vstack([turned, codes[::-1, 3], [255] * 16])
        np.testing.assert_array_equal(moved.view(np.uint8), expected)
        np.testing.assert_array_equal(sums, np.arange(256) + 255)
        np.testing.assert_array_equal(counts, (np.arange(256) + 200) % 256)

    others = np.zeros((18, 16), dtype), CODES.copy(), np.zeros(256, np.int32)
    launch(move_about, codes.view(dtype), *others, check=check)


@tw.kernel
def bitcast(x, out, *, shape):
    tile = tw.bitcast(x[: shape[0], : shape[1]], out.dtype)
    out[: tile.shape[0], : tile.shape[1]] = tile


@pytest.mark.parametrize(
    "before, after, shape",
    [
        (np.int8, np.int32, (64, 64)),
        (np.int64, np.uint8, (5, 3)),
        (np.float16, np.int64, (7, 4)),
        (np.float32, ml_dtypes.bfloat16, (1, 37)),
    ],
)
def test_bitcasts_to_other_widths(launch, before, after, shape):
    x = np.random.default_rng(3).integers(-100, 100, shape).astype(before)

    def check(x, out):
        assert out.tobytes() == x.tobytes()

    launch(bitcast, x, np.zeros_like(x.view(after)), check=check, shape=shape)


def test_an_integer_is_rounded_to_bf16_once(device):
    check_rounded_once(device)
