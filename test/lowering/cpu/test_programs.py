"""Loops, branches, grids, fusion and the reuse of scratch."""

import random as python_random
from unittest import mock

import numpy as np
import pytest
from support.cpu_harness import Kernel, random, tensor, words

import tilewright as tw
from tilewright.lowering import llvm
from tilewright.runtime.devices import cpu
from tilewright.runtime.devices.cpu import CpuKernel


@pytest.mark.parametrize(
    "bounds", [(0, 7, 2), (5, 5, 1), (3, -4, 1), (0, 9, 0), (9, 0, -1), (2**31 - 9, 2**31 - 1, 5)]
)
def test_iteration_counts(bounds):
    out = np.full(1, -1, np.int32)
    k = Kernel(out=out, **dict(zip("abc", np.int32(bounds))))
    one = k.constant(1)
    (count,) = k.loop(["%a", "%b", "%c"], [k.constant(0)], lambda _, n: [k.arith("addi", n, one)])
    k.store(count, "out", dims=[])
    k.run()
    assert out[0] == (len(range(*bounds)) if bounds[2] > 0 else 0)


def test_carried_tiles_rotate():
    a, b, c = random((3, 7, 20), "i32")
    expected = a.copy(), b.copy(), c.copy()
    for _ in range(4):
        expected = expected[1], expected[2] + expected[0], expected[0]
    k = Kernel(a=a, b=b, c=c)
    first = [k.load(name) for name in "abc"]
    last = k.loop((0, 4, 1), first, lambda _, a, b, c: [b, k.arith("addi", c, a), a])
    for tile, name in zip(last, "abc"):
        k.store(tile, name)
    k.run()
    np.testing.assert_array_equal([a, b, c], expected)


@pytest.mark.parametrize("other_use", ["none", "yielded", "later", "sliced"])
def test_a_branch_passes_a_tile_on_in_place(other_use):
    x, out = random((64, 32), "i32"), np.zeros((3, 64, 32), np.int32)
    k = Kernel(x=x, out=out, flag=np.True_)
    tile, count = k.load("x"), 2 if other_use == "yielded" else 1
    kept = {"later": [tile]}.get(other_use, [])
    if other_use == "sliced":
        kept = [k.op("tile.slice", tile, to=k.types[tile], offsets=[0, 0])]

    def changed():
        return [k.arith(name, tile, tile) for name in ("addi", "muli")[:count]]

    results = k.branch("%flag", [k.types[tile]] * count, lambda: [tile] * count, changed)
    for number, result in enumerate(results + kept):
        k.store(result, "out", [number, 0, 0], [1, 2])
    code = k.compile()
    for flag, expected in ((np.True_, [x, x]), (np.False_, [x + x, x * x])):
        CpuKernel(code).launch(words(x, out, flag))
        np.testing.assert_array_equal(out[: count + len(kept)], expected[:count] + [x] * len(kept))
    assert other_use != "none" or code.scratch_bytes < 2 * x.nbytes


SIZE = 18
SQUARE, ROW = tensor((SIZE, SIZE), "i32"), tensor((SIZE,), "i32")


def grow(k, dice, names, depth):
    """Add random ops on the named tiles. Returns a function that does the same in NumPy."""
    steps = [random_step(k, dice, names, depth) for _ in range(dice.randint(1, 5))]

    def run(values):
        for results, compute in steps:
            values.update(zip(results, compute(values)))

    return run


def random_block(k, dice, names, depth, count, blocks):
    run = grow(k, dice, names, depth)
    yielded = dice.choices(names[-6:], k=count)
    blocks.append(lambda values: run(values) or [values[x] for x in yielded])
    return yielded


