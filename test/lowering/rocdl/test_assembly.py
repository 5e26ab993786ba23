"""The steady loops of the library's kernels, in the final assembly."""

import functools
import itertools
import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from launches import last_launch
from support.emulations import emulations

import tilewright as tw
from tilewright.dialect.targets import gpu_target
from tilewright.emulators.amdgcn import listing, timing
from tilewright.errors import SimulationError
from tilewright.lowering.rocdl import followed
from tilewright.ops import mx
from tilewright.ops.gemm import dense, scaled
from tilewright.runtime.arrays import describe

KERNELS = [(name, chip) for name in ("attention", "matmul") for chip in ("gfx942", "gfx950")]
MX = ["mxfp4", "mxfp8_e4m3"]
each_kernel = pytest.mark.parametrize(("name", "chip"), KERNELS)


def arguments_for(name, chip):
    def normal(*shape):
        return np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)

    if name in MX:
        data, scales = np.zeros((2, 16, 16), np.uint8)
        x = mx.Operand(describe(data), describe(scales), name)
        arrays = {"a": data, "a_scales": scales, "b": data, "b_scales": scales}
        constants = scaled.tiles_for(gpu_target(chip), x, x, 4096, 4096)
        constants |= {"a_format": name, "b_format": name}
        return scaled.scaled_gemm, arrays | {"out": normal(1, 16, 16)}, constants
    if name in ("matmul", "staged_matmul"):
        arrays = {"a": normal(160, 320), "b": normal(320, 256), "out": normal(160, 256)}
        arrays |= {"a_scale": 1.0, "b_scale": 1.0}
        return (
            dense.gemm,
            arrays,
            dense.choose_tiles(gpu_target(chip), "bf16", (2**16, 2**16), 2**16, False)[0]
            | {"epilogue": None}
            | ({"BM": 192} if name == "staged_matmul" else {}),  # too few rows for two warpgroups
        )
    q, k = normal(1, 129, 1, 128), normal(1, 640, 1, 128)
    kernel, given = last_launch(chip, tw.ops.attention, q, k, k, causal=True, splits=1)
    return kernel, given, {"tiles": given.pop("tiles")}


@functools.cache
def compiled(name, chip, **options):
    kernel, arrays, constants = arguments_for(name, chip)
    return tw.compile(kernel, chip, arguments=arrays | constants, link=False, **options)


def steady_loop(name, chip, **options):
    return listing.steady_loop(compiled(name, chip, **options).code.assembly)


def order(loop):
    letters = {"mfma": "M", "transcendental": "e", "lds_read": "r", "lds_write": "w"}
    letters |= {"memory_read": "L", "barrier": "|"}
    return "".join(letters.get(each.kind, "") for each in loop)


def emulate(name, chip, without_line=None):
    kernel, arrays, constants = arguments_for(name, chip)
    with emulations(without_line) as runs, tw.simulate(chip):
        kernel(**arrays, **constants)
    return runs[0].report


@pytest.mark.parametrize(("name", "chip"), KERNELS + [(name, "gfx950") for name in MX])
@pytest.mark.costly("mxfp8_e4m3")
def test_nothing_spills(name, chip):
    assert re.findall(r"gpr_spill_count: +(\d+)", compiled(name, chip).code.assembly) == ["0", "0"]


@each_kernel
def test_the_steady_loop_has_no_bank_conflicts(name, chip):
    report = emulate(name, chip)
    accesses = [each for each in steady_loop(name, chip) if each.kind.startswith("lds")]
    assert accesses
    assert all(report.executions[each.line] for each in accesses)
    assert [str(each) for each in accesses if report.bank_conflicts[each.line]] == []


def share(assembly, without_line=0):
    lines = (x if n != without_line else "" for n, x in enumerate(assembly.split("\n"), 1))
    return timing.estimate("\n".join(lines)).share


