"""Rewritten arithmetic keeps its value on infinities, NaN, huge numbers and cancellation."""

import math
import operator
from contextlib import nullcontext
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from language import harness

import tilewright as tw
from tilewright.dialect.interpreter import evaluator

INF, NAN, LARGEST = math.inf, math.nan, float(np.finfo(np.float32).max)
EDGES = [0, 1e-45, 3e-45, 1e-39, 1.2e-38, 0.1, 1, 3, 2**24 - 1, 2e8, 1e10, 1e20, LARGEST, INF, NAN]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the same cases


@pytest.fixture(params=["cpu", "sm_90a", "gfx950", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    """Runs a kernel on NumPy arrays, and gives the last of them."""

    def placed(x):
        if isinstance(x, tuple):
            return tuple(map(placed, x))
        is_moved = request.param == "gpu" and isinstance(x, np.ndarray)
        return torch.from_numpy(x).cuda() if is_moved else x

    def run(kernel, *arguments, **constants):
        given = placed(arguments)
        with nullcontext() if request.param in ("cpu", "gpu") else tw.simulate(request.param):
            kernel(*given, **constants)
        return torch.as_tensor([x for x in given if hasattr(x, "shape")][-1]).cpu().numpy()

    return run


@tw.kernel
def mapped(inputs, out, numbers, *, functions):
    at = tw.grid(tw.cdiv(out.shape[1], 256)) * 256
    for row, function in enumerate(functions):
        out[row, at : at + 256] = function(*[x[at : at + 256] for x in inputs], *numbers)


@tw.kernel
def mapped_in_a_loop(inputs, out, numbers, *, functions):
    for at in range(0, out.shape[1], 256):
        for row, function in enumerate(functions):
            out[row, at : at + 256] = function(*[x[at : at + 256] for x in inputs], *numbers)


def on_the_cpu(kernel, inputs, out, numbers, **constants):
    kernel(inputs, out, numbers, **constants)
    return out


def apply(launch, functions, *inputs, numbers=(), kernel=mapped):
    """A row for each function, all from one compile."""
    out = np.zeros((len(functions), *inputs[0].shape), inputs[0].dtype)
    return launch(kernel, inputs, out, numbers, functions=tuple(functions))


def assert_same(found, expected):
    found, expected = np.float32(found), np.float32(expected)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


def division_operands(count):
    """Every pair of edge cases, any bits, and quotients near where whole numbers run out."""
    random, edges = np.random.default_rng(0), np.float32([*EDGES, *np.negative(EDGES)])
    bits = random.integers(0, 2**32, (2, count), np.uint32).view(np.float32)
    near = np.float32([bits[1] * 2 ** random.uniform(-2, 28, count), bits[1]])
    return np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)), bits, near], axis=1)


DIVISIONS = operator.mod, operator.floordiv


