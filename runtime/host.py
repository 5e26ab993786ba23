"""The processor that CPU code was made for, and whether this one can run it."""

import functools
import os
import platform
from dataclasses import dataclass

from tilewright.errors import LaunchError


@dataclass(frozen=True)
class Host:
    system: str  # "Linux x86_64"
    features: tuple[str, ...]  # as LLVM spells them


@functools.cache
def this_host() -> Host:
    from llvmlite import binding

    features = sorted(name for name, on in binding.get_host_cpu_features().items() if on)
    return Host(f"{platform.system()} {platform.machine()}", tuple(features))


@functools.cache
def processor_name() -> str:
    from llvmlite import binding

    return binding.get_host_cpu_name()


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
