"""Which target a call or a compile is for."""

from tilewright.errors import CompileError
from tilewright.runtime import gpus, simulation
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
