"""Cuts a loop's one product in two, so that each half can hide different memory work."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.support import rewrite
from tilewright.passes.support.timetable import accumulates, position_of


@dataclass(frozen=True)
class SliceDots(Pass):
    """Halve along K a dot that only accumulates, with the reads of its operands.

    Requires staged operands.

        dot (move %a), (move %b), %c
        ->   dot (slice %a), (slice %b), (dot (slice %a), (slice %b), %c)
    """

    name = "slice-dots"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        for dot in list(filter(ops.dot.matches, inspect.walk(function))):
            instruction = target.instruction(attributes.get(dot, "instruction"))
            is_alone = sum(map(ops.dot.matches, inspect.children(dot.block))) == 1
            if instruction is None or instruction.asynchronous or position_of(dot):
                continue
            if (
                is_alone
                and accumulates(dot)
                and dot.operands[0].type.shape[1] % (2 * instruction.k) == 0
            ):
                _halve(dot)
        rewrite.remove_dead_code(function)


def _is_read(op: ir.Operation | None, dot: ir.Operation) -> bool:
    if op is None or not ops.move.matches(op):
        return False
    return op.block == dot.block and types.is_shared(op.operands[0].type)


def _halve(dot: ir.Operation) -> None:
    a, b, total = dot.operands
    (m, k), n = a.type.shape, b.type.shape[1]
    left = types.layout_of(a.type).slice((0, 0), (m, k // 2))
    right = types.layout_of(b.type).slice((0, 0), (k // 2, n))
    if left is None or right is None:
        return
    sources = [x.owner.operands[0] for x in (a, b) if _is_read(inspect.producer(x), dot)]
    if len(sources) < 2:
        return
    with rewrite.before(dot):
        for start in (0, k // 2):
            halves = (
                ops.slice_(sources[0], to=types.with_layout(a.type, left), offsets=(0, start)),
                ops.slice_(sources[1], to=types.with_layout(b.type, right), offsets=(start, 0)),
            )
            total = ops.dot(
                *halves, total, to=total.type, instruction=attributes.get(dot, "instruction")
            )
    rewrite.replace(dot, [total])
