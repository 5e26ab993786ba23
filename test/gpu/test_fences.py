"""Runs this file with nothing mapped around any tensor, so that a stray access faults.

That also finds what TMA touches and does not copy, which compute-sanitizer does not report.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver
from gpu.processes import cuda_flags, output_of
from gpu.workloads import GARBAGE, GROUPS, Tensors

import tilewright as tw

RUNS = [(0, 100), (5, 77), (-3, 1), (9, 3), (300, 500), (2**31 - 200, 2**31 - 1)]
EDGES = [(*shape, *run) for shape in [(100, 64), (1, 8)] for run in RUNS]


def use_fences(library):
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
    torch.cuda.memory.change_current_allocator(allocator)
    x = torch.zeros(64, device="cuda")
    outside = x.data_ptr() + {"start": -1, "end": x.nbytes}[os.environ["FENCE"]]
    statuses = [driver.cuMemRetainAllocationHandle(at)[0] for at in (x.data_ptr(), outside)]
    assert [status == driver.CUresult.CUDA_SUCCESS for status in statuses] == [True, False]


def launch_with_good_and_bad_indices(make):
    call = make(new := Tensors("cuda"))
    call()
    torch.cuda.synchronize()
    indices = [x.view(-1) for x in new.made if x.dtype == torch.int32]
    places = [(x, place) for x in indices for place in sorted({0, 1 % len(x), len(x) - 1})]
    for (array, place), value in itertools.product(places, GARBAGE):
        kept, array[place] = int(array[place]), value
        call()
        torch.cuda.synchronize()
        array[place] = kept


@tw.kernel
def run_of_rows(a, b, out, start, stop):
    run = max(start, 0) + tw.arange(128)
    rows = tw.where(run < stop, run, -1)
    out[rows, :64] = tw.dot(a[rows, :64], b[start : start + 64, :64])


def launch_with_tiles_out_of_range(height, width, start, stop):
    a, b, out = (torch.ones(height, width, dtype=torch.half, device="cuda") for _ in range(3))
    run_of_rows(a, b, out, start, stop)
    expected = torch.ones(height, width)
    expected[max(start, 0) : stop] = sum(0 <= start + k < height for k in range(width))
    assert torch.equal(out.float().cpu(), expected)


def run_fenced(folder, *arguments):
    source, library = Path(__file__).with_name("fenced_allocator.c"), folder / "fences.so"
    subprocess.run(["gcc", "-shared", "-fPIC", source, *cuda_flags(), "-o", library], check=True)
    for side in ("start", "end"):
        yield output_of(sys.executable, __file__, library, *arguments, FENCE=side).splitlines()


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS)
def test_no_kernel_touches_memory_outside_its_arrays(group, tmp_path):
    assert list(run_fenced(tmp_path, group)) == [[make.__name__ for make in GROUPS[group]]] * 2


@pytest.mark.gpu
def test_tma_touches_nothing_for_tiles_out_of_range(tmp_path):
    assert list(run_fenced(tmp_path)) == [list(map(str, EDGES))] * 2


def test_those_tiles_go_by_tma():
    arrays = [torch.ones(1, 8, dtype=torch.half) for _ in range(3)]
    code = run_of_rows.specialiser.variant_on((*arrays, 0, 0), {}, "sm_90a").artifact.code
    assert [x.clipped for x in sorted(code.tensor_maps, key=str)] == [True, False, True]


if __name__ == "__main__":
    use_fences(sys.argv[1])
    if sys.argv[2:]:
        for make in GROUPS[sys.argv[2]]:
            print(make.__name__, flush=True)
            launch_with_good_and_bad_indices(make)
    else:
        for edge in EDGES:
            print(edge, flush=True)
            launch_with_tiles_out_of_range(*edge)
