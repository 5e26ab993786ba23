"""Executes `for` and `while`, as run-time loops or unrolled."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import limits
from tilewright.language.evaluator import control_flow, expressions, jumps, statements, tracked
from tilewright.language.evaluator.control_flow import Returned
from tilewright.language.evaluator.frame import Frame
from tilewright.language.evaluator.jumps import BROKE, CONTINUED
from tilewright.language.evaluator.scope import Unusable, assigned_names, own_nodes
from tilewright.language.functions import elementwise, ranges
from tilewright.language.functions.ranges import Range
from tilewright.language.values.tile import Tile

_MOST_ITERATIONS = 2**31 - 1  # of a run-time `while`


def execute(frame: Frame, node: ast.For | ast.While) -> Returned | None:
    """Nested loops share the flags, since a statement runs only where they are unset."""
    returned = _for(frame, node) if isinstance(node, ast.For) else _while(frame, node)
    broke = jumps.flag(frame, BROKE)
    jumps.clear(frame)
    if not node.orelse or broke is True:
        return returned
    rest = functools.partial(statements.run, frame, node.orelse)
    if isinstance(broke, Tile):
        rest = functools.partial(control_flow.branch, broke, frame, lambda: None, rest)
    return statements.otherwise(frame, returned, rest)


def _iteration(frame: Frame, node: ast.For | ast.While) -> Returned | None:
    returned = statements.run(frame, node.body)
    frame.scope.variables[CONTINUED] = False
    return returned


def _for(frame: Frame, node: ast.For) -> Returned | None:
    items = expressions.evaluate(frame, node.iter)
    if isinstance(items, range):
        items = Range(items.start, items.stop, items.step)
    if not isinstance(items, Range):
        return _unrolled(frame, node, ranges.one_by_one(tracked.looked_into(frame.build, items)))
    for name in assigned_names([node.target]):
        frame.scope.variables[name] = Unusable(
            f"is the index of the run-time loop at line {node.lineno} and ends with it; "
            "copy it to a variable that has a value before the loop"
        )
    _run_time_loop(frame, node, items, lambda: jumps.flag(frame, BROKE))
    return None


def _unrolled(frame: Frame, node: ast.For, items: Iterator[Any]) -> Returned | None:
    def iterate(item: Any) -> Returned | None:
        expressions.assign(frame, node.target, item)
        return _iteration(frame, node)

    while jumps.flag(frame, BROKE) is not True:
        # Whether an iterator gets to its next item may now depend on run-time values.
        is_unsure = isinstance(jumps.flag(frame, BROKE), Tile)
        with frame.build.changes.region(frame.scope) if is_unsure else contextlib.nullcontext():
            taken = list(itertools.islice(items, 1))
        if not taken:
            break
        if returned := jumps.unless(frame, BROKE, functools.partial(iterate, *taken)):
            rest = functools.partial(_unrolled, frame, node, items)
            return statements.otherwise(frame, returned, rest)
    return None


def _while(frame: Frame, node: ast.While) -> Returned | None:
    """Plain Python stays so, and so does a loop that needs its numbers at compile time."""
    failure = CompileError(f"cannot unroll over {limits.UNROLLED_ITEMS} iterations; use range")
    for count in range(limits.UNROLLED_ITEMS + 1):
        if (holds := expressions.condition(frame, node.test)) is False:
            return None
        if isinstance(holds, Tile):
            _run_time_while(frame, node, holds)
            return None
        if count == 0 and _suits_run_time(frame, node):
            before = dict(frame.scope.variables)
            try:
                _run_time_while(frame, node, holds)
                return None
            except CompileError as error:
                if frame.build.changes.is_spoiled:
                    raise
                frame.scope.variables, failure = before, error
        returned = _iteration(frame, node)
        if returned or jumps.has_jumped(frame):
            rest = functools.partial(jumps.unless, frame, BROKE, lambda: _resumed(frame, node))
            return statements.otherwise(frame, returned, rest)
    raise failure


def _resumed(frame: Frame, node: ast.While) -> None:
    _run_time_while(frame, node, expressions.condition(frame, node.test))


def _suits_run_time(frame: Frame, node: ast.While) -> bool:
    """Whether an iteration builds code, and counts in no Python float, which f32 would round."""
    builder, scope = frame.build.builder, frame.scope
    before, trial = scope.variables, builder.new_region()
    scope.variables = dict(before)
    try:
        with builder.inside(trial), frame.build.changes.region(scope):
            _iteration(frame, node)
        tested = {x.id for x in own_nodes([node.test]) if isinstance(x, ast.Name)}
        counters = (scope.variables.get(x) for x in assigned_names(node.body) if x in tested)
        return not trial.is_empty and not any(isinstance(x, float) for x in counters)
    except CompileError:
        if frame.build.changes.is_spoiled:
            raise
        return False
    finally:
        scope.variables = before


def _run_time_while(frame: Frame, node: ast.While, holds: Tile | bool) -> None:
    """The test ends each iteration, so that the body needs no branch."""

    def fails() -> Tile | bool:
        holds = expressions.condition(frame, node.test)
        return ~holds if isinstance(holds, Tile) else not holds

    def ends() -> Tile | bool:
        return control_flow.choose(jumps.flag(frame, BROKE), frame, lambda: True, fails)

    if holds is not False:
        stop = _MOST_ITERATIONS if holds is True else elementwise.where(holds, _MOST_ITERATIONS, 0)
        _run_time_loop(frame, node, Range(0, stop, 1), ends)


def _run_time_loop(
    frame: Frame, node: ast.For | ast.While, bounds: Range, ends: Callable[[], Tile | bool]
) -> None:
    def body(index: Tile) -> None:
        frame.scope.variables[BROKE] = False
        if isinstance(node, ast.For):
            expressions.assign(frame, node.target, index)
        if _iteration(frame, node):
            with frame.at(jumps.first_return(node.body) or node):
                raise CompileError(
                    "`return` is not supported inside a run-time loop; assign to a variable, "
                    "`break`, and return it afterwards"
                )
        if (is_last := ends()) is not False:
            control_flow.stop_if(is_last)
        elif isinstance(node, ast.While):
            raise CompileError("this loop never ends; change its condition, or `break`")

    names = assigned_names(node.body)
    control_flow.run_loop(bounds, frame, [*names, BROKE] if node.orelse else names, body)
