"""What a Python value holds, to tell later whether it has changed."""

import array
import collections
import enum
import functools
import gc
import logging
import operator
import sys
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewright.language.evaluator import source
from tilewright.language.guards import captures
from tilewright.language.values.dtypes import DType
from tilewright.language.values.tile import RunTimeValue
from tilewright.runtime.arrays import is_tensor

_VALUES = (
    *(type(None), type(...), int, float, complex, str, bytes, range),
    *(np.generic, np.dtype, DType, CodeType),
)
_CONSTANTS = (*_VALUES, RunTimeValue)
_NOT_CONSTANTS = enum.Enum, np.void  # one may have attributes, and the other is a view
_CACHED = functools._lru_cache_wrapper
_COLLECTIONS = tuple, list, dict, set, frozenset, collections.deque, slice
_BUFFERS = np.void, bytearray, array.array, memoryview


def is_constant(value: Any) -> bool:
    """Whether nothing can change a value or anything in it."""
    if isinstance(value, _CONSTANTS):
        return not isinstance(value, _NOT_CONSTANTS)
    if isinstance(value, tuple | frozenset | slice):
        return source.is_fixed(type(value).__module__) and all(map(is_constant, parts(value)))
    if isinstance(value, type):
        return source.is_fixed(value.__module__)
    return type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")


def is_collection(value: Any) -> bool:
    return isinstance(value, _COLLECTIONS)


def is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, *_BUFFERS)) or is_tensor(value)


def owner_of_memory(value: Any) -> Any:
    """The array that this one is a view of. Any other value is its own."""
    if isinstance(value, np.ndarray) and value.base is not None:
        return owner_of_memory(value.base)
    return value._base if is_tensor(value) and value._base is not None else value


def parts(value: Any) -> list[Any]:
    """The objects that a value refers to, always in the same order."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return list(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind is slice:
        return [value.start, value.stop, value.step]
    if kind is FunctionType:
        if source.is_fixed(value.__globals__.get("__name__")) and not captures.is_copy(value):
            return list(value.__closure__ or ())
        own = [value.__code__, value.__defaults__, value.__kwdefaults__, value.__dict__]
        copied = captures.of(value).values() if captures.is_copy(value) else ()
        return [*own, *(value.__closure__ or ()), *copied]
    if isinstance(value, type):
        own = [x for name, x in vars(value).items() if name != "__slotnames__"]  # copy's cache
        return [] if source.is_fixed(value.__module__) else [*own, *value.__bases__]
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(
        value, (*_CONSTANTS, ModuleType, enum.Enum, logging.Logger, _CACHED)
    ) or is_tensor(value):
        return []
    if source.is_ours(kind.__module__) and not is_collection(value):
        return list(getattr(value, "held", ()))
    getattr(value, "__dict__", None)  # made on first use, which would look like a change
    return [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]


def _data(value: Any) -> object:
    """What a value holds that is not an object."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, _BUFFERS):
        return value.tobytes() if isinstance(value, np.void) else bytes(value)
    if not is_tensor(value):
        return None
    torch = sys.modules["torch"]
    if value.is_meta or value.layout != torch.strided:
        return value.shape, value.dtype, value._version
    flat = value.detach().resolve_neg().contiguous().view(-1).view(torch.uint8)
    return value.shape, value.dtype, flat.cpu().numpy().tobytes()


def _memory(value: Any) -> object:
    """Equal for two views of the same elements."""
    if isinstance(value, np.ndarray):
        return value.__array_interface__
    if is_tensor(value) and value.layout == sys.modules["torch"].strided:
        return value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_neg()
    return id(value)


def reachable(roots: Iterable[Any], enter: Callable[[Any], bool]) -> list[Any]:
    """The roots and all that they hold, as far as `enter` allows. Holders come first."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        is_leaf = isinstance(value, _CONSTANTS) and type(value) is not np.void
        if not is_leaf and id(value) not in found and enter(value):
            found[id(value)] = value
            pending += parts(value)
    return list(found.values())


def same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or equal for good: 1, 1.0 and True all differ."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b) or kind is np.void:
        return False
    if kind is MethodType:
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex | np.inexact):
        return bool(a == b and a != 0) or repr(a) == repr(b)  # for -0.0 and NaN
    return (isinstance(a, _VALUES) or kind is BuiltinMethodType) and bool(a == b)


def alike(a: Any, b: Any, shared: Callable[[Any], None] = lambda value: None) -> bool:
    """Whether two values hold the same now. `shared` is told of each object that both hold."""
    if same(a, b):
        shared(a)
        return True
    if type(a) is type(b) and is_array(a):
        return _memory(a) == _memory(b) or _data(a) == _data(b)
    if type(a) is not type(b) or isinstance(a, (*_CONSTANTS, ModuleType, enum.Enum, type)):
        return False
    first, second = parts(a), parts(b)
    if not first and not second:
        return bool(a == b)
    return len(first) == len(second) and all(alike(x, y, shared) for x, y in zip(first, second))


class Snapshot:
    """What one object holds now, but not what those objects hold in turn."""

    __slots__ = "_data", "parts", "value"

    def __init__(self, value: Any) -> None:
        self.value, self.parts, self._data = value, parts(value), _data(value)

    def changed(self) -> bool:
        now = parts(self.value)
        if len(now) != len(self.parts):
            return True
        if not (all(map(operator.is_, now, self.parts)) or all(map(same, now, self.parts))):
            return True
        return self._data is not None and self._data != _data(self.value)
