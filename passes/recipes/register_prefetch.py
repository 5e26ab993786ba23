"""Fetches the next tiles into registers while shared memory holds the present ones."""

from mlir import ir

from tilewright.dialect import inspect, ops
from tilewright.passes.support import memory
from tilewright.passes.support.dot_plans import loaded_by
from tilewright.passes.support.timetable import Position, Timetable


def register_prefetch(table: Timetable) -> bool:
    """For loops that stage loaded tiles through one buffer: write[1] load[0] the rest[1]."""
    writes = {op: _source(op) for op in table.ops if memory.is_scratch(op)}
    writes = {op: load for op, load in writes.items() if load in table.index}
    if not writes:
        return False
    early = table.sources_of(writes.values())
    table.positions |= {op: Position(0, 1) if op in early else Position(1, 2) for op in table.ops}
    table.positions |= dict.fromkeys({*writes, *table.upstream(writes)} - early, Position(1, 0))
    return True


def fragment_prefetch(table: Timetable) -> bool:
    """For loops whose two half dots take nothing but those tiles. Each half's reads follow the
    dot whose registers they take over:

    write[1] load[0] first dot[2] first reads[1] second dot[2] second reads[1]
    """
    dots = list(filter(ops.dot.matches, table.ops))
    if len(dots) != 2 or dots[1].operands[2] != dots[0].result:
        return False
    reads = [[inspect.producer(x) for x in list(dot.operands)[:2]] for dot in dots]
    if not all(ops.slice_.matches(x) and x in table.index for half in reads for x in half):
        return False
    if not register_prefetch(table):
        return False
    table.positions |= dict.fromkeys(table.downstream(dots), Position(2, 6))
    for order, dot, half in zip((2, 4), dots, reads):
        table.positions |= {dot: Position(2, order)} | dict.fromkeys(half, Position(1, order + 1))
    return True


def _source(write: ir.Operation) -> ir.Operation | None:
    tile = write.operands[0]
    turn = inspect.producer(tile)
    return loaded_by(turn.operands[0] if turn is not None and ops.move.matches(turn) else tile)
