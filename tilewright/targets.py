"""Which target a call or a compile is for."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from tilewright.errors import CompileError
from tilewright.runtime import gpus, simulation
from tilewright.runtime.arrays import HOST, Device

TARGETS = ("cpu", *gpus.TARGETS)

_FOR_GPUS: ContextVar[str | None] = ContextVar("tilewright_target", default=None)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Within this block, calls on GPU arrays run this target's code, such as an older GPU's.

    It is also the default for compiling. It holds for the thread or task that enters it.
    """
    if known(name) == "cpu":
        raise CompileError("tilewright.target takes a GPU target; host arrays run on the cpu")
    token = _FOR_GPUS.set(name)
    try:
        yield
    finally:
        _FOR_GPUS.reset(token)


def known(target: object) -> str:
    if not isinstance(target, str) or target not in TARGETS:
        raise CompileError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    return target


def chosen(target: str | None) -> str:
    """The target that was asked for, else the GPU that is present, else `cpu`."""
    return (_FOR_GPUS.get() or gpus.present_target()) if target is None else known(target)


def target_on(device: Device) -> str:
    if device != HOST:
        return _FOR_GPUS.get() or gpus.at(device).target
    simulator = simulation.ACTIVE.get()
    return simulator.target if simulator else "cpu"
