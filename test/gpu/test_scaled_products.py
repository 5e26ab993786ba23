"""MX, fp8 and expert products at full size, with huge offsets, and in graphs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from accuracy import errors, normal
from gpu.placement import spread
from ops.mx_reference import check_moe, check_scaled_matmul, random_operand

import tilewright as tw

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def operand(kind, *shape, seed=0):
    return random_operand(kind, *shape, device="cuda", seed=seed)


def choices(tokens, k, experts, seed=0):
    """Ids and their weights."""
    scores = normal(tokens, experts, dtype=torch.float32, device="cuda", seed=seed)
    weights, ids = scores.topk(k)
    return ids, weights.softmax(-1)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(16, 28672, 2048), (1, 2880, 2880), (30, 4096, 8192), (64, 999, 4128), (2500, 5760, 2880)],
)
def test_large_scaled_matmul(m, n, k):
    a, b = operand(BF16, m, k), operand("mxfp4", n, k)
    result = tw.ops.scaled_matmul(a, b)
    check_scaled_matmul(result, a, b)
    for _ in range(10):
        assert torch.equal(tw.ops.scaled_matmul(a, b), result)


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (1008, 2000, 16384)])
def test_fp8_is_as_accurate_as_cublas(m, n, k):
    a, b = operand(torch.float8_e4m3fn, m, k), operand(torch.float8_e4m3fn, n, k, seed=1).T
    one, exact = torch.ones((), device="cuda"), a.double() @ b.double()
    ours = tw.ops.matmul(a, b, a_scale=one, b_scale=one, out_dtype=torch.float32)
    theirs = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
    assert errors(ours, exact).norm() <= 1.1 * errors(theirs, exact).norm()


@pytest.mark.parametrize("kind", ["mxfp4", BF16])
@pytest.mark.parametrize("tokens", [1, 128, 600, 16384])
def test_many_experts(kind, tokens):
    arguments = operand(BF16, tokens, 2880), operand(kind, 32, 520, 2880), *choices(tokens, 4, 32)
    result = tw.ops.moe_matmul(*arguments)
    check_moe(result, *arguments)
    for _ in range(10):
        assert torch.equal(tw.ops.moe_matmul(*arguments), result)


@pytest.mark.parametrize("kind", ["mxfp4", BF16])
def test_wild_ids_give_zeros(kind):
    ids, weights = choices(500, 4, 8)
    wild = torch.tensor([-1, 8, -2, 10**6, 2**31 - 1, -(2**31), 2**32 + 1, 2**62], device="cuda")
    ids[::3, 1] = wild.repeat(21)[:167]
    arguments = operand(BF16, 500, 256), operand(kind, 8, 264, 256), ids, weights
    check_moe(tw.ops.moe_matmul(*arguments), *arguments)


@pytest.mark.parametrize("kind", ["mxfp4", BF16])
def test_a_graph_replay_sees_new_routing(kind):
    a, w, (ids, weights) = operand(BF16, 300, 256), operand(kind, 8, 264, 256), choices(300, 2, 8)
    tw.ops.moe_matmul(a, w, ids, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tw.ops.moe_matmul(a, w, ids, weights)
    for new in (choices(300, 2, 8, seed=1)[0], torch.full_like(ids, 7), torch.full_like(ids, -1)):
        ids.copy_(new)
        graph.replay()
        check_moe(out, a, w, ids, weights)


def test_a_graph_replay_sees_a_new_scale():
    a, b = operand(torch.float8_e4m3fn, 64, 128), operand(torch.float8_e4m3fn, 128, 256)
    scale = torch.ones((), device="cuda")
    expected = tw.ops.matmul(a, b, a_scale=scale) * 4
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tw.ops.matmul(a, b, a_scale=scale)
    scale.fill_(4)
    graph.replay()
    assert torch.equal(out, expected)


def test_offsets_past_32_bits():
    a, w, (ids, _) = operand(BF16, 40, 512), operand("mxfp4", 3, 136, 512), choices(40, 2, 3)
    far_a, far_w = spread(a), tw.ops.MXTensor(*map(spread, (w.data, w.scales)), w.format)
    assert torch.equal(tw.ops.moe_matmul(far_a, far_w, ids), tw.ops.moe_matmul(a, w, ids))
    assert torch.equal(far_w.dequantize(), w.dequantize())
    assert torch.equal(*(tw.ops.quantize_mx(x, "mxfp4").data for x in (far_a, a)))


def test_a_result_past_31_bits():
    a, w = operand(BF16, 2**17 + 8, 32), operand("mxfp4", 4, 4096, 32)
    ids = choices(len(a), 4, 4)[0]
    check_moe(tw.ops.moe_matmul(a, w, ids)[-64:], a[-64:], w, ids[-64:])


def test_the_example_on_tensors():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mx_moe.py"))
    *arrays, checkpoint = layer = example["random_layer"]()

    def tensor(x):
        wide = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
        return torch.tensor(wide).to("cuda", getattr(torch, x.dtype.name))

    tensors = {name: tensor(x) for name, x in checkpoint.items()}
    result = example["expert_layer"](*map(tensor, arrays), tensors).cpu().numpy()
    exact, plain = (example["reference"](*layer, x) for x in (np.float64, arrays[0].dtype))
    assert abs(result - exact).max() <= 2 * abs(plain - exact).max() + 1e-5
