"""The targets that no card has run: their final PTX is right in the emulator."""

import pytest
import torch
from accuracy import check_matmul, normal
from ops import test_quantized_products as quantized
from ops.flash import gradients, reference
from ops.flash.storage import DENSE, LARGE_PAGES, SMALL_PAGES, VARLEN, sequences
from ops.mx_reference import check_scaled_matmul, random_operand
from support import loops
from support.emulations import ptx_launches
from support.loops import BLACKWELL, matmul

import tilewright as tw

BF16 = torch.bfloat16
ITERATIONS = range(7)  # for rings of up to four slots
DEEP_ITERATIONS = range(12)  # and of up to nine


@pytest.fixture(params=BLACKWELL)
def target(request):
    with tw.simulate(request.param, emulate=True):
        yield request.param


@pytest.mark.costly("sm_100f", "sm_120a")
def test_a_matmul(target):
    loops.run_matmul(5, rows=100)


@pytest.mark.costly
def test_matmuls_of_any_length(target):
    for iterations in ITERATIONS:
        loops.run_matmul(iterations, rows=300)
    loops.run_matmul(9, kernel=matmul)
    a, b = normal(300, 328, dtype=BF16), normal(328, 520, dtype=BF16, seed=1)
    for left, right in ((a, b), (a.T.contiguous().T[:296], b.T.contiguous().T), (a[:5], b)):
        check_matmul(tw.ops.matmul(left, right), left, right)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("target", "run", "instruction"),
    [
        ("sm_100a", loops.run_pairs, "mma.cta_group::2"),
        ("sm_100a", loops.run_nvfp4, "kind::mxf4nvf4"),
        ("sm_120a", loops.run_nvfp4, "kind::mxf4nvf4"),
    ],
    indirect=["target"],
)
def test_pairs_and_nvfp4_of_any_length(target, run, instruction):
    for iterations, rows in [*((n, 300) for n in ITERATIONS), (8, 100), (2, 5)]:
        with ptx_launches() as seen:
            run(iterations, rows)
        assert any(x.lines(instruction) for x in seen) == (iterations > 0)


@pytest.mark.costly
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("storage", [DENSE, VARLEN, SMALL_PAGES, LARGE_PAGES], ids=str)
def test_attention_of_any_length(target, storage, size):
    lengths = [(150, max(128 * n - 70, 0)) for n in ITERATIONS]
    for batch in storage.batches(lengths[::3] if storage is DENSE else lengths):
        storage.check(sequences(batch, "cpu", heads=(1, 1), sizes=(size, size)), causal=True)


@pytest.mark.costly
@pytest.mark.parametrize("run", [loops.run_block_fp8, loops.run_experts, loops.run_mla])
def test_the_other_loops_at_any_length(target, run):
    for iterations in DEEP_ITERATIONS:
        run(iterations)


@pytest.mark.costly
def test_operands_that_tma_cannot_take(target):
    for m, n in ((70, 101), (1290, 1801)):  # threads copy the first; the second is aligned first
        a, b = normal(m, 77, dtype=BF16), normal(77, n, dtype=BF16, seed=1)
        check_matmul(tw.ops.matmul(a, b), a, b)


@pytest.mark.costly
def test_paged_decode(target):
    SMALL_PAGES.check(sequences([(1, 330), (1, 17)], "cpu", heads=(8, 2), sizes=(128, 128)))


@pytest.mark.costly
@pytest.mark.parametrize("size", [64, 128])
def test_attentions_gradients(target, size):
    lengths = [(0, 40), (40, 0), (50, 60), (100, 130), (200, 170), (400, 390)]
    batch = sequences(lengths, "cpu", heads=(1, 1), sizes=(size, size))
    gradients.check(VARLEN, batch, causal=True)


@pytest.mark.costly
@pytest.mark.parametrize(
    "formats", [(BF16, "mxfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp8_e5m2")], ids=str
)
def test_scaled_matmuls_of_any_length(target, formats):
    for k in (0, 96, 256, 480, 768, 1504, 2016):
        a, b = (random_operand(x, n, k, seed=n) for x, n in zip(formats, (150, 136)))
        check_scaled_matmul(tw.ops.scaled_matmul(a, b), a, b)


