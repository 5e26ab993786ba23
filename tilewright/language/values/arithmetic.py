"""Python's operators on run-time values."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.functions import elementwise
from tilewright.language.guards.varying import Varying
from tilewright.language.values import conversion, dtypes, float_division, powers, rows
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile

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
_TO_UNSIGNED = 4  # from the number of a signed ordering


def binary(symbol: str, a: Any, b: Any) -> Tile:
    return rows.mapped(_binary, symbol, a, b)


def _binary(symbol: str, a: Any, b: Any) -> Tile:
    if symbol in _ARITHMETIC:
        return by_kind(*_ARITHMETIC[symbol], a, b)
    if symbol in _PREDICATES:
        return _compare(symbol, a, b)
    if symbol in _BITWISE:
        return conversion.apply(_BITWISE[symbol], integers(symbol, [a, b], Kind.BOOLEAN))
    if symbol in _SHIFTS:
        return _shift(symbol, a, b)
    return {"/": _divide, "//": _floor_divide, "%": _modulo, "**": powers.power}[symbol](a, b)


def by_kind(for_integers: str, for_floats: str, *values: Any) -> Tile:
    operands = conversion.unify(values, Kind.INTEGER)
    is_float = operands[0].dtype.kind is Kind.FLOAT
    return conversion.apply(for_floats if is_float else for_integers, operands)


def integers(what: str, values: list[Any], at_least: Kind = Kind.INTEGER) -> list[Tile]:
    if (dtype := conversion.common_dtype(values)).kind is Kind.FLOAT:
        remedy = "convert with .astype, or take the bits with tw.bitcast"
        if what in ("&", "|"):
            remedy = f"to join comparisons, put each in parentheses: `(a < b) {what} (c < d)`"
        raise CompileError(f"`{what}` takes integers, not {dtype}; {remedy}")
    return conversion.unify(values, at_least)


def division_operands(what: str, a: Any, b: Any) -> list[Tile]:
    if not isinstance(b, Tile) and conversion.as_operand(b) == 0:
        raise CompileError(f"`{what}` divides an integer by zero")
    return integers(what, [a, b])


def negate(value: Any) -> Tile:
    [tile] = conversion.unify([value], Kind.INTEGER)
    return conversion.apply("arith.negf", [tile]) if _is_float(tile) else 0 - tile


def invert(value: Any) -> Tile:
    [tile] = integers("~", [value], Kind.BOOLEAN)
    return tile ^ {dtypes.boolean: True, dtypes.u32: 2**32 - 1}.get(tile.dtype, -1)


def is_unsigned(*values: Any) -> bool:
    return conversion.common_dtype(values) == dtypes.u32


def _is_float(*values: Any) -> bool:
    return conversion.common_dtype(values).kind is Kind.FLOAT


def _compare(symbol: str, a: Any, b: Any) -> Tile:
    # Passes recognise `x % c == 0` in its plain form, without the correction of the sign.
    if symbol in ("==", "!=") and isinstance(a, Tile) and a.same_zeros is not None:
        a = a.same_zeros if type(b) is not Varying and dtypes.as_number(b) == 0 else a
    is_float = _is_float(a, b)
    predicate = _PREDICATES[symbol][is_float]
    if is_unsigned(a, b) and symbol not in ("==", "!="):
        predicate += _TO_UNSIGNED
    return conversion.apply(
        "arith.cmpf" if is_float else "arith.cmpi",
        conversion.unify([a, b], Kind.INTEGER),
        dtypes.boolean,
        predicate=predicate,
    )


def _shift(symbol: str, a: Any, b: Any) -> Tile:
    operands = integers(symbol, [a, b])
    dtype = operands[0].dtype
    if not isinstance(b, Tile) and not 0 <= b < dtype.bits:
        remedy = "; widen it first with .astype(tw.i64)" * (0 < b < 64)
        raise CompileError(
            f"a shift of {dtype} must be by 0 to {dtype.bits - 1} bits, not {b}{remedy}"
        )
    is_logical = symbol == ">>" and dtype == dtypes.u32
    return conversion.apply("arith.shrui" if is_logical else _SHIFTS[symbol], operands)


def _divide(a: Any, b: Any) -> Tile:
    return conversion.apply("arith.divf", conversion.unify([a, b], Kind.FLOAT))


def _floor_divide(a: Any, b: Any) -> Tile:
    if _is_float(a, b):
        return float_division.floor_divide(a, b)
    name = "arith.divui" if is_unsigned(a, b) else "arith.floordivsi"
    return conversion.apply(name, division_operands("//", a, b))


def _modulo(a: Any, b: Any) -> Tile:
    if _is_float(a, b):
        return float_division.modulo(a, b)
    x, y = division_operands("%", a, b)
    if x.dtype == dtypes.u32:
        return conversion.apply("arith.remui", [x, y])
    # This remainder has the sign of the dividend, and Python's that of the divisor.
    remainder = conversion.apply("arith.remsi", [x, y])
    if isinstance(b, Tile):
        wrong_sign = (remainder != 0) & ((remainder ^ y) < 0)
    else:
        wrong_sign = remainder < 0 if b > 0 else remainder > 0
    result = elementwise.where(wrong_sign, remainder + y, remainder)
    result.same_zeros = remainder
    return result
