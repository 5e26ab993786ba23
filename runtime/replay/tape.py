"""What a call allocates and launches, noted while it runs so that `replay` can do it again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tilewright.runtime.grids import Grid
from tilewright.runtime.signature import Parameter


class Launch(NamedTuple):
    kernel: Any  # loaded on `device`
    device: Any
    parameters: Sequence[Parameter]
    accepted: Sequence[Any]
    words: bytes
    grid: Grid


class KernelCall(NamedTuple):
    identity: Any  # all that chooses its code, but for the values
    values: Sequence[Any]
    artifact: Any = None


# From the numbers that a launch's functions capture to its last scalars. None if its code is wrong
# for those numbers.
Formulas = Callable[[Sequence[Any]], Sequence[Any] | None]


@dataclass
class Tape:
    """It keeps its arrays alive, so no two allocations share an address."""

    allocations: list[Any] = field(default_factory=list)
    models: list[Any] = field(default_factory=list)  # the arrays that allocations were like
    launches: list[Launch] = field(default_factory=list)
    captures: dict[int, tuple[list[Any], Formulas]] = field(default_factory=dict)  # by launch
    holds_for_any_integer: bool = True  # or else a kernel's integer arguments chose its code
    calls: dict[int, KernelCall] = field(default_factory=dict)  # by launch, unless tuned by size


@dataclass
class Rehearsal(Tape):
    """Under it, allocations and kernels' calls are only noted."""

    addresses: Sequence[int] = ()  # of the allocations, as they were in the real call
    has_opened_mods: bool = False  # and so may have read the sizes of their tensors


RUNNING: ContextVar[Tape | None] = ContextVar("tilewright_tape", default=None)


class Condition(Protocol):
    """Something besides its arguments that a call's choice of code rests on."""

    def hold(self) -> bool: ...


RELIED_ON: ContextVar[list[Any] | None] = ContextVar("tilewright_relied_on", default=None)
# Conditions that calls take as holding, as a backward pass does those of its forward pass.
PINNED: ContextVar[tuple[Any, ...]] = ContextVar("tilewright_pinned", default=())


@contextlib.contextmanager
def conditions() -> Iterator[list[Any]]:
    """Collects the conditions of the calls inside. An outer block gets them too."""
    found: list[Any] = []
    outer, token = RELIED_ON.get(), RELIED_ON.set(found)
    try:
        yield found
    finally:
        RELIED_ON.reset(token)
        if outer is not None:
            outer += found
