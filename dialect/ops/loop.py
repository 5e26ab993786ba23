"""The loop interface: the parts of an op with the trait `LOOP`, by name."""

from typing import Any

from mlir import ir

from tilewright.dialect.ops.definition import has
from tilewright.dialect.ops.traits import Trait

_BOUNDS = 3  # the operands before the initial values


def is_loop(op: Any) -> bool:
    return has(op, Trait.LOOP)


class Loop:
    """Entry `k` of `initial`, of `carried`, of the body's yield and of the op's results is one
    variable: before the loop, as an iteration starts, as it ends, and after the loop."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op

    @property
    def bounds(self) -> list[ir.Value]:
        """The counter's start, stop and step."""
        return list(self.op.operands)[:_BOUNDS]

    @property
    def initial(self) -> list[ir.Value]:
        return list(self.op.operands)[_BOUNDS:]

    @property
    def carried(self) -> list[ir.Value]:
        return list(self.op.regions[0].blocks[0].arguments)[1:]

    @staticmethod
    def operand_number(variable: int) -> int:
        """Which operand is this variable's initial value."""
        return _BOUNDS + variable
