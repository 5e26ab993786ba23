"""Keeps an FMA of 16-bit floats in their type, where the target does two at a time."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, targets, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass


@dataclass(frozen=True)
class NarrowFmas(Pass):
    """Drop the conversions around such an FMA.

    The result is then rounded once, and not twice.

        truncf (fma (extf %a), (extf %b), (extf %c))   ->   fma %a, %b, %c
    """

    name = "narrow-fmas"
    accepts = (Level.PORTABLE,)

    target: str = "cpu"

    def run(self, function: ir.Operation) -> None:
        target = targets.table_for(self.target)
        if not (target and target.multiplies_bf16):
            return
        found = [x for x in inspect.walk(function) if x.name == "arith.truncf" and _can_narrow(x)]
        for op in found:
            rewrite.rebuild(op, _narrowed)
        if found:
            rewrite.remove_dead_code(function)


def _can_narrow(op: ir.Operation) -> bool:
    fma, result = inspect.producer(op.operands[0]), op.result.type
    if fma is None or fma.name != "math.fma" or types.bits_of(result) != 16:
        return False
    sources = map(_widening, fma.operands)
    element = types.element_of(result)
    return all(x is not None and types.element_of(x.operands[0].type) == element for x in sources)


def _widening(value: ir.Value) -> ir.Operation | None:
    op = inspect.producer(value)
    if op is not None and ops.broadcast.matches(op):
        return _widening(op.operands[0])
    return op if op is not None and op.name == "arith.extf" else None


def _narrowed(op: ir.Operation) -> list[ir.Value]:
    def narrow(value: ir.Value) -> ir.Value:
        source = inspect.Op(value.owner)
        if not ops.broadcast.matches(source):
            return source.operands[0]
        spread = rewrite.clone(source, narrow).result
        spread.set_type(types.with_element(spread.type, types.element_of(op.result.type)))
        return spread

    a, b, c = map(narrow, op.operands[0].owner.operands)
    return [Expr(a).apply("math.fma", b, c).value]
