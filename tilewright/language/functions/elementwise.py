"""`tw`'s elementwise functions. Each also stands for NumPy's and PyTorch's function of its name."""

from typing import Any

from tilewright.language.values import arithmetic, conversion, dtypes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile

__all__ = [
    "abs", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "fma", "log", "log1p", "log2",
    "maximum", "minimum", "round", "rsqrt", "sigmoid", "sin", "sqrt", "tanh", "where",
]  # fmt: skip


def where(condition: Any, a: Any, b: Any) -> Tile:
    """`a` where the condition holds and `b` elsewhere. Both are always computed."""
    mask = conversion.convert(condition, dtypes.boolean)
    return conversion.apply("arith.select", [mask, *conversion.unify([a, b])])


def maximum(a: Any, b: Any) -> Tile:
    """The larger of each pair, or NaN if either is."""
    if arithmetic.is_unsigned(a, b):
        return where(arithmetic.binary(">", a, b), a, b)
    return arithmetic.by_kind("arith.maxsi", "arith.maximumf", a, b)


def minimum(a: Any, b: Any) -> Tile:
    """The smaller of each pair, or NaN if either is."""
    if arithmetic.is_unsigned(a, b):
        return where(arithmetic.binary("<", a, b), a, b)
    return arithmetic.by_kind("arith.minsi", "arith.minimumf", a, b)


def abs(x: Any) -> Tile:
    """The magnitude of each element."""
    return x if arithmetic.is_unsigned(x) else arithmetic.by_kind("math.absi", "math.absf", x)


def in_f32(name: str, *values: Any) -> Tile:
    operands = conversion.unify(values, Kind.FLOAT)
    result = conversion.apply(name, [conversion.widen(x) for x in operands])
    return result.astype(operands[0].dtype)


def fma(a: Any, b: Any, c: Any) -> Tile:
    """`a * b + c`, without rounding the product."""
    return in_f32("math.fma", a, b, c)


def exp(x: Any) -> Tile:
    """e to the power `x`."""
    return in_f32("math.exp", x)


def exp2(x: Any) -> Tile:
    """2 to the power `x`."""
    return in_f32("math.exp2", x)


def expm1(x: Any) -> Tile:
    """`exp(x) - 1`, accurate near 0."""
    return in_f32("math.expm1", x)


def log1p(x: Any) -> Tile:
    """`log(1 + x)`, accurate near 0."""
    return in_f32("math.log1p", x)


def log(x: Any) -> Tile:
    """The natural logarithm."""
    return in_f32("math.log", x)


def log2(x: Any) -> Tile:
    """The logarithm to base 2."""
    return in_f32("math.log2", x)


def sqrt(x: Any) -> Tile:
    """The square root."""
    return in_f32("math.sqrt", x)


def rsqrt(x: Any) -> Tile:
    """`1 / sqrt(x)`."""
    return in_f32("math.rsqrt", x)


def tanh(x: Any) -> Tile:
    """The hyperbolic tangent."""
    return in_f32("math.tanh", x)


def sin(x: Any) -> Tile:
    """The sine of `x` radians, with a relative error below 2e-7 for every finite f32."""
    return in_f32("math.sin", x)


def cos(x: Any) -> Tile:
    """The cosine, as accurate as `sin`."""
    return in_f32("math.cos", x)


def erf(x: Any) -> Tile:
    """The error function."""
    return in_f32("math.erf", x)


def sigmoid(x: Any) -> Tile:
    """`1 / (1 + exp(-x))`."""
    [x] = conversion.unify([x], Kind.FLOAT)
    return (1 / (1 + exp(-conversion.widen(x)))).astype(x.dtype)


def floor(x: Any) -> Tile:
    """Rounded down, in the same type."""
    return conversion.as_tile(x) if conversion.is_integer(x) else in_f32("math.floor", x)


def ceil(x: Any) -> Tile:
    """Rounded up, in the same type."""
    return conversion.as_tile(x) if conversion.is_integer(x) else in_f32("math.ceil", x)


def round(x: Any) -> Tile:
    """Rounded to nearest, ties to even, in the same type."""
    return conversion.as_tile(x) if conversion.is_integer(x) else in_f32("math.roundeven", x)
