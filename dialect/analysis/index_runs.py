"""Which neighbours of a gather, a scatter or an atomic addition are neighbours in memory.

A run of length `r` is the positions `k * r` to `k * r + r - 1` along one axis of a tile. Each
function gives the longest power of two for which it can prove its claim of every run.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait

_ANY = WIDEST  # longer than any access
_MAX_DEPTH = 24
_ORDER = arith.CmpIPredicate
# For the comparisons that change between `x - 1` and `x`, which operand is not `x`.
_COUNTING_SIDE = {_ORDER.slt: 0, _ORDER.sge: 0, _ORDER.sgt: 1, _ORDER.sle: 1}


class Run(NamedTuple):
    axis: int | None  # of the tile
    length: int


def longest(access: ir.Operation, divisors: Mapping[ir.Value, int]) -> Run:
    """The runs that are contiguous, aligned, and in or out of range together."""
    view, tiles = ops.operand(access, "view"), ops.operand(access, "indices")
    best, strides = Run(None, 1), types.strides_of(view.type)
    if not attributes.of_argument(view, attributes.ALIGNED) or strides.count(1) != 1:
        return best
    most, facts = WIDEST // max(types.bits_of(view.type), 8), _Facts(divisors)
    for axis in range(tiles[0].type.rank):
        claims = (facts.addresses if stride == 1 else facts.repeats for stride in strides)
        length = min(most, *(claim(tile, axis) for claim, tile in zip(claims, tiles)))
        if length > best.length:
            best = Run(axis, length)
    return best


class _Facts:
    def __init__(self, divisors: Mapping[ir.Value, int]) -> None:
        self.divisors = divisors
        self._repeats: dict[tuple[ir.Value, int], int] = {}
        self.addresses, self.counts = (
            functools.cache(self._addresses),
            functools.cache(self._counts),
        )

    def _addresses(self, tile: ir.Value, axis: int, depth: int = 0) -> int:
        """A run counts, or is all negative, as where a mask sends it out of range."""
        op, axis = _source(tile, axis, depth)
        if op is not None and op.name == "arith.select":
            mask, *sides = op.operands
            kept = [x for x in sides if (inspect.constant_of(x) or 0) >= 0]
            lengths = [self.addresses(x, axis, depth + 1) for x in kept]
            return min([self.repeats(mask, axis, depth + 1), *lengths])
        return self.counts(op.result, axis, depth) if op and len(op.results) == 1 else 1

    def _counts(self, tile: ir.Value, axis: int, depth: int) -> int:
        """A run counts up in ones from a multiple of its length."""
        op, axis = _source(tile, axis, depth)
        if op is None:
            return 1
        if ops.iota.matches(op):
            return _ANY if attributes.get(op, "axis") == axis else 1
        sides = {"arith.addi": (0, 1), "arith.subi": (0,)}.get(op.name, ())
        return max((self._beside_multiples(op, k, axis, depth) for k in sides), default=1)

    def repeats(self, tile: ir.Value, axis: int, depth: int = 0) -> int:
        """A run has one value."""
        if not types.is_tile(tile.type):
            return _ANY
        if (tile, axis) not in self._repeats:
            self._repeats[tile, axis] = self._repeated(*_source(tile, axis, depth), depth)
        return self._repeats[tile, axis]

    def _repeated(self, op: ir.Operation | None, axis: int, depth: int) -> int:
        if op is None:
            return 1
        if ops.broadcast.matches(op) or ops.constant.matches(op):
            return _ANY
        if ops.iota.matches(op):
            return 1 if attributes.get(op, "axis") == axis else _ANY
        if not ops.has(op, Trait.ELEMENTWISE):
            return 1
        length = min(self.repeats(x, axis, depth + 1) for x in op.operands)
        if op.name == "arith.cmpi":
            side = _COUNTING_SIDE.get(_ORDER(op.attributes["predicate"].value))
            length = max(
                length, 1 if side is None else self._beside_multiples(op, side, axis, depth)
            )
        return length

    def _beside_multiples(self, op: ir.Operation, side: int, axis: int, depth: int) -> int:
        """One operand counts, and the other repeats a multiple of the run's length."""
        counting, other = op.operands[side], op.operands[1 - side]
        length = min(self.divisors[other], self.repeats(other, axis, depth + 1))
        return length if length == 1 else min(length, self.counts(counting, axis, depth + 1))


def _source(tile: ir.Value, axis: int, depth: int) -> tuple[ir.Operation | None, int]:
    """The op that makes the values along an axis, and which axis they have there."""
    op = inspect.producer(tile) if depth < _MAX_DEPTH and types.is_tile(tile.type) else None
    if op is not None and ops.move.matches(op):
        return _source(op.operands[0], axis, depth)
    if op is not None and ops.broadcast.matches(op) and axis in attributes.get(op, "dims"):
        return _source(op.operands[0], attributes.get(op, "dims").index(axis), depth)
    return op, axis
