"""Which target a call or a compile is for."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from tilewright.dialect.targets import GPU_TARGETS, Target, table_for
from tilewright.errors import CompileError
from tilewright.runtime import simulation
from tilewright.runtime.arrays import ABSENT, HOST, Device
from tilewright.runtime.devices import gpus
from tilewright.runtime.variables import setting


def names() -> tuple[str, ...]:
    return ("cpu", *GPU_TARGETS)


@contextlib.contextmanager
def target(name: str) -> Iterator[None]:
    """Within this block, calls on GPU arrays run this target's code, such as an older GPU's.

    It is also the default for compiling. It holds for the thread or task that enters it.
    """
    if known(name) == "cpu":
        raise CompileError("tilewright.target takes a GPU target; host arrays run on the cpu")
    with setting(gpus.CHOSEN_TARGET, name):
        yield


def known(target: object) -> str:
    if not isinstance(target, str) or target not in names():
        raise CompileError(f"unknown target {target!r}; choose from {', '.join(names())}")
    return target


def chosen(target: str | None) -> str:
    """The target that was asked for, else the GPU that is present, else `cpu`."""
    if target is None:
        return gpus.CHOSEN_TARGET.get() or gpus.present_target()
    return known(target)


def target_on(device: Device) -> str:
    if device != HOST:
        return gpus.CHOSEN_TARGET.get() or gpus.at(device).target
    simulator = simulation.ACTIVE.get()
    return simulator.target if simulator else "cpu"


def table_on(device: Device) -> Target | None:
    """The table of `target_on`, with the device's own count of multiprocessors."""
    table = table_for(target_on(device))
    if table is None or device == HOST:
        return table
    count = device.ordinal if device.kind == ABSENT else gpus.at(device).multiprocessors
    return _with_multiprocessors(table, count)


@functools.cache
def _with_multiprocessors(table: Target, count: int) -> Target:
    return dataclasses.replace(table, multiprocessors=count)
