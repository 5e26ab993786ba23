"""Puts what dots need in tensor memory, and gives it columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import tensor_memory
from tilewright.dialect.analysis.dataflow import Forward, State
from tilewright.dialect.analysis.dot_flow import ACCUMULATOR
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.buffering import paired_dots, tensor_tiles
from tilewright.passes.buffering.tensor_tiles import Webs
from tilewright.passes.scheduling import occupancy

_ALIGNMENT = 16  # columns

Columns = dict[ir.Value, range]  # by web


@dataclass(frozen=True)
class AllocateTensorMemory(Pass):
    """Keep each asynchronous dot's accumulator in tensor memory, with its operands that are not
    shared. A dot adds in place, and loops carry its columns.

    Requires counted waits. Threads load a result when they first use it, or else before its columns
    are written. An access that a dot in flight could disturb gets a wait. If both blocks of a
    pair load every `b`, they allocate together, and each dot spans them.

        %f = dot_issue %p, %v, %acc; %o = dot_wait %f; mulf %o
        ->   %f = dot_issue (move %p {column}), %v, (move %acc {column}); mulf (move (dot_wait %f))
    """

    name = "allocate-tensor-memory"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        target, issues = inspect.target_of(function), filter(ops.is_issue, inspect.walk(function))
        unplaced = [x for x in issues if types.is_in_registers(x.result.type)]
        if not (target.tensor_columns and unplaced):
            return
        paired_dots.pair(function)
        tensor_tiles.place(function)
        webs, shares = tensor_tiles.coalesce(function), tensor_memory.shares_of(function)
        _sink_loads(webs, None)
        columns = _columns(webs := Webs(function))
        if _span(columns) * shares > target.tensor_columns:  # results wait in registers instead
            _hoist_loads(webs)
            columns = _columns(webs := Webs(function))
            _sink_loads(webs, columns)
        if (used := _span(columns) * shares) > target.tensor_columns:
            raise inspect.error_at(
                next(filter(ops.is_issue, webs.everything)),
                f"the dots need {used} columns of tensor memory and {target.name} has "
                f"{target.tensor_columns}; use smaller tiles",
            )
        for op in filter(tensor_tiles.starts_a_web, webs.everything):
            attributes.put(op, "column", columns[webs.of(op.result)].start)
        hazards = _Hazards(webs, columns)
        hazards.flow(inspect.body(function), {})
        for op, pending in hazards.waits.items():
            with rewrite.before(op):
                ops.dot_wait(op.operands[ACCUMULATOR * ops.is_issue(op)], pending=pending)

        size = attributes.get(function, attributes.SHARED_BYTES)
        attributes.put(function, attributes.TENSOR_COLUMNS, _span(columns))
        attributes.put(function, attributes.DOT_BARRIERS, size - target.dot_barrier_bytes)
        # A block that found no columns would wait for one that may be waiting for it.
        blocks = target.tensor_columns // tensor_memory.allocation(used)
        least = occupancy.bytes_each(target, blocks + 1) + target.shared_alignment
        attributes.put(function, attributes.SHARED_BYTES, max(size, least))


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _span(columns: Columns) -> int:
    return max(x.stop + -x.stop % _ALIGNMENT for x in columns.values())


def _columns(webs: Webs) -> Columns:
    """The widest first, each at the first place that is free."""
    written = dict.fromkeys(
        map(webs.of, filter(None, map(tensor_tiles.written_by, webs.everything)))
    )
    columns: Columns = {}
    for web in sorted(written, key=lambda x: -tensor_memory.columns_of(x)):
        taken = [x for other, x in columns.items() if webs.clash(web, other)]
        starts = sorted([0, *(x.stop + -x.stop % _ALIGNMENT for x in taken)])
        places = (range(x, x + tensor_memory.columns_of(web)) for x in starts)
        columns[web] = next(x for x in places if not any(_overlap(x, y) for y in taken))
    return columns


def _sink_loads(webs: Webs, columns: Columns | None) -> None:
    """To their first use, but past no write to their web, or to their columns if they have any."""

    def disturbs(op: ir.Operation, web: ir.Value) -> bool:
        written = filter(None, map(tensor_tiles.written_by, (op, *inspect.walk(op))))
        others = set(map(webs.of, written))
        return any(_overlap(columns[web], columns[x]) for x in others) if columns else web in others

    for load in filter(tensor_tiles.is_load, webs.everything):
        block, web = inspect.children(load.block), webs.of(load.operands[0])
        users = {rewrite.ancestor_in(load.block, x) for x in inspect.users(load.result)}
        later = block[block.index(load) + 1 :]
        load.move_before(next(x for x in later if x in users or disturbs(x, web)))


def _hoist_loads(webs: Webs) -> None:
    for load in filter(tensor_tiles.is_load, webs.everything):
        if (source := inspect.producer(load.operands[0])) is not None:
            load.move_after(source)
        elif (first := inspect.children(load.block)[0]) != load:
            load.move_before(first)


class _Access(NamedTuple):
    columns: range
    writes: bool
    instruction: str | None  # of a dot


class _Hazards(Forward):
    """Finds the waits that accesses need. The state maps each access of a dot in flight to the
    number of dots issued since."""

    def __init__(self, webs: Webs, columns: Columns) -> None:
        self.webs, self.columns = webs, columns
        self.waits: dict[ir.Operation, int] = {}

    def visit(self, op: ir.Operation, state: State) -> None:
        if ops.dot_wait.matches(op):
            self._wait(state, attributes.get(op, "pending", 0))
        accesses = list(self._accesses(op))
        ages = [self.waits[op]] if op in self.waits else []
        for earlier, (age,) in state.items():
            if any(_conflict(cast(_Access, earlier), x) for x in accesses):
                ages.append(age)
        if ages:
            self.waits[op] = min(ages)
            self._wait(state, self.waits[op])
        if ops.is_issue(op):
            state.update({key: (age + 1,) for key, (age,) in state.items()})
            state.update(dict.fromkeys(accesses, (0,)))

    def _accesses(self, op: ir.Operation) -> Iterator[_Access]:
        name = attributes.get(op, "instruction")
        if (written := tensor_tiles.written_by(op)) is not None:
            yield _Access(self.columns[self.webs.of(written)], True, name)
        for index, tile in enumerate(
            op.operands if ops.is_issue(op) or ops.move.matches(op) else ()
        ):
            if types.is_tensor(tile.type) and index != ACCUMULATOR:
                yield _Access(self.columns[self.webs.of(tile)], False, name)

    @staticmethod
    def _wait(state: State, pending: int) -> None:
        for key in [key for key, (age,) in state.items() if age >= pending]:
            del state[key]


def _conflict(earlier: _Access, later: _Access) -> bool:
    """Only dots of one shape and kind, on one accumulator, are sure to run in order."""
    is_ordered = earlier == later or not (earlier.writes or later.writes)
    return _overlap(earlier.columns, later.columns) and not is_ordered
