"""The GPUs of either maker: finding one, and loading a kernel on it."""

from contextvars import ContextVar

from tilewright.errors import LaunchError
from tilewright.runtime import forks
from tilewright.runtime.arrays import ABSENT, HOST, Device
from tilewright.runtime.devices import cuda, driver, hip
from tilewright.runtime.signature import Code

Gpu = driver.Gpu | hip.Gpu
LoadedKernel = cuda.CudaKernel | hip.HipKernel

# The code that calls on GPU arrays run, if not the best for their GPU.
CHOSEN_TARGET: ContextVar[str | None] = ContextVar("tilewright_target", default=None)

_loaded: dict[tuple[Code, Device], LoadedKernel] = {}
_loading = forks.lock()


def at(device: Device) -> Gpu:
    if device.kind == ABSENT:
        raise LaunchError("a placeholder has no memory, so it serves only within precompile")
    return hip.gpu(device.ordinal) if device.kind == "rocm" else driver.gpu(device.ordinal)


def default_for(target: str) -> Gpu:
    """This thread's current GPU of the maker that `target` belongs to."""
    return hip.default_gpu() if hip.takes(target) else driver.default_gpu()


def present_target() -> str:
    """The target of the GPU that is present, NVIDIA's before AMD's, else `cpu`."""
    for find in (driver.default_gpu, hip.default_gpu):
        try:
            present = find()
        except LaunchError:
            continue
        return present.target
    return "cpu"


def running(target: str, device: Device) -> Gpu:
    """The GPU that would run `target`'s code for arrays on `device`."""
    gpu = default_for(target) if device == HOST else at(device)
    if not runs(gpu, target):
        raise LaunchError(f"{gpu.device} is {gpu.target}, and cannot run {target}")
    return gpu


def runs(gpu: Gpu, target: str) -> bool:
    return gpu.target == target.partition("+")[0] if isinstance(gpu, hip.Gpu) else gpu.runs(target)


def load(code: Code, gpu: Gpu) -> LoadedKernel:
    """Load a kernel once for each GPU. It stays loaded, since a captured graph may refer to it."""
    key = code, gpu.device
    with _loading:
        if key not in _loaded:
            _loaded[key] = (
                hip.HipKernel(code, gpu) if isinstance(gpu, hip.Gpu) else cuda.CudaKernel(code, gpu)
            )
        return _loaded[key]
