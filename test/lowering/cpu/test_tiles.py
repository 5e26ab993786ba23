"""Dots, reductions and the ops that move elements about."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.cpu_harness import DTYPES, NAMES, Kernel, compile_text, random, tensor, words

from tilewright.errors import CompileError
from tilewright.runtime.devices.cpu import CpuKernel


def unary(name, x, shape, **attributes):
    out = np.zeros(shape, x.dtype)
    k = Kernel(x=x, out=out)
    k.store(k.op(name, k.load("x"), to=tensor(shape, NAMES[x.dtype]), **attributes), "out")
    k.run()
    return out


@pytest.mark.parametrize(
    ("m", "n", "depth", "element"),
    [(1, 1, 1, "f32"), (7, 5, 3, "f16"), (128, 176, 64, "bf16"), (33, 70, 129, "f32")],
)
def test_dot(m, n, depth, element):
    a, b, c = random((m, depth), element), random((n, depth), element, 1), random((m, n), seed=2)
    expected = c + a.astype(np.float64) @ b.astype(np.float64).T
    k = Kernel(a=a, b=b, c=c)
    b_tile = k.load("b", (depth, n), dims=[1, 0])
    k.store(k.op("tile.dot", k.load("a"), b_tile, k.load("c"), to=tensor((m, n))), "c")
    k.run()
    assert (c == expected).all()


def test_dot_does_not_accumulate_over_its_operand(any_processor):
    x = random((40, 80))[:, :40]
    expected = x + x @ x
    k = Kernel(x=x)
    tile = k.load("x")
    k.store(k.op("tile.dot", tile, tile, tile, to=tensor(x.shape)), "x")
    k.run()
    assert (x == expected).all()


@pytest.mark.parametrize("element", ["f32", "i32", "i64"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((37,), 0), ((7, 5), 0), ((3, 2, 35), 2), ((3, 4, 32), 1)]
)
def test_reduce(shape, axis, element):
    x = random(shape, element)
    # All of one sign, so that the zeros in a tail would show.
    inputs = {"sum": x, "max": x - 20, "min": x + 20}
    outputs = {f"{kind}_out": np.zeros((1, *np.delete(shape, axis)), x.dtype) for kind in inputs}
    k = Kernel(**inputs, **outputs)
    for kind in inputs:
        result = tensor(tuple(np.delete(shape, axis)), element)
        reduced = k.op("tile.reduce", k.load(kind), to=result, axis=axis, kind=f'"{kind}"')
        k.store(reduced, f"{kind}_out", dims=range(1, len(shape)))
    k.run()
    for kind, source in inputs.items():
        assert (outputs[f"{kind}_out"][0] == getattr(source, kind)(axis)).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_max_skips_nan(axis):
    x = random((21, 21))
    x[x > 3] = x[4] = x[:, 6] = np.nan
    actual = unary("tile.reduce", x, (21,), axis=axis, kind='"max"')
    np.testing.assert_array_equal(actual, np.fmax.reduce(x, axis))


@pytest.mark.parametrize(
    ("shape", "dims", "element"),
    [
        ((7, 5), [1, 0], "i1"),
        ((1, 40), [1, 0], "i64"),
        ((33, 3, 18), [2, 1, 0], "f32"),
        ((2, 3, 4, 17), [1, 0, 2, 3], "bf16"),
        ((2, 19, 4, 17), [0, 3, 2, 1], "i8"),
    ],
)
def test_transpose(shape, dims, element):
    expected = random(shape, element).transpose(dims)
    assert (
        unary("tile.transpose", random(shape, element), expected.shape, dims=dims) == expected
    ).all()


@pytest.mark.parametrize(("old", "new"), [((7, 5), (35,)), ((60,), (3, 4, 5)), ((6, 64), (384, 1))])
def test_reshape(old, new):
    assert (unary("tile.reshape", random(old), new) == random(old).reshape(new)).all()


@pytest.mark.parametrize("dims", [[0], [2], [0, 1], [0, 2]])
def test_broadcast(dims):
    shape = (3, 5, 19)
    x = random([shape[axis] for axis in dims])
    expected = np.expand_dims(x, [axis for axis in range(3) if axis not in dims])
    assert (unary("tile.broadcast", x, shape, dims=dims) == expected).all()


def test_rearrangements_compose(any_processor):
    x, out = random((9, 37), "i32"), np.zeros((30, 4), np.int32)
    k = Kernel(x=x, out=out)
    part = k.op("tile.slice", k.load("x"), to=tensor((6, 20), "i32"), offsets=[3, 17])
    part = k.op("tile.transpose", part, to=tensor((20, 6), "i32"), dims=[1, 0])
    part = k.arith("addi", part, k.op("tile.iota", to=tensor((20, 6), "i32"), axis=1))
    k.store(k.op("tile.reshape", part, to=tensor((30, 4), "i32")), "out")
    k.run()
    assert (out == (x[3:, 17:].T + np.arange(6)).reshape(30, 4)).all()


def test_attention(any_processor):
    text = (Path(__file__).parents[3] / "examples" / "attention.mlir").read_text()
    q, k, v = (
        np.random.default_rng(0).standard_normal((3, 2, 150, 2, 128)).astype(ml_dtypes.bfloat16)
    )
    out = np.zeros_like(q)
    CpuKernel(compile_text(text)).launch(words(q, k, v, out, np.float32(0.09)))

    def attend(round_):
        q64, k64, v64 = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
        weights = np.exp(round_(q64 @ k64.swapaxes(2, 3) * 0.09))
        weights = round_(weights / weights.sum(-1, keepdims=True))
        return round_(weights @ v64).transpose(0, 2, 1, 3)

    exact, plain = attend(lambda x: x), attend(lambda x: x.astype(q.dtype).astype(np.float64))
    assert abs(out.astype(np.float64) - exact).max() <= 2 * abs(plain - exact).max() + 1e-5


@pytest.mark.parametrize("before, after", [("i8", "i64"), ("i32", "i8"), ("i16", "f32")])
def test_reinterpret_with_four_axes(before, after):
    x = random((2, 3, 8, 24), before)
    expected = np.ascontiguousarray(x.transpose(1, 0, 3, 2)).view(DTYPES[after])
    out = np.zeros_like(expected)
    k = Kernel(x=x, out=out)
    transposed = k.op(
        "tile.transpose", k.load("x"), to=tensor((3, 2, 24, 8), before), dims=[1, 0, 3, 2]
    )
    k.store(k.op("tile.reinterpret", transposed, to=tensor(out.shape, after)), "out")
    k.run()
    assert out.tobytes() == expected.tobytes()


def test_row_gathers_are_refused():
    k = Kernel(x=random((4, 4)))
    rows = k.op("tile.iota", to=tensor([4], "i32"), axis=0)
    k.store(k.load("x", offsets=[rows, k.constant(0, tensor([4], "i32"))], dims=[-1, 1]), "x")
    with pytest.raises(CompileError, match=r"kernel\.mlir:4.*only for GPUs"):
        k.compile(passes=True)
