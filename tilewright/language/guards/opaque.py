"""Runs code that has no hooks, such as a library's, and guards whatever it may have read.

That is what its operands hold, as far as `purity` says that it looks. If it calls a function of the
user's, as a dataclass calls `__post_init__`, the globals that this function names count too.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import trees
from tilewright.language.evaluator import source
from tilewright.language.evaluator.frame import Build
from tilewright.language.evaluator.scope import Scope
from tilewright.language.guards import captures, contents, purity, varying
from tilewright.language.guards.purity import Kind
from tilewright.language.values.tile import RunTimeValue

_NO_KEYWORDS: Mapping[str, Any] = {}


def apply(
    build: Build,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any] = _NO_KEYWORDS,
    *,
    kind: Kind | None = None,
    is_used: bool = True,
) -> Any:
    reads, receiver = build.reads, purity.receiver_of(function)
    kind = kind or purity.kind_of(function, arguments, keywords)
    operands = [*([] if receiver is None else [receiver]), *arguments, *keywords.values()]
    run = functools.partial(function, *arguments, **keywords)
    if kind is Kind.LOOKS_UP:
        reads.objects.use([*operands[:1], *trees.leaves(operands[1:])])
    elif kind is not Kind.HOLDS or function is id:
        reads.objects.use([function, *operands])
    if kind is Kind.REPORTS:
        varying.refuse_any(operands)
    if kind is Kind.CHANGES:
        build.changes.announce(receiver)
    if kind in (Kind.HOLDS, Kind.CHANGES, Kind.REPORTS):
        return run()
    if kind is Kind.QUERIES or (kind is Kind.LOOKS_UP and any(map(reads.is_outside, operands[:1]))):
        if all(reads.is_outside(x) or contents.is_constant(x) for x in operands):
            if keywords:
                return reads.read(_call, function, (*arguments,), (*keywords.items(),))
            return reads.read(function, *arguments)
    elif kind is Kind.LOOKS_UP and operands and contents.is_collection(operands[0]):
        return run()

    hidden = list(filter(purity.has_hidden_state, operands))
    for operand in hidden:
        build.changes.announce(operand, is_hidden=True)
    # A random generator that the build has seeded gives the same at each call.
    is_seeded = not all(isinstance(x, Iterator) for x in hidden)
    may_differ = any(map(reads.is_outside, hidden)) or (kind is Kind.STATEFUL and not is_seeded)
    with _Watch(build, is_used) as watch:
        reached = _reached(build, function, operands, kind)
        if kind is not Kind.OURS:
            varying.refuse_any(reached)
        watch.cover(reached)
        result = watch.run(run) if _may_call_back(kind, operands) else run()
        watch.is_read &= result is not None
    if may_differ and (is_used or any(map(_is_mutable, operands))):
        mark_volatile(build, function)
    return result


def _may_call_back(kind: Kind, operands: Sequence[Any]) -> bool:
    """Tracing is slow to switch on, so `zip` of two lists does without."""
    if kind is Kind.ITERATES:
        return not all(type(x) in (tuple, list, dict, range, int) for x in operands)
    return kind not in (Kind.STATEFUL, Kind.OURS)


def _is_mutable(value: Any) -> bool:
    return (contents.is_collection(value) or contents.is_array(value)) and type(value) is not tuple


def _call(function: Any, arguments: Sequence[Any], keywords: Sequence[tuple[str, Any]]) -> Any:
    return function(*arguments, **dict(keywords))


def _reached(build: Build, function: Any, operands: Sequence[Any], kind: Kind) -> list[Any]:
    if kind is Kind.OURS or kind is Kind.STATEFUL:
        found = contents.reachable(operands, contents.is_collection)
    elif kind is Kind.ITERATES:
        # Going through the build's own lists would make a loop of `items.pop()` quadratic.
        found = contents.reachable(
            filter(build.reads.is_outside, operands), contents.is_collection
        ) + [x for x in operands if contents.is_collection(x)]
    else:
        return _all_held_by([function, *operands])
    others = [x for x in operands if not contents.is_collection(x) and _may_iterate(x)]
    return found + _all_held_by(others if kind is not Kind.STATEFUL else [])


def _may_iterate(value: Any) -> bool:
    if isinstance(value, Iterator | MappingView):
        return False  # what it goes over was guarded when it was made
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")


def _all_held_by(values: Sequence[Any]) -> list[Any]:
    """A function that the evaluator made records its own reads when it is called."""
    return contents.reachable(values, lambda x: not isinstance(x, Scope))


def mark_volatile(build: Build, function: Any) -> None:
    name = getattr(function, "__name__", None) or type(function).__name__
    if build.changes.in_region:
        raise CompileError(
            f"`{name}` may give another value each time, but in a run-time loop or branch Python "
            "runs only once; call it beforehand, or pass its values in an array"
        )
    build.reads.volatile = build.reads.volatile or f"`{name}` at {build.builder.places[0]}"


class Globals:
    """The globals that some code names, and the members of modules among them that it may take."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._names, self._namespace = captures.names_in(code), namespace

    @property
    def held(self) -> list[Any]:
        names, attributes = self._names
        found = [self._namespace[name] for name in names if name in self._namespace]
        modules = {id(x) for x in found if isinstance(x, ModuleType)}
        for each in found:  # it grows, as in `package.module.name`
            if isinstance(each, ModuleType):
                members = [vars(each)[name] for name in attributes if name in vars(each)]
                found += [x for x in members if id(x) not in modules]
                modules.update(id(x) for x in members if isinstance(x, ModuleType))
        return found


