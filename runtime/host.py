"""The processor that CPU code was made for, and whether this one can run it."""

import functools
import os
import platform
from dataclasses import dataclass

from tilewright.errors import LaunchError
from tilewright.runtime.devices import libllvm


@dataclass(frozen=True)
class Host:
    system: str  # "Linux x86_64"
    features: tuple[str, ...]  # as LLVM spells them


@functools.cache
def this_host() -> Host:
    features = tuple(flag[1:] for flag in feature_flags() if flag[0] == "+")
    return Host(f"{platform.system()} {platform.machine()}", features)


def feature_flags() -> list[str]:
    """Each feature that LLVM knows, as `+name` or `-name`, in the order of the names."""
    flags = libllvm.text(libllvm.call("GetHostCPUFeatures")).split(",")
    return sorted(filter(None, flags), key=lambda flag: flag[1:])


def triple() -> str:
    return libllvm.text(libllvm.call("GetDefaultTargetTriple"))


@functools.cache
def processor_name() -> str:
    return libllvm.text(libllvm.call("GetHostCPUName"))


def worker_count() -> int:
    """The number of CPUs that the caller may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require(needed: Host, kernel: str) -> None:
    here = this_host()
    if needed.system != here.system:
        raise LaunchError(
            f"{kernel} was compiled for {needed.system}, but this is {here.system}; "
            "compile it again here"
        )
    if missing := sorted(set(needed.features) - set(here.features)):
        raise LaunchError(
            f"{kernel} was compiled for a processor with {', '.join(missing)}, which this one "
            "lacks; compile it again here"
        )
