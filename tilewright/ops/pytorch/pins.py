"""Makes a backward pass see the attributes and globals that a mod read in its forward pass.

What was read travels with the memory of the forward call's LSE, which the backward op is given,
in a compiled graph too.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.errors import LaunchError
from tilewright.language.guards.reads import Guards
from tilewright.runtime.replay.tape import PINNED
from tilewright.runtime.variables import setting

_read_for: weakref.WeakKeyDictionary[Any, tuple[Guards, ...]] = weakref.WeakKeyDictionary()


def attach(lse: Any, read: Sequence[Guards]) -> None:
    _read_for[lse.untyped_storage()] = tuple(dict.fromkeys(read))


def attached(lse: Any) -> tuple[Guards, ...]:
    is_real = type(lse) is torch.Tensor and _read_for and torch._C._has_storage(lse)
    return _read_for.get(lse.untyped_storage(), ()) if is_real else ()


@contextlib.contextmanager
def pinned(read: tuple[Guards, ...]) -> Iterator[None]:
    """Kernels built inside see these reads' results, if any has changed since."""
    if all(guards.hold() for guards in read):
        yield
        return
    for guards in read:
        problems = [f"a {type(x).__name__} was changed in place" for x in guards.changed_in_place()]
        problems += [f"{guards.volatile} may give another value"] * bool(guards.volatile)
        if problems:
            raise LaunchError(
                "the backward pass cannot see what a mod saw in the forward pass, since "
                f"{problems[0]}; give the mod a copy, or change it after the backward pass"
            )
    with setting(PINNED, read):
        yield
