"""What a call allocates and launches, noted while it runs so that `replay` can do it again."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.runtime.grids import Grid
from tilewright.runtime.signature import Parameter


class Launch(NamedTuple):
    kernel: Any  # loaded on `device`
    device: Any
    parameters: Sequence[Parameter]
    accepted: Sequence[Any]
    words: bytes
    grid: Grid


@dataclass
class Tape:
    """It keeps its arrays alive, so no two allocations share an address."""

    allocations: list[Any] = field(default_factory=list)
    models: list[Any] = field(default_factory=list)  # the arrays that allocations were like
    launches: list[Launch] = field(default_factory=list)


RUNNING: ContextVar[Tape | None] = ContextVar("tilewright_tape", default=None)
