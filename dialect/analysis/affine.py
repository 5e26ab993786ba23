"""Integers as a constant plus multiples of other values, modulo their type's size."""

from collections import Counter
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite
from tilewright.dialect.ops.traits import Trait

_MOST_OPS = 64  # that are looked through; what lies behind them stays a term


class Sum(NamedTuple):
    constant: int
    terms: Counter[ir.Value]  # each with its factor


def sum_of(value: ir.Value) -> Sum:
    """Looks through additions, subtractions, products with constants and broadcasts."""
    constant, terms, pending, left = 0, Counter[ir.Value](), [(value, 1)], _MOST_OPS
    while pending:
        value, factor = pending.pop()
        if (number := inspect.constant_of(value)) is not None:
            constant += factor * int(number)
        elif left and (parts := _parts(inspect.producer(value))):
            pending += [(part, factor * x) for part, x in parts]
            left -= 1
        else:
            terms[value] += factor
    return Sum(constant, terms)


def _parts(op: ir.Operation | None) -> list[tuple[ir.Value, int]]:
    if op is None:
        return []
    if op.name in ("arith.addi", "arith.subi", ops.broadcast.name):
        return list(zip(op.operands, (1, -1 if op.name == "arith.subi" else 1)))
    for side in (0, 1) if op.name == "arith.muli" else ():
        if (factor := inspect.constant_of(op.operands[1 - side])) is not None:
            return [(op.operands[side], int(factor))]
    return []


def slope(value: ir.Value, body: ir.Block) -> int | None:
    """By how much a scalar grows for each unit of a loop's counter, if that is constant."""
    terms = sum_of(value).terms
    factor = terms.pop(body.arguments[0], 0)
    sources = rewrite.needed_by(terms, body)
    is_plain = all(
        ops.has(x, Trait.ELEMENTWISE | Trait.REPEATS) or ops.dim.matches(x) for x in sources
    )
    read = {*terms, *(x for op in sources for x in op.operands)}
    return factor if is_plain and read.isdisjoint(body.arguments) else None
