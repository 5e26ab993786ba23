"""`tilewright.simulate`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import targets
from tilewright.runtime import simulation
from tilewright.runtime.arrays import Array, to_numpy
from tilewright.runtime.signature import Parameter

# As (workers, seed). One worker reuses its rings from program to program; several share the grid.
_RUNS = ((1, 0), (2, 1))


@contextlib.contextmanager
def simulate(target: str) -> Iterator[None]:
    """Within this block, calls on host arrays run `target`'s code with race checks.

    AMD's assembly runs in the emulator, and other targets' tile IR in the interpreter.
    It holds for the thread or task that enters it.
    """
    token = simulation.ACTIVE.set(simulator_for(target))
    try:
        yield
    finally:
        simulation.ACTIVE.reset(token)


def simulator_for(target: str) -> simulation.Simulator:
    return simulation.Simulator(targets.known(target), _interpret)


def for_interpreter(accepted: Sequence[Any]) -> list[Any]:
    return [_as_in_ir(x) if type(x) is Array else x.item() for x in accepted]


def _as_in_ir(array: Array) -> Any:
    return to_numpy(array.with_element("i8") if array.element == "u8" else array)


def _interpret(text: str, parameters: Sequence[Parameter], accepted: Sequence[Any]) -> None:
    from tilewright.dialect import interpreter

    values = for_interpreter(accepted)
    # A kernel may read what it overwrites, so every run starts from the caller's data.
    originals = [(x, x.copy()) for x, parameter in zip(values, parameters) if parameter.written]
    for workers, seed in _RUNS:
        for array, original in originals:
            array[...] = original
        interpreter.run(_parsed(text), values, workers=workers, seed=seed)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> Any:
    from tilewright.dialect.context import new_context
    from tilewright.dialect.parse import parse

    return parse(text, "<artifact>", new_context())