def random_step(k, dice, names, depth):
    a, b = dice.choices(names[-5:], k=2)
    kind = dice.choice(["sub", "sub", "turn", "row", "sum", *["loop", "if"] * (depth > 0)])
    blocks, carried = [], []
    if kind == "sub":
        results, compute = [k.arith("subi", a, b)], lambda v: [v[a] - v[b]]
    elif kind == "turn":
        results, compute = [k.op("tile.transpose", a, to=SQUARE, dims=[1, 0])], lambda v: [v[a].T]
    elif kind == "row":
        row = k.op("tile.slice", a, to=tensor((1, SIZE), "i32"), offsets=[0, 0])
        results = [k.op("tile.broadcast", k.op("tile.reshape", row, to=ROW), to=SQUARE, dims=[1])]
        compute = lambda v: [np.tile(v[a][0], (SIZE, 1))]  # noqa: E731
    elif kind == "sum":
        sums = k.op("tile.reduce", a, to=ROW, axis=1, kind='"sum"')
        results = [k.arith("addi", b, k.op("tile.broadcast", sums, to=SQUARE, dims=[0]))]
        compute = lambda v: [v[b] + v[a].sum(1, np.int32, keepdims=True)]  # noqa: E731
    elif kind == "if":
        taken = dice.randrange(2)
        side = lambda: random_block(k, dice, [*names], depth - 1, 2, blocks)  # noqa: E731
        results, compute = k.branch(["%yes", "%no"][taken], [SQUARE] * 2, side, side), blocks[taken]
    else:
        iterations, first = dice.randrange(4), [a, b, dice.choice(names)]

        def body(_, *inner):
            carried.extend(inner)
            return random_block(k, dice, [*names, *inner], depth - 1, 3, blocks)

        def compute(values):
            state = [values[x] for x in first]
            for _ in range(iterations):
                state = blocks[0](values | dict(zip(carried, state)))
            return state

        results = k.loop((0, iterations, 1), first, body)
    names += results
    return results, compute


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_never_overwrite_a_live_tile(seed):
    x, out = random((2, SIZE, SIZE), "i32", seed), np.zeros((3, SIZE, SIZE), np.int32)
    k = Kernel(x=x, out=out, yes=np.True_, no=np.False_)
    names = [k.load("x", (SIZE, SIZE), [n, 0, 0], [1, 2]) for n in range(2)]
    values = dict(zip(names, x))
    grow(k, python_random.Random(seed), names, depth=2)(values)
    for number, name in enumerate(names[-3:]):
        k.store(name, "out", [number, 0, 0], [1, 2])
    k.run()
    np.testing.assert_array_equal(out, [values[name] for name in names[-3:]])


@pytest.mark.parametrize(("length", "shared"), [(60, True), (1500, False)])
def test_long_chains_compile_and_reuse_their_scratch(length, shared):
    x = random((64, 64), "i32")
    expected = x.copy()
    k = Kernel(x=x)
    tile = first = k.load("x")
    for _ in range(length):
        tile = k.arith("xori", k.arith("muli", tile, tile) if shared else tile, first)
        expected = (expected * expected if shared else expected) ^ x
    k.store(tile, "x")
    code = k.compile()
    CpuKernel(code).launch(words(x))
    assert (x == expected).all() and code.scratch_bytes < 3 * x.nbytes


def test_a_tile_as_large_as_a_stack():
    x = random((1024, 1024), "i64")
    expected = x + x
    k = Kernel(x=x)
    tile = k.load("x")
    k.store(k.arith("addi", tile, tile), "x")
    k.run()
    assert (x == expected).all()


def test_each_program_runs_once(monkeypatch):
    counts = np.zeros((4, 6, 3, 8), np.int32)
    k = Kernel(counts=counts, **dict.fromkeys("abcd", np.int32(0)))
    place = k.op("tile.program_id", "%a", "%b", "%c", "%d", to=["i32"] * 4)
    k.store(k.arith("addi", k.load("counts", (), place, []), k.constant(1)), "counts", place, [])
    kernel = CpuKernel(k.compile())
    for workers in (1, 2, 7):
        monkeypatch.setattr(cpu, "worker_count", lambda workers=workers: workers)
        for extents in [(3, 5, 2, 7), (1, 1, 1, 1), (3, 0, 2, 2), (-2, -2, 1, 1)]:
            counts[:] = 0
            kernel.launch(words(counts, *np.int32(extents)))
            expected = np.zeros_like(counts)
            expected[tuple(slice(max(extent, 0)) for extent in extents)] = 1
            assert (counts == expected).all()


@pytest.mark.parametrize("per_worker", [False, True])
def test_without_a_grid(per_worker, monkeypatch):
    monkeypatch.setattr(cpu, "worker_count", lambda: 3)
    total = np.zeros(1, np.int32)
    k = Kernel(total=total)
    amount = k.op("tile.worker", to=["i32"] * 2)[1] if per_worker else k.constant(1)
    amounts = k.op("tile.broadcast", amount, to=tensor([1], "i32"), dims=[])
    k.op("tile.atomic_add", amounts, "%total", k.op("tile.iota", to=tensor([1], "i32"), axis=0))
    k.run()
    assert total[0] == (9 if per_worker else 1)


@tw.kernel
def long_chain(x, out, *, STEPS):
    t = x[:64]
    for k in tw.unroll(range(STEPS)):
        t = t - tw.max(t) + x[k : k + 64]
    out[:64] = t


def test_a_long_chain_skips_the_loop_passes_and_is_right(monkeypatch):
    monkeypatch.setattr("tilewright.lowering.cpu._MOST_OPTIMISED_LOOPS", 40)
    x = np.random.default_rng(0).integers(-9, 9, 256).astype(np.float32)
    out, expected = np.zeros(64, np.float32), x[:64]
    with mock.patch.object(llvm, "optimize", side_effect=AssertionError):
        long_chain(x, out, STEPS=15)
    for k in range(15):
        expected = expected - expected.max() + x[k : k + 64]
    assert np.array_equal(out, expected)
