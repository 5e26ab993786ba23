"""What can be proved about the elements of a float value. A NaN satisfies every claim."""

import functools
import math

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops
from tilewright.dialect.analysis.indices import unmoved

_MAX_DEPTH = 32  # of an expression; nothing is proved about deeper ones
_MAXIMA = "arith.maxnumf", "arith.maximumf"


class Signs:
    """It remembers its answers, so make a new one after editing the IR that it has seen."""

    def __init__(self) -> None:
        self._is_nonnegative = functools.cache(self._nonnegative)
        self._is_nonpositive = functools.cache(self._nonpositive)

    def is_nonnegative(self, value: ir.Value) -> bool:
        return self._is_nonnegative(value, 0)

    def is_finite_factor(self, value: ir.Value) -> bool:
        """Neither negative nor infinite."""
        if (number := inspect.constant_of(value)) is not None:
            return 0 <= number < math.inf
        op = _source(value)
        return op is not None and op.name == "math.exp2" and self._is_nonpositive(op.operands[0], 0)

    def _nonnegative(self, value: ir.Value, depth: int) -> bool:
        if (number := inspect.constant_of(value)) is not None:
            return not number < 0
        if (op := inspect.producer(value)) is None or depth > _MAX_DEPTH:
            return False
        operands = list(op.operands)
        if op.name == "arith.mulf" and _is_same(*operands):
            return True
        if op.name == "math.fma":
            terms = operands[2:] if _is_same(*operands[:2]) else operands
            return all(self._is_nonnegative(x, depth + 1) for x in terms)
        if op.name == "scf.if":
            ends = map(inspect.terminator, inspect.blocks(op))
            return all(
                self._is_nonnegative(x.operands[value.result_number], depth + 1) for x in ends
            )
        return bool(ops.sign_of(op.name, (self._is_nonnegative(x, depth + 1) for x in operands)))

    def _nonpositive(self, value: ir.Value, depth: int) -> bool:
        if (op := _source(value)) is None or depth > _MAX_DEPTH:
            return False
        if op.name == "arith.subf":
            return _is_at_least(op.operands[1], op.operands[0])
        return op.name == "arith.mulf" and any(
            self._is_nonpositive(a, depth + 1) and self.is_nonnegative(b)
            for a, b in (list(op.operands), list(op.operands)[::-1])
        )


def _is_at_least(value: ir.Value, other: ir.Value) -> bool:
    """For a running maximum, which may be replaced by any number while it is -inf."""
    op = _source(value)
    if op is not None and op.name == "arith.select":
        test, _, kept = op.operands
        return _is_test_for_minus_infinity(test, kept) and _is_at_least(kept, other)
    return op is not None and op.name in _MAXIMA and any(_is_same(x, other) for x in op.operands)


def _is_test_for_minus_infinity(test: ir.Value, value: ir.Value) -> bool:
    op = _source(test)
    return (
        op is not None
        and op.name == "arith.cmpf"
        and attributes.get(op, "predicate") == arith.CmpFPredicate.OEQ
        and _is_same(op.operands[0], value)
        and inspect.constant_of(op.operands[1]) == -math.inf
    )


def _source(value: ir.Value) -> ir.Operation | None:
    return inspect.producer(unmoved(value))


def _is_same(a: ir.Value, b: ir.Value) -> bool:
    return unmoved(a) == unmoved(b)
