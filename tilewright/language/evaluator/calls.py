"""Calls: a helper is inlined, or runs as plain Python if it meets no run-time value."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tilewright.errors import CompileError, Place
from tilewright.language import active, limits, trees
from tilewright.language.evaluator import (
    builtin_calls,
    expressions,
    plain_python,
    source,
    statements,
    tracked,
)
from tilewright.language.evaluator.frame import Build, Frame
from tilewright.language.evaluator.scope import Scope, assigned_names
from tilewright.language.evaluator.source import FunctionNode, SourceFile
from tilewright.language.guards import opaque
from tilewright.language.guards.purity import Kind
from tilewright.language.values import dtypes
from tilewright.language.values.tile import RunTimeValue

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(eq=False, repr=False)
class Closure:
    """A function as syntax. Calling it inlines it, also from plain Python such as `map`."""

    build: Build
    file: SourceFile
    node: FunctionNode
    parent: Scope | FunctionType
    defaults: Sequence[Any]
    keyword_defaults: Mapping[str, Any]

    @property
    def held(self) -> list[Any]:
        return [self.parent, *self.defaults, *self.keyword_defaults.values()]

    def __repr__(self) -> str:
        return f"the function `{getattr(self.node, 'name', 'lambda')}`"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        callers = active.builder().places
        if len(callers) > limits.CALL_DEPTH:
            raise CompileError(
                f"helpers are nested more than {limits.CALL_DEPTH} calls deep; "
                "recursion must end on a compile-time condition"
            )
        try:
            bound = self._signature().bind(*arguments, **keywords)
        except TypeError as error:
            raise CompileError(f"cannot call {self}: {error}") from None
        bound.apply_defaults()
        return self.run(bound.arguments, callers)

    def run(self, variables: Mapping[str, Any], callers: tuple[Place, ...]) -> Any:
        body = self.node.body
        scope = Scope(self.parent, assigned_names(body) if isinstance(body, list) else ())
        scope.variables.update(variables)
        frame = Frame(self.build, self.file, scope, callers)
        self.build.scopes.append(scope)
        try:
            if isinstance(body, list):
                return statements.run_function(frame, body)
            return expressions.evaluate(frame, body)
        finally:
            self.build.scopes.pop()

    def _signature(self) -> inspect.Signature:
        arguments, kind = self.node.args, inspect.Parameter
        positional = [x.arg for x in arguments.posonlyargs + arguments.args]
        defaults = {**dict(zip(positional[::-1], self.defaults[::-1])), **self.keyword_defaults}
        groups: list[tuple[Sequence[ast.arg | None], Any]] = [
            (arguments.posonlyargs, kind.POSITIONAL_ONLY),
            (arguments.args, kind.POSITIONAL_OR_KEYWORD),
            ([arguments.vararg], kind.VAR_POSITIONAL),
            (arguments.kwonlyargs, kind.KEYWORD_ONLY),
            ([arguments.kwarg], kind.VAR_KEYWORD),
        ]
        return inspect.Signature(
            [
                inspect.Parameter(x.arg, passing, default=defaults.get(x.arg, kind.empty))
                for group, passing in groups
                for x in group
                if x is not None
            ]
        )


def _closure_of(build: Build, function: FunctionType) -> Closure | None:
    """A Python function as syntax, if its source is at hand."""
    file = source.file_of(function)
    node = file.find(function.__code__)
    if node is None:
        return None
    _guard_definition(build, function)
    defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
    return Closure(build, file, node, function, *defaults)


def call(
    build: Build, callee: Any, arguments: list[Any], keywords: dict[str, Any], is_used: bool = True
) -> Any:
    """`is_used` is false for a call that is a statement of its own."""
    if isinstance(callee, functools.partial):
        keywords = tracked.looked_into(build, callee.keywords) | keywords
        return call(build, callee.func, [*callee.args, *arguments], keywords, is_used)
    if isinstance(callee, Closure):
        return callee(*arguments, **keywords)
    if isinstance(callee, MethodType) and source.is_followed(callee.__func__):
        return call(build, callee.__func__, [callee.__self__, *arguments], keywords)
    if source.is_followed(callee):
        return _call_function(build, callee, arguments, keywords)
    if not callable(callee):
        remedy = "; use .astype" if isinstance(callee, dtypes.DType) else ""
        raise CompileError(f"{callee!r} is not a function{remedy}")
    if method := tracked.special_method(build, callee, "__call__"):
        return call(build, method, [callee, *arguments], keywords)
    if isinstance(callee, type) and (made := _construct(build, callee, arguments, keywords)):
        return made[0]
    return builtin_calls.call(build, callee, arguments, keywords, is_used)


def _construct(
    build: Build, kind: type, arguments: list[Any], keywords: dict[str, Any]
) -> list[Any]:
    """A new instance, if the user's `__init__` is all that makes one."""
    if not build.reads.is_outside(kind) or type(kind).__call__ is not type.__call__:
        return []
    has_new = kind.__new__ is not object.__new__
    init = tracked.attribute(build, kind, "__new__" if has_new else "__init__")
    if isinstance(init, FunctionType):
        _guard_definition(build, init)  # whose defaults are those of a record's fields
    if has_new or not (source.is_users(init) and (closure := _closure_of(build, init))):
        return []
    instance: Any = object.__new__(kind)
    plain_python.hooked(build, init, closure.node)(instance, *arguments, **keywords)
    return [instance]


def _guard_definition(build: Build, function: FunctionType) -> None:
    """A notebook that reloads a module gives its functions new code in place."""
    reads = build.reads
    if reads.is_outside(function) and not source.is_fixed(function.__globals__.get("__name__")):
        reads.read(getattr, function, "__code__")
        if function.__defaults__:
            reads.read(getattr, function, "__defaults__")
        for name in (defaults := function.__kwdefaults__ or {}):
            reads.read(defaults.get, name)


def plainly(build: Build, callee: Any) -> Callable[..., Any] | None:
    """A function or method with hooks, to run as plain Python; None without its source."""
    if isinstance(callee, MethodType):
        function = plainly(build, callee.__func__)
        return function and MethodType(function, callee.__self__)
    closure = _closure_of(build, callee) if source.is_followed(callee) else None
    return closure and plain_python.hooked(build, callee, closure.node)


def _call_function(
    build: Build, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    if (closure := _closure_of(build, function)) is None:
        return opaque.apply(build, function, arguments, keywords, kind=Kind.INSPECTS)
    can_inline = source.is_users(function) and not function.__code__.co_flags & _SUSPENDS
    if active.is_paused() or not can_inline:
        return plain_python.hooked(build, function, closure.node)(*arguments, **keywords)
    # An iterator may hide run-time values, and could not be gone through a second time.
    leaves = trees.leaves([arguments, keywords])
    if not any(isinstance(leaf, RunTimeValue | Iterator) for leaf in leaves):
        # As plain Python, a helper may use any statement, and its loops give compile-time results.
        with build.changes.trial([function, arguments, keywords]):
            return plain_python.hooked(build, function, closure.node)(*arguments, **keywords)
    return closure(*arguments, **keywords)
