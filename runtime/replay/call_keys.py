"""A call as a key, and the tensors and numbers that may differ between calls with that key.

The only arrays that have a key are plain PyTorch tensors. Those of other libraries must be exported
at every call, since that is what orders their streams.
"""

import dataclasses
import functools
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from tilewright.runtime.specialise import ALIGNMENT

_TENSOR, _NUMBER, _CONSTANT, _SEQUENCE, _HOLDER, _OPAQUE = range(6)
_MAX_DEPTH = 8  # which also ends a cycle
_roles: dict[type, int] = {}


class Unkeyable(Exception):
    """A value could change without its key changing."""


def walk(
    values: Iterable[Any],
    key: list[Any],
    tensors: list[Any],
    addresses: list[int],
    numbers: list[Any] | None,
    functions: list[tuple[Any, list[Any]]] | None = None,
    depth: int = 0,
) -> None:
    """Add `values` to the lists. Without a list of `numbers`, theirs are in the key, and without
    one of `functions`, so are those that functions capture. Shapes and strides are left out.

    PyTorch raises RuntimeError for a tensor that has no memory.
    """
    for value in values:
        kind = type(value)
        role = _roles.get(kind)
        if role is None:
            role = _roles[kind] = _role(kind)
        if role == _TENSOR:
            address = value.data_ptr()
            offset = address % ALIGNMENT if address else None
            key += value.dtype, value.device, value.is_neg(), offset
            tensors.append(value)
            addresses.append(address)
        elif role == _CONSTANT:
            key += kind, value
        elif role == _NUMBER and numbers is not None:
            key.append(kind)
            numbers.append(value)
        elif role == _NUMBER:
            key += kind, value or str(value)  # tells -0.0 from 0.0
        elif role == _OPAQUE or depth == _MAX_DEPTH:
            raise Unkeyable
        elif role == _SEQUENCE and (numbers is not None or _is_fixed(kind)):
            key += kind, len(value)
            walk(value, key, tensors, addresses, numbers, functions, depth + 1)
        elif kind is dict:
            key += kind, len(value)
            walk(value, key, tensors, addresses, None, None, depth + 1)
            walk(value.values(), key, tensors, addresses, numbers, functions, depth + 1)
        elif functions is not None and callable(value):
            token, parts, captured = captures_of(value)
            key.append(token)
            functions.append((value, captured))
            walk(parts, key, tensors, addresses, None, None, depth + 1)
        else:
            token, parts = parts_of(value)
            key += kind, token
            walk(parts, key, tensors, addresses, None, None, depth + 1)


@functools.singledispatch
def parts_of(value: Any) -> tuple[Hashable, Iterable[Any]]:
    """A value's own share of a key, and the values that it holds. Higher layers add kinds."""
    if dataclasses.is_dataclass(value) and _is_fixed(type(value)):
        return None, [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise Unkeyable


@functools.singledispatch
def captures_of(function: Any) -> tuple[Hashable, Iterable[Any], list[Any]]:
    """Of a kernel's positional argument: its share of a key, its arrays and its numbers."""
    raise Unkeyable


def _role(kind: type) -> int:
    torch = sys.modules.get("torch")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _TENSOR
    if kind in (str, type(None)) or issubclass(kind, np.dtype) or (torch and kind is torch.dtype):
        return _CONSTANT
    if kind in (bool, int, float) or issubclass(kind, (np.number, np.bool_)):
        return _NUMBER
    if issubclass(kind, (tuple, list)):
        return _SEQUENCE
    return _OPAQUE if hasattr(kind, "__dlpack__") or hasattr(kind, "byte_range") else _HOLDER


def _is_fixed(kind: type) -> bool:
    """A user's class may have methods that read anything."""
    return kind.__module__.partition(".")[0] in ("builtins", "torch", "tilewright")
