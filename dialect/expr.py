"""Builds `arith` and `math` ops with Python's operators, on scalars and on tiles alike."""

from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import ops, types


def constant(number: float, type_: ir.Type) -> ir.Value:
    """A scalar constant, broadcast if `type_` is a tile."""
    element = types.element_of(type_)
    scalar = arith.constant(element, float(number) if types.is_float(element) else int(number))
    return ops.broadcast(scalar, to=type_, dims=()) if types.is_tile(type_) else scalar


def value_of(x: "Expr | ir.Value | int") -> ir.Value:
    """The value behind an expression; a plain number becomes an i32."""
    if isinstance(x, int):
        return constant(x, types.i32())
    return x.value if isinstance(x, Expr) else x


def _binary(integer: str, real: str = "", identity: int | None = None) -> Callable[..., "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        if types.is_float(self.type):
            return self.apply(f"arith.{real}", other)
        if isinstance(other, int) and other == identity:
            return self
        return self.apply(f"arith.{integer}", other)

    return method


def _comparison(integer: str, real: str) -> Callable[..., "Expr"]:
    def method(self: "Expr", other: Any) -> "Expr":
        operands = self.value, self.like(other).value
        if types.is_float(self.type):
            return Expr(arith.cmpf(arith.CmpFPredicate[real], *operands))
        return Expr(arith.cmpi(arith.CmpIPredicate[integer], *operands))

    return method


class Expr:
    """An SSA value. `//`, `%` and `>>` are unsigned, for indices; comparisons are signed."""

    __slots__ = ("type", "value")

    def __init__(self, value: "Expr | ir.Value | int") -> None:
        self.value = value_of(value)
        self.type = self.value.type

    def like(self, other: Any) -> "Expr":
        """`other` as an expression; a number takes this one's type."""
        return Expr(constant(other, self.type) if isinstance(other, int | float) else other)

    def apply(self, name: str, *others: Any, to: ir.Type | None = None) -> "Expr":
        operands = [self.value, *(self.like(other).value for other in others)]
        return Expr(ir.Operation.create(name, [to or self.type], operands).result)

    def select(self, then: Any, otherwise: Any) -> "Expr":
        """At least one side must be more than a number, unless both are i32."""
        model = Expr(otherwise if isinstance(then, int | float) else then)
        sides = model.like(then), model.like(otherwise)
        return self.apply("arith.select", *sides, to=model.type)

    __add__ = __radd__ = _binary("addi", "addf", 0)
    __sub__ = _binary("subi", "subf", 0)
    __mul__ = __rmul__ = _binary("muli", "mulf", 1)
    __truediv__ = _binary("", "divf")
    __floordiv__ = _binary("divui", identity=1)
    __mod__ = _binary("remui")
    __and__ = _binary("andi")
    __or__ = _binary("ori", identity=0)
    __xor__ = _binary("xori", identity=0)
    __lshift__ = _binary("shli", identity=0)
    __rshift__ = _binary("shrui", identity=0)
    maximum = _binary("maxsi", "maxnumf")
    minimum = _binary("minsi", "minnumf")
    __lt__ = _comparison("slt", "OLT")
    __le__ = _comparison("sle", "OLE")
    __gt__ = _comparison("sgt", "OGT")
    __ge__ = _comparison("sge", "OGE")
    equals = _comparison("eq", "OEQ")
    differs = _comparison("ne", "UNE")
    below = _comparison("ult", "OLT")

    def __rsub__(self, other: Any) -> "Expr":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Expr":
        return self.like(other) / self
