"""However small integers are unpacked, they become the floats that PyTorch gives."""

import pytest
import torch

import tilewright as tw

ROWS, WORDS = 16, 32


def spread(w, shifts, mask):
    return (w[:, :, None] >> shifts & mask).reshape((ROWS, -1))


def by_shift_pairs(w, n):
    return (w[:, :, None] << 28 - 4 * n(8) >> 28).reshape((ROWS, -1))


# The words' type, and their codes, from the words as i32 (or as i8), zero points and `arange`.
FORMS = {
    "u4": (torch.int32, lambda w, z, n: spread(w, 4 * n(8), 15)),
    "u2 high first": (torch.int16, lambda w, z, n: spread(w, 14 - 2 * n(8), 3)),
    "u3 across bytes": (torch.int32, lambda w, z, n: spread(w, 3 * n(8) + 5, 7)),
    "u8 across bytes": (torch.int32, lambda w, z, n: spread(w, 4 * n(4), 255)),
    "past the word": (torch.int32, lambda w, z, n: spread(w, 8 * n(4) + 6, 15)),
    "past the byte": (torch.int8, lambda w, z, n: spread(w, 6 * n(2), 15)),
    "i4 by shifts": (torch.int32, lambda w, z, n: by_shift_pairs(w, n)),
    "i4 by xor": (torch.uint8, lambda w, z, n: (spread(w, 4 * n(2), 15) ^ 8) - 8),
    "high nibble": (torch.uint8, lambda w, z, n: w >> 4),
    "signed high nibble": (torch.int8, lambda w, z, n: w >> 4),
    "small zero point": (torch.int32, lambda w, z, n: spread(w, 4 * n(8), 15) - (z & 15)[:, None]),
    "byte zero point": (torch.uint8, lambda w, z, n: w - z[:, None]),
    "far constant": (torch.uint8, lambda w, z, n: (w & 15) - 201),
    "wraps": (torch.int8, lambda w, z, n: w - 100),
    "i8": (torch.int8, lambda w, z, n: w),
    "u8": (torch.uint8, lambda w, z, n: w),
    "rounded": (torch.int32, lambda w, z, n: w >> 16),
}


@tw.kernel
def convert(words, zeros, outs, *, names):
    for name, w, out in zip(names, words, outs):
        codes = FORMS[name][1](w[:ROWS, :WORDS], zeros[:ROWS], tw.arange)
        out[:ROWS, : codes.shape[1]] = codes.astype(out.dtype)


def random_words(dtype, *shape):
    """Every byte is among them."""
    count = torch.Size(shape).numel() * dtype.itemsize
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order.to(torch.uint8).view(dtype).reshape(shape)


def arange(count):
    return torch.arange(count, dtype=torch.int32)


def check_forms(dtype, device, names=tuple(FORMS)):
    words = [random_words(FORMS[name][0], ROWS, WORDS) for name in names]
    zeros = random_words(torch.uint8, 256)[:ROWS]
    wanted = [
        FORMS[name][1](w.int() if w.dtype == torch.uint8 else w, zeros.int(), arange)
        for name, w in zip(names, words)
    ]
    outs = [torch.ones(x.shape, dtype=dtype, device=device) for x in wanted]
    convert([w.to(device) for w in words], zeros.to(device), outs, names=names)
    for name, got, codes in zip(names, outs, wanted):
        assert torch.equal(got.cpu().view(torch.uint8), codes.to(dtype).view(torch.uint8)), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.costly("cpu-torch.float")
def test_every_bit_is_that_of_a_plain_conversion(dtype, device):
    check_forms(dtype, device)


def test_the_permutes_in_the_emulator():
    with tw.simulate("gfx950"):
        check_forms(torch.float16, "cpu")


@tw.kernel
def packed_product(w, x, out):
    codes = (w[:64, :8][:, :, None] >> 4 * tw.arange(8) & 15).reshape((64, 64))
    out[:64, :16] = (codes - 8).astype(x.dtype) @ x[:64, :16]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_lanes_that_share_a_word(dtype, device):
    w, x = random_words(torch.int32, 64, 8), (random_words(torch.int8, 64, 16) % 5).to(dtype)
    out = torch.zeros(64, 16, device=device)
    packed_product(w.to(device), x.to(device), out)
    codes = (w[:, :, None] >> 4 * torch.arange(8) & 15).reshape(64, 64) - 8
    assert torch.equal(out.cpu(), codes.float() @ x.float())


@tw.kernel
def less_zero_points(w, zeros, out, *, mask):
    for r in range(w.shape[0]):
        out[r, :64] = (w[r, :64] - (zeros[r] & mask)).astype(tw.bf16)


@pytest.mark.parametrize("mask", [-1, 15])
def test_an_unknown_range_leaves_a_remark(mask):
    arrays = (torch.zeros(4, 64, dtype=x) for x in (torch.uint8, torch.int32, torch.bfloat16))
    w, zeros, out = arrays
    remarks = less_zero_points.compile(w, zeros[0], out, mask=mask, target="sm_90a").remarks
    assert any("may exceed 2^24" in x for x in remarks) == (mask == -1)
