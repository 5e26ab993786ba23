"""Positional arguments that hold other values: tuples, lists, dicts and functions.

A call is flattened to the arrays and numbers in it, which are the kernel's parameters, to the
numbers that its functions capture, and to a key for all the rest. To build the kernel, the
arguments are copied with a run-time value in the place of each parameter.
"""

import copy
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.jit import annotations, constants
from tilewright.language import limits
from tilewright.language.evaluator import source
from tilewright.language.guards import captures, objects
from tilewright.language.guards.objects import Opened
from tilewright.language.guards.reads import Reads
from tilewright.runtime import arguments, arrays, elements
from tilewright.runtime.replay import call_keys, tape

_PARAMETER, _SCALAR_ARRAY, _REPEATED = "parameter", "0-d array", "repeated"
_ARRAY, _NUMBER, _HOLDER, _OBJECT, _OTHER = range(5)  # an Enum is slower
_UNCAPTURED = "no function holds this"  # in place of a context
_CONTAINERS = tuple, list, dict
_FLAT_TYPES: set[type] = set()  # of the arguments of calls that had only arrays and numbers

# Its share of the key; what each part adds to its name; the parts.
Parts = tuple[Any, Iterable[str], Collection[Any]]


@dataclass(slots=True)
class Captured:
    """What a call's functions hold besides arrays. The keys are paths, such as "mod.self.width"."""

    functions: dict[str, Any] = field(default_factory=dict)  # those that no other holds
    numbers: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Opened] = field(default_factory=dict)


_NOTHING = Captured()


@dataclass(slots=True)
class Call:
    """A call's positional arguments, and the parameters in them."""

    given: Sequence[Any]
    names: Sequence[str]
    values: list[Any]  # `Array`s and numbers
    elements: Sequence[str | None]  # what annotations say about each
    structure: Hashable = None  # if the arguments are not the parameters themselves
    captured: Captured = field(default_factory=lambda: _NOTHING)
    # If captured numbers may become parameters: for each variant found, how they do.
    formulas: dict[Any, Any] | None = None

    @property
    def numbers(self) -> list[Any]:
        return list(self.captured.numbers.values())

    def flatten_again(self, names: Sequence[str], types: Sequence[str | None]) -> None:
        """After a build has asked for more of an object."""
        new = flatten(names, self.given, types)
        arguments.device_of(new.names, new.values)
        self.names, self.values, self.elements = new.names, new.values, new.elements
        self.structure, self.captured = new.structure, new.captured

    def rebuilt(
        self, names: Sequence[str], reads: Reads, numbers: Sequence[Any], values: Sequence[Any]
    ) -> list[Any]:
        """The arguments, which have `names`, with stand-ins for captured numbers and parameters."""
        stand_ins = dict(zip(self.names, values))
        rebuilder = _Rebuilder(self.captured, stand_ins, numbers, reads)
        return list(map(rebuilder.rebuild, self.given, names))


def flatten(names: Sequence[str], given: Sequence[Any], types: Sequence[str | None]) -> Call:
    """`types` are those that the kernel's annotations give to numbers."""
    if _FLAT_TYPES.issuperset(map(type, given)):
        return Call(given, names, arguments.described(names, given), types)
    walk = _Walk()
    walk.visit("", names, given, types, _UNCAPTURED, 0)
    if all(token is _PARAMETER for token in walk.key):
        _FLAT_TYPES.update(map(type, given))
        return Call(given, names, walk.values, types)
    return Call(given, walk.names, walk.values, walk.elements, tuple(walk.key), walk.captured)


def captured_by(function: Any, name: str = "") -> tuple[Hashable, list[Any], Captured]:
    """A function's share of a call's key, the caller's arrays in it, and the rest."""
    walk = _opened(function, name)
    return tuple(walk.key), walk.values, walk.captured


def arrays_in(function: Any, name: str) -> tuple[dict[str, Any], Captured]:
    """The arrays of `captured_by`, by their paths, and the rest."""
    walk = _opened(function, name)
    return dict(zip(walk.names, walk.values)), walk.captured


def _opened(function: Any, name: str) -> "_Walk":
    if type(running := tape.RUNNING.get()) is tape.Rehearsal:
        running.has_opened_mods = True
    walk = _Walk(describes=False)
    walk.visit("", [name], [function], [None], _UNCAPTURED, 0)
    return walk


def context_of(holder: Any, outer: Any) -> Any:
    """The code of the function that reads what a value holds."""
    while type(holder) is MethodType or isinstance(holder, functools.partial):
        holder = holder.__func__ if type(holder) is MethodType else holder.func
    return holder.__code__ if type(holder) is FunctionType else outer


