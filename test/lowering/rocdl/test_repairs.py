"""Programs that LLVM 22.1 gets wrong by itself, and the instructions that are added to its code."""

import random
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import llvmlite.binding as ll
import ml_dtypes
import numpy as np
import pytest
import torch
from ops.mx_reference import random_operand, values_of
from support.emulations import emulations

import tilewright as tw
from tilewright.backend import Pipeline
from tilewright.emulators import amdgcn as emulator
from tilewright.errors import SimulationError
from tilewright.lowering import llvm, tools
from tilewright.lowering.rocdl import assembly, insertion, repairs
from tilewright.lowering.rocdl.elf import ObjectFile


def whole_numbers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def with_needed_wait_states(chip, call):
    """What the call gives. With the assembly as LLVM left it, the emulator refuses."""
    run = emulator.run

    def run_bare(text, **launch):
        run("\n".join(x for x in text.split("\n") if "; added" not in x), **launch)

    with tw.simulate(chip):
        refusal = pytest.raises(SimulationError, match="missing wait state")
        with mock.patch.object(emulator, "run", run_bare), refusal:
            call()
        return call()


@pytest.mark.parametrize(
    ("chip", "rows", "first", "second"),
    [
        ("gfx950", 128, (32, np.float16), (8, np.float16)),
        ("gfx950", 32, (32, np.float16), (16, np.float16)),
        ("gfx942", 32, (32, ml_dtypes.float8_e4m3fnuz), (16, ml_dtypes.bfloat16)),
    ],
)
def test_different_products_add_to_one_accumulator(chip, rows, first, second):
    (k, left), (j, right) = first, second

    @tw.kernel
    def kernel(a, b, c, d, out, count):
        w, x, y, z = a[:rows, :k], b[:32, :k], c[:rows, :j], d[:32, :j]
        sums = tw.zeros((rows, 32))
        for _ in range(count):
            sums = tw.dot(y, z.T, tw.dot(w, x.T, sums))
        out[:rows, :32] = sums

    a, b = whole_numbers((rows, k), left, 0), whole_numbers((32, k), left, 1)
    c, d = whole_numbers((rows, j), right, 2), whole_numbers((32, j), right, 3)
    out = np.zeros((rows, 32), np.float32)
    with_needed_wait_states(chip, lambda: kernel(a, b, c, d, out, 3))
    a, b, c, d = (x.astype(np.float64) for x in (a, b, c, d))
    np.testing.assert_array_equal(out, 3 * (a @ b.T + c @ d.T))


def test_fp8_attention_waits_for_its_longest_products():
    """Equal scores make each row the mean of the values."""
    q = torch.zeros(2, 256, 4, 64).to(torch.float8_e4m3fn)
    v = torch.from_numpy(whole_numbers(q.shape, np.float32, 0))
    out = with_needed_wait_states("gfx950", lambda: tw.ops.attention(q, q, v.to(q.dtype)))
    expected = v.mean(1, keepdim=True).expand_as(v)
    torch.testing.assert_close(out, expected.to(out.dtype))


