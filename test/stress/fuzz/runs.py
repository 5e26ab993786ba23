"""Runs a generated program on a target, and compares what it writes with the interpreter's."""

import contextlib
import random
import runpy

import numpy as np
from stress.fuzz.drafts import KINDS

import tilewright as tw

UNRUN = ("sm_70", "sm_100f", "sm_100a", "sm_120f", "sm_120a")


def targets_for(program):
    """Each chip multiplies one flavour of fp8."""
    if program.variety == "fnuz":
        return "cpu", "gfx942"
    if program.variety in ("rings", "phases"):
        return "gfx942", "gfx950"
    if program.variety == "handover":
        return "cpu", "sm_90a"
    draw = random.Random(f"targets {program.seed}")
    nvidia = draw.choices(["sm_90a", "sm_80", "sm_75"], [14, 4, 2])[0]
    amd = draw.choices(["gfx942", "gfx950"], [2, 3])[0]
    nvidia = draw.choices([nvidia, draw.choice(UNRUN)], [4, program.seed >= 20])[0]
    has_fp8 = any(x.dtype.startswith("f8") for each in program.walk() for x in each.reads)
    return "cpu", nvidia, "gfx950" if has_fp8 else amd


def kernel_of(program, schedule, folder):
    """The source stays in `folder`, where errors point."""
    path = folder / f"program_{program.seed}_{len(list(folder.iterdir()))}.py"
    path.write_text(program.source(schedule.settings if schedule else {})[0])
    kernel = runpy.run_path(str(path))["generated"]
    return kernel.with_options(**schedule.options) if schedule else kernel


def arguments_of(program, memories=None, programs=KINDS):
    memories = memories or [array.memory for array in program.arrays]
    views, arguments = {}, []
    for array, memory in zip(program.arrays, memories):
        same = array.owner, array.turned, array.skipped  # then they are one Python object too
        arguments.append(views.setdefault(same, array.view_of(memory)))
    return programs, *arguments


def copies_of(program, copy):
    """Memory for each argument, which aliases share."""
    copies = {array: copy(array) for array in program.arrays if not array.original}
    return [copies[array.owner] for array in program.arrays]


def memories_after(program, kernel, target, emulate=False):
    """All of each array's memory, with its padding."""
    memories = copies_of(program, lambda array: array.memory.copy())
    with contextlib.nullcontext() if target == "cpu" else tw.simulate(target, emulate=emulate):
        kernel(*arguments_of(program, memories))
    return memories


def assert_same(program, actual, expected):
    for array, *pair in zip(program.arrays, actual, expected):
        ours, theirs = (x.astype(np.float64) for x in pair)
        np.testing.assert_array_equal(ours, theirs, f"in {array}")
