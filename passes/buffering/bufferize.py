"""Makes storage and asynchrony explicit."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory, scratch_space
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.buffering import async_dots, ping_pong
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import (
    Position,
    Timetable,
    is_asynchronous,
    position_of,
    positioned,
    set_position,
    wait_of,
)

_DOT_OPS = *ops.ISSUES, ops.dot_wait.name


@dataclass(frozen=True)
class Bufferize(Pass):
    """Turn loads into rings, dots into issues and waits, and a stagger into ping-pong.

    Each new op takes its position from the op that it serves. A ring's sequence number is carried
    through every loop around it, so slots and parities need no special case anywhere. Rings that
    are filled together share one.

        %k = load; %s = dot %q, %k   ->   acquire; copy_in; publish; %k = await
                                          %f = dot_issue %q, %k; %s = dot_wait %f; release
    """

    name = "bufferize"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        for loop in filter(ops.is_loop, everything):
            _check_schedule(function, loop)
        loads = {x: budget.least_depth(x) for x in filter(memory.is_ring_load, everything)}
        moves = {x: scratch_space.slots_of(x) for x in filter(memory.is_scratch, everything)}
        target = inspect.target_of(function)
        for op in everything:
            if is_asynchronous(op, target):
                async_dots.split(op)
            elif ops.store.matches(op) and types.is_shared(op.operands[0].type):
                with rewrite.before(op):
                    copy = ops.copy_out(*op.operands, **ops.window_of(op))
                positioned(position_of(op), copy)
                op.erase()
        stages = {(x.block, (position_of(x) or Position(0, 0)).stage) for x in loads}
        depths = {x: attributes.get(x, attributes.DEPTH, least) for x, least in loads.items()}
        sequences: dict[tuple, ir.Value] = {}
        for load, depth in (depths | {x: n for x, n in moves.items() if n > 1}).items():
            if (key := (load.block, (position_of(load) or Position(0, 0)).stage)) not in sequences:
                with ir.InsertionPoint.at_block_begin(inspect.body(function)), load.location:
                    zero = value_of(0)
                sequences[key], _ = _count(load, inspect.body(function), zero)
            _make_ring(function, load, depth, sequences[key])
        for op in list(inspect.walk(function)):
            if attributes.get(op, attributes.STAGGER) == "turns":
                ping_pong.add_turns(op)
            elif attributes.get(op, attributes.PHASES):
                ping_pong.add_phases(op)
            elif ops.hold.matches(op) and ops.await_.matches(memory.origin(op.operands[0])):
                op.erase()  # its release says the same
        for block, count in Counter(block for block, _ in stages).items():
            if count == 1:
                _release_together(block)
        attributes.put(function, attributes.LEVEL, Level.BUFFERED.value)


def _check_schedule(function: ir.Operation, loop: ir.Operation) -> None:
    """Placed IR may have been edited since `schedule` checked it."""
    if any(map(position_of, inspect.children(inspect.body(loop)))):
        table = Timetable(loop, function)
        table.positions = dict.fromkeys(table.ops, Position(0, 0)) | table.positions
        table.check()


def _make_ring(function: ir.Operation, load: ir.Operation, depth: int, sequence: ir.Value) -> None:
    """For a load, or for a move into shared memory, which the math warps then do together."""
    tile, block, start = load.result.type, load.block, position_of(load)
    route = attributes.get(load, "route", "registers")
    with ir.InsertionPoint.at_block_begin(inspect.body(function)), load.location:
        ring = ops.ring(to=types.slots(), tile=tile, depth=depth, route=route)
    with rewrite.before(load):
        filling = (
            ops.acquire(ring, sequence),
            ops.fill(ring, sequence, *load.operands)
            if ops.move.matches(load)
            else ops.copy_in(ring, sequence, *load.operands, **ops.window_of(load)),
            ops.publish(ring, sequence),
        )
    for name in (attributes.ONCE, attributes.COMMON):
        attributes.put(filling[1], name, attributes.get(load, name))
    for op in filling:
        attributes.put(
            positioned(start, op), attributes.ROLE, attributes.get(load, attributes.ROLE)
        )

    index = {op: number for number, op in enumerate(inspect.children(block))}

    def in_time(users: Any) -> list[ir.Operation]:
        local = {rewrite.ancestor_in(block, user) for user in users} or {load}
        return sorted(local, key=lambda op: (position_of(op) or (), index[op]))

    users, last = in_time(inspect.users(load.result)), in_time(memory.readers(load.result))[-1]
    with rewrite.before(min(users, key=index.__getitem__), load):
        at = wait_of(load) if attributes.get(load, attributes.WAIT) else position_of(users[0])
        landed = positioned(at, ops.await_(ring, sequence, to=tile))
    with rewrite.after(last), load.location:
        positioned(position_of(last), ops.release(ring, sequence))
    rewrite.replace(load, [landed])


def _release_together(block: ir.Block) -> None:
    """Release side by side the slots that threads read in one stage, so that they share a fence.

    The block's rings are all filled in one stage, so none waits for these to be free. Only a line,
    which is soon fetched again, is held across a dot.
    """
    timed = [(at, op) for op in inspect.children(block) if (at := position_of(op))]
    timed.sort(key=lambda entry: entry[0])
    fenced = [
        x for x in timed if ops.release.matches(x[1]) and memory.readers_to_fence(x[1].operands[0])
    ]
    if fenced:  # what threads write for dots is fenced anyway
        fenced += [x for x in timed[timed.index(fenced[-1]) :] if _writes_for_dots(x[1])][:1]
    for second, first in itertools.pairwise(op for _, op in reversed(fenced)):
        start, end = position_of(first), position_of(second)
        assert start and end
        ring = inspect.producer(first.operands[0])
        is_line = len(types.shape_of(attributes.get(ring, "tile"))) == 1
        has_dots = any(
            op.name in _DOT_OPS and start.order < at.order < end.order for at, op in timed
        )
        if start.stage == end.stage and (is_line or not has_dots):
            first.move_before(second)
            set_position(first, end)


def _writes_for_dots(op: ir.Operation) -> bool:
    is_read = memory.is_scratch(op) and any(map(ops.is_issue, memory.readers(op.result)))
    return is_read or ops.fill.matches(op)


def _count(load: ir.Operation, block: ir.Block, entry: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Count the runs of `load` through `block`: its number, and the count at the block's end."""
    holder = rewrite.ancestor_in(block, load)
    if holder == load:
        with rewrite.before(load):
            one = positioned(position_of(load), value_of(1))
            return entry, positioned(position_of(load), (Expr(entry) + one).value)
    inside = next(op for op in (load, *inspect.ancestors(load)) if op.parent == holder).block
    numbers = []

    def advance(nested: ir.Block, count: ir.Value) -> ir.Value:
        if nested == inside:
            number, count = _count(load, nested, count)
            numbers.append(number)
        return count

    holder = rewrite.add_result(holder, entry, advance)
    return numbers[0], holder.results[len(holder.results) - 1]
