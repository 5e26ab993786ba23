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
    for array, place, value in itertools.product(indices, (0, 1, -1), GARBAGE):
        kept, array[place] = int(array[place]), value
        call()
        torch.cuda.synchronize()
        array[place] = kept


@pytest.mark.gpu
@pytest.mark.parametrize("group", GROUPS)
def test_no_kernel_touches_memory_outside_its_arrays(group, tmp_path):
    source, library = Path(__file__).with_name("fenced_allocator.c"), tmp_path / "fences.so"
    subprocess.run(["gcc", "-shared", "-fPIC", source, *cuda_flags(), "-o", library], check=True)
    for side in ("start", "end"):
        launched = output_of(sys.executable, __file__, library, group, FENCE=side).split()
        assert launched == [make.__name__ for make in GROUPS[group]]


if __name__ == "__main__":
    use_fences(sys.argv[1])
    for make in GROUPS[sys.argv[2]]:
        print(make.__name__, flush=True)
        launch_with_good_and_bad_indices(make)
