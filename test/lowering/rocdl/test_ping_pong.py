"""Plain and MX matmuls whose warpgroups alternate, as final assembly in the emulator."""

import numpy as np
import pytest
import torch
from accuracy import check_matmul, normal
from ops.mx_reference import check_moe, random_operand, values_of
from support.emulations import emulations

import tilewright as tw
from tilewright.emulators.amdgcn import listing, timing
from tilewright.ops.gemm import moe, scaled

BF16 = torch.bfloat16


@pytest.fixture
def emulated():
    with emulations() as runs:
        yield runs


def opcodes(run):
    return [x.opcode for x in listing.steady_loop(run.assembly)]


@tw.kernel
def two_phases(a, b, out):
    acc = tw.zeros((256, 256))
    for k in tw.range(0, a.shape[1], 32, phases=(0, 1), stagger="skew"):
        with tw.schedule(stage=0, order=0):
            left, right = a[:256, k : k + 32], b[k : k + 32, :256]
        with tw.schedule(stage=2, order=1):
            acc = tw.dot(left, right, acc)
    out[:256, :256] = acc


def test_two_phases_by_hand_are_two_barriers(emulated):
    for k in (8, 64, 168):
        a, b = normal(250, k, dtype=BF16), normal(k, 200, dtype=BF16, seed=1)
        with tw.simulate("gfx950"):
            two_phases(a, b, out := a.new_empty(250, 200))
        check_matmul(out, a, b)
    assert opcodes(emulated[0]).count("s_barrier") == 2
    assert timing.estimate(emulated[0].assembly).share > 0.8


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_every_code_times_every_scale(chip):
    """The identity leaves each decoded value alone. Rows of 13 scales are not aligned."""
    w = random_operand("mxfp4", 256, 416)
    w.scales[:] = torch.arange(256)[:, None]
    w.data[253:255] &= 0x99  # larger codes would overflow
    identity, out = torch.eye(416, dtype=BF16)[::13].contiguous(), torch.zeros(1, 32, 256)
    constants = {"a_format": None, "b_format": "mxfp4", "BM": 32, "BN": 128, "BK": 128}
    with tw.simulate(chip):
        scaled.scaled_gemm(identity, 0, w.data, w.scales, out, **constants)
    np.testing.assert_array_equal(out[0], (identity.double() @ values_of(w).T).float())


@pytest.mark.costly
@pytest.mark.parametrize(
    ("chip", "left", "right", "busiest", "share"),
    [
        ("gfx950", "mxfp4", "mxfp4", 256, 0.85),
        ("gfx950", BF16, "mxfp4", 256, 0.6),
        ("gfx950", BF16, "mxfp8_e5m2", 256, 0.6),
        ("gfx942", BF16, "mxfp4", 256, 0.6),
        ("gfx950", "mxfp4", "mxfp4", 8, 0),
        ("gfx950", BF16, "mxfp8_e4m3", 8, 0),
        ("gfx942", BF16, "mxfp4", 8, 0),
        ("gfx942", "mxfp4", "mxfp4", 8, 0),
    ],
)
def test_experts_with_unaligned_scales(emulated, monkeypatch, chip, left, right, busiest, share):
    def tiles_for(target, a, w, _, n):
        return scaled.tiles_for(target, a, w, busiest, n)

    monkeypatch.setattr(moe, "tiles_for", tiles_for)
    ids = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, (20, 2), np.int32))
    for k in (96, 288, 1056):
        arguments = random_operand(left, 20, k), random_operand(right, 2, 40, k), ids, None
        with tw.simulate(chip):
            check_moe(tw.ops.moe_matmul(*arguments), *arguments)
    assert not any(x.endswith(("ubyte", "ushort")) for x in opcodes(emulated[-1]))
    assert ".vgpr_spill_count: 0" in emulated[-1].assembly
    assert timing.estimate(emulated[-1].assembly).share > share


@pytest.mark.costly
def test_a_row_for_each_choice_takes_one_list_of_indices(emulated, monkeypatch):
    monkeypatch.setattr(moe, "tiles_for", lambda *_: {"BM": 256, "BN": 256, "BK": 256})
    ids = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, (20, 2), np.int32))
    arguments = (
        random_operand("mxfp4", 20, 2, 1024),
        random_operand("mxfp4", 2, 40, 1024),
        ids,
        None,
    )
    with tw.simulate("gfx950"):
        check_moe(tw.ops.moe_matmul(*arguments), *arguments)
    assert ".vgpr_spill_count: 0" in emulated[-1].assembly


@pytest.mark.costly
def test_gfx942_decodes_many_mx_rows_only_once(emulated):
    ids = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, (60, 2), np.int32))
    arguments = random_operand("mxfp4", 60, 416), random_operand("mxfp4", 2, 40, 416), ids, None
    with tw.simulate("gfx942"):
        check_moe(tw.ops.moe_matmul(*arguments), *arguments)
    assert timing.estimate(emulated[-1].assembly).share > 0.6
