"""Executes statements."""

import ast
import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import calls, control, expressions, loops
from tilewright.language.frame import Frame, refuse
from tilewright.language.loops import Range
from tilewright.language.schedules import Schedule
from tilewright.language.scope import Unusable, assigned_names, own_nodes
from tilewright.language.tile import Tile, describe


@dataclass(frozen=True)
class _Returned:
    value: Any


def run_function(frame: Frame, statements: Sequence[ast.stmt]) -> Any:
    """Execute all that is left of a function, and give what it returns.

    If a side of a run-time `if` may return, the rest of the function moves into both sides, and
    the branch gives the function's result.
    """
    for k, node in enumerate(statements):
        if isinstance(node, ast.If) and _returns(node):
            with frame.at(node):
                rest = statements[k + 1 :]
                return control.choose(
                    expressions.condition(frame, node.test),
                    frame.scope,
                    *(
                        lambda todo=[*side, *rest]: run_function(frame, todo)
                        for side in (node.body, node.orelse)
                    ),
                )
        if returned := _execute(frame, node):
            return returned.value
    return None


def _returns(node: ast.stmt) -> bool:
    return any(isinstance(inner, ast.Return) for inner in own_nodes([node]))


def _run(frame: Frame, statements: Sequence[ast.stmt]) -> _Returned | None:
    for node in statements:
        if returned := _execute(frame, node):
            return returned
    return None


def _run_without_return(frame: Frame, statements: Sequence[ast.stmt], where: str) -> None:
    if _run(frame, statements):
        first = next(node for node in own_nodes(statements) if isinstance(node, ast.Return))
        with frame.at(first):
            raise CompileError(
                f"`return` is not supported {where}; assign to a variable and return it afterwards"
            )


def _execute(frame: Frame, node: ast.stmt) -> _Returned | None:
    with frame.at(node):
        match node:
            case ast.Expr(value):
                expressions.evaluate(frame, value)
            case ast.Assign(targets, value):
                result = expressions.evaluate(frame, value)
                for target in targets:
                    expressions.assign(frame, target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                expressions.assign(frame, target, expressions.evaluate(frame, value))
            case ast.AugAssign():
                _update(frame, node)
            case ast.If():
                return _if(frame, node)
            case ast.For():
                return _for(frame, node)
            case ast.With():
                return _with(frame, node)
            case ast.Return(value):
                return _return(frame, value and expressions.evaluate(frame, value))
            case ast.FunctionDef():
                _define(frame, node)
            case ast.Assert(test, message):
                if not expressions.known(frame, test, "`assert`", "use tw.assume"):
                    text = expressions.evaluate(frame, message) if message else ast.unparse(test)
                    raise AssertionError(text)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                refuse(node)
    frame.build.builder.end_statement(_variable_of(node))
    return None


def _variable_of(node: ast.stmt) -> str | None:
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return name
    return None


def _return(frame: Frame, value: Any) -> _Returned:
    if value is not None and not frame.callers:
        raise CompileError(f"a kernel cannot return {describe(value)}; store results in an array")
    return _Returned(value)


def _update(frame: Frame, node: ast.AugAssign) -> None:
    update = getattr(operator, f"i{expressions.BINARY[type(node.op)]}")
    if isinstance(node.target, ast.Subscript):
        owner = expressions.evaluate(frame, node.target.value)
        key = expressions.evaluate(frame, node.target.slice)
        owner[key] = update(owner[key], expressions.evaluate(frame, node.value))
    else:
        old = expressions.evaluate(frame, node.target)
        expressions.assign(frame, node.target, update(old, expressions.evaluate(frame, node.value)))


def _if(frame: Frame, node: ast.If) -> _Returned | None:
    holds = expressions.condition(frame, node.test)
    if not isinstance(holds, Tile):
        return _run(frame, node.body if holds else node.orelse)
    where = "under a run-time `if` inside a `for` or `with`"
    control.run_if(
        holds,
        frame.scope,
        lambda: _run_without_return(frame, node.body, where),
        lambda: _run_without_return(frame, node.orelse, where),
    )
    return None


def _for(frame: Frame, node: ast.For) -> _Returned | None:
    if node.orelse:
        raise CompileError("`for ... else` is not supported in a kernel; dedent the `else` block")
    items = expressions.evaluate(frame, node.iter)
    if isinstance(items, range):
        items = Range(items.start, items.stop, items.step)
    if isinstance(items, Range):
        _run_time_loop(frame, node, items)
        return None
    for item in loops.unroll(items):
        expressions.assign(frame, node.target, item)
        if returned := _run(frame, node.body):
            return returned
    return None


def _run_time_loop(frame: Frame, node: ast.For, bounds: Range) -> None:
    def body(index: Tile) -> None:
        expressions.assign(frame, node.target, index)
        _run_without_return(frame, node.body, "inside a run-time loop")

    for name in assigned_names([node.target]):
        frame.scope.variables[name] = Unusable(
            f"is the index of the run-time loop at line {node.lineno} and ends with it; "
            "copy it to a variable that has a value before the loop"
        )
    control.run_loop(bounds, frame.scope, assigned_names(node.body), body)


def _with(frame: Frame, node: ast.With) -> _Returned | None:
    with contextlib.ExitStack() as stack:
        for item in node.items:
            manager = expressions.evaluate(frame, item.context_expr)
            if not isinstance(manager, Schedule) or item.optional_vars:
                raise CompileError(
                    f"`with` takes only tw.schedule(...) and no `as`, but has {describe(manager)}"
                )
            stack.enter_context(manager)
        return _run(frame, node.body)


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    decorators = [expressions.evaluate(frame, decorator) for decorator in node.decorator_list]
    function = expressions.closure(frame, node)
    for decorator in reversed(decorators):
        function = calls.call(frame.build, decorator, [function], {})
    frame.scope.variables[node.name] = function
