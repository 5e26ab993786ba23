"""Cuts a loop's one product in two, so that each half can hide different memory work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.dialect.layout import Layout
from tilewright.passes.base import Pass
from tilewright.passes.support import rewrite
from tilewright.passes.support.timetable import accumulates, position_of


@dataclass(frozen=True)
class SliceDots(Pass):
    """Halve a product that only accumulates along K, with the reads of its operands.

    Requires staged operands. A scaled one, whose lanes divide K between them, is halved along M, as
    is one with a single instruction along K.

        dot (move %a), (move %b), %c
        ->   dot (slice %a), (slice %b), (dot (slice %a), (slice %b), %c)
    """

    name = "slice-dots"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        for dot in list(filter(ops.is_product, inspect.walk(function))):
            instruction = target.instruction(attributes.get(dot, "instruction"))
            is_alone = sum(map(ops.is_product, inspect.children(dot.block))) == 1
            if instruction is None or instruction.asynchronous or position_of(dot):
                continue
            reads = map(inspect.producer, list(dot.operands)[:2])
            if not (is_alone and accumulates(dot) and all(_is_read(x, dot) for x in reads)):
                continue
            if ops.dot.matches(dot) and dot.operands[0].type.shape[1] % (2 * instruction.k) == 0:
                rewrite.rebuild(dot, _along_k)
            else:
                rewrite.rebuild(dot, _along_m)
        rewrite.remove_dead_code(function)


def _is_read(op: ir.Operation | None, dot: ir.Operation) -> bool:
    if op is None or not ops.move.matches(op):
        return False
    return op.block == dot.block and types.is_shared(op.operands[0].type)


def _halves(tile: ir.Value, axis: int, is_read: bool = False) -> Iterator[ir.Value]:
    """Each is built when it is asked for. Those of a read come straight from shared memory."""
    half = _half_of(tile, axis)
    assert half is not None
    source = tile.owner.operands[0] if is_read else tile
    for start in (0, half.shape[axis]):
        corner = (0, start) if axis else (start, 0)
        yield ops.slice_(source, to=types.with_layout(tile.type, half), offsets=corner)


def _half_of(tile: ir.Value, axis: int) -> Layout | None:
    shape = [size // 2 if dim == axis else size for dim, size in enumerate(tile.type.shape)]
    return types.layout_of(tile.type).slice((0, 0), shape)


def _like(dot: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
    named = {name: dot.attributes[name] for name in dot.attributes}
    return ir.Operation.create(dot.name, [operands[2].type], list(operands), named).result


def _along_k(dot: ir.Operation) -> list[ir.Value] | None:
    a, b, total = dot.operands
    if _half_of(a, 1) is None or _half_of(b, 0) is None:
        return None
    for halves in zip(_halves(a, 1, is_read=True), _halves(b, 0, is_read=True)):
        total = _like(dot, [*halves, total])
    return [total]


def _along_m(dot: ir.Operation) -> list[ir.Value] | None:
    a, b, total, *scales = dot.operands
    if _half_of(total, 0) is None:
        return None
    halves = zip(_halves(a, 0, is_read=True), *(_halves(x, 0) for x in (total, *scales[:1])))
    sums = [_like(dot, [left, b, *rest, *scales[1:]]) for left, *rest in halves]
    return [ops.join(*sums, to=total.type, axis=0)]
