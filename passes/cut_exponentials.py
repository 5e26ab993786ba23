"""Cuts exponentials into pieces that a schedule can place apart."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.dialect.definition import Level
from tilewright.dialect.expr import Expr
from tilewright.passes.base import Pass
from tilewright.passes.support import rewrite
from tilewright.passes.support.timetable import position_of, set_position


@dataclass(frozen=True)
class CutExponentials(Pass):
    """The exponent needs a branch, which must stay out of a product's phase, and it frees the
    registers of its source for the next product.

    shifted_exp2 %s, %m, %c   ->   exp2(exponent %s, %m, %c)
    """

    name = "cut-exponentials"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        for op in list(filter(ops.shifted_exp2.matches, inspect.walk(function))):
            with rewrite.before(op):
                exponent = Expr(
                    ops.exponent(*op.operands, to=op.result.type, bias=attributes.get(op, "bias"))
                )
                result = exponent.apply("math.exp2").value
            set_position(result.owner, position_of(op))
            rewrite.replace(op, [result])
