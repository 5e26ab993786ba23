"""Which target a call or a compile is for."""

from collections.abc import Iterable
from typing import Any

from tilewright.errors import CompileError
from tilewright.runtime import arguments, gpus, simulation
from tilewright.runtime.arrays import HOST, Device

TARGETS = ("cpu", *gpus.TARGETS)


def known(target: object) -> str:
    if not isinstance(target, str) or target not in TARGETS:
        raise CompileError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    return target


def chosen(target: str | None) -> str:
    """The target that was asked for, else the GPU that is present, else `cpu`."""
    return gpus.present_target() if target is None else known(target)


def target_on(device: Device) -> str:
    if device != HOST:
        return gpus.at(device).target
    simulator = simulation.ACTIVE.get()
    return simulator.target if simulator else "cpu"


def active_target(arrays: Iterable[Any]) -> str:
    """The target that a kernel called on these arrays, here and now, would be compiled for."""
    arrays = list(arrays)
    names = [f"array {position}" for position in range(len(arrays))]
    return target_on(arguments.device_of(names, arguments.described(names, arrays)))
