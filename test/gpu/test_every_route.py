"""What must hold on each of the library's routes: the same bits, whenever and wherever it runs."""

import importlib
import pkgutil

import pytest
import torch
from gpu.placement import spread
from gpu.workloads import WORKLOADS, Tensors, learned_bias, relative_bias
from ops.mx_reference import surrounded

import tilewright as tw
from tilewright import ops
from tilewright.jit.kernel import INTERCEPTOR, Kernel


def bytes_in(result):
    if isinstance(result, ops.MXTensor | ops.Int4Tensor):
        result = list(filter(torch.is_tensor, vars(result).values()))
    if torch.is_tensor(result):
        return [result.view(torch.uint8)]
    return [x for part in result or () for x in bytes_in(part)]


def spoil(result):
    for x in bytes_in(result):
        x.fill_(0xFF)


class Route:
    def __init__(self, make):
        new = Tensors("cuda")
        self.call, self.inputs = make(new), new.made
        self.expected = bytes_in(result := self.call())
        self.is_learning = make in (learned_bias, relative_bias)
        self.summed = self.sums_in(result)

    def sums_in(self, result):
        """The first array and the last ones, if they are added atomically and so may differ."""
        return [result[0].q, *result[1]] if self.is_learning else []

    def differences(self, result):
        """A count that stays on the device. It spoils the result, whose memory is used again."""
        pairs = list(zip(bytes_in(result), self.expected, strict=True))
        exact = pairs[1 : 1 - len(self.summed)] if self.is_learning else pairs
        count = sum((x != y).any() for x, y in exact)
        for y, x in zip(self.summed, self.sums_in(result)):
            count += ~((x - y).abs().max() <= 2**-6 * y.abs().max())
        spoil(result)
        return count

    def hide_inputs(self):
        """Zero them, and return a function that brings them back on the current stream."""
        kept = [(x, x.clone()) for x in bytes_in(self.inputs)]
        for x, _ in kept:
            x.zero_()
        return lambda: [x.copy_(copy) for x, copy in kept]

    def check_moved(self, x, move, *how):
        home = x.view_as(x)
        x.set_(move(x, *how))
        result = self.call()
        x.set_(home)
        assert not self.differences(result), (x.shape, *how)


@pytest.fixture(scope="module", params=WORKLOADS, ids=lambda make: make.__name__)
def workload(request):
    """The scope keeps a route's tests together, so that one process builds its kernels."""
    return request.param


@pytest.fixture
def route(workload, gpu_target):
    yield (route := Route(workload))
    spoil(route.expected)


@pytest.mark.gpu
def test_a_thousand_repeats_are_bit_identical(route):
    assert not sum(route.differences(route.call()) for _ in range(1000))


@pytest.mark.gpu
def test_a_side_stream_sees_inputs_that_arrive_late(route):
    bring_back = route.hide_inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        bring_back()
        result = route.call()
    torch.cuda.synchronize()
    assert not route.differences(result)


@pytest.mark.gpu
def test_a_graph_replay_sees_new_inputs(route):
    bring_back, graph = route.hide_inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = route.call()
    bring_back()
    graph.replay()
    assert not route.differences(result)


@pytest.mark.gpu
def test_bytes_of_0xff_around_each_input_change_nothing(route):
    for x in route.inputs:
        if x.ndim > 1:
            route.check_moved(x, surrounded, 16)


@pytest.mark.gpu
def test_each_axis_of_each_input_past_32_bits(route):
    """But the last, which would take another route without its unit stride."""
    for x in route.inputs:
        for axis in (axis for axis, size in enumerate(x.shape[:-1]) if size > 1):
            route.check_moved(x, spread, axis)
            torch.cuda.empty_cache()


class Blanks(Tensors):
    def floats(self, *shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)


def test_the_workloads_call_every_op_and_launch_every_kernel():
    modules = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    members = [x for each in modules for x in vars(importlib.import_module(each.name)).values()]
    calls, launched = [make(Blanks("cpu")) for make in WORKLOADS], set()
    token = INTERCEPTOR.set(lambda kernel, *_: launched.add(kernel.definition))
    try:
        with tw.simulate("sm_90a"):
            for call in calls:
                call()
    finally:
        INTERCEPTOR.reset(token)
    kernels = {x for x in members if isinstance(x, Kernel)} - {ops.mods.try_mod}  # only ever built
    names = {x.specialiser.definition: x.__name__ for x in kernels}
    assert launched == set(names), [name for x, name in names.items() if x not in launched]
    assert {call.func.__name__ for call in calls} >= set(ops.__all__) - {"MXTensor", "Int4Tensor"}
