"""Loops with `break` or `while` are pipelined, and leave cleanly. Whole numbers keep sums exact."""

import re

import numpy as np
import pytest
import torch

import tilewright as tw

STEPS = 6


def listed(a, b, table, limit, acc):
    for i in range(table.shape[0]):
        k = table[i]
        if k < 0 or i == limit:
            acc -= 1
            break
        acc += a[:128, k * 64 : k * 64 + 64] @ b[k * 64 : k * 64 + 64, :64]
    return acc


def counted(a, b, table, limit, acc):
    k = 0
    while k < limit * 64:
        if table[k // 64] < 0:
            break
        acc += a[:128, k : k + 64] @ b[k : k + 64, :64]
        k += 64
    return acc + k


def converging(a, b, table, limit, acc):
    k = 0
    while acc[0, 0] < 64 * limit and k < a.shape[1]:
        acc += a[:128, k : k + 64] @ b[k : k + 64, :64]
        k += 64
    return acc + k


def in_the_middle(a, b, table, limit, acc):
    last = -1
    for i in range(STEPS):
        first = a[:128, i * 64 : i * 64 + 64]
        if acc[0, 0] >= 64 * limit:
            break
        acc += first @ b[i * 64 : i * 64 + 64, :64]
        last = i
    else:
        acc *= 2
    return acc + last


LOOPS = [listed, counted, converging, in_the_middle]


@tw.kernel
def twice(a, b, table, out, limit, *, loop):
    """Programs share their block's rings, so each must leave them empty."""
    p = tw.grid(out.shape[0])
    out[p, :128, :64] = loop(a, b, table, limit + p, tw.zeros((128, 64)))


def operands():
    a, b = np.random.default_rng(0).integers(-1, 2, (2, 128, 64 * STEPS)).astype(np.float16)
    a[0], b[0] = 1, 1  # each step adds 64 to the first sum
    return a, b[:64].T.copy(), np.int32([3, 0, 5, 1, -1, 2])


def check(loop, device, limits):
    a, b, table = arrays = operands()
    for limit in limits:
        out = torch.zeros(3, 128, 64, device=device)
        twice(*(torch.tensor(x, device=device) for x in arrays), out, limit, loop=loop)
        for p, result in enumerate(out.cpu()):
            zeros = np.zeros((128, 64), np.float32)
            np.testing.assert_array_equal(result, loop(a, b, table, limit + p, zeros))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.costly("cpu-counted", "cpu-listed")
def test_every_count_of_iterations(device, loop):
    check(loop, device, [0, 3, 6])


@pytest.mark.costly("gfx", "listed", "counted")
@pytest.mark.parametrize("target", ["sm_80", "gfx950", "gfx942"])
@pytest.mark.parametrize("loop", LOOPS)
def test_with_other_copy_engines(loop, target):
    with tw.simulate(target):
        check(loop, "cpu", [0, 4])


@pytest.mark.parametrize("loop", LOOPS)
def test_the_loads_run_ahead(loop):
    out = np.zeros((3, 128, 64), np.float32)
    artifact = twice.compile(*operands(), out, 0, loop=loop, target="sm_90a")
    assert not [x for x in artifact.remarks if "wait" in x or "ptxas" in x]
    assert [int(x) > 1 for x in re.findall(r"depth = (\d+)", artifact.ir)] == [True, True]
    assert ("tile.in_role" in artifact.ir) == (loop in (listed, counted))
    steady = re.search(r"scf.for(?:(?!scf.for).)*dot_issue.*?tile.steady", artifact.ir, re.DOTALL)
    assert ("copy_in" in steady[0]) == (loop not in (listed, counted))


@tw.kernel
def rows_until(x, starts, out, limit):
    """Past the break, the promise is false and the divisor zero."""
    total = tw.zeros(4096)
    for i in range(starts.shape[0]):
        if tw.max(total) >= limit:
            break
        start = starts[i]
        tw.assume(start % 4 == 0)
        total += x[6 // (3 - i), start : start + 4096]
    out[:4096] = total


def test_fetching_past_the_break_is_harmless(device):
    x, out = torch.arange(7 * 4104.0).reshape(7, 4104), torch.zeros(4096, device=device)
    starts = torch.tensor([4, 8, 0, 3, 1], dtype=torch.int32, device=device)
    expected = x[2, 4:4100] + x[3, 8:] + x[6, :4096]
    rows_until(x.to(device), starts, out, expected.max().item())
    assert torch.equal(out.cpu(), expected)


@tw.kernel
def queued(a, b, taken, out):
    """Programs take tiles from a queue, until none is left."""
    tw.grid(2)
    tile = tw.atomic_add(taken, 0, 1)
    while tile < out.shape[0]:
        acc = tw.zeros((128, 64))
        for k in range(0, 64 * tile, 64):
            acc += a[:128, k : k + 64] @ b[k : k + 64, :64]
        out[tile, :128, :64] = acc
        tile = tw.atomic_add(taken, 0, 1)


def test_a_queue_of_work(device):
    a, b, _ = (torch.tensor(x) for x in operands())
    out = torch.ones(5, 128, 64, device=device)
    queued(a.to(device), b.to(device), out.new_zeros(1, dtype=torch.int32), out)
    expected = [a[:, : 64 * n].float() @ b[: 64 * n].float() for n in range(5)]
    assert torch.equal(out.cpu(), torch.stack(expected))


@tw.kernel
def either(a, b, c, out, first):
    acc, source, other = tw.zeros((128, 64)), b if first else c, c if first else b
    for k in range(0, source.shape[0], 64):
        acc += a[:128, k : k + 64] @ source[k : k + 64, :64]
        source, other = other, source
    out[:128, :64] = acc


def test_a_loop_chooses_between_arrays(device):
    a, b, _ = (torch.tensor(x) for x in operands())
    c, out = -b[:200], torch.zeros(128, 64, device=device)
    either(a.to(device), b.to(device), c.to(device), out, False)
    mixed = torch.cat([c[:64], b[64:128], c[128:192], b[192:256]])
    assert torch.equal(out.cpu(), a[:, :256].float() @ mixed.float())


def test_a_loop_that_stops_on_tiles_has_no_schedule_by_hand():
    @tw.kernel
    def kernel(x, out):
        total = tw.zeros(256)
        for i in range(8):
            with tw.schedule(stage=0):
                row = x[i, :256]
            with tw.schedule(stage=1):
                total += row
            if tw.max(total) > 0:
                break
        out[:256] = total

    with pytest.raises(tw.Error, match="has no schedule by hand"):
        kernel.compile(torch.zeros(8, 256), torch.zeros(256), target="sm_90a")


@pytest.mark.parametrize("schedule", [{"stagger": "turns"}, {"split": 2}], ids=str)
def test_a_loop_that_stops_on_scalars_takes_any_schedule(schedule):
    @tw.kernel
    def kernel(a, b, out, limit):
        acc = tw.zeros((128, 64))
        for k in tw.range(0, 64 * STEPS, 64, **schedule):
            if k > limit:
                break
            acc += a[:128, k : k + 64] @ b[k : k + 64, :64]
        out[tw.grid(2), :128, :64] = acc

    (a, b, _), out = operands(), np.zeros((2, 128, 64), np.float32)
    with tw.simulate("sm_90a"):
        kernel(a, b, out, 128)
    np.testing.assert_array_equal(out, [np.float32(a[:, :192]) @ b[:192]] * 2)
