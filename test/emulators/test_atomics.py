"""What the AMD emulator makes of atomics: the order that they give, and words at an array's end."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.emulators import amdgcn
from tilewright.errors import SimulationError

BLOCKS = 2


@tw.kernel
def last_one_adds(parts, arrivals, out):
    p = tw.grid(BLOCKS)
    parts[p, :256] = tw.arange(256) + p
    if tw.atomic_add(arrivals, 0, 1) == BLOCKS - 1:
        out[:256] = sum(parts[other, 255 - tw.arange(256)] for other in range(BLOCKS))


@tw.kernel
def with_a_ring(a, parts, arrivals, out):
    p, acc = tw.grid(BLOCKS), tw.zeros((64, 64))
    for k in range(0, a.shape[1], 64):
        with tw.schedule(depth=2):
            left = a[:64, k : k + 64]
        acc += left @ left.T
    parts[p, :64, :64] = acc + p
    if tw.atomic_add(arrivals, 0, 1) == BLOCKS - 1:
        out[:64, :64] = sum(parts[other, :64, :64] for other in range(BLOCKS))


def run(kernel, arrays, edit=lambda text: text, **constants):
    artifact = tw.compile(kernel, "gfx950", arguments=arrays | constants, link=False)
    words = [
        (x.ctypes.data, *x.shape, *(n // x.itemsize for n in x.strides)) for x in arrays.values()
    ]
    amdgcn.run(
        edit(artifact.code.assembly),
        arguments=np.int64([*itertools.chain(*words), BLOCKS]).tobytes(),
        buffers=list(arrays.values()),
        blocks=BLOCKS,
        threads=artifact.code.threads,
    )


def to_add(*shape, dtype=np.int32):
    parts, out = np.zeros((BLOCKS, *shape), dtype), np.zeros(shape, dtype)
    return {"parts": parts, "arrivals": np.zeros(1, np.int32), "out": out}


def test_the_last_block_sees_every_part():
    run(last_one_adds, arrays := to_add(256))
    np.testing.assert_array_equal(arrays["out"], 2 * np.arange(256)[::-1] + 1)


def test_barriers_beside_rings_wait_for_the_stores():
    arrays = {"a": np.ones((64, 128), np.float16)} | to_add(64, 64, dtype=np.float32)
    run(with_a_ring, arrays)
    assert (arrays["out"] == 2 * 128 + 1).all()


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (r" vmcnt\(0\)(?= lgkmcnt)", "", "did not release"),
        (r"buffer_wbl2 sc1", "", "did not release"),
        (r"(?<=buffer_wbl2) sc1", "", "did not release"),
        (r"(?<=buffer_wbl2 sc1\n)(\s*s_waitcnt.*\n)+", "", "did not release"),
        ("", r"buffer_inv sc1", "has not acquired"),
        ("", r"s_waitcnt.*(?=\s+buffer_inv)", "has not acquired"),
    ],
)
def test_each_step_of_a_release_and_an_acquire_is_needed(before, after, cause):
    def edit(text):
        head, atomic, tail = text.partition("global_atomic_add")
        edited = re.sub(before, "", head) + atomic + re.sub(after, "", tail)
        assert edited != text
        return edited

    with pytest.raises(SimulationError, match=f"race between blocks.*{cause}"):
        run(last_one_adds, to_add(256), edit)


@tw.kernel
def add_to_last(cells, out):
    tw.grid(1)
    out[0] = tw.atomic_add(cells, cells.shape[0] - 1, 2)


def odd_cells():
    memory = np.ones(4, ml_dtypes.bfloat16)
    return memory, {"cells": memory[:3], "out": np.zeros(1, np.float32)}


def test_a_narrow_atomic_may_take_the_word_at_the_end():
    memory, arrays = odd_cells()
    run(add_to_last, arrays)
    assert memory.tolist() == [1, 1, 3, 1] and arrays["out"] == 1


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (r"v_and_or_b32 (\w+), .*", r"v_mov_b32_e32 \1, 0", "writing 1 bytes"),
        (r"(global_load_dword .*off)", r"\1 offset:4", "reading 4 bytes"),
        (r"(global_load_dword (\w+),.*)", r"\1\n s_endpgm", "no compare-and-swap followed"),
    ],
)
def test_other_accesses_past_the_end_are_still_wild(old, new, report):
    with pytest.raises(SimulationError, match=f"wild address.*{report}"):
        run(add_to_last, odd_cells()[1], lambda text: re.sub(old, new, text))
