"""The programs of benchmarks/first_attempts/ get matrix instructions and do not spill."""

import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from first_attempts.catalogue import FIRST, ROWS
from first_attempts.row import Arrays

VARIATIONS = "mla16", "int4_m2048", "rmsnorm_bwd"  # of another row
SLOWEST = "gqa_decode_int8", "dsa", "ssd", "attn_bwd"


@pytest.mark.costly(*VARIATIONS, *SLOWEST, *(name for name in ROWS if name not in FIRST))
@pytest.mark.parametrize("name", ROWS)
def test_hopper_code(name):
    artifact = ROWS[name](Arrays("cpu", small=True)).ours.compile("sm_90a")
    for dot in re.findall(r'"tile\.dot(?:_issue)?"\(.*', artifact.ir):
        assert re.search(r'instruction = "(wg)?mma', dot)
    assert artifact.spill_bytes == 0
