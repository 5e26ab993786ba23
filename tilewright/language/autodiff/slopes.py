"""The derivatives of elementwise ops, with PyTorch's choices where there is a corner."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.language import active
from tilewright.language.functions import elementwise
from tilewright.language.values import conversion, shapes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile

# From an op's result and operands in f32, its slope along each operand. A boolean is 1 or 0.
Rule = Callable[..., Sequence[Any]]

ALIAS = "alias"  # a step that is no op: its first operand again, with a rule for the others
FLAT = {"arith.cmpf", "arith.fptosi", "arith.sitofp", "arith.uitofp"}
FLAT |= {"math.ceil", "math.floor", "math.roundeven"}
_LN_2 = math.log(2)


def with_slopes(result: Tile, operands: Sequence[Any], rule: Rule) -> Tile:
    """For a function whose own ops would give it the wrong derivative."""
    if result.dtype.kind is not Kind.FLOAT:
        return result
    tiles = [result, *(conversion.convert(x, result.dtype) for x in operands)]
    handles, shape, axes = shapes.align(tiles)
    return Tile(active.builder().alias(ALIAS, handles, rule=rule), result.dtype, shape, axes)


def detached(x: Any) -> Tile:
    """The same value, through which no gradient flows."""
    return with_slopes(conversion.as_tile(x), [], lambda y: [])


def _of_power(y: Tile, base: Tile, exponent: Tile) -> list[Tile]:
    lower = elementwise.in_f32("math.powf", base, exponent - 1)
    return [
        elementwise.where(exponent == 0, 0.0, exponent * lower),
        elementwise.where((base == 0) & (exponent >= 0), 0.0, y * elementwise.log(base)),
    ]


def _of_extreme(y: Tile, a: Tile, b: Tile) -> list[Tile]:
    share = elementwise.where(a == b, 0.5, 1.0)
    return [elementwise.where(x == y, share, 0.0) for x in (a, b)]


RULES: dict[str, Rule] = {
    "arith.addf": lambda y, a, b: [1, 1],
    "arith.subf": lambda y, a, b: [1, -1],
    "arith.mulf": lambda y, a, b: [b, a],
    "arith.divf": lambda y, a, b: [1 / b, -y / b],
    "arith.negf": lambda y, x: [-1],
    "arith.extf": lambda y, x: [1],
    "arith.truncf": lambda y, x: [1],
    "arith.select": lambda y, condition, a, b: [None, condition, ~condition],
    "arith.maximumf": _of_extreme,
    "arith.minimumf": _of_extreme,
    "math.absf": lambda y, x: [elementwise.where(x == 0, 0.0, elementwise.where(x < 0, -1.0, 1.0))],
    "math.cos": lambda y, x: [-elementwise.sin(x)],
    "math.erf": lambda y, x: [2 / math.sqrt(math.pi) * elementwise.exp(-x * x)],
    "math.exp": lambda y, x: [y],
    "math.exp2": lambda y, x: [y * _LN_2],
    "math.expm1": lambda y, x: [elementwise.exp(x)],
    "math.fma": lambda y, a, b, c: [b, a, 1],
    "math.log": lambda y, x: [1 / x],
    "math.log1p": lambda y, x: [1 / (1 + x)],
    "math.log2": lambda y, x: [1 / _LN_2 / x],
    "math.powf": _of_power,
    "math.rsqrt": lambda y, x: [-0.5 * y / x],
    "math.sin": lambda y, x: [elementwise.cos(x)],
    "math.sqrt": lambda y, x: [0.5 / y],
    "math.tanh": lambda y, x: [1 - y * y],
}
