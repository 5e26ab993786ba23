"""Lets a debugging tool follow the steps of the compiles in its own thread."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlir import ir

# Is given a step's name, its seconds and, if it is a pass, the module that it has left.
Observer = Callable[[str, float, "ir.Module | None"], None]

OBSERVER: ContextVar[Observer | None] = ContextVar("tilewright_observer", default=None)


@contextlib.contextmanager
def step(name: str, module: "ir.Module | None" = None) -> Iterator[None]:
    """Report this block, or the function that it decorates, if it ends without an error."""
    start = time.perf_counter()
    yield
    if observer := OBSERVER.get():
        observer(name, time.perf_counter() - start, module)
