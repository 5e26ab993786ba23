"""Brings portable IR to the form that later passes expect."""

from collections import ChainMap
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.expr import constant
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.passes.base import Pass
from tilewright.passes.portable import dot_sums


@dataclass(frozen=True)
class Simplify(Pass):
    """Fold, merge equal ops and remove dead ones.

    Afterwards no constant is a tile, and a dot that is only added to a sum of dots, or to a loop's
    accumulator, accumulates into it:

        %p = dot %a, %b, 0; %r = addf %c, %p   ->   %r = dot %a, %b, %c

    A loop that subtracts dots from its accumulator adds them to the negated accumulator.
    Any other addend stays out of the matrix unit, where a large one would swallow each term.
    """

    name = "simplify"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        for op in list(inspect.walk(function)):
            if op.name in _FOLDS:
                with rewrite.before(op):
                    folded = _FOLDS[op.name](op)
                if folded is not None:
                    rewrite.replace(op, [folded])
        rewrite.remove_dead_code(function)  # or a dead op could draw its twin out of a branch
        if any(map(ops.is_dot, inspect.walk(function))):
            for loop in reversed(inspect.loops_in(function)):
                dot_sums.carry_negated(loop)
            rewrite.remove_dead_code(function)
        _merge_equal_ops(inspect.body(function), ChainMap())


def _fold_constant(op: ir.Operation) -> ir.Value | None:
    number = inspect.constant_of(op.result)
    if number is None or not types.is_tile(op.result.type):
        return None
    return constant(number, op.result.type)


def _fold_broadcast(op: ir.Operation) -> ir.Value | None:
    if op.operands[0].type == op.result.type:
        return op.operands[0]
    inner = inspect.producer(op.operands[0])
    if inner is None or not ops.broadcast.matches(inner):
        return None
    dims = [attributes.get(op, "dims")[dim] for dim in attributes.get(inner, "dims")]
    return ops.broadcast(inner.operands[0], to=op.result.type, dims=dims)


def _fold_reshape(op: ir.Operation) -> ir.Value | None:
    source = op.operands[0]
    inner = inspect.producer(source)
    if inner is not None and ops.reshape.matches(inner):
        op.operands[0] = source = inner.operands[0]
    return source if source.type == op.result.type else None


def _fold_transpose(op: ir.Operation) -> ir.Value | None:
    inner = inspect.producer(op.operands[0])
    if inner is None or not ops.transpose.matches(inner):
        return None
    dims = [attributes.get(inner, "dims")[dim] for dim in attributes.get(op, "dims")]
    op.operands[0] = inner.operands[0]
    attributes.put(op, "dims", dims)
    return op.operands[0] if dims == sorted(dims) else None


_FOLDS = {
    "arith.constant": _fold_constant,
    **dict.fromkeys(dot_sums.ADDITIONS + dot_sums.SUBTRACTIONS, dot_sums.fold),
    ops.broadcast.name: _fold_broadcast,
    ops.reshape.name: _fold_reshape,
    ops.transpose.name: _fold_transpose,
}


def _merge_equal_ops(block: ir.Block, seen: ChainMap) -> None:
    for op in inspect.children(block):
        for nested in inspect.blocks(op):
            _merge_equal_ops(nested, seen.new_child())
        if op.regions or not op.results or ops.effect_of(op) != Effect.NONE:
            continue
        named = tuple((name, op.attributes[name]) for name in op.attributes)
        key = op.name, tuple(op.operands), named, tuple(x.type for x in op.results)
        if (first := seen.setdefault(key, op)) != op:
            rewrite.replace(op, first.results)
