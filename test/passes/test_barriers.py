"""Accesses that cannot meet get no barrier, and those that can keep theirs."""

import pytest
import torch
from support.final_ir import final_ir

import tilewright as tw

N = 1024


@tw.kernel
def add_along(x, out, starts, *, STEP):
    """Windows that overlap give each element to another thread."""
    for k in range(starts[0], 3 * N, STEP):
        out[k : k + N] += x[:N]


@tw.kernel
def two_stores(x, out, starts, *, STEP):
    k = starts[0]
    out[k : k + N], out[k + STEP : k + STEP + N] = x[:N], x[:N] + 1


def expected(kernel, x, step):
    out = torch.zeros(6 * N)
    if kernel is two_stores:
        out[5 : 5 + N], out[5 + step : 5 + step + N] = x, x + 1
    for k in range(5, 3 * N, step) if kernel is add_along else ():
        out[k : k + N] += x
    return out


@pytest.mark.costly("cpu-512", "cpu-1024", "cpu-2048")  # a CPU has no barriers
@pytest.mark.parametrize("kernel", [add_along, two_stores], ids=["loop", "pair"])
@pytest.mark.parametrize("step", [N // 2, N - 1, N, 2 * N])
def test_only_windows_that_overlap_get_a_barrier(kernel, step, device):
    x, starts = torch.arange(N, dtype=torch.float32), torch.tensor([5], dtype=torch.int32)
    arguments = [each.to(device) for each in (x, torch.zeros(6 * N), starts)]
    kernel(*arguments, STEP=step)
    assert torch.equal(arguments[1].cpu(), expected(kernel, x, step))
    text = final_ir(kernel, *arguments, STEP=step)
    assert ("tile.barrier" in text) == (step < N)


@tw.kernel
def moments(x, out):
    for r in range(x.shape[0]):
        row = x[r, :N]
        total, top = tw.sum(row), tw.max(row)
        out[r, :N] = row + total + tw.sum(row - top)


def test_three_reductions_take_two_barriers(device):
    x = torch.randint(-9, 9, (5, N), generator=torch.Generator().manual_seed(0)).float()
    out = torch.zeros(5, N, device=device)
    moments(x.to(device), out)
    wanted = x + x.sum(1, True) + (x - x.amax(1, True)).sum(1, True)
    assert torch.equal(out.cpu(), wanted)
    assert final_ir(moments, x, out).count("tile.barrier") == 2


def test_lanes_that_trade_what_they_store_meet_before_they_load_it_again():
    @tw.kernel
    def kernel(a, out):
        for i in range(3):
            out[:64, :64] += a[i : i + 64, :64] @ a[:64, :64]

    a = torch.randint(-2, 3, (72, 64), generator=torch.Generator().manual_seed(0)).half()
    with tw.simulate("sm_90a", emulate=True):  # the simulator takes a warp's lanes to be in step
        kernel(a, out := torch.zeros(64, 64, dtype=a.dtype))
    assert torch.equal(out.float(), (a[:64] + a[1:65] + a[2:66]).float() @ a[:64].float())
    assert '"quads"' in final_ir(kernel, a, out)
