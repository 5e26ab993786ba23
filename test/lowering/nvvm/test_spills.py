"""The library's tiles fit the registers of the targets that no benchmark watches."""

import pytest
import torch
from launches import launches
from ops.flash.storage import SMALL_PAGES, sequences
from support.loops import BLACKWELL

import tilewright as tw
from tilewright.lowering.nvvm import ptxas

FP8, F32, I32 = torch.float8_e4m3fn, torch.float32, torch.int32


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def mx(format, rows):
    data = zeros(rows, 2048 if "fp4" in format else 4096, dtype=torch.uint8)
    scales = zeros(rows, 256 if format == "nvfp4" else 128, dtype=torch.uint8)
    return tw.ops.MXTensor(data, scales, format)


def attention(size, dtype=torch.float16):
    return lambda: tw.ops.attention(*zeros(3, 1, 2048, 8, size, dtype=dtype), causal=True)


def backward(size):
    return lambda: tw.ops.attention_backward(
        *zeros(5, 1, 2048, 2, size), zeros(1, 2, 2048, dtype=F32), causal=True
    )


def paged(size, dtype=torch.float16):
    def call():
        types = torch.float16, dtype
        batch = sequences([(700, 900)], "cpu", heads=(2, 1), sizes=(size, size), types=types)
        tw.ops.paged_attention(*SMALL_PAGES.arguments(batch))

    return call


def mla():
    pages, lengths = zeros(16, 64, 1, 576), torch.full((8,), 1000, dtype=I32)
    arrays = zeros(8, 128, 576), pages, pages[..., :512], torch.arange(9, dtype=I32)
    tw.ops.paged_attention(*arrays, block_table=zeros(8, 16, dtype=I32), kv_lens=lengths)


def block_fp8():
    a, b = zeros(2, 4096, 1024, dtype=FP8)
    tw.ops.matmul(a, b.T, a_scale=zeros(4096, 8, dtype=F32), b_scale=zeros(8, 32, dtype=F32))


def experts(dtype=torch.float16, **scales):
    a, w = zeros(3000, 1024, dtype=dtype), zeros(8, 1024, 1024, dtype=dtype)
    tw.ops.moe_matmul(a, w, zeros(3000, 4, dtype=I32), zeros(3000, 4), **scales)


CALLS = {
    "matmul": lambda: tw.ops.matmul(zeros(4096, 4096), zeros(4096, 4096)),
    "unaligned": lambda: tw.ops.matmul(zeros(5000, 301), zeros(301, 3001)),
    **{f"attention_{size}": attention(size) for size in (128, 192, 256)},
    **{f"fp8_attention_{size}": attention(size, FP8) for size in (128, 256)},
    **{f"backward_{size}": backward(size) for size in (64, 128)},
    "paged": paged(128),
    "fp8_pages": paged(128, FP8),
    "mla": mla,
    "block_fp8": block_fp8,
    "experts": experts,
    "block_fp8_experts": lambda: experts(
        FP8, a_scale=zeros(3000, 8, dtype=F32), b_scale=zeros(8, 8, 8, dtype=F32)
    ),
    "weights": lambda: tw.ops.scaled_matmul(zeros(2048, 4096).bfloat16(), mx("mxfp4", 4096)),
    "mxfp4": lambda: tw.ops.scaled_matmul(mx("mxfp4", 2048), mx("mxfp4", 4096)),
    "nvfp4": lambda: tw.ops.scaled_matmul(mx("nvfp4", 2048), mx("nvfp4", 4096)),
    "mxfp8": lambda: tw.ops.scaled_matmul(mx("mxfp8_e4m3", 2048), mx("mxfp8_e4m3", 4096)),
}
ON_VOLTA = "matmul", "attention_128", "backward_64", "block_fp8"
ON_TURING = *ON_VOLTA, "attention_256", "backward_128", "paged", "fp8_pages", "block_fp8_experts"
CASES = dict.fromkeys(BLACKWELL, CALLS) | {
    "sm_80": [x for x in CALLS if x != "unaligned"],
    "sm_75": ON_TURING,
    "sm_70": ON_VOLTA,
}


def artifacts(target, name):
    calls = launches(target, CALLS[name])
    return [kernel.specialiser.variant_on((), named, target).artifact for kernel, named in calls]


@pytest.mark.costly
@pytest.mark.parametrize(("target", "name"), [(x, y) for x, names in CASES.items() for y in names])
def test_the_library_assembles_with_no_spills(target, name):
    for artifact in artifacts(target, name):
        assert f".target {target}" in artifact.code.assembly
        assert artifact.spill_bytes == 0
        is_paired = (target, name) == ("sm_100a", "matmul")
        assert ("cta_group::2" in artifact.code.assembly) == is_paired


@pytest.mark.costly
@pytest.mark.parametrize("name", ["attention_128", "weights"])
@pytest.mark.parametrize("target", ["sm_100f", "sm_120f"])
def test_the_default_code_needs_nothing_that_hopper_lacks(target, name):
    for artifact in artifacts(target, name):
        ptx = artifact.code.assembly.replace(target, "sm_90a")
        assert not ptxas.assemble(ptx, "sm_90a").remarks
