"""A loop's software pipeline as data: reading, completing, checking and writing it back.

Iteration `i` of an op in stage `s` runs in step `i + s`. Within a step, ops run by `order`, and in
program order where that ties.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.dot_flow import accumulates, chains_into, factors
from tilewright.dialect.ops.definition import Effect
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Target

MAX_STAGE = 15
BY_HAND = "by_hand"  # in the place of a recipe's name


class Position(NamedTuple):
    """An op's pipeline stage, and its place within a step."""

    stage: int
    order: int


class Dependence(NamedTuple):
    source: ir.Operation
    distance: int  # in iterations
    reason: str


def position_of(op: ir.Operation) -> Position | None:
    stage, order = (attributes.get(op, name) for name in (attributes.STAGE, attributes.ORDER))
    return None if stage is None and order is None else Position(stage or 0, order or 0)


def set_position(op: ir.Operation, position: Position | None) -> None:
    for name, number in zip((attributes.STAGE, attributes.ORDER), position or (None, None)):
        attributes.put(op, name, number)


def positioned(position: Position | None, built: Any) -> Any:
    """Position an op that was just built, given as itself or as its result."""
    set_position(inspect.producer(built) if isinstance(built, ir.Value) else built, position)
    return built


def wait_of(dot: ir.Operation) -> Position | None:
    wait = attributes.get(dot, attributes.WAIT)
    return Position(*wait) if wait else position_of(dot)


def record(loop: ir.Operation, name: str, reason: str) -> None:
    """Note, for `explain` and later passes, one more choice that made the loop's schedule."""
    earlier = attributes.get(loop, attributes.RECIPES, ())
    attributes.put(loop, attributes.RECIPES, (*earlier, (name, reason)))


def is_by_hand(loop: ir.Operation) -> bool:
    return BY_HAND in dict(attributes.get(loop, attributes.RECIPES, ()))


def is_asynchronous(op: ir.Operation, target: Target) -> bool:
    instruction = ops.is_dot(op) and target.instruction(attributes.get(op, "instruction"))
    return bool(instruction and instruction.asynchronous)


def describe(op: ir.Operation) -> str:
    place = inspect.place_of(op)
    return f"{op.name} (line {place.line})" if place else op.name


