"""Loops that no recipe takes. Whole numbers keep each sum exact."""

import math
import re

import pytest
import torch

import tilewright as tw
from tilewright.backend import Pipeline
from tilewright.dialect.analysis.work import Work
from tilewright.passes.scheduling.modulo.steady_state import Event, Kind, cycles_of


def whole_numbers(*shape):
    random = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-1, 2, shape, generator=random).half()


@tw.kernel
def recurrence(x, w, out):
    """Two dots chain into the scores, a third waits for neither, and the state is an operand."""
    state, first, second = tw.zeros((64, 64)), w[:64, :64], w[64:128, :64]
    for n in range(x.shape[0]):
        left, right = x[n, :64, :64], x[n, :64, 64:128]
        scores = tw.dot(right, second, left @ first)
        recalled = left @ tw.where(state > 0, 1.0, 0.0).astype(x.dtype)
        signs = tw.where(scores > 0, 1.0, -1.0).astype(x.dtype)
        out[n, :64, :64] = tw.dot(signs, right, recalled * 2)
        state += left.T @ right


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_a_recurrence(device, count):
    x, w = whole_numbers(5, 64, 128), whole_numbers(128, 64)
    out = torch.zeros(5, 64, 64, device=device)
    recurrence(x.to(device)[:count], w.to(device), out)
    state, expected = torch.zeros(64, 64), torch.zeros(5, 64, 64)
    for n, (left, right) in enumerate(x[:count].float().unflatten(2, (2, 64)).transpose(1, 2)):
        signs = torch.where(x[n].float() @ w.float() > 0, 1.0, -1.0)
        expected[n] = signs @ right + 2 * left @ (state > 0).float()
        state += left.T @ right
    assert torch.equal(out.cpu(), expected)


def test_its_dots_overlap_with_no_complaint_from_ptxas():
    arguments = {"x": whole_numbers(5, 64, 128), "w": whole_numbers(128, 64)}
    arguments["out"] = torch.zeros(5, 64, 64)
    first, again = (Pipeline("sm_90a").compile(recurrence, arguments=arguments) for _ in range(2))
    assert (first.remarks, first.spill_bytes, first.ir) == ((), 0, again.ir)
    assert re.search(r'dot_wait".*pending = [1-9]', first.ir)


@tw.kernel
def two_layers(x, w, out):
    acc, first = tw.zeros((128, 64)), w[:128, :64]
    for n in range(x.shape[0]):
        signs = tw.where(first @ x[n, :64, :64] > 0, 1.0, -1.0)
        acc += signs.astype(x.dtype) @ x[n, :64, 64:128]
    out[:128, :64] = acc


@pytest.mark.costly("cpu")
@pytest.mark.parametrize("candidate", [1, 2, 3])
def test_each_candidate_gives_the_same_result(device, candidate):
    x, w = whole_numbers(5, 64, 128), whole_numbers(128, 64)
    out = torch.zeros(128, 64, device=device)
    two_layers.with_options(candidate=candidate)(x.to(device), w.to(device), out)
    left, right = x.float().split(64, 2)
    assert torch.equal(out.cpu(), (torch.where(w.float() @ left > 0, 1.0, -1.0) @ right).sum(0))


def test_candidates_differ_until_they_run_out():
    arguments = {"x": whole_numbers(5, 64, 128), "w": whole_numbers(128, 64)}
    arguments["out"] = torch.zeros(128, 64)

    @tw.kernel
    def one_dot(x, w, out):
        acc = tw.zeros((64, 64))
        for n in range(x.shape[0]):
            acc += x[n, :64, :64] @ x[n, :64, 64:128]
        out[:64, :64] = acc

    def scheduled(kernel, candidate, target="sm_90a"):
        return Pipeline(target, candidate=candidate).emit(kernel, "scheduled", arguments=arguments)

    texts = [scheduled(two_layers, x) for x in (1, 2, 3)]
    assert len(set(texts)) == 3 and "candidate is" not in "".join(texts)
    assert "candidate is 16, but the modulo scheduler has" in scheduled(one_dot, 16)
    assert "has none for this loop" in scheduled(one_dot, 1, "sm_80")


@tw.kernel
def both_ways(x, w, out, sums):
    """Each warpgroup computes half of `signs`, and the last dot needs it all."""
    acc, first = tw.zeros((128, 64)), w[:128, :64]
    for n in range(x.shape[0]):
        rows = x[n, :64, :64]
        signs = tw.where(first @ rows.T > 0, 1.0, -1.0).astype(x.dtype)
        tw.atomic_add(sums, (n % 2, slice(0, 64), slice(0, 64)), signs.T @ first)
        acc += signs @ rows
    out[:128, :64] = acc


@pytest.mark.costly("cpu", "simulator-1")
@pytest.mark.parametrize("count", [0, 1, 5])
def test_warpgroups_hand_each_other_a_tile_through_a_ring(device, count):
    x, w = whole_numbers(5, 64, 64), whole_numbers(128, 64)
    out, sums = torch.zeros(128, 64, device=device), torch.zeros(2, 64, 64, device=device)
    arguments = x.to(device)[:count], w.to(device), out, sums
    (kernel := both_ways.with_options(candidate=1, warps=8))(*arguments)
    signs = torch.where(w.float() @ x[:count].float().mT > 0, 1.0, -1.0)
    assert torch.equal(out.cpu(), (signs @ x[:count].float()).sum(0))
    assert torch.equal(sums.cpu(), torch.stack([signs[n::2].sum(0).T @ w.float() for n in (0, 1)]))
    if count == 5:
        text = kernel.compile(*arguments, target="sm_90a").ir
        assert "tile.fill" in text and '"swapping"' in text and 'scope = "role"' not in text


def test_a_long_loop_gets_a_legal_schedule():
    @tw.kernel
    def layers(x, out):
        acc = tw.zeros((64, 16))
        for n in range(x.shape[0]):
            weights = x[n, :16, :16]
            for _ in tw.unroll(range(20)):
                acc = tw.where(acc > 0, -1.0, 1.0).astype(x.dtype) @ weights
        out[:64, :16] = acc

    x, out, expected = whole_numbers(2, 16, 16), torch.zeros(64, 16), torch.zeros(64, 16)
    with tw.simulate("sm_90a"):
        layers(x, out)
    for weights in x.float().repeat_interleave(20, 0):
        expected = torch.where(expected > 0, -1.0, 1.0) @ weights
    assert torch.equal(out, expected)


ISSUE, WAIT = Event(Kind.ISSUE, Work(matrix=100)), Event(Kind.WAIT)
WORK = Event(Kind.WORK, Work(vector=60, transcendental=20))


@pytest.mark.parametrize(
    ("events", "groups", "blocks", "cycles"),
    [
        ([ISSUE, WAIT, WORK], 1, 1, 190),
        ([ISSUE, WORK, WAIT], 1, 1, 110),
        ([ISSUE, WAIT._replace(lag=1)], 1, 1, 100),
        ([ISSUE, WAIT, WORK], 2, 1, 330),  # warpgroups stay in step, and overlap two units
        ([ISSUE, WAIT, WORK], 1, 2, 100),  # one block works under the other's dot
    ],
)
def test_the_model_on_steps_that_can_be_timed_on_paper(events, groups, blocks, cycles):
    assert cycles_of(events, groups, blocks, dot_latency=10) == cycles
