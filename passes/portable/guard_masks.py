"""Masks only the tiles that an edge crosses."""

import functools
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import position_of

_LONGEST_RANGE = 2**30 - 1
_AFFINE = ops.broadcast.name, "arith.addi", "arith.subi", "arith.muli", "arith.extsi"
_MAX_DEPTH = 32  # of a condition's expression; deeper ones are simply left unguarded


@dataclass(frozen=True)
class GuardMasks(Pass):
    """Skip a select in a loop when scalars prove that it keeps the whole tile.

    The condition may join, by and, or and not, comparisons of sums of indices and scalars. The
    branch is uniform, so the loop stays whole and its pipeline never drains. What only the
    mask needs moves into the branch.

        select (n + iota < keys), %s, -inf   ->   if n + 127 < keys { %s } else { select ... }
    """

    name = "guard-masks"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        written = memory.written_regions(function)
        places = {op: number for number, op in enumerate(inspect.walk(function))}
        for op in list(places):
            if op.name != "arith.select" or not types.is_tile(op.operands[0].type):
                continue
            if op.result.type.rank == 1 and not types.is_float(op.result.type):
                continue  # a branch would save little, and hide how offsets are computed
            if inspect.loops_around(op):
                _guard(op, written, places)
        rewrite.remove_dead_code(function)


