"""Fetches the next tiles into registers while shared memory holds the present ones."""

from mlir import ir

from tilewright.dialect import inspect, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.dot_flow import accumulates, is_decoded, is_packed
from tilewright.passes.placement import staging
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import Position, Timetable


def register_prefetch(table: Timetable) -> bool:
    """For loops that stage loaded tiles through one buffer: write[1] load[0] the rest[1].

    If nothing else would hide the writes, the last of several dots does, a step late.
    """
    writes = {op: staging.load_behind(op) for op in table.ops if memory.is_scratch(op)}
    writes = {op: load for op, load in writes.items() if load in table.index}
    if all(x.result.type.rank == 1 for x in writes):  # `prefetch-loads` needs no copy of the body
        return False
    early = table.sources_of([*writes.values(), *_packed_loads(table)])
    table.positions |= {op: Position(0, 1) if op in early else Position(1, 2) for op in table.ops}
    table.positions |= dict.fromkeys({*writes, *table.upstream(writes)} - early, Position(1, 0))
    dots = list(filter(ops.is_dot, table.ops))
    if len(dots) > 2 and _may_run_late(table, dots[-1]):
        table.positions[dots[-1]] = Position(2, 1)
    return True


def fragment_prefetch(table: Timetable) -> bool:
    """For loops whose two half dots take nothing but those tiles. Each half's reads follow the
    dot whose registers they take over:

    write[1] load[0] load scales[1] first dot[2] first reads[1] second dot[2] second reads[1]
    """
    dots = list(filter(ops.is_dot, table.ops))
    reads = [[inspect.producer(x) for x in list(dot.operands)[:2]] for dot in dots]
    if len(dots) != 2 or not all(ops.slice_.matches(half[0]) for half in reads):
        return False
    if not all(_is_read(table, x) for half in reads for x in half) or not register_prefetch(table):
        return False
    staged = table.upstream(x for half in reads for x in half)
    unstaged = set(_packed_loads(table)) - staged
    late = {op for op in table.ops if op not in staged and table.positions[op].stage}
    table.positions |= dict.fromkeys(late, Position(2, 6))
    for order, dot in ((4, dots[1]), (2, dots[0])):
        table.positions |= dict.fromkeys({dot, *table.upstream([dot])} & late, Position(2, order))
    for order, half in zip((3, 5), reads):
        table.positions |= dict.fromkeys(half, Position(1, order))
    table.positions |= dict.fromkeys(unstaged, Position(1, 1))
    return True


def _may_run_late(table: Timetable, dot: ir.Operation) -> bool:
    """Its operands then outlive the step. Those of a slice that is decoded are small."""
    if accumulates(dot):
        return budget.is_alone(table.loop)
    return any(map(is_decoded, list(dot.operands)[:2])) and not table.downstream([dot])


def _is_read(table: Timetable, op: ir.Operation | None) -> bool:
    return (
        op is not None and op in table.index and any(types.is_shared(x.type) for x in op.operands)
    )


def _packed_loads(table: Timetable) -> list[ir.Operation]:
    """Scales and other bytes, which take few registers to fetch ahead."""
    return [op for op in filter(ops.load.matches, table.ops) if is_packed(op)]
