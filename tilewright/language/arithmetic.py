"""Python's operators on run-time values."""

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import conversion, dtypes, functions, limits
from tilewright.language.dtypes import Kind
from tilewright.language.tile import Tile, describe

# For integers, then for floats.
_ARITHMETIC = {
    "+": ("arith.addi", "arith.addf"),
    "-": ("arith.subi", "arith.subf"),
    "*": ("arith.muli", "arith.mulf"),
}
_BITWISE = {"&": "arith.andi", "|": "arith.ori", "^": "arith.xori"}
_SHIFTS = {"<<": "arith.shli", ">>": "arith.shrsi"}
# arith's numbers for the signed and for the ordered predicates; only != is true of NaN.
_PREDICATES = {"==": (0, 1), "!=": (1, 13), "<": (2, 4), "<=": (3, 5), ">": (4, 2), ">=": (5, 3)}


def binary(symbol: str, a: Any, b: Any) -> Tile:
    if symbol in _ARITHMETIC:
        return by_kind(*_ARITHMETIC[symbol], a, b)
    if symbol in _PREDICATES:
        return _compare(symbol, a, b)
    if symbol in _BITWISE:
        return conversion.apply(_BITWISE[symbol], integers(symbol, [a, b], Kind.BOOLEAN))
    if symbol in _SHIFTS:
        return _shift(symbol, a, b)
    return {"/": _divide, "//": _floor_divide, "%": _modulo, "**": _power}[symbol](a, b)


def by_kind(for_integers: str, for_floats: str, *values: Any) -> Tile:
    operands = conversion.unify(values, Kind.INTEGER)
    is_float = operands[0].dtype.kind is Kind.FLOAT
    return conversion.apply(for_floats if is_float else for_integers, operands)


def integers(what: str, values: list[Any], at_least: Kind = Kind.INTEGER) -> list[Tile]:
    if (dtype := conversion.common_dtype(values)).kind is Kind.FLOAT:
        raise CompileError(f"`{what}` takes integers, not {dtype}; convert with .astype")
    return conversion.unify(values, at_least)


def division_operands(what: str, a: Any, b: Any) -> list[Tile]:
    if dtypes.as_number(b) == 0:
        raise CompileError(f"`{what}` divides an integer by zero")
    return integers(what, [a, b])


def negate(value: Any) -> Tile:
    [tile] = conversion.unify([value], Kind.INTEGER)
    return conversion.apply("arith.negf", [tile]) if _is_float(tile) else 0 - tile


def invert(value: Any) -> Tile:
    [tile] = integers("~", [value], Kind.BOOLEAN)
    return tile ^ (True if tile.dtype == dtypes.boolean else -1)


def _is_float(*values: Any) -> bool:
    return conversion.common_dtype(values).kind is Kind.FLOAT


def _compare(symbol: str, a: Any, b: Any) -> Tile:
    # Passes recognise `x % c == 0` in its plain form, without the correction of the sign.
    if symbol in ("==", "!=") and isinstance(a, Tile) and dtypes.as_number(b) == 0:
        a = a if a.same_zeros is None else a.same_zeros
    is_float = _is_float(a, b)
    return conversion.apply(
        "arith.cmpf" if is_float else "arith.cmpi",
        conversion.unify([a, b], Kind.INTEGER),
        dtypes.boolean,
        predicate=_PREDICATES[symbol][is_float],
    )


def _shift(symbol: str, a: Any, b: Any) -> Tile:
    operands = integers(symbol, [a, b])
    dtype = operands[0].dtype
    if not isinstance(b, Tile) and not 0 <= b < dtype.bits:
        raise CompileError(f"a shift of {dtype} must be by 0 to {dtype.bits - 1} bits, not {b}")
    return conversion.apply(_SHIFTS[symbol], operands)


def _divide(a: Any, b: Any) -> Tile:
    return conversion.apply("arith.divf", conversion.unify([a, b], Kind.FLOAT))


def _float_divmod(a: Any, b: Any) -> tuple[Tile, Tile]:
    dtype = conversion.common_dtype([a, b], Kind.FLOAT)
    x, y = map(conversion.widen, conversion.unify([a, b], Kind.FLOAT))
    quotient = functions.floor(x / y)
    remainder = functions.fma(-quotient, y, x)
    # The division may have rounded up to a whole number, or, on a GPU, fallen just short of one.
    over = (remainder != 0) & ((remainder < 0) != (y < 0))
    short = abs(remainder) >= abs(y)
    where = functions.where
    return (
        where(over, quotient - 1, where(short, quotient + 1, quotient)).astype(dtype),
        where(over, remainder + y, where(short, remainder - y, remainder)).astype(dtype),
    )


def _floor_divide(a: Any, b: Any) -> Tile:
    if _is_float(a, b):
        return _float_divmod(a, b)[0]
    return conversion.apply("arith.floordivsi", division_operands("//", a, b))


def _modulo(a: Any, b: Any) -> Tile:
    if _is_float(a, b):
        return _float_divmod(a, b)[1]
    x, y = division_operands("%", a, b)
    # This remainder has the sign of the dividend, and Python's that of the divisor.
    remainder = conversion.apply("arith.remsi", [x, y])
    if isinstance(b, Tile):
        wrong_sign = (remainder != 0) & ((remainder ^ y) < 0)
    else:
        wrong_sign = remainder < 0 if b > 0 else remainder > 0
    result = functions.where(wrong_sign, remainder + y, remainder)
    result.same_zeros = remainder
    return result


def _power(base: Any, given: Any) -> Tile:
    exponent = dtypes.as_number(given)
    if exponent is None and 0 < (number := dtypes.as_number(base) or 0) < math.inf:
        [power] = conversion.unify([given], Kind.FLOAT)
        return functions.exp2(conversion.widen(power) * math.log2(number)).astype(power.dtype)
    if exponent in (0.5, -0.5):
        return functions.sqrt(base) if exponent == 0.5 else functions.rsqrt(base)
    if exponent is None or not abs(exponent) <= limits.EXPONENT or exponent % 1:
        raise CompileError(
            f"the exponent of `**` must be 0.5, -0.5 or a compile-time whole number of size at "
            f"most {limits.EXPONENT}, not {describe(given)}; use tw.exp2(y * tw.log2(x))"
        )
    stays_integer = exponent >= 0 and not isinstance(exponent, float)
    [tile] = conversion.unify([base], Kind.INTEGER if stays_integer else Kind.FLOAT)
    if exponent == 0:
        return functions.full(tile.shape, 1, tile.dtype)
    result = _by_squaring(tile, abs(int(exponent)))
    return result if exponent > 0 else 1 / result


def _by_squaring(base: Tile, exponent: int) -> Tile:
    if exponent == 1:
        return base
    root = _by_squaring(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root