class _Walk:
    """Flattens. This runs on every launch, so leaves are handled in line."""

    def __init__(self, describes: bool = True) -> None:
        self.names: list[str] = []
        self.values: list[Any] = []
        self.elements: list[str | None] = []
        self.key: list[Hashable] = []
        self.captured = Captured()
        self._describes = describes
        self._met: dict[int, int] = {}  # the order of functions and objects, by identity

    def visit(
        self,
        path: str,
        labels: Iterable[str],
        values: Iterable[Any],
        types: Iterable[str | None],
        context: Any,
        depth: int,
    ) -> None:
        """Go through the parts of one value. Of what a function has captured, only arrays are
        parameters."""
        key, captured = self.key, context is not _UNCAPTURED
        for label, value, element in zip(labels, values, types):
            if value is None:
                key.append(None)
                continue
            role = _role(value.__class__)
            if role > _HOLDER and not captured and hasattr(value, "__dlpack__"):
                role = _ARRAY  # a wrapper, whose class does not show it
            if role == _ARRAY or (role == _NUMBER and not captured):
                name, token = path + label, _PARAMETER
                if role == _ARRAY:
                    if captured and _has_no_axes(value):
                        token = _SCALAR_ARRAY
                    if self._describes:
                        value = arrays.describe(value, name, lift_scalar=captured)
                key.append(token)
                self.names.append(name)
                self.values.append(value)
                self.elements.append(element)
            elif role == _NUMBER and (type(value) in (int, float) or isinstance(value, np.number)):
                key.append(value.__class__)
                self.captured.numbers[path + label] = value
            elif captured or role == _HOLDER or isinstance(value, str) or callable(value):
                self._visit_other(path + label, value, role, element, context, depth + 1)
            else:
                raise LaunchError(
                    f"'{path}{label}' is a {type(value).__name__}, not a NumPy, PyTorch or DLPack "
                    "array, a number, a string, None, a function, or a tuple, list or dict of those"
                )

    def _visit_other(
        self, name: str, value: Any, role: int, element: str | None, context: Any, depth: int
    ) -> None:
        if context is _UNCAPTURED and callable(value) and not isinstance(value, _CONTAINERS):
            # Each is taken apart as if it were alone, so that `captured_by` gives the same.
            self.captured.functions[name] = value
            self._met, context = {}, None
        if id(value) in self._met:
            self.key.append((_REPEATED, self._met[id(value)]))
        elif role == _HOLDER and (parts := _parts(value)):
            if type(value) is FunctionType:
                self._met[id(value)] = len(self._met)
            self._enter(name, value, parts, element, context_of(value, context), depth)
        elif role == _OBJECT and (opened := objects.open_(value, context)):
            self._met[id(value)] = len(self._met)
            self.captured.objects[name] = opened
            parts = token_of(opened), _dotted(tuple(opened.parts)), opened.parts.values()
            self._enter(name, value, parts, None, context, depth)
        else:
            self.key.append(constants.key_of_captured(value))

    def _enter(
        self, name: str, value: Any, parts: Parts, element: str | None, context: Any, depth: int
    ) -> None:
        token, labels, values = parts
        if depth > limits.ARGUMENT_DEPTH:
            raise LaunchError(
                f"'{name}' is nested more than {limits.ARGUMENT_DEPTH} deep; flatten the argument, "
                "and see that it does not hold itself"
            )
        if len(self.key) + len(values) > limits.ARGUMENT_ITEMS:
            raise LaunchError(
                f"with the {len(values)} in '{name}', the arguments hold more than "
                f"{limits.ARGUMENT_ITEMS} items; put the numbers in an array"
            )
        self.key.append(token)
        types: Iterable[str | None] = repeat(element)
        if _is_record(value):
            types = annotations.elements_of_fields(value.__class__)
        self.visit(name, labels, values, types, context, depth)
        if len(self.names) > limits.PARAMETERS:
            raise LaunchError(
                f"with '{name}', the arguments hold {len(self.names)} arrays and numbers, but a "
                f"kernel takes at most {limits.PARAMETERS}; stack them into fewer arrays"
            )


def token_of(opened: Opened) -> Hashable:
    """An object's own share of a key."""
    held = [opened.original] if opened.has_identity else []
    shared = map(constants.key_of_shared, opened.shared.values())
    how = opened.kind, opened.is_closed, *opened.forms.items(), *opened.parts
    return *how, *map(constants.key_of_captured, held), *shared


