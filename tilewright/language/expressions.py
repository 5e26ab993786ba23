"""Evaluates expressions. Operators are Python's own, which run-time values overload."""

import ast
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright import language
from tilewright.errors import CompileError
from tilewright.language import calls, control, loops, printing
from tilewright.language.frame import Frame, refuse
from tilewright.language.scope import Scope
from tilewright.language.tile import RunTimeValue, Tile, describe
from tilewright.language.view import View

# The names in `operator`; those of augmented assignment have an `i` in front.
BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}
_ATTRIBUTES = {
    Tile: (
        "shape",
        "dtype",
        "ndim",
        "T",
        "astype",
        "reshape",
        "abs",
        "to",
        "new_zeros",
        "new_ones",
    ),
    View: ("shape", "dtype", "ndim"),
}


def evaluate(frame: Frame, node: ast.expr) -> Any:
    with frame.at(node):
        return _evaluate(frame, node)


def condition(frame: Frame, node: ast.expr) -> Tile | bool:
    """An expression's truth. Here the operands of `and` and `or` need not share a type."""
    with frame.at(node):
        if isinstance(node, ast.BoolOp):
            return _short_circuit(frame, node.op, node.values, condition)
        return control.truth(_evaluate(frame, node))


def _evaluate(frame: Frame, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.scope.read(name)
        case ast.Attribute(owner, name):
            return _attribute(frame, evaluate(frame, owner), name)
        case ast.Subscript(owner, key):
            return evaluate(frame, owner)[evaluate(frame, key)]
        case ast.Slice(start, stop, step):
            return slice(*(part and evaluate(frame, part) for part in (start, stop, step)))
        case ast.BinOp(left, op, right):
            function = getattr(operator, f"__{BINARY[type(op)]}__")
            return function(evaluate(frame, left), evaluate(frame, right))
        case ast.UnaryOp(ast.Not(), operand):
            holds = condition(frame, operand)
            return ~holds if isinstance(holds, Tile) else not holds
        case ast.UnaryOp(op, operand):
            return _UNARY[type(op)](evaluate(frame, operand))
        case ast.BoolOp(op, operands):
            return _short_circuit(frame, op, operands, evaluate)
        case ast.Compare(left, ops, operands):
            return _compare(frame, evaluate(frame, left), ops, operands)
        case ast.IfExp(test, first, second):
            sides = (lambda: evaluate(frame, first), lambda: evaluate(frame, second))
            return control.choose(condition(frame, test), frame.scope, *sides)
        case ast.Call(function, arguments, keywords):
            callee, positional = evaluate(frame, function), _items(frame, arguments)
            return calls.call(frame.build, callee, positional, _keywords(frame, keywords))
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
            return iter([evaluate(inner, item) for inner in _comprehend(frame, clauses)])
        case ast.SetComp(item, clauses):
            return {evaluate(inner, item) for inner in _comprehend(frame, clauses)}
        case ast.DictComp(key, item, clauses):
            return {evaluate(x, key): evaluate(x, item) for x in _comprehend(frame, clauses)}
        case ast.JoinedStr(parts):
            return printing.joined([_evaluate(frame, part) for part in parts])
        case ast.FormattedValue(inner, conversion, specification):
            shown = _evaluate(frame, inner)
            if conversion in _CONVERSIONS and not isinstance(shown, Tile):  # `{x=}` implies `!r`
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
                evaluate(frame, owner)[evaluate(frame, key)] = value
            case ast.Tuple(targets) | ast.List(targets):
                _unpack(frame, targets, list(loops.unroll(value)))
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


def _attribute(frame: Frame, owner: Any, name: str) -> Any:
    known = _ATTRIBUTES.get(type(owner))
    if known is not None and name not in known:
        listed = ", ".join(f".{x}" for x in known)
        remedy = f", and tw.{name} is a function" if name in language.__all__ else ""
        raise CompileError(f"{owner} has no attribute `{name}`; it has {listed}{remedy}")
    if isinstance(member := getattr(type(owner), name, None), property) and member.fget:
        return calls.call(frame.build, member.fget, [owner], {})  # inlined, like a method
    return getattr(owner, name)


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
    return control.choose(control.truth(first), frame.scope, *sides[::order])


def _compare(frame: Frame, left: Any, ops: list[ast.cmpop], operands: list[ast.expr]) -> Any:
    right = evaluate(frame, operands[0])
    holds = _COMPARISONS[type(ops[0])](left, right)
    if len(ops) == 1:
        return holds
    if isinstance(holds, Tile):
        return holds & _compare(frame, right, ops[1:], operands[1:])
    return holds and _compare(frame, right, ops[1:], operands[1:])


def _items(frame: Frame, nodes: list[ast.expr]) -> list[Any]:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += loops.unroll(evaluate(frame, node.value))
        else:
            items.append(evaluate(frame, node))
    return items


def _keywords(frame: Frame, nodes: list[ast.keyword]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for node in nodes:
        value = evaluate(frame, node.value)
        more = {**value} if node.arg is None else {node.arg: value}
        if repeated := keywords.keys() & more.keys():
            raise CompileError(f"the argument `{min(repeated)}` is given twice")
        keywords |= more
    return keywords


def _dictionary(
    frame: Frame, keys: list[ast.expr | None], values: list[ast.expr]
) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key, value in zip(keys, values):
        if key is None:
            entries.update(evaluate(frame, value))
        else:
            entries.update({evaluate(frame, key): evaluate(frame, value)})
    return entries


def _comprehend(frame: Frame, clauses: list[ast.comprehension]) -> Iterator[Frame]:
    """The comprehension's frame, once for each item, with its targets assigned."""
    return _clauses(dataclasses.replace(frame, scope=Scope(frame.scope)), clauses)


def _clauses(frame: Frame, clauses: list[ast.comprehension]) -> Iterator[Frame]:
    if not clauses:
        yield frame
        return
    for item in loops.unroll(evaluate(frame, clauses[0].iter)):
        assign(frame, clauses[0].target, item)
        if all(
            known(frame, test, "a comprehension's `if`", "use tw.where") for test in clauses[0].ifs
        ):
            yield from _clauses(frame, clauses[1:])


def known(frame: Frame, node: ast.expr, what: str, remedy: str) -> bool:
    """The truth of a condition that must be known at compile time."""
    value = evaluate(frame, node)
    if isinstance(value, RunTimeValue):
        raise CompileError(
            f"{what} needs a compile-time condition, not {describe(value)}; {remedy}"
        )
    return bool(value)
