"""Records what a build reads outside the kernel, where the user may change it afterwards.

An object is *outside* once the build has reached it through a global, a closure or a compile-time
argument. All other objects are the build's own, and reading those needs no guard.
"""

import builtins
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tilewright.language.evaluator import source
from tilewright.language.guards import captures, contents
from tilewright.language.guards.objects import Objects

MISSING = object()

Check = tuple[Callable[..., Any], tuple[Any, ...], Any]  # a read, its operands, and what it gave


@dataclass(frozen=True, eq=False)
class Guards:
    """What one build read outside the kernel. While they hold, it means what its Python does."""

    checks: Sequence[Check]
    snapshots: Sequence[contents.Snapshot]  # of objects that were read as a whole
    results: Mapping[Hashable, Any]  # of the reads, for a build that must see the same
    volatile: str | None  # a call that may give another value each time

    def __bool__(self) -> bool:
        return bool(self.checks or self.snapshots or self.volatile)

    def hold(self) -> bool:
        """Every launch asks this."""
        try:
            for read, operands, seen in self.checks:
                if (now := read(*operands)) is not seen and not contents.same(now, seen):
                    return False
            return not (self.volatile or (self.snapshots and self.changed_in_place()))
        except Exception:  # the next build meets it too, and says where
            return False

    def may_hold_again(self) -> bool:
        """False once an object that was read has been replaced, which these would keep alive."""
        with contextlib.suppress(Exception):
            reads = ((read(*operands), seen) for read, operands, seen in self.checks)
            is_current = all(
                contents.is_constant(seen) or contents.same(now, seen) for now, seen in reads
            )
            return is_current and not (self.volatile or self.changed_in_place())
        return False

    def changed_in_place(self) -> list[Any]:
        return [each.value for each in self.snapshots if each.changed()]


class _Failure(NamedTuple):
    kind: type[Exception]


class Reads:
    def __init__(self, pinned: Sequence[Guards] = ()) -> None:
        self.volatile: str | None = None
        self.objects = Objects()  # whose attributes are in the call's key, and need no guards
        self._outside: dict[int, Any] = {}
        self._checks: dict[Hashable, Check] = {}
        self._results: dict[Hashable, Any] = {}
        self._contents: dict[int, contents.Snapshot] = {}
        self._pinned = {key: x for guards in pinned for key, x in guards.results.items()}

    def guards(self) -> Guards:
        checks, snapshots = tuple(self._checks.values()), tuple(self._contents.values())
        return Guards(checks, snapshots, self._results, self.volatile)

    def is_outside(self, value: Any) -> bool:
        if isinstance(value, type):
            return not source.is_fixed(value.__module__)
        return id(value) in self._outside or isinstance(value, ModuleType)

    def mark(self, value: Any) -> None:
        """Note that a value is outside, and so is what can be taken from it with no guard."""
        if contents.is_constant(value) or id(value) in self._outside:
            return
        self._outside[id(value)] = value
        held: Iterable[Any] = ()
        if isinstance(value, tuple | frozenset):
            held = value
        elif isinstance(value, MethodType):
            held = value.__func__, value.__self__
        elif isinstance(value, BuiltinMethodType):
            held = [value.__self__]
        elif isinstance(value, functools.partial):
            held = value.func, value.args, value.keywords
        elif isinstance(value, property):
            held = [value.fget]
        elif isinstance(value, FunctionType):
            held = value.__closure__ or ()
        for part in held:
            self.mark(part)

    def variable(self, function: FunctionType, name: str) -> Any:
        """A name that a function takes from its closure, its globals or Python's builtins."""
        if name in (free := function.__code__.co_freevars):
            cell = (function.__closure__ or ())[free.index(name)]
            value = self.read(_held_by, cell) if self.is_outside(cell) else _held_by(cell)
        else:
            namespace = function.__globals__
            if captures.is_copy(function) or source.is_fixed(namespace.get("__name__")):
                value = namespace.get(name, MISSING)
            else:
                value = self.read(namespace.get, name, MISSING)
            if value is MISSING:
                value = vars(builtins).get(name, MISSING)
        if value is MISSING:
            raise NameError(name=name)
        return value

    def read(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a function that changes nothing, and guard its result or its failure."""
        key = function, *map(_key, operands)
        if key in self._pinned:
            self._checks[key] = _always, operands, True  # keeps the operands' identities
            if isinstance(pinned := self._pinned[key], _Failure):
                raise pinned.kind
            self.mark(pinned)
            return pinned
        try:
            value = function(*operands)
        except Exception as error:
            self._checks.setdefault(key, (_failure, (function, operands), type(error)))
            self._results.setdefault(key, _Failure(type(error)))
            raise
        if contents.same(value, self._results.get(key, _always)):
            return value
        again = function(*operands)
        check: Check = function, operands, value
        if contents.same(value, again):
            self.mark(value)
        else:  # such as a slice of a list, which is made anew and is the build's to change
            contents.alike(value, again, self.mark)
            check = _is_alike, (function, operands, again), True
            if contents.is_array(value):
                self.mark(again := value)  # a view, whose own reads are on record too
        self._checks.setdefault(key, check)
        self._results.setdefault(key, again)
        return value

    def unguarded(self, values: Iterable[Any]) -> list[contents.Snapshot]:
        """Snapshots of the outside objects among these that `keep` has not been given."""
        snapshots = []
        for value in values:
            if self.is_outside(value) and id(value) not in self._contents:
                snapshots.append(contents.Snapshot(value))
                for part in snapshots[-1].parts:
                    self.mark(part)
        return snapshots

    def keep(self, snapshots: Iterable[contents.Snapshot]) -> None:
        for snapshot in snapshots:
            if not isinstance(snapshot.value, _IMMUTABLE) and not _is_fixed(snapshot.value):
                self._contents.setdefault(id(snapshot.value), snapshot)


_IMMUTABLE = tuple, frozenset, slice, MethodType, ModuleType, BuiltinMethodType


def _is_fixed(value: Any) -> bool:
    return isinstance(value, FunctionType) and source.is_fixed(value.__globals__.get("__name__"))


def _key(operand: Any) -> Any:
    """Checks keep their operands alive, so no identity is used twice."""
    if type(operand) in (tuple, slice):
        return type(operand), *map(_key, contents.parts(operand))
    return (type(operand), operand) if isinstance(operand, int | str) else id(operand)


def _held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _always(*operands: Any) -> bool:
    return True


def _failure(function: Callable[..., Any], operands: Sequence[Any]) -> type | None:
    try:
        function(*operands)
    except Exception as error:
        return type(error)
    return None


def _is_alike(function: Callable[..., Any], operands: Sequence[Any], seen: Any) -> bool:
    return contents.alike(function(*operands), seen)
