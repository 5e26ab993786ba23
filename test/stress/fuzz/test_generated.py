"""No schedule changes the answer of a generated program. `sweep.py` runs many more."""

import itertools

import numpy as np
import pytest
from stress.fuzz import programs, runs, schedules
from stress.fuzz.drafts import KINDS

from tilewright.errors import CompileError

_REPEATS = 201  # on a GPU, so that each block runs several programs
_ON_NVIDIA = [x for x in programs.VARIETIES if x not in ("fnuz", "rings", "phases")]
_QUICK = [(0, "half"), (0, "fp8"), (3, "mx"), (1, "f32"), (3, "aliased"), (3, "fnuz")]
_QUICK += [(1, "odd"), (0, "stream"), (0, "language"), (0, "light")]
_COSTLY = [(1, "half"), (2, "half"), (3, "half"), (0, "odd"), (0, "few"), (0, "views")]
_COSTLY += [(3006, "language"), (108, "aliased"), (0, "dots"), (1, "handover")]


def pytest_generate_tests(metafunc):
    if "gpu_seed" in metafunc.fixturenames:
        count = metafunc.config.getoption("--programs")
        cases = list(itertools.product(range(count), _ON_NVIDIA))
        metafunc.parametrize(("gpu_seed", "variety"), cases[:count])


def expected_of(program, folder):
    return runs.memories_after(program, runs.kernel_of(program, None, folder), "interpreter")


@pytest.mark.parametrize(
    ("seed", "variety"), [*_QUICK, *(pytest.param(*x, marks=pytest.mark.costly) for x in _COSTLY)]
)
def test_targets_match_the_interpreter(seed, variety, tmp_path):
    program = programs.generate(seed, variety)
    expected = expected_of(program, tmp_path)
    for target in runs.targets_for(program):
        kernel = runs.kernel_of(program, schedules.legal(program, target), tmp_path)
        runs.assert_same(program, runs.memories_after(program, kernel, target), expected)


@pytest.mark.parametrize(("seed", "variety"), [(0, "half"), (0, "stream"), (2, "half")])
def test_ptx_matches_the_interpreter(seed, variety, tmp_path):
    program = programs.generate(seed, variety)
    target = runs.targets_for(program)[1]
    kernel = runs.kernel_of(program, schedules.legal(program, target), tmp_path)
    actual = runs.memories_after(program, kernel, target, emulate=True)
    runs.assert_same(program, actual, expected_of(program, tmp_path))


@pytest.mark.parametrize(
    ("seed", "variety", "target"),
    [(0, "half", "sm_90a"), (1, "half", "sm_80"), (2, "half", "gfx942"), (10, "mx", "gfx950")],
)
@pytest.mark.costly("mx")
def test_sizes_that_threads_cannot_divide(seed, variety, target, tmp_path):
    program = programs.generate(seed, variety, (47, 32 if variety == "mx" else 30, 15))
    kernel = runs.kernel_of(program, None, tmp_path)
    actual = runs.memories_after(program, kernel, target)
    runs.assert_same(program, actual, expected_of(program, tmp_path))


@pytest.mark.parametrize("seed", [29, 53, 173])
@pytest.mark.costly("53")
def test_one_warpgroup_computes_for_both(seed, tmp_path):
    program = programs.generate(seed, "half", (64, 64, 256))
    kernel = runs.kernel_of(program, None, tmp_path).with_options(warps=8)
    actual = runs.memories_after(program, kernel, "sm_90a")
    runs.assert_same(program, actual, expected_of(program, tmp_path))


@pytest.mark.parametrize("seed", range(8))
def test_a_broken_dependence_is_named(seed, tmp_path):
    for program in map(programs.generate, range(seed, 80, 8)):  # some have nothing to break
        target = runs.targets_for(program)[1 + seed % 2]
        if schedule := schedules.illegal(program, target):
            break
    lines = program.source(schedule.settings)[1]
    with pytest.raises(CompileError, match=r"uses the result of|the same memory as") as error:
        runs.memories_after(program, runs.kernel_of(program, schedule, tmp_path), target)
    assert error.value.place.line == lines[schedule.broken.user]
    assert f"(line {lines[schedule.broken.source]})" in error.value.message


@pytest.mark.gpu
def test_a_gpu_matches_the_interpreter(gpu_seed, variety, tmp_path, request):
    program = programs.generate(gpu_seed, variety)
    target = request.config.getoption("--gpu-target") or "sm_90a"
    kernel = runs.kernel_of(program, schedules.legal(program, target), tmp_path)
    check_on(program, kernel, expected_of(program, tmp_path), "cuda", _REPEATS)


@pytest.mark.gpu
@pytest.mark.parametrize("variety", _ON_NVIDIA)
def test_a_gpu_matches_the_emulator(variety, tmp_path):
    program = programs.generate(1, variety)
    kernel = runs.kernel_of(program, None, tmp_path)
    emulated = runs.memories_after(program, kernel, "sm_90a", emulate=True)
    check_on(program, kernel, emulated, "cuda", 1)


@pytest.mark.parametrize("variety", _ON_NVIDIA)
def test_the_check_for_gpus_on_the_cpu(variety, tmp_path):
    program = programs.generate(0, variety)
    kernel, expected = runs.kernel_of(program, None, tmp_path), expected_of(program, tmp_path)
    check_on(program, kernel, expected, "cpu", 3)
    with pytest.raises(AssertionError):
        check_on(program, kernel, [array.memory for array in program.arrays], "cpu", 3)


def check_on(program, kernel, expected, device, repeats):
    """The grid repeats the programs that gave `expected`, each on its own copy of the outputs."""
    import torch

    def on_device(array, memory):
        data = torch.tensor(memory.view(np.uint8), device=device)
        data = data.repeat(repeats, *[1] * (data.ndim - 1)) if array.written else data
        return data.view(getattr(torch, memory.dtype.name))

    memories = runs.copies_of(program, lambda array: on_device(array, array.memory))
    try:
        kernel(*runs.arguments_of(program, memories, repeats * KINDS))
    except CompileError as error:
        if "bytes of shared memory" not in error.message:
            raise
        pytest.skip(error.message)
    for array, actual, memory in zip(program.arrays, memories, expected):
        wrong = (actual.float() != on_device(array, memory).float()).nonzero()
        assert not len(wrong), f"{len(wrong)} elements of {array} differ, from {wrong[0].tolist()}"
