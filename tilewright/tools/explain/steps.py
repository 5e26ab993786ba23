"""Reads each scheduled loop as its warps issue it, from the final IR.

The expander erases positions. So before it runs, loops and their ops get marks that their copies
inherit: attributes outside the tile dialect, which every pass lets be.
"""

import bisect
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.scheduling.timetable import Position, position_of
from tilewright.tools.explain.facts import Event, Loop, Pipeline, Recipe, Wait
from tilewright.tools.explain.names import line_of, name_of, ring_of

_LOOP, _OP = "explain.loop", "explain.op"
_ACTIONS = {
    op.name: action
    for action, chosen in {
        "copy": (ops.copy_in, ops.fill),
        "load": (ops.load, ops.gather),
        "store": [op for op in ops.TABLE.values() if Trait.WRITES in op.traits],
        "dot": (ops.dot, ops.scaled_dot, ops.dot_issue, ops.scaled_dot_issue),
        "compute": (
            ops.reduce,
            ops.take,
            ops.shifted_exp2,
            ops.exponent,
            ops.apply_scales,
            ops.decode_pairs,
            ops.bit_field,
        ),
        "await": (ops.await_,),
        "wait": (ops.dot_wait, ops.copy_wait),
        "release": (ops.release,),
        "barrier": (ops.barrier, ops.phase),
        "fence": (ops.fence,),
        "take turn": (ops.take_turn,),
        "pass turn": (ops.pass_turn,),
    }.items()
    for op in chosen
}
_SPELLINGS = {ops.shifted_exp2.name: "exp2", ops.if_.name: "branch", ops.for_.name: "loop"}
_WAITING = "await", "wait", "barrier", "fence"


class _Mark(NamedTuple):
    loop: int
    order: int
    place: int  # in the loop's body
    stage: int
    lag: int  # stages behind the first that its role has
    phase: int  # -1 in a loop with none
    dot: int  # the place of the asynchronous dot that this is or waits for, or -1


def mark_loops(function: ir.Operation) -> dict[ir.Operation, Loop]:
    """For scheduled IR. The loops that it gives have no pipelines yet."""
    loops: dict[ir.Operation, Loop] = {}
    for op in inspect.walk(function):
        if ops.is_loop(op) and any(map(position_of, inspect.children(inspect.body(op)))):
            attributes.put(
                op, _LOOP, (len(loops), sorted(attributes.get(op, attributes.PHASES, ())))
            )
            recipes = tuple(Recipe(*x) for x in attributes.get(op, attributes.RECIPES, ()))
            stagger = attributes.get(op, attributes.STAGGER, "none")
            loops[op] = Loop(line_of(op), recipes, stagger, ())
    return loops


def mark_ops(function: ir.Operation) -> None:
    """For IR that is about to be expanded."""
    for loop in (op for op in inspect.walk(function) if _LOOP in op.attributes):
        number, phases = attributes.get(loop, _LOOP)
        body = inspect.children(inspect.body(loop))[:-1]
        positions = {op: position_of(op) or Position(0, 0) for op in body}
        first = min((at.stage for at in positions.values()), default=0)
        dots = {op: index for index, op in enumerate(body) if ops.is_issue(op)}
        for index, (op, (stage, order)) in enumerate(positions.items()):
            phase = bisect.bisect(phases, order) - 1
            dot = dots.get(inspect.producer(op.operands[0]) if ops.dot_wait.matches(op) else op, -1)
            attributes.put(op, _OP, _Mark(number, order, index, stage, stage - first, phase, dot))


def with_pipelines(loops: Sequence[Loop], function: ir.Operation) -> tuple[Loop, ...]:
    """For final IR. A loop within a pipelined one has several copies, and the first is read."""
    found: list[dict[str, Pipeline]] = [{} for _ in loops]
    for steady in filter(_is_steady, inspect.walk(function)):
        body = inspect.children(inspect.body(steady))
        if not (marks := list(filter(None, map(_mark_of, body)))):
            continue
        role, fill_steps = role_of(steady), max(mark.lag for mark in marks)
        around = inspect.children(steady.block) if fill_steps else [steady]
        middle = around.index(steady)
        parts = (tuple(_events(x)) for x in (around[:middle], body, around[middle + 1 :]))
        found[marks[0].loop].setdefault(role, Pipeline(role, fill_steps, *parts))
    return tuple(
        dataclasses.replace(loop, pipelines=tuple(x for x in by_role.values() if x.steady))
        for loop, by_role in zip(loops, found)
    )