@pytest.mark.costly("staged_matmul")
@pytest.mark.parametrize(("name", "chip"), [*KERNELS, ("staged_matmul", "gfx950")])
def test_every_wait_and_barrier_of_the_steady_loop_is_needed(name, chip):
    guards = [each for each in steady_loop(name, chip) if each.kind in ("wait", "barrier")]
    assert len(guards) >= 4
    unnoticed = []
    for guard in guards:
        try:
            emulate(name, chip, without_line=guard.line)
            unnoticed.append(guard)
        except SimulationError:
            pass
    if (name, chip) == ("matmul", "gfx950"):
        # Two of ping-pong's barriers order the slots. The other two keep the dots in turn.
        assembly = compiled(name, chip).code.assembly
        assert [each.kind for each in unnoticed] == ["barrier"] * 2
        assert all(share(assembly, x.line) < share(assembly) - 0.1 for x in unnoticed)
    elif name == "staged_matmul":  # LLVM's wait for a read that is too old for the counter to tell
        assert [each.text for each in unnoticed] == ["s_waitcnt lgkmcnt(14)"]
    else:
        assert unnoticed == []


def test_attention_on_gfx950_has_four_phases_and_counted_waits():
    loop = steady_loop("attention", "gfx950")
    text = "\n".join(each.text for each in loop)
    phases = [set(phase) for phase in order(loop).strip("|").split("|")]
    assert phases == [{"M", "e"}, {"L", "r"}] * 2
    # Two instructions copy a tile, and one tile each of K and V is behind the one that is awaited.
    assert re.findall(r"vmcnt\((\d+)\)", text) == ["4", "4"]
    assert re.findall(r"s_setprio (\d)", text) == ["0", "1", "0", "1"]  # the rescale goes first
    assert len(re.findall(r"buffer_load_dwordx4 .* lds", text)) == 4
    assert "ds_read_b64_tr_b16" in text
    assert "v_permlane32_swap" in text
    assert compiled("attention", "gfx950").code.threads == 8 * 64


@pytest.mark.parametrize("name", ["matmul", "mxfp4"])
def test_large_matmuls_on_gfx950_ping_pong(name):
    phases = [set(phase) for phase in order(steady_loop(name, "gfx950")).strip("|").split("|")]
    assert phases[1::2] == [{"M"}, {"M"}]
    assert set.union(*phases[::2]) == {"L", "r"}
    assert share(compiled(name, "gfx950").code.assembly) > 0.9


def test_exponentials_are_spread_among_both_products():
    """A 32-cycle product hides three of 8 cycles each, and no packed instruction."""
    loop = steady_loop("attention", "gfx950")
    for phase in order(loop).strip("|").split("|")[::2]:
        assert phase.count("e") in (16, 17) and "Meee" * 4 in phase and "eeee" not in phase
    vector = [x for x in loop if x.kind in ("mfma", "valu", "transcendental")]
    for before, each in itertools.pairwise(vector):
        assert not (before.kind == "mfma" and each.opcode.startswith("v_pk_"))
    assert share(compiled("attention", "gfx950").code.assembly) > 0.9


def test_skewed_groups_keep_their_phases_after_the_loop():
    """With barriers in pairs instead, each would wait while the other worked."""
    program = compiled("attention", "gfx950").ir
    epilogue = program[program.index("tile.steady") :]
    phases = re.findall(r'"tile.phase"\(\) \{(priority)?', epilogue[: epilogue.index("scf.for")])
    assert phases == ["priority"] * 4 * 3


def registers(operand):
    first, *last = map(int, re.findall(r"\d+", operand))
    return {(operand[0], n) for n in range(first, max([first, *last]) + 1)}


def test_memory_instructions_are_spread_among_a_plain_product():
    loop = steady_loop("staged_matmul", "gfx950")
    spread = order(loop)
    assert re.match(r"M{12}\|([ML]{2,4}w){14}[ML]{5,}\|(M{2,3}r){11}", spread)
    assert re.match(r"\|(wL){12}", spread.replace("M", ""))
    # From the middle of the second half, its own reads take the registers that it has done with.
    last = spread.split("|")[-1]
    assert last.count("r") == 44
    assert not re.search("r{6}", last)
    assert order(steady_loop("staged_matmul", "gfx950", groups=False)) != spread
    # More than three products come in a row only while every read that is left waits for them.
    rest = [x for x in loop if x.kind in ("mfma", "lds_read")][-len(last) :]
    for run in re.finditer("M{4,}", last):
        later = rest[run.end() - 1 :]
        busy = {n for x in later if x.kind == "mfma" for y in x.operands[1:3] for n in registers(y)}
        assert all(registers(x.operands[0]) <= busy for x in later if x.kind == "lds_read")


