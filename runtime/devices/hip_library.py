"""AMD's HIP library: finding it, declaring its functions and checking their answers."""

import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from tilewright.errors import LaunchError

_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_PIP_PACKAGE = "_rocm_sdk_core"
_MAPPED = re.compile(rb" (/(?:.*/)?libamdhip64[^/\n]*\.so[.\d]*)$", re.MULTILINE)


class DeviceProperties(ctypes.Structure):
    """What is used of `hipDeviceProp_tR0600`, whose suffix promises that its layout stays."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("_before", ctypes.c_uint32 * 33),
        ("multiProcessorCount", c_int),
        ("_between", ctypes.c_uint64 * 96),
        ("gcnArchName", ctypes.c_char * 256),
        ("_after", ctypes.c_uint64 * 7),
    )


# Each returns a status.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipGetDevicePropertiesR0600": (POINTER(DeviceProperties), c_int),
    "hipModuleLoadData": (POINTER(c_void_p), c_char_p),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": (
        POINTER(c_int),
        c_void_p,
        c_int,
        c_size_t,
    ),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipMalloc": (POINTER(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipMemcpyHtoD": (c_void_p, c_void_p, c_size_t),
    "hipMemcpyDtoH": (c_void_p, c_void_p, c_size_t),
    "hipMemsetAsync": (c_void_p, c_int, c_size_t, c_void_p),
    "hipStreamSynchronize": (c_void_p,),
    "hipEventCreate": (POINTER(c_void_p),),
    "hipEventDestroy": (c_void_p,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
}


def rocm_roots() -> list[Path]:
    """The ROCm that the user names, then one that pip installed, else the system's."""
    named, package = os.environ.get("ROCM_PATH"), importlib.util.find_spec(_PIP_PACKAGE)
    from_pip = list(package.submodule_search_locations or ()) if package else []
    return [Path(root) for root in ([named, *from_pip] if named else [*from_pip, "/opt/rocm"])]


@functools.cache
def api() -> ctypes.CDLL:
    """The library, on a machine where it finds a GPU."""
    library = _open()
    try:
        for name, parameters in _PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        library.hipGetErrorName.restype = c_char_p
    except AttributeError as error:
        raise _no_gpu(f"HIP is older than ROCm 6 ({error})") from error
    count = c_int()
    if status := library.hipGetDeviceCount(count):
        raise _no_gpu(f"HIP reports {library.hipGetErrorName(status).decode()}")
    if not count.value:
        raise _no_gpu("HIP finds none")
    return library


def check(status: int, doing: str) -> None:
    if status:
        # HIP remembers a failure, and PyTorch would report it as that of its next launch.
        api().hipGetLastError()
        raise LaunchError(f"HIP failed to {doing}: {api().hipGetErrorName(status).decode()}")


def _open() -> ctypes.CDLL:
    for candidate in _candidates():
        try:
            return ctypes.CDLL(candidate)
        except OSError:
            continue
    raise _no_gpu(f"ROCm's {_NAMES[0]} could not be loaded")


def _candidates() -> Iterator[str]:
    # PyTorch brings a copy of its own, and its streams and memory mean nothing to another.
    maps = Path("/proc/self/maps")
    if maps.exists():
        yield from map(os.fsdecode, _MAPPED.findall(maps.read_bytes()))
    yield from (str(root / "lib" / name) for root in rocm_roots() for name in _NAMES)
    yield from _NAMES


def _no_gpu(problem: str) -> LaunchError:
    return LaunchError(
        f"this kernel needs an AMD GPU, but {problem}; "
        "use the cpu target, or the simulator (tilewright.simulate, --simulate)"
    )
