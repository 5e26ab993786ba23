"""Stops LLVM and ptxas from moving work out of the place that the schedule gave it."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import dot_flow, liveness
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets.matrix import FMA
from tilewright.passes.machine.decision import Decision, Marks, earlier

_DOT_OPS = *ops.ISSUES, ops.dot_wait.name
_ROOMY_ACCUMULATORS = 160  # a thread with more of these registers has none to spare


@dataclass(frozen=True)
class PlaceAnchors(Decision):
    """Anchor the values that LLVM would sink or hoist, and pin the order where ptxas would err.

    An anchor is an empty use of registers. `tile.keep_order` becomes a `pmevent`, which only
    profilers see.

        exp2; dot_wait; mulf   ->   exp2; dot_wait {tile.anchor = "work", tile.keep_order}; mulf
    """

    name = "place-anchors"
    writes = attributes.ANCHOR, attributes.KEEP_ORDER, attributes.PINNED, attributes.INTERLEAVED

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        target, threads = inspect.target_of(function), inspect.threads_of(function)
        pinned: dict[ir.Operation, dict[int, int]] = defaultdict(dict)
        for op in everything:
            name = op.name
            if name == ops.dot_issue.name and _follows_its_operand(op):
                yield op, attributes.INTERLEAVED, True
            elif name in (*ops.ISSUES, ops.phase.name) or _follows_carried_work(op):
                yield op, attributes.ANCHOR, "work"
                yield op, attributes.KEEP_ORDER, _takes_over_registers(op) or None
            elif name == ops.dot_wait.name and _ends_exponentials(op):
                yield op, attributes.ANCHOR, "work"
                yield op, attributes.KEEP_ORDER, True
            elif name == ops.move.name and _gives_bytes_to_a_dot(op):
                yield op, attributes.ANCHOR, "packed"
            elif ops.is_loop(op):
                # Seeing the initial values, LLVM would move work from between the dots to the head.
                if any(map(ops.is_issue, inspect.children(inspect.body(op)))):
                    yield op, attributes.ANCHOR, "carried"
            elif name == ops.dot.name and not target.issue_costs and _follows_a_reduction(op):
                # ptxas would put a row's sum off until after the dot, and spill its terms.
                held = liveness.accumulator_registers(op.block, threads)
                yield op, attributes.KEEP_ORDER, held > _ROOMY_ACCUMULATORS or None
            elif name == ops.scaled_dot.name and (end := _end_of_chain(op.result)) is not None:
                instruction = target.instruction(attributes.get(op, "instruction"))
                stride = instruction.fragment.registers if instruction else 0
                pinned[inspect.Op(end.owner)][end.result_number] = stride
        for op, strides in pinned.items():
            yield op, attributes.PINNED, [strides.get(n, 0) for n in range(len(op.results))]


def _follows_its_operand(issue: ir.Operation) -> bool:
    """Whether threads decode the operand just before, outside a ping-pong turn."""
    since = set(itertools.takewhile(lambda x: x.name not in _DOT_OPS, earlier(issue)))
    if any(map(ops.take_turn.matches, since)):
        return False
    return dot_flow.is_unpacked_in_parts(issue, since)


def _takes_over_registers(issue: ir.Operation) -> bool:
    """Whether a matmul's dot starts from zero, after work on the last one's result and no branch.

    ptxas would issue it before that work, into other registers.
    """
    if not ops.dot_issue.matches(issue):
        return False
    waits = (x for x in earlier(issue) if x.name in (*_DOT_OPS, ops.await_.name))
    last = next((x for x in waits if attributes.IMPLIED not in x.attributes), None)
    is_fresh = inspect.constant_of(issue.operands[dot_flow.ACCUMULATOR]) == 0
    if last is None or not (is_fresh and ops.dot_wait.matches(last)):
        return False
    return not any(map(dot_flow.feeds_a_dot, (last, issue)))


def _ends_exponentials(wait: ir.Operation) -> bool:
    """Whether exponentials run under a dot whose result is needed right after them.

    ptxas would move that wait in front of them all. Elsewhere its choice is the faster.
    """
    if not any(ops.has(op, Trait.ELEMENTWISE) for op in inspect.users(wait.result)):
        return False
    under = itertools.takewhile(lambda x: x.name not in _DOT_OPS, earlier(wait))
    return any(map(dot_flow.is_matrix_exp2, under))


def _follows_carried_work(exponent: ir.Operation) -> bool:
    """Whether the last dot's result goes into values that only the next iteration needs.

    LLVM would sink that work past the exponent's branch. In front, it hides the shuffles' latency.
    """
    if not ops.exponent.matches(exponent):
        return False
    wait = next((x for x in earlier(exponent) if x.name in _DOT_OPS), None)
    work = inspect.users(wait.result) if wait and ops.dot_wait.matches(wait) else []
    users = {user.name for op in work for x in op.results for user in inspect.users(x)}
    return users == {ops.yield_.name}


def _gives_bytes_to_a_dot(move: ir.Operation) -> bool:
    """If it is packed before any wait for a ring, its conversions can do the packing."""
    is_held = types.bits_of(move.result.type) == 8 and types.is_in_registers(move.result.type)
    return is_held and any(map(ops.is_issue, inspect.users(move.result)))


def _follows_a_reduction(dot: ir.Operation) -> bool:
    since = itertools.takewhile(lambda op: not ops.dot.matches(op), earlier(dot))
    return attributes.get(dot, "instruction") != FMA and any(map(ops.reduce.matches, since))


def _end_of_chain(accumulator: ir.Value) -> ir.Value | None:
    """Where a scaled dot's result has to be used by all lanes; None if another takes it on.

    LLVM 22.1 does not know that the instruction needs them all, and would sink it into the branch
    of a masked store (llvm-project 178627). A use after a loop holds the dots within it.
    """
    for use in accumulator.uses:
        user = inspect.Op(use.owner)
        if ops.scaled_dot.matches(user) and use.operand_number == dot_flow.ACCUMULATOR:
            return None
        if ops.join.matches(user):
            return _end_of_chain(user.result)
        if ops.yield_.matches(user):
            return _end_of_chain(user.parent.results[use.operand_number])
    return accumulator
