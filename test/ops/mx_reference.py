"""MX tensors made and read by ml_dtypes and NumPy alone, and checks of their products."""

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import assert_accurate, assert_rows_accurate, normal
from ops.mx_codes import ELEMENTS, bits_of, packed

import tilewright as tw


def with_gpu(*case):
    """A case that is left to machines with a GPU, since each variant takes a second to compile."""
    return pytest.param(*case, marks=pytest.mark.gpu)


def codes_of(x):
    bits = np.unpackbits(x.data.cpu().numpy(), axis=-1, bitorder="little")
    bits = bits.reshape(*x.shape, bits_of(x.format))
    return np.packbits(bits, axis=-1, bitorder="little")[..., 0]


def from_codes(codes, scales, format, device="cpu"):
    arrays = packed(np.uint8(codes), format), np.uint8(scales)
    return tw.ops.MXTensor(*(torch.from_numpy(x).to(device) for x in arrays), format)


def values_of(x):
    """An MXTensor or a float tensor, as float64."""
    if isinstance(x, torch.Tensor):
        return x.double()
    elements = codes_of(x).view(ELEMENTS[x.format]).astype(np.float64)
    scales = x.scales.cpu().numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    return torch.from_numpy(elements * scales.repeat(32, -1)).to(x.data.device)


def random_operand(kind, *shape, device="cpu", seed=0):
    """`kind` is an MX format or a PyTorch dtype."""
    if kind not in ELEMENTS:
        return normal(*shape, dtype=kind, device=device, seed=seed)
    random = np.random.default_rng(seed)
    codes = random.standard_normal(shape, np.float32).astype(ELEMENTS[kind]).view(np.uint8)
    scales = random.integers(122, 129, (*shape[:-1], shape[-1] // 32))
    return from_codes(codes, scales, kind, device)


def surrounded(x, margin):
    """The same values as a view, with bytes of 0xFF before and after its rows and columns."""
    if isinstance(x, tw.ops.MXTensor):
        return tw.ops.MXTensor(surrounded(x.data, margin), surrounded(x.scales, margin), x.format)
    *leading, rows, columns = x.shape
    whole = x.new_empty((*leading, rows + 2, columns + 2 * margin))
    whole.view(torch.uint8).fill_(0xFF)
    return whole[..., 1:-1, margin:-margin].copy_(x)


def check(result, exact, plain):
    plain = plain.to(result.dtype)
    assert_accurate(result, exact, plain)
    assert_rows_accurate(result, exact, plain)


def check_scaled_matmul(result, a, b):
    a, b = values_of(a), values_of(b)
    check(result, a @ b.T, a.float() @ b.float().T)


def check_moe(result, a, w, ids, weights=None):
    a, w = values_of(a), values_of(w)
    rows = a if a.ndim == 3 else a[:, None].expand(-1, ids.shape[1], -1)

    def product(dtype):
        out = rows.new_zeros((*ids.shape, w.shape[1]), dtype=dtype)
        for expert, matrix in enumerate(w):
            chosen = ids == expert
            out[chosen] = rows[chosen].to(dtype) @ matrix.to(dtype).T
            if weights is not None:
                out[chosen] *= weights[chosen][:, None]
        return out

    check(result, product(torch.float64), product(torch.float32))
    assert not result[(ids < 0) | (ids >= len(w))].any()
