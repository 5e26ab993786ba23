"""Evaluates expressions. Operators are Python's own, which run-time values overload."""

import ast
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.evaluator import calls, control_flow, operators, tracked
from tilewright.language.evaluator.frame import Frame, refuse
from tilewright.language.evaluator.scope import Scope
from tilewright.language.functions import printing, ranges
from tilewright.language.guards import opaque
from tilewright.language.values.tile import RunTimeValue, Tile, describe

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def evaluate(frame: Frame, node: ast.expr) -> Any:
    with frame.at(node):
        return _evaluate(frame, node)


def discard(frame: Frame, node: ast.expr) -> None:
    """Evaluate an expression that is a statement of its own."""
    with frame.at(node):
        _call(frame, node, False) if isinstance(node, ast.Call) else _evaluate(frame, node)


def items_of(frame: Frame, value: Any) -> tuple[Any, ...]:
    """To unpack. A tile gives its rows."""
    if isinstance(value, Tile):
        if not value.shape:
            raise CompileError(f"cannot unpack {value}; assign it to one name")
        return ranges.unroll(value[k] for k in range(len(value)))
    return ranges.unroll(tracked.looked_into(frame.build, value))


def condition(frame: Frame, node: ast.expr) -> Tile | bool:
    """An expression's truth. Here the operands of `and` and `or` need not share a type."""
    with frame.at(node):
        if isinstance(node, ast.BoolOp):
            return _short_circuit(frame, node.op, node.values, condition)
        return control_flow.truth(frame.build, _evaluate(frame, node))


