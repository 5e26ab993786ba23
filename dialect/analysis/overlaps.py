"""Where two accesses of one program to one view can meet, in any iterations of its loops.

The runtime refuses a written array that overlaps itself, so different indices are different bytes.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.layout import Axis

_WRAP = 1 << 32  # offsets may overflow, so they are known only modulo a power of two
_MAX_DEPTH = 16  # of an offset's expression
_MAX_SLOPE_DEPTH = 6


class _Offset(NamedTuple):
    """`constant`, plus multiples of values that never change, plus any multiple of `modulus`."""

    constant: int = 0
    modulus: int = _WRAP
    terms: Mapping[ir.Value, int] = {}

    def plus(self, other: "_Offset", factor: int = 1) -> "_Offset":
        terms = Counter(self.terms)
        terms.update({value: factor * x for value, x in other.terms.items()})
        modulus = math.gcd(self.modulus, factor * other.modulus)
        return _Offset(self.constant + factor * other.constant, modulus, terms)


class _Axis(NamedTuple):
    """Along one axis, the second access starts `distance` after the first, modulo `modulus`."""

    distance: int
    modulus: int
    first: int  # their lengths
    second: int


class Overlaps:
    def __init__(self, function: ir.Operation, divisors: dict[ir.Value, int]) -> None:
        self.threads, self.divisors = inspect.threads_of(function), divisors
        self._offset = functools.cache(self._offset_of)

    def are_apart(self, a: ir.Operation, b: ir.Operation) -> bool:
        """Whether the two never touch the same element."""
        return any(x.first <= x.distance <= x.modulus - x.second for x in self._axes(a, b))

    def keep_threads(self, a: ir.Operation, b: ir.Operation) -> bool:
        """Whether one thread makes both accesses to any element, so that they keep their order.

        That holds for tiles of one layout that either coincide or do not meet at all.
        """
        axes = list(self._axes(a, b))
        if not axes or not all(x.distance == 0 and x.first <= x.modulus for x in axes):
            return False
        layout, other = (types.layout_of(_tile_of(op)) for op in (a, b))
        is_plain = ops.gathered_axis(a) is None and ops.line_count(a) is None
        if not is_plain or layout != other or ops.window_of(a) != ops.window_of(b):
            return False
        holders = layout.count(Axis.WARP), layout.count(Axis.LANE)
        is_one_store = a == b and memory.writes(a)  # of several holders, the first writes
        return is_one_store or holders == (self.threads.warps, self.threads.lanes)

    def _axes(self, a: ir.Operation, b: ir.Operation) -> Iterator[_Axis]:
        are_boxes = all(ops.load.matches(op) or ops.store.matches(op) for op in (a, b))
        if not are_boxes or ops.view_of(a) != ops.view_of(b) or any(map(ops.fold_of, (a, b))):
            return
        lengths = [
            dict(zip(attributes.get(op, "dims"), types.shape_of(_tile_of(op)))) for op in (a, b)
        ]
        for axis, (first, second) in enumerate(zip(ops.offsets_of(a), ops.offsets_of(b))):
            apart = self._offset(second, 0).plus(self._offset(first, 0), -1)
            left = (factor * self.divisors[value] for value, factor in apart.terms.items())
            modulus = math.gcd(apart.modulus, *left)
            yield _Axis(apart.constant % modulus, modulus, *(x.get(axis, 1) for x in lengths))

    def _offset_of(self, value: ir.Value, depth: int) -> _Offset:
        if (number := inspect.constant_of(value)) is not None:
            return _Offset(int(number))
        op, owner = inspect.producer(value), inspect.Op(rewrite.block_of(value).owner)
        if op is not None and depth < _MAX_DEPTH:
            parts = (self._offset(x, depth + 1) for x in op.operands)
            if op.name in ("arith.addi", "arith.subi"):
                return next(parts).plus(next(parts), 1 if op.name == "arith.addi" else -1)
            if ops.broadcast.matches(op):
                return next(parts)
            for part, other in zip(parts, list(op.operands)[::-1] * (op.name == "arith.muli")):
                if (factor := inspect.constant_of(other)) is not None:
                    return _Offset().plus(part, int(factor))
        if not types.is_tile(value.type) and not _may_repeat(owner):
            return _Offset(terms={value: 1})
        if op is None and ops.is_loop(owner) and value.arg_number == 0 and depth < _MAX_DEPTH:
            lower, _, step = ops.Loop(owner).bounds
            return self._offset(lower, depth + 1).plus(_Offset(0, self.divisors[step]))
        return _Offset(0, self.divisors[value])


def advances(store: ir.Operation) -> bool:
    """Whether a store is in just one loop, each of whose iterations writes past the last one's."""
    loop = store.parent
    if not ops.is_loop(loop) or inspect.repeats(loop) or ops.fold_of(store):
        return False
    step = inspect.constant_of(ops.Loop(loop).bounds[2]) or 0
    lengths = dict(zip(attributes.get(store, "dims"), types.shape_of(_tile_of(store))))
    slopes = (_slope(x, loop, 0) or 0 for x in ops.offsets_of(store))
    return any(abs(x * step) >= lengths.get(axis, 1) for axis, x in enumerate(slopes))


def _slope(value: ir.Value, loop: ir.Operation, depth: int) -> int | None:
    """By how much a scalar grows for each unit of a loop's counter, if that is constant."""
    if rewrite.block_of(value) != inspect.body(loop) or inspect.constant_of(value) is not None:
        return 0
    if (op := inspect.producer(value)) is None:
        return 1 if value.arg_number == 0 else None
    if op.name not in ("arith.addi", "arith.subi", "arith.muli") or depth == _MAX_SLOPE_DEPTH:
        return None
    first, second = (_slope(x, loop, depth + 1) for x in op.operands)
    if first is None or second is None:
        return None
    if op.name != "arith.muli":
        return first + second if op.name == "arith.addi" else first - second
    factor = inspect.constant_of(op.operands[not second])
    return None if (first or second) and factor is None else (first + second) * int(factor or 0)


def _may_repeat(owner: ir.Operation) -> bool:
    """Whether one program may run a block of this op more than once."""
    if owner.name == "func.func":
        return False
    is_own_loop = ops.is_loop(owner) and not attributes.get(owner, attributes.PROGRAMS)
    return is_own_loop or inspect.repeats(owner)


def _tile_of(access: ir.Operation) -> ir.Type:
    return (access.result if access.results else access.operands[0]).type
