"""AMD GPUs, and launching a code object on the caller's stream.

A launch neither synchronises nor allocates device memory.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.arrays import Device
from tilewright.runtime.devices.hip_library import DeviceProperties, api, check
from tilewright.runtime.signature import Code, with_block_count

_CHIPS = ("gfx942", "gfx950")
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # the keys of a launch's `extra` list
_Extra = ctypes.c_void_p * 5
_ELF_TYPE, _RELOCATABLE = slice(16, 18), b"\x01\x00"
_ABI_VERSION, _VERSION_6 = slice(8, 9), b"\x04"  # of the code object, in a saved artifact


def takes(target: str) -> bool:
    """Whether a target's code is for HIP. A saved artifact has only the name to go by."""
    return target.startswith("gfx")


@dataclass(frozen=True)
class Gpu:
    device: Device
    architecture: str
    multiprocessors: int
    name: str

    @property
    def target(self) -> str:
        if self.architecture not in _CHIPS:
            raise LaunchError(
                f"{self.device} is a {self.architecture}, but only {' and '.join(_CHIPS)} are "
                "supported; use host arrays and the cpu target"
            )
        return self.architecture

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Work on this GPU, then leave the thread's device as it was."""
        previous = _current_ordinal()
        if previous == self.device.ordinal:
            yield
            return
        check(api().hipSetDevice(self.device.ordinal), f"select {self.device}")
        try:
            yield
        finally:
            check(api().hipSetDevice(previous), f"return to rocm:{previous}")

    @contextlib.contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        memory = ctypes.c_void_p()
        check(api().hipMalloc(memory, size), f"allocate {size} bytes")
        try:
            yield memory.value or 0
        except BaseException:
            api().hipFree(memory)  # fails too after a kernel's fault, and must not hide that
            raise
        check(api().hipFree(memory), f"free {size} bytes")

    def upload(self, destination: int, source: int, size: int) -> None:
        check(api().hipMemcpyHtoD(destination, source, size), "copy an array to the GPU")

    def download(self, destination: int, source: int, size: int) -> None:
        check(api().hipMemcpyDtoH(destination, source, size), "copy a result from the GPU")

    def wait(self, stream: int) -> None:
        check(api().hipStreamSynchronize(stream), "run the kernel")

    def clear(self, address: int, size: int, stream: int) -> None:
        check(api().hipMemsetAsync(address, 0, size, stream), f"clear {size} bytes")

    @contextlib.contextmanager
    def event(self) -> Iterator[Any]:
        event = ctypes.c_void_p()
        check(api().hipEventCreate(event), "create an event")
        try:
            yield event
        finally:
            api().hipEventDestroy(event)

    def record(self, event: Any, stream: int) -> None:
        check(api().hipEventRecord(event, stream), "record an event")

    def seconds_between(self, start: Any, end: Any) -> float:
        milliseconds = ctypes.c_float()
        check(api().hipEventElapsedTime(milliseconds, start, end), "time a kernel")
        return milliseconds.value / 1e3


@functools.cache
def gpu(ordinal: int) -> Gpu:
    device, properties = Device("rocm", ordinal), DeviceProperties()
    check(api().hipGetDevicePropertiesR0600(properties, ordinal), f"query {device}")
    # Features follow the name, as in gfx942:sramecc+:xnack-. The code runs with any of them.
    architecture = properties.gcnArchName.decode().partition(":")[0]
    return Gpu(device, architecture, properties.multiProcessorCount, properties.name.decode())


def default_gpu() -> Gpu:
    """This thread's current GPU."""
    return gpu(_current_ordinal())


def _current_ordinal() -> int:
    ordinal = ctypes.c_int()
    check(api().hipGetDevice(ordinal), "find the current GPU")
    return ordinal.value


class HipKernel:
    """A kernel loaded on one GPU. Its LDS is static, so it asks for no dynamic bytes."""

    def __init__(self, code: Code, gpu: Gpu) -> None:
        if not code.binary or code.binary[_ELF_TYPE] == _RELOCATABLE:
            raise LaunchError(
                f"{code.entry} is not linked, so it can only be simulated; "
                "compile it without link=False"
            )
        self._code, self._gpu = code, gpu
        with gpu.current():
            self._function = self._load()
            # The kernel walks its own grid, so it gets as many blocks as can be resident.
            self._blocks = gpu.multiprocessors * self._occupancy()

    def _load(self) -> ctypes.c_void_p:
        code, module, function = self._code, ctypes.c_void_p(), ctypes.c_void_p()
        is_newer = code.binary[_ABI_VERSION] == _VERSION_6
        rocm = "7.0" if self._gpu.architecture == "gfx950" else "6.3" if is_newer else "6.0"
        status = api().hipModuleLoadData(module, code.binary)
        check(status, f"load {code.entry}, which needs ROCm {rocm} or later")
        status = api().hipModuleGetFunction(function, module, code.entry.encode())
        check(status, f"find {code.entry}")
        return function

    def _occupancy(self) -> int:
        code, blocks = self._code, ctypes.c_int()
        status = api().hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
            blocks, self._function, code.threads, 0
        )
        check(status, f"size the grid of {code.entry}")
        if not blocks.value:
            raise LaunchError(
                f"a block of {code.entry} ({code.threads} threads, {code.scratch_bytes} bytes of "
                f"LDS) does not fit {self._gpu.device}; use fewer warps or stages"
            )
        return blocks.value

    def launch(self, values: Sequence[Any], words: bytes, stream: int) -> None:
        """Enqueue the kernel for the words packed from accepted arguments. HIP copies them."""
        packed = with_block_count(words, self._blocks)
        buffer = ctypes.create_string_buffer(packed, len(packed))
        size = ctypes.c_size_t(len(packed))
        extra = _Extra(
            _BUFFER_POINTER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(size), _END
        )
        grid, block = (self._blocks, 1, 1), (self._code.threads, 1, 1)
        with self._gpu.current():
            status = api().hipModuleLaunchKernel(
                self._function, *grid, *block, 0, stream, None, extra
            )
            check(status, f"launch {self._code.entry}")
