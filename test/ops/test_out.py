"""`out=` may have any strides, and may be an input."""

import pytest
import torch
from accuracy import assert_accurate, normal, plain_attention

import tilewright as tw
from tilewright import ops

BF16 = torch.bfloat16


def whole(*shape, device, dtype=BF16):
    """Small integers, whose products add up exactly."""
    return normal(*shape, dtype=torch.float32, device=device).round().to(dtype)


def product(op, a, w, **options):
    if op == "moe_matmul":
        ids = torch.zeros(len(a), 2, dtype=torch.int32, device=a.device)
        return ops.moe_matmul(a, w[None], ids, **options)
    return getattr(ops, op)(a, w.T if op == "matmul" else w, **options)


@pytest.mark.costly("4104", "simulator")
@pytest.mark.parametrize("k", [64, 4104])
@pytest.mark.parametrize("op", ["matmul", "scaled_matmul", "moe_matmul"])
def test_a_strided_out_gives_the_type(device, op, k):
    a, w = whole(9, k, device=device), whole(72, k, device=device)
    room = torch.full((9, 3, 80), 7.0, device=device)
    out = room[:, :2, :72] if op == "moe_matmul" else room[:, 0, :72]
    assert product(op, a, w, out=out) is out
    expected = torch.full_like(room, 7.0)
    expected[:, : out.ndim - 1, :72] = (a.float() @ w.float().T)[:, None]
    assert torch.equal(room, expected)


@pytest.mark.parametrize("op", ["matmul", pytest.param("scaled_matmul", marks=pytest.mark.costly)])
def test_a_product_in_place(hardware, op):
    a, w = whole(600, 1200, device=hardware), whole(1200, 1200, device=hardware)
    for _ in range(4):  # the later calls are replayed
        expected = (a.float() @ w.float().T).to(BF16)
        assert torch.equal(product(op, x := a.clone(), w, out=x), expected)


def test_attention_over_its_own_keys(hardware):
    x = normal(1, 600, 2, 32, dtype=BF16, device=hardware)
    exact, plain = (plain_attention(y, y, y, 32**-0.5)[0] for y in (x.double(), x))
    assert_accurate(ops.attention(x, x, x, out=x, return_lse=True)[0], exact, plain)


def test_gradients_pass_through_out():
    a, w = whole(9, 64, device="cpu").requires_grad_(), whole(72, 64, device="cpu")
    out = torch.empty(9, 72)
    assert product("matmul", a, w, out=out) is out
    assert torch.equal(torch.autograd.grad(out.sum(), a)[0], w.sum(0).expand(9, 64))
    with pytest.raises(tw.Error, match=r"out is f32 \(9, 71\)"):
        product("matmul", a.detach(), w, out=torch.empty(9, 71))
