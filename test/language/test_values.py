"""Operators, functions and subscripts against NumPy."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
from language.harness import build, check, empty, floats, ops_named, run
from numpy.testing import assert_array_equal

import tilewright as tw
from tilewright.dialect import attributes

NUMPY = {
    tw.boolean: np.bool_,
    tw.i8: np.int8,
    tw.i16: np.int16,
    tw.i32: np.int32,
    tw.i64: np.int64,
    tw.f16: np.float16,
    tw.bf16: ml_dtypes.bfloat16,
    tw.f32: np.float32,
}


COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", *COMPARISONS]
)
def test_integer_operators(name):
    op = getattr(operator, name)
    a, b = np.arange(-7, 8, dtype=np.int32)[:, None], np.int32([-4, -3, -1, 1, 3, 4])
    check(op, op(a, b), a, b)
    check(lambda x: op(x, 3), op(a, 3), a)
    check(lambda x: op(x, -3), op(a, -3), a)
    check(lambda x: op(5, x), op(5, b), b)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", *COMPARISONS])
def test_float_operators(name):
    op = getattr(operator, name)
    a, b = np.float32([[-7.5], [0], [1], [2], [np.nan]]), np.float32([-2, 0.1, 2])
    check(op, op(a, b), a, b, rtol=1e-6)
    check(lambda x: op(np.float32(1.5), x), op(1.5, b), b, rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x,
        lambda x: ~x,
        lambda x: ~(x > 0),
        lambda x: abs(x),
        lambda x: x << 2,
        lambda x: x >> 1,
        lambda x: x**3,
        lambda x: x**0,
        lambda x: x % 4 == 0,
        lambda x: (x > -2) & (x < 3) | (x == 5),
        lambda x: x.T,
        lambda x: x[:, None],
        lambda x: x[None, ..., None].T,
        lambda x: x[1:, 1:3],
        lambda x: x[-1],
        lambda x: x[:, 2:3] + x,
        lambda x: x[1, 2],
        lambda x: x[:, 1][:, None] * x[0][None, :],
        lambda x: x.reshape(2, 1, -1),
        lambda x: x[0].reshape((4, 1)) - x[1],
        lambda x: x.astype(np.int8),
    ],
)
def test_expressions_mean_what_they_do_in_numpy(function):
    x = np.arange(-6, 6, dtype=np.int32).reshape(3, 4)
    check(function, function(x), x)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        *[
            (getattr(tw, n), getattr(np, n))
            for n in ["exp", "exp2", "log", "log2", "sqrt", "tanh", "floor", "ceil"]
        ],
        (tw.rsqrt, lambda x: x**-0.5),
        (tw.erf, np.vectorize(math.erf)),
        (tw.sigmoid, lambda x: (1 + np.tanh(x / 2)) / 2),
        (lambda x: tw.abs(-x), lambda x: x),
        (lambda x: tw.fma(x, x, 2), lambda x: x * x + 2),
        (lambda x: x**-2 + x**0.5, lambda x: x**-2 + x**0.5),
        (lambda x: tw.where(0.2 < x < 2, x, -1), lambda x: np.where((x > 0.2) & (x < 2), x, -1)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_functions(function, reference, dtype):
    x = np.array([0.125, 0.75, 1.5, 3.25], dtype)
    check(function, reference(np.float64(x)).astype(dtype), x, rtol=2 * np.finfo(dtype).eps)


def test_maximum_and_minimum_propagate_nan():
    a, b = np.float32([1, np.nan, 3]), np.float32([2, 2, np.nan])
    check(tw.maximum, np.maximum(a, b), a, b)
    check(lambda x, y: min(x, y, 1.5), np.minimum(np.minimum(a, b), 1.5), a, b)


@pytest.mark.parametrize("source", NUMPY)
def test_conversions(source):
    x = np.array([-3.5, 0, 1, 100.25]).astype(NUMPY[source])
    for target, dtype in NUMPY.items():
        check(lambda t, to=target: t.astype(to), x.astype(np.float64).astype(dtype), x)


def test_bitcast():
    x = floats(4)
    check(lambda t: tw.bitcast(t, tw.i32), x.view(np.int32), x)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (tw.i32, tw.bf16, tw.bf16),
        (tw.bf16, tw.f32, tw.f32),
        (tw.f16, tw.bf16, tw.f32),
        (tw.i8, tw.i64, tw.i64),
        (tw.boolean, tw.boolean, tw.i32),
        (tw.f16, 2.5, tw.f16),
        (tw.i8, 2, tw.i8),
        (tw.i8, 2.5, tw.f32),
    ],
)
def test_promotion(a, b, result):
    def kernel():
        other = tw.full((), 1, b) if b in NUMPY else b
        assert (tw.zeros(4, a) * other).dtype == (other + tw.zeros(4, a)).dtype == result

    assert ops_named(build(kernel), "tile.broadcast") == []


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axis, keepdims):
    x = np.arange(100, 112, dtype=np.int8).reshape(3, 1, 4)
    expected = getattr(np, name)(x, axis, keepdims=keepdims)
    function = getattr(tw, name)
    check(
        lambda t: function(t, axis, keepdims), np.int32(expected) if name == "sum" else expected, x
    )


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (0, True), ((1, 2), False)])
def test_mean(axis, keepdims):
    x = np.arange(100, 112, dtype=np.int8).reshape(3, 1, 4)
    check(lambda t: tw.mean(t, axis, keepdims), np.float32(x.mean(axis, keepdims=keepdims)), x)


def test_a_positive_number_to_the_power_of_a_tile():
    x = np.arange(-8, 8, dtype=np.int32)
    check(lambda t: 0.9**t, np.float32(0.9**x), x, rtol=1e-6)
    check(lambda t: 2**t, np.float16(2.0**x), np.float16(x))


@pytest.mark.parametrize("bounds", [(0, 9, 2), (7, -2, -3), (1, 2, 5)])
def test_arange_takes_a_step(bounds):
    check(lambda _: tw.arange(*bounds), np.arange(*bounds, dtype=np.int32), floats(1))


def test_pytorchs_new_tiles():
    x = floats(3)
    check(lambda t: t.new_ones(2), np.ones(2, np.float32), x)
    check(lambda t: t.new_zeros((2, 3), dtype=tw.boolean), np.zeros((2, 3), bool), x)


def test_repeated_elements_count():
    x = floats(3)
    check(lambda t: tw.sum(tw.broadcast_to(t, (4, 3)), 0), 4 * x, x, rtol=1e-6)
    check(lambda t: tw.broadcast_to(t, (2, 3)).reshape(3, 2), np.tile(x, 2).reshape(3, 2), x)


def test_transpose():
    x = floats(2, 3, 4)
    check(lambda t: tw.transpose(t, (1, 2, 0)), x.transpose(1, 2, 0), x)


@pytest.mark.parametrize(("m", "k", "n"), [(4, 3, 5), (1, 3, 5), (4, 1, 1), (1, 3, 1)])
def test_dot(m, k, n):
    a, b = np.round(floats(m, k) * 4), np.round(floats(k, n) * 4)
    check(lambda x, y: tw.dot(x, y, x @ y), 2 * a @ b, a, b)


def test_unit_axes_stay_virtual():
    def kernel(x, m):
        rows = m + tw.arange(8)[:, None]
        tile = x[:8, :4]
        x[:8, :4] = tile * tw.max(tile, 1, keepdims=True) + rows

    module = build(kernel, floats(8, 4), 1)
    assert not ops_named(module, "tile.reshape")
    assert [attributes.get(op, "dims") for op in ops_named(module, "tile.broadcast")] == [
        (),
        (0,),
        (0,),
    ]
    assert str(ops_named(module, "arith.addi")[0].result.type) == "tensor<8xi32>"


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i, r: x[i, :3, 1:5],
        lambda x, i, r: x[i * 2 : (i + 1) * 2, i, i],
        lambda x, i, r: x[i, i * i : i * i + 2, None, (i << 1) - 1 : 2 * i + 1],
        lambda x, i, r: x[i : i + 1, :2, x.shape[2] - 2 :],
        lambda x, i, r: x[i, 2, 3],
        lambda x, i, r: x[r, 1, :4],
        lambda x, i, r: x[:2, r, i],
        lambda x, i, r: x[i, :2, r],
        lambda x, i, r: x[r[:, None], r[None, :], i],
        lambda x, i, r: x[r[:1], i, i],
        lambda x, i, r: x[i][:3, r],
    ],
)
def test_subscripts_of_arrays(select):
    x, rows = floats(4, 5, 6), np.int64([3, 0, 2])
    expected = select(x, 1, rows)

    def kernel(x, rows, i, out):
        tile = select(x, i, rows[:3])
        assert tile.shape == expected.shape
        out[: expected.size] = tile.reshape(-1)

    assert_array_equal(run(kernel, x, rows, 1, empty(expected.size)), expected.ravel())


def test_out_of_range_reads_zero_and_drops_writes():
    def kernel(x, far, out):
        out[:6] = x[-2:4]
        out[6] = x[x.shape[0] - 4] + x[far[0]]
        out[7:99] = 5

    out = run(kernel, np.float32([1, 2, 3]), np.int64([2**32]), np.ones(8, np.float32))
    assert_array_equal(out, [0, 0, 1, 2, 3, 0, 0, 5])


def test_a_loaded_offset_can_start_a_slice():
    def kernel(starts, out):
        out[starts[0] : starts[0] + 2] = tw.arange(starts[0], starts[0] + 2)

    assert_array_equal(run(kernel, np.int32([1]), empty(4)), [0, 1, 2, 0])


def test_stores_broadcast_convert_and_scatter():
    def kernel(x, out):
        out[:2, :3] = x[:3]
        out[:2, :3] += 1
        out[2, 2 - tw.arange(3)] = x[:3]

    out = run(kernel, np.float32([1, 2, 3]), empty(3, 3, dtype=np.float16))
    assert_array_equal(out, [[2, 3, 4], [2, 3, 4], [3, 2, 1]])


def test_atomic_add():
    def kernel(bins, out):
        i = tw.grid(2)
        tw.atomic_add(out, (0, bins[i * 4 : i * 4 + 4]), 1)
        tw.atomic_add(out, (1, tw.zeros(3, tw.i32)), 1)
        tw.atomic_add(out, (1, 2), i + 1)

    out = run(kernel, np.int32([0, 1, 1, 2, 2, 2, 9, -1]), empty(2, 3, dtype=np.int32))
    assert_array_equal(out, [[1, 2, 3], [6, 0, 3]])


def test_cdiv():
    assert [tw.cdiv(n, 4) for n in (-5, 0, 1, 4, 5)] == [-1, 0, 1, 1, 2]
    check(lambda x: tw.cdiv(x, 4), np.int32([-1, 0, 1, 1, 2]), np.int32([-5, 0, 1, 4, 5]))
