"""Executes statements."""

import ast
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.evaluator import (
    calls,
    control_flow,
    expressions,
    jumps,
    loops,
    operators,
    tracked,
)
from tilewright.language.evaluator.control_flow import Returned
from tilewright.language.evaluator.frame import Frame, refuse
from tilewright.language.functions.schedules import Schedule
from tilewright.language.functions.wrapping import Wrapping
from tilewright.language.values.tile import RunTimeValue, Tile, describe, is_incidental


def run_function(frame: Frame, statements: Sequence[ast.stmt]) -> Any:
    """Execute a function's body, and give what it returns."""
    jumps.clear(frame)
    returned = run(frame, [*statements, ast.copy_location(ast.Return(None), statements[-1])])
    assert returned is not None
    return returned.value


def run(frame: Frame, statements: Sequence[ast.stmt]) -> Returned | None:
    for k, node in enumerate(statements):
        rest = statements[k + 1 :]
        if isinstance(node, ast.If) and jumps.may_jump([node]):
            with frame.at(node):
                return _if(frame, node, rest)
        if (returned := _execute(frame, node)) or jumps.has_jumped(frame):
            with frame.at(node):
                return _go_on(frame, returned, rest)
    return None


def _if(frame: Frame, node: ast.If, rest: Sequence[ast.stmt] = ()) -> Returned | None:
    """An `if` that may jump is given the `rest` of its block, so that is built only once."""
    holds = expressions.condition(frame, node.test)
    if not isinstance(holds, Tile):
        return run(frame, [*(node.body if holds else node.orelse), *rest])
    sides = [node.body, node.orelse]
    is_end = [type(x) for x in rest] == [ast.Return] and rest[0].value is None  # type: ignore[attr-defined]
    if is_end or any(map(jumps.always_jumps, sides)):
        sides, rest = [[*side, *rest] for side in sides], []
    returned = control_flow.branch(holds, frame, *(functools.partial(run, frame, x) for x in sides))
    return _go_on(frame, returned, rest)


def _go_on(frame: Frame, returned: Returned | None, rest: Sequence[ast.stmt]) -> Returned | None:
    """Run `rest` where no `return`, `break` or `continue` has skipped it."""
    action = functools.partial(run, frame, rest)
    for name in (jumps.CONTINUED, jumps.BROKE):
        action = functools.partial(jumps.unless, frame, name, action)
    return otherwise(frame, returned, action) if rest else returned


def otherwise(
    frame: Frame, returned: Returned | None, rest: Callable[[], Returned | None]
) -> Returned | None:
    """Go on with `rest` where the function has not returned."""
    if returned is None:
        return rest()
    if returned.when is None:
        return returned
    return control_flow.branch(returned.when, frame, lambda: Returned(returned.value), rest)


def _execute(frame: Frame, node: ast.stmt) -> Returned | None:
    with frame.at(node):
        match node:
            case ast.Expr(value):
                expressions.discard(frame, value)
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
            case ast.For() | ast.While():
                return loops.execute(frame, node)
            case ast.Break():
                frame.scope.variables[jumps.BROKE] = True
            case ast.Continue():
                frame.scope.variables[jumps.CONTINUED] = True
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


def _return(frame: Frame, value: Any) -> Returned:
    if not (value is None or is_incidental(value) or frame.callers):
        raise CompileError(f"a kernel cannot return {describe(value)}; store results in an array")
    return Returned(value)


def _update(frame: Frame, node: ast.AugAssign) -> None:
    def updated(old: Any) -> Any:
        function = operators.named(f"i{operators.name_of(node.op)}")
        return tracked.operate(build, function, old, expressions.evaluate(frame, node.value))

    build, target = frame.build, node.target
    if not isinstance(target, ast.Subscript):
        return expressions.assign(frame, target, updated(expressions.evaluate(frame, target)))
    owner, key = (expressions.evaluate(frame, x) for x in (target.value, target.slice))
    if isinstance(owner, RunTimeValue) or tracked.special_method(build, owner, "__getitem__"):
        old = tracked.item(build, owner, key)
    else:
        old = owner[key]  # it only goes back to where it was, so it needs no guard
    tracked.store_item(build, owner, key, updated(old))


def _with(frame: Frame, node: ast.With) -> Returned | None:
    with contextlib.ExitStack() as stack:
        for item in node.items:
            manager = expressions.evaluate(frame, item.context_expr)
            if not isinstance(manager, Schedule | Wrapping) or item.optional_vars:
                raise CompileError(
                    "`with` takes only tw.schedule(...) or tw.wrapping(...) and no `as`, "
                    f"but has {describe(manager)}"
                )
            stack.enter_context(manager)
        return run(frame, node.body)


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    decorators = [expressions.evaluate(frame, decorator) for decorator in node.decorator_list]
    function = expressions.closure(frame, node)
    for decorator in reversed(decorators):
        function = calls.call(frame.build, decorator, [function], {})
    frame.scope.variables[node.name] = function