class _Rebuilder:
    """Copies arguments, meeting their parts in the same order and by the same names as `_Walk`."""

    def __init__(
        self, captured: Captured, stand_ins: Mapping[str, Any], numbers: Sequence[Any], reads: Reads
    ) -> None:
        self._captured, self._reads = captured, reads
        self._stand_ins = {**stand_ins, **dict(zip(captured.numbers, numbers))}
        self._met: dict[int, Any] = {}  # the copies of functions and objects

    def rebuild(self, value: Any, name: str) -> Any:
        if name in self._stand_ins:
            stand_in = self._stand_ins[name]
            is_scalar_array = not elements.is_number(value) and _has_no_axes(value)
            return stand_in[0] if is_scalar_array else stand_in
        if name in self._captured.functions:
            self._met = {}
        if id(value) in self._met:
            return self._met[id(value)]
        if opened := self._captured.objects.get(name):
            return self._rebuild_object(value, opened, name)
        if (parts := _parts(value)) is None:
            self._reads.mark(value)
            return value
        _, labels, old = parts
        if isinstance(value, FunctionType):
            self._met[id(value)] = captures.blank_copy(value)
        new = [self.rebuild(part, name + label) for label, part in zip(labels, old)]
        return self._assemble(value, new)

    def _rebuild_object(self, value: Any, opened: Opened, name: str) -> Any:
        attributes = dict(opened.shared)
        stand_in = self._met[id(value)] = self._reads.objects.add(opened, attributes)
        for outside in (stand_in, *attributes.values()):
            self._reads.mark(outside)
        attributes |= {key: self.rebuild(x, f"{name}.{key}") for key, x in opened.parts.items()}
        return stand_in

    def _assemble(self, like: Any, parts: list[Any]) -> Any:
        if isinstance(like, FunctionType):
            function = self._met[id(like)]
            captures.fill(function, like, dict(zip(captures.of(like), parts)))
            return function
        if isinstance(like, functools.partial):
            function, positional, named = parts
            return functools.partial(function, *positional, **named)
        if isinstance(like, MethodType):
            return MethodType(*parts)
        if isinstance(like, dict):
            entries = copy.copy(like)  # which keeps a defaultdict one
            for key, part in zip(like, parts):
                entries[key] = part
            if attributes := getattr(like, "__dict__", None):
                vars(entries).update(zip(attributes, parts[len(like) :]))
            return entries
        if _is_record(like):
            return like._make(parts)
        return tuple(parts) if isinstance(like, tuple) else parts


def _parts(value: Any) -> Parts | None:
    """What a value is made of, if arrays are looked for in it."""
    kind = type(value)
    if kind is FunctionType:
        module = value.__globals__.get("__name__")
        if source.is_library(module) and not value.__closure__:
            return None
        found = captures.of(value)
        names = tuple(found)
        return (value.__code__, module, names), _dotted(names), found.values()
    if _is_record(value):
        return kind, _dotted(value._fields), value
    if isinstance(value, (tuple, list)):
        return (kind, len(value)), map(_subscript, range(len(value))), value
    if isinstance(value, dict) and (own := getattr(value, "__dict__", None)):
        labels = *map(_subscript, value), *_dotted(tuple(own))
        return (kind, labels), labels, (*value.values(), *own.values())
    if isinstance(value, dict):
        return (kind, *value, *map(type, value)), map(_subscript, value), value.values()
    if isinstance(value, functools.partial):
        return kind, (".func", ".args", ".keywords"), (value.func, value.args, value.keywords)
    if kind is MethodType:
        return kind, (".__func__", ".__self__"), (value.__func__, value.__self__)
    return None


@call_keys.captures_of.register(object)
def _captures_of(function: Any) -> tuple[Hashable, list[Any], list[Any]]:
    try:
        token, found, captured = captured_by(function)
    except LaunchError:
        raise call_keys.Unkeyable from None  # the kernel will raise it, with the right name
    return token, found, list(captured.numbers.values())


@call_keys.parts_of.register(FunctionType)
@call_keys.parts_of.register(functools.partial)
def _parts_of_function(function: Any) -> tuple[Hashable, Iterable[Any]]:
    parts = _parts(function)
    return (function, ()) if parts is None else (parts[0], parts[2])


@call_keys.parts_of.register(ModuleType)
@call_keys.parts_of.register(BuiltinFunctionType)
@call_keys.parts_of.register(type)
def _parts_of_namespace(value: Any) -> tuple[Hashable, Iterable[Any]]:
    """A library's attributes stay as they are. A user's may not."""
    if not source.is_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
        raise call_keys.Unkeyable
    return value, ()


_subscript: Callable[[Any], str] = "[{!r}]".format


@functools.lru_cache(maxsize=1024)
def _dotted(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names)


def _is_record(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


@functools.lru_cache(maxsize=1024)
def _role(kind: type) -> int:
    if issubclass(kind, (tuple, list, dict, FunctionType, MethodType, functools.partial)):
        return _HOLDER
    if issubclass(kind, (int, float, np.generic)) and not issubclass(kind, str):
        return _NUMBER
    return _ARRAY if arrays.is_array_type(kind) else _OBJECT if objects.can_open(kind) else _OTHER


def _has_no_axes(array: Any) -> bool:
    return getattr(array, "ndim", None) == 0
