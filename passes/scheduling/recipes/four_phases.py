"""For in-order chips, and loops in which one dot feeds, through other work, a second.

That work is cut at its exponentials, and each part runs under a dot of another iteration.
"""

from typing import NamedTuple

from mlir import ir

from tilewright.dialect import inspect, ops, types
from tilewright.dialect.analysis import liveness, memory
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync
from tilewright.passes.placement import staging
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import Position, Timetable

_PHASE = 10  # orders in a phase
_FULLEST = 0.75  # of its registers; half of them take only operands, so LLVM cannot use them all
_TRANSCENDENTAL = "math.exp2"


class _Route(NamedTuple):
    """A dot, and how its one operand that this loop brings to shared memory gets there."""

    dot: ir.Operation
    load: ir.Operation
    fill: ir.Operation  # the load itself, if it fills a ring
    read: ir.Operation


class _Between(NamedTuple):
    masks: set[ir.Operation]  # the branches, and all that comes before them
    early: set[ir.Operation]  # the rest before the exponentials
    late: set[ir.Operation]
    rescale: set[ir.Operation]  # of the second dot's accumulator
    inputs: set[ir.Operation]  # tiles that join the first dot's result, such as a bias


def four_phases(table: Timetable) -> bool:
    """Alternates the dots with their memory work, for two warpgroups that run one phase apart:

    first[2] exp and after[3]  | copy A[0] mask[2] read B[3] await A[1] |
    second[3] max and shift[2] | copy B[1] rescale[2] read A[1] await B[2]
    """
    routes = _routes(table)
    if not routes or Sync.PHASE not in table.target.sync or any(map(memory.is_scratch, table.ops)):
        return False
    (a, b), at = routes, table.positions
    at[a.dot], at[b.dot] = _in_phase(0, stage=2), _in_phase(2, stage=3)
    at[a.load], at[a.read] = _in_phase(1, stage=0), _in_phase(3, stage=1, step=2)
    at[b.load], at[b.read] = _in_phase(3, stage=1), _in_phase(1, stage=3, step=2)
    table.waits[a.load], table.waits[b.load] = _in_phase(1, 1, step=3), _in_phase(3, 2, step=3)

    between = _between(table, a.dot, b.dot)
    # The second dot hides any work before a mask.
    work = (op for op in table.upstream(between.masks) if ops.has(op, Trait.ELEMENTWISE))
    count = sum(op.result.type == a.dot.result.type for op in work)
    if (count > 1 and table.groups == 1) or not all(map(_has_ring, between.inputs)):
        return False
    work_at = _in_phase(2 if count > 1 else 1, stage=2, step=1)
    at |= dict.fromkeys(between.masks | between.inputs, work_at)
    fetches = (x for x in between.inputs if ops.load.matches(x) or ops.move.matches(x))
    at |= dict.fromkeys(fetches, _in_phase(1, stage=2, step=1))
    for load in filter(memory.is_ring_load, between.inputs):
        at[load], table.waits[load] = _in_phase(3, stage=0), _in_phase(3, stage=1, step=3)
    at |= dict.fromkeys(between.early, _in_phase(2, stage=2, step=1))
    at |= dict.fromkeys(between.late, _in_phase(0, stage=3))
    at |= dict.fromkeys(between.rescale, _in_phase(3, stage=2, step=1))
    table.phases = tuple(range(0, 4 * _PHASE, _PHASE))
    # A lone warpgroup gains more from a second block than from phases that leave it no room.
    table.complete()
    room = table.target.thread_registers // 2
    return table.groups > 1 or budget.registers_across_steps(table) <= room


def rotate(table: Timetable) -> bool:
    """For a warp that has its matrix unit to itself. From rings:

    await A[1] B[2] | copy A[0] B[1] first[1] exp and after[2] second[2] mask, max and shift[1]

    Through registers, the second dot has read its operand a step earlier, and hides the writes:

    | write A[1] B[2] load A[0] B[1] second[3] mask, max and shift[2] | first[1] exp and after[2]
    """
    routes = _routes(table)
    if not routes or not budget.is_alone(table.loop):
        return False
    (a, b), at = routes, table.positions
    writes = list(filter(memory.is_scratch, table.ops))
    if not {a.fill, b.fill}.issuperset(writes):
        return False
    for stage, (_, load, fill, _) in enumerate(routes):
        if fill in writes:
            writing = table.downstream([load]) & {fill, *table.upstream([fill])}
            at |= dict.fromkeys(writing, Position(stage + 1, 0))
        else:
            table.waits[load] = Position(stage + 1, 0)
        at[load] = Position(stage, 1)
    between = _between(table, a.dot, b.dot)
    at |= dict.fromkeys((a.read, a.dot), Position(1, 4))
    at |= dict.fromkeys(between.late | between.rescale | {b.read}, Position(2, 5))
    at[b.dot], early = (
        (Position(3, 2), Position(2, 3)) if writes else (Position(2, 6), Position(1, 7))
    )
    at |= dict.fromkeys(between.masks | between.early | between.inputs, early)
    table.complete()
    return budget.registers_across_steps(table) <= _FULLEST * table.target.thread_registers


def _has_ring(op: ir.Operation) -> bool:
    """Or needs none: so many stages leave few registers for a tile that is on its way."""
    if not ops.load.matches(op) or memory.is_ring_load(op):
        return True
    return liveness.registers([op.result]) <= budget.FEW_REGISTERS


def _in_phase(phase: int, stage: int, step: int = 0) -> Position:
    return Position(stage, phase * _PHASE + step)


def _routes(table: Timetable) -> tuple[_Route, _Route] | None:
    dots = list(filter(ops.dot.matches, table.ops))
    if len(dots) != 2 or dots[1] not in table.downstream(dots[:1]):
        return None
    first, second = (_route(table, dot) for dot in dots)
    return (first, second) if first and second else None


def _route(table: Timetable, dot: ir.Operation) -> _Route | None:
    found = []
    for read in filter(None, map(inspect.producer, dot.operands)):
        if ops.move.matches(read) and (fill := inspect.producer(read.operands[0])) in table.index:
            if memory.is_ring_load(fill):
                found.append(_Route(dot, fill, fill, read))
            elif memory.is_scratch(fill) and (load := staging.load_behind(fill)) in table.index:
                found.append(_Route(dot, load, fill, read))
    return found[0] if len(found) == 1 else None


def _between(table: Timetable, first: ir.Operation, second: ir.Operation) -> _Between:
    between = table.downstream([first]) - {second} - table.downstream([second])
    whole = [op for op in between if op.results and op.results[0].type == first.result.type]
    exponentials = [op for op in whole if op.name == _TRANSCENDENTAL]
    late = {*exponentials, *table.downstream(exponentials)} & between
    early = {op for op in between - late if not ops.broadcast.matches(op)}
    branches = [op for op in early if op.regions]
    masks = {*branches, *table.upstream(branches)} & early
    rescale = table.downstream([second], distance=1) & table.upstream([second])
    rescale -= table.sources_of([first])
    apart = table.upstream(early) - between - table.sources_of([first])
    loads = {x for x in apart if ops.load.matches(x) and types.is_tile(x.result.type)}
    return _Between(masks, early - masks, late, rescale, loads | table.downstream(loads) & apart)
