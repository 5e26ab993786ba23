import itertools

import numpy as np
import pytest
import torch
from ops.mx_codes import ELEMENTS
from ops.mx_reference import (
    check_scaled_matmul,
    from_codes,
    random_operand,
    surrounded,
    values_of,
    with_gpu,
)

import tilewright as tw
from tilewright.dialect.targets import SM_90A
from tilewright.ops.gemm import scaled

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = list(ELEMENTS)


def operands(device, m, n, k, left=BF16, right="mxfp4"):
    a = random_operand(left, m, k, device=device)
    return a, random_operand(right, n, k, device=device, seed=1)


def check(a, b, **options):
    result = tw.ops.scaled_matmul(a, b, **options)
    check_scaled_matmul(result, a, b)
    return result


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("mxfp4", "mxfp8_e4m3", BF16),
        ("mxfp6_e2m3", F16, F16),
        (F32, "mxfp4", F32),
        (F16, BF16, F32),
        with_gpu(BF16, BF16, BF16),
    ],
)
def test_kinds_of_operand(hardware, left, right, result):
    assert check(*operands(hardware, 131, 137, 160, left, right)).dtype == result


@pytest.mark.gpu
@pytest.mark.parametrize(("left", "right"), [*itertools.product([*FORMATS, BF16, F16], FORMATS)])
def test_every_pair(left, right):
    for m in (9, 300):
        check(*operands("cuda", m, 264, 1056, left, right))


@pytest.mark.parametrize("m", [5, with_gpu(260)])
def test_iteration_counts_and_ragged_tiles(device, m):
    for k in (32, 96, 544):
        check(*operands(device, m, 136, k))


def test_few_rows_are_split_along_k(device):
    a, b = operands(device, 5, 136, 2080)
    assert torch.equal(check(a, b), tw.ops.scaled_matmul(a, b))


def test_only_an_idle_chip_is_worth_a_split():
    tile = {"BM": 16, "BN": 128, "BK": 512}
    assert scaled._splits(SM_90A, 5, 136, 2080, **tile) == 2
    assert scaled._splits(SM_90A, 16, 28672, 8192, **tile) == 1


@pytest.mark.parametrize("margin", [1, 16])
def test_bytes_beyond_a_view_are_not_read(hardware, margin):
    a, b = operands(hardware, 5, 70, 96)
    inside = tw.ops.scaled_matmul(surrounded(a, margin), surrounded(b, margin))
    assert torch.equal(inside, check(a, b))


def test_a_nan_scale_spoils_only_its_column(device):
    a, b = operands(device, 5, 136, 96)
    expected = check(a, b)
    b.scales[7, 2], expected[:, 7] = 255, torch.nan
    torch.testing.assert_close(tw.ops.scaled_matmul(a, b), expected, rtol=0, atol=0, equal_nan=True)


def test_scales_at_opposite_ends_of_their_range(hardware):
    a, b = operands(hardware, 131, 40, 64, "mxfp4", "mxfp8_e4m3")
    a.scales[:], b.scales[:] = 3, 250
    check(a, b)


@pytest.mark.parametrize("m", [16, with_gpu(300)])
def test_small_and_large_scales_in_one_row(hardware, m):
    """Hopper has a branch for scales of 128 and more. Each row of `a` picks one element."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (136, 1024))
    scales = random.choice([0, 127, 128, 129, 254], (136, 32))
    scales[:64] = random.choice([0, 127], (64, 32))  # these warps never take the branch
    scales[32:48, 16:], scales[40, 3], scales[70, 31] = 128, 255, 255
    codes[(scales == 254).repeat(32, 1)] &= 0b1011  # 2 * 2^127 would overflow
    b = from_codes(codes, scales, "mxfp4", hardware)
    picks = torch.from_numpy(random.choice(1024, m, replace=False)).to(hardware)
    # Powers of two keep every result a normal number, however the decoded value is held.
    for factor, kept in ((2.0**20, scales < 254), (2.0**-20, scales > 0)):
        a = (torch.eye(1024, device=hardware)[picks] * factor).to(BF16)
        result = tw.ops.scaled_matmul(a, b, out_dtype=F32).double()
        exact = a.double() @ values_of(b).T
        kept = torch.from_numpy(kept.repeat(32, 1)).to(hardware).T[picks] | exact.isnan()
        torch.testing.assert_close(result[kept], exact[kept], rtol=0, atol=0, equal_nan=True)


def test_out_dtype(hardware):
    assert check(*operands(hardware, 5, 40, 64), out_dtype=F32).dtype == F32


def test_numpy_arrays():
    a, b = operands("cpu", 20, 40, 64, F32)
    b_in_numpy = tw.ops.MXTensor(b.data.numpy(), b.scales.numpy(), b.format)
    result = tw.ops.scaled_matmul(a.numpy(), b_in_numpy)
    assert isinstance(result, np.ndarray)
    check_scaled_matmul(torch.from_numpy(result), a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (8, 0, 32), (8, 8, 0)])
def test_empty_axes(hardware, m, n, k):
    a, b = operands(hardware, m, n, k)
    assert torch.equal(tw.ops.scaled_matmul(a, b).double(), values_of(a) @ values_of(b).T)


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (torch.zeros(4, 32), {}, r"a \(4, 32\) and b \(8, 64\)"),
        (torch.zeros(2, 4, 64), {}, r"must be \(M, K\) and \(N, K\)"),
        (torch.zeros(4, 64, dtype=torch.uint8), {}, "a is u8"),
        (torch.zeros(4, 64), {"out_dtype": torch.int32}, "out_dtype is"),
    ],
)
def test_bad_arguments_are_named(a, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.scaled_matmul(a, random_operand("mxfp4", 8, 64), **options)