def _guard(select: ir.Operation, written: set, places: dict[ir.Operation, int]) -> None:
    condition, then, otherwise = select.operands
    keeps_then = inspect.constant_of(then) is None
    with rewrite.before(select):
        whole = _Prover().always(condition, keeps_then, 0)
        if whole is None:
            return
        branch = scf.IfOp(whole.value, [select.result.type], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([then if keeps_then else otherwise])
        with ir.InsertionPoint(branch.else_block):
            masked = arith.select(condition, then, otherwise)
            scf.yield_([masked])
    for name in (attributes.STAGE, attributes.ORDER):
        attributes.put(branch.operation, name, attributes.get(select, name))
    attributes.put(branch, attributes.LIKELY, True)
    del places[select]
    rewrite.replace(select, branch.results)
    _sink_into(inspect.Op(masked.owner), written, places)
    _take_in_branch(inspect.Op(branch), written)


def _take_in_branch(guard: ir.Operation, written: set) -> None:
    """If a branch may just pass the kept tile on, its test joins the guard's, to save a jump."""
    usual, masking = inspect.blocks(guard)
    kept = inspect.terminator(usual).operands[0]
    branch = inspect.producer(kept)
    if branch is None or branch.name != "scf.if" or branch.block != guard.block:
        return
    is_free = all(_is_movable(x, written) for x in inspect.walk(branch))
    is_free &= not position_of(branch) and not attributes.get(branch, attributes.LIKELY)
    users = {rewrite.ancestor_in(guard.block, x) for x in inspect.users(kept)}
    arms = [len(inspect.children(arm)) == 1 for arm in inspect.blocks(branch)]
    if not is_free or len(branch.results) > 1 or users != {guard} or not any(arms):
        return
    empty, test = inspect.blocks(branch)[arms.index(True)], Expr(branch.operands[0])
    with rewrite.before(guard):
        guard.operands[0] = (Expr(guard.operands[0]) & (test if arms[0] else test ^ 1)).value
    inspect.terminator(usual).operands[0] = inspect.terminator(empty).operands[0]
    branch.move_before(inspect.children(masking)[0])


def _is_movable(op: ir.Operation, written: set) -> bool:
    return ops.effect_of(op) in (Effect.NONE, Effect.READ) and memory.region_of(op) not in written


def _sink_into(masked: ir.Operation, written: set, places: Mapping[ir.Operation, int]) -> None:
    """Move the tile ops that only the mask needs in front of it, last first."""
    block, first, pending = masked.parent.block, masked, _makers(masked, places)
    while pending:
        pending.remove(op := max(pending, key=places.__getitem__))
        if op.block != block or op.regions or len(op.results) > 1 or ops.is_dot(op):
            continue
        is_private = all(inspect.Op(x.owner).block == masked.block for x in op.result.uses)
        if is_private and _is_movable(op, written) and not position_of(op):
            op.move_before(first)
            first = op
            pending |= _makers(op, places)


def _makers(op: ir.Operation, known: Container[ir.Operation]) -> set[ir.Operation]:
    tiles = (x for x in op.operands if types.is_tile(x.type))
    return {x for x in map(inspect.producer, tiles) if x is not None and x in known}


class _Range(NamedTuple):
    """Each element is `base` plus a number from `low` to `high`, modulo the type's size."""

    base: Expr
    low: int = 0
    high: int = 0


class _Prover:
    def __init__(self) -> None:
        self.always: Callable[..., Expr | None] = functools.cache(self._always)
        self.range_of: Callable[..., _Range | None] = functools.cache(self._range_of)

    def _always(self, condition: ir.Value, wanted: bool, depth: int) -> Expr | None:
        """A scalar that holds only if every element of `condition` equals `wanted`."""
        if not types.is_tile(condition.type):
            return Expr(condition) if wanted else Expr(condition) ^ 1
        op = inspect.producer(condition)
        if op is None or depth > _MAX_DEPTH:
            return None
        if ops.broadcast.matches(op):
            return self.always(op.operands[0], wanted, depth + 1)
        if op.name == "arith.xori" and inspect.constant_of(op.operands[1]):
            return self.always(op.operands[0], not wanted, depth + 1)
        if op.name == "arith.cmpi":
            return self._comparison(op, wanted)
        if op.name not in ("arith.andi", "arith.ori"):
            return None
        left, right = (self.always(x, wanted, depth + 1) for x in op.operands)
        needs_both = (op.name == "arith.andi") == wanted
        if left is None or right is None:
            return None if needs_both else left or right
        return left & right if needs_both else left | right

    def _comparison(self, op: ir.Operation, wanted: bool) -> Expr | None:
        predicate = arith.CmpIPredicate(op.attributes["predicate"].value).name
        lesser, greater = (self.range_of(x, 0) for x in op.operands)
        if predicate not in ("slt", "sle", "sgt", "sge") or lesser is None or greater is None:
            return None
        if (predicate in ("slt", "sle")) != wanted:
            lesser, greater = greater, lesser
        strict = (predicate in ("slt", "sgt")) == wanted
        low, high = (inspect.constant_of(x.base.value) for x in (lesser, greater))
        if low is not None and high is not None and low + lesser.high + strict > high + greater.low:
            return None  # such as padding's, which masks something in every iteration
        largest, smallest = lesser.base + lesser.high, greater.base + greater.low
        holds = largest < smallest if strict else largest <= smallest
        for side in (lesser, greater):  # a range that wraps round proves nothing
            if side.high > side.low:
                most = 2 ** (side.base.type.width - 1) - 1
                holds &= side.base + side.low <= most - (side.high - side.low)
        return holds

    def _range_of(self, value: ir.Value, depth: int) -> _Range | None:
        if types.element_of(value.type) not in (types.i32(), types.integer(64)):
            return None
        if not types.is_tile(value.type):
            return _Range(Expr(value))
        op = inspect.producer(value)
        if op is None or depth > _MAX_DEPTH:
            return None
        if ops.iota.matches(op):
            return _Range(Expr(0), 0, value.type.shape[attributes.get(op, "axis")] - 1)
        if op.name not in _AFFINE:
            return None
        a, b = (self.range_of(op.operands[i], depth + 1) for i in (0, -1))
        if a is None or b is None:
            return None
        result = _combine(op, a, b)
        return result if result and max(-result.low, result.high) < _LONGEST_RANGE else None


def _combine(op: ir.Operation, a: _Range, b: _Range) -> _Range | None:
    if ops.broadcast.matches(op):
        return a
    if op.name == "arith.extsi":  # a narrow range may wrap round, unless its base is known
        if inspect.constant_of(a.base.value) != 0:
            return None
        return a._replace(base=Expr(constant(0, op.result.type.element_type)))
    if op.name == "arith.addi":
        return _Range(a.base + b.base, a.low + b.low, a.high + b.high)
    if op.name == "arith.subi":
        return _Range(a.base - b.base, a.low - b.high, a.high - b.low)
    for scaled, other in ((a, op.operands[1]), (b, op.operands[0])):
        if isinstance(factor := inspect.constant_of(other), int):
            low, high = sorted((scaled.low * factor, scaled.high * factor))
            return _Range(scaled.base * factor, low, high)
    return None