@tw.kernel
def scaled(a, a_scales, b, b_scales, out, *, formats, M, N, K):
    a_bytes, b_bytes = (K * int(name[4]) // 8 for name in formats)
    acc = tw.zeros((M, N))
    for step in range(tw.cdiv(a_scales.shape[1], K // 32)):
        blocks = slice(step * (K // 32), (step + 1) * (K // 32))
        acc = tw.scaled_dot(
            a[:M, step * a_bytes : (step + 1) * a_bytes],
            b[:N, step * b_bytes : (step + 1) * b_bytes],
            acc,
            a_scales=a_scales[:M, blocks],
            b_scales=b_scales[:N, blocks],
            a_format=formats[0],
            b_format=formats[1],
        )
    out[:M, :N] = acc


@pytest.mark.costly("mxfp6", "mxfp8", "-64", "sm_100a")
@pytest.mark.parametrize(
    ("target", "first", "second", "depth", "instruction"),
    [
        ("sm_100a", "mxfp4", "mxfp4", 256, "kind::mxf4"),
        ("sm_100a", "mxfp8_e5m2", "mxfp8_e4m3", 128, "kind::mxf8f6f4"),
        ("sm_120a", "mxfp4", "mxfp4", 256, "kind::mxf4"),
        ("sm_120a", "mxfp4", "mxfp4", 64, "kind::mxf4"),
        ("sm_120a", "mxfp8_e5m2", "mxfp8_e4m3", 128, "kind::mxf8f6f4"),
        ("sm_120a", "mxfp8_e4m3", "mxfp4", 128, "kind::mxf8f6f4"),
        ("sm_120a", "mxfp4", "mxfp6_e2m3", 96, "kind::mxf8f6f4"),
        ("sm_120a", "mxfp6_e3m2", "mxfp8_e4m3", 128, "kind::mxf8f6f4"),
    ],
    indirect=["target"],
)
def test_block_scaled_dots(target, first, second, depth, instruction):
    a, b = random_operand(first, 100, 704), random_operand(second, 120, 704, seed=1)
    out, arrays = torch.zeros(100, 120), (a.data, a.scales, b.data, b.scales)
    with ptx_launches() as seen:
        scaled(*arrays, out, formats=(first, second), M=128, N=128, K=depth)
    assert seen[0].lines(f"mma.*{instruction}.block_scale")
    check_scaled_matmul(out.bfloat16(), a, b)


@pytest.mark.costly
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("shape", [(256, 128), (128, 256)], ids=str)
@pytest.mark.parametrize("target", ["sm_100a"], indirect=True)
def test_warpgroups_divide_a_block_scaled_dot(target, shape, warps):
    a, b = (random_operand("mxfp4", size - 8, 576, seed=size) for size in shape)
    arrays, kernel = (a.data, a.scales, b.data, b.scales), scaled.with_options(warps=warps)
    for emulate in (True, False):
        out = torch.zeros(a.shape[0], b.shape[0])
        with tw.simulate(target, emulate=emulate):
            kernel(*arrays, out, formats=("mxfp4", "mxfp4"), M=shape[0], N=shape[1], K=256)
        check_scaled_matmul(out.bfloat16(), a, b)


@pytest.mark.costly
@pytest.mark.parametrize("target", ["sm_100a"], indirect=True)
def test_a_block_scaled_dot_spans_two_blocks(target):
    a, b = random_operand("mxfp4", 200, 576), random_operand("mxfp4", 248, 576, seed=1)
    out, arrays = torch.zeros(200, 248), (a.data, a.scales, b.data, b.scales)
    with ptx_launches() as seen:
        scaled(*arrays, out, formats=("mxfp4", "mxfp4"), M=256, N=256, K=256)
    assert seen[0].lines("mma.cta_group::2.kind::mxf4")
    check_scaled_matmul(out.bfloat16(), a, b)


@pytest.mark.costly
@pytest.mark.parametrize("other", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_dots(target, other):
    a, b = normal(136, 400, dtype=torch.float8_e4m3fn), normal(144, 400, dtype=other, seed=1)
    for right in (b.T, b.T.contiguous()):
        with ptx_launches() as seen:
            matmul(a, right, out := torch.zeros(136, 144, dtype=BF16), BM=128, BN=128)
        assert bool(seen[0].lines("mma.*(e4m3|f8f6f4)")) == target.endswith("a")
        check_matmul(out, a.float(), right.float())


@pytest.mark.costly("attention", "gradients")
@pytest.mark.parametrize("op", ["matmul", "attention", "gradients"])
@pytest.mark.parametrize("target", ["sm_70"], indirect=True)
def test_volta(target, op):
    lengths, half = [(70, n) for n in (0, 30, 90, 260)], torch.float16
    batch = sequences(lengths, "cpu", heads=(1, 1), sizes=(64, 64), types=(half, half))
    a, b = normal(60, 104, dtype=half), normal(104, 56, dtype=half, seed=1)
    with ptx_launches() as seen:
        if op == "attention":
            SMALL_PAGES.check(batch, causal=True)
        elif op == "gradients":
            gradients.check(VARLEN, batch, causal=True)
        else:
            for k in (8, 104):
                matmul(a[:, :k], b[:k], out := a.new_empty(60, 56), BM=64, BN=64, BK=32)
                check_matmul(out, a[:, :k], b[:k])
    assert any(x.lines("m8n8k4") for x in seen)


@pytest.mark.costly
@pytest.mark.parametrize("target", ["sm_70", "sm_80", "sm_100a", "sm_120f"], indirect=True)
def test_the_tiles_that_leave_registers_for_fp8(target):
    fp8, has_fp8_weights = torch.float8_e4m3fn, target == "sm_100a"
    queries, size = (520, 256) if has_fp8_weights else (70, 128)
    shapes = {"heads": (1, 1), "sizes": (size, size)}
    batch = sequences([(queries, 150)], "cpu", types=(fp8, fp8), **shapes)
    reference.check(DENSE.run(batch), batch, {}, fp8_weights=has_fp8_weights)
    SMALL_PAGES.check(sequences([(70, 90)], "cpu", types=(torch.float16, fp8), **shapes))
    loops.run_block_fp8(2)
    quantized.test_block_scaled_experts("cpu", (40,))


def test_a_target_takes_the_defaults_of_the_one_that_its_cards_also_run():
    @tw.kernel
    def kernel(out, *, first=1, second=1):
        out[0], out[1] = first, second

    kernel.set_defaults("sm_86", first=2, second=2)
    kernel.set_defaults("sm_120f", second=3)
    with tw.simulate("sm_120f"):
        kernel(out := torch.zeros(2))
    assert out.tolist() == [2, 3]