def _evaluate(frame: Frame, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.scope.read(name, frame.build.reads)
        case ast.Attribute(owner, name):
            return tracked.attribute(frame.build, evaluate(frame, owner), name)
        case ast.Subscript(owner, key):
            return tracked.item(frame.build, evaluate(frame, owner), evaluate(frame, key))
        case ast.Slice(start, stop, step):
            return slice(*(part and evaluate(frame, part) for part in (start, stop, step)))
        case ast.BinOp(left, op, right):
            operands = evaluate(frame, left), evaluate(frame, right)
            return tracked.operate(frame.build, operators.of(op), *operands)
        case ast.UnaryOp(ast.Not(), operand):
            holds = condition(frame, operand)
            return ~holds if isinstance(holds, Tile) else not holds
        case ast.UnaryOp(op, operand):
            return tracked.operate(frame.build, operators.of(op), evaluate(frame, operand))
        case ast.BoolOp(op, operands):
            return _short_circuit(frame, op, operands, evaluate)
        case ast.Compare(left, ops, operands):
            return _compare(frame, evaluate(frame, left), ops, operands)
        case ast.IfExp(test, first, second):
            sides = (lambda: evaluate(frame, first), lambda: evaluate(frame, second))
            return control_flow.choose(condition(frame, test), frame, *sides)
        case ast.Call():
            return _call(frame, node, True)
        case ast.Lambda():
            return closure(frame, node)
        case ast.Tuple(items):
            return tuple(_items(frame, items))
        case ast.List(items):
            return _items(frame, items)
        case ast.Set(items):
            return set(_items(frame, items))
        case ast.Dict(keys, values):
            return _dictionary(frame, keys, values)
        case ast.ListComp(item, clauses):
            return [evaluate(inner, item) for inner in _comprehend(frame, clauses)]
        case ast.GeneratorExp(item, clauses):
            return (evaluate(inner, item) for inner in _comprehend(frame, clauses))
        case ast.SetComp(item, clauses):
            return {evaluate(inner, item) for inner in _comprehend(frame, clauses)}
        case ast.DictComp(key, item, clauses):
            return {evaluate(x, key): evaluate(x, item) for x in _comprehend(frame, clauses)}
        case ast.JoinedStr(parts):
            return printing.joined([_evaluate(frame, part) for part in parts])
        case ast.FormattedValue(inner, conversion, specification):
            shown = tracked.inspected(frame.build, _evaluate(frame, inner))
            # `{x=}` implies `!r`.
            if conversion in _CONVERSIONS and not printing.shows_run_time_values([shown]):
                shown = _CONVERSIONS[conversion](shown)
            style = _evaluate(frame, specification) if specification else ""
            return printing.formatted(shown, style)
    refuse(node)


def assign(frame: Frame, target: ast.expr, value: Any) -> None:
    with frame.at(target):
        match target:
            case ast.Name(name):
                frame.scope.variables[name] = value
                if isinstance(value, Tile):
                    frame.build.builder.name(value.handle, name)
            case ast.Subscript(owner, key):
                tracked.store_item(frame.build, evaluate(frame, owner), evaluate(frame, key), value)
            case ast.Tuple(targets) | ast.List(targets):
                _unpack(frame, targets, list(items_of(frame, value)))
            case _:
                raise CompileError(
                    "assigning to an attribute is not supported in a kernel; use a variable"
                )


def closure(frame: Frame, node: ast.FunctionDef | ast.Lambda) -> "calls.Closure":
    defaults = [evaluate(frame, default) for default in node.args.defaults]
    keyword_defaults = {
        argument.arg: evaluate(frame, default)
        for argument, default in zip(node.args.kwonlyargs, node.args.kw_defaults)
        if default is not None
    }
    return calls.Closure(frame.build, frame.file, node, frame.scope, defaults, keyword_defaults)


def _unpack(frame: Frame, targets: list[ast.expr], values: list[Any]) -> None:
    for k, target in enumerate(targets):
        if isinstance(target, ast.Starred) and len(values) >= len(targets) - 1:
            end = k + len(values) - len(targets) + 1
            values[k:end] = [values[k:end]]
    if len(values) != len(targets):
        raise CompileError(f"cannot unpack {len(values)} values into {len(targets)} names")
    for target, value in zip(targets, values):
        assign(frame, target.value if isinstance(target, ast.Starred) else target, value)


def _call(frame: Frame, node: ast.Call, is_used: bool) -> Any:
    callee, positional = evaluate(frame, node.func), _items(frame, node.args)
    return calls.call(frame.build, callee, positional, _keywords(frame, node.keywords), is_used)


def _short_circuit(
    frame: Frame,
    op: ast.boolop,
    operands: Sequence[ast.expr],
    value_of: Callable[[Frame, ast.expr], Any],
) -> Any:
    first = value_of(frame, operands[0])
    if len(operands) == 1:
        return first
    sides = (lambda: _short_circuit(frame, op, operands[1:], value_of), lambda: first)
    order = 1 if isinstance(op, ast.And) else -1
    return control_flow.choose(control_flow.truth(frame.build, first), frame, *sides[::order])


def _compare(frame: Frame, left: Any, ops: list[ast.cmpop], operands: list[ast.expr]) -> Any:
    right = evaluate(frame, operands[0])
    holds = operators.compare(frame.build, type(ops[0]).__name__, left, right)
    if len(ops) == 1:
        return holds
    if isinstance(holds, Tile):
        return holds & _compare(frame, right, ops[1:], operands[1:])
    return holds and _compare(frame, right, ops[1:], operands[1:])


def _items(frame: Frame, nodes: list[ast.expr]) -> list[Any]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += items_of(frame, evaluate(frame, node.value))
        else:
            items.append(evaluate(frame, node))
    return items


def _keywords(frame: Frame, nodes: list[ast.keyword]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for node in nodes:
        value = evaluate(frame, node.value)
        more = _entries(frame, value) if node.arg is None else {node.arg: value}
        if repeated := keywords.keys() & more.keys():
            raise CompileError(f"the argument `{min(repeated)}` is given twice")
        keywords |= more
    return keywords


def _entries(frame: Frame, mapping: Any) -> dict[Any, Any]:
    return opaque.apply(frame.build, dict, [mapping])


def _dictionary(
    frame: Frame, keys: list[ast.expr | None], values: list[ast.expr]
) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key, value in zip(keys, values):
        if key is None:
            entries.update(_entries(frame, evaluate(frame, value)))
        else:
            entries.update({evaluate(frame, key): evaluate(frame, value)})
    return entries


def _comprehend(frame: Frame, clauses: list[ast.comprehension]) -> Iterator[Frame]:
    """The comprehension's frame, once for each item, with its targets assigned.

    As in Python, only the first iterable is evaluated at once.
    """
    first = tracked.looked_into(frame.build, evaluate(frame, clauses[0].iter))
    return _clauses(dataclasses.replace(frame, scope=Scope(frame.scope)), clauses, first)


def _clauses(frame: Frame, clauses: list[ast.comprehension], items: Any) -> Iterator[Frame]:
    clause, *rest = clauses
    for item in ranges.one_by_one(items):
        assign(frame, clause.target, item)
        if not all(known(frame, x, "a comprehension's `if`", "use tw.where") for x in clause.ifs):
            continue
        if rest:
            inner = tracked.looked_into(frame.build, evaluate(frame, rest[0].iter))
            yield from _clauses(frame, rest, inner)
        else:
            yield frame


def known(frame: Frame, node: ast.expr, what: str, remedy: str) -> bool:
    """The truth of a condition that must be known at compile time."""
    value = evaluate(frame, node)
    if isinstance(value, RunTimeValue):
        raise CompileError(
            f"{what} needs a compile-time condition, not {describe(value)}; {remedy}"
        )
    return tracked.truth(frame.build, value)
