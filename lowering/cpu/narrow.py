"""How each element type is held in registers and in memory.

A 16-bit float is held as the f32 of the same value, in registers and in scratch alike. It is
converted with integer arithmetic, because LLVM's own conversions call a library that the process
may not have. An 8-bit float is held as its byte, since the portable passes leave no arithmetic on
it.
"""

import numpy as np
from mlir import ir

from tilewright.dialect import types
from tilewright.lowering.cpu import builder
from tilewright.lowering.cpu.builder import Num

_SIGN = 0x8000_0000
_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_QUIET = 0x0040_0000

_F16_DROPPED = 13  # bits of an f32's fraction
_F16_REBIAS = (127 - 15) << 23
_F16_INFINITY = 0x7C00
_F16_LEAST_NORMAL = 0x0400
_F16_LEAST_NORMAL_AS_F32 = (_F16_LEAST_NORMAL << _F16_DROPPED) + _F16_REBIAS
_F16_TINIEST = 2.0**-24
_F16_OVERFLOW = 65520.0  # the least number that rounds to infinity


def register_type(type_: ir.Type) -> ir.Type:
    """What holds a scalar, or an element of a tile or a view, in registers."""
    if types.is_fp8(type_):
        return types.integer(8)
    return types.f32() if types.is_float(type_) else types.element_of(type_)


def constant(number: float, element: ir.Type) -> Num:
    if types.is_fp8(element):
        number = np.array(number, types.dtype_of(element)).view(np.int8).item()
    return builder.constant(number, register_type(element))


def memory_type(element: ir.Type) -> ir.Type:
    return element if element == types.f32() else types.integer(types.bits_of(element))


def from_memory(stored: Num, element: ir.Type) -> Num:
    match str(element):
        case "i1":
            return stored.differs(0)
        case "bf16":
            return (stored.resize(32) << 16).bitcast(types.f32())
        case "f16":
            return _widen_f16(stored.resize(32))
    return stored


def to_memory(number: Num, element: ir.Type) -> Num:
    """The inverse of `from_memory`, for a number that `element` holds exactly."""
    match str(element):
        case "i1":
            return number.apply("arith.extui", to=types.integer(8))
        case "bf16":
            return (number.bitcast(types.i32()) >> 16).resize(16)
        case "f16":
            return _narrow_f16(number).resize(16)
    return number


def rounded(number: Num, element: ir.Type) -> Num:
    """The nearest value of `element`, ties to even. NaN stays NaN."""
    match str(element):
        case "bf16":
            bits = number.bitcast(types.i32())
            nearest = bits + 0x7FFF + (bits >> 16 & 1)
            kept = nearest.unless(number.differs(number), bits | _QUIET)
            return (kept & 0xFFFF_0000).bitcast(types.f32())
        case "f16":
            return _round_f16(number)
    return number


def _widen_f16(half: Num) -> Num:
    magnitude = half & 0x7FFF
    shifted = magnitude << _F16_DROPPED
    subnormal = magnitude.apply("arith.sitofp", to=types.f32()) * _F16_TINIEST
    bits = (shifted + _F16_REBIAS).unless(magnitude >= _F16_INFINITY, shifted | _INFINITY)
    bits = bits.unless(magnitude < _F16_LEAST_NORMAL, subnormal.bitcast(types.i32()))
    return (bits | half & _SIGN).bitcast(types.f32())


def _narrow_f16(number: Num) -> Num:
    bits = number.bitcast(types.i32())
    magnitude = bits & _MAGNITUDE
    subnormal = number.apply("math.absf") * (1 / _F16_TINIEST)
    half = (magnitude - _F16_REBIAS) >> _F16_DROPPED
    half = half.unless(magnitude >= _INFINITY, magnitude >> _F16_DROPPED & 0x7FFF)
    half = half.unless(
        magnitude < _F16_LEAST_NORMAL_AS_F32, subnormal.apply("arith.fptosi", to=types.i32())
    )
    return half | bits >> 16 & 0x8000


def _round_f16(number: Num) -> Num:
    bits = number.bitcast(types.i32())
    magnitude = number.apply("math.absf")
    # Adding a power of two whose last place is the f16's makes the processor do the rounding.
    exponent = (bits & _INFINITY).max(_F16_LEAST_NORMAL_AS_F32)
    power = (exponent + (_F16_DROPPED << 23)).bitcast(types.f32())
    nearest = (magnitude + power - power).bitcast(types.i32())
    nearest = nearest.unless(magnitude >= _F16_OVERFLOW, _INFINITY)
    nearest = nearest.unless(number.differs(number), _INFINITY | _QUIET)
    return (nearest | bits & _SIGN).bitcast(types.f32())