class _Watch(contextlib.ExitStack):
    """Around one call. On leaving, it guards the objects that it was told to cover."""

    def __init__(self, build: Build, is_read: bool) -> None:
        super().__init__()
        self.is_read, self._build = is_read, build
        self._snapshots: list[contents.Snapshot] = []
        self._seen: set[CodeType] = set()
        self._imports = 0
        self._debugger: Any = None
        self.callback(self._keep)

    def cover(self, values: Sequence[Any]) -> None:
        self._build.reads.objects.use(values)
        self._snapshots += self._build.reads.unguarded(values)
        self.enter_context(self._build.changes.watching(values))

    def _keep(self) -> None:
        """What a call only changes, as in `log.extend(...)`, is not read."""
        self._build.reads.keep(x for x in self._snapshots if self.is_read or not x.changed())

    def run(self, call: Callable[[], Any]) -> Any:
        previous = sys.gettrace()
        outer = getattr(previous, "__self__", None)
        self._debugger = outer._debugger if isinstance(outer, _Watch) else previous
        if collects := gc.isenabled():  # finalisers would seem to be a part of the call
            gc.disable()
        sys.settrace(self._on_call)
        try:
            return call()
        finally:
            sys.settrace(previous)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name == "<module>":  # a library imports another
            self._imports += 1
            return self._on_import_step
        is_fixed = self._imports or source.is_fixed(frame.f_globals.get("__name__"))
        is_fixed = is_fixed or _makes_named_tuple(frame)
        if not is_fixed and not source.is_adopted(frame.f_code):
            self._meet(frame)
        if self._debugger is None:
            return None
        follower = self._debugger(frame, event, argument)
        sys.settrace(self._on_call)  # coverage.py puts itself back when it is called
        return follower

    def _on_import_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._imports -= event == "return"
        return self._on_import_step

    def _meet(self, frame: FrameType) -> None:
        """A function of the user's is about to run without hooks."""
        _refuse_identity_tests(frame)
        if frame.f_code in self._seen:
            return
        self._seen.add(frame.f_code)
        named = Globals(frame.f_code, frame.f_globals)
        if not isinstance(frame.f_globals, captures.FixedGlobals):
            self._build.reads.mark(named)
        self.cover(_all_held_by([named]))
        for each in filter(callable, named.held):
            if purity.depends_on_the_process(each):
                mark_volatile(self._build, each)


def _makes_named_tuple(frame: FrameType) -> bool:
    """Python writes each such constructor in a namespace of its own, which never changes."""
    return frame.f_code.co_filename == "<string>" and "_tuple_new" in frame.f_globals


def _refuse_identity_tests(frame: FrameType) -> None:
    """Without hooks, `isinstance(x, int)` would see the stand-in for a run-time value."""
    tests = captures.identity_tests(frame.f_code)
    given = frame.f_locals if tests else {}
    for construct, name in tests:
        if holds_run_time_values([given[name]] if name in given else list(given.values())):
            raise CompileError(
                f"`{frame.f_code.co_name}` may use `{construct}` on a run-time value, which only a "
                "function that the kernel calls itself can do, and only if its source is at hand; "
                "ask before calling it"
            )


def holds_run_time_values(values: Sequence[Any]) -> bool:
    holders = contents.reachable([values], lambda x: not (callable(x) or isinstance(x, Scope)))
    return any(isinstance(x, RunTimeValue) for each in holders for x in contents.parts(each))
