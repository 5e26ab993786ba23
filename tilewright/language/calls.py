"""Calls: helpers are inlined, some of Python's builtins are replaced, and the rest just run."""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tilewright.errors import CompileError, Place
from tilewright.language import (
    active,
    conversion,
    dtypes,
    expressions,
    functions,
    limits,
    loops,
    printing,
    source,
    statements,
    trees,
)
from tilewright.language.frame import Build, Frame
from tilewright.language.scope import Scope, assigned_names
from tilewright.language.source import FunctionNode, SourceFile
from tilewright.language.tile import RunTimeValue
from tilewright.language.view import View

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
        if isinstance(body, list):
            return statements.run_function(frame, body)
        return expressions.evaluate(frame, body)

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


def closure_of(build: Build, function: FunctionType, file: SourceFile) -> Closure | None:
    """A Python function as syntax, if its source is at hand."""
    node = file.find(function.__code__)
    if node is None:
        return None
    defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
    return Closure(build, file, node, function, *defaults)


def call(build: Build, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(callee, functools.partial):
        return call(build, callee.func, [*callee.args, *arguments], callee.keywords | keywords)
    if isinstance(callee, MethodType):
        return call(build, callee.__func__, [callee.__self__, *arguments], keywords)
    if isinstance(callee, FunctionType):
        return _call_function(build, callee, arguments, keywords)
    if not callable(callee):
        remedy = "; use .astype" if isinstance(callee, dtypes.DType) else ""
        raise CompileError(f"{callee!r} is not a function{remedy}")
    if isinstance(method := type(callee).__call__, FunctionType):
        return call(build, method, [callee, *arguments], keywords)
    if callee is print:
        return printing.print(*arguments, **keywords)
    if callee is reversed and arguments and isinstance(arguments[0], range):
        return arguments[0][::-1]  # still a range, so that a loop over it is not unrolled
    if callee in _AT_RUN_TIME:
        if callee in (min, max) and len(arguments) == 1:
            arguments = [arguments[0] if _is_run_time(arguments) else list(arguments[0])]
        if _is_run_time(arguments) and not keywords:
            callee = _AT_RUN_TIME[callee]
    return callee(*arguments, **keywords)


def _call_function(
    build: Build, function: FunctionType, arguments: list[Any], keywords: dict[str, Any]
) -> Any:
    if source.is_library(function.__globals__.get("__name__")):
        return function(*arguments, **keywords)
    leaves = trees.leaves([arguments, keywords])
    build.watch(function, leaves)
    # An iterator may hide run-time values, and could not be gone through a second time.
    if not any(isinstance(leaf, RunTimeValue | Iterator) for leaf in leaves):
        # As plain Python, a helper may use any statement, and its loops give compile-time results.
        snapshot = trees.Snapshot([arguments, keywords])
        try:
            with active.paused():
                return function(*arguments, **keywords)
        except active.NeedsBuilder:
            snapshot.restore()
    closure = closure_of(build, function, source.file_of(function))
    if closure is None or function.__code__.co_flags & _SUSPENDS:
        return function(*arguments, **keywords)
    return closure(*arguments, **keywords)


def _is_run_time(value: Any) -> bool:
    return any(isinstance(leaf, RunTimeValue) for leaf in trees.leaves(value))


def _fold(pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(*values: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], RunTimeValue):
            raise CompileError(
                "Python's min and max compare values; tw.min and tw.max reduce a tile"
            )
        return functools.reduce(pairwise, values[0] if len(values) == 1 else values)

    return fold


def _to_int(value: Any) -> Any:
    return value if conversion.is_integer(value) else conversion.convert(value, dtypes.i32)


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, View) else len(value)


# What Python's builtins mean when an argument is known only at run time.
_AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    range: loops.range,
    min: _fold(functions.minimum),
    max: _fold(functions.maximum),
    len: _length,
    int: _to_int,
    float: lambda value: conversion.convert(value, dtypes.f32),
    bool: lambda value: conversion.convert(value, dtypes.boolean),
}
