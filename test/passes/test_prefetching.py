"""Loops fetch their loads ahead, or say why not, with a remedy that works."""

import re

import numpy as np
import pytest
import torch

import tilewright as tw

TARGETS = ["sm_90a", "sm_80", "gfx950"]


@tw.kernel
def weighted_rows(x, weights, out, first, step, *, N=4096, depth=None):
    total = tw.zeros((N,))
    for r in range(first, weights.shape[0], step):
        with tw.schedule(depth=depth):
            row = x[r, :N]
        total += row * weights[r]
    out[:N] = total


@tw.kernel
def listed_sums(x, table, counts, out, period):
    """An index from memory, an offset that the loop carries, a branch and a division."""
    p = tw.grid(counts.shape[0])
    total, at = tw.zeros((64,)), p
    for i in range(counts[p]):
        total += x[table[at], :64]
        if i % period != 1:
            total -= 2 * x[i // period, :64]
        at += 2
    out[p, :64] = total


@tw.kernel
def scaled_words(x, words, scales, decay, out):
    """Words that threads decode, a strided line, and a scalar, beside a dot."""
    acc = tw.zeros((64, 64))
    for k in range(scales.shape[0]):
        codes = words[:64, 8 * k : 8 * k + 8][:, :, None] >> 4 * tw.arange(8) & 3
        piece = codes.reshape((64, 64)).astype(x.dtype) @ x[64 * k : 64 * k + 64, :64]
        acc += piece * decay[:64, k] * scales[k]
    out[:64, :64] = acc


@tw.kernel
def scaled_steps(a, b, rows, by_row, by_column, by_step, out, *, M):
    """A gathered line, a plain one and a scalar, from arrays of any alignment."""
    acc = tw.zeros((M, 128))
    for k in range(by_step.shape[0]):
        piece = a[:M, 64 * k : 64 * k + 64] @ b[64 * k : 64 * k + 64, :128]
        acc += piece * (by_row[rows[:M], k] * by_step[k])[:, None] * by_column[k, :128]
    out[:M, :128] = acc


@tw.kernel
def doubled(x, out, *, N=256):
    for r in range(x.shape[0]):
        out[r, :N] = x[r, :N] * 2


@tw.kernel
def walk(x, out, *, by_counter):
    total = tw.zeros((64,))
    for i in range(x.shape[0]):
        total += x[i if by_counter else tw.max(total).astype(tw.i32), :64]
    out[:64] = total


@tw.kernel
def capped(x, out, *, before):
    total = tw.zeros((64,))
    for i in range(x.shape[0]):
        row = x[i, :64] if before else None
        if tw.max(total) < 5:
            total += (row if before else x[i, :64]) * x[i, 0]
    out[:64] = total


@tw.kernel
def product(a, b, out, *, BK, branch=False):
    acc = tw.zeros((128, 128))
    for k in range(0, a.shape[1], BK):
        if not branch or k != 64:
            acc += a[:128, k : k + BK] @ b[k : k + BK, :128]
    out[:128, :128] = acc


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def depths(artifact):
    return [int(x) for x in re.findall(r"depth = (\d+)", artifact.ir)]


def has_remark(artifact, text):
    return any(re.match(rf"line \d+: .*{text}", x) for x in artifact.remarks)


@pytest.mark.parametrize("options", [{}, {"roles": False, "stages": 3}])
def test_rows_stream_through_a_ring(device, options):
    x, weights = whole(7, 4088, dtype=torch.bfloat16), whole(7)
    out = torch.ones(4088, device=device)
    for first, step in [(0, 1), (1, 3), (6, 2), (9, 1)]:
        weighted_rows.with_options(**options)(x.to(device), weights.to(device), out, first, step)
        assert torch.equal(out.cpu(), weights[first::step] @ x[first::step].float())


def test_a_scalar_rides_along_with_the_rows(device):
    x, out = torch.ones(4, 4096, dtype=torch.bfloat16), torch.ones(4096, device=device)
    for special in (-torch.inf, torch.nan, -0.5):
        weights = torch.tensor([1, special, 2, 3])
        weighted_rows(x.to(device), weights.to(device), out, 0, 1)
        torch.testing.assert_close(out.cpu(), weights @ x.float(), equal_nan=True)
    artifact = weighted_rows.compile(x, weights, out.cpu(), 0, 1, target="sm_90a")
    assert len(depths(artifact)) == 2


@pytest.mark.parametrize("target", TARGETS[1:])
def test_rows_stream_with_no_load_role(target):
    x, weights, out = whole(5, 4088, dtype=torch.bfloat16), whole(5), torch.ones(4088)
    with tw.simulate(target):
        weighted_rows(x, weights, out, 0, 1)
    assert torch.equal(out, weights @ x.float())


def test_addresses_of_every_kind_are_computed_early(device):
    x, table = whole(9, 64), torch.tensor([3, 8, 0, 5, 1, 7, 2, 6, 4, 0, 1, 2], dtype=torch.int32)
    counts, out = torch.tensor([5, 0, 1, 4], dtype=torch.int32), torch.ones(4, 64, device=device)
    listed_sums(x.to(device), table.to(device), counts.to(device), out, 3)
    for p, count in enumerate(counts):
        terms = [x[table[p + 2 * i]] - 2 * x[i // 3] * (i % 3 != 1) for i in range(count)]
        assert torch.equal(out[p].cpu(), sum(terms, torch.zeros(64)))
    assert not listed_sums.compile(x, table, counts, out.cpu(), 3, target="sm_90a").remarks


def test_words_lines_and_scalars_beside_a_dot(device):
    x, words = whole(320, 64, dtype=torch.float16), whole(64, 40, dtype=torch.int32) * 625341585
    scales, decay, out = whole(5), whole(64, 8), torch.ones(64, 64, device=device)
    arrays = x, words, scales, decay
    scaled_words(*(each.to(device) for each in arrays), out)
    codes = (words[:, :, None] >> 4 * torch.arange(8) & 3).reshape(64, 5, 64).float()
    terms = "mkj,kjn,nk,k->mn", codes, x.float().reshape(5, 64, 64), decay[:, :5], scales
    assert torch.equal(out.cpu(), torch.einsum(*terms))
    artifact = scaled_words.compile(*arrays, out.cpu(), target="sm_90a")
    assert len(depths(artifact)) == 3 and not artifact.remarks
    assert artifact.code.threads == 128  # a load role would cost other blocks their registers


@pytest.mark.parametrize("m", [128, pytest.param(16, marks=pytest.mark.costly)])
def test_a_load_role_brings_scales_with_the_operands(device, m):
    a, b = whole(m, 384, dtype=torch.float16), whole(384, 128, dtype=torch.float16)
    rows, scales = whole(m, dtype=torch.int32) + 2, (whole(5, 7), whole(6, 128), whole(6))
    arrays, out = (a, b, rows, *scales), torch.ones(m, 128, device=device)
    scaled_steps(*(x.to(device) for x in arrays), out, M=m)
    by_row = torch.nn.functional.pad(scales[0], (0, -1, 1, 1))[rows + 1]  # -1 and 5 read zeros
    terms = a.float().view(m, 6, 64), b.float().view(6, 64, 128), by_row, *scales[1:]
    assert torch.equal(out.cpu(), torch.einsum("mkj,kjn,mk,kn,k->mn", *terms))
    artifact = scaled_steps.compile(*arrays, out.cpu(), M=m, target="sm_90a")
    assert len(depths(artifact)) == 5 and "tile.shared_barriers" in artifact.ir


@pytest.mark.parametrize(("target", "rings"), [("sm_90a", 2), ("sm_80", 1)])
def test_stages_and_depth_need_no_dot(target, rings):
    """A load role also fills a ring with the weights."""
    arguments = np.ones((4, 4096), np.float16), np.ones(4, np.float32), np.ones(4096, "f"), 0, 1
    deep = depths(weighted_rows.with_options(stages=5).compile(*arguments, target=target))
    assert deep == [5] * rings
    assert depths(weighted_rows.compile(*arguments, N=512, depth=2, target=target))[-1] == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.costly("sm_80")
def test_each_remedy_ends_the_wait(target):
    x, out = np.ones((2, 4, 256), np.float32)
    assert has_remark(doubled.compile(x, x, target=target), "also writes 'x'")
    assert has_remark(doubled.with_options(stages=1).compile(x, out, target=target), "one stage")
    assert not doubled.compile(x, out, target=target).remarks
    assert has_remark(walk.compile(x, out[0], by_counter=False, target=target), "computed tile")
    assert not walk.compile(x, out[0], by_counter=True, target=target).remarks


def test_a_condition_that_comes_late(device):
    x, out, total = whole(9, 64), torch.ones(64, device=device), torch.zeros(64)
    for row in x:
        total += row * row[0] * (total.max() < 5)
    for before in (False, True):
        capped(x.to(device), out, before=before)
        assert torch.equal(out.cpu(), total)
        artifact = capped.compile(x, total, before=before, target="sm_80")
        assert has_remark(artifact, "before the `if`") == (not before) == len(artifact.remarks)


def test_smaller_tiles_leave_room_to_prefetch():
    def remarks(kernel, *arguments, target="sm_90a", **constants):
        return tw.backend.Pipeline(target).emit(
            kernel, "scheduled", arguments=dict(arguments) | constants
        )

    a, out = np.ones((512, 512), np.float16), np.ones((128, 128), np.float32)
    arrays = {"a": a, "b": a, "out": out}.items()
    assert "has one slot" in remarks(product, *arrays, BK=256)
    assert "remarks" not in remarks(product, *arrays, BK=128)
    assert "no slot to spare" in remarks(product, *arrays, BK=256, target="sm_80")
    assert "under a condition" in remarks(product, *arrays, BK=64, branch=True, target="sm_80")
    assert "remarks" not in remarks(product, *arrays, BK=64, target="sm_80")
    rows = {"x": out, "weights": out[0], "out": out[1].copy(), "first": 0, "step": 1}.items()
    assert "finds no room" in remarks(weighted_rows, *rows, N=2**16, target="gfx950")
    assert "remarks" not in remarks(weighted_rows, *rows, N=2**14, target="gfx950")


@tw.kernel
def nested_sums(x, out):
    for i in range(out.shape[0]):
        with tw.schedule(stage=0, order=0):
            first = x[i, :64]
        with tw.schedule(stage=1, order=1):
            total = 2 * first
        for j in range(i % 3):
            total += x[i + j, :64]
        with tw.schedule(stage=1, order=2):
            out[i, :64] = total


def test_a_loop_inside_a_hand_schedule_prefetches(device):
    x, out = whole(8, 64), torch.ones(5, 64, device=device)
    nested_sums(x.to(device), out)
    sums = [2 * x[i] + x[i : i + i % 3].sum(0) for i in range(5)]
    assert torch.equal(out.cpu(), torch.stack(sums))


@tw.kernel
def recurrence(x, out, start, stop, step):
    state = tw.zeros((128,), tw.i32)
    for t in range(start, stop, step):
        state = state * 3 % 1009 + x[t % 40, :128]
    out[:128] = state


def test_a_light_loop_runs_each_iteration_once_and_in_order(device):
    x = torch.randint(
        1000, (40, 128), dtype=torch.int32, generator=torch.Generator().manual_seed(0)
    )
    out, top = torch.ones(128, dtype=torch.int32, device=device), 2**31 - 1
    bounds = [(3, stop, 1) for stop in (0, 3, 4, 10, 11, 12, 30)]
    for start, stop, step in *bounds, (top - 46, top, 3), (-top, top, 2**28), (50, 0, -3):
        recurrence(x.to(device), out, start, stop, step)
        expected = torch.zeros_like(x[0])
        for t in range(start, stop, step):
            expected = expected * 3 % 1009 + x[t % 40]
        assert torch.equal(out.cpu(), expected), (start, stop, step)
