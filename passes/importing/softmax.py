"""Turns a sum that is weighted by `exp(scores - max(scores))` into one pass over the scores.

The term `attend(scores, visible, factor, values, scale)` is that loop. Its three `field`s are the
largest visible score, the sum of the weights, and the sum of `weights * factor * values`. Other
terms that equal one of the first two become that field, in whatever pieces the softmax arrived.
"""

import math

from tilewright.passes.importing import dots, scalars, terms
from tilewright.passes.importing.indices import Variable, in_order, index
from tilewright.passes.importing.tensors import Role
from tilewright.passes.importing.terms import Loop, Term

LARGEST, TOTAL, WEIGHTED = range(3)
_MAXIMA = "arith.maximumf", "arith.maxnumf"


def fused(root: Term, weighted: Term) -> Term | None:
    """`root` with the sum `weighted` as such a loop, if it has that form."""
    if not dots.is_sum(weighted) or len(weighted.detail.variables) != 1:
        return None
    (key,) = weighted.detail.variables
    outer = dots.factors_of(weighted)
    for side in outer.inside:
        own = dots.factors_of(weighted, _unrounded(side))
        for weight in own.inside:
            if (scores := _scores_of(weight, key)) is None:
                continue
            others = list(own.inside), list(outer.inside)
            others[0].remove(weight)
            others[1].remove(side)
            with weighted.location:
                if loop := _loop(scores, [*others[0], *others[1]], key):
                    result = outer.around(own.around(_field(loop, WEIGHTED)))
                    return _replaced(root, {weighted: result}, loop, scores, weight)
    return None


def _is_contraction(term: Term) -> bool:
    return term.op == "reduce" and term.detail.variables[0].owner.role is Role.CONTRACTION


def _unrounded(term: Term) -> Term:
    """The loop keeps scores and weights in f32, so roundings to 16 bits between the dots go."""

    def rule(x: Term) -> Term:
        rounding = x.args[0] if x.op == "arith.extf" else x
        is_rounded = rounding is not x and rounding.op == "arith.truncf"
        return rounding.args[0] if is_rounded and scalars.width(rounding.type) == 16 else x

    return terms.rewritten(term, rule, enter=lambda x: not _is_contraction(x))


def _body_over(term: Term, key: Variable, *combiners: str) -> Term | None:
    """What such a reduction combines, with `key` for its variable."""
    if term.op != "reduce" or term.detail.combiner not in combiners:
        return None
    own, *more = term.detail.variables
    if more or own.extent != key.extent:
        return None
    return terms.rewritten(term.args[0], changes={own: index(key)}, enter=lambda x: own in x.free)


def _scores_of(weight: Term, key: Variable) -> Term | None:
    if weight.op != "math.exp" or weight.args[0].op != "arith.subf":
        return None
    scores, top = weight.args[0].args
    return scores if _body_over(top, key, *_MAXIMA) is scores else None


def _taken_apart(scores: Term) -> tuple[Term, Term, float]:
    """The scores without their mask and their scale, where they are visible, and that scale."""
    visible, scale = terms.constant(True, "i1"), 1.0
    while True:
        rest, factor, shown = scores, 1.0, None
        if scores.op == "arith.select" and -math.inf in (x.number for x in scores.args[1:]):
            shown, rest = _shown_by(scores)
        elif scores.op == "arith.divf" and scores.args[1].number:
            rest, factor = scores.args[0], 1 / scores.args[1].number
        elif scores.op in ("arith.mulf", "arith.addf"):
            for x, y in (scores.args, scores.args[::-1]):
                if scores.op == "arith.mulf" and x.number:
                    rest, factor = y, x.number
                elif scores.op == "arith.addf" and _is_mask(x):
                    shown, rest = _shown_by(x)[0], y
        if rest is scores or not 2**-60 < scale * factor < 2**60:
            return scores, visible, scale
        scores, scale = rest, scale * factor
        visible = scalars.apply("arith.andi", visible, shown) if shown else visible


def _is_mask(bias: Term) -> bool:
    return bias.op == "arith.select" and {x.number for x in bias.args[1:]} == {0, -math.inf}


def _shown_by(select: Term) -> tuple[Term, Term]:
    condition, then, otherwise = select.args
    return (
        (scalars.negated(condition), otherwise) if then.number == -math.inf else (condition, then)
    )


def _loop(scores: Term, factors: list[Term], key: Variable) -> Term | None:
    def longest(variables: frozenset[Variable]) -> Variable | None:
        return max(in_order(variables)[::-1], key=lambda x: x.extent.typical, default=None)

    columns = longest(frozenset().union(*(x.free for x in factors)) - scores.free - {key})
    sums = [x for x in terms.walk([scores], lambda x: x.op != "reduce") if _is_contraction(x)]
    if columns is None or not sums:
        return None
    values = dots.product([x for x in factors if columns in x.free])
    factor = [x for x in factors if columns not in x.free] or [terms.constant(1, "f32")]
    keyed = [y for x in sums if dots.is_sum(x) for y in dots.factors_of(x).inside if key in y.free]
    rows = longest(scores.free.difference(values.free, *(x.free for x in keyed), [key]))
    rows = rows or Variable(index(1))
    as_dots = {x: dots.as_dot(x, rows, key) for x in sums}
    if None in as_dots.values():
        return None
    scores = terms.substituted(scores, as_dots)  # type: ignore[arg-type]
    scores, visible, scale = _taken_apart(scores)
    is_half = scalars.width(dots.narrowed(values).type) == 16
    args = scores, visible, dots.product(factor), dots.narrowed(values) if is_half else values
    loop = Loop("arith.addf", (key,), rows, columns)
    return terms.make("attend", "f32", *args, terms.constant(scale, "f32"), detail=loop)


def _field(loop: Term, which: int) -> Term:
    free = loop.free if which == WEIGHTED else loop.free - {loop.detail.columns}
    return terms.make("field", "f32", loop, detail=(which, free))


def _replaced(root: Term, known: dict[Term, Term], loop: Term, scores: Term, weight: Term) -> Term:
    root, (key,) = terms.substituted(root, known), loop.detail.variables
    total = _field(loop, TOTAL)
    is_hidden = scalars.compared("oeq", scores, terms.constant(-math.inf, "f32"))
    fields = {
        scores: (_MAXIMA, scalars.apply("arith.mulf", _field(loop, LARGEST), loop.args[-1])),
        weight: (["arith.addf"], total),
        is_hidden: (["arith.andi"], scalars.compared("oeq", total, terms.constant(0, "f32"))),
    }
    found = {}
    for term in terms.walk([root], lambda x: x.op not in ("reduce", "attend")):
        for body, (combiners, result) in fields.items():
            if term.op == "reduce" and _body_over(_unrounded(term), key, *combiners) is body:
                found[term] = result
    return terms.substituted(root, found)
