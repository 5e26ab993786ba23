"""The part of `bufferize` that turns a loop's stagger and phases into ops."""

import itertools
import math

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow
from tilewright.dialect.analysis.dot_flow import is_matrix_exp2
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.scheduling.timetable import (
    Position,
    is_by_hand,
    position_of,
    positioned,
    wait_of,
)


def add_turns(loop: ir.Operation) -> None:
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
    if not is_by_hand(loop):
        turn = list(itertools.takewhile(lambda entry: not _gives_work(entry[1]), turn))
    timed = [(at, op) for at, op in turn if ops.is_issue(op)]
    stage = min(at.stage for at, _ in timed)
    (start, first), (end, last) = timed[0], timed[-1]
    with rewrite.before(first):
        positioned(Position(stage, start.order), ops.take_turn())
    between = [op for at, op in body if start.order < at.order < end.order]
    with (rewrite.before if any(map(is_matrix_exp2, between)) else rewrite.after)(last):
        positioned(Position(stage, end.order), ops.pass_turn())


def _gives_work(op: ir.Operation) -> bool:
    """Whether it waits for a result that the threads then work on."""
    users = inspect.users(op.result) if ops.dot_wait.matches(op) else []
    return any(not ops.is_issue(x) and not ops.yield_.matches(x) for x in users)


def add_phases(loop: ir.Operation) -> None:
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
            positioned(Position(0, start), ops.phase(priority=int(is_dot != yields)))
    if attributes.get(loop, attributes.STAGGER) == "skew":
        with rewrite.before(loop):
            positioned(position_of(loop), ops.skew(phases=1))
        with rewrite.after(loop):
            positioned(position_of(loop), ops.skew(phases=0))
    for name in (attributes.PHASES, attributes.STAGGER):
        attributes.put(loop, name, None)


def _is_arithmetic(op: ir.Operation) -> bool:
    is_local = ops.has(op, Trait.ELEMENTWISE) or ops.exponent.matches(op)
    return is_local and types.is_float(op.result.type) and len(types.shape_of(op.result.type)) > 1
