"""Finds the loads that a scheduled loop waits for, and says what would let it fetch them ahead."""

from collections.abc import Iterator, Mapping

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite
from tilewright.dialect.analysis import fetches, memory, scalars
from tilewright.passes.base import remark
from tilewright.passes.scheduling.timetable import Position, is_by_hand, position_of, wait_of

WRITTEN = "the kernel also writes '{}'; read from an array that it does not write, or unroll"
COMPUTED = "its address needs a computed tile or an earlier iteration's load; use the counter"
CONDITION = "its condition is not known an iteration early; load it before the `if`"
NO_REGISTERS = "the next tile finds no room; use smaller tiles"
ASKED = "one stage was asked for; ask for two or more"
_IN_A_BRANCH = "its ring is filled under a condition; load it before the `if`"
_NO_SLOT = "its ring has no slot to spare; use smaller tiles, or more stages if you set them"
_ONE_SLOT = (
    "this tile's ring has one slot, so its copy cannot start until the last tile is used up; use "
    "smaller tiles, or more stages if you set them"
)


def waiting_loads(function: ir.Operation) -> Iterator[ir.Operation]:
    """Those in loops with no schedule by hand, that are used in the step that issues them."""
    for load in filter(fetches.is_fetch, inspect.walk(function)):
        if not (loop := fetches.loop_of(load)) or is_by_hand(loop):
            continue
        issue, use = _issue_and_use(load, loop)
        if use is not None and use[0].stage <= issue[0].stage:
            yield load


def report(function: ir.Operation, refused: Mapping[ir.Operation, str | None]) -> None:
    """`refused` says why loads into registers stay where they are."""
    for load in filter(memory.is_ring_load, inspect.walk(function)):
        loop = fetches.loop_of(load)
        is_ahead = memory.by_load_role(load) and loop is not None
        if is_ahead and attributes.get(load, attributes.DEPTH) == 1:
            remark(function, load, _ONE_SLOT)
    for load in waiting_loads(function):
        if memory.by_load_role(load) or runs_under_a_dot(load):
            continue
        if not memory.is_ring_load(load):
            reason = refused[load]
        elif load not in scalars.early_loads(function):
            reason = COMPUTED
        else:
            reason = _IN_A_BRANCH if fetches.branches(load) else _NO_SLOT
        if reason:
            remark(function, load, f"this load is waited for in its own iteration: {reason}")


Time = tuple[Position, int]  # and the op's place in the body, which breaks ties


def _time(op: ir.Operation, loop: ir.Operation) -> Time:
    body = inspect.body(loop)
    local = rewrite.ancestor_in(body, op)
    return position_of(local) or Position(0, 0), inspect.children(body).index(local)


def _issue_and_use(load: ir.Operation, loop: ir.Operation) -> tuple[Time, Time | None]:
    """No use, if only a later iteration has one."""
    return _time(load, loop), min((_time(x, loop) for x in _users(load.result, loop)), default=None)


def _users(value: ir.Value, loop: ir.Operation) -> Iterator[ir.Operation]:
    """Looking through the branches that only hand the value on."""
    for use in value.uses:
        user = inspect.Op(use.owner)
        if not ops.yield_.matches(user):
            yield user
        elif user.parent != loop:
            yield from _users(user.parent.results[use.operand_number], loop)


def runs_under_a_dot(load: ir.Operation) -> bool:
    """Whether a dot runs between the load and its first use, and so hides some of the wait."""
    loop = fetches.loop_of(load)
    assert loop is not None
    (start, first), use = _issue_and_use(load, loop)
    assert use is not None
    block = inspect.children(load.block)
    if inspect.is_leaders(load.parent) and any(map(ops.is_dot, block[: block.index(load)])):
        return True
    for dot in filter(ops.is_dot, inspect.children(inspect.body(loop))):
        at, number = _time(dot, loop)
        if (start.order, first) < (at.order, number) < (use[0].order, use[1]):
            return True
        wait = wait_of(dot) or at
        if wait.stage > at.stage and at.order <= use[0].order < wait.order:  # still in flight
            return True
    return False
