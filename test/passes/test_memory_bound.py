"""Kernels with no dot: their layouts, and the remarks on narrow accesses and staging."""

import math
import re

import pytest
import torch
from support.final_ir import final_ir

import tilewright as tw


def softmax(x, out):
    p, _, total, _ = tw.online_softmax(x[:1, :8192], -math.inf, 0)
    out[0, :8192] = p / total


def gated_halves(x, out):
    rows = x[:16, :256]
    out[:16, :128] = rows[:, :128] * rows[:, 128:]


def column_sums(x, out):
    out[0, :2048] = tw.sum(x[:4, :2048], axis=0)


def products(x, out):
    out[:4, :8] = tw.sum(x[:4, :256][:, None, :] * x[4:12, :256], axis=2)


def plus_transpose(x, out):
    out[:64, :64] = x[:64, :64] + x[:64, 64:128].T


def odd_row(x, out):
    out[1, :4008] = x[0, :4008] * 2


EXPECTED = {
    softmax: lambda x: x[:1].softmax(1),
    gated_halves: lambda x: x[:16, :128] * x[:16, 128:256],
    column_sums: lambda x: x[:4, :2048].sum(0, keepdim=True),
    products: lambda x: x[:4, :256] @ x[4:12, :256].T,
    plus_transpose: lambda x: x[:64, :64] + x[:64, 64:128].T,
    odd_row: lambda x: torch.stack([0 * x[0, :4008], 2 * x[0, :4008]]),
}


def inputs():
    x = torch.randint(-4, 5, (64, 8192), generator=torch.Generator().manual_seed(0)).float()
    return x, torch.zeros_like(x)


@pytest.mark.parametrize("function", EXPECTED)
def test_results(function, device):
    x, out = (each.to(device) for each in inputs())
    tw.kernel(function)(x, out)
    expected = EXPECTED[function](x.cpu())
    rest = 0, 8192 - expected.shape[1], 0, 64 - expected.shape[0]
    torch.testing.assert_close(out.cpu(), torch.nn.functional.pad(expected, rest))


@pytest.mark.parametrize("function", EXPECTED)
def test_loads_are_wide_and_only_a_transpose_is_staged(function):
    kernel, arguments = tw.kernel(function), dict(zip(("x", "out"), inputs()))
    artifact = kernel.compile(**arguments, target="sm_90a")
    assert artifact.shared_bytes <= (16384 if function is plus_transpose else 2048)
    ptx = artifact.code.assembly
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.b32"}
    assert function is products or set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert not artifact.remarks


def offset(x, out, n, *, mended):
    if mended:
        tw.assume(n % 4 == 0)
    out[0, :4096] = x[0, n : n + 4096]


def size(x, out, n, *, mended):
    length = 5120 if mended else 4608
    out[0, :length] = x[0, :length]


def strided(x, out, n, *, mended):
    out[0, :2048] = x[0, :4096].reshape((2048, 2))[:, 0] if mended else x[0, 2 * tw.arange(2048)]


def shifted(x, out, n, *, mended):
    for r in range(n):
        row = x[r, :2048]
        out[r, :1024] = row[:1024] + (x[r, 4:1028] if mended else row[4:1028])


def reshaped(x, out, n, *, mended):
    rows, columns = (32, 64) if mended else (48, 64)
    for r in range(n):
        out[r : r + columns, :rows] = x[r : r + rows, :columns].reshape((columns, rows))


def reduced(x, out, n, *, mended):
    total = tw.zeros((128, 128) if mended else (128,))
    for r in range(n):
        rows = x[r : r + 128, :32].astype(tw.f16)
        squares = tw.abs(rows @ rows.T)
        total += squares if mended else tw.sum(squares, axis=0)
    out[0, :128] = tw.sum(total, axis=0) if mended else total


def transposed(x, out, n, *, mended):
    total = tw.zeros((64, 64))
    for r in range(n):
        rows = x[r : r + 64, :64]
        total += rows if mended else rows + rows.T
    out[:64, :64] = total + total.T if mended else total


def remarks_on(function, x, mended=False):
    return tw.kernel(function).compile(x, inputs()[1], 4, mended=mended, target="sm_90a").remarks


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (offset, "4 bytes at a time, not 16: its offset"),
        (size, "multiple of 1024 elements"),
        (strided, "each element has its own index"),
        (shifted, "every iteration: a slice"),
        (reshaped, "every iteration: a reshape"),
        (reduced, "every iteration: warps share the axis"),
        (transposed, "every iteration: it is used in two layouts"),
    ],
)
def test_a_remark_has_a_remedy_that_works(function, words):
    x = inputs()[0]
    assert any(words in each and each.startswith("line ") for each in remarks_on(function, x))
    assert not remarks_on(function, x, mended=True)


def test_an_offset_that_is_surely_odd_is_not_to_be_promised():
    def shifts(x, out, n, *, mended):
        out[0, :4096] = x[0, 4096 * n - 3 : 4096 * n + 4093]

    assert "its offset is 1 past a multiple of 4" in remarks_on(shifts, inputs()[0])[0]


def test_an_array_that_forces_narrow_loads_is_named():
    x = inputs()[0]
    assert "'x' is not an aligned array" in remarks_on(size, x[:, 1:], mended=True)[0]
    assert "none of its axes is contiguous in 'x'" in remarks_on(size, x.T, mended=True)[0]


@tw.kernel
def bags(table, ids, sums, centred):
    bag = tw.grid(ids.shape[0])
    rows = table[ids[bag, :32], :128].astype(tw.f32)
    sums[bag, :128] = tw.sum(rows, axis=0)
    centred[bag, :32, :128] = rows - tw.max(rows, axis=0)


def test_threads_divide_the_many_results_of_a_reduction(device):
    draw = torch.Generator().manual_seed(0)
    table = torch.randint(-99, 99, (50, 128), generator=draw).half()
    ids = torch.randint(50, (3, 32), generator=draw, dtype=torch.int32)
    sums, centred = torch.empty(3, 128, device=device), torch.empty(3, 32, 128, device=device)
    bags(table.to(device), ids.to(device), sums, centred)
    rows = table[ids].float()
    assert torch.equal(sums.cpu(), rows.sum(1))
    assert torch.equal(centred.cpu(), rows - rows.amax(1, keepdim=True))
    ir = final_ir(bags, table, ids, sums, centred)
    assert 'tensor<8x128xf32, #tile.registers<"8r1, 4w1 32l1">>' in ir
