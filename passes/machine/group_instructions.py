"""Spreads a loop's other instructions among its matrix instructions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, instruction_groups, ops, rewrite, types
from tilewright.dialect.analysis import memory, scalars, work
from tilewright.dialect.instruction_groups import Group
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.passes.base import Pass
from tilewright.passes.machine.issue_order import Stretch
from tilewright.passes.machine.take_shortcuts import is_skipped_beside_mfmas
from tilewright.passes.scheduling import budget

_SHORT_MATRIX = 16  # cycles
_BUSIEST = 1.3  # vector work for each matrix cycle, by a model that counts addresses too
_MEETINGS = ops.phase.name, ops.barrier.name
_BOUNDARIES = {*_MEETINGS, ops.if_.name, ops.for_.name, ops.yield_.name}


@dataclass(frozen=True)
class GroupInstructions(Pass):
    """End each stretch of a loop that has dots with the order in which to issue its instructions.

    A stretch runs between barriers, the slices of a dot, or branches that have dots or waits. Its
    instructions are counted from the layouts and spread by the target's issue costs, unless the
    loop's `tile.groups` states the orders.

    Packed f32 arithmetic cannot run under an MFMA, so lowering unpacks what it puts under one. In a
    loop with no phases, another warp's MFMAs may run at any time; if its vector unit has the time,
    such a loop is `tile.unpacked` throughout.

        dot; exp2; phase   ->   dot; exp2; interleave {groups = "matrix:16", hides = 24}
    """

    name = "group-instructions"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        costs = inspect.target_of(function).issue_costs
        divisors = scalars.divisors(function) if costs else {}
        for loop in inspect.loops_in(function):
            stated = attributes.get(loop, attributes.GROUPS)
            is_ordered = costs and (stated or attributes.get(loop, attributes.STEADY))
            if is_ordered and not stated:
                _raise_barriers(function, loop)
                _sink_releases(loop)
                is_unpacked = not _has_phases(loop) and _has_time(function, loop)
                attributes.put(loop, attributes.UNPACKED, is_unpacked or None)
            stretches = list(_stretches(function, loop, divisors)) if is_ordered else []
            if stated is not None and len(stated) != len(stretches):
                problem = f"this loop has {len(stretches)} stretches whose order can be stated"
                raise inspect.error_at(loop, f"{problem}, but it has groups for {len(stated)}")
            for number, (end, stretch) in enumerate(stretches):
                with rewrite.before(end, loop):
                    if stated:
                        groups = _repeated(instruction_groups.parse(stated[number]), stretch.slots)
                        ops.interleave(groups=instruction_groups.spell(groups), stated=True)
                    elif costs:
                        # A lone warp also spends a slot on each wait for an operand.
                        is_tight = attributes.UNPACKED in loop.attributes and budget.is_alone(loop)
                        taken = costs.matrix + costs.vector * is_tight
                        ops.interleave(
                            groups=instruction_groups.spell(stretch.spread()),
                            hides=stretch.cycles // stretch.slots - taken,
                            lead=stretch.lead() or None,
                        )
            attributes.put(loop, attributes.GROUPS, None)


def _raise_barriers(function: ir.Operation, loop: ir.Operation) -> None:
    """Scalars and prefetches in front of a derived barrier go behind it, where a dot hides them."""
    written, body = memory.written_regions(function), inspect.children(inspect.body(loop))

    def can_follow(op: ir.Operation) -> bool:
        if ops.load.matches(op):
            return memory.region_of(op) not in written
        kinds = [x.type for x in (*op.operands, *op.results)]
        is_light = not any(types.is_shared(x) or len(types.shape_of(x)) > 1 for x in kinds)
        return is_light and ops.effect_of(op) == Effect.NONE and not op.regions

    for number, op in enumerate(body):
        is_derived = op.name in _MEETINGS and "priority" not in op.attributes
        if is_derived and not memory.is_scratch(body[number + 1]):
            for earlier in itertools.takewhile(can_follow, reversed(body[:number])):
                op.move_before(earlier)


def _sink_releases(loop: ir.Operation) -> None:
    """Each waits for its slot's reads, which matters only when the warps next meet."""
    stop, *body = reversed(inspect.children(inspect.body(loop)))
    for op in body:
        if ops.release.matches(op):
            op.move_before(stop)
        if op.regions or ops.effect_of(op) == Effect.ORDERED:
            stop = stop if _is_detour(op) else op


