"""Which float values a program may need to round exactly as it wrote them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.ops.traits import Trait

_EXTREMA = {"arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf"}
_EXPONENTIALS = {"math.exp", "math.exp2", ops.online_softmax.name, ops.shifted_exp2.name}
# These turn a residue into a large error, another choice, or a NaN.
_AMPLIFIERS = _EXPONENTIALS | {"arith.cmpf", "arith.fptosi", "math.floor", "math.ceil"}
_AMPLIFIERS |= {"math.sqrt", "math.rsqrt", "math.log", "math.log2", "math.log1p"}
_AMPLIFIERS |= {"math.roundeven", "math.expm1", "math.powf"}
_AMPLIFIERS |= {"arith.bitcast", ops.reinterpret.name}

_Edge = tuple[ir.Value, ir.Value]


def amplified(everything: Sequence[ir.Operation]) -> set[ir.Value]:
    """The values whose last bit can decide a result: they reach an exponential, a comparison, a
    maximum, a root, a divisor or the like, or meet a maximum in a sum. A dot or a sum over an axis
    ends the search."""
    ends = [x for op in everything if op.name in _AMPLIFIERS or _chooses(op) for x in op.operands]
    ends += [op.operands[1] for op in everything if op.name == "arith.divf"]
    extrema = _from_extrema(everything)
    sums = (op for op in everything if op.name in ("arith.addf", "arith.subf"))
    ends += [op.result for op in sums if not extrema.isdisjoint(op.operands)]
    return _reached(ends, ((b, a) for op in everything for a, b in _edges(op)))


def _from_extrema(everything: Sequence[ir.Operation]) -> set[ir.Value]:
    """The values that hold a maximum or a minimum, which may be there to cancel its own element."""
    starts = [op.result for op in everything if _chooses(op)]
    starts += [op.results[1] for op in filter(ops.online_softmax.matches, everything)]
    kept = (op for op in everything if op.name not in _EXPONENTIALS)
    return _reached(starts, (edge for op in kept for edge in _edges(op)))


def _chooses(op: ir.Operation) -> bool:
    """Whether the op picks one of several computed values. A clamp to a constant does not."""
    if ops.reduce.matches(op):
        return attributes.get(op, "kind") != "sum"
    return op.name in _EXTREMA and all(inspect.constant_of(x) is None for x in op.operands)


def _edges(op: ir.Operation) -> Iterator[_Edge]:
    """From each float that goes into an element of another."""
    if op.regions:
        for index in range(len(op.results)):
            group = rewrite.carried(op, index)
            yield from ((a, b) for a in group[:2] for b in group[2:])
    elif ops.has(op, Trait.ELEMENTWISE | Trait.REARRANGES | Trait.REPEATS):
        yield from ((x, op.result) for x in op.operands if types.is_float(x.type))


def _reached(starts: list[ir.Value], edges: Iterable[_Edge]) -> set[ir.Value]:
    following = defaultdict(list)
    for a, b in edges:
        following[a].append(b)
    return set(reachable(starts, following.__getitem__))
