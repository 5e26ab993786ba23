from functools import partial

import numpy as np
import pytest
import torch
from accuracy import check_matmul, normal
from launches import last_launch

import tilewright as tw
from tilewright.dialect.targets import SM_90A
from tilewright.ops.gemm.dense import gemm
from tilewright.ops.gemm.dense_tiles import choose_tiles

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def operands(device, m, n, k, dtype=BF16):
    return normal(m, k, dtype=dtype, device=device), normal(
        k, n, dtype=dtype, device=device, seed=1
    )


def check(a, b, **options):
    result = tw.ops.matmul(a, b, **options)
    check_matmul(result, a, b)
    return result


# Rings have up to four slots of 64 along K, so these make from 0 to stages + 2 iterations.
@pytest.mark.parametrize("k", [0, 8, 64, 72, 128, 192, 256, 320, 328, 384])
@pytest.mark.parametrize("tile", [(128, 256), (128, 128), (64, 128)])
def test_iteration_counts_for_each_tile(device, tile, k):
    a, b = operands(device, tile[0] + 1, tile[1] + (8 if k % 64 else -8), k)  # 4 programs, or 2
    out = a.new_full((a.shape[0], b.shape[1]), torch.nan)
    gemm(a, b, out, BM=tile[0], BN=tile[1], BK=64, epilogue=None)
    check_matmul(out, a, b)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (127, 129, 65), (128, 264, 200), (3, 300, 7)])
def test_sizes_and_types(device, m, n, k, dtype):
    assert check(*operands(device, m, n, k, dtype)).dtype == dtype


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("transposed", ["a", "b", "ab"])
def test_transpositions(device, transposed, dtype):
    pair = zip("ab", operands(device, 136, 120, 200, dtype))
    check(*(x.T.contiguous().T if name in transposed else x for name, x in pair))


def test_more_tile_rows_than_a_band(device):
    check(*operands(device, 64 * 19 + 5, 136, 16))


def test_strides_that_tma_cannot_take(device):
    a, b = operands(device, 200, 281, 161)
    check(a[::2, 1:], b[1:, ::2])
    check(a[:1].expand_as(a), b)


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), ()), ((2, 1), (3,)), ((2, 1, 1, 2), (2, 1, 2))]
)
def test_batches_broadcast(device, left, right):
    a = normal(*left, 40, 72, dtype=BF16, device=device)
    check(a, normal(*right, 72, 24, dtype=BF16, device=device))


def test_an_expanded_batch(device):
    a, b = operands(device, 40, 24, 72)
    check(a.expand(3, -1, -1), b)


@pytest.mark.parametrize("out_dtype", [F32, np.float32, np.dtype("float32"), tw.f32, "f32"])
def test_out_dtype(device, out_dtype):
    a, b = operands(device, 70, 136, 64)
    assert check(a, b, out_dtype=out_dtype).dtype == F32


def test_epilogue(device):
    def gelu(x):
        return 0.5 * x * (1 + tw.erf(x * 2**-0.5))

    a, b = operands(device, 130, 136, 24, F16)
    check_matmul(tw.ops.matmul(a, b, epilogue=gelu), a, b, torch.nn.functional.gelu)
    relu = tw.ops.matmul(a, b, epilogue=lambda x: tw.maximum(x, 0))
    check_matmul(relu, a, b, torch.relu)


