import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from ops.mx_reference import check_moe, random_operand, surrounded, with_gpu

import tilewright as tw
from tilewright.ops.gemm import moe, routing
from tilewright.runtime.arrays import describe

BF16, F32 = torch.bfloat16, torch.float32


def layer(device, tokens=14, k=3, experts=5, left=BF16, right="mxfp4", n=136, length=96):
    """Some ids are -1, and expert 1 has no tokens."""
    generator = torch.Generator().manual_seed(tokens)
    ids = torch.randint(-1, experts, (tokens, k), generator=generator)
    ids[ids == 1] = 0
    a = random_operand(left, tokens, length, device=device)
    w = random_operand(right, experts, n, length, device=device, seed=1)
    return a, w, ids.to(device), torch.rand(tokens, k, generator=generator).to(device)


def check(*arguments, **options):
    result = tw.ops.moe_matmul(*arguments, **options)
    check_moe(result, *arguments)
    return result


def check_routes(ids, experts, rows):
    routes = routing.route(describe(ids), experts, rows)
    order, tile_experts, ends = (x.owner.cpu().numpy() for x in routes)
    flat = ids.cpu().numpy().ravel()
    flat = np.where((flat < 0) | (flat >= experts), experts, flat)
    groups = [np.flatnonzero(flat == expert) for expert in range(experts + 1)]
    groups = [np.pad(x, (0, -len(x) % rows), constant_values=-1) for x in groups]
    assert_array_equal(order[: ends[-1] * rows], np.concatenate(groups))
    tiles = [len(x) // rows for x in groups]
    assert_array_equal(ends, np.cumsum(tiles))
    assert_array_equal(tile_experts[: ends[-1]], np.arange(experts + 1).repeat(tiles))


@pytest.mark.parametrize(
    ("tokens", "k", "experts", "rows"),
    [(1, 1, 0, 16), (30, 8, 200, 72), (1024, 4, 3, 256), (4099, 3, 70, 16), (70001, 2, 2, 16)],
)
def test_routing_is_a_stable_sort(hardware, tokens, k, experts, rows):
    ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, k), np.int32)
    check_routes(torch.from_numpy(ids).to(hardware), experts, rows)


@pytest.mark.parametrize(("right", "tokens"), [("mxfp4", 14), (BF16, 14), with_gpu(BF16, 150)])
def test_experts(device, right, tokens):
    check(*layer(device, tokens, right=right))


@pytest.mark.parametrize(("left", "right"), [("mxfp8_e4m3", "mxfp4"), with_gpu(F32, F32)])
def test_other_operands(hardware, left, right):
    check(*layer(hardware, left=left, right=right))


def test_a_row_for_each_choice_without_weights(hardware):
    _, w, ids, _ = layer(hardware)
    a = random_operand(BF16, *ids.shape, 96, device=hardware)
    assert check(a, w, ids, out_dtype=F32).dtype == F32


def test_one_expert_takes_every_token(hardware):
    a, w, ids, weights = layer(hardware)
    for only in (4, -1):
        check(a, w, torch.full_like(ids, only), weights)


def test_strides_and_bytes_beyond_views(hardware):
    arguments = layer(hardware)
    inside = tw.ops.moe_matmul(*(surrounded(x, 3) for x in arguments))
    assert torch.equal(inside, check(*arguments))


def test_the_weights_gradient_follows_strides(hardware):
    a, w, ids, _ = layer(hardware, right=BF16)
    dout = random_operand(BF16, *ids.shape, w.shape[1], device=hardware)
    found = moe.moe_weight_gradient(*(surrounded(x, 8) for x in (dout, a, ids)), len(w), F32)
    is_chosen = ids[..., None] == torch.arange(len(w), device=hardware)
    expected = torch.einsum("tje,tjn,tk->enk", is_chosen.float(), dout.float(), a.float())
    torch.testing.assert_close(found, expected)


def test_ids_that_name_no_expert_give_zeros_whatever_else_is_there(device, monkeypatch):
    monkeypatch.setattr(moe, "_check_ids", lambda *_: None)  # as for ids on a GPU
    a, w, ids, weights = layer(device)
    ids[:2] = torch.tensor([[-1, 5, -7], [2**31 - 1, 2**32, -(2**63)]])
    a[:2], weights[:2] = torch.nan, torch.nan
    check(a, w, ids, weights)


@pytest.mark.parametrize("axis", ["tokens", "k", "experts", "n", "length"])
def test_empty_axes(hardware, axis):
    check(*layer(hardware, **{axis: 0}))


def test_the_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mx_moe.py"))
    assert example["main"]() == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk_ids": torch.tensor([[0, 1], [5, 0]])}, r"topk_ids\[1, 0\] is 5, but w has 5"),
        ({"topk_ids": torch.tensor([[0, -2], [0, 0]])}, r"topk_ids\[0, 1\] is -2"),
        ({"topk_ids": torch.zeros(2, 2)}, "topk_ids is f32"),
        ({"topk_weights": torch.zeros(2, 3)}, r"topk_weights has shape \(2, 3\)"),
        ({"a": torch.zeros(2, 3, 96)}, r"a \(2, 3, 96\)"),
        ({"a": torch.zeros(2, 64)}, r"a \(2, 64\), w \(5, 136, 96\)"),
        ({"w": torch.zeros(8, 96)}, r"\(E, N, K\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("a", "w", "topk_ids", "topk_weights"), layer("cpu", tokens=2, k=2)))
    with pytest.raises(tw.Error, match=message):
        tw.ops.moe_matmul(**arguments | change)
