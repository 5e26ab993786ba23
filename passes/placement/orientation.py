"""Computes dots transposed: `(a @ b).T` is `b.T @ a.T`.

A transpose in registers only renames a layout, so the ops between two dots stay as they are.
"""

from collections.abc import Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices

_SWAPPED = 1, 0


def transpose(function: ir.Operation, dots: Sequence[ir.Operation]) -> None:
    """A loop that carries such a dot's result carries it transposed, so the dot adds in place."""
    if not dots:
        return
    for dot in dots:
        rewrite.rebuild(dot, _swapped)
    for loop in reversed(inspect.loops_in(function)):
        for index, value in enumerate(inspect.terminator(inspect.body(loop)).operands):
            if (source := _untransposed(value)) is not None and _is_accumulator(source):
                _carry_transposed(loop, index, source)
    for op in filter(ops.transpose.matches, inspect.walk(function)):
        if (once := _untransposed(op.result)) and (twice := _untransposed(once)):
            op.result.replace_all_uses_with(twice)
    rewrite.remove_dead_code(function)


def _swapped(dot: ir.Operation) -> list[ir.Value]:
    a, b, accumulator = map(_transposed, dot.operands)
    return [_transposed(ops.dot(b, a, accumulator, precision=attributes.get(dot, "precision")))]


def _transposed(tile: ir.Value) -> ir.Value:
    if (scalar := indices.scalar_in(tile)) is not None:
        return ops.broadcast(scalar, to=types.with_axes(tile.type, _SWAPPED), dims=())
    return _untransposed(tile) or ops.transpose(tile, dims=_SWAPPED)


def _untransposed(tile: ir.Value) -> ir.Value | None:
    """The matrix that this one is the transpose of."""
    op = inspect.producer(tile)
    if op is None or not ops.transpose.matches(op) or attributes.get(op, "dims") != _SWAPPED:
        return None
    return op.operands[0]


def _is_accumulator(tile: ir.Value) -> bool:
    op = inspect.producer(tile)
    return ops.is_dot(op) or ops.is_loop(op)


def _carry_transposed(loop: ir.Operation, index: int, yielded: ir.Value) -> None:
    _, initial, argument, result = rewrite.carried(loop, index)
    inspect.terminator(inspect.body(loop)).operands[index] = yielded
    with rewrite.before(loop):
        loop.operands[ops.Loop.operand_number(index)] = _transposed(initial)
    places = ir.InsertionPoint.at_block_begin(inspect.body(loop)), ir.InsertionPoint.after(loop)
    for value, place in zip((argument, result), places):
        value.set_type(yielded.type)
        with place, loop.location:
            as_written = ops.transpose(value, dims=_SWAPPED)
        value.replace_all_uses_except(as_written, as_written.owner.operation)
