"""The part of `bufferize` that turns an asynchronous dot into an issue and a wait."""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow
from tilewright.dialect.analysis.dot_flow import accumulates
from tilewright.passes.scheduling.timetable import (
    position_of,
    positioned,
    wait_of,
)


def split(dot: ir.Operation) -> None:
    _wait_for_initial_value(dot)
    start, end, result = position_of(dot), wait_of(dot), dot.result.type
    operands = list(dot.operands)
    chained = start and end and end.stage > start.stage and accumulates(dot)
    with rewrite.before(dot):
        issue = ops.dot_issue if ops.dot.matches(dot) else ops.scaled_dot_issue
        settings = {name: attributes.get(dot, name) for name in issue.required | issue.optional}
        in_flight = positioned(start, issue(*operands, to=result, **settings))
    following, is_led = dot_flow.chains_into(dot), _is_led(dot)
    with rewrite.before(_first_reader(dot) if is_led else dot, dot):
        finished = positioned(end, ops.dot_wait(in_flight, to=result))
        for operand in dot_flow.factors(dot):
            positioned(end, ops.hold(operand))
    if following is not None and (is_led or (end and (position_of(following) or end) < end)):
        finished = in_flight  # the next dot takes the accumulator in flight
    elif chained:
        # The next iteration takes the accumulator in flight; only the loop's result is waited for.
        loop, finished = dot.parent, in_flight
        total = loop.results[next(iter(dot.result.uses)).operand_number]
        with rewrite.after(loop):
            waited = positioned(position_of(loop), ops.dot_wait(total, to=result))
        total.replace_all_uses_except(waited, waited.owner.operation)
    rewrite.replace(dot, [finished])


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
            waited = positioned(position_of(loop), ops.dot_wait(initial, to=initial.type))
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
