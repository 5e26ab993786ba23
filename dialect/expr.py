"""Builds `arith` and `math` ops with Python's operators, on scalars and on tiles alike."""

from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import ops, types


def constant(number: float, type_: ir.Type) -> ir.Value:
    """A scalar constant, broadcast if `type_` is a tile."""
    if types.is_tile(type_):
        return ops.broadcast(constant(number, type_.element_type), to=type_, dims=())
    if types.is_float(type_):
        value = ir.FloatAttr.get(type_, float(number))
    else:
        value = ir.IntegerAttr.get(type_, int(number))
    # Most of the ops that lowering builds are these, and `arith.constant` takes twice as long.
    return ir.Operation.create("arith.constant", [type_], [], {"value": value}).result


def value_of(x: "Expr | ir.Value | int") -> ir.Value:
    """The value behind an expression; a plain number becomes an i32."""
    if isinstance(x, int):
        return constant(x, types.i32())
    return x.value if isinstance(x, Expr) else x


def binary(integer: str, real: str = "", identity: int | None = None) -> Callable[..., Any]:
    def method(self: "Operators", other: Any) -> Any:
        if types.is_float(self.value.type):
            return self.apply(f"arith.{real}", other)
        if isinstance(other, int) and other == identity:
            return self
        return self.apply(f"arith.{integer}", other)

    return method


def _comparison(integer: str, real: str) -> Callable[..., Any]:
    def method(self: "Operators", other: Any) -> Any:
        operands = self.value, self.like(other).value
        if types.is_float(self.value.type):
            return type(self)(arith.cmpf(arith.CmpFPredicate[real], *operands))
        return type(self)(arith.cmpi(arith.CmpIPredicate[integer], *operands))

    return method


class Operators:
    """For a wrapper of an SSA value. `//` and `%` are unsigned, for indices; comparisons signed."""

    value: ir.Value

    def __init__(self, value: ir.Value) -> None:
        raise NotImplementedError

    def like(self, other: Any) -> Any:
        """`other`, wrapped to go beside this value."""
        raise NotImplementedError

    def apply(self, name: str, *others: Any, to: ir.Type | None = None) -> Any:
        raise NotImplementedError

    __add__ = binary("addi", "addf", 0)
    __sub__ = binary("subi", "subf", 0)
    __mul__ = binary("muli", "mulf", 1)
    __floordiv__ = binary("divui", identity=1)
    __mod__ = binary("remui")
    __and__ = binary("andi")
    __or__ = binary("ori", identity=0)
    __lshift__ = binary("shli", identity=0)
    __lt__ = _comparison("slt", "OLT")
    __le__ = _comparison("sle", "OLE")
    __gt__ = _comparison("sgt", "OGT")
    __ge__ = _comparison("sge", "OGE")
    equals = _comparison("eq", "OEQ")
    differs = _comparison("ne", "UNE")
    below = _comparison("ult", "OLT")  # unsigned, so `0 <= self < other`


class Expr(Operators):
    """A scalar or a tile. `>>` is unsigned."""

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

    __radd__, __rmul__ = Operators.__add__, Operators.__mul__
    __truediv__ = binary("", "divf")
    __xor__ = binary("xori", identity=0)
    __rshift__ = binary("shrui", identity=0)
    maximum = binary("maxsi", "maxnumf")
    minimum = binary("minsi", "minnumf")

    def __rsub__(self, other: Any) -> "Expr":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Expr":
        return self.like(other) / self
