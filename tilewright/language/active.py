"""Which builder the operators of run-time values and the `tw` functions emit into."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tilewright.errors import CompileError
from tilewright.runtime.variables import setting

if TYPE_CHECKING:
    from tilewright.language.evaluator.frame import Build
    from tilewright.language.values.builder import Builder

_build: ContextVar["Build | None"] = ContextVar("build", default=None)
_paused: ContextVar[bool] = ContextVar("paused", default=False)

build, is_paused = _build.get, _paused.get


class NeedsBuilder(BaseException):
    """Code run under `paused` reached a run-time value. No `except Exception` may swallow this."""


def builder() -> "Builder":
    if _paused.get():
        raise NeedsBuilder
    current = _build.get()
    if current is None:
        raise CompileError(
            "tile functions and run-time values work only inside a @tilewright.kernel function"
        )
    return current.builder


@contextlib.contextmanager
def building(current: "Build") -> Iterator[None]:
    with setting(_build, current), setting(_paused, False):
        yield


def paused() -> contextlib.AbstractContextManager[None]:
    """Run code in the hope that it is plain Python."""
    return setting(_paused, True)
