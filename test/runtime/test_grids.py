"""A grid that is too large is refused by the launch, or else traps."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from launches import launches
from op_calls import CALLS

import tilewright as tw
from tilewright.backend import Pipeline
from tilewright.runtime.grids import Grid


@tw.kernel
def plane(out, a, b):
    i, j = tw.grid(a, b)
    out[i, j] = 1.0


@tw.kernel
def flat(out, a, b):
    out[tw.grid(tw.cdiv(a * b, 2)), 0] = 1.0


@tw.kernel
def wide(out, a: tw.i64, b):
    out[tw.grid(a), b] = 1.0


@tw.kernel
def shaped(out, a, b):
    i, j = tw.grid(max(a.shape[1] - 1, 1), a.shape[0] // b)
    out[i, j] = 1.0


@tw.kernel
def loaded(out, sizes):
    i, j, k = tw.grid(sizes[0], sizes[1], sizes[2])
    out[i, j + k] = 1.0


HUGE = np.broadcast_to(np.float32(0), (2**17, 2**16 + 1))
TOO_LARGE = {
    "least": (plane, 2**16, 2**15, r"grid \[65536, 32768\] of plane has 2147483648 programs"),
    "wraps to 0": (plane, 2**16, 2**16, "has 4294967296 programs"),
    "extent": (flat, 2**16, 2**16 + 1, "4295032832, which does not fit in i32"),
    "i64": (wide, 2**32 + 1, 0, "4294967297, which does not fit in i32"),
    "sizes": (shaped, HUGE, 2, r"\[65536, 65536\]"),
    "division": (shaped, HUGE, 0, "divides 131072 by 0"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_launch_refuses_a_grid_that_its_arguments_make_too_large(name, tmp_path):
    kernel, a, b, message = TOO_LARGE[name]
    out = np.zeros((4, 4), np.float32)
    kernel.compile(out, a, b, target="cpu").save(tmp_path / "saved.tw")
    for launch in (kernel, tw.load(tmp_path / "saved.tw")):
        with pytest.raises(tw.Error, match=message):
            launch(out, a, b)
    assert not out.any()


@pytest.mark.parametrize("extents", [(2**31 - 1, 1), (2, 2**30 - 1), (-(2**16), -(2**16))])
def test_the_largest_grids_and_empty_ones_pass(extents):
    code = plane.compile(np.zeros((4, 4), np.float32), 1, 1, target="cpu").code
    grid, view = Grid("plane", code.grid), [0, 4, 4, 4, 1]
    grid.check(np.int64([*view, *extents]))
    with pytest.raises(tw.Error, match="programs"):
        grid.check(np.int64([*view, abs(extents[0]), abs(extents[1]) + 1]))


@pytest.mark.costly
@pytest.mark.parametrize("name", ["attention", "varlen_attention", "matmul", "quantize_mx"])
def test_the_librarys_grids_have_formulas(name):
    for kernel, given in launches("cpu", CALLS[name]("cpu", 0)):
        assert kernel.compile(**given, target="cpu").code.grid, kernel


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_extents_from_memory_are_checked_exactly_by_the_kernel(target):
    out, largest = np.zeros((4, 4), np.float32), 2**31 - 1
    with tw.simulate(target):
        for sizes in [(2**16, 2**15, 1), (2**22, 2**21, 2**21), (largest,) * 3]:
            with pytest.raises(tw.Error, match=r"trapped|programs|assumption is false"):
                loaded(out, np.int32(sizes))
        loaded(out, np.int32([largest, largest, 0]))
        assert not out.any()
        loaded(out, np.int32([4, 2, 3]))
    assert out.all()


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_nvidia_code_has_one_predicated_trap(target):
    example = {"out": np.zeros((4, 4), np.float32), "sizes": np.int32([1, 1, 1])}
    ptx = Pipeline(target).emit(loaded, "asm", arguments=example)
    assert len(re.findall(r"@%p\d+ trap;", ptx)) == 1


TRAPS = """
import sys, torch
sys.path += sys.argv[1:]
from test_grids import loaded

out = torch.zeros(4, 4, device="cuda")
for sizes in [2, 2**30 - 1, 1], [2**16, 2**16, 1]:
    loaded(out, torch.tensor(sizes, dtype=torch.int32, device="cuda"))
    print(int(out.sum()), flush=True)
"""


@pytest.mark.gpu
def test_a_gpu_runs_the_largest_grid_and_traps_past_it():
    """In a process of its own, since a trap ends the CUDA context."""
    command = [sys.executable, "-c", TRAPS, *Path(__file__).parents[:2]]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.stdout.split() == ["8"] and "CUDA" in ended.stderr
