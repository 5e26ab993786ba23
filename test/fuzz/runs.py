"""Runs a generated program on a target, and compares what it writes with the interpreter's."""

import contextlib
import random
import runpy

import numpy as np
from fuzz.programs import KINDS

import tilewright as tw


def targets_for(seed):
    draw = random.Random(f"targets {seed}")
    nvidia = draw.choices(["sm_90a", "sm_80", "sm_75"], [14, 4, 2])[0]
    return "cpu", nvidia, draw.choices(["gfx942", "gfx950"], [2, 3])[0]


def kernel_of(program, schedule, folder):
    """The source stays in `folder`, where errors point."""
    path = folder / f"program_{program.seed}_{len(list(folder.iterdir()))}.py"
    path.write_text(program.source(schedule.settings if schedule else {})[0])
    kernel = runpy.run_path(str(path))["generated"]
    return kernel.with_options(**schedule.options) if schedule else kernel


def arguments_of(program, memories=None, programs=KINDS):
    memories = memories or [array.memory for array in program.arrays]
    return programs, *(array.view_of(x) for array, x in zip(program.arrays, memories))


def memories_after(program, kernel, target):
    """All of each array's memory, with its padding."""
    memories = [array.memory.copy() for array in program.arrays]
    with contextlib.nullcontext() if target == "cpu" else tw.simulate(target):
        kernel(*arguments_of(program, memories))
    return memories


def assert_same(program, actual, expected):
    for array, *pair in zip(program.arrays, actual, expected):
        ours, theirs = (x.astype(np.float64) for x in pair)
        np.testing.assert_array_equal(ours, theirs, f"in {array}")