def test_float_division_is_numpys(launch):
    x, y = division_operands(1500)
    assert_same(apply(launch, DIVISIONS, x, y), [x % y, x // y])


@pytest.mark.parametrize("op", DIVISIONS)
def test_float_division_is_numpys_though_the_chips_is_two_units_off(op, monkeypatch):
    random, exact = np.random.default_rng(1), evaluator.RULES["arith.divf"]

    def rough(state, step, x, y):
        quotient = exact(state, step, x, y)
        moved = quotient.view(np.int32) + random.integers(-2, 3, quotient.shape, np.int32)
        is_usual = (abs(quotient) > 1e-44) & (abs(quotient) < 3e38)
        return np.where(is_usual, moved.view(np.float32), quotient)

    monkeypatch.setitem(evaluator.RULES, "arith.divf", rough)
    x, y = division_operands(30_000)

    def kernel(x, y, out, *, N):
        out[:N] = op(x[:N], y[:N])

    assert_same(harness.run(kernel, x, y, np.zeros_like(x), N=len(x)), op(x, y))


def test_division_of_halves_and_of_scalars(launch):
    x, y = np.random.default_rng(0).integers(0, 2**16, (2, 512), np.uint16).view(np.float16)
    assert_same(apply(launch, DIVISIONS, x, y), [x % y, x // y])
    of_scalars = lambda t, a, b: a % b + t, lambda t, a, b: a // b + t
    found = apply(launch, of_scalars, np.float32([0]), numbers=(1e20, 3.0))
    assert_same(found, divmod(np.float32([1e20]), np.float32(3))[::-1])


def test_powers_of_a_number(launch):
    bases = 10, 3, 2, 8, 1.5, 0.9, 1
    t = np.float32([*range(-36, 37), 0.3, -7.25, 1e30, -1e30, INF, -INF, NAN])
    for base, found in zip(bases, apply(launch, [lambda t, x=x: x**t for x in bases], t)):
        expected = np.float32(base ** np.float64(t))
        np.testing.assert_allclose(found, expected, rtol=6e-7, err_msg=str(base))
        whole = [n + 36 for n in range(37) if Fraction(base) ** n == float(expected[n + 36])]
        np.testing.assert_array_equal(found[whole], expected[whole], str(base))


def test_whole_powers_of_ten_convert_to_integers(launch):
    found = apply(launch, [lambda t: (10**t).astype(tw.i32)], np.arange(10, dtype=np.int32))
    assert found[0].tolist() == [10**n for n in range(10)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_power_of_halves_is_rounded_once(dtype):
    x, exponents = np.array([300, -0.003, 1.01, -1.27, 0.83, 7, 0, INF], dtype), (-3, -2, 5, 40)
    found = apply(on_the_cpu, [lambda t, n=n: t**n for n in exponents], x)
    assert_same(found, [(np.float64(x) ** n).astype(dtype) for n in exponents])


def test_a_negative_power_whose_inverse_is_out_of_range():
    x = np.float32([1e20, -3e19, 7e-20, 1e-30, 10, 0, INF, NAN])
    [out] = apply(on_the_cpu, [lambda t: t**-2], x)
    np.testing.assert_allclose(out, np.float32(np.float64(x) ** -2), rtol=3e-7, atol=2e-45)


SCALED = [
    ([0, 1, -1, 1e-37], -LARGEST, 0.0),
    ([1002, 1002.01, 1001.9], 100.0, -100200.0),
    ([17, 16.5], 10.0, -170.0),
    ([1, 0.5, 2], 3e38, -3e38),
    ([1, -1, 0, INF], INF, 1.0),
    ([1, INF, -INF, NAN], 0.0, 1.0),
    ([1, INF, -INF], 2.0, -INF),
    ([3, -40, 100, INF, -INF, NAN], 0.1, -8.3),
]
EXPONENTS = {
    "exp": (lambda t, a, b: tw.exp(t * a + b), lambda t, a, b: np.exp(t * a + b)),
    "scaled": (lambda t, a, b: tw.exp(t * a), lambda t, a, b: np.exp(t * a)),
    "less": (lambda t, a, b: tw.exp(-(t * a - b)), lambda t, a, b: np.exp(b - t * a)),
    "sigmoid": (
        lambda t, a, b: tw.sigmoid(b + a * t),
        lambda t, a, b: 1 / (1 + np.exp(-(t * a + b))),
    ),
}


@pytest.mark.parametrize("kernel", [mapped, mapped_in_a_loop], ids=["once", "loop"])
@pytest.mark.costly("gfx950-loop")
def test_an_exponent_with_run_time_scalars(launch, kernel):
    ours, numpys = zip(*EXPONENTS.values())
    for t, a, b in SCALED:
        t = np.resize(np.float32(t), 8)  # one length, and so one compile
        found = apply(launch, ours, t, numbers=(a, b), kernel=kernel)
        np.testing.assert_allclose(found, [x(t, a, b) for x in numpys], rtol=4e-6, atol=1e-37)


@pytest.mark.parametrize(("t", "a", "b"), SCALED)
def test_an_exponent_with_constants(t, a, b):
    ours, numpys = zip(EXPONENTS["exp"], EXPONENTS["scaled"])
    found = apply(on_the_cpu, [lambda t, f=f: f(t, a, b) for f in ours], t := np.float32(t))
    np.testing.assert_allclose(found, [x(t, a, b) for x in numpys], rtol=4e-6)


@tw.kernel
def shifted_rows(x, shifts, out, factor):
    out[:64, :256] = tw.exp(x[:64, :256] * factor - shifts[:64][:, None])


@tw.kernel
def softmax_step(x, out, factor, scale):
    out[:64, :256] = tw.online_softmax(x[:64, :256] * factor, -INF, 0.0, scale)[0]


def test_a_mask_times_the_least_float_less_a_line(launch):
    hidden = np.float32(np.arange(64 * 256).reshape(64, 256) % 3 == 0)
    out = launch(shifted_rows, hidden, np.zeros(64, np.float32), np.zeros_like(hidden), -LARGEST)
    np.testing.assert_array_equal(out, 1 - hidden)


@pytest.mark.parametrize(("factor", "scale"), [(1.0, LARGEST), (1e30, 1e30), (1e-30, 1e-30)])
def test_a_softmax_whose_scales_leave_the_range(launch, factor, scale):
    x = np.where(np.arange(64 * 256).reshape(64, 256) % 3, np.float32(0), np.float32(-INF))
    np.testing.assert_array_equal(launch(softmax_step, x, np.ones_like(x), factor, scale), x == 0)


@tw.kernel
def running_sum(x, out, first, factor, *, term):
    total = tw.full((16,), 1.0 if first is None else first, tw.f32)
    for i in range(x.shape[0]):
        total = (total if factor is None else total * factor) + tw.sum(term(x[i, :16, :64]), axis=1)
    out[:16] = total


@pytest.mark.parametrize("term", [operator.pos, abs])
def test_a_running_sum_times_infinity(launch, term):
    x, out = np.ones((2, 16, 64), np.float32), np.zeros(16, np.float32)
    assert (launch(running_sum, x, out, None, INF, term=term) == INF).all()


@pytest.mark.parametrize("size", [2.0**30, 2.0**127])
def test_a_running_sum_of_rows_that_cancel(launch, size):
    x, out = np.zeros((3, 16, 64), np.float32), np.zeros(16, np.float32)
    x[:, :, 0], x[:, range(16), range(3, 64, 4)] = size, -size
    assert (launch(running_sum, x, out, None, None, term=operator.pos) == 1).all()


def test_a_running_sum_whose_first_value_cancels(launch):
    x, out = np.zeros((2, 16, 64), np.float32), np.zeros(16, np.float32)
    x[0], x[1] = 2.0**30, 1
    assert (launch(running_sum, x, out, -(2.0**36), None, term=abs) == 64).all()


@tw.kernel
def added_dot(a, c, out):
    out[:64, :64] = c[:64, :64] + a[:64, :64] @ a[:64, :64]


def test_a_huge_addend_swallows_no_term_of_a_dot(launch):
    a, c = np.ones((64, 64), np.float32), np.full((64, 64), 2.0**30, np.float32)
    assert (launch(added_dot, a * 2, c, np.zeros_like(c)) == 2**30 + 256).all()


@tw.kernel
def halves_by_weights(a, codes, scales, out):
    out[:64, :64] = tw.scaled_dot(
        a[:64, :64], codes[:64, :64], b_scales=scales[:64, :2], b_format="mxfp8_e5m2"
    )


def test_halves_times_an_infinite_weight(launch):
    a, weights = np.zeros((64, 64), np.float16), np.zeros((64, 64), ml_dtypes.float8_e5m2)
    a[:, 0] = np.resize([1, 1.0068, -1.003, 6e-8, 65504, 0, INF, -INF, NAN], 64)
    weights[:, 0] = np.resize([INF, -INF, 0, 1.5], 64)
    scales, out = np.full((64, 2), 127, np.uint8), np.zeros((64, 64), np.float32)
    out = launch(halves_by_weights, a, weights.view(np.uint8), scales, out)
    np.testing.assert_array_equal(out, np.outer(np.float32(a[:, 0]), np.float32(weights[:, 0])))
