"""Mods index as FlexAttention's do, and follow the objects that they read."""

import collections
import dataclasses
import os
import types

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks
from torch.testing import assert_close

import tilewright as tw
from tilewright.driver.variant import Variant

LENGTH = 64
INDEX = torch.arange(LENGTH)


def qkv(device):
    generator = torch.Generator().manual_seed(0)
    return [x.to(device) for x in torch.randn(3, 1, LENGTH, 2, 32, generator=generator)]


def reference(q, k, v, bias):
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) * 32**-0.5
    return torch.einsum(
        "bhij,bjhd->bihd", (scores + bias.to(q.device)).softmax(-1), v.double()
    ).float()


def window(width):
    return torch.where((INDEX[:, None] - INDEX).abs() < width, 0, -torch.inf)


def test_negative_indices_count_from_the_end(device):
    (q, k, v), table = qkv(device), torch.linspace(-2, 2, 256, device=device).view(2, 128)
    out = tw.ops.attention(
        q,
        k,
        v,
        score_mod=lambda score, b, h, i, j: score + table[h - 2, i - j] * table[-1][-1],
        mask_mod=lambda b, h, i, j: table[1, -j - 1] > 1.5,
    )
    hidden = torch.where(table[1, -INDEX - 1] > 1.5, 0, -torch.inf)
    assert_close(out, reference(q, k, v, table[:, INDEX[:, None] - INDEX] * 2 + hidden))


class Layer(torch.nn.Module):
    def mask(self, b, h, i, j):
        return abs(i - j) < self.width.item()


def test_a_buffer_is_loaded_after_the_first_call(interpreted, hardware):
    (q, k, v), layer = qkv(hardware), Layer()
    layer.register_buffer("width", torch.tensor(0, device=hardware))
    for width in 3, 20:
        layer.load_state_dict({"width": torch.tensor(width)})
        assert_close(
            tw.ops.attention(q, k, v, mask_mod=layer.mask), reference(q, k, v, window(width))
        )


@pytest.mark.gpu
def test_a_replay_follows_a_setting_of_the_process(monkeypatch):
    def mask(b, h, i, j):
        return abs(i - j) < int(os.getenv("WIDTH"))

    q, k, v = qkv("cuda")
    for width in 3, 3, 3, 20, 20, 20, 3:
        monkeypatch.setenv("WIDTH", str(width))
        assert_close(tw.ops.attention(q, k, v, mask_mod=mask), reference(q, k, v, window(width)))


SETTINGS = types.ModuleType("settings")


def mask_of_settings(b, h, i, j):
    return abs(i - j) < SETTINGS.width


def attend(q, k, v):
    return tw.ops.attention(q, k, v, mask_mod=mask_of_settings)


def attend_with_copies_saved(q, k, v):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return attend(q, k, v)


@pytest.mark.parametrize("how", ["eager", "copies saved", "compiled"])
@pytest.mark.costly("compiled")
def test_each_backward_pass_sees_what_its_forward_pass_saw(interpreted, how):
    call = attend_with_copies_saved if how == "copies saved" else attend
    if how == "compiled":
        call = torch.compile(attend, backend="aot_eager", fullgraph=True)
    q, k, v = qkv("cpu")
    outs = {}
    for SETTINGS.width in 3, 20:
        outs[SETTINGS.width] = call(q.requires_grad_(), k, v)
    SETTINGS.width = 9
    for width, out in outs.items():
        expected = torch.autograd.grad(reference(q, k, v, window(width)).sum(), q)
        assert_close(torch.autograd.grad(out.sum(), q), expected)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda x: getattr(x, "absent", 3), lambda x: setattr(x, "absent", 9)),
        (lambda x: sum(x.widths), lambda x: x.widths.append(9)),
        (lambda x: x.table[0][1].item(), lambda x: x.table.fill_(9)),
    ],
)
def test_a_backward_pass_sees_what_joined_masks_saw(interpreted, read, change):
    (q, k, v), holder = qkv("cpu"), types.SimpleNamespace(table=torch.full((2, 2), 3))
    holder.widths = [1, 2]
    mask = and_masks(lambda b, h, i, j: j >= 0, lambda b, h, i, j: abs(i - j) < read(holder))
    out = tw.ops.attention(q.requires_grad_(), k, v, mask_mod=mask)
    change(holder)
    expected = torch.autograd.grad(reference(q, k, v, window(3)).sum(), q)
    assert_close(torch.autograd.grad(out.sum(), q), expected)


def test_a_backward_pass_refuses_a_deque_that_changed_in_place(interpreted):
    (q, k, v), holder = qkv("cpu"), types.SimpleNamespace(widths=collections.deque([1, 2]))
    out = tw.ops.attention(
        q.requires_grad_(), k, v, mask_mod=lambda b, h, i, j: abs(i - j) < sum(holder.widths)
    )
    holder.widths.append(9)
    with pytest.raises(tw.Error, match="a deque was changed in place"):
        out.sum().backward()


@dataclasses.dataclass
class Step:
    """As a server describes each step, in an object that it makes anew."""

    documents: torch.Tensor
    offset: int

    def mask(self, b, h, i, j):
        return (self.documents[i] == self.documents[j]) & (j <= i + self.offset)

    def bias(self):
        return torch.where(self.mask(0, 0, INDEX[:, None], INDEX).cpu(), 0, -torch.inf)


@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.costly)])
def test_backward_passes_see_the_tensors_and_numbers_of_their_own_step(
    interpreted, how, monkeypatch
):
    made, make = [], Variant.__init__
    monkeypatch.setattr(Variant, "__init__", lambda *x: made.append(x) or make(*x))
    call = (
        torch.compile(tw.ops.attention, backend="aot_eager")
        if how == "compiled"
        else tw.ops.attention
    )
    (q, k, v), step, pending = qkv("cpu"), Step(INDEX, 0), []
    for offset in range(4):
        step = Step(INDEX, 0) if offset % 2 else step
        step.documents, step.offset = INDEX // (9 + offset), offset
        pending.append((call(q.requires_grad_(), k, v, mask_mod=step.mask), step.bias()))
    step.documents, step.offset, counts = INDEX, -1, []
    for out, bias in pending:
        expected = reference(q, k, v, bias)
        assert_close(out, expected)
        assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))
        counts.append(len(made))
    assert counts[1] == counts[-1]
    assert all(count <= 4 for count in collections.Counter(x[1].name for x in made).values())


def test_autograd_knows_the_tensors_of_an_object(interpreted):
    (q, k, v), step = qkv("cpu"), Step(INDEX // 9, 0)
    out = tw.ops.attention(q.requires_grad_(), k, v, mask_mod=step.mask)
    step.documents += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

    class Bias(torch.nn.Module):
        def forward(self, score, b, h, i, j):
            return score + self.table[h, j]

    (bias := Bias()).table = torch.nn.Parameter(torch.linspace(-2, 2, 2 * LENGTH).view(2, -1))
    assert tw.ops.attention(q.detach(), k, v, score_mod=bias).requires_grad
    with torch.no_grad():
        assert_close(
            tw.ops.attention(q, k, v, score_mod=bias), reference(q, k, v, bias.table[:, None])
        )
