"""Python's operators, by the names of their syntax nodes."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from tilewright.language.evaluator import introspection, tracked
from tilewright.language.evaluator.frame import Build
from tilewright.language.guards import opaque, varying
from tilewright.language.values.tile import Tile

# The names in `operator`; those of augmented assignment have an `i` in front.
_NAMES = {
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
    ast.UAdd: "pos",
    ast.USub: "neg",
    ast.Invert: "invert",
}
IN_PLACE = {vars(operator).get(f"i{name}") for name in _NAMES.values()}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
}


def name_of(op: ast.operator | ast.unaryop) -> str:
    return _NAMES[type(op)]


def of(op: ast.operator | ast.unaryop) -> Callable[..., Any]:
    return named(name_of(op))


def named(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")


def compare(build: Build, name: str, left: Any, right: Any) -> Any:
    if name in ("Is", "IsNot"):
        if left is not None and right is not None:
            varying.refuse_any([left, right])
            build.reads.objects.use([left, right])
        return introspection.is_same(left, right) == (name == "Is")
    if name not in ("In", "NotIn"):
        return tracked.operate(build, COMPARISONS[name], left, right)
    if introspection.is_searched_at_run_time(left, right):
        found = introspection.contains(tracked.looked_into(build, right), left)
    else:
        key = tracked.as_key_of(build, right, left)
        found = opaque.apply(build, operator.contains, [right, key])
    if name == "In":
        return found
    return ~found if isinstance(found, Tile) else not found
