"""Gradients through a `score_mod`, and for what it captures and `alibi_slopes`."""

import functools
import math
from typing import Any, NamedTuple

import pytest
import torch
from accuracy import normal
from launches import launches
from ops.flash import gradients
from ops.flash.storage import BF16, DENSE, F16, F32, VARLEN, sequences
from torch.testing import assert_close

import tilewright as tw

LENGTHS = [(70, 150), (0, 40), (135, 50), (2, 0), (1, 1)]


def relative(table, score, b, h, i, j):
    return score + table[h, i - j]


def buckets(table, score, b, h, i, j):
    return score * table[0, 0] + table[h, (i - j).abs().clamp(max=7)]


def capped(table, score, b, h, i, j):
    limit = 1 + table[b, h].abs()
    return limit * (score / limit + table[1, i] * table[2, j]).tanh()


def decay(table, score, b, h, i, j):
    """Its slopes are not finite in the padding, where the table reads as 0."""
    return score / (table[h, j].abs() + (j < 150)) - table[h, i].abs().log() * (j % 3)


CASES = {
    "relative": (DENSE, relative, (2, 300), BF16, {"causal": True}),
    "buckets": (VARLEN, buckets, (2, 8), F16, {"window": (37, 5), "through_lse": True}),
    "capped": (VARLEN, capped, (5, 150), F32, {"softcap": 2.0, "dropout_p": 0.3, "seed": 5}),
    "decay": (DENSE, decay, (2, 150), BF16, {"mask_mod": lambda b, h, i, j: (i + j) % 5 > 0}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.costly("simulator", *CASES.keys() - {"relative"})
def test_a_learned_table_meets_the_rule(device, name):
    storage, mod, shape, dtype, options = CASES[name]
    table = normal(*shape, dtype=dtype, device=device, seed=7)
    for lengths in storage.batches(LENGTHS):
        batch = sequences(lengths, device, types=(dtype, dtype))
        gradients.check(storage, batch, score_mod=mod, table=table, **options)


@pytest.mark.costly
@pytest.mark.parametrize("size", [128, 256, 512])
def test_full_sized_tiles_with_a_bias_slopes_and_sinks(device, size):
    new = functools.partial(normal, dtype=F32, device=device)
    batch = sequences([(150, 200)], device, sizes=(size, size))
    options = {"bias": new(150, 200), "alibi_slopes": new(2).abs() / 30, "sinks": new(2, seed=1)}
    gradients.check(
        DENSE, batch, score_mod=buckets, table=new(2, 8), diagonal=9, causal=True, **options
    )


@pytest.mark.costly
@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (3, 2)], ids=str)
def test_slopes_get_the_sum_over_what_they_broadcast_to(device, shape):
    slopes = (normal(6, dtype=F32, device=device).abs() / 9)[: math.prod(shape)].reshape(shape)
    inputs, whole = qkv(device, 3), slopes.expand(3, 2).clone().requires_grad_()
    found, expected = (
        torch.autograd.grad(tw.ops.attention(*inputs, alibi_slopes=x).square().sum(), x)[0]
        for x in (slopes.requires_grad_(), whole)
    )
    assert_close(found, expected.sum_to_size(shape), rtol=1e-4, atol=1e-4)


def qkv(device="cpu", batch=1):
    return list(normal(3, batch, 40, 2, 16, dtype=F32, device=device))


def in_float64(q, k, v, score_mod):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    h, i = torch.arange(2)[:, None, None], torch.arange(40)[:, None]
    return (score_mod(q @ k.mT / 4, 0, h, i, i.T).softmax(-1) @ v).transpose(1, 2)


def assert_learns(attention, mod, parameters):
    dout = normal(1, 40, 2, 16, dtype=F32, seed=9)
    found, expected = (
        torch.autograd.grad(x(*qkv(), score_mod=mod), parameters, dout)
        for x in (attention, in_float64)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


class Bias(torch.nn.Module):
    """Python alone could compute `self.log_scale.exp()`, and would lose its gradient."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(normal(2, 80, dtype=F32))
        self.log_scale = torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, score, b, h, i, j):
        return score * self.log_scale.exp() + self.table[h, i - j]


@pytest.mark.costly
def test_a_module_trains_after_it_has_served():
    bias = Bias()
    with torch.no_grad():
        tw.ops.attention(*qkv(), score_mod=bias)
    for _ in range(3):
        assert_learns(tw.ops.attention, bias, list(bias.parameters()))
        with torch.no_grad():
            bias.log_scale += 0.1


class Pair(NamedTuple):
    left: Any
    right: Any


@pytest.mark.costly
@pytest.mark.parametrize("compiled", [False, True])
def test_every_way_to_capture_a_tensor(compiled):
    a, b, c, d = (normal(2, 40, dtype=F32, seed=n).requires_grad_() for n in range(4))
    pair, named, frozen = Pair(a, b), {"again": a}, a.detach()

    def mod(score, _, h, i, j, default=c, *, keyword=d):
        products = pair.left[h, i] * pair.right[h, j] + default[h, i] * keyword[h, j]
        return score + products + named["again"][h, j] * frozen[h, i]

    attention = tw.ops.attention
    if compiled:
        torch._dynamo.reset()
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_learns(attention, mod, [a, b, c, d])


@pytest.mark.costly
@pytest.mark.parametrize("kind", [torch.Tensor.numpy, torch.Tensor.detach, torch.nn.Parameter])
def test_the_backward_op_takes_names(kind):
    learned = [normal(2, 80, dtype=F32).requires_grad_(), torch.ones(2, requires_grad=True)]

    def options(table, slopes):
        return {"score_mod": lambda *x: relative(table, *x), "alibi_slopes": slopes}

    results = tw.ops.attention(*qkv(), return_lse=True, **options(*learned))
    expected = torch.autograd.grad(results[0], learned, results[0])
    arrays = [kind(x.detach()) for x in (results[0], *qkv(), *results)]
    given = options(*(kind(x.detach()) for x in learned))
    for names in [("score_mod.table", "alibi_slopes")] * 3:
        grads, found = tw.ops.attention_backward(*arrays, learned=names, **given)
        assert grads.q.shape == arrays[1].shape
        assert_close([torch.as_tensor(x) for x in found], list(expected), rtol=1e-4, atol=1e-4)


def test_what_cannot_be_learned_is_named(switch):
    x, table, places = torch.zeros(1, 4, 2, 16), torch.zeros(9), torch.arange(4)
    arrays = x, x, x, x, x, torch.zeros(1, 2, 4)
    backward = functools.partial(
        tw.ops.attention_backward, *arrays, score_mod=lambda s, b, h, i, j: s + table[places[j]]
    )
    with pytest.raises(tw.Error, match=r"'score_mod.places'; .* are score_mod.table$"):
        backward(learned=["score_mod.places"])
    with pytest.raises(tw.Error, match="tuple of names"):
        backward(learned=[table])
    with pytest.raises(tw.Error, match="drop deterministic=True"):
        backward(learned=["score_mod.table"], deterministic=True)
    switch(True)
    with pytest.raises(tw.Error, match="drop use_deterministic_algorithms"):
        backward(learned=["score_mod.table"])
    switch(True, warn_only=True)
    with pytest.warns(UserWarning, match="score_mod.table is added atomically"):
        assert launches("sm_90a", backward, learned=["score_mod.table"])