@pytest.mark.parametrize(("m", "n"), [(0, 8), (8, 0)])
def test_empty_results(device, m, n):
    assert tw.ops.matmul(*operands(device, m, n, 8)).shape == (m, n)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((4, 5), (6, 4), {}, r"a \(4, 5\) and b \(6, 4\)"),
        ((4,), (4, 4), {}, "they must be"),
        ((2, 4, 4), (3, 4, 4), {}, "do not broadcast"),
        ((4, 4), (4, 4), {"out_dtype": np.int32}, "out_dtype is"),
        ((4, 4), (4, 4), {"epilogue": "relu"}, "must be a function"),
    ],
)
def test_bad_arguments_are_named(a, b, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.matmul(np.zeros(a, np.float32), np.zeros(b, np.float32), **options)


def test_a_long_narrow_matmul_is_split_along_k(device):
    """Whole numbers make every order of the sums exact. The last share is short."""
    a, b = (x.round() for x in operands(device, 60, 120, 3144))
    assert choose_tiles(SM_90A, "bf16", (60, 120), 3144, True)[0]["cluster"] == 2
    assert torch.equal(tw.ops.matmul(a, b, out_dtype=F32).double(), a.double() @ b.double())


@pytest.mark.parametrize("transposed", [False, True])
def test_large_unaligned_operands_are_copied_first(device, transposed, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("tilewright.ops.gemm.dense._LEAST_REUSE", 64)
    a, b = operands(device, *((517, 523, 777) if device == "cuda" else (67, 131, 69)))
    a = a.T.contiguous().T if transposed else a
    check(a, b)
    _, arguments = last_launch("sm_90a", tw.ops.matmul, a.cpu(), b.cpu())
    assert all(max(arguments[name].strides) % 8 == 0 for name in "ab")


@pytest.mark.parametrize(("rows", "transposed"), [(136, False), (72, True), (192, True)])
def test_a_transposed_tile_has_any_height(device, rows, transposed):
    """Its last rows are too few for a piece of the result, or there are none."""
    a, b = operands(device, rows + 9, 264, 136)
    b = b.T.contiguous().T if transposed else b
    out = a.new_full((a.shape[0], b.shape[1]), torch.nan)
    gemm(a, b, out, BM=rows, BN=256, BK=64, epilogue=None, transposed=True)
    check_matmul(out, a, b)


@pytest.mark.parametrize(("dtype", "k"), [(F32, 72), (F16, 69)])
def test_a_transposed_tile_keeps_batches_scales_and_epilogue(device, dtype, k, monkeypatch):
    tiles = {"BM": 136, "BN": 256, "BK": 64, "transposed": True}
    monkeypatch.setattr("tilewright.ops.gemm.dense.choose_tiles", lambda *_: (tiles, 1))
    a, b = normal(2, 140, k, dtype=F16, device=device).round(), operands(device, 1, 264, k, F16)[1]
    b, rows, columns = b.round(), *(torch.arange(n, device=device) % 3.0 for n in (140, 264))

    def epilogue(x):
        return x + tw.arange(x.shape[1]) % 2

    out = tw.ops.matmul(a, b, a_scale=rows, b_scale=columns, out_dtype=dtype, epilogue=epilogue)
    scaled = a.float() @ b.float() * rows[:, None] * columns
    assert torch.equal(out.float(), scaled + torch.arange(264, device=device) % 2)


def test_tiles_of_an_odd_height_fill_the_chip():
    """With 128 rows, 7 x 43 tiles would take three rounds on 132 multiprocessors."""
    tiles, _ = choose_tiles(SM_90A, "bf16", (832, 11008), 4096, True, (True, False))
    assert tiles["transposed"]
    assert tw.cdiv(832, tiles["BM"]) * tw.cdiv(11008, tiles["BN"]) <= 2 * 132


def test_strides_do_not_change_how_k_is_split():
    choose = partial(choose_tiles, SM_90A, "bf16", (250, 248), 8200, True, (True, False))
    assert choose((16, 16)) == choose((16, 128)) == choose((128, 128))


FEW_ROWS = {"BM": 16, "BN": 64, "BK": 128, "transposed": True}


@pytest.mark.costly("float8", "cpu")
@pytest.mark.parametrize("clusters", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn, torch.int8], ids=str)
@pytest.mark.costly("int8-False")
def test_few_rows_are_split_along_k_with_their_scales(device, dtype, clusters, monkeypatch):
    a, b = (x.round() for x in operands(device, 3, 72, 4200))
    rows, columns = (torch.arange(n, device=device) % 3 + 1.0 for n in (3, 72))
    assert choose_tiles(SM_90A, "i8", (3, 72), 4200, True, (True, True))[0]["cluster"] > 1
    if not clusters:
        monkeypatch.setattr("tilewright.ops.gemm.dense.choose_tiles", lambda *_: (FEW_ROWS, 3))
    scales = {"a_scale": rows, "b_scale": columns, "bias": columns}
    out = tw.ops.matmul(a.to(dtype), b.to(dtype), **scales, out_dtype=F32)
    assert torch.equal(out.double(), a.double() @ b.double() * rows[:, None] * columns + columns)
