"""Spells out narrow floats in integer arithmetic, where the target has no instruction for them."""

import math
from dataclasses import dataclass

import numpy as np
from mlir import ir

from tilewright.dialect import attributes, formats, inspect, ops, rewrite, targets, types
from tilewright.dialect.analysis.graphs import final_uses
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.formats import Minifloat
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass

_BIAS = 127  # of bf16 and of f32
_BF16_MANTISSA, _F32_MANTISSA = 7, 23
_BOTH_HALVES = 0x0001_0001


@dataclass(frozen=True)
class Decode(Pass):
    """Rewrite `dequantize`, and conversions of the fp8 types that the target does not have.

    A code's exponent and mantissa, put at the foot of a bf16's, are its value times a power of two,
    denormal codes included. So two codes are decoded at once, with no table and no branch.
    Where the target has a shorter way to bf16, `decode_pairs` stands for it.

        dequantize %data, %scales   ->   reinterpret (shifts and masks of %data) * 2^126 * scales
    """

    name = "decode"
    accepts = (Level.PORTABLE,)

    target: str = "cpu"

    def run(self, function: ir.Operation) -> None:
        target = targets.table_for(self.target)
        native = target.fp8 if target and target.converts_fp8 else ()
        for op in list(inspect.walk(function)):
            if ops.dequantize.matches(op) and target and _decodes_pairs(op, target):
                rewrite.rebuild(op, _in_pairs)
            elif ops.dequantize.matches(op):
                rewrite.rebuild(op, _dequantized, native, bool(target and target.multiplies_bf16))
            elif op.name in ("arith.extf", "arith.truncf"):
                sides = {str(types.element_of(x.type)) for x in (*op.operands, op.result)}
                if sides.intersection(formats.FP8).difference(native):
                    rewrite.rebuild(op, _converted)


def _converted(op: ir.Operation) -> list[ir.Value]:
    x, result = Expr(op.operands[0]), op.result.type
    return [(_narrowed(x, result) if types.is_fp8(result) else _to(_widened(x), result)).value]


def _decodes_pairs(op: ir.Operation, target: targets.Target) -> bool:
    """With no instruction for it, fp4 goes by way of FNUZ codes, which have no negative zero."""
    bits = formats.MX[attributes.get(op, "format")].bits
    if str(op.result.type.element_type) != "bf16" or not target.decodes_pairs(bits):
        return False
    users = {x.owner.name for x in final_uses(op.result, ops.transpose.matches)}
    return target.converts_mx or users == {ops.dot.name}


