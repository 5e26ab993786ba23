"""Programs that a pass rewrites for speed give the results of the programs as written."""

import math

import pytest
import torch
from accuracy import normal

import tilewright as tw


def whole_numbers(device, *shape):
    return (normal(*shape, dtype=torch.float32, device=device) * 2).round().half()


@tw.kernel
def dot_of_a_run(a, b, order, out, start, stop):
    run = max(start, 0) + tw.arange(128)
    rows = tw.where(run < stop, run, -1)
    acc = tw.zeros((128, 64))
    for k in range(0, b.shape[0], 64):
        acc = tw.dot(a[rows, k : k + 64], b[order[k : k + 64], :64], acc)
    out[rows, :64] = acc


@pytest.mark.parametrize(("start", "stop"), [(5, 77), (150, 400), (9, 3), (0, 128), (300, 500)])
def test_a_bounded_run_stops_at_its_limit_and_at_the_end_of_the_array(device, start, stop):
    a, b = whole_numbers(device, 200, 192), whole_numbers(device, 192, 64)
    order = (torch.arange(192, device=device) * 5 % 192).int()
    out = torch.full((200, 64), -1.0, device=device)
    expected, run = out.clone(), slice(start, min(stop, start + 128))
    expected[run] = a[run].float() @ b[order].float()
    dot_of_a_run(a, b, order, out, start, stop)
    assert torch.equal(out, expected)


def test_a_bounded_run_goes_by_tma_and_indices_are_loaded_an_iteration_ahead():
    a, order = whole_numbers("cpu", 64, 64), torch.zeros(64, dtype=torch.int32)
    variant = dot_of_a_run.specialiser.variant_on((a, a, order, a.float(), 0, 0), {}, "sm_90a")
    text = variant.program.emit("scheduled", "sm_90a", variant.options)
    loads = [line for line in text.splitlines() if '"tile.load"' in line]
    (indices,) = (line for line in loads if "route" not in line)
    run, gathered = (line for line in loads if "route" in line)
    assert "tile.stage = 0" in indices
    assert all(part in run for part in ("clipped = 0", '"tma"', "tile.stage = 1"))
    assert all(part in gathered for part in ("dims = [-1, 1]", '"direct"', "tile.stage = 1"))


@tw.kernel
def run_in_six_axes(a, b, out, i, j, stop):
    rows = tw.where(tw.arange(128) < stop, tw.arange(128), -1)
    out[i, rows, 1, :64] = tw.dot(a[1, :64, j, rows, 1, 0], b[:64, :64])


@pytest.mark.parametrize(("i", "j"), [(0, 2), (2, 0), (0, 3), (-1, 1), (1, -1)])
def test_a_bounded_run_checks_its_other_indices(device, i, j):
    a, b = whole_numbers(device, 2, 3, 72, 2, 2, 64), whole_numbers(device, 64, 64)
    out = torch.full((2, 72, 2, 64), -1.0, device=device)
    expected = out.clone()
    if i in range(2):
        expected[i, :70, 1] = a[1, j, :70, 1, 0].float() @ b.float() if j in range(3) else 0
    arguments = a.movedim(-1, 1), b, out, i, j, 70
    run_in_six_axes(*arguments)
    assert torch.equal(out, expected)
    code = run_in_six_axes.specialiser.variant_on(arguments, {}, "sm_90a").artifact.code
    assert {x.parameter for x in code.tensor_maps if x.clipped} == {0, 2}


@tw.kernel
def scaled_softmax_step(scores, out, sums):
    top, total = tw.full((16,), -math.inf, tw.f32), tw.zeros((16,))
    for n in range(0, scores.shape[1], 32):
        p, top, total, _ = tw.online_softmax(scores[:16, n : n + 32], top, total)
        out[:16, n : n + 32] = p * 256
    sums[:16] = total


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_a_gain_on_the_probabilities_leaves_their_sum_alone(device, offset):
    scores = normal(16, 96, dtype=torch.float32, device=device) + offset
    out, sums = torch.empty_like(scores), scores.new_empty(16)
    scaled_softmax_step(scores, out, sums)
    weights = (scores.double() - scores.amax(1, keepdim=True)).exp()
    torch.testing.assert_close(sums.double(), weights.sum(1), rtol=1e-5, atol=0)
    torch.testing.assert_close(out[:, 64:].double(), 256 * weights[:, 64:], rtol=1e-5, atol=0)


@tw.kernel
def decayed_row_sums(x, start, out):
    total = start[:32]
    for n in range(0, x.shape[1], 16):
        total = total * 0.5 + tw.sum(x[:32, n : n + 16], axis=1)
    out[:32] = total


@pytest.mark.parametrize("iterations", [0, 3])
def test_a_running_sum_keeps_its_first_value_once(device, iterations):
    x, start = whole_numbers(device, 32, 16 * iterations).float(), whole_numbers(device, 32).float()
    out, expected = torch.empty_like(start), start
    decayed_row_sums(x, start, out)
    for part in x.view(32, iterations, 16).unbind(1):
        expected = expected * 0.5 + part.sum(1)
    assert torch.equal(out, expected)
