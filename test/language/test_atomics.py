"""Atomics give old values, and order memory where those are used."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.backend import Pipeline

PROGRAMS = 5
NAMES = "x", "parts", "arrivals", "out"


@tw.kernel
def combined(cells, places, values, olds, *, atomic, N):
    p = tw.grid(values.shape[0])
    olds[p, :N] = atomic(cells, places[p, :N], values[p, :N])


def costly(*case):
    return pytest.param(*case, marks=pytest.mark.costly)


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        ("add", torch.bfloat16, 3),
        ("max", torch.float32, 40),
        ("exchange", torch.int64, 128),
        costly("add", torch.float16, 16),
        costly("add", torch.float32, 1),
        costly("add", torch.int32, 67),
        costly("add", torch.int64, 8),
        costly("max", torch.int32, 256),
        costly("min", torch.float32, 47),
        costly("min", torch.int64, 2),
        costly("exchange", torch.float32, 5),
    ],
)
def test_the_old_values_are_those_of_some_order(device, name, dtype, count):
    """Each cell's old values and its last are its first and what each atomic left."""
    chance = torch.Generator().manual_seed(count)
    first = torch.randint(-3, 4, (7,), generator=chance).to(dtype)
    places = torch.randint(-1, 8, (PROGRAMS, count), generator=chance, dtype=torch.int32)
    values = torch.randint(-9, 10, (PROGRAMS, count), generator=chance).to(dtype)
    cells, olds = first.clone().to(device), torch.ones_like(values, device=device)
    atomic = getattr(tw, f"atomic_{name}")
    combined(cells, places.to(device), values.to(device), olds, atomic=atomic, N=count)
    cells, olds = cells.cpu(), olds.cpu()
    functions = {"add": torch.add, "max": torch.maximum, "min": torch.minimum}
    left = functions[name](olds, values) if name in functions else values
    assert not olds[(places < 0) | (places > 6)].any()
    for cell in range(7):
        seen, made = olds[places == cell].tolist(), left[places == cell].tolist()
        assert sorted([*seen, cells[cell].item()]) == sorted([first[cell].item(), *made])


def test_float_extremes_agree_with_numpy(device):
    @tw.kernel
    def extremes(highest, lowest, values):
        tw.atomic_max(highest, (slice(8), slice(8)), values[:8])
        tw.atomic_min(lowest, (slice(8), slice(8)), values[:8])

    values = np.float32([-np.inf, -2, -1e-30, 0, 1e-30, 3, np.inf, -np.nan])
    start = np.float32([-np.inf, -5, -1, -0.0, 0, 1, 5, np.inf])[:, None].repeat(8, 1)
    highest, lowest = (torch.tensor(start, device=device) for _ in range(2))
    extremes(highest, lowest, torch.tensor(values, device=device))
    np.testing.assert_array_equal(highest.cpu(), np.maximum(start, values))
    np.testing.assert_array_equal(lowest.cpu(), np.minimum(start, values))


def test_one_program_wins_each_swap(device):
    @tw.kernel
    def claim(owners, wins):
        p = tw.grid(PROGRAMS)
        wins[p, :20] = tw.atomic_cas(owners, slice(20), -1, p) == -1

    owners = torch.tensor([-1, 9] * 10, dtype=torch.int32, device=device)
    wins = torch.zeros(PROGRAMS, 20, dtype=torch.bool, device=device)
    claim(owners, wins)
    assert (owners[1::2] == 9).all()
    assert torch.equal(wins.cpu(), owners.cpu() == torch.arange(PROGRAMS)[:, None])


@tw.kernel
def last_one_adds(x, parts, arrivals, out, *, counts=True):
    p = tw.grid(PROGRAMS)
    parts[p, :8, :64] = 2 * x[p, :8, :64]
    if tw.atomic_add(arrivals, 0 if counts else p, 1) == (PROGRAMS - 1) * counts:
        arrivals[0], total = 0, tw.zeros((64, 8))
        for other in range(PROGRAMS):
            total += parts[other, :8, :64].T
        out[:64, :8] = total


def arrays_to_add(device="cpu"):
    x = torch.arange(PROGRAMS * 512.0, device=device).reshape(PROGRAMS, 8, 64)
    return x, torch.zeros_like(x), x.new_zeros(PROGRAMS, dtype=torch.int32), x.new_zeros(64, 8)


def test_the_last_program_sees_the_others_parts(device):
    x, *_, out = arrays = arrays_to_add(device)
    last_one_adds(*arrays)
    assert torch.equal(out, 2 * x.sum(0).T)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_the_ptx_orders_the_parts_too(target):
    x, _, arrivals, out = arrays = arrays_to_add()
    with tw.simulate(target, emulate=True):
        last_one_adds(*arrays)
    assert torch.equal(out, 2 * x.sum(0).T) and not arrivals.any()


def test_the_simulator_reports_a_read_that_no_atomic_orders():
    with tw.simulate("sm_90a"), pytest.raises(tw.Error, match="race between programs on 'parts'"):
        last_one_adds(*arrays_to_add(), counts=False)


def test_the_simulator_needs_the_barrier_before_the_atomic():
    arguments = dict(zip(NAMES, arrays_to_add()))
    text = Pipeline("sm_90a").emit(last_one_adds, "buffered", arguments=arguments)
    before, after = text.split('"tile.atomic"')
    assert '"tile.barrier"' in before
    kept = (x for x in before.splitlines(keepends=True) if '"tile.barrier"' not in x)
    broken = tw.compile("".join(kept) + '"tile.atomic"' + after, target="sm_90a")
    with tw.simulate("sm_90a"), pytest.raises(tw.Error, match=r"write/write race.*the atomic"):
        broken(*arguments.values())


def test_only_a_used_value_costs_fences():
    @tw.kernel
    def highest(x, top):
        tw.atomic_max(top, 0, tw.max(x[:256]))

    def fences(kernel, **arguments):
        text = Pipeline("sm_90a").emit(kernel, "asm", arguments=arguments)
        return [text.count(f"fence.{x}.gpu") for x in ("release", "acquire")]

    assert fences(highest, x=torch.zeros(256), top=torch.zeros(1)) == [0, 0]
    assert fences(last_one_adds, **dict(zip(NAMES, arrays_to_add()))) == [1, 1]


def test_narrow_types_only_add():
    @tw.kernel
    def kernel(x):
        tw.atomic_max(x, 0, 1)

    with pytest.raises(tw.Error, match=r"takes arrays of f32, i32, u32, i64, but .* is f16"):
        kernel(np.zeros(1, np.float16))
