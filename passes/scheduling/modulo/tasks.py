"""Condenses a loop into the few tasks whose order matters: its dots, and the work between them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, fetches, liveness, memory, work
from tilewright.dialect.analysis.work import Work
from tilewright.dialect.ops.definition import Effect
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.scheduling.timetable import Timetable

_FEW_REGISTERS = 8  # a line of row statistics takes no more
_FETCHING = "the loads into registers"


class Use(NamedTuple):
    task: int
    distance: int  # in iterations
    is_operand: bool = False  # of a dot, which reads it until its wait


@dataclass
class Tile:
    """A value that outlives the task that makes it, or a ring's tile."""

    maker: int | None
    registers: int = 0
    shared_bytes: int = 0
    uses: list[Use] = field(default_factory=list)
    may_be_a_ring: bool = False  # if it is made in shared memory, and so be read in a later stage


@dataclass
class Task:
    ops: list[ir.Operation]
    is_dot: bool
    work: Work = field(default_factory=Work)
    needs: set[tuple[int, int]] = field(default_factory=set)  # tasks, each with a distance
    passing_registers: int = 0  # that it takes for a while, beyond those live when it starts
    chains_into: int | None = None  # the dot that can take this one's accumulator in flight


class Graph(NamedTuple):
    tasks: list[Task]  # in an order that keeps each iteration's dependences
    tiles: list[Tile]
    fixed: int  # how many tasks stay first, so that the step hides their loads from global memory


def condense(table: Timetable) -> Graph | None:
    """None if a ring's address needs a result of the loop, or a dot is under a branch."""
    fetching = table.sources_of(filter(memory.is_ring_load, table.ops))
    nested = (x for op in table.ops for x in inspect.walk(op))
    if any(map(ops.is_dot, (*fetching, *nested))):
        return None
    groups = _groups(table, _computing(table, fetching))
    tasks = [Task(members, members[0] in table.dots) for members in groups]
    task_of = {op: number for number, task in enumerate(tasks) for op in task.ops}
    model, tiles = work.Model(table.function), _tiles(table, task_of)
    for number, task in enumerate(tasks):
        task.work = work.total(map(model.of, task.ops))
        task.needs = {x for op in task.ops for x in _needs(table, op, task_of)} - {(number, 0)}
        task.passing_registers = _passing_registers(task, number, tiles)
        if task.is_dot:
            task.chains_into = task_of.get(dot_flow.chains_into(task.ops[0]))
    leading = itertools.takewhile(lambda task: not task.is_dot, tasks)
    loading = [n for n, task in enumerate(leading, 1) if any(map(fetches.is_fetch, task.ops))]
    return Graph(tasks, list(tiles.values()), min(loading, default=0))


def _computing(table: Timetable, fetching: set[ir.Operation]) -> list[ir.Operation]:
    """The others only give addresses, indices or new names, and go wherever they are needed."""

    def starts(op: ir.Operation) -> bool:
        if memory.relabels(op) or op in fetching:
            return False
        inside = op, *inspect.walk(op)
        tiles = [x for x in rewrite.inputs(op) if types.is_tile(x.type)]
        is_data = any(
            types.is_shared(x.type) or inspect.producer(x) not in table.index for x in tiles
        )
        return is_data or any(ops.effect_of(x) != Effect.NONE or ops.is_dot(x) for x in inside)

    found = set(filter(starts, table.ops))
    while more := {x for x in table.ops if any(y.source in found for y in table.needs[x])} - found:
        found |= more
    return [x for x in table.ops if x in found and not _only_names(x)]


def _only_names(op: ir.Operation) -> bool:
    is_renaming = ops.transpose.matches(op) or ops.reshape.matches(op)
    return is_renaming or ops.has(op, Trait.REPEATS) or memory.relabels(op)


def _is_landmark(op: ir.Operation) -> bool:
    """Whether it may pay to put a dot in front of this op: it takes another unit than the ops
    before it, or frees their registers."""
    if ops.is_dot(op) or memory.is_scratch(op):
        return True
    is_slow = ops.has(op, Trait.TRANSCENDENTAL) or ops.shifted_exp2.matches(op)
    is_large = bool(op.results) and liveness.registers(_tiles_in(op.operands)[:1]) > _FEW_REGISTERS
    return is_large and (is_slow or op.name == "arith.truncf")


def _tiles_in(values: list[ir.Value]) -> list[ir.Value]:
    return [x for x in values if types.is_tile(x.type) and not types.is_shared(x.type)]


