"""The attributes of objects that a function argument captures, such as `self.table`.

An object may hold a whole model, so builds teach which of its attributes matter. Each call takes
just those, and treats them as it does a closure's variables: arrays are parameters, and another
object with the same attributes needs no new build. A build that asks for more adds to the `Lesson`
and raises `Relearned`, after which the call is taken apart again.
"""

import enum
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

from tilewright.errors import CompileError
from tilewright.language.evaluator import source
from tilewright.language.guards import captures, contents
from tilewright.runtime.arrays import is_array_type

VALUE, METHOD, PROPERTY, ABSENT = "value", "method", "property", "absent"
_MOST_ITEMS = 256  # in an attribute that every call looks into
# Python calls these without the evaluator, so they must find the real object.
_HIDDEN_CALLS = "__index__", "__enter__", "__del__"


class Relearned(BaseException):
    """No `except Exception` of a helper may swallow this."""


@dataclass(eq=False)
class Lesson:
    """What builds have asked of the objects of one class that one function captures."""

    needs_identity: bool  # the object itself is used, so its other contents have guards
    # Whether calls look into each attribute. If not, it is compile-time, with any arrays in it.
    attributes: dict[str, bool] = field(default_factory=dict)
    is_closed: bool = False  # a helper changes the object, so all of it has guards


_lessons: dict[tuple[Any, Any], Lesson] = {}


@dataclass(eq=False, repr=False)
class Opened:
    """An object as one call finds it. A backward pass is given this in place of the object."""

    lesson: Lesson
    kind: type
    original: Any  # None in a copy for later, unless `has_identity`
    has_identity: bool
    forms: dict[str, str] = field(default_factory=dict)  # of each attribute
    parts: dict[str, Any] = field(default_factory=dict)  # those that calls look into
    shared: dict[str, Any] = field(default_factory=dict)  # and the rest
    is_live: bool = True
    is_closed: bool = False

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("only a kernel can call this")

    def take_learned(self) -> bool:
        """Make later calls look into the attributes with tensors that require grad, if any."""
        found = {
            name: True
            for name, value in self.shared.items()
            if self.is_live and any(getattr(x, "requires_grad", False) for x in _arrays_in(value))
        }
        self.lesson.attributes = self.lesson.attributes | found
        return bool(found)


def can_open(kind: type) -> bool:
    """For a module or a class, `open_` has the last word."""
    if issubclass(kind, (type, ModuleType, Opened)):
        return True
    is_value = issubclass(kind, (enum.Enum, Iterator, int, float, str, bytes, set, frozenset))
    if is_value or source.is_ours(kind.__module__) or is_array_type(kind):
        return False
    is_namespace = kind is SimpleNamespace or kind.__module__.startswith(("argparse", "torch.nn"))
    return is_namespace or not source.is_fixed(kind.__module__)


def open_(value: Any, context: Any) -> Opened | None:
    """`context` is the code of the function that captures it. None for a library's module or
    class."""
    kind: Any = type(value)
    if kind is Opened:
        return value
    is_namespace = isinstance(value, type | ModuleType)
    if is_namespace and source.is_fixed(
        value.__module__ if isinstance(value, type) else value.__name__
    ):
        return None
    key = context, value if is_namespace else kind
    if (lesson := _lessons.get(key)) is None:
        lesson = _lessons.setdefault(key, Lesson(not _can_be_blank(kind)))
    opened = Opened(lesson, kind, value, lesson.needs_identity, is_closed=lesson.is_closed)
    for name, is_entered in lesson.attributes.items():
        opened.forms[name], held = _taken(value, name)
        (opened.parts if is_entered else opened.shared)[name] = held
    return opened


def closed(value: Any) -> Opened:
    """So that builds guard whatever they read of it."""
    return Opened(Lesson(True), type(value), value, True, is_live=False, is_closed=True)


def _can_be_blank(kind: Any) -> bool:
    """Whether an instance with no attributes can stand for the real one in a build."""
    if any(hasattr(kind, name) for name in _HIDDEN_CALLS):
        return False
    if any(source.is_users(member_of(kind, x)) for x in ("__getattr__", "__getattribute__")):
        return False
    return kind.__new__ is object.__new__ or kind is SimpleNamespace


def member_of(kind: type, name: str, default: Any = None) -> Any:
    for each in kind.__mro__:
        if name in each.__dict__:
            return each.__dict__[name]
    return default


