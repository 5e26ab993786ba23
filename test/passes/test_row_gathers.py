"""Products of rows that a list picks, and addresses that come from lists."""

import pytest
import torch
from accuracy import normal

import tilewright as tw

F16 = torch.float16


def whole_numbers(device, *shape):
    return normal(*shape, dtype=F16, device=device).round()


@tw.kernel
def picked_product(a, b, sources, destinations, out):
    m = tw.grid(tw.cdiv(sources.shape[0], 64)) * 64
    rows, acc = sources[m : m + 64], tw.zeros((64, 64))
    for k in range(0, a.shape[1], 32):
        with tw.schedule(once=True):
            right = b[k : k + 32, :64]
        acc = tw.dot(a[rows, k : k + 32], right, acc)
    out[destinations[m : m + 64], :64] = acc


@pytest.mark.parametrize("aligned", [True, False])
def test_rows_out_of_range_read_zeros_and_are_not_written(device, aligned):
    order = torch.randperm(192, generator=torch.Generator().manual_seed(0)).int().to(device)
    sources, destinations = order % 50, order.flip(0)
    wild = torch.tensor([-1, -(2**31), 2**31 - 1, 192, 2**27])
    sources[:5], sources[5], destinations[70:75] = wild, 50, wild
    width = 56 if aligned else 55
    for k in (8, 200):
        a, b = whole_numbers(device, 50, k - (not aligned)), whole_numbers(device, k, width)
        room = a.new_full((194, width), -99)
        picked_product(a, b, sources, destinations, room[1:-1])

        sums = a.double() @ b[: a.shape[1]].double()
        rows = torch.cat([sums.new_zeros(6, width), sums[sources[6:]]]).to(F16)
        expected, kept = torch.full_like(room, -99), (destinations >= 0) & (destinations < 192)
        expected[1 + destinations[kept]] = rows[kept]
        assert torch.equal(room, expected)


def test_once_reaches_the_copy_and_leaves_the_schedule_to_the_compiler():
    a, b, out = torch.zeros(3, 8, 8, dtype=F16)
    rows = torch.zeros(8, dtype=torch.int32)
    artifact = picked_product.compile(a, b, rows, rows, out, target="sm_90a")
    copies = [line for line in artifact.ir.splitlines() if "tile.copy_in" in line]
    assert {("dims = [-1, 1]" in x, "tile.once" in x) for x in copies} == {
        (True, False),
        (False, True),
    }
    assert "pending = 1" in artifact.ir
    assert not artifact.remarks


@tw.kernel
def product_at_the_largest(a, b, table, out, *, length):
    acc = tw.zeros((128, 64))
    for i in range(0, table.shape[0], length):
        row = tw.max(table[i : i + length])
        acc = tw.dot(a[:128, :64], b[row : row + 64, :64], acc)
    out[:128, :64] = acc


@pytest.mark.parametrize("length", [32, 128])
def test_an_address_that_is_reduced_from_a_list(device, length):
    """In one warp, and across several."""
    a, b = whole_numbers(device, 128, 64), whole_numbers(device, 256, 64)
    table = (whole_numbers(device, 6, length).abs() * 30).int()
    out = torch.empty(128, 64, device=device)
    product_at_the_largest(a, b, table.flatten(), out, length=length)
    assert torch.equal(out, sum(a.float() @ b[i : i + 64].float() for i in table.amax(1)))
