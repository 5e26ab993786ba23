"""`**`, which is cheaper where the base or the exponent is known at compile time."""

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.language.autodiff import slopes
from tilewright.language.functions import constructors, elementwise
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile

_F32 = np.finfo(np.float32)
_LEAST_NORMAL, _LARGEST = float(_F32.smallest_normal), float(_F32.max)
_MOST_FACTORS = 64  # each product rounds, so a higher power takes a logarithm
_BEYOND_F32 = 256  # 2 to this power overflows, and to its negative vanishes


def power(base: Any, given: Any) -> Tile:
    exponent = dtypes.as_number(given)
    if exponent is None and 0 < (number := dtypes.as_number(base) or 0) < math.inf:
        [tile] = conversion.unify([given], Kind.FLOAT)
        result = _of_number(number, conversion.widen(tile))
        return slopes.with_slopes(result, [tile], lambda y, _: [y * math.log(number)]).astype(
            tile.dtype
        )
    if exponent in (0.5, -0.5):
        return elementwise.sqrt(base) if exponent == 0.5 else elementwise.rsqrt(base)
    stays_integer = not isinstance(exponent, float) and (exponent is None or exponent >= 0)
    if exponent is None or not abs(exponent) <= _MOST_FACTORS or exponent % 1:
        if stays_integer and conversion.common_dtype([base, given]).kind < Kind.FLOAT:
            return _of_integers(*conversion.unify([base, given], Kind.INTEGER))
        return elementwise.in_f32("math.powf", base, given)
    [tile] = conversion.unify([base], Kind.INTEGER if stays_integer else Kind.FLOAT)
    if exponent == 0:
        return constructors.full(tile.shape, 1, tile.dtype)
    if exponent in (1, 2) or tile.dtype.kind is Kind.INTEGER:
        return _by_squaring(tile, int(exponent))
    # In 16 bits, each step would round, and could overflow where the result does not.
    build = _by_squaring if exponent > 0 else _inverse_power
    return build(conversion.widen(tile), abs(int(exponent))).astype(tile.dtype)


def _of_integers(base: Tile, exponent: Tile) -> Tile:
    """It wraps, as in NumPy. With a negative exponent it rounds towards zero, as in PyTorch."""
    result, square = elementwise.where((exponent & 1) != 0, base, 1), base
    for bit in range(1, base.dtype.bits):
        square *= square
        result *= elementwise.where((exponent >> bit & 1) != 0, square, 1)
    return elementwise.where((exponent < 0) & (abs(base) != 1), 0, result)


def _by_squaring(base: Tile, exponent: int) -> Tile:
    if exponent == 1:
        return base
    root = _by_squaring(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _inverse_power(base: Tile, exponent: int) -> Tile:
    """Near the ends of the range it divides twice, since only the result need be in range."""
    if exponent == 1:
        return 1 / base
    root = _by_squaring(base, exponent // 2)
    rest = root * base if exponent % 2 else root
    whole = root * rest
    is_usual = (abs(whole) >= _LEAST_NORMAL) & (abs(whole) <= 1 / _LEAST_NORMAL)
    return elementwise.where(is_usual, 1 / whole, 1 / root / rest)


def _of_number(base: float, exponent: Tile) -> Tile:
    """Good to a few units in the last place, and exact at whole powers that f32 holds."""
    if base == 1:
        return constructors.full(exponent.shape, 1.0, dtypes.f32)
    if base in (2, 0.5):
        return elementwise.exp2(exponent if base == 2 else -exponent)
    log = math.log2(base)
    high = float(np.float32(log))
    product = exponent * high
    lost = elementwise.fma(exponent, log - high, elementwise.fma(exponent, high, -product))
    lost = elementwise.where(abs(product) < _BEYOND_F32, lost, 0.0)
    result = elementwise.exp2(product) * elementwise.fma(lost, math.log(2), 1.0)
    for n, exact in _exact_powers(base):
        result = elementwise.where(exponent == n, exact, result)
    return result


def _exact_powers(base: float) -> list[tuple[int, float]]:
    """At most 15, since the odd part of the base soon outgrows a mantissa."""
    if math.frexp(base)[0] == 0.5:  # `exp2` is exact on whole numbers
        return []
    powers = ((n, Fraction(base) ** n) for n in itertools.count(1))
    held = itertools.takewhile(lambda x: _is_f32(x[1]), powers)
    return [(n, float(value)) for n, value in held]


def _is_f32(value: Fraction) -> bool:
    return value <= _LARGEST and float(np.float32(float(value))) == value
