"""Each dependence at the distance that the ISA manual asks for, and one wait state closer."""

import pytest
from emulators.test_checks import only_wave, run

from tilewright.errors import SimulationError

SHORT = "v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], v[8:11]"
LONG = "v_mfma_f32_32x32x8_f16 v[8:23], v[4:5], v[6:7], v[8:23]"
BYTES = "v_mfma_f32_32x32x64_f8f6f4 v[8:23], v[0:7], v[0:7], v[8:23]"
NIBBLES = "v_mfma_f32_32x32x64_f8f6f4 v[8:23], v[0:3], v[0:3], v[8:23] cbsz:4 blgp:4"
SINGLES = "v_mfma_f32_16x16x4_f32 v[8:11], v4, v6, v[8:11]"
ELSEWHERE = "v_mfma_f32_16x16x16_f16 v[12:15], v[4:5], v[6:7], v[8:11]"
USE, TO_SCALAR = "v_mov_b32_e32 v3, v9", "v_readfirstlane_b32 s9, v0"


def apart(first, second, states):
    return "; ".join(
        ["s_nop 7", first, *["s_nop 1"] * (states // 2), *["v_nop"] * (states % 2), second]
    )


@pytest.mark.parametrize(
    ("chip", "first", "second", "states"),
    [
        ("gfx942", SHORT, USE, 7),
        ("gfx950", SHORT, USE, 8),
        ("gfx942", LONG, "v_mov_b32_e32 v23, 0", 11),
        ("gfx950", LONG, "ds_write_b32 v1, v9", 12),
        ("gfx950", BYTES, USE, 20),
        ("gfx950", SINGLES, USE, 10),
        ("gfx942", "v_mfma_f32_32x32x2_f32 v[8:23], v4, v6, v[8:23]", USE, 18),
        ("gfx942", SINGLES, SHORT, 8),
        ("gfx950", NIBBLES, USE, 12),
        ("gfx942", SHORT, "v_mfma_f32_16x16x16_f16 a[0:3], v[8:9], v[6:7], 0", 7),
        ("gfx942", SHORT.replace("16_f16", "32_fp8_fp8"), SHORT, 5),
        ("gfx942", LONG, SHORT, 9),
        ("gfx950", BYTES, NIBBLES, 18),
        ("gfx942", ELSEWHERE, "v_mov_b32_e32 v8, 0", 3),
        ("gfx942", "v_mov_b32_e32 v4, 0", SHORT, 2),
        ("gfx942", TO_SCALAR, "buffer_load_dword v3, v1, s[4:7], s9 offen", 5),
        ("gfx942", TO_SCALAR, "v_mov_b32_e32 v3, s9", 2),
        ("gfx942", TO_SCALAR, "v_readlane_b32 s10, v0, s9", 4),
        ("gfx942", "v_cmp_eq_u32_e32 vcc, 0, v0", "v_div_fmas_f32 v3, v0, v0, v0", 4),
        ("gfx942", "v_mov_b32_e32 v9, 0", "v_readlane_b32 s10, v9, 0", 1),
        ("gfx942", "v_mov_b32_e32 v9, 0", "v_mov_b32_dpp v3, v9 row_shl:1", 2),
        ("gfx950", "v_mov_b32_e32 v9, 0", "v_permlane32_swap_b32_e32 v9, v3", 2),
        ("gfx950", "v_cmpx_eq_u32_e32 vcc, v0, v0", "v_permlane32_swap_b32_e32 v9, v3", 4),
        ("gfx942", "v_cvt_pk_fp8_f32 v9, v0, v0 op_sel:[0,0,1]", USE, 1),
        ("gfx942", "global_store_dwordx4 v1, v[8:11], s[2:3]", SHORT, 2),
        ("gfx942", "v_exp_f32_e32 v9, v0", USE, 1),
        ("gfx942", "v_mov_b32_sdwa v9, v0 dst_sel:WORD_1", USE, 1),
        ("gfx942", "v_dot4_u32_u8 v9, v0, v0, v0", USE, 3),
        ("gfx942", "s_mov_b32 m0, 0", "buffer_load_dword v1, s[4:7], 0 offen lds", 1),
        ("gfx942", "global_store_dwordx4 v1, v[8:11], s[2:3]", "v_mov_b32_e32 v11, 0", 2),
    ],
)
def test_a_dependence_needs_its_distance(chip, first, second, states):
    run(apart(first, second, states), chip=chip)
    message = f"missing wait state: it must be {states} behind .*, and is {states - 1}"
    with pytest.raises(SimulationError, match=message):
        run(apart(first, second, states - 1), chip=chip)


@pytest.mark.parametrize("product", [SHORT, LONG, BYTES, SINGLES])
def test_like_mfmas_accumulate_back_to_back(product):
    report = run(apart(product, product, 0))
    assert set(report.executions.values()) == {1}


def test_distance_is_counted_along_the_way_that_a_wave_takes():
    body = f"{LONG}; {only_wave(0, 's_nop 7; s_nop 7')}; {USE}"
    run(body, waves=1)
    with pytest.raises(SimulationError, match=r"must be 12 behind .*, and is 2"):
        run(body, waves=2)


def test_an_mfma_under_a_lane_mask_is_reported():
    with pytest.raises(SimulationError, match="matrix instruction under a lane mask"):
        run(f"s_mov_b32 exec_hi, 0; {SHORT}")
