"""`tw.vjp`, against PyTorch's autograd in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from accuracy import normal
from torch.testing import assert_close

import tilewright as tw
from tilewright.language.autodiff import slopes

M, N = 6, 9


@tw.kernel
def differentiate(x, y, table, arriving, gradients, *, function):
    dx, dy, dtable = gradients
    result, pullback = tw.vjp(lambda a, b: function(a, b, table), x[:M, :N], y[:N])
    dx[:M, :N], dy[:N] = pullback(
        tw.broadcast_to(arriving[:M, :N], result.shape), {"table": dtable}
    )


def check(function, reference=None, device="cpu", rounded=False):
    """The function takes a matrix, a row and an array."""
    shapes = (M, N), (N,), (5, N), (M, N)
    *inputs, arriving = (normal(*x, dtype=torch.float32, seed=n) for n, x in enumerate(shapes))
    inputs = [x.round() if rounded else x for x in inputs]
    found = [torch.zeros_like(x, device=device) for x in inputs]
    differentiate(*(x.to(device) for x in (*inputs, arriving)), found, function=function)
    wide = [x.double().requires_grad_() for x in inputs]
    result = (reference or function)(*wide) + 0 * wide[0]
    expected = torch.autograd.grad(result, wide, arriving.double(), materialize_grads=True)
    assert_close([x.cpu() for x in found], [x.float() for x in expected], rtol=2e-5, atol=2e-5)


SMOOTH = {
    "arithmetic": lambda x, y, t: (x - y) * -x / (2 + y * y) + 3 * x / 7 + 1 / (x.abs() + 1),
    "exponentials": lambda x, y, t: x.exp() + y.exp2() * x.expm1() + x.tanh() + (x * y).erf(),
    "logarithms": lambda x, y, t: x.abs().log() + y.abs().log2() * (x * x).log1p(),
    "roots": lambda x, y, t: x.abs().sqrt() + (y * y + 1).rsqrt() * x.sin() + (x * y).cos(),
    "powers": lambda x, y, t: (x.abs() + 1) ** y + 0.9**x + x**3 + (y + 4) ** -3 + 2**y,
    "remainders": lambda x, y, t: x % (y + 4) + (9 * x).fmod(y - 4) + (9 * x) % y.exp(),
    "steps": lambda x, y, t: x * (x.floor() + y.ceil() + x.round() + (x > y) + (3 * y).int()),
    "activations": lambda x, y, t: F.gelu(x) + F.silu(y) + F.softsign(x) + F.logsigmoid(x),
    "saturated": lambda x, y, t: (200 * x).sigmoid() + F.softplus(200 * x) + F.elu(200 * y),
    "detached": lambda x, y, t: x * x.detach() + (y * x).detach() + t[1, 2].item() * y,
    "reductions": lambda x, y, t: x.sum(0) * x.amax(1, True) + y.amin() * x,
    "parts": lambda x, y, t: x[1:2, 3:4] * x[2] + y[4] + x.T.reshape(M, N) * y,
    "loads": lambda x, y, t: x * t[1, :N] + t[2, 3] * y + t[1:3, :N].sum(0).tanh(),
    "rows": lambda x, y, t: x * (t[0] * t[1]).exp().sum() + t[3].amax() * y,
    "dots": lambda x, y, t: (x @ x.T) @ x * y,
    "nothing": lambda x, y, t: x.new_ones((M, N)),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_each_rule(name):
    with tw.simulate("interpreter"):
        check(SMOOTH[name])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, t: x.relu() + x.abs() * y + x.sign() + F.leaky_relu(x) + x.fmod(3),
        lambda x, y, t: x.clamp(-1, 1) + x.clamp(min=y) * 2 + y.clamp_max(0) + x.amax(1, True),
        lambda x, y, t: (
            torch.maximum(x, y) + 3 * torch.minimum(x, y) + 3.0**x + x.abs() ** (y * y + 1)
        ),
    ],
)
def test_corners_and_ties(function):
    with tw.simulate("interpreter"):
        check(function, rounded=True)


def test_the_unused_side_of_a_where_gives_no_nan():
    with tw.simulate("interpreter"):
        check(
            lambda x, y, t: tw.where(x > 0, tw.sqrt(x) * y, tw.fma(x, y, x // 0.3)),
            lambda x, y, t: torch.where(x > 0, x.abs().sqrt() * y, x * y),
        )


def test_every_float_op_has_a_rule():
    from tilewright.dialect import ops

    names = {x for x in ops.TABLE if x.startswith("math.") or x.endswith("f")}
    never_built = {"arith.maxnumf", "arith.minnumf"}
    assert names - {*slopes.RULES, *slopes.FLAT, *never_built} == {"math.absi", "scf.if"}


def moved(x, y, t):
    rows, columns = tw.arange(M)[:, None], tw.arange(N)
    joined = tw.concatenate([x[:, ::2], x[:, :4]], axis=1)
    return joined * t[rows % 5, (rows * columns) % N] + tw.cumsum(x, 1) * y[columns // 2]


def moved_in_pytorch(x, y, t):
    rows, columns = torch.arange(M)[:, None], torch.arange(N)
    joined = torch.cat([x[:, ::2], x[:, :4]], 1)
    return joined * t[rows % 5, (rows * columns) % N] + x.cumsum(1) * y[columns // 2]


def recurrence(x, y, t):
    state, count = x, 0
    for k in range(1, t.shape[0]):
        if t[k, 0] > 0:
            state = (state * t[k, :N]).tanh() + y
        else:
            for _ in range(k):
                state = state * y.cos() + x.clamp(min=0)
    while count < 7 and state.amax() < 30:
        state, count = state * (2 + t[0, 1].abs()), count + 1
    return state / 30


@pytest.mark.costly
@pytest.mark.parametrize(
    "pair", [(moved, moved_in_pytorch), (recurrence, None)], ids=["moved", "loops"]
)
def test_compiled(device, pair):
    check(*pair, device)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y, t: tw.bitcast(tw.bitcast(x, tw.i32) + 1, tw.f32), "has no derivative"),
        (lambda x, y, t: tw.atomic_add(t, (0, 0), 1.0) + x, "cannot write arrays"),
        (lambda x, y, t: x > math.pi, "needs floats"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tw.Error, match=message):
        check(function)
