import ctypes
import threading
import types

import numpy as np
import pytest

from tilewright.runtime import driver, gpus


class FakeDriver:
    """Two GPUs whose memory is the host's. It records launches, and runs `on_launch` for each."""

    def __init__(self, bindings):
        self._bindings = bindings
        self._thread = threading.local()
        self.ok = bindings.CUresult.CUDA_SUCCESS
        self.capability = (9, 0)
        self.parameter_count = 0
        self.on_launch = None
        self.launch_status = self.ok
        self.loads, self.maps, self.launches, self.memory = [], [], [], {}

    def __getattr__(self, name):
        # Types and enumerations are the real ones.
        assert name.startswith(("CU", "cuuint")), name
        return getattr(self._bindings, name)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def cuDeviceGet(self, ordinal):
        return self.ok, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        answers = {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 132}
        return self.ok, answers[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return self.ok, 100 + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (self.ok,)

    def cuCtxPopCurrent(self):
        return self.ok, self.contexts.pop()

    def cuCtxGetCurrent(self):
        return self.ok, self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self):
        if not self.contexts:
            return self.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return self.ok, self.contexts[-1] - 100

    def cuModuleLoadData(self, image):
        self.loads.append((image, self.contexts[-1]))
        return self.ok, "module"

    def cuModuleGetFunction(self, module, name):
        return self.ok, name

    def cuFuncSetAttribute(self, function, attribute, value):
        self.shared_limit = value
        return (self.ok,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self.ok, 228 * 1024 // shared

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, *modes):
        numbers = ([int(x) for x in each] for each in (sizes, strides, box, steps))
        self.maps.append((kind.name, rank, address, *numbers, modes[1].name))
        encoded = self._bindings.CUtensorMap()
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address
        return self.ok, encoded

    def cuLaunchKernel(self, function, *rest):
        *geometry, shared, stream, pointers, _ = rest
        slots = (ctypes.c_uint64 * self.parameter_count).from_address(pointers)
        words = [ctypes.c_int64.from_address(slot).value for slot in slots]
        launch = types.SimpleNamespace(
            geometry=geometry, shared=shared, stream=stream, words=words, context=self.contexts[-1]
        )
        self.launches.append(launch)
        if self.on_launch:
            self.on_launch(words)
        return (self.launch_status,)

    def cuMemAlloc(self, size):
        block = np.zeros(size + 256, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % 256
        self.memory[address] = block
        return self.ok, address

    def cuMemFree(self, address):
        del self.memory[address]

    def cuMemcpyHtoD(self, destination, source, size):
        ctypes.memmove(destination, source, size)
        return (self.ok,)

    cuMemcpyDtoH = cuMemcpyHtoD

    def cuStreamSynchronize(self, stream):
        return (self.ok,)


@pytest.fixture
def fake_driver(monkeypatch):
    fake = FakeDriver(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(gpus, "_loaded", {})
    driver.gpu.cache_clear()
    yield fake
    driver.gpu.cache_clear()
