"""The part of `simplify` that lets dots add to a running sum in place."""

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite
from tilewright.dialect.analysis.dot_flow import ACCUMULATOR
from tilewright.dialect.expr import Expr, constant
from tilewright.passes.scheduling.timetable import position_of

ADDITIONS, SUBTRACTIONS = ("arith.addf", "arith.addi"), ("arith.subf", "arith.subi")

Term = tuple[int, ir.Operation]  # a sign and a dot


def fold(op: ir.Operation) -> ir.Value | None:
    """For an addition or a subtraction. Only a loop's own sum takes dots with a minus sign, since
    elsewhere a program may count on equal dots cancelling exactly."""
    is_sum = op.name in ADDITIONS
    for dots, addend in (list(op.operands)[::order] for order in ((1, -1) if is_sum else (-1,))):
        if not (terms := _terms(dots, 1 if is_sum else -1, op)):
            continue
        added, subtracted = ([dot for sign, dot in terms if sign == side] for side in (1, -1))
        if not subtracted and _is_accumulator(addend):
            return _chained(added, addend)
        if subtracted and _is_carried(addend) and not position_of(op):
            return _negated(_chained(subtracted, _negated(_chained(added, addend))))
    return None


def carry_negated(loop: ir.Operation) -> None:
    """A variable that each iteration negates on entry and again on leaving is carried negated."""
    for index in range(len(loop.results)):
        yielded, initial, argument, result = rewrite.carried(loop, index)
        readers, last = inspect.users(argument), inspect.producer(yielded)
        if len(readers) != 1 or readers[0] == last or not all(map(_negates, (*readers, last))):
            continue
        readers[0].result.replace_all_uses_with(argument)
        inspect.terminator(inspect.body(loop)).operands[index] = yielded.owner.operands[1]
        with rewrite.before(loop):
            loop.operands[ops.Loop.operand_number(index)] = _negated(initial)
        with rewrite.after(loop):
            restored = _negated(result)
        result.replace_all_uses_except(restored, restored.owner.operation)


def _terms(tile: ir.Value, sign: int, user: ir.Operation) -> list[Term] | None:
    """The dots that a tile is the sum of, in order; None unless they serve only `user`."""
    if inspect.constant_of(tile) == 0:
        return []
    op = inspect.producer(tile)
    if op is None or op.block != user.block or len(inspect.users(tile)) != 1:
        return None
    if position_of(op) != position_of(user):  # a hand schedule has parted them
        return None
    if ops.is_dot(op):
        earlier = _terms(op.operands[ACCUMULATOR], sign, user)
        return None if earlier is None else [*earlier, (sign, op)]
    if op.name not in ADDITIONS + SUBTRACTIONS or not ops.is_dot(inspect.producer(op.operands[1])):
        return None
    first = _terms(op.operands[0], sign, user)
    second = _terms(op.operands[1], sign if op.name in ADDITIONS else -sign, user)
    return None if first is None or second is None else first + second


def _chained(dots: list[ir.Operation], total: ir.Value) -> ir.Value:
    for dot in dots:
        fused = dot.clone().operation
        fused.operands[ACCUMULATOR], total = total, fused.result
    return total


def _is_accumulator(value: ir.Value) -> bool:
    """A dot, a value that a loop carries, or either times something."""
    op = inspect.producer(value)
    terms = op.operands if op is not None and op.name == "arith.mulf" else [value]
    return _is_carried(value) or any(
        x is None or ops.is_dot(x) for x in map(inspect.producer, terms)
    )


def _is_carried(value: ir.Value) -> bool:
    """Perhaps with dots added to it or subtracted from it already."""
    while ops.is_dot(op := inspect.producer(value)) or _negates(op):
        value = value.owner.operands[ACCUMULATOR if ops.is_dot(op) else 1]
    return op is None


def _negates(op: ir.Operation | None) -> bool:
    return op is not None and op.name in SUBTRACTIONS and inspect.constant_of(op.operands[0]) == 0


def _negated(tile: ir.Value) -> ir.Value:
    """By subtraction, which leaves a zero positive."""
    if _negates(inspect.producer(tile)) and ops.is_dot(inspect.producer(tile.owner.operands[1])):
        return tile.owner.operands[1]
    return (Expr(constant(0, tile.type)) - tile).value
