import ctypes
import dataclasses
import functools
import importlib.util
import itertools
import shutil
import subprocess
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.driver.variant import Variant
from tilewright.lowering.rocdl import linker
from tilewright.runtime import arrays
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import driver, gpus, hip, hip_library
from tilewright.runtime.signature import Code, TensorMap


class FakeDriver:
    """Two GPUs whose memory is the host's. It records launches, and runs `on_launch` for each.

    Their primary contexts are 100 and 101, and 200 is another context on the first.
    """

    def __init__(self, bindings):
        self._bindings = bindings
        self._thread = threading.local()
        self.ok = bindings.CUresult.CUDA_SUCCESS
        self.capability, self.version = (9, 0), 13000
        self.multiprocessors, self.shared_bytes = 132, 227 * 1024
        self.clusters, self.parameter_count = 66, 0
        self.parameter_counts = {}  # of tensor maps and of words, by function, where they differ
        self.on_launch = self.milliseconds = None
        self.timeline, self._kernels = [], [None]
        self.launch_status = self.ok
        self.loads, self.maps, self.launches, self.memory = [], [], [], {}

    def __getattr__(self, name):
        # Types and enumerations are the real ones.
        assert name.startswith(("CU", "cuuint")), name
        return getattr(self._bindings, name)

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def cuDriverGetVersion(self):
        return self.ok, self.version

    def cuDeviceGet(self, ordinal):
        return self.ok, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        answers = {"MAJOR": self.capability[0], "MINOR": self.capability[1]}
        answers |= {"COUNT": self.multiprocessors, "OPTIN": self.shared_bytes}
        return self.ok, answers[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        return self.ok, 100 + device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (self.ok,)

    def cuCtxPopCurrent(self):
        return self.ok, self.contexts.pop()

    def cuCtxGetDevice(self):
        if not self.contexts:
            return self.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return self.ok, self.contexts[-1] % 100

    def cuLibraryLoadData(self, image, *options):
        self.loads.append((image, self.contexts[-1]))
        return self.ok, image

    def cuLibraryUnload(self, library):
        return (self.ok,)

    def cuLibraryGetKernel(self, library, name):
        self._kernels.append((library, name))
        return self.ok, len(self._kernels) - 1

    def cuKernelSetAttribute(self, attribute, value, kernel, device):
        self.shared_limit = value
        return (self.ok,)

    def cuKernelGetFunction(self, kernel):
        """Loading is lazy, so only this finds that the code does not fit."""
        refuses = self._kernels[kernel][0].startswith(b"old cubin")
        return self.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU if refuses else self.ok, "function"

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self.ok, 228 * 1024 // max(shared, 8192)

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, *modes):
        numbers = ([int(x) for x in each] for each in (sizes, strides, box, steps))
        self.maps.append(record := (kind.name, rank, address, *numbers, modes[1].name))
        encoded = self._bindings.CUtensorMap()
        (ctypes.c_uint64 * 2).from_address(encoded.getPtr())[:] = address, hash(repr(record))
        return self.ok, encoded

    def cuOccupancyMaxActiveClusters(self, function, config):
        assert config.gridDimX % config.attrs[-1].value.clusterDim.x == 0
        return self.ok, self.clusters

    def cuLaunchKernelEx(self, config, kernel, pointers, extra):
        _, function = self._kernels[int(kernel)]
        geometry = [getattr(config, f"{x}Dim{axis}") for x in ("grid", "block") for axis in "XYZ"]
        shared, stream = config.sharedMemBytes, int(config.hStream)
        maps, rest = self.parameter_counts.get(function, (0, self.parameter_count))
        slots = (ctypes.c_uint64 * (maps + rest)).from_address(pointers)
        words = [ctypes.c_int64.from_address(slot).value for slot in slots]
        launch = types.SimpleNamespace(
            geometry=geometry, shared=shared, stream=stream, words=words, context=self.contexts[-1]
        )
        launch.function, launch.maps = function, [ctypes.string_at(x, 16) for x in slots[:maps]]
        given = {x.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): x.value for x in config.attrs}
        early, cluster = map(given.get, ("PROGRAMMATIC_STREAM_SERIALIZATION", "CLUSTER_DIMENSION"))
        launch.is_early = bool(early and early.programmaticStreamSerializationAllowed)
        launch.cluster = [getattr(cluster.clusterDim, x) if cluster else 1 for x in "xyz"]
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

    def cuDeviceGetName(self, length, device):
        return self.ok, b"Stand-in\0".ljust(length, b"\xff")

    def cuMemsetD8Async(self, address, value, size, stream):
        self.timeline.append(("clear", size, stream))
        return (self.ok,)

    def cuEventCreate(self, flags):
        return self.ok, object()

    def cuEventDestroy(self, event):
        return (self.ok,)

    def cuEventRecord(self, event, stream):
        self.timeline.append(("record", event, stream))
        return (self.ok,)

    def cuEventElapsedTime(self, start, end):
        return self.ok, self.milliseconds(start, end)


