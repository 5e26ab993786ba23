"""Cache keys for compile-time arguments."""

import dataclasses
import functools
import types
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import CompileError
from tilewright.language.evaluator import source

_PLAIN = frozenset({bool, int, str, type(None)})
_MAX_DEPTH = 8  # deeper values count by their own equality, which also ends a closure's cycle


def key_of(constants: Mapping[str, Any]) -> Hashable:
    """Equal only where the constants build the same kernel: 1, 1.0 and True all differ."""
    key: list[Any] = []
    for name, value in constants.items():
        if type(value) in _PLAIN:
            key.append((type(value), value))
            continue
        try:
            hash(value)
        except TypeError:
            raise CompileError(
                f"the compile-time argument '{name}' is an unhashable {type(value).__name__}; "
                "pass a number, a string, a tuple or a function, or make it a run-time argument"
            ) from None
        key.append(_frozen(value, _MAX_DEPTH))
    return tuple(key)


def key_of_captured(value: Any) -> Hashable:
    """The same for a value that a function captures. An unhashable one counts by identity."""
    kind: Any = type(value)
    if kind in _PLAIN or kind is types.ModuleType:
        return kind, value
    return _frozen(frozenset(value) if kind is set else value, _MAX_DEPTH)


def key_of_shared(value: Any) -> Hashable:
    """For a value that may be or hold arrays, which count by identity."""
    if isinstance(value, types.MethodType):  # which is made anew each time
        return _Identity(value.__func__), _Identity(value.__self__)
    return _Identity(value)


def _frozen(value: Any, depth: int) -> Any:
    if type(value) in _PLAIN:
        return type(value), value
    if isinstance(value, (float, np.floating)):
        return type(value), float(value).hex()  # tells -0.0 from 0.0, and finds NaN again
    try:
        parts = _parts(value) if depth else None
        if parts is not None:
            return type(value), tuple([_frozen(part, depth - 1) for part in parts])
        hash(value)
    except (TypeError, ValueError):  # it is unhashable, or closes over an empty cell
        return _Identity(value)
    return type(value), value


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What a value is made of. So a lambda made anew for each call is still the same constant."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.FunctionType) and not value.__dict__:
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        return value.__code__, _Identity(value.__globals__), cells, *defaults
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return frozenset([value]), *fields, *_attributes(value)  # its own equality counts too
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__ and not source.is_fixed(kind.__module__):
        return frozenset([value]), *_attributes(value)  # which its equality may leave out
    return None


def _attributes(value: Any) -> list[Any]:
    state: Any = object.__getstate__(value)
    holders = state if isinstance(state, tuple) else [state]  # a dict, and one for the slots
    return [item for holder in holders for item in (holder or {}).items()]


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.held is self.held