def other_waits(function: ir.Operation) -> tuple[Wait, ...]:
    """Those that `with_pipelines` does not put in a steady step."""
    counts = Counter(
        (role_of(op), event_of([op]))
        for op in inspect.walk(function)
        if action_of(op) in _WAITING and not _is_in_a_step(op)
    )
    return tuple(Wait(role, event, count) for (role, event), count in counts.items())


def _events(stretch: Sequence[ir.Operation]) -> Iterator[Event]:
    def identity(op: ir.Operation) -> object:
        """The same for the ops of one event."""
        mark = _mark_of(op)
        if mark is None or action_of(op) != "compute":
            return op
        return steps[op], mark.stage, mark.order, line_of(op)

    steps = _steps(stretch)
    for _, run in itertools.groupby(filter(action_of, stretch), identity):
        group = list(run)
        step, mark = steps[group[0]], _mark_of(group[0])
        event = dataclasses.replace(event_of(group), step=step)
        if mark is not None:
            event = dataclasses.replace(
                event,
                stage=mark.stage,
                order=mark.order,
                phase=None if mark.phase < 0 else mark.phase,
                trip=step - mark.lag,
                dot=None if mark.dot < 0 else mark.dot,
            )
        yield event


def _steps(stretch: Sequence[ir.Operation]) -> dict[ir.Operation, int]:
    """A step ends where the order starts over. An op with no mark serves the one after it."""
    steps: dict[ir.Operation, int] = {}
    step, previous, unmarked = 0, None, []
    for op in stretch:
        unmarked.append(op)
        if mark := _mark_of(op):
            step += previous is not None and mark <= previous
            steps |= dict.fromkeys(unmarked, step)
            previous, unmarked = mark, []
    return steps | dict.fromkeys(unmarked, step)


def event_of(run: Sequence[ir.Operation]) -> Event:
    op = max(run, key=_weight)
    action, ring = action_of(op), ring_of(op)
    if action in ("compute", "nested"):
        name = _spelling(op)
    elif action in ("barrier", "fence", "take turn", "pass turn"):
        name = ""  # their locations are those of the ops that they serve
    else:
        name = name_of(op)
    return Event(
        action,
        name,
        tuple(map(_spelling, filter(action_of, inspect.walk(op) if action == "nested" else run))),
        line_of(op),
        ring=None if ring is None else _rings_beside(ring).index(ring),
        pending=attributes.get(op, "pending"),
        scope="role" if ops.phase.matches(op) else attributes.get(op, "scope"),
    )


def _rings_beside(ring: ir.Operation) -> list[ir.Operation]:
    return list(filter(ops.ring.matches, inspect.children(ring.block)))


def action_of(op: ir.Operation) -> str:
    """Empty for scalar arithmetic, ops that only rename registers, `acquire` and `publish`."""
    if op.name in _ACTIONS:
        return _ACTIONS[op.name]
    if op.regions:
        actions = set(map(action_of, inspect.walk(op))) - {""}
        return "nested" if actions - {"compute"} else "compute" if actions else ""
    if op.name in (ops.move.name, ops.slice_.name, ops.reflow.name):
        if types.is_shared(op.result.type):
            return "write"
        return "read" if types.is_shared(op.operands[0].type) else ""
    is_arithmetic = ops.has(op, Trait.ELEMENTWISE)
    return "compute" if is_arithmetic and types.is_tile(op.results[0].type) else ""


def _weight(op: ir.Operation) -> tuple[int, bool]:
    """Of arithmetic on equal tiles, an exponential or the like says most about a run."""
    sizes = (math.prod(types.shape_of(x.type)) for x in (*op.operands, *op.results))
    return max(sizes, default=0), op.name.startswith("math.") or ops.shifted_exp2.matches(op)


def _spelling(op: ir.Operation) -> str:
    if attributes.get(op, attributes.LIKELY):
        return "mask"
    name = _SPELLINGS.get(op.name, op.name.partition(".")[2])
    return attributes.get(op, "kind") if ops.reduce.matches(op) else name


def _mark_of(op: ir.Operation) -> _Mark | None:
    fields = attributes.get(op, _OP)
    return fields and _Mark(*fields)


def _is_steady(op: ir.Operation) -> bool:
    return attributes.STEADY in op.attributes


def _is_in_a_step(op: ir.Operation) -> bool:
    return _is_steady(op.parent) and any(map(_mark_of, inspect.children(op.block)))


def role_of(op: ir.Operation) -> str:
    *_, inner, outer = op, op, *inspect.ancestors(op)
    is_split = outer.name == "scf.if" and ops.in_role.matches(inspect.producer(outer.operands[0]))
    return "load" if is_split and inner.block == inspect.body(outer) else "math"
