"""Cuts exponentials into pieces that a schedule can place apart."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import position_of, set_position


@dataclass(frozen=True)
class CutExponentials(Pass):
    """Separate each `shifted_exp2` into its exponent and its `exp2`.

    The exponent needs a branch, which must stay out of a dot's phase, and it frees the
    registers of its source for the next dot.

    With `fp8_only`, it cuts just those beside an fp8 dot. ptxas can spill for the others.

        shifted_exp2 %s, %m, %c   ->   exp2(exponent %s, %m, %c)
    """

    name = "cut-exponentials"
    accepts = (Level.PORTABLE,)

    fp8_only: bool = False

    def run(self, function: ir.Operation) -> None:
        for op in list(filter(ops.shifted_exp2.matches, inspect.walk(function))):
            if self.fp8_only and not _has_fp8_dot(op.block):
                continue
            with rewrite.before(op):
                exponent = Expr(ops.exponent(*op.operands, bias=attributes.get(op, "bias")))
                result = exponent.apply("math.exp2").value
            set_position(result.owner, position_of(op))
            rewrite.replace(op, [result])


def _has_fp8_dot(block: ir.Block) -> bool:
    return any(types.is_fp8(dot.operands[0].type) for dot in dot_flow.dots_in(block))
