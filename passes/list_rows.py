"""Finds the gathers and scatters that move whole rows."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.support import indices, rewrite


@dataclass(frozen=True)
class ListRows(Pass):
    """Make a load or a store of a matrix access in which one index counts along each line, and the
    others are the same throughout it. It can then be wide, and go through a ring.

        gather %x, (broadcast %rows), (%k + iota)
        ->   load %x, %rows, (broadcast %k) {dims = [-1, 1]}
    """

    name = "list-rows"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        for op in list(inspect.walk(function)):
            if ops.gather.matches(op) or ops.scatter.matches(op):
                rewrite.rebuild(op, _by_rows)
        rewrite.remove_dead_code(function)


def _by_rows(op: ir.Operation) -> list[ir.Value] | None:
    tiles = ops.operand(op, "indices")
    spreads = [inspect.producer(x) for x in tiles]
    if tiles[0].type.rank != 2 or not all(map(ops.broadcast.matches, spreads)):
        return None
    offsets = [x.owner.operands[0] for x in tiles]
    for along in (1, 0):
        varying = [i for i, x in enumerate(spreads) if attributes.get(x, "dims") == (along,)]
        if len(varying) != 1 or (start := indices.start_of(offsets[varying[0]])) is None:
            continue
        offsets[varying[0]] = start.value
        line = types.tile([tiles[0].type.shape[1 - along]], types.i32())
        offsets = [x if x.type == line else ops.broadcast(x, to=line, dims=()) for x in offsets]
        dims = (ops.LISTED, varying[0]) if along else (varying[0], ops.LISTED)
        address = ops.operand(op, "view"), *offsets
        if ops.gather.matches(op):
            return [ops.load(*address, to=op.result.type, dims=dims)]
        ops.store(op.operands[0], *address, dims=dims)
        return []
    return None