def test_the_longest_product_gets_its_last_wait_state():
    product = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[24:31], 0"
    lines = [
        product,
        "s_cbranch_scc0 .L1",
        "s_nop 7",
        ".L1:",
        *["s_nop 5"] * 3,
        "v_exp_f32 v16, v7",
    ]
    *kept, nop, use = repairs.repaired("\n".join(lines), "gfx950").split("\n")
    assert [*kept, use] == lines
    assert nop.split(";")[0].split() == ["s_nop", "0"]


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_a_scaled_product_stays_out_of_a_masked_store(looped, listed):
    @tw.kernel
    def kernel(a, a_scales, b, b_scales, rows, out):
        sums = tw.zeros((32, 32))
        for _ in range(tw.minimum(rows.shape[0], 1)) if looped else tw.unroll(range(1)):
            scales = {"a_scales": a_scales[:32, :8], "b_scales": b_scales[:32, :8]}
            sums = tw.scaled_dot(
                a[:32, :128], b[:32, :128], sums, a_format="mxfp4", b_format="mxfp4", **scales
            )
        if listed:
            out[rows[:32], :32] = sums
        else:
            out[:32, :32] = sums

    a, b = (random_operand("mxfp4", 32, 256, seed=seed) for seed in range(2))
    out = np.zeros((32, 24), np.float32)
    with tw.simulate("gfx950"):
        kernel(a.data, a.scales, b.data, b.scales, np.arange(32, dtype=np.int32), out)
    expected = np.asarray(values_of(a) @ values_of(b).T)
    np.testing.assert_allclose(out, expected[:, :24], atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_shifted_and_clamped_bytes(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)

    @tw.kernel
    def kernel(x, out):
        out[:16, :256] = tw.minimum(tw.maximum(x[:16, :256] >> 8, low), high).astype(out.dtype)

    x = np.random.default_rng(0).integers(-50000, 80000, (16, 256), np.int32)
    out = np.zeros(x.shape, dtype)
    with emulations() as runs, tw.simulate("gfx950"):
        kernel(x, out)
    assert dtype is np.int8 or "v_ashr_pk_u8_i32" in runs[0].assembly
    np.testing.assert_array_equal(out, np.clip(x >> 8, low, high))


@tw.kernel
def scale_and_shift(x, y, out):
    terms = y[:1024, :4]
    out[:1024, :4] = tw.fma(x[:1024, :4], terms[:, 2:3], terms[:, 1:2])


def test_gfx950_gets_no_packed_fma_of_a_high_half():
    x, y = (whole_numbers((1024, 4), np.float32, seed) for seed in range(2))
    for chip in ("gfx942", "gfx950"):
        with emulations() as runs, tw.simulate(chip):
            scale_and_shift(x, y, out := np.zeros_like(x))
        np.testing.assert_array_equal(out, x * y[:, 2:3] + y[:, 1:2])
        has_form = re.search(r"v_pk_fma_f32 .* op_sel:\[0,1,0\]", runs[0].assembly)
        assert bool(has_form) == (chip == "gfx942")


def with_random_additions(text):
    code, draw = assembly.Assembly(text), random.Random(0)
    places = [i for i, x in enumerate(code.instructions) if x.opcode.startswith("v_")]
    nops = {i: [assembly.added(f"s_nop {i % 8}", "")] for i in places if draw.random() < 0.1}
    masks = {
        i: [assembly.added(f"v_and_b32_e32 v{i % 256}, 0xffff, v{i % 256}", "")]
        for i in places
        if draw.random() < 0.1
    }
    return code.with_added(nops, masks)


def line_table(data):
    listed = tools.run("readelf", "--debug-dump=decodedline", tools.INPUT, data=data)
    return re.findall(r"^\S+ +(\d+) +(0x\w+)", listed, re.MULTILINE)


def check_object(source, chip):
    """Triton's assembler makes the same of the amended text as insertion does of LLVM's object."""
    triton = pytest.importorskip("triton.backends.amd.compiler")
    machine = llvm.target_machine("amdgcn-amd-amdhsa", chip, "")
    text = with_random_additions(llvm.to_assembly(ll.parse_assembly(source), machine))
    ours = insertion.with_added(llvm.to_object(ll.parse_assembly(source), machine), text)
    theirs = triton.assemble_amdgcn(re.sub(r".*\.amdhsa_reserve_xnack.*", "", text), chip, "")
    files = ObjectFile(ours), ObjectFile(theirs)
    (size,) = {file.function_size() for file in files}
    assert files[0].section(".text")[:size] == files[1].section(".text")[:size]
    offsets = [np.frombuffer(file.section(".rela.text"), "<u8")[::3].tolist() for file in files]
    assert offsets[0] == offsets[1]
    return text, ours, theirs


@pytest.mark.parametrize(("chip", "example"), [("gfx942", "matmul"), ("gfx950", "scaled_matmul")])
@pytest.mark.costly("gfx942")
def test_an_object_gets_the_same_additions_as_its_assembly(chip, example):
    names = runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"{example}.py"))
    arguments = names["example"]() | {"BM": 32, "BN": 32}
    source = Pipeline(chip, line_info=True).emit(names[example], "llvm", arguments=arguments)
    _, ours, theirs = check_object(source, chip)
    if not shutil.which("readelf"):
        pytest.skip("needs readelf")
    assert len(line_table(ours)) > 20
    assert line_table(ours) == line_table(theirs)


def test_far_jumps_and_constants_still_reach_their_places():
    stores = "".join(f"store volatile i32 {n}, ptr addrspace(1) %out\n" for n in range(40))
    filler = "call void @llvm.amdgcn.s.setprio(i16 0)\n" * 33_000
    source = f"""target triple = "amdgcn-amd-amdhsa"
    @table = internal addrspace(1) constant [4 x i32] [i32 1, i32 2, i32 3, i32 4]
    define amdgpu_kernel void @k(ptr addrspace(1) %out, i32 %n) {{
    entry:
      br label %loop
    loop:
      %i = phi i32 [0, %entry], [%next, %loop]
      {filler}{stores}
      %at = getelementptr i32, ptr addrspace(1) @table, i32 %i
      %word = load i32, ptr addrspace(1) %at
      store volatile i32 %word, ptr addrspace(1) %out
      %next = add i32 %i, 1
      %again = icmp slt i32 %next, %n
      br i1 %again, label %loop, label %end
    end:
      ret void
    }}"""
    text, ours, _ = check_object(source, "gfx942")
    assert "s_setpc_b64" in text
    assert ObjectFile(ours).section(".rela.text")


def test_a_product_waits_for_its_operand_across_a_branch():
    lines = ["v_perm_b32 v34, v59, v57, s29", "s_cbranch_scc1 .L1", "s_nop 1", ".L1:"]
    product = "v_mfma_f32_32x32x8_f16 v[2:17], v[34:35], v[68:69], v[2:17]"
    *kept, nop, use = repairs.repaired("\n".join([*lines, product]), "gfx942").split("\n")
    assert (kept, nop.split(";")[0].split(), use) == (lines, ["s_nop", "0"], product)


@pytest.mark.parametrize(("offset", "added"), [("0", ["s_nop 0"]), ("s4", [])])
def test_a_wide_stores_data_is_kept_across_a_branch(offset, added):
    store = f"buffer_store_dwordx4 v[6:9], v21, s[8:11], {offset} offen"
    lines = [".L1:", "v_mov_b32_e32 v9, v1", store, "s_cbranch_scc1 .L1"]
    repaired = repairs.repaired("\n".join(lines), "gfx950").split("\n")
    assert [x.split(";")[0].strip() for x in repaired] == [lines[0], *added, *lines[1:]]
