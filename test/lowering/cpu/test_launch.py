"""Loading object files, and the thread pool."""

import dataclasses
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cpu_harness import Kernel, compile_text, random, words

from tilewright.errors import LaunchError
from tilewright.runtime.devices.cpu import CpuKernel


@pytest.fixture(scope="module")
def doubler():
    k = Kernel(x=random((64, 500)))
    (row,) = k.op("tile.program_id", k.op("tile.dim", "%x", to="i32", axis=0), to=["i32"])
    tile = k.load("x", (500,), [row, 0], [1])
    k.store(k.arith("addf", tile, tile), "x", [row, 0], [1])
    return k.compile()


def check(kernel, seed=0):
    x = random((64, 500), seed=seed)
    for _ in range(20):
        kernel.launch(words(x))
    assert (x == random((64, 500), seed=seed) * 2**20).all()


def test_threads_load_and_launch_at_once(doubler):
    shared = CpuKernel(doubler)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: check(shared if n % 2 else CpuKernel(doubler), n), range(16)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_launch_after_fork(doubler):
    kernel = CpuKernel(doubler)
    check(kernel)
    child = multiprocessing.get_context("fork").Process(target=check, args=[kernel], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("name", ["memset", "a b\\0A;\\22", "größe"])
def test_any_kernel_name(name):
    out = np.zeros(1, np.int32)
    text = f"""func.func @"{name}"(%out: memref<?xi32, strided<[1]>>, %x: i32, %at: i32) {{
        "tile.store"(%x, %out, %at) {{dims = []}} : (i32, memref<?xi32, strided<[1]>>, i32) -> ()
        return }}"""
    CpuKernel(compile_text(text)).launch(words(out, np.int32(-5), np.int32(0)))
    assert out[0] == -5


@pytest.mark.parametrize("damage", [{"binary": b"not an object"}, {"entry": "missing"}])
def test_code_that_cannot_load(doubler, damage):
    with pytest.raises(LaunchError, match="cannot load"):
        CpuKernel(dataclasses.replace(doubler, **damage))


def test_scratch_that_does_not_fit(doubler):
    with pytest.raises(LaunchError, match="use smaller tiles"):
        check(CpuKernel(dataclasses.replace(doubler, scratch_bytes=2**60)))
    check(CpuKernel(doubler))
