"""Where two accesses of one program to one view can meet, in any iterations of its loops.

The runtime refuses a written array that overlaps itself, so different indices are different bytes.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import affine, memory
from tilewright.dialect.layout import Axis

_WRAP = 1 << 32  # offsets may overflow, so they are known only modulo a power of two
_LONGEST_STEP = 1 << 16  # with a longer one, an offset soon overflows and may come back


class _Offset(NamedTuple):
    """`constant`, plus any multiple of `modulus`, plus multiples of values that never change."""

    constant: int
    modulus: int
    terms: Counter[ir.Value]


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
            (start, modulus, terms), (end, other, more) = self._offset(first), self._offset(second)
            left = ((more[x] - terms[x]) * self.divisors[x] for x in (*terms, *more))
            modulus = math.gcd(modulus, other, *left)
            yield _Axis((end - start) % modulus, modulus, *(x.get(axis, 1) for x in lengths))

    def _offset_of(self, value: ir.Value) -> _Offset:
        (constant, parts), modulus, terms = affine.sum_of(value), _WRAP, Counter[ir.Value]()
        for part, factor in parts.items():
            owner = inspect.Op(rewrite.block_of(part).owner)
            if not types.is_tile(part.type) and not _may_repeat(owner):
                terms[part] += factor
            elif ops.is_loop(owner) and part == inspect.body(owner).arguments[0]:
                lower, _, step = ops.Loop(owner).bounds
                first = self._offset(lower)
                constant += factor * first.constant
                terms.update({x: factor * n for x, n in first.terms.items()})
                modulus = math.gcd(modulus, factor * first.modulus, factor * self.divisors[step])
            else:
                modulus = math.gcd(modulus, factor * self.divisors[part])
        return _Offset(constant, modulus, terms)


def advances(store: ir.Operation) -> bool:
    """Whether a store is in just one loop, each of whose iterations writes past the last one's."""
    loop = store.parent
    if not ops.is_loop(loop) or inspect.repeats(loop) or ops.fold_of(store):
        return False
    step = inspect.constant_of(ops.Loop(loop).bounds[2]) or 0
    lengths = dict(zip(attributes.get(store, "dims"), types.shape_of(_tile_of(store))))
    slopes = (affine.slope(x, store.block) or 0 for x in ops.offsets_of(store))
    return any(
        lengths.get(axis, 1) <= abs(x * step) <= _LONGEST_STEP for axis, x in enumerate(slopes)
    )


def _may_repeat(owner: ir.Operation) -> bool:
    """Whether one program may run a block of this op more than once."""
    if owner.name == "func.func":
        return False
    is_own_loop = ops.is_loop(owner) and not attributes.get(owner, attributes.PROGRAMS)
    return is_own_loop or inspect.repeats(owner)


def _tile_of(access: ir.Operation) -> ir.Type:
    return (access.result if access.results else access.operands[0]).type