def _taken(owner: Any, name: str) -> tuple[str, Any]:
    """An attribute's form and its value. Methods and properties are their functions."""
    member = member_of(type(owner), name)
    if type(member) is property and source.is_followed(member.fget):
        return PROPERTY, member.fget
    if type(member) is FunctionType and name not in getattr(owner, "__dict__", ()):
        return METHOD, member
    try:
        return VALUE, getattr(owner, name)
    except Exception:
        return ABSENT, None


def _held_by(value: Any) -> list[Any]:
    """What calls would find if they looked into a value, or at least `_MOST_ITEMS` of that."""
    found, seen = [value], {id(value)}
    for each in found:  # it grows
        parts: Iterable[Any] = ()
        if isinstance(each, FunctionType):
            parts = captures.of(each).values() if source.is_users(each) or each.__closure__ else ()
        elif isinstance(each, MethodType):
            parts = each.__func__, each.__self__
        elif isinstance(each, functools.partial):
            parts = each.func, each.args, each.keywords
        elif isinstance(each, tuple | list | dict):
            parts = each.values() if isinstance(each, dict) else each
        found += [x for x in parts if id(x) not in seen or contents.is_constant(x)]
        seen.update(map(id, parts))
        if len(found) > _MOST_ITEMS:
            break
    return found


def _arrays_in(value: Any) -> list[Any]:
    return [x for x in _held_by(value) if is_array_type(type(x))]


class Objects:
    """The opened objects of one build."""

    def __init__(self) -> None:
        # By the identity of a stand-in: that, what it stands for, and its attributes in the build.
        self._table: dict[int, tuple[Any, Opened, dict[str, Any]]] = {}
        self._shared: list[tuple[Lesson, str, Any]] = []  # the attributes that were read, in order

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._table

    def add(self, opened: Opened, attributes: dict[str, Any]) -> Any:
        """Gives the stand-in. `attributes` may be filled later, so that objects can form cycles."""
        kind: Any = opened.kind
        stand_in = opened.original if opened.has_identity else kind.__new__(kind)
        if not opened.is_closed:
            self._table[id(stand_in)] = stand_in, opened, attributes
        return stand_in

    def attribute(self, owner: Any, name: str) -> tuple[str, Any]:
        """Its form, and its value in the build."""
        _, opened, attributes = self._table[id(owner)]
        lesson = opened.lesson
        if name not in opened.forms:
            self._learn(opened, name)
        if opened.has_identity and opened.is_live:
            before = (opened.parts | opened.shared)[name]
            if not contents.alike(_taken(owner, name)[1], before):
                lesson.attributes, lesson.is_closed = {}, True
                raise Relearned
        if name in opened.shared and opened.is_live:
            self._shared.append((lesson, name, opened.shared[name]))
        return opened.forms[name], attributes[name]

    def _learn(self, opened: Opened, name: str) -> NoReturn:
        if not opened.is_live:
            raise CompileError(
                f"this reads `.{name}` only for some shapes of its arguments; read it for all"
            )
        value = _taken(opened.original, name)[1]
        # A module's function may reach a whole library.
        is_library = isinstance(opened.original, type | ModuleType) and callable(value)
        is_plain = not (is_library or len(_held_by(value)) > _MOST_ITEMS or _arrays_in(value))
        opened.lesson.attributes = {name: is_plain} | opened.lesson.attributes
        raise Relearned

    def use(self, values: Iterable[Any] | None = None) -> None:
        """Call this before code that has no hooks gets these values. By default, all objects."""
        keys = self._table.keys() if values is None else self._table.keys() & map(id, values)
        blanks = [x for _, x, _ in map(self._table.__getitem__, keys) if not x.has_identity]
        for opened in blanks:
            opened.lesson.needs_identity = True
        if any(x.is_live for x in blanks):
            raise Relearned
        if blanks and values is not None:
            raise CompileError(f"this uses a whole {blanks[0].kind.__name__} for some shapes only")

    def demand(self, array: Any) -> None:
        """A compile-time array met a run-time value. If it came from an attribute, that changes."""
        memory = contents.owner_of_memory(array)
        holders = [(x, name, _arrays_in(value)) for x, name, value in reversed(self._shared)]
        holders = [x for x in holders if x[2]]
        holders.sort(key=lambda x: all(contents.owner_of_memory(y) is not memory for y in x[2]))
        for lesson, name, _ in holders[:1]:
            lesson.attributes = lesson.attributes | {name: True}
            raise Relearned
