"""Which tiles are live at once, and the registers that a thread needs for them.

`after_each_op` is exact, but needs the final order of ops. The passes that choose that order, or
the layouts, ask for the part of a loop's live set that is settled by then.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis.dot_flow import ACCUMULATOR, dots_in
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.ops.traits import Trait

_ADDITIONS = "arith.addf", "math.fma"
_ARITHMETIC = Trait.ELEMENTWISE | Trait.REPEATS


def registers(tiles: Iterable[ir.Value], threads: Threads | None = None) -> int:
    """Of one thread. With `threads`, tiles need no layouts, and count as evenly spread."""
    if threads:
        return sum(types.bytes_of(x.type) for x in tiles) // (4 * threads.warps * threads.lanes)
    return sum(types.layout_of(x.type).registers * types.bits_of(x.type) for x in tiles) // 32


def after_each_op(
    block: ir.Block, outside: frozenset[ir.Value] = frozenset()
) -> Iterator[tuple[ir.Operation, int]]:
    """The registers that are live after each op, last op first. `outside` outlives the block.

    Arithmetic is left out, since it can run element by element.
    """
    return _after_each_op(block, {x: _own_registers(x) for x in outside})


def _after_each_op(
    block: ir.Block, live: dict[ir.Value, int]
) -> Iterator[tuple[ir.Operation, int]]:
    count = sum(live.values())
    for op in reversed(inspect.children(block)):
        if op.results and not ops.has(op, _ARITHMETIC):
            yield op, count
        count -= sum(live.pop(x, 0) for x in op.results)
        tiles = (x for x in rewrite.inputs(op) if x not in live and types.is_tile(x.type))
        read = {x: _own_registers(x) for x in tiles}
        for inner in inspect.blocks(op):
            # What a loop reads from outside, it needs again in its next iteration.
            within = inspect.walk(op) if ops.is_loop(op) else ()
            again = {x: read[x] for each in within for x in each.operands if x in read}
            yield from _after_each_op(inner, live | again)
        count += sum(read.values())
        live |= read


def _own_registers(tile: ir.Value) -> int:
    is_free = types.is_addressed(tile.type) or ops.has(inspect.producer(tile), Trait.REPEATS)
    return 0 if is_free else registers([tile])


def accumulators(dots: Sequence[ir.Operation]) -> set[ir.Value]:
    """One for each chain of dots, since a dot adds in place."""
    return {dot.result for dot in dots} - {dot.operands[ACCUMULATOR] for dot in dots}


def accumulator_registers(block: ir.Block, threads: Threads) -> int:
    return registers(accumulators(dots_in(block)), threads)


def in_flight(dots: Sequence[ir.Operation]) -> list[ir.Value]:
    """What is live while all these async dots run, with the carried sums that they will join."""
    waits = [x for dot in dots for x in inspect.users(dot.result) if ops.dot_wait.matches(x)]
    users = (x for op in (*dots, *waits) for x in inspect.users(op.result))
    terms = (x for op in users if op.name in _ADDITIONS for x in op.operands)
    carried = [x for x in terms if inspect.producer(x) is None]
    return [*carried, *(x for dot in dots for x in (dot.operands[0], dot.result))]


def across_stages(stages: Mapping[ir.Operation, int]) -> set[ir.Value]:
    """What is live between a pipelined loop's steps: its accumulators, the tiles from outside, and
    those that a later stage reads."""
    held = accumulators(list(filter(ops.is_dot, stages)))
    for op, stage in stages.items():
        for tile in list(op.operands)[: ACCUMULATOR if ops.is_dot(op) else None]:
            source = inspect.producer(tile)
            if source is not None and stages.get(source, -1) < stage and types.is_tile(tile.type):
                held.add(tile)
    return held
