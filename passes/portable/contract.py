"""Contracts a multiply and an add into one FMA, where nothing can need the product's rounding."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis import rounding
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import position_of


@dataclass(frozen=True)
class Contract(Pass):
    """Fuse `a * b + c`, `a * b - c` and `c - a * b` on f32 tiles, alike for every target.

    A fused product is not rounded, so it no longer cancels a rounded copy of itself. It stays apart
    - if the program has another use for it, or computes it twice;
    - if `c` is a product of the same kind, as in `a * b - c * d`;
    - if the sum's last bit is amplified, as by `exp`, unless it only adds to a loop's running sum;
    - if `c` is a dot or a reduction, which later passes join with the product in other ways.

    It runs before the passes that write exact sequences of their own.

        %p = mulf %a, %b; subf %c, %p   ->   fma (negf %a), %b, %c
    """

    name = "contract"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        sums = [(op, side) for op in everything for side in (0, 1) if _can_fuse(op, side)]
        if not sums:
            return
        amplified, products, chosen = rounding.amplified(everything), _Products(everything), {}
        for op, side in sums:
            product, addend = op.operands[side], op.operands[1 - side]
            is_safe = op.result not in amplified or _is_running_sum(op, addend)
            if is_safe and products.stands_alone(product, addend):
                chosen[op] = side
        for op, side in chosen.items():
            product = op.operands[side].owner
            rewrite.rebuild(op, _fused, side)
            product.erase()


def _can_fuse(op: ir.Operation, side: int) -> bool:
    if op.name not in ("arith.addf", "arith.subf") or not types.is_tile(op.result.type):
        return False
    product, addend = (inspect.producer(op.operands[i]) for i in (side, 1 - side))
    if product is None or product.name != "arith.mulf" or product.block != op.block:
        return False
    terms = addend, *map(inspect.producer, product.operands)
    if ops.is_dot(addend) or any(map(ops.reduce.matches, terms)):
        return False
    is_parted = position_of(product) != position_of(op)  # by a hand schedule
    return op.result.type.element_type == types.f32() and not is_parted


def _is_running_sum(op: ir.Operation, addend: ir.Value) -> bool:
    """Whether the op only adds to a variable of its loop."""
    uses = list(op.result.uses)
    return len(uses) == 1 and ops.is_loop(op.parent) and addend in rewrite.passed_to(uses[0])


def _fused(op: ir.Operation, side: int) -> list[ir.Value]:
    (a, b), c = map(Expr, op.operands[side].owner.operands), Expr(op.operands[1 - side])
    if op.name == "arith.subf" and side == 0:
        c = c.apply("arith.negf")
    elif op.name == "arith.subf":
        b = b.apply("arith.negf")
    return [a.apply("math.fma", b, c).value]


def _bare(value: ir.Value) -> ir.Value:
    """Without the broadcasts and negations around it."""
    while (op := inspect.producer(value)) is not None and (
        ops.broadcast.matches(op) or op.name == "arith.negf"
    ):
        value = op.operands[0]
    return value


class _Products:
    """Numbers values so that those computed alike, up to sign and shape, share a number."""

    def __init__(self, everything: list[ir.Operation]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._of: dict[ir.Value, int] = {}
        self._uses: Counter[int] = Counter()
        for op in everything:
            if len(op.results) != 1 or op.regions:
                continue
            operands = [self._number(x) for x in op.operands]
            is_product = op.name == "arith.mulf"
            named = ((x, op.attributes[x]) for x in op.attributes if not x.startswith("tile."))
            key = op.name, *(sorted(operands) if is_product else operands), *named
            number = self._of[op.result] = self._numbers.setdefault(key, len(self._numbers))
            if is_product:
                self._uses[number] += len(inspect.users(op.result))

    def stands_alone(self, product: ir.Value, addend: ir.Value) -> bool:
        """Whether the product has one use, and the addend is not its counterpart."""
        if self._uses[self._number(product)] > 1:
            return False
        other = inspect.producer(_bare(addend))
        if other is None or other.name != "arith.mulf":
            return True
        factors = {self._number(x) for x in product.owner.operands}
        is_shared = self._uses[self._number(addend)] > 1
        return is_shared and factors.isdisjoint(map(self._number, other.operands))

    def _number(self, value: ir.Value) -> int:
        if (value := _bare(value)) in self._of:
            return self._of[value]
        return self._numbers.setdefault(value, len(self._numbers))