def _has_phases(loop: ir.Operation) -> bool:
    body = inspect.children(inspect.body(loop))
    return any(ops.phase.matches(x) and "priority" in x.attributes for x in body)


def _has_time(function: ir.Operation, loop: ir.Operation) -> bool:
    """For unpacked arithmetic. A short matrix instruction hides too little to gain by it."""
    model, body = work.Model(function), inspect.children(inspect.body(loop))
    counted = (x for x in body if not (ops.view_of(x) or is_skipped_beside_mfmas(x) or _is_line(x)))
    asked, whole = work.total(map(model.of, counted)), Stretch(function, body, model.divisors)
    is_long = whole.cycles > _SHORT_MATRIX * whole.slots
    return is_long and asked.vector + asked.transcendental < _BUSIEST * asked.matrix


def _is_line(op: ir.Operation) -> bool:
    """Work on these is little, or on indices, which are mostly constants in the end."""
    return all(len(types.shape_of(x.type)) < 2 for x in (*op.operands, *op.results))


def _is_detour(op: ir.Operation) -> bool:
    """Whether it is a branch that matrix instructions can pass, or that a fast version drops."""
    holds = (ops.is_dot(x) or ops.effect_of(x) == Effect.ORDERED for x in inspect.walk(op))
    return ops.if_.matches(op) and not any(holds) and not inspect.loops_in(op)


def _stretches(
    function: ir.Operation, loop: ir.Operation, divisors: dict[ir.Value, int]
) -> Iterator[tuple[ir.Operation, Stretch]]:
    """Each stretch with matrix instructions, and the op that ends it."""
    run: list[ir.Operation] = []
    is_stated = attributes.GROUPS in loop.attributes
    for op in inspect.children(inspect.body(loop)):
        if op.name not in _BOUNDARIES or (not is_stated and _is_detour(op)):
            run.append(op)
            continue
        cuts = [_end_of_slice(x, run) for x in run if _is_continued(x, run)]
        for start, stop in itertools.pairwise([0, *cuts, len(run)]):
            if (stretch := Stretch(function, run[start:stop], divisors)).slots:
                yield [*run, op][stop], stretch
        run = []


def _end_of_slice(dot: ir.Operation, run: list[ir.Operation]) -> int:
    """The loads that follow it are its own, so that their addresses are found under it."""
    ends = (n for n, x in enumerate(run) if ops.slice_.matches(x) or ops.is_dot(x))
    return next(n for n in ends if n > run.index(dot))


def _is_continued(op: ir.Operation, run: list[ir.Operation]) -> bool:
    """Whether it is a slice of a dot, and the next slice's reads have begun. LLVM would mix the
    slices, and then have each instruction wait for its own read."""
    if not ops.is_dot(op):
        return False
    following = (x for x in inspect.users(op.result) if ops.is_dot(x) and x in run)
    sources = (inspect.producer(tile) for x in following for tile in list(x.operands)[:2])
    return any(map(ops.slice_.matches, set(sources).intersection(run[: run.index(op)])))


def _repeated(pattern: list[Group], matrix: int) -> list[Group]:
    """Whole patterns until they cover the matrix instructions, less any of those too many."""
    groups = []
    while matrix:
        for kind, size in pattern:
            groups.append(Group(kind, min(size, matrix) if kind == "matrix" else size))
            matrix -= groups[-1].size * (kind == "matrix")
    return groups
