"""Finds matrix products among sums of products."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilewright.passes.importing import scalars, stores, terms
from tilewright.passes.importing.indices import Variable
from tilewright.passes.importing.terms import Loop, Term

_PRODUCTS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}


@dataclass
class Factors:
    """A sum's body as a product. What its variables do not affect is applied after the sum."""

    inside: list[Term] = field(default_factory=list)
    afterwards: list[Callable[[Term], Term]] = field(default_factory=list)

    def around(self, total: Term) -> Term:
        return functools.reduce(lambda x, step: step(x), reversed(self.afterwards), total)


def factors_of(total: Term, body: Term | None = None) -> Factors:
    found, times = Factors(), _PRODUCTS[total.detail.combiner]

    def varies(x: Term) -> bool:
        return not x.free.isdisjoint(total.detail.variables)

    def later(*fixed: Term, name: str = times) -> None:
        found.afterwards.append(lambda x: scalars.apply(name, *fixed, x))

    work = [body or total.args[0]]
    while work:
        x = work.pop()
        if not varies(x):
            later(x)
        elif x.op == times and len(work) + len(found.inside) < 16:  # powers may double each time
            work += reversed(x.args)
        elif x.op == "arith.divf" and not varies(x.args[1]):
            later(scalars.apply(x.op, terms.constant(1, x.type), x.args[1]))
            work.append(x.args[0])
        elif x.op == "arith.select" and not varies(x.args[0]) and x.args[1].number == 0:
            later(*x.args[:2], name=x.op)
            work.append(x.args[2])
        else:
            found.inside.append(x)
    return found


def is_sum(term: Term) -> bool:
    return term.op == "reduce" and term.detail.combiner in _PRODUCTS


def product(factors: Sequence[Term]) -> Term:
    name = "arith.mulf" if scalars.is_float(factors[0].type) else "arith.muli"
    return functools.reduce(lambda x, y: scalars.apply(name, x, y), factors)


def narrowed(x: Term) -> Term:
    """As it was before it was widened."""
    return x.args[0] if x.op in ("arith.extf", "arith.extsi") else x


def axes_for(total: Term, variables: Sequence[Variable]) -> tuple[Variable, Variable] | None:
    """The rows and columns that make the largest tiles, with `variables` ordered by stride."""
    factors = factors_of(total).inside if is_sum(total) else []
    holders = {x: {y for y in factors if x in y.free} for x in variables}
    pairs = [
        (rows, columns)
        for columns, rows in itertools.combinations(variables, 2)
        if holders[rows] and holders[columns] and holders[rows].isdisjoint(holders[columns])
    ]
    return max(pairs, key=lambda pair: _area(*pair), default=None)


def _area(rows: Variable, columns: Variable) -> int:
    return min(rows.extent.typical, 128) * min(columns.extent.typical, 128)


def as_dot(total: Term, rows: Variable, columns: Variable) -> Term | None:
    """Scales are applied after the sum only if that leaves operands of 16 bits or fewer, or if
    they are in the way. Otherwise they may be what keeps the sum from overflowing."""
    if not is_sum(total):
        return None
    (body,), hoisted = total.args, factors_of(total)
    if body.op == "arith.mulf" and all(narrowed(x) is x for x in hoisted.inside):
        as_written = _dot(total, Factors(list(body.args)), rows, columns)
        return as_written or _dot(total, hoisted, rows, columns)
    return _dot(total, hoisted, rows, columns)


def _dot(total: Term, factors: Factors, rows: Variable, columns: Variable) -> Term | None:
    right = [x for x in factors.inside if columns in x.free]
    left = [x for x in factors.inside if columns not in x.free]
    if not left or not right or any(rows in x.free for x in right):
        return None
    with total.location:
        a, b = wide = product(left), product(right)
        if narrowed(a).type == narrowed(b).type:
            a, b = map(narrowed, wide)
        if not scalars.is_float(a.type) and (a.type, total.type) != ("i8", "i32"):
            return None
        loop = Loop(total.detail.combiner, tiled_last(total), rows, columns)
        return factors.around(terms.make("dot", total.type, a, b, detail=loop))


def tiled_last(total: Term) -> tuple[Variable, ...]:
    """A reduction's variables, ending with a long one that is contiguous if there is one."""
    positions = [x.index for x in terms.walk(total.args) if x.op == "load" and x.index is not None]

    def merit(x: Variable) -> tuple[bool, int]:
        return stores.stride(x, positions) == 1 and x.extent.typical >= 16, x.extent.typical

    last = max(reversed(total.detail.variables), key=merit)
    return *(x for x in total.detail.variables if x is not last), last
