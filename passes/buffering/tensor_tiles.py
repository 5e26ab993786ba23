"""Which tiles are in tensor memory, which of them share their columns, and how they get there."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis.dot_flow import ACCUMULATOR, factors
from tilewright.dialect.layout import Space

Use = tuple[ir.Operation, int]  # an op, and the number of an operand


def is_load(op: ir.Operation | None) -> bool:
    return op is not None and ops.move.matches(op) and types.is_tensor(op.operands[0].type)


def is_store(op: ir.Operation | None) -> bool:
    return op is not None and ops.move.matches(op) and types.is_tensor(op.result.type)


def place(function: ir.Operation) -> None:
    """Retype the dots' results and what carries them. Threads load each as soon as it exists, and
    store what a dot or a loop takes from registers."""
    issues = list(filter(ops.is_issue, inspect.walk(function)))
    resident = _resident(issues)
    for tile in resident:
        tile.set_type(_in(Space.TENSOR, tile))
    for tile in resident:
        if others := [use for use in _uses(tile) if not _takes_it_in_place(use, resident)]:
            loaded = _load(tile)
            for op, index in others:
                op.operands[index] = loaded
    for op in inspect.walk(function):
        for index, tile in enumerate(op.operands):
            if not types.is_in_registers(tile.type) or ops.dot_wait.matches(op):
                continue
            overwrites = ops.is_issue(op) and inspect.constant_of(tile) == 0
            if _takes_it_in_place((op, index), resident) and not overwrites:
                with rewrite.before(op):
                    op.operands[index] = _moved(Space.TENSOR, tile)
    for tile in dict.fromkeys(
        x for op in issues for x in factors(op) if types.is_in_registers(x.type)
    ):
        uses = [(op, n) for op, n in _uses(tile) if ops.is_issue(op) and n != ACCUMULATOR]
        uses += [(op, n) for op, n in _uses(tile) if ops.hold.matches(op)]
        with _after(tile):
            stored = _moved(Space.TENSOR, tile)
        for op, index in uses:
            op.operands[index] = stored


def _resident(issues: list[ir.Operation]) -> dict[ir.Value, None]:
    """A loop or a branch passes on in place what is in flight, and the results of its own dots."""
    found: dict[ir.Value, None] = {}
    seen = set()
    pending = [(op.result, op, True) for op in issues]
    while pending:
        tile, dot, in_flight = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        found[tile] = None
        for use in tile.uses:
            user = inspect.Op(use.owner)
            if ops.dot_wait.matches(user):
                pending.append((user.result, dot, False))
            elif in_flight or (ops.yield_.matches(user) and user.parent in inspect.ancestors(dot)):
                pending += [(name, dot, in_flight) for name in rewrite.passed_to(use)]
    return found


def _uses(tile: ir.Value) -> list[Use]:
    return [(inspect.Op(use.owner), use.operand_number) for use in tile.uses]


def _successor(use: Use) -> ir.Value | None:
    """The value that takes over this operand's columns."""
    op, index = use
    if ops.is_issue(op):
        return op.result if index == ACCUMULATOR else None
    if ops.yield_.matches(op):
        return op.parent.results[index]
    variable = index - ops.Loop.operand_number(0)
    return op.results[variable] if ops.is_loop(op) and variable >= 0 else None


def _takes_it_in_place(use: Use, resident: dict[ir.Value, None]) -> bool:
    return ops.dot_wait.matches(use[0]) or _successor(use) in resident


def _in(space: Space, tile: ir.Value) -> ir.Type:
    return types.with_layout(tile.type, replace(types.layout_of(tile.type), space=space))


def _moved(space: Space, tile: ir.Value) -> ir.Value:
    return ops.move(tile, to=_in(space, tile))


def _after(tile: ir.Value) -> ir.InsertionPoint:
    op = inspect.producer(tile)
    return ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(tile.owner)


def _load(tile: ir.Value, waits: bool = False) -> ir.Value:
    with _after(tile), tile.location:
        return _moved(Space.REGISTERS, ops.dot_wait(tile, pending=0) if waits else tile)


def name_of(tile: ir.Value) -> ir.Value:
    """A wait gives the same tile under another name."""
    op = inspect.producer(tile)
    return name_of(op.operands[0]) if op is not None and ops.dot_wait.matches(op) else tile