class Timetable:
    """Positions for the ops of one loop body, and for the waits of its dots."""

    def __init__(self, loop: ir.Operation, function: ir.Operation) -> None:
        self.loop, self.function = loop, function
        *self.ops, self.end = inspect.children(inspect.body(loop))
        self.index = {op: number for number, op in enumerate(self.ops)}
        self.positions = {op: at for op in self.ops if (at := position_of(op))}
        waits = {op: attributes.get(op, attributes.WAIT) for op in self.ops}
        self.waits = {op: Position(*wait) for op, wait in waits.items() if wait}
        self.phases = attributes.get(loop, attributes.PHASES)
        carried = dict(zip(ops.Loop(loop).carried, self.end.operands))
        self.needs = {op: list(self._data_dependences(op, carried)) for op in self.ops}
        self._add_memory_dependences(memory.written_regions(function))

    @property
    def target(self) -> Target:
        return inspect.target_of(self.function)

    @property
    def groups(self) -> int:
        return inspect.threads_of(self.function).warps // self.target.group_warps

    @functools.cached_property
    def dots(self) -> list[ir.Operation]:
        """The asynchronous ones."""
        target = self.target
        return [op for op in self.ops if is_asynchronous(op, target)]

    def upstream(self, sinks: Iterable[ir.Operation]) -> set[ir.Operation]:
        """The ops that these depend on within an iteration."""
        found: set[ir.Operation] = set()
        sinks = set(sinks)
        for op in reversed(self.ops):
            if op in sinks or op in found:
                found.update(need.source for need in self.needs[op] if need.distance == 0)
        return found

    def sources_of(self, sinks: Iterable[ir.Operation]) -> set[ir.Operation]:
        """These ops and all that they depend on, in this iteration or an earlier one."""
        work = list(sinks)
        found = set(work)
        while work:
            new = {need.source for need in self.needs[work.pop()]} - found
            found |= new
            work += new
        return found

    def downstream(self, sources: Iterable[ir.Operation], distance: int = 0) -> set[ir.Operation]:
        """The ops that depend on these, as they were `distance` iterations ago."""
        found, starts = set(), {(op, distance) for op in sources}
        for op in self.ops:
            edges = [need[:2] for need in self.needs[op]]
            if any(edge in starts or (edge[1] == 0 and edge[0] in found) for edge in edges):
                found.add(op)
        return found

    def local(self, op: ir.Operation) -> ir.Operation:
        return rewrite.ancestor_in(inspect.body(self.loop), op)

    def done(self, op: ir.Operation) -> Position:
        """When an op's result is ready, and its operands are free."""
        return self.waits.get(op, self.positions[op])

    def complete(self) -> None:
        """Position the other ops: as early as they can go, but cheap ones just before their use."""
        loose = [op for op in self.ops if op not in self.positions]
        first = Position(0, min([0, *(at.order for at in self.positions.values())]))
        self.positions |= dict.fromkeys(loose, first)
        changed = True
        while changed:
            changed = False
            for op in loose:
                earliest = max((self._after(need, op) for need in self.needs[op]), default=first)
                if self.positions[op] < earliest and earliest.stage <= MAX_STAGE:
                    self.positions[op], changed = earliest, True
        for op in reversed(self._cheap(loose)):
            users = [self.local(user) for x in op.results for user in inspect.users(x)]
            if users and self.end not in users:
                self.positions[op] = min(self.positions[user] for user in users)

    def check(self) -> None:
        self.check_order()
        for op in self.ops:
            self._check_storage(op)

    def check_order(self) -> None:
        """Raise an error that names the first broken dependence. It needs no target."""
        for op in self.ops:
            at, done = self.positions[op], self.done(op)
            if not 0 <= at.stage <= done.stage <= MAX_STAGE or done < at:
                rule = f"stages run from 0 to {MAX_STAGE}, and a wait follows its dot"
                raise inspect.error_at(op, f"{op.name} is at {_show(at)} to {_show(done)}: {rule}")
            is_pipelined = (
                ops.stop.matches(op) and len({x.stage for x in self.positions.values()}) > 1
            )
            if is_pipelined and not attributes.get(op, "idle"):
                raise inspect.error_at(op, "a loop that may stop has one stage; run foresee-exits")
            for need in self.needs[op]:
                if at < self._after(need, op):
                    when = "" if need.distance == 0 else " of an earlier iteration"
                    raise inspect.error_at(
                        op,
                        f"{op.name} at {_show(at)} {need.reason} {describe(need.source)}{when}, "
                        f"which is done only at {_show(self.done(need.source))}; move it later",
                    )

    def write(self) -> None:
        attributes.put(self.loop, attributes.PHASES, self.phases)
        for op in self.ops:
            set_position(op, self.positions[op])
            attributes.put(op, attributes.WAIT, self.waits.get(op))

    def erase(self) -> None:
        """Undo `write`."""
        attributes.put(self.loop, attributes.PHASES, None)
        for op in self.ops:
            set_position(op, None)
            attributes.put(op, attributes.WAIT, None)

    def may_be_a_ring(self, move: ir.Operation) -> bool:
        """Whether warpgroups can hand a scratch tile to later stages' dots, and so never meet."""
        is_for_dots = set(self.dots).issuperset(memory.readers(move.result))
        is_by_all = self.groups > 1 and not attributes.get(move, "by_leader")
        return is_for_dots and is_by_all and not self.target.tensor_columns

    def _check_storage(self, op: ir.Operation) -> None:
        """Only rings have a slot for each iteration in flight."""
        first, last = self.positions[op].stage, self.done(op).stage
        if op in self.waits and op not in self.dots and not memory.is_ring_load(op):
            raise inspect.error_at(op, f"this {op.name} is not asynchronous, so it has no wait")
        if (
            last > first
            and op in self.dots
            and not all(types.is_shared(x.type) for x in factors(op))
        ):
            problem = "a dot with an operand in registers is waited for in its own stage"
            raise inspect.error_at(op, problem)
        for source in filter(memory.is_scratch, map(memory.origin, rewrite.inputs(op))):
            is_later = source in self.index and self.positions[source].stage != last
            if is_later and (last > first or not self.may_be_a_ring(source)):
                problem = f"reads in stage {last} what {describe(source)} put in shared memory"
                raise inspect.error_at(op, f"{op.name} {problem} in another; give them one stage")

    def _after(self, need: Dependence, op: ir.Operation) -> Position:
        """The earliest position at which `op` sees its source done."""
        source = need.source
        is_chained = source == op and ops.is_dot(op) and accumulates(op)
        if source in self.waits and self.positions[source].stage == self.positions[op].stage:
            is_chained |= ops.dot.matches(source) and chains_into(source) == op
        stage, order = self.positions[source] if is_chained else self.done(source)
        return Position(stage - need.distance, order + (self.index[need.source] >= self.index[op]))

    def _cheap(self, candidates: list[ir.Operation]) -> list[ir.Operation]:
        """Ops that cost more to keep than to delay: spreading, staging, or made of indices."""
        cheap, of_indices = [], set()
        for op in candidates:
            if op.regions or ops.effect_of(op) != Effect.NONE or ops.is_dot(op):
                continue
            if all(need.source in of_indices for need in self.needs[op]):
                of_indices.add(op)
            is_shared = any(types.is_shared(x.type) for x in (*op.operands, *op.results))
            if (
                op in of_indices
                or ops.broadcast.matches(op)
                or (ops.has(op, Trait.PERMUTES) and is_shared)
                or memory.relabels(op)
            ):
                cheap.append(op)
        return cheap

    def _data_dependences(self, op: ir.Operation, carried: dict) -> Iterator[Dependence]:
        for value in rewrite.inputs(op):
            distance = 0
            while value in carried and distance <= len(carried):
                value, distance = carried[value], distance + 1
            if (source := inspect.producer(value)) in self.index:
                yield Dependence(source, distance, "uses the result of")

    def _add_memory_dependences(self, written: set) -> None:
        """Accesses to memory that is written keep their order, within and between iterations."""
        accesses = defaultdict(list)
        for op in self.ops:
            for region in {memory.region_of(each) for each in (op, *inspect.walk(op))} & written:
                accesses[region].append(op)
        for chain in accesses.values():
            for number, op in enumerate(chain):
                need = Dependence(
                    chain[number - 1], int(number == 0), "may touch the same memory as"
                )
                self.needs[op].append(need)


def _show(position: Position) -> str:
    return f"stage {position.stage}, order {position.order}"