@pytest.mark.parametrize("name", MX)
def test_scales_go_straight_to_the_scaled_product(name):
    loop = steady_loop(name, "gfx950")
    assert {x.opcode for x in loop if x.kind == "mfma"} == {"v_mfma_scale_f32_32x32x64_f8f6f4"}
    # A thread's scales for a step are a word a row, and LDS is accessed only 16 bytes at a time.
    assert {x.opcode for x in loop if x.kind.startswith("lds")} <= {"ds_read_b128", "ds_write_b128"}
    loads = [x for x in loop if x.kind == "memory_read" and not x.opcode.endswith("dwordx4")]
    assert [x.opcode for x in loads] == ["buffer_load_dword"] * 6
    # Nothing computes on them: they reach the next step's products as they are, or by a move.
    scales = {x.operands[0] for x in loads}
    later = loop[loop.index(loads[0]) :]
    users = [x for x in later if x.kind == "valu" and scales.intersection(x.operands[1:])]
    assert all(x.opcode.startswith(("v_mov", "v_accvgpr")) for x in users)
    scales |= {x.operands[0] for x in users}
    assert {y for x in loop if x.kind == "mfma" for y in x.operands[4:6]} <= scales
    if name == "mxfp4":  # in ping-pong, they load under the other warpgroup's products
        assert not re.search("ML|LM", order(loop))
    else:
        assert "sss" not in "".join("s" * (x in loads) + "M" * (x.kind == "mfma") for x in loop)
        assert not any(x.opcode.startswith("v_add") for x in loop)  # scalars move the addresses


@pytest.mark.parametrize("name", MX)
def test_a_register_holds_four_scales(name):
    def byte(product, side):
        bits = dict(re.findall(r"(op_sel\w*):\[(.*?)\]", product.text))
        low, high = (int(bits.get(x, "0,0").split(",")[side]) for x in ("op_sel", "op_sel_hi"))
        return 2 * high + low

    products = [each for each in steady_loop(name, "gfx950") if each.kind == "mfma"]
    for side in (0, 1):
        assert {byte(each, side) for each in products} == {0, 1, 2, 3}


@tw.kernel
def with_groups(a, b, out, *, groups):
    acc = tw.zeros((128, 128))
    for k in tw.range(0, a.shape[1], 64, groups=groups):
        acc += a[:128, k : k + 64] @ b[:128, k : k + 64].T
    out[:128, :128] = acc


def compile_with(*groups):
    a, b, out = np.zeros((3, 8, 8), np.float16)
    arguments = {"a": a, "b": b, "out": out, "groups": groups}
    return tw.compile(with_groups, "gfx950", arguments=arguments, link=False)


def test_groups_stated_by_hand():
    artifact = compile_with("shared_write:2 memory_read:2 matrix:4", "matrix:8 shared_read:8")
    stated = order(listing.steady_loop(artifact.code.assembly))
    assert stated.startswith("|" + "wwLLMMMM" * 4 + "|" + ("M" * 8 + "r" * 8) * 2)
    assert artifact.remarks == ()
    with pytest.raises(tw.Error, match=r"has 2 stretches .* groups for 1"):
        compile_with("matrix:1 vector:1")


def test_groups_that_dependences_forbid_are_remarked_on():
    """A tile's registers are written out before the next is loaded into them."""
    (remark,) = compile_with("memory_read:8 matrix:16 shared_write:8", "matrix:1").remarks
    assert re.match(r"line \d+: the groups are not kept: on average, shared_write", remark)


def test_it_is_an_error_if_llvm_undoes_stated_groups(monkeypatch):
    emitted = followed._order_of
    monkeypatch.setattr(followed, "_order_of", lambda text: emitted(text)[::-1])
    with pytest.raises(tw.Error, match="LLVM does not keep the stated groups"):
        compile_with("shared_write:8 memory_read:8 matrix:16", "matrix:1")


def test_the_example_gets_two_groups_a_phase_apart_by_default():
    kernel = runpy.run_path(str(Path(__file__).parents[3] / "examples/attention.py"))["attention"]
    program = tw.compile(kernel, "gfx950", link=False)
    assert "tile.warps = 8" in program.ir
    assert '"tile.skew"() {phases = 1' in program.ir
