"""Calls whose main loop runs a given number of times, and ends inside a tile. Each is checked."""

import math
import runpy
from pathlib import Path

import torch
from accuracy import assert_accurate, check_matmul, normal, plain_attention
from ops import test_quantized_products as quantized
from ops.flash import gradients, reference
from ops.flash.storage import SMALL_PAGES, VARLEN, Storage, offsets, sequences
from ops.mx_reference import check_scaled_matmul, random_operand

import tilewright as tw

BLACKWELL = ["sm_100f", "sm_100a", "sm_120f", "sm_120a"]
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
EXAMPLES = Path(__file__).parents[2] / "examples"
matmul, attention = (runpy.run_path(str(EXAMPLES / f"{x}.py"))[x] for x in ("matmul", "attention"))
SHALLOW = matmul.with_options(stages=3)  # by default its rings would fill shared memory


def run_matmul(iterations, rows=136, kernel=SHALLOW, BM=128):
    k = max(64 * iterations - 24, 0)
    a, b = normal(rows, 576, dtype=BF16), normal(576, 120, dtype=BF16, seed=1)
    out = a.new_full((rows, 120), math.nan)
    kernel(a[:, :k], b[:k], out, BM=BM, BN=128, BK=64)
    check_matmul(out, a[:, :k], b[:k])


def run_pairs(iterations, rows=136):
    run_matmul(iterations, rows, matmul.with_options(pairs=True, stages=4), BM=256)


def run_nvfp4(iterations, rows=100):
    k = max(256 * iterations - 96, 0)
    a, b = (quantized.random_operand("nvfp4", n, k, device="cpu", seed=n) for n in (rows, 120))
    quantized.check(tw.ops.scaled_matmul(a, b), lambda x, y: x @ y.T, a, b)


def run_attention(iterations):
    q = normal(1, 100, 1, 64, dtype=BF16)
    k, v = (normal(1, 64 * iterations - 20, 1, 64, dtype=BF16, seed=x) for x in (1, 2))
    out = torch.full_like(q, math.nan)
    attention.with_options(roles=True)(q, k, v, out, 64**-0.5, D=64, BM=128, BN=64)
    exact = plain_attention(q.double(), k.double(), v.double())[0]
    assert_accurate(out, exact, plain_attention(q, k, v)[0])


def run_paged(iterations):
    batch = sequences([(100, 64 * iterations - 20)], "cpu", heads=(1, 1), sizes=(128, 128))
    SMALL_PAGES.check(batch, splits=1)


def run_backward(iterations):
    lengths = [(64 * iterations - 20, 50), (50, 64 * iterations - 20)]
    gradients.check(VARLEN, sequences(lengths, "cpu", heads=(1, 1), sizes=(64, 64)))


def run_mx(iterations):
    a, b = (random_operand("mxfp4", n, 256 * iterations - 96, seed=n) for n in (100, 120))
    check_scaled_matmul(tw.ops.scaled_matmul(a, b), a, b)


def run_mx_weights(iterations):
    k = 128 * iterations - 32
    a, b = random_operand(BF16, 100, k), random_operand("mxfp4", 120, k, seed=1)
    check_scaled_matmul(tw.ops.scaled_matmul(a, b), a, b)


def run_block_fp8(iterations):
    k = max(128 * iterations - 48, 0)
    a, b = normal(100, k, dtype=FP8), normal(136, k, dtype=FP8, seed=1).T
    a_scale, b_scale = (
        normal(*shape, dtype=torch.float32).exp() for shape in ((100, iterations), (iterations, 2))
    )
    result = tw.ops.matmul(a, b, a_scale=a_scale, b_scale=b_scale)
    quantized.check(result, torch.matmul, *quantized.with_block_scales(a, b, a_scale, b_scale))


def run_experts(iterations):
    k = max(64 * iterations - 24, 0)
    a, w = normal(40, k, dtype=BF16), normal(4, 136, k, dtype=BF16, seed=1)
    ids, weights, bias = quantized.routing("cpu")
    result = tw.ops.moe_matmul(a, w, ids, weights, bias=bias)
    quantized.check(result, quantized.experts(ids), a, w, weights, bias)


def run_mla(iterations):
    keys = max(32 * iterations - 10, 0)
    q, pages = normal(1, 16, 576, dtype=BF16), normal(6, 64, 1, 576, dtype=BF16, seed=1)
    table, lengths = torch.tensor([[4, 2, 5, 0, 3, 1]]).int(), torch.tensor([keys]).int()
    arrays = q, pages, pages[..., :512], offsets([1], "cpu"), table, lengths
    results = Storage("paged_attention", 64, kv_lens=True).call(arrays, splits=1)
    k = pages[table[0]].flatten(0, 1)[:keys]
    reference.check(results, [(q, k, k[..., :512])], {})