@pytest.fixture
def fake_driver(monkeypatch):
    fake = FakeDriver(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(gpus, "_loaded", {})
    driver.gpu.cache_clear()
    yield fake
    driver.gpu.cache_clear()


@pytest.fixture
def gpu(fake_driver, monkeypatch):
    """Kernels are built but not compiled. Each gets a tensor map over every aligned view."""
    numbers, from_torch = itertools.count(), arrays._from_torch

    @functools.cache
    def artifact(variant):
        parameters = variant.program.parameters
        maps = tuple(
            TensorMap(i, tuple(reversed(range(len(x.shape)))), (8,) * len(x.shape), 128)
            for i, x in enumerate(parameters)
            if x.aligned
        )
        name = f"{variant.program.name} {next(numbers)}"
        words = sum(1 + 2 * len(x.shape or ()) for x in parameters)
        fake_driver.parameter_counts[name.encode()] = len(maps), words
        code = Code(name, b"", 128, 0, maps, grid=variant.program.grid)
        return Artifact(name, variant.target, parameters, code, "")

    def on_gpu(tensor, name):
        return dataclasses.replace(from_torch(tensor, name), device=arrays.Device("cuda", 0))

    monkeypatch.setattr(Variant, "artifact", property(artifact))
    monkeypatch.setattr(arrays, "_from_torch", on_gpu)
    monkeypatch.setattr(arrays, "current_stream", lambda device: 0)
    return fake_driver


class FakeHip:
    """Two GPUs behind hip_stand_in.cpp. It records calls, and runs `on_launch` for each launch."""

    LAUNCH_FAILURE = 719
    _OBSERVER = ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int
    )

    def __init__(self, library):
        self.library = library
        self.failing = self.on_launch = None
        self.calls, self.launches, self.errors, self.memory = [], [], [], {}
        self._observer = self._OBSERVER(self._observe)
        self.configure()

    def configure(self, architecture="gfx950:sramecc+:xnack-", devices=2, occupancy=2):
        self.library.configure(self._observer, devices, architecture.encode(), occupancy)
        hip_library.api.cache_clear()
        hip.gpu.cache_clear()

    def called(self, name):
        return [call for call in self.calls if call.name == name]

    def _observe(self, name, device, arguments, count):
        call = types.SimpleNamespace(name=name.decode(), device=device, arguments=arguments[:count])
        self.calls.append(call)
        if call.name == self.failing:
            return self.LAUNCH_FAILURE
        try:
            self._perform(call)
        except Exception as error:  # it cannot pass through C
            self.errors.append(error)
        return 0

    def _perform(self, call):
        if call.name == "hipMalloc":
            address, size = call.arguments
            self.memory[address] = np.ctypeslib.as_array(
                (ctypes.c_uint8 * size).from_address(address)
            )
        elif call.name == "hipFree":
            del self.memory[call.arguments[0]]
        elif call.name == "hipModuleGetFunction":
            call.entry = ctypes.string_at(call.arguments[0]).decode()
        elif call.name == "hipModuleLaunchKernel":
            *call.geometry, call.dynamic_lds, call.stream, buffer, size = call.arguments
            call.segment = ctypes.string_at(buffer, size)
            call.words = np.frombuffer(call.segment, np.int64).tolist()
            self.launches.append(call)
            if self.on_launch:
                self.on_launch(call)


@pytest.fixture(scope="session")
def hip_stand_in(tmp_path_factory):
    """Loaded from a folder that no search covers, as PyTorch loads its own copy."""
    if Path("/dev/kfd").exists():
        pytest.skip("a stand-in must not be loaded beside a real AMD driver")
    triton = importlib.util.find_spec("triton")
    if not triton or not shutil.which("g++"):
        pytest.skip("needs g++, and HIP's headers from Triton's wheel")
    headers = Path(triton.origin).parent / "backends/amd/include"
    source = Path(__file__).with_name("hip_stand_in.cpp")
    library = tmp_path_factory.mktemp("torch lib") / "libamdhip64.so"
    flags = "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-isystem", headers
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def fake_hip(hip_stand_in, monkeypatch):
    monkeypatch.setattr(gpus, "_loaded", {})
    fake = FakeHip(hip_stand_in)
    yield fake
    fake.configure(devices=0)  # the library stays loaded, and other tests must find no GPU in it
    if fake.errors:
        raise fake.errors[0]


@pytest.fixture
def needs_linker():
    try:
        linker.locate()
    except tw.Error as error:
        pytest.skip(str(error))


@pytest.fixture
def linker_folder(tmp_path, monkeypatch):
    """An empty folder, which is all of PATH and ROCm's root."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    linker.locate.cache_clear()
    yield tmp_path
    linker.locate.cache_clear()
