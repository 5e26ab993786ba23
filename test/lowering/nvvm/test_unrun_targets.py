"""The targets that no card has run: their final PTX is right in the emulator, and assembles."""

import itertools
import math
import re
import runpy
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, check_matmul, normal, plain_attention
from launches import launches
from ops import test_quantized_products as quantized
from ops.flash import gradients
from ops.flash.storage import DENSE, LARGE_PAGES, SMALL_PAGES, VARLEN, sequences
from ops.mx_reference import check_scaled_matmul, random_operand
from support.emulations import ptx_launches

import tilewright as tw
from tilewright.errors import SimulationError
from tilewright.lowering.nvvm import ptxas

BF16 = torch.bfloat16
EXAMPLES = Path(__file__).parents[3] / "examples"
matmul, attention = (runpy.run_path(str(EXAMPLES / f"{x}.py"))[x] for x in ("matmul", "attention"))
TARGETS = ["sm_100f", "sm_100a", "sm_120f", "sm_120a"]
ITERATIONS = range(7)  # for rings of up to four slots
SHALLOW = matmul.with_options(stages=3)  # by default its rings would fill shared memory
SYNCHRONISATION = r"^[^/]*(\bbar(rier)?\.|mbarrier\.(try|arrive)|fence|wait|commit)"
# What a steady loop can lose with no report: the op after the "!", among the others.
NOT_NEEDED = {
    r"! bar.warp.sync": "only instructions of the whole warp have read the slot",
    r"! mbarrier.try_wait(?!.*try_wait.*expect_tx).*expect_tx": (
        "the last ring's slot is released with that of a ring which has been waited for"
    ),
    r"! tcgen05.fence": "the manual asks for these, but Triton has none, so the emulator does not",
    r"! tcgen05.wait::st\S* (?!tcgen05.fence::before)": "another store's wait precedes the dot",
    r"(?<!wait::st.sync.aligned; tcgen05.fence::before_thread_sync;) ! bar.sync": (
        "it keeps warps within a lap of the dots' barriers, as a shallow ring does too"
    ),
}


@pytest.fixture(params=TARGETS)
def target(request):
    with tw.simulate(request.param, emulate=True):
        yield request.param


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


@pytest.mark.costly("sm_100f", "sm_120a")
def test_a_matmul(target):
    run_matmul(5, rows=100)


@pytest.mark.costly
def test_matmuls_of_any_length(target):
    for iterations in ITERATIONS:
        run_matmul(iterations, rows=300)
    run_matmul(9, kernel=matmul)
    a, b = normal(300, 328, dtype=BF16), normal(328, 520, dtype=BF16, seed=1)
    for left, right in ((a, b), (a.T.contiguous().T[:296], b.T.contiguous().T), (a[:5], b)):
        check_matmul(tw.ops.matmul(left, right), left, right)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("target", "run", "instruction"),
    [
        ("sm_100a", run_pairs, "mma.cta_group::2"),
        ("sm_100a", run_nvfp4, "kind::mxf4nvf4"),
        ("sm_120a", run_nvfp4, "kind::mxf4nvf4"),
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


@pytest.mark.costly
@pytest.mark.parametrize(
    ("target", "run"),
    [
        *itertools.product(TARGETS, [run_matmul, run_attention]),
        *(("sm_100a", run_pairs), ("sm_100a", run_nvfp4), ("sm_120a", run_nvfp4)),
    ],
    indirect=["target"],
)
def test_a_steady_loop_needs_each_of_its_waits_fences_and_barriers(target, run):
    with ptx_launches() as seen:
        run(6)
        run(7)
    shorter, launch = seen
    counts = shorter.report.executions, launch.report.executions
    # A wait repeats by chance, so it is the line before that tells.
    before = {line: earlier for earlier, line in itertools.pairwise(sorted(counts[1]))}
    text, found = launch.text.split("\n"), launch.lines(SYNCHRONISATION)
    telling = (before[x] if "try_wait" in text[x - 1] else x for x in found)
    steady = [line for line, x in zip(found, telling) if counts[1][x] > counts[0][x]]
    assert len(steady) >= 6

    def is_reported(line):
        try:
            for seed in range(3):
                launch.run_without([line], seed)
        except SimulationError:
            return True
        return False

    lines = [text[x - 1].strip() for x in steady]
    for number, line in enumerate(steady):
        code = " ".join([*lines[:number], "!", *lines[number:]])
        assert any(re.search(x, code) for x in NOT_NEEDED) or is_reported(line), lines[number]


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


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def mx(format, rows):
    data = zeros(rows, 2048 if "fp4" in format else 4096, dtype=torch.uint8)
    scales = zeros(rows, 256 if format == "nvfp4" else 128, dtype=torch.uint8)
    return tw.ops.MXTensor(data, scales, format)


def paged(size):
    batch = sequences([(700, 900)], "cpu", heads=(2, 1), sizes=(size, size))
    return tw.ops.paged_attention, *SMALL_PAGES.arguments(batch)


CALLS = {
    "matmul": lambda: (tw.ops.matmul, zeros(4096, 4096), zeros(4096, 4096)),
    "attention": lambda: (tw.ops.attention, *zeros(3, 1, 2048, 8, 128)),
    "paged": lambda: paged(128),
    "backward": lambda: (
        tw.ops.attention_backward,
        *zeros(5, 1, 2048, 2, 128),
        zeros(1, 2, 2048, dtype=torch.float32),
    ),
    "weights": lambda: (tw.ops.scaled_matmul, zeros(2048, 4096), mx("mxfp4", 4096)),
    "mxfp4": lambda: (tw.ops.scaled_matmul, mx("mxfp4", 2048), mx("mxfp4", 4096)),
    "nvfp4": lambda: (tw.ops.scaled_matmul, mx("nvfp4", 2048), mx("nvfp4", 4096)),
    "mxfp8": lambda: (tw.ops.scaled_matmul, mx("mxfp8_e4m3", 2048), mx("mxfp8_e4m3", 4096)),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", CALLS)
def test_the_library_assembles_with_no_spills(target, name):
    for kernel, arguments in launches(target, *CALLS[name]()):
        artifact = kernel.specialiser.variant_on((), arguments, target).artifact
        assert f".target {target}" in artifact.code.assembly
        assert artifact.spill_bytes == 0
        is_paired = (target, name) == ("sm_100a", "matmul")
        assert ("cta_group::2" in artifact.code.assembly) == is_paired


@pytest.mark.costly
@pytest.mark.parametrize("name", ["attention", "weights"])
@pytest.mark.parametrize("target", ["sm_100f", "sm_120f"], indirect=True)
def test_the_default_code_needs_nothing_that_hopper_lacks(target, name):
    kernel, arguments = launches(target, *CALLS[name]())[-1]
    ptx = kernel.specialiser.variant_on((), arguments, target).artifact.code.assembly
    assert not ptxas.assemble(ptx.replace(target, "sm_90a"), "sm_90a").remarks


def test_a_target_takes_the_defaults_of_the_one_that_its_cards_also_run():
    @tw.kernel
    def kernel(out, *, first=1, second=1):
        out[0], out[1] = first, second

    kernel.set_defaults("sm_86", first=2, second=2)
    kernel.set_defaults("sm_120f", second=3)
    with tw.simulate("sm_120f"):
        kernel(out := torch.zeros(2))
    assert out.tolist() == [2, 3]
