"""Fetches the next tiles into registers while shared memory holds the present ones."""

from mlir import ir

from tilewright.dialect import inspect, ops
from tilewright.passes.support import memory
from tilewright.passes.support.dot_plans import loaded_by
from tilewright.passes.support.timetable import Position, Timetable


def register_prefetch(table: Timetable) -> bool:
    """For loops that stage loaded tiles through one buffer: write[1] load[0] read[1] the rest[1]."""
    writes = {op: _source(op) for op in table.ops if memory.is_scratch(op)}
    writes = {op: load for op, load in writes.items() if load in table.index}
    if not writes:
        return False
    early = table.sources_of(writes.values())
    table.positions |= {op: Position(0, 1) if op in early else Position(1, 2) for op in table.ops}
    table.positions |= dict.fromkeys({*writes, *table.upstream(writes)} - early, Position(1, 0))
    return True


def fragment_prefetch(table: Timetable) -> bool:
    """For loops whose one dot reads only those tiles: write[1] load[0] dot[2] read[1]."""
    dots = list(filter(ops.dot.matches, table.ops))
    if len(dots) != 1 or not register_prefetch(table):
        return False
    reads = list(map(inspect.producer, list(dots[0].operands)[:2]))
    if not all(
        ops.move.matches(x) and x in table.index and not memory.is_scratch(x) for x in reads
    ):
        return False
    for op, at in table.positions.items():
        if at == Position(1, 2) and op not in table.upstream(reads):
            table.positions[op] = Position(1, 3) if op in reads else Position(2, 2)
    return True


def _source(write: ir.Operation) -> ir.Operation | None:
    tile = write.operands[0]
    turn = inspect.producer(tile)
    return loaded_by(turn.operands[0] if turn is not None and ops.move.matches(turn) else tile)
