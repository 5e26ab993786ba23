import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import normal
from numpy.testing import assert_array_equal
from ops.mx_codes import ELEMENTS, bits_of
from ops.mx_reference import codes_of, from_codes, random_operand, surrounded, values_of, with_gpu

import tilewright as tw


def hard_blocks(format):
    """Every value and every tie with its neighbours, at all sizes of scale, and random bits."""
    random = np.random.default_rng(0)
    values = np.arange(2 ** bits_of(format), dtype=np.uint8).view(ELEMENTS[format])
    values = np.unique(np.float32(values)[np.isfinite(np.float32(values))])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    ties = np.insert(np.resize(points, (len(points) // 31 + 1, 31)), 0, values[-1], axis=1)
    sizes = 2.0 ** np.arange(-152, 128)[:, None]
    spread = np.float32(random.uniform(-1.99, 1.99, (len(sizes), 32)) * sizes)
    bits = random.integers(0, 0x7F800000, (8, 32), np.int32).view(np.float32)
    ends = np.float32([[0], [-0.0], [2**-149], [np.finfo(np.float32).max]]).repeat(32, 1)
    return np.concatenate([ties, spread, bits, ends])


def expected(x, format, rounding):
    """The codes and scales of rows of 32 finite numbers, by ml_dtypes."""
    info, x = ml_dtypes.finfo(ELEMENTS[format]), np.float64(x)
    limit, largest = float(info.max), np.maximum(abs(x).max(-1, keepdims=True), 2.0**-200)
    floor = np.floor(np.log2(largest)) - np.floor(np.log2(limit))
    exponent = np.maximum(floor if rounding == "floor" else np.ceil(np.log2(largest / limit)), -127)
    codes = np.clip(x / 2**exponent, -limit, limit).astype(ELEMENTS[format]).view(np.uint8)
    return codes, exponent + 127


def check_quantized(x, format, rounding="floor"):
    result = tw.ops.quantize_mx(x, format, rounding=rounding)
    codes, scales = expected(x.double().cpu().numpy().reshape(-1, 32), format, rounding)
    assert result.shape == x.shape
    assert_array_equal(result.scales.cpu().numpy().reshape(-1, 1), scales)
    assert_array_equal(codes_of(result).reshape(-1, 32), codes)


@pytest.mark.parametrize("format", ELEMENTS)
def test_every_code_decodes_as_ml_dtypes_says(hardware, format):
    codes = np.arange(256)[None].repeat(256, 0) % 2 ** bits_of(format)
    x = from_codes(codes, np.arange(256)[:, None].repeat(8, 1), format, hardware)
    assert_array_equal(x.dequantize().cpu(), values_of(x).float().cpu())


@pytest.mark.parametrize("format", ELEMENTS)
def test_quantisation_agrees_with_gfloat(format):
    gfloat, formats = map(pytest.importorskip, ("gfloat", "gfloat.formats"))
    info = getattr(formats, "format_info_" + format.replace("mxfp4", "mxfp4_e2m1"))
    x = hard_blocks(format)
    theirs = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in np.float64(x)]
    assert_array_equal(values_of(tw.ops.quantize_mx(torch.from_numpy(x), format)), theirs)


@pytest.mark.parametrize(
    ("format", "rounding"),
    [
        *((format, "floor") for format in ELEMENTS),
        *((format, "rceil") for format in ("mxfp4", "mxfp8_e4m3")),
        *(with_gpu(format, "rceil") for format in ("mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e5m2")),
    ],
)
def test_ties_denormals_and_the_ends_of_the_range(hardware, format, rounding):
    check_quantized(torch.from_numpy(hard_blocks(format)).to(hardware), format, rounding)


@pytest.mark.parametrize("format", ["mxfp4", with_gpu("mxfp6_e3m2")])
def test_every_finite_bf16(device, format):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    check_quantized(x[x.isfinite()].reshape(-1, 480).to(device), format)


def test_known_bytes():
    x = np.zeros((2, 32), np.float32)
    x[0, :4], x[1, :2] = (0.5, 1, 6, -6), (7, 1)
    floor = tw.ops.quantize_mx(x, "mxfp4")
    assert (floor.scales[0, 0], *floor.data[0, :3]) == (127, 0x21, 0xF7, 0)
    assert list(floor.dequantize()[1, :2]) == [6, 1]
    assert list(tw.ops.quantize_mx(x, "mxfp4", rounding="rceil").dequantize()[1, :2]) == [8, 1]


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2"])
def test_infinity_or_nan_makes_only_its_block_nan(hardware, format):
    x = torch.ones(3, 96, device=hardware)
    x[:, 40] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    result = tw.ops.quantize_mx(x, format).dequantize()
    x[:, 32:64] = torch.nan
    assert_array_equal(result.cpu(), x.cpu())


def test_leading_axes_and_strides(hardware):
    x = normal(3, 5, 7, 288, dtype=torch.float32, device=hardware)
    views = x, x[0, 0, 0], x[:, 1:, :, 1:257], x.mT.contiguous().mT
    for view in (*views, x[:0], x[..., :0]):
        check_quantized(view, "mxfp4")


def test_views_and_gpt_oss_blocks_are_taken_as_they_are(hardware):
    x = random_operand("mxfp4", 3, 70, 160, device=hardware)
    blocks = tw.ops.MXTensor(x.data.reshape(3, 70, 5, 16), x.scales, "mxfp4")
    assert blocks.shape == (3, 70, 160)
    for each in (blocks, surrounded(x, 3)):
        assert torch.equal(each.dequantize(), values_of(x).float())


def zeros(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((zeros(4, 32), zeros(4, 2), "fp4"), "unknown MX format 'fp4'"),
        ((zeros(4, 24), zeros(4, 2), "mxfp4"), "K is 48; K must be a multiple of 32"),
        ((zeros(4, 32), zeros(2, 4), "mxfp4"), r"shape \(2, 4\).* scales of shape \(4, 2\)"),
        ((zeros(4, 32), zeros(4, 2, dtype=np.float32), "mxfp4"), "scales is f32"),
        ((zeros(4, 2, 32)[..., :16], zeros(4, 2), "mxfp4"), "gaps"),
        (([0], zeros(1), "mxfp4"), "is a list"),
    ],
)
def test_bad_tensors_are_named(arguments, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.MXTensor(*arguments)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (zeros(4, 40, dtype=np.float32), {}, "multiple of 32; pad the last axis from 40 to 64"),
        (zeros(4, 32), {}, "x is u8"),
        (zeros(4, 32, dtype=np.float32), {"format": "mxint8"}, "unknown MX format"),
        (zeros(4, 32, dtype=np.float32), {"rounding": "even"}, "unknown rounding 'even'"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.quantize_mx(x, **{"format": "mxfp4"} | options)
