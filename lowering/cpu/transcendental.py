"""`exp2` and `log2` of f32, as polynomials that vectorise, good to 2 units in the last place."""

import math
from collections.abc import Callable

import numpy as np
from mlir.dialects import llvm

from tilewright.dialect import types
from tilewright.lowering.cpu import builder
from tilewright.lowering.cpu.builder import Num

_BIAS = 127
_FRACTION_BITS = 23
_LEAST_NORMAL = 2.0**-126
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding it leaves the nearest integer in the low bits
_ROOT_HALF = np.float32(math.sqrt(0.5))
_LOG2_E = 1 / math.log(2)

_AVX512_LANES = 16  # no other processor is given as many
_TO_NEAREST, _CURRENT_ROUNDING = 0, 4


def _fit(function: Callable, degree: int, low: float, high: float) -> list[float]:
    """The coefficients of a nearly best polynomial, highest first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


# The leading terms are left out of each fit, so that exp2(0) is 1 and log2(1) is 0 exactly.
_EXP2 = [*_fit(lambda f: np.expm1(f / _LOG2_E) / f, 5, -0.5, 0.5), 1.0]
_LOG2_BEYOND_LINEAR = [
    *_fit(lambda f: _LOG2_E * (np.log1p(f) - f) / f**2, 8, math.sqrt(0.5) - 1, math.sqrt(2) - 1),
    _LOG2_E - float(np.float32(_LOG2_E)),
]


def exp2(x: Num) -> Num:
    # Masked scores come here by the tile, and a product that underflows takes a slow trap.
    vanishes = x <= -150
    if x.lanes == _AVX512_LANES:
        fraction = _avx512("reduce", x, builder.constant(_TO_NEAREST, types.i32()))
        return _avx512("scalef", _polynomial(_EXP2, fraction), x - fraction).unless(vanishes, 0)
    x = x.unless(x > 128, 128).unless(vanishes, 0)
    shifted = x + _ROUNDER
    whole = shifted.bitcast(types.i32()) - x.like(_ROUNDER).bitcast(types.i32())
    mantissa = _polynomial(_EXP2, x - (shifted - _ROUNDER))
    # Two factors, since 2^whole itself may be subnormal or too large.
    half = whole >> 1
    return (mantissa * _power_of_two(half) * _power_of_two(whole - half)).unless(vanishes, 0)


def log2(x: Num) -> Num:
    subnormal = x < _LEAST_NORMAL
    bits = x.unless(subnormal, x * 2.0**_FRACTION_BITS).bitcast(types.i32())
    # x = 2^exponent * (1 + f), with 1 + f between the roots of a half and of two.
    exponent = (bits - int(_ROOT_HALF.view(np.int32))) >> _FRACTION_BITS
    f = (bits - (exponent << _FRACTION_BITS)).bitcast(types.f32()) - 1
    exponent = exponent.unless(subnormal, exponent - _FRACTION_BITS)
    result = f.multiply_add(_LOG2_E, f * _polynomial(_LOG2_BEYOND_LINEAR, f))
    result += exponent.apply("arith.sitofp", to=types.f32())
    return result.where(x < math.inf, x).unless(x < 0, math.nan).unless(x.equals(0), -math.inf)


def _polynomial(coefficients: list[float], x: Num) -> Num:
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.multiply_add(x, coefficient)
    return result


def _avx512(name: str, x: Num, other: Num) -> Num:
    """`reduce` takes a whole number off `x`, and `scalef` multiplies it by 2 to a power."""
    every_lane = builder.constant(-1, types.integer(_AVX512_LANES))
    rounding = builder.constant(_CURRENT_ROUNDING, types.i32())
    operands = [each.value for each in (x, other, x, every_lane, rounding)]
    intrinsic = f"llvm.x86.avx512.mask.{name}.ps.512"
    return Num(llvm.call_intrinsic(x.value.type, intrinsic, operands, [], []))


def _power_of_two(exponent: Num) -> Num:
    return ((exponent + _BIAS) << _FRACTION_BITS).bitcast(types.f32())
