"""Loops whose time under the model can be worked out on paper."""

import pytest

from tilewright.emulators.amdgcn import listing, timing
from tilewright.errors import SimulationError

MFMA = "v_mfma_f32_32x32x16_bf16 v[0:15], v[16:19], v[20:23], v[0:15];"
ADD, EXP = "v_add_f32_e32 v24, v24, v25;", "v_exp_f32_e32 v24, v24;"
READ = "ds_read_b128 v[16:19], v26;"
SKEW = "s_cbranch_scc0 .L{0}; s_barrier; .L{0}:;"


def kernel(loop, before="", threads=256, registers=512, chip="gfx950"):
    return f""".amdgcn_target "amdgcn-amd-amdhsa--{chip}"
        {before} .Lhead:; {loop} s_cbranch_scc1 .Lhead; s_endpgm
        .amdhsa_group_segment_fixed_size 0
        .amdgpu_metadata
        .max_flat_workgroup_size: {threads}
        .vgpr_count: {registers}""".replace(";", "\n")


@pytest.mark.parametrize(
    ("loop", "cycles"),
    [
        (MFMA * 4, 128),
        ((MFMA + ADD * 6) * 3 + MFMA, 128),  # an MFMA hides 24 cycles
        ((MFMA + EXP * 4) * 3 + MFMA, 128 + 3 * 8),
        (MFMA + ADD * 18 + MFMA * 3, 128 + 12 * 4),
        (MFMA + "v_pk_mul_f32 v[24:25], v[24:25], v[26:27];" + MFMA, 64 + 4),
        (MFMA + "s_nop 15;" + MFMA, 4 + 64 + 32),
        (READ + "s_waitcnt lgkmcnt(0);" + MFMA, 4 * 4 + 64 + 4 + 4 + 8),
        (READ + "s_waitcnt lgkmcnt(1);" + MFMA * 4, 128),
        ("buffer_load_dword v1, v2, s[0:3], 0 offen; s_waitcnt vmcnt(0);" + MFMA, 64 + 500 + 16),
    ],
)
def test_one_wave(loop, cycles):
    assert timing.estimate(kernel(loop)).cycles == cycles


@pytest.mark.parametrize(("chip", "cycles"), [("gfx942", 4 * 8 * 8), ("gfx950", 4 * 8 * 4)])
def test_four_simds_share_lds(chip, cycles):
    assert timing.estimate(kernel(READ * 8 + MFMA, chip=chip)).cycles == cycles


def test_registers_and_lds_limit_the_waves():
    text = kernel(MFMA * 4 + READ + "s_waitcnt lgkmcnt(0);", registers=168)
    rated = [timing.estimate(text, size) for size in (42 * 1280, 42 * 1280 + 1, 81 * 1024)]
    assert [x.waves for x in rated] == [3, 2, 1]  # LDS comes in blocks of 1,280 bytes
    assert rated[0].share == 1 > rated[2].share


def test_skewed_groups_fill_each_others_gaps():
    loop = MFMA * 16 + "s_barrier;" + ADD * 90 + "s_barrier;"
    starts = "", SKEW.format(0), SKEW.format(0) + SKEW.format(1)
    texts = [kernel(loop, before, threads=512, registers=256) for before in starts]
    assert list(map(listing.is_skewed, texts)) == [False, True, False]
    in_step, skewed, _ = (timing.estimate(text).share for text in texts)
    assert in_step < 0.6 and skewed > 0.9


def test_a_kernel_with_no_mfma_is_refused():
    with pytest.raises(SimulationError, match="no loop"):
        timing.estimate(kernel(ADD))
