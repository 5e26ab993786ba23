"""The CUDA driver: loading it, checking its answers, and what it knows of each GPU."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.arrays import Device

# A compute capability. With an "a", its code runs on no later GPU; with an "f", in its family.
_ARCHITECTURE = re.compile(r"sm_(\d+)(\d)([af]?)")
_SM_80_SHARED_BYTES = 163 * 1024
_NAME_BYTES = 256
_TRAPS = "CUDA_ERROR_LAUNCH_FAILED", "CUDA_ERROR_ILLEGAL_INSTRUCTION"
_TRAP_HINT = "; an earlier kernel stopped, as one does whose grid has 2^31 programs or more"


@functools.cache
def api() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        problem = "no CUDA driver is installed"
        raise LaunchError(_no_gpu(problem)) from error
    if int(status):
        raise LaunchError(_no_gpu(f"the CUDA driver reports {status.name}"))
    return driver


def _no_gpu(problem: str) -> str:
    return (
        f"this kernel needs an NVIDIA GPU, but {problem}; "
        "use the cpu target, or the simulator (tilewright.simulate, --simulate)"
    )


def checked(answer: tuple[Any, ...], doing: str) -> Any:
    """The result of a driver call, which comes after its status."""
    if int(answer[0]):
        hint = _TRAP_HINT if answer[0].name in _TRAPS else ""
        raise LaunchError(f"CUDA failed to {doing}: {answer[0].name}{hint}")
    return answer[-1]


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    handle: Any
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that a block can have

    @property
    def device(self) -> Device:
        return Device("cuda", self.ordinal)

    @property
    def target(self) -> str:
        """The best that it runs."""
        ampere = "sm_80" if self.shared_bytes >= _SM_80_SHARED_BYTES else "sm_86"
        defaults = "sm_90a", "sm_100f", "sm_120f", ampere, "sm_75", "sm_70"
        if best := next(filter(self.runs, defaults), None):
            return best
        raise LaunchError(
            f"cuda:{self.ordinal} has compute capability {'.'.join(map(str, self.capability))}"
            ", but Tilewright needs 7.0 or later; use host arrays and the cpu target"
        )

    def runs(self, target: str) -> bool:
        if not (parts := _ARCHITECTURE.match(target)):
            return False
        needed = int(parts[1]), int(parts[2])
        shared = {"a": 2, "f": 1, "": 0}[parts[3]]
        return self.capability >= needed and self.capability[:shared] == needed[:shared]

    @functools.cached_property
    def name(self) -> str:
        padded = checked(api().cuDeviceGetName(_NAME_BYTES, self.handle), f"query {self.device}")
        return padded.partition(b"\0")[0].decode()

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which PyTorch and CuPy use too. It is never released."""
        return checked(api().cuDevicePrimaryCtxRetain(self.handle), f"open cuda:{self.ordinal}")

    def is_current(self) -> bool:
        """Whether this thread has a context on this GPU: the primary, a green or any other."""
        status, handle = api().cuCtxGetDevice()
        return not int(status) and int(handle) == self.ordinal

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Work in the thread's context if it is on this GPU, else for a while in the primary one.

        Each context has a default stream of its own, so changing it would lose the caller's order.
        """
        if self.is_current():
            yield
            return
        checked(api().cuCtxPushCurrent(self.context), f"select cuda:{self.ordinal}")
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    @contextlib.contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        memory = checked(api().cuMemAlloc(size), f"allocate {size} bytes")
        try:
            yield int(memory)
        finally:
            api().cuMemFree(memory)

    def upload(self, destination: int, source: int, size: int) -> None:
        checked(api().cuMemcpyHtoD(destination, source, size), "copy an array to the GPU")

    def download(self, destination: int, source: int, size: int) -> None:
        checked(api().cuMemcpyDtoH(destination, source, size), "copy a result from the GPU")

    def wait(self, stream: int) -> None:
        checked(api().cuStreamSynchronize(stream), "run the kernel")

    def clear(self, address: int, size: int, stream: int) -> None:
        checked(api().cuMemsetD8Async(address, 0, size, stream), f"clear {size} bytes")

    @contextlib.contextmanager
    def event(self) -> Iterator[Any]:
        event = checked(api().cuEventCreate(0), "create an event")
        try:
            yield event
        finally:
            api().cuEventDestroy(event)

    def record(self, event: Any, stream: int) -> None:
        checked(api().cuEventRecord(event, stream), "record an event")

    def seconds_between(self, start: Any, end: Any) -> float:
        return checked(api().cuEventElapsedTime(start, end), "time a kernel") / 1e3


@functools.cache
def gpu(ordinal: int) -> Gpu:
    cu = api()
    handle = checked(cu.cuDeviceGet(ordinal), f"find cuda:{ordinal}")

    def ask(name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(cu.cuDeviceGetAttribute(attribute, handle), f"query cuda:{ordinal}")

    capability = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
    shared_bytes = ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Gpu(ordinal, handle, capability, ask("MULTIPROCESSOR_COUNT"), shared_bytes)


def default_gpu() -> Gpu:
    """The GPU of this thread's current context, else the first."""
    status, handle = api().cuCtxGetDevice()
    return gpu(0 if int(status) else int(handle))
