"""Makes storage and asynchrony explicit."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, memory
from tilewright.dialect.analysis.dot_flow import accumulates, is_matrix_exp2
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import (
    Position,
    Timetable,
    is_asynchronous,
    position_of,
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
        moves = {x: memory.slots_of(x) for x in filter(memory.is_scratch, everything)}
        target = inspect.target_of(function)
        for op in everything:
            if is_asynchronous(op, target):
                _wait_for_initial_value(op)
                _split_dot(op)
            elif ops.store.matches(op) and types.is_shared(op.operands[0].type):
                with rewrite.before(op):
                    copy = ops.copy_out(*op.operands, **ops.window_of(op))
                _at(position_of(op), copy)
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
                _add_turns(op)
            elif attributes.get(op, attributes.PHASES):
                _add_phases(op)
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


def _at(position: Position | None, built: Any) -> Any:
    """Position an op that was just built, given as itself or as its result."""
    set_position(inspect.producer(built) if isinstance(built, ir.Value) else built, position)
    return built


def _wait_for_initial_value(dot: ir.Operation) -> None:
    """If threads read a carried result under another dot, from the first step on, ptxas wants a
    wait on the way into the loop too. It would put one in every iteration."""
    loop, (*body, end) = dot.parent, inspect.children(dot.block)
    if not (position_of(dot) and dot.result in list(end.operands)):
        return
    _, initial, carried, _ = rewrite.carried(loop, index := list(end.operands).index(dot.result))
    issues = (x for x in body if ops.is_dot(x) or ops.is_issue(x))
    first = min(filter(None, map(position_of, issues)))
    users = (rewrite.ancestor_in(dot.block, x) for x in inspect.users(carried))
    reads = filter(None, (position_of(x) for x in users if not ops.is_dot(x)))
    if any(at.stage == first.stage and at.order > first.order for at in reads):
        with rewrite.before(loop):
            waited = _at(position_of(loop), ops.dot_wait(initial, to=initial.type))
        loop.operands[ops.Loop.operand_number(index)] = waited


def _is_led(dot: ir.Operation) -> bool:
    """Whether the leader runs it, from shared memory. No schedule says when to wait for it."""
    is_shared = all(types.is_shared(x.type) for x in dot_flow.factors(dot))
    return is_shared and inspect.is_leaders(dot.parent)


def _first_reader(dot: ir.Operation) -> ir.Operation:
    """Of its result, or of that of the dots that add to it."""
    if (following := dot_flow.chains_into(dot)) is not None:
        return _first_reader(following)
    users = {rewrite.ancestor_in(dot.block, x) for x in inspect.users(dot.result)}
    return next(x for x in inspect.children(dot.block) if x in users)


def _split_dot(dot: ir.Operation) -> None:
    start, end, result = position_of(dot), wait_of(dot), dot.result.type
    operands = list(dot.operands)
    chained = start and end and end.stage > start.stage and accumulates(dot)
    with rewrite.before(dot):
        issue = ops.dot_issue if ops.dot.matches(dot) else ops.scaled_dot_issue
        settings = {name: attributes.get(dot, name) for name in issue.required | issue.optional}
        in_flight = _at(start, issue(*operands, to=result, **settings))
    following, is_led = dot_flow.chains_into(dot), _is_led(dot)
    with rewrite.before(_first_reader(dot) if is_led else dot, dot):
        finished = _at(end, ops.dot_wait(in_flight, to=result))
        for operand in dot_flow.factors(dot):
            _at(end, ops.hold(operand))
    if following is not None and (is_led or (end and (position_of(following) or end) < end)):
        finished = in_flight  # the next dot takes the accumulator in flight
    elif chained:
        # The next iteration takes the accumulator in flight; only the loop's result is waited for.
        loop, finished = dot.parent, in_flight
        total = loop.results[next(iter(dot.result.uses)).operand_number]
        with rewrite.after(loop):
            waited = _at(position_of(loop), ops.dot_wait(total, to=result))
        total.replace_all_uses_except(waited, waited.owner.operation)
    rewrite.replace(dot, [finished])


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
        attributes.put(_at(start, op), attributes.ROLE, attributes.get(load, attributes.ROLE))

    index = {op: number for number, op in enumerate(inspect.children(block))}

    def in_time(users: Any) -> list[ir.Operation]:
        local = {rewrite.ancestor_in(block, user) for user in users} or {load}
        return sorted(local, key=lambda op: (position_of(op) or (), index[op]))

    users, last = in_time(inspect.users(load.result)), in_time(memory.readers(load.result))[-1]
    with rewrite.before(min(users, key=index.__getitem__), load):
        at = wait_of(load) if attributes.get(load, attributes.WAIT) else position_of(users[0])
        landed = _at(at, ops.await_(ring, sequence, to=tile))
    with rewrite.after(last), load.location:
        _at(position_of(last), ops.release(ring, sequence))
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
            one = _at(position_of(load), value_of(1))
            return entry, _at(position_of(load), (Expr(entry) + one).value)
    inside = next(op for op in (load, *inspect.ancestors(load)) if op.parent == holder).block
    numbers = []

    def advance(nested: ir.Block, count: ir.Value) -> ir.Value:
        if nested == inside:
            number, count = _count(load, nested, count)
            numbers.append(number)
        return count

    holder = rewrite.add_result(holder, entry, advance)
    return numbers[0], holder.results[len(holder.results) - 1]


def _is_arithmetic(op: ir.Operation) -> bool:
    is_local = ops.has(op, Trait.ELEMENTWISE) or ops.exponent.matches(op)
    return is_local and types.is_float(op.result.type) and len(types.shape_of(op.result.type)) > 1


def _add_phases(loop: ir.Operation) -> None:
    """Phases with a dot run at a higher priority, so the other warpgroup's loads fill in.

    If the other phases have arithmetic on tiles, they go first: the dots would starve it.
    """
    starts, body = sorted(attributes.get(loop, attributes.PHASES)), inspect.body(loop)
    dots = [at.order for at in map(position_of, dot_flow.dots_in(body)) if at]
    work = [
        at.order for at in map(position_of, filter(_is_arithmetic, inspect.children(body))) if at
    ]
    spans = list(itertools.pairwise([*starts, math.inf]))
    has_dots = [any(start <= order < end for order in dots) for start, end in spans]
    others = (span for span, is_dot in zip(spans, has_dots) if not is_dot)
    yields = any(start <= order < end for start, end in others for order in work)
    if has_dots[-1] and not has_dots[0]:  # the loop's own scalars then go with the memory work
        orders = (at.order for at in map(wait_of, inspect.children(body)) if at)
        starts[0] = max(starts[-1], *orders) + 1
    with ir.InsertionPoint.at_block_begin(body), loop.location:
        for start, is_dot in zip(starts, has_dots):
            _at(Position(0, start), ops.phase(priority=int(is_dot != yields)))
    if attributes.get(loop, attributes.STAGGER) == "skew":
        with rewrite.before(loop):
            _at(position_of(loop), ops.skew(phases=1))
        with rewrite.after(loop):
            _at(position_of(loop), ops.skew(phases=0))
    for name in (attributes.PHASES, attributes.STAGGER):
        attributes.put(loop, name, None)


def _add_turns(loop: ir.Operation) -> None:
    """A turn lasts from a step's first dot to its last, in the stage of the earliest.

    Exponentials between the two are what the warpgroups share; then it ends just before the last.
    Unless the schedule is by hand, dots that follow a wait for a result come after the turn.
    """
    attributes.put(loop, attributes.STAGGER, None)
    body = [(position_of(op) or Position(0, 0), op) for op in inspect.children(inspect.body(loop))]
    body.sort(key=lambda entry: entry[0].order)
    turn = list(itertools.dropwhile(lambda entry: not ops.is_issue(entry[1]), body))
    if not turn:
        raise inspect.error_at(loop, "turns need a loop with an asynchronous dot directly in it")
    if "by_hand" not in dict(attributes.get(loop, attributes.RECIPES, ())):
        turn = list(itertools.takewhile(lambda entry: not _gives_work(entry[1]), turn))
    timed = [(at, op) for at, op in turn if ops.is_issue(op)]
    stage = min(at.stage for at, _ in timed)
    (start, first), (end, last) = timed[0], timed[-1]
    with rewrite.before(first):
        _at(Position(stage, start.order), ops.take_turn())
    between = [op for at, op in body if start.order < at.order < end.order]
    with (rewrite.before if any(map(is_matrix_exp2, between)) else rewrite.after)(last):
        _at(Position(stage, end.order), ops.pass_turn())


def _gives_work(op: ir.Operation) -> bool:
    """Whether it waits for a result that the threads then work on."""
    users = inspect.users(op.result) if ops.dot_wait.matches(op) else []
    return any(not ops.is_issue(x) and not ops.yield_.matches(x) for x in users)