def _groups(table: Timetable, computing: list[ir.Operation]) -> list[list[ir.Operation]]:
    """Ops go together if the same landmarks come before them. One that follows none goes with its
    users, if those are one task and no dot."""
    members = set(computing)
    behind: dict[ir.Operation, frozenset] = {}
    for op in table.ops:
        needs = table.needs[op]
        marks = {(x.source, x.distance) for x in needs if x.distance and x.source in table.dots}
        marks.update(*(behind[x.source] for x in needs if not x.distance))
        behind[op] = frozenset(marks | {(op, 0)} if op in members and _is_landmark(op) else marks)
    served: dict[ir.Operation, set[Hashable]] = defaultdict(set)
    groups: dict[Hashable, list[ir.Operation]] = defaultdict(list)
    for op in reversed(table.ops):
        keys = served[op]
        if op in members:
            joins = len(keys) == 1 and keys.isdisjoint(table.dots)
            for_users = next(iter(keys)) if joins else ("before", frozenset(keys))
            early = _FETCHING if fetches.is_fetch(op) else for_users
            own = for_users if joins and _only_adds_a_tile(op) else behind[op]
            key = op if op in table.dots else own or early
            groups[key].insert(0, op)
            keys = {key}
        for need in table.needs[op]:
            served[need.source] |= set() if need.distance else keys
    return _in_order(table, list(groups.values()), groups.get(_FETCHING, []))


def _only_adds_a_tile(op: ir.Operation) -> bool:
    """Whether it selects, for one user, from a tile that others still need."""
    is_select = op.name == "arith.select" and len(inspect.users(op.result)) == 1
    return is_select and len(inspect.users(op.operands[1])) > 1


def _in_order(
    table: Timetable, groups: list[list[ir.Operation]], first: list[ir.Operation]
) -> list[list[ir.Operation]]:
    """After the first, as near to program order as their dependences allow."""
    group_of = {op: number for number, group in enumerate(groups) for op in group}
    needs = [
        {task for op in group for task, distance in _needs(table, op, group_of) if not distance}
        for group in groups
    ]
    ordered: dict[int, None] = {}
    for op in first + sorted((group[-1] for group in groups), key=table.index.__getitem__):
        pending = [group_of[op]]
        while pending:
            if missing := needs[pending[-1]] - ordered.keys() - set(pending):
                pending.append(min(missing, key=lambda x: table.index[groups[x][-1]]))
            else:
                ordered[pending.pop()] = None
    return [groups[number] for number in ordered]


def _needs(
    table: Timetable, op: ir.Operation, task_of: dict[ir.Operation, int]
) -> Iterator[tuple[int, int]]:
    for source, distance, _ in table.needs[op]:
        if source in task_of:
            yield task_of[source], distance
        elif _only_names(source) and distance <= 1:
            yield from ((task, distance + more) for task, more in _needs(table, source, task_of))


def _tiles(table: Timetable, task_of: dict[ir.Operation, int]) -> dict[ir.Value, Tile]:
    tiles: dict[ir.Value, Tile] = {}
    for op, task in task_of.items():
        for read in rewrite.inputs(op):
            value, distance = _origin(table, read)
            source = inspect.producer(value)
            maker, is_ring = (
                task_of.get(source),
                source in table.index and memory.is_ring_load(source),
            )
            is_made = maker is not None and (maker, distance) != (task, 0)
            if not types.is_tile(value.type) or not (is_made or is_ring):
                continue
            if types.is_shared(value.type):
                tile = tiles.setdefault(value, Tile(maker, shared_bytes=types.bytes_of(value.type)))
                tile.may_be_a_ring = is_made and table.may_be_a_ring(source)
            else:
                tile = tiles.setdefault(value, Tile(maker, liveness.registers([value])))
            is_operand = op in table.dots and read in list(op.operands)[: dot_flow.ACCUMULATOR]
            tile.uses.append(Use(task, distance, is_operand))
    return tiles


def _origin(table: Timetable, value: ir.Value) -> tuple[ir.Value, int]:
    """The value whose storage this one names, and how many iterations ago that was made."""
    carried, distance = dict(zip(ops.Loop(table.loop).carried, table.end.operands)), 0
    while distance <= len(carried):
        source = inspect.producer(value)
        if value in carried:
            value, distance = carried[value], distance + 1
        elif source is not None and _only_names(source) and source.operands:
            value = source.operands[0]
        else:
            break
    return value, distance


def _lateness(use: Use) -> tuple[int, int]:
    return use.distance, use.task


def _passing_registers(task: Task, number: int, tiles: dict[ir.Value, Tile]) -> int:
    """Arithmetic runs element by element, so only what the other ops meet counts."""
    if task.is_dot:
        return 0
    last_use = {x: place for place, op in enumerate(task.ops) for x in rewrite.inputs(op)}
    dying = {x for op in task.ops for x in op.results if x not in tiles}
    dying |= {x for x, tile in tiles.items() if max(tile.uses, key=_lateness).task == number}
    count = most = 0
    for place, op in enumerate(task.ops):
        ended = [x for x in _tiles_in(rewrite.inputs(op)) if last_use[x] == place]
        count += liveness.registers(_tiles_in(list(op.results)))
        count -= liveness.registers(x for x in ended if x in dying or inspect.producer(x) is None)
        if ops.reduce.matches(op) or op.regions:
            most = max(most, count)
    return most
