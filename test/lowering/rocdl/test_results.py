"""The library's kernels, as final assembly in the emulator, which also reports any race."""

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import check_attention, check_matmul, normal
from support.emulations import emulations

import tilewright as tw
from tilewright.dialect.targets import gpu_target
from tilewright.ops.gemm import dense

BF16 = torch.bfloat16


@pytest.fixture(params=["gfx942", "gfx950"], autouse=True)
def chip(request):
    with tw.simulate(request.param):
        yield request.param


def attend(queries, keys, size=128, heads=1, dtype=BF16, splits=1, **options):
    """Splits would leave each program too few keys to fill its pipeline."""
    shapes = (queries, heads, size), (keys, 1, size), (keys, 1, size)
    q, k, v = (normal(1, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    found = tw.ops.attention(q, k, v, return_lse=True, splits=splits, **options)
    check_attention(found, q, k, v, **options)


@pytest.mark.costly("gfx942")
def test_attention_for_each_trip_count():
    """Tiles have 64 keys and the deepest pipeline four stages: from 0 to stages + 2 trips."""
    for keys in (1, 64, 127, 129, 256, 300, 383):
        attend(3, keys, causal=True)
    attend(257, 1, causal=True)  # the first program sees no key


@pytest.mark.parametrize("chip", ["gfx950"], indirect=True)
def test_a_decode_step_with_split_keys(chip):
    attend(1, 330, 16, heads=4, splits=2)


@pytest.mark.costly("gfx942")
def test_attention_with_several_programs_to_a_block():
    attend(257, 400, heads=2, causal=True)


@pytest.mark.costly("gfx950")
def test_attention_in_f16():
    attend(70, 330, 40, dtype=torch.float16)


@pytest.mark.parametrize("chip", ["gfx942"], indirect=True)
def test_attention_in_f32(chip):
    """Both chips run the same multiply-adds, and this one has less LDS for them."""
    attend(70, 330, 16, dtype=torch.float32)


@pytest.mark.costly("gfx942")
def test_attention_with_keys_and_values_on_different_routes():
    q, k, v = (normal(1, length, 1, 64, dtype=BF16, seed=length) for length in (20, 330, 331))
    unaligned = v.flatten()[1:-63].view_as(k)
    check_attention(tw.ops.attention(q, k, unaligned, return_lse=True, splits=1), q, k, unaligned)


@pytest.mark.costly("gfx942")
def test_matmul_for_each_trip_count(chip):
    tiles = dense.choose_tiles(gpu_target(chip), "bf16", (2**16, 2**16), 2**16, False)[0]
    for k in (8, 64, 72, 192, 256, 264):
        a, b = normal(193, k, dtype=BF16), normal(k, 200, dtype=BF16, seed=1)
        out = a.new_full((193, 200), torch.nan)
        dense.gemm(a, b, out, **tiles, epilogue=None)
        check_matmul(out, a, b)


def test_matmul_with_both_operands_transposed():
    a, b = normal(200, 72, dtype=torch.float16).T, normal(40, 200, dtype=torch.float16).T
    check_matmul(tw.ops.matmul(a, b), a, b)


@tw.kernel
def small_product(a, b, out, row, depth):
    batch, acc = tw.grid(a.shape[0]), tw.zeros((32, 32))
    for k in range(depth * 8, a.shape[2], 32):
        acc += a[batch, row : row + 32, k : k + 32] @ b[k : k + 32, :32]
    out[batch, row : row + 32, :32] = acc


def whole_numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(ml_dtypes.bfloat16)


def check_small_product(a, row=0, depth=0):
    b, room = whole_numbers(a.shape[2], 24), np.zeros((a.shape[0], 96, 24), np.float32)
    small_product(a, b, room[:, 32 : 32 + a.shape[1]], row, depth)
    expected, rows = np.zeros_like(room), slice(max(row, 0), row + 32)
    expected[:, 32 : 32 + a.shape[1]][:, rows] = (a.astype("f") @ b.astype("f"))[:, rows]
    np.testing.assert_array_equal(room, expected)


def test_tiles_that_hang_over_any_edge():
    for row, depth in [(0, 0), (-5, -1), (9, -6), (-31, 0)]:
        check_small_product(whole_numbers(1, 20, 72), row, depth)
    check_small_product(whole_numbers(1, 1, 72))


def test_no_trips_and_unaligned_rows():
    check_small_product(whole_numbers(2, 20, 0))
    check_small_product(whole_numbers(2, 20, 77))


@pytest.mark.parametrize(
    "strides", [(2**31 + 64, 64), (64, 2**30 + 8), (1024, 8)], ids=["batch", "rows", "overlapping"]
)
def test_strides_past_4_gib_and_rows_that_overlap(strides):
    pool = np.zeros(2**31 + 1024, ml_dtypes.bfloat16)  # only the pages that are touched exist
    a = np.lib.stride_tricks.as_strided(pool, (2, 3, 64), (*(2 * x for x in strides), 2))
    a[...] = whole_numbers(2, 3, 64)
    check_small_product(a)


@tw.kernel
def by_hand(a, b, out):
    acc = tw.zeros((256, 128))
    for k in tw.range(0, a.shape[1], 64, stagger="skew", phases=(0, 2)):
        with tw.schedule(stage=0, order=0, depth=3):
            left, right = a[:256, k : k + 64], b[k : k + 64, :128]
        with tw.schedule(stage=1, order=2):
            acc = tw.dot(left, right, acc)
    out[:256, :128] = acc


def test_a_skew_by_hand(chip):
    a, b = normal(250, 200, dtype=BF16), normal(200, 120, dtype=BF16, seed=1)
    out, kernel = a.new_empty(250, 120), by_hand.with_options(warps=8)
    if chip == "gfx942":
        with pytest.raises(tw.Error, match="does not go through a ring"):
            kernel(a, b, out)
    else:
        kernel(a, b, out)
        check_matmul(out, a, b)


@tw.kernel
def turn_repeatedly(x, out, times):
    tile = x[:64, :64]
    for _ in range(times):
        tile = tile.T
    out[:64, :64] = tile @ tile


def test_a_barrier_at_the_head_of_a_loop_waits_for_the_last_trip():
    x, out = whole_numbers(64, 64), np.zeros((64, 64), np.float32)
    turn_repeatedly(x, out, 3)
    np.testing.assert_array_equal(out, x.T.astype("f") @ x.T.astype("f"))


@tw.kernel
def column_and_row(a, b, out):
    left, right = a[:64, :39], b[:45, :39].T
    out[:64, :45] = (left @ right[:, 1])[:, None] + left[0] @ right


@pytest.mark.parametrize("chip", ["gfx950"], indirect=True)
def test_no_thread_holds_a_whole_matrix_for_the_sake_of_its_column(chip):
    """It took 768 loads of a byte, and LLVM most of a minute."""
    a, b = (whole_numbers(n, 39).astype(np.int8) for n in (64, 45))
    with emulations() as runs:
        column_and_row(a, b, out := np.zeros((64, 45), np.int32))
    products = a.astype(int) @ b.T
    np.testing.assert_array_equal(out, products[:, 1:2] + products[0])
    assert runs[0].assembly.count("_load_") < 256


@tw.kernel
def mirror(x, out):
    out[:64, :64] = x[:64, :64].T


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int16, np.int64])
def test_each_width_of_element(dtype):
    x, out = whole_numbers(48, 48).astype(dtype), np.zeros((48, 48), dtype)
    mirror(x, out)
    np.testing.assert_array_equal(out, x.T)