class Webs:
    """A web is a set of tiles that share their columns, as when a register allocator coalesces
    values. Two webs clash if they are live together."""

    def __init__(self, function: ir.Operation) -> None:
        self.everything = list(inspect.walk(function))
        self._parents: dict[ir.Value, ir.Value] = {}
        self._clashes: dict[ir.Value, set[ir.Value]] = defaultdict(set)
        self._needed = self._needed_tiles()
        self._live_before(inspect.body(function), set())
        for loop in filter(ops.is_loop, self.everything):
            for argument, result in zip(ops.Loop(loop).carried, loop.results):
                if argument in self._needed:
                    self._join(argument, result)
        # Join first what threads have just stored, and then the uses in the deepest loops.
        ties = [x for x in self._operands(self.everything) if self._passes_on(x)]
        ties.sort(key=lambda x: (not is_store(_source(x)), -len(inspect.loops_around(x[0]))))
        self.broken = [x for x in ties if not self._join(x[0].operands[x[1]], _successor(x))]

    def of(self, tile: ir.Value) -> ir.Value:
        tile = name_of(tile)
        while tile in self._parents:
            tile = self._parents[tile]
        return tile

    def clash(self, first: ir.Value, second: ir.Value) -> bool:
        return self.of(second) in map(self.of, self._clashes[self.of(first)])

    def _join(self, first: ir.Value, second: ir.Value | None) -> bool:
        assert second is not None
        first, second = self.of(first), self.of(second)
        if first != second and not self.clash(first, second):
            self._parents[first] = second
            self._clashes[second] |= self._clashes[first]
        return self.of(first) == second

    @staticmethod
    def _operands(among: Iterable[ir.Operation]) -> Iterator[Use]:
        for op in (x for x in among if not ops.dot_wait.matches(x)):
            yield from ((op, n) for n, x in enumerate(op.operands) if types.is_tensor(x.type))

    def _passes_on(self, use: Use) -> bool:
        successor = _successor(use)
        return successor is not None and (ops.is_issue(use[0]) or successor in self._needed)

    def _needed_tiles(self) -> set[ir.Value]:
        """A loop may carry a dot only so as to wait for it."""
        uses = self._operands(x for x in self.everything if not x.regions)
        pending = [op.operands[n] for op, n in uses if not ops.yield_.matches(op)]
        needed: set[ir.Value] = set()
        while pending:
            if (tile := name_of(pending.pop())) not in needed:
                needed.add(tile)
                if (op := inspect.producer(tile)) is None:
                    pending.append(tile.owner.owner.results[tile.arg_number - 1])
                elif op.regions:
                    pending += rewrite.carried(op, tile.result_number)
        return needed

    def _read_by(self, op: ir.Operation) -> set[ir.Value]:
        uses = (x for x in self._operands([op]) if _successor(x) is None or self._passes_on(x))
        return {name_of(op.operands[n]) for _, n in uses}

    def _define(self, values: Iterable[ir.Value], live: set[ir.Value]) -> set[ir.Value]:
        made = {x for x in values if types.is_tensor(x.type) and name_of(x) == x}
        for first, second in itertools.product(made, live | made):
            self._clashes[first].add(second)
            self._clashes[second].add(first)
        return live - made

    def _live_before(self, block: ir.Block, live: set[ir.Value]) -> set[ir.Value]:
        for op in reversed(inspect.children(block)):
            live = self._define(
                (x for x in op.results if not op.regions or x in self._needed), live
            )
            if ops.is_loop(op):  # what it reads from outside, it needs in its next iteration too
                live = live | self._live_before(inspect.body(op), set())
            live = live.union(*(self._live_before(x, live) for x in inspect.blocks(op)))
            live |= self._read_by(op)
        return self._define((x for x in block.arguments if x in self._needed), live)


def _source(use: Use) -> ir.Operation | None:
    return inspect.producer(use[0].operands[use[1]])


def coalesce(function: ir.Operation) -> Webs:
    """A tile that cannot leave its columns to its successor is copied, by way of registers."""
    while (webs := Webs(function)).broken:
        op, index = next(x for x in webs.broken if not is_store(_source(x)))
        loaded = _load(op.operands[index], waits=True)
        with rewrite.before(op):
            op.operands[index] = _moved(Space.TENSOR, loaded)
    return webs


def written_by(op: ir.Operation) -> ir.Value | None:
    return op.result if is_store(op) or ops.is_issue(op) else None


def starts_a_web(op: ir.Operation) -> bool:
    """Whether it names its columns: a store, or a dot that adds to nothing."""
    return is_store(op) or (ops.is_issue(op) and not types.is_tensor(op.operands[ACCUMULATOR].type))
