"""`//` and `%` of floats, with NumPy's results bit for bit.

A quotient that is rounded cannot give the remainder, so that comes from the integer mantissas.
"""

import math
from typing import Any

from tilewright.language.autodiff import slopes
from tilewright.language.functions import bitcasts, elementwise
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import Tile

_FRACTION_BITS = 23
_SIGN = -(2**31)
_TINY = 2.0**-64


def modulo(a: Any, b: Any) -> Tile:
    x, y, dtype = _operands(a, b)
    rest = _truncated_remainder(x, y)
    rest = _with_sign_of(y, elementwise.where(_is_past(rest, y), rest + y, rest))
    return slopes.with_slopes(rest, [x, y], slopes_of_remainder).astype(dtype)


def slopes_of_remainder(rest: Tile, a: Tile, b: Tile) -> list[Any]:
    return [1, elementwise.round((rest - a) / b)]


def floor_divide(a: Any, b: Any) -> Tile:
    x, y, dtype = _operands(a, b)
    rest = _truncated_remainder(x, y)
    near = _nearest_quotient(x - rest, y)
    near = elementwise.where(_is_past(rest, y), near - 1, near)
    whole = elementwise.floor(near)
    whole = elementwise.where(near - whole > 0.5, whole + 1, whole)
    plain = x / y
    return slopes.detached(elementwise.where(y == 0, plain, _with_sign_of(plain, whole))).astype(
        dtype
    )


def _operands(a: Any, b: Any) -> tuple[Tile, Tile, dtypes.DType]:
    x, y = conversion.unify([a, b], Kind.FLOAT)
    return conversion.widen(x), conversion.widen(y), x.dtype


def _is_past(rest: Tile, y: Tile) -> Tile:
    """Whether the quotient that left this remainder was rounded up."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def _truncated_remainder(x: Tile, y: Tile) -> Tile:
    """C's `fmod`. With |x| = n * 2^(e + d) and |y| = m * 2^e, it is (n * 2^d mod m) * 2^e."""
    (n, high), (m, low) = _mantissa_and_exponent(x), _mantissa_and_exponent(y)
    m, d = elementwise.maximum(m, 1), elementwise.maximum(high - low, 0)
    inverse = 1 / m.astype(dtypes.f32)

    def reduced(a: Tile, b: Tile) -> Tile:
        """Congruent to `a * b`, and smaller than m. The products wrap, but not their difference."""
        guess = (a.astype(dtypes.f32) * b.astype(dtypes.f32) * inverse).astype(dtypes.i32)
        return conversion.apply("arith.remsi", conversion.unify([a * b - guess * m, m]))

    power = conversion.apply("arith.remui", conversion.unify([1 << (d >> 3), m]))
    for bit in (2, 1, 0):
        power = reduced(power, power << (d >> bit & 1))
    rest = reduced(n, power)
    rest = elementwise.where(rest < 0, rest + m, rest).astype(dtypes.f32)
    size = rest * 2.0**-_FRACTION_BITS * bitcasts.bitcast(low << _FRACTION_BITS, dtypes.f32)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    result = elementwise.where(abs(x) < abs(y), x, _with_sign_of(x, size))
    return elementwise.where(is_defined, result, math.nan)


def _mantissa_and_exponent(x: Tile) -> tuple[Tile, Tile]:
    """The exponent is biased, and 1 for a subnormal number."""
    bits = bitcasts.bitcast(x, dtypes.i32) & ~_SIGN
    exponent = elementwise.maximum(bits >> _FRACTION_BITS, 1)
    return bits - (exponent - 1 << _FRACTION_BITS), exponent


def _nearest_quotient(x: Tile, y: Tile) -> Tile:
    """`x / y`, which is 0 or about 1 or more, rounded correctly, as a GPU's division is not."""
    lift = elementwise.where(abs(y) < _TINY, 1 / _TINY, 1.0)  # or the errors below would underflow
    x, y = x * lift, y * lift

    def error(quotient: Tile) -> Tile:
        return elementwise.fma(-quotient, y, x)

    first = x / y
    second = first + error(first) / y
    step = elementwise.where((error(second) < 0) == (x < 0), 1, -1)
    neighbour = bitcasts.bitcast(bitcasts.bitcast(second, dtypes.i32) + step, dtypes.f32)
    best = elementwise.where(abs(error(neighbour)) < abs(error(second)), neighbour, second)
    return elementwise.where(abs(best) < math.inf, best, first)


def _with_sign_of(model: Tile, x: Tile) -> Tile:
    sign = bitcasts.bitcast(model, dtypes.i32) & _SIGN
    return bitcasts.bitcast(bitcasts.bitcast(abs(x), dtypes.i32) | sign, dtypes.f32)
