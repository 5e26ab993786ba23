"""Bytes and packed words whose K is not contiguous are transposed on their way to registers."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw

FP8 = ml_dtypes.float8_e4m3fn


def as_stored(w, k, ns, like):
    return w[k : k + 64, ns]


def widened(w, k, ns, like):
    return w[k : k + 64, ns].astype(like.dtype)


def packed_along_k(w, k, ns, like):
    words = w[k // 8 : k // 8 + 8, ns][:, None, :]
    return (words >> 4 * tw.arange(8)[:, None] & 15).reshape((64, -1)).astype(like.dtype)


def packed_along_n(w, k, ns, like):
    words = w[k : k + 64, ns.start // 8 : ns.start // 8 + 16][:, :, None]
    return (words >> 4 * tw.arange(8) & 15).reshape((64, -1)).astype(like.dtype)


@tw.kernel
def matmul(x, w, bias, out, *, weights, M):
    i, j = tw.grid(tw.cdiv(out.shape[0], M), tw.cdiv(out.shape[1], 128))
    ms, ns = slice(i * M, (i + 1) * M), slice(j * 128, (j + 1) * 128)
    acc = tw.zeros((M, 128), tw.i32 if x.dtype == tw.i8 else tw.f32)
    precision = "tf32" if x.dtype == tw.f32 else "exact"
    for step in range(tw.cdiv(x.shape[1], 64)):
        acc = tw.dot(
            x[ms, step * 64 : (step + 1) * 64],
            weights(w, step * 64, ns, x),
            acc,
            precision=precision,
        )
    out[ms, ns] = acc.astype(tw.f32) + bias[ns]


def stored(codes, weights, dtype):
    shifts = 4 * np.arange(8, dtype=np.uint32)
    if weights is packed_along_k:
        parts = codes.reshape(-1, 8, codes.shape[1]).astype(np.uint32) << shifts[:, None]
        return parts.sum(1, np.uint32).view(np.int32)
    if weights is packed_along_n:
        parts = codes.reshape(len(codes), -1, 8).astype(np.uint32) << shifts
        return parts.sum(2, np.uint32).view(np.int32)
    return (codes - 8).astype(dtype)


@pytest.mark.parametrize(
    ("weights", "x_type", "w_type", "rows", "out_type"),
    [
        (as_stored, np.int8, np.int8, 128, np.float32),
        (as_stored, FP8, FP8, 16, np.float16),
        (as_stored, np.float32, np.float32, 64, np.float32),
        (widened, np.float16, np.int8, 64, np.float16),
        (widened, ml_dtypes.bfloat16, FP8, 16, np.float32),
        (packed_along_k, np.float16, np.int32, 16, np.float16),
        (packed_along_n, np.float16, np.int32, 64, np.float32),
    ],
)
@pytest.mark.costly("cpu")
def test_weights_stored_k_by_n(device, weights, x_type, w_type, rows, out_type):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    x, codes = random.integers(-2, 3, (rows - 3, 144)), random.integers(0, 16, (144, 160))
    bias = np.arange(160, dtype=np.float32)
    arrays = (
        x.astype(x_type),
        stored(codes, weights, w_type),
        bias,
        np.zeros((len(x), 160), out_type),
    )
    *inputs, out = (
        torch.from_numpy(a.view(np.uint8)).to(device).view(getattr(torch, a.dtype.name))
        for a in arrays
    )
    matmul(*inputs, out, weights=weights, M=rows)
    expected = x @ (codes if w_type is np.int32 else codes - 8) + bias
    assert np.array_equal(out.cpu().numpy(), expected)


@tw.kernel
def two_layers(x, w, out, *, precision):
    """Neither `w` can be the operand in registers, so the load role transposes them."""
    n, acc = tw.grid(tw.cdiv(w.shape[1], 64)) * 64, tw.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        hidden = tw.dot(x[:64, k : k + 64], w[k : k + 64, n : n + 64], precision=precision)
        hidden = (hidden > 0).astype(x.dtype)
        acc += tw.dot(hidden, w[k : k + 64, :64], precision=precision).astype(tw.f32)
    out[:64, n : n + 64] = acc


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_threads_transpose_four_rows_at_a_time(dtype):
    random = np.random.default_rng(0)
    x, w = random.integers(-3, 4, (64, 128)), random.integers(-3, 4, (126, 64))
    arrays = x.astype(dtype), w.astype(dtype), np.zeros((64, 64), np.float32)
    precision = "tf32" if dtype is np.float32 else "exact"
    with tw.simulate("sm_90a", emulate=True):
        two_layers(*arrays, precision=precision)
    halves = zip(np.hsplit(x, 2), np.vsplit(np.pad(w, ((0, 2), (0, 0))), 2))
    assert np.array_equal(arrays[2], sum((a @ b > 0) @ b for a, b in halves))
    artifact = two_layers.compile(*arrays, precision=precision, target="sm_90a")
    assert "operand's K must be contiguous in 'w'" in artifact.remarks[0]
    assert not re.search(r"ld\.global\S*\.[bu]8", artifact.code.assembly)


@tw.kernel
def scaled_twice(x, w, out):
    acc = tw.zeros((64, 64))
    for k in range(0, x.shape[1], 64):
        rows = x[:64, k : k + 64].astype(tw.f32)
        scales = tw.max(abs(rows), 1)[:, None]
        acc += ((rows / scales).astype(w.dtype) @ w[:64, k : k + 64].T) * scales
    out[:64, :64] = acc


def test_one_broadcast_does_not_tie_an_operand_to_the_accumulator():
    x, w = np.zeros((64, 64), np.float16), np.zeros((64, 64), FP8)
    text = scaled_twice.compile(x, w, x.copy(), target="sm_90a").ir
    assert not re.search(r"tile.move.* -> tensor<64x64xf8E4M3FN, #tile.shared", text)


@pytest.mark.parametrize(("weights", "x_type"), [(as_stored, np.int8), (widened, np.float16)])
def test_bytes_come_by_tma_and_a_transposing_read(weights, x_type):
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 128, 128))
    arrays = x.astype(x_type), w.astype(np.int8), np.zeros(128, np.float32)
    artifact = matmul.compile(
        *arrays, out := x.astype(np.float16), weights=weights, M=128, target="sm_90a"
    )
    assert not artifact.remarks
    assert "ldmatrix.sync.aligned.m8n8.x4.trans" in artifact.code.assembly
    with tw.simulate("sm_90a", emulate=True):
        matmul(*arrays, out, weights=weights, M=128)
    assert np.array_equal(out, x @ w)