def _in_pairs(op: ir.Operation) -> list[ir.Value]:
    (codes, scales), name = op.operands, attributes.get(op, "format")
    rows, columns = op.result.type.shape
    pairs = types.tile((rows, columns // 2), types.i32())
    if formats.MX[name].bits == 8:
        codes = ops.reinterpret(codes, to=_of(pairs, "i16"))
    spread = _over_blocks(Expr(scales), formats.BLOCK // 2).value
    words = ops.decode_pairs(codes, spread, to=pairs, format=name)
    return [ops.reinterpret(words, to=op.result.type)]


def _dequantized(op: ir.Operation, native: tuple[str, ...], has_bf16: bool) -> list[ir.Value]:
    data, scales = map(Expr, op.operands)
    result, form = op.result.type, formats.MX[attributes.get(op, "format")]
    work = result if has_bf16 else _of(result, "f32")
    if form.bits == 8:
        name = next(name for name in formats.OCP if formats.FP8[name] == form)
        codes = _bitcast(data, name)
        values = _to(codes if name in native else _widened(codes), work)
    else:
        values = _to(_as_tiny_bf16(_pairs(data, form.bits), form), work)
        if str(work.element_type) == "bf16":
            spread, exponent = _over_blocks(scales).value, _BIAS - form.bias
            return [ops.apply_scales(values.value, spread, exponent=exponent)]
        values *= 2.0 ** (_BIAS - form.bias)
    return [_to(values * _factors(scales, work), result).value]


def _of(type_: ir.Type, element: str) -> ir.Type:
    return types.with_element(type_, ir.Type.parse(element))


def _to(x: Expr, model: ir.Type) -> Expr:
    """As the float type of `model`, which holds the values exactly or is bf16."""
    type_ = types.with_element(x.type, types.element_of(model))
    if type_ == x.type:
        return x
    widens = types.bits_of(type_) > types.bits_of(x.type)
    return x.apply("arith.extf" if widens else "arith.truncf", to=type_)


def _bitcast(x: Expr, element: str) -> Expr:
    return x.apply("arith.bitcast", to=_of(x.type, element))


def _unsigned(x: Expr) -> Expr:
    return x.apply("arith.extui", to=_of(x.type, "i32"))


def _reshaped(x: Expr, *shape: int) -> Expr:
    return Expr(ops.reshape(x.value, to=types.tile(shape, x.type.element_type)))


def _repeated(x: Expr, count: int) -> Expr:
    """With a third axis, along which nothing changes."""
    shape = (*x.type.shape, count)
    return Expr(ops.broadcast(x.value, to=types.tile(shape, x.type.element_type), dims=(0, 1)))


def _pairs(data: Expr, bits: int) -> Expr:
    """An i32 for each two codes, with one at the foot of each half and any bits above them."""
    if bits == 4:
        return _unsigned(data) * (1 + (1 << 16 - bits))
    rows, count = data.type.shape[0], data.type.shape[1] // 3
    triples, one = _reshaped(data, rows, count, 3), types.tile((rows, count, 1), types.integer(8))
    low, middle, high = (
        _unsigned(
            _reshaped(Expr(ops.slice_(triples.value, to=one, offsets=(0, 0, i))), rows, count)
        )
        for i in range(3)
    )
    four = _repeated(low | middle << 8 | high << 16, 2)
    two = _reshaped(four >> Expr(ops.iota(to=four.type, axis=2)) * (2 * bits), rows, 2 * count)
    return two & (1 << bits) - 1 | two >> bits << 16


def _as_tiny_bf16(pairs: Expr, form: Minifloat) -> Expr:
    """Each value times 2^(bias - 127)."""
    foot = _BF16_MANTISSA - form.mantissa_bits
    magnitudes = pairs << foot & ((1 << form.bits - 1) - 1 << foot) * _BOTH_HALVES
    signs = pairs << 16 - form.bits & (_BOTH_HALVES << 15) - (1 << 32)
    rows, count = pairs.type.shape
    halves = types.tile((rows, 2 * count), ir.BF16Type.get())
    return Expr(ops.reinterpret((magnitudes | signs).value, to=halves))


def _factors(scales: Expr, model: ir.Type) -> Expr:
    """Scale 0 is a denormal number, and 255 is an infinity until it is multiplied by 0."""
    bits = (_unsigned(scales) << _BF16_MANTISSA).maximum(1 << _BF16_MANTISSA - 1)
    factors = _to(_bitcast(bits.apply("arith.trunci", to=_of(bits.type, "i16")), "bf16"), model)
    return _over_blocks(factors.apply("math.fma", 0.0, factors))


def _over_blocks(x: Expr, size: int = formats.BLOCK) -> Expr:
    rows, blocks = x.type.shape
    if (same := inspect.constant_of(x.value)) is not None:  # which fits any layout
        return Expr(constant(same, types.tile((rows, blocks * size), x.type.element_type)))
    return _reshaped(_repeated(x, size), rows, blocks * size)


def _widened(x: Expr) -> Expr:
    """fp8 to f32."""
    name = str(types.element_of(x.type))
    form, code = formats.FP8[name], _unsigned(_bitcast(x, "i8"))
    magnitude, nan = code & 0x7F, math.nan
    bits = magnitude << _F32_MANTISSA - form.mantissa_bits | code >> 7 << 31
    value = _bitcast(bits, "f32") * 2.0 ** (_BIAS - form.bias)
    if name in formats.FNUZ:
        return code.equals(0x80).select(nan, value)
    beyond = _code_of(form.largest, name) + 1
    if beyond < 0x7F:  # an infinity, then NaNs
        value = magnitude.equals(beyond).select(value * math.inf, value)
    return (magnitude > min(beyond, 0x7E)).select(nan, value)


def _narrowed(x: Expr, result: ir.Type) -> Expr:
    """f32 to fp8, by an addition that rounds where the code's last bit is."""
    name = str(types.element_of(result))
    form, dropped = formats.FP8[name], _F32_MANTISSA - formats.FP8[name].mantissa_bits
    magnitude = x.apply("math.absf").minimum(form.largest)
    least = _BIAS + 1 - form.bias
    exponent = (_bitcast(magnitude, "i32") >> _F32_MANTISSA).maximum(least)
    addend = exponent + dropped << _F32_MANTISSA
    steps = _bitcast(magnitude + _bitcast(addend, "f32"), "i32") - addend
    code, sign = (exponent - least << form.mantissa_bits) + steps, _bitcast(x, "i32") >> 31 << 7
    signed = code.equals(0).select(0, code | sign) if name in formats.FNUZ else code | sign
    code = x.differs(x).select(_code_of(math.nan, name), signed)
    return _bitcast(code.apply("arith.trunci", to=_of(x.type, "i8")), name)


def _code_of(number: float, name: str) -> int:
    return int(np.array(number, types.DTYPES[name]).view(np.uint8))
