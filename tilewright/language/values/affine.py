"""What is known about a scalar: enough to see that `i * N : (i + 1) * N` has length N."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Affine:
    """A constant plus a sum of (symbol, coefficient) terms. A symbol is an unknown scalar."""

    constant: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def of(symbol: Hashable) -> "Affine":
        return Affine(0, frozenset({(symbol, 1)}))

    def __add__(self, other: "Affine") -> "Affine":
        totals = dict(self.terms)
        for symbol, coefficient in other.terms:
            totals[symbol] = totals.get(symbol, 0) + coefficient
        terms = frozenset(term for term in totals.items() if term[1])
        return Affine(self.constant + other.constant, terms)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other.scaled(-1)

    def scaled(self, factor: int) -> "Affine":
        terms = frozenset((symbol, c * factor) for symbol, c in self.terms if factor)
        return Affine(self.constant * factor, terms)


def combine(op: str, forms: list[Affine]) -> Affine | None:
    """The form of an op's result, if the op is affine in these operands."""
    match op, forms:
        case "arith.addi", [a, b]:
            return a + b
        case "arith.subi", [a, b]:
            return a - b
        case "arith.muli", [a, b] if not (a.terms and b.terms):
            return a.scaled(b.constant) if a.terms else b.scaled(a.constant)
        case "arith.shli", [a, b] if not b.terms and 0 <= b.constant < 64:
            return a.scaled(1 << b.constant)
    return None
