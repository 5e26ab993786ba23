"""Streams, graphs, threads and foreign arrays on a real GPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gpu import contexts

import tilewright as tw
from tilewright.runtime.arrays import Array, Device, empty
from tilewright.runtime.devices.driver import api, checked

pytestmark = pytest.mark.gpu


@tw.kernel
def product(a, b, out):
    block = tw.grid(tw.cdiv(a.shape[0], 64))
    m = block * 64
    out[m : m + 64, :64] = tw.dot(a[m : m + 64, :64], b[:64, :64])


def operands(seed=0, rows=200):
    """Small whole numbers, whose products are exact."""
    random = np.random.default_rng(seed)
    a, b = (random.integers(-4, 5, (n, 64)).astype(np.float16) for n in (rows, 64))
    return a, b, np.zeros((rows, 64), np.float32)


def on_gpu(arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def is_right(a, b, out):
    return torch.equal(out.double(), a.double() @ b.double())


def test_a_launch_waits_its_turn_on_a_side_stream():
    a, b, out = on_gpu(operands())
    product(a, b, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        a.neg_()
        product(a, b, out)
    torch.cuda.synchronize()
    assert is_right(a, b, out)


@pytest.mark.parametrize("entering", [contexts.as_current, contexts.on_its_stream])
@pytest.mark.parametrize("path", ["plain", "replayed", "bound"])
def test_a_launch_waits_its_turn_in_a_green_context(path, entering):
    arrays = on_gpu(operands())
    launch = {
        "plain": functools.partial(product.compile(*arrays).check_and_launch, *arrays),
        "replayed": functools.partial(product, *arrays),
        "bound": product.bind(*arrays),
    }[path]
    for _ in range(3):  # loaded and recorded in the primary context
        launch()
    contexts.assert_keeps_its_place(launch, *arrays, entering)
    arrays[2].zero_()
    launch()  # the green context is gone
    assert is_right(*arrays)


def test_a_launch_runs_in_a_context_of_the_callers_own():
    """Its memory exists in no other. The second context may get the handle of the first."""
    cu, device = api(), contexts.this_device()
    artifact = product.compile(*on_gpu(operands()))
    torch.cuda.synchronize()

    def uploaded(host, element):
        address = int(checked(cu.cuMemAlloc(host.nbytes), "allocate"))
        checked(cu.cuMemcpyHtoD(address, host.ctypes.data, host.nbytes), "upload")
        return Array(
            address, host.shape, (64, 1), element, Device("cuda", int(device)), False, None
        )

    for seed in (1, 2):
        a, b, out = operands(seed)
        context = checked(cu.cuCtxCreate(None, 0, device), "make a context")  # and select it
        try:
            result = uploaded(out, "f32")
            artifact(uploaded(a, "f16"), uploaded(b, "f16"), result)
            checked(cu.cuMemcpyDtoH(out.ctypes.data, result.address, out.nbytes), "download")
        finally:
            cu.cuCtxDestroy(context)
        np.testing.assert_array_equal(out, a.astype(np.float32) @ b)


def test_a_graph_replay_sees_new_inputs():
    a, b, out = on_gpu(operands())
    product(a, b, torch.empty_like(out))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product(a, b, out)
    for seed in (1, 2):
        a.copy_(on_gpu(operands(seed))[0])
        graph.replay()
        assert is_right(a, b, out)


def test_fresh_threads_launch_at_once():
    calls = [on_gpu(operands(seed, 60 + seed)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arrays: product(*arrays), calls))
    assert all(is_right(*arrays) for arrays in calls)


def test_a_dlpack_producer_is_used_in_place():
    class Producer:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    arrays = on_gpu(operands())
    product(*map(Producer, arrays))
    assert is_right(*arrays)


def test_cupy_arrays_go_in_and_come_out():
    cupy = pytest.importorskip("cupy")
    a, b, _ = operands()
    out = empty(cupy.asarray(a), (200, 64), "f32")
    product(cupy.asarray(a), cupy.asarray(b), out)
    assert isinstance(out, cupy.ndarray)
    np.testing.assert_array_equal(out.get(), a.astype(np.float32) @ b)


def test_numpy_arrays_are_staged_for_a_saved_artifact(tmp_path):
    a, b, _ = operands()
    padded = np.full((200, 72), 7, np.float32)
    product.compile(a, b, padded[:, :64]).save(tmp_path / "product.tw")
    artifact = tw.load(tmp_path / "product.tw")
    assert artifact.target == "sm_90a"
    artifact(a, b, padded[:, :64])
    np.testing.assert_array_equal(padded[:, :64], a.astype(np.float32) @ b)
    assert (padded[:, 64:] == 7).all()


def test_host_and_device_arrays_do_not_mix():
    a, b, out = operands()
    with pytest.raises(tw.Error, match="'a' is on cuda:0, 'b' is on the host"):
        product(*on_gpu([a]), b, out)


@pytest.mark.parametrize("captured", [False, True])
def test_early_launches_keep_the_order_of_reads_and_writes(captured):
    """Each kernel overwrites what the one before it reads, among PyTorch's and an empty one."""
    x, signs, y = on_gpu(operands(rows=50_000))
    y, start, shift = y.half(), x.clone(), torch.eye(64).to(signs).roll(1, 1)

    def steps():
        for _ in range(16):
            product(x, shift, y)
            product(x[:0], shift, y[:0])
            product(y, shift, x)
            x.neg_()

    steps()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            steps()
        steps = graph.replay
    for _ in range(6):
        steps()
    assert torch.equal(x, start.roll(7 * 32, 1))
