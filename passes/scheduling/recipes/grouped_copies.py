"""Places async copies among the dots, for warps that start their own and wait by commit groups."""

from mlir import ir

from tilewright.dialect import inspect, ops
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.dot_flow import only_multiplies
from tilewright.dialect.targets import Sync
from tilewright.passes.scheduling.recipes.register_prefetch import register_prefetch
from tilewright.passes.scheduling.timetable import Position, Timetable

_THE_REST = Position(1, 2)  # as `register_prefetch` has it


def alternate(table: Timetable) -> bool:
    """For loops in which a dot on ring A feeds a dot on ring B. Each ring is filled under
    the other's dot, so one slot is enough, and one barrier serves a wait and a copy:

    await A[1] | copy B[1] first[1] await B[1] | copy A[0] between[1] second[1]
    """
    copies = _copies(table)
    if (
        Sync.COMMIT_GROUP not in table.target.sync
        or len(copies) != 2
        or any(map(memory.is_scratch, table.ops))
    ):
        return False
    (a, first), (b, second) = sorted(
        ((x, _dots_reading(table, x)) for x in copies), key=lambda pair: table.index[pair[1][0]]
    )
    before = {*first, *table.upstream(first)}
    if b in before or only_multiplies(table.loop) or second[0] not in table.downstream(first):
        return False
    at = table.positions
    at |= dict.fromkeys(table.ops, Position(1, 6)) | dict.fromkeys(before, Position(1, 3))
    at |= dict.fromkeys(table.sources_of([b]), Position(1, 0))
    at |= dict.fromkeys(table.sources_of([a]), Position(0, 0))
    table.waits[a], at[b] = Position(1, 1), Position(1, 2)
    table.waits[b], at[a] = Position(1, 4), Position(0, 5)
    return True


def spread_copies(table: Timetable) -> bool:
    """For any loop with rings. All are awaited at once, and each copy follows one slice of a
    dot. If the loop only multiplies, the last slice hides the next tile's first reads:

    await[1] | reads[1] last slice[2] copy[0] reads[1] slice[1] copy[0] reads[1] slice[1] ...
    """
    if not (copies := _copies(table)):
        return False
    at = table.positions
    if not register_prefetch(table):
        at |= dict.fromkeys(table.ops, _THE_REST)
    at |= dict.fromkeys(table.sources_of(copies), Position(0, 1))
    rest = [op for op in table.ops if at[op] == _THE_REST]
    at |= {op: Position(1, 4 * number) for number, op in enumerate(rest, 1)}
    if not (products := list(filter(ops.is_dot, rest))):
        return False
    first, last = products[0], products[-1]
    if only_multiplies(table.loop) and last != first and not table.downstream([last]):
        reads = table.upstream([first])
        at[last] = Position(2, max((at[x].order for x in reads), default=0) + 1)
    orders = sorted(at[x].order for x in products)
    for number, copy in enumerate(copies):
        # After its ring's last read, a copy would take that slot and need a barrier of its own.
        last_read = max(at[x].order for x in memory.readers(copy.result))
        at[copy] = Position(0, min(orders[min(number, len(orders) - 1)] + 1, last_read - 1))
        table.waits[copy] = Position(1, 0)
    return True


def _copies(table: Timetable) -> list[ir.Operation]:
    """The loop's ring loads, if each feeds a dot directly in it and needs none."""
    copies = list(filter(memory.is_ring_load, table.ops))
    if Sync.MBARRIER in table.target.sync or any(map(ops.is_dot, table.sources_of(copies))):
        return []
    readers = (x for copy in copies for x in memory.readers(copy.result))
    is_flat = all(x in table.index for x in readers)
    return copies if is_flat and all(_dots_reading(table, x) for x in copies) else []


def _dots_reading(table: Timetable, copy: ir.Operation) -> list[ir.Operation]:
    reads = set(memory.readers(copy.result))
    products = filter(ops.is_dot, table.ops)
    return [x for x in products if reads & {x, *map(inspect.producer, list(x.operands)[:2])}]
