"""Rewrites dots of narrow types into ones that the target has."""

import math
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, formats, inspect, ops, rewrite, targets, types
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.placement import dot_plans

_JUST_BELOW_ONE = 1 - 2.0**-7  # by more than rounding to bf16 can make up
_TF32_CUT = 13  # bits of an f32's mantissa
_TF32_LARGEST = (2 - 2.0**-10) * 2.0**127


@dataclass(frozen=True)
class FitProducts(Pass):
    """Dequantize or widen the operands that no matrix instruction takes as they are.

    An instruction with a short accumulator gets a fresh one for each dot. A three-pass tf32
    dot becomes its three.

        scaled_dot %a, %b, %c, %s   ->   dot %a, (transpose (dequantize %b, %s)), %c
        dot %a, %b, %c: fp8         ->   %c + dot %a, %b, 0
    """

    name = "fit-products"
    accepts = (Level.PORTABLE,)

    target: str = "cpu"

    def run(self, function: ir.Operation) -> None:
        target = targets.table_for(self.target)
        for op in list(filter(ops.is_dot, inspect.walk(function))):
            rewrite.rebuild(op, _scaled if ops.scaled_dot.matches(op) else _plain, target)


def _plain(dot: ir.Operation, target: targets.Target | None) -> list[ir.Value] | None:
    a, b, accumulator = dot.operands
    if attributes.get(dot, "precision"):
        return _in_tf32(dot, target)
    if not types.is_fp8(a.type):
        return None
    if target and (element := str(a.type.element_type)) not in target.fp8:
        problem = f"{target.name} multiplies {' and '.join(target.fp8)}, not {element}"
        raise inspect.error_at(dot, f"{problem}; OCP and FNUZ codes differ, so convert with astype")
    if not (instruction := target and dot_plans.instruction_for(dot, target)):
        wide = (_converted(x, "arith.extf", "f16" if target else "f32") for x in (a, b))
        return [ops.dot(*wide, accumulator)]
    if instruction.sums_in_f32 or inspect.constant_of(accumulator) == 0:
        return None
    product = ops.dot(a, b, constant(0, accumulator.type))
    source = inspect.producer(accumulator)
    if source is not None and source.name == "arith.mulf":  # as the instruction would, round once
        return [Expr(source.operands[0]).apply("math.fma", source.operands[1], product).value]
    return [(Expr(accumulator) + product).value]


def _in_tf32(dot: ir.Operation, target: targets.Target | None) -> list[ir.Value] | None:
    """A target with no such instruction gives more than was asked for: the exact dot."""
    a, b, accumulator = dot.operands
    element = inspect.signature_of(dot)[0]
    if element != "tf32" or not target or not dot_plans.instruction_for(dot, target):
        return [ops.dot(a, b, accumulator)]
    if attributes.get(dot, "precision") == "tf32":
        return None

    def product(left: Expr, right: Expr, total: Expr) -> Expr:
        return Expr(ops.dot(left.value, right.value, total.value, precision="tf32"))

    (a_high, a_low), (b_high, b_low) = _split(Expr(a)), _split(Expr(b))
    small = product(a_high, b_low, product(a_low, b_high, Expr(constant(0, accumulator.type))))
    # Matrix units round their sums towards zero, so the running total stays out of them.
    return [(Expr(accumulator) + product(a_high, b_high, _finite_or(small, 0.0))).value]


def _split(x: Expr) -> tuple[Expr, Expr]:
    """The nearest finite tf32 value, and the rest."""
    bits = x.apply("arith.bitcast", to=types.with_element(x.type, types.i32()))
    size = x.apply("math.absf")
    nudged = (size < _TF32_LARGEST).select(bits + (1 << _TF32_CUT - 1), bits)
    high = (size < math.inf).select((nudged & -1 << _TF32_CUT).apply("arith.bitcast", to=x.type), x)
    return high, x - high


def _finite_or(x: Expr, other: float) -> Expr:
    """The product of the high parts alone decides where a result is infinite or NaN."""
    return (x.apply("math.absf") < math.inf).select(x, other)


def _scaled(op: ir.Operation, target: targets.Target | None) -> list[ir.Value] | None:
    if target and dot_plans.instruction_for(op, target):
        return None
    a, b, accumulator, *scales = op.operands
    terms = []
    for tile, format_ in zip((a, b), ops.formats_of(op)):
        if format_ is None:
            terms.append(_in_bf16(tile) if target else [_converted(tile, "arith.extf", "f32")])
            continue
        own = scales.pop(0)
        shape = tile.type.shape[0], own.type.shape[1] * formats.block_of(format_)
        decoded = types.tile(shape, ir.BF16Type.get() if target else types.f32())
        if format_ == formats.NVFP4:
            terms.append([_from_nvfp4(tile, own, decoded)])
        else:
            terms.append([ops.dequantize(tile, own, to=decoded, format=format_)])
    for first in terms[0]:
        for second in terms[1]:
            accumulator = ops.dot(first, ops.transpose(second, dims=(1, 0)), accumulator)
    return [accumulator]


def _from_nvfp4(data: ir.Value, scales: ir.Value, to: ir.Type) -> ir.Value:
    """bf16 holds a code times its scale exactly. `dequantize` takes only whole MX blocks."""
    (rows, blocks), byte = scales.type.shape, scales.type.element_type
    ones = constant(formats.SCALE_BIAS, types.tile((rows, to.shape[1] // formats.BLOCK), byte))
    codes = Expr(ops.dequantize(data, ones, to=to, format="mxfp4"))
    factors = _converted(_converted(scales, "arith.bitcast", "f8E4M3FN"), "arith.extf", "f32")
    if to.element_type != types.f32():
        factors = _converted(factors, "arith.truncf", "bf16")
    spread = types.tile((rows, blocks, formats.NVFP4_BLOCK), to.element_type)
    return (codes * ops.reshape(ops.broadcast(factors, to=spread, dims=(0, 1)), to=to)).value


def _in_bf16(tile: ir.Value) -> list[ir.Value]:
    """Terms whose sum is the tile. Scaled values need bf16's range, and f16 takes two of them.

    Both have the sign of their sum, and are 0 only if it is, so they agree times an infinity.
    """
    if str(tile.type.element_type) == "bf16":
        return [tile]
    whole = Expr(_converted(tile, "arith.extf", "f32"))
    high = _converted((whole * _JUST_BELOW_ONE).value, "arith.truncf", "bf16")
    rest = whole - _converted(high, "arith.extf", "f32")
    rest = rest.differs(rest).select(whole, rest)  # an infinity is in both terms
    return [high, _converted(rest.value, "arith.truncf", "bf16")]


def _converted(tile: ir.Value, name: str, element: str) -> ir.Value:
    return Expr(tile).apply(name, to=types.with_element(tile.type, ir.Type.parse(element))).value
