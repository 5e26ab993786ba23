"""The one pipeline expander."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import Position, position_of, set_position

# A value of the original loop, in an iteration that is counted from some fixed step.
Instance = tuple[ir.Value, int]


@dataclass(frozen=True)
class Expand(Pass):
    """Replace each scheduled loop by a prologue, a steady loop and an epilogue.

    Requires checked positions, and leaves none. A run too short to fill the pipeline takes the
    stages one after another, so every trip count is right, zero included. After a `stop`, the
    epilogue finishes the iterations that have begun, which are idle.

        for i in 0..n { A[0]; B[1] }
        ->   if n >= 1 { A(0); for i in 1..n { A(i); B(i-1) }; B(n-1) }
    """

    name = "expand"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        loops = inspect.loops_in(function)
        for loop in reversed(loops):  # inner loops first
            if any(map(position_of, inspect.children(inspect.body(loop)))):
                _Pipeline(loop).expand()
        rewrite.remove_dead_code(function)


class _Pipeline:
    def __init__(self, loop: ir.Operation) -> None:
        self.loop = loop
        *body, end = inspect.children(inspect.body(loop))
        positions = {op: position_of(op) or Position(0, 0) for op in body}
        self.ops = sorted(body, key=lambda op: positions[op].order)
        self.stops = list(filter(ops.stop.matches, body))
        first = min(at.stage for at in positions.values())
        self.stage = {op: at.stage - first for op, at in positions.items()}
        self.last = max(self.stage.values())
        self.lower, self.upper, self.step, *initial = loop.operands
        self.counter, *arguments = inspect.body(loop).arguments
        self.initial = {(x, 0): value for x, value in zip(arguments, initial)}
        self.next = dict(zip(arguments, end.operands))
        self.made_in = {x: self.stage[op] for op in body for x in op.results} | {self.counter: 0}
        for op in body:
            set_position(op, None)

    def expand(self) -> None:
        loop = self.loop
        neighbours = set(inspect.children(loop.block))
        with rewrite.before(loop):
            if self.last == 0:
                replacement = self.steady = self._in_sequence()
            else:
                fills = self._has_iteration(self.last - 1)
                replacement = scf.IfOp(fills.value, [x.type for x in loop.results], has_else=True)
                with ir.InsertionPoint(replacement.then_block):
                    scf.yield_(self._pipelined())
                with ir.InsertionPoint(replacement.else_block):
                    scf.yield_(self._short_run())
        attributes.put(self.steady, attributes.STEADY, True)
        attributes.put(self.steady, attributes.GROUPS, attributes.get(loop, attributes.GROUPS))
        for op in set(inspect.children(loop.block)) - neighbours:  # an outer loop may be scheduled
            set_position(op, position_of(loop))
        rewrite.replace(loop, replacement.results)

    def _short_run(self) -> list[ir.Value]:
        """Fewer iterations than it takes to fill the pipeline."""
        initial = list(self.initial.values())
        if self.last != 2:
            return list(self._in_sequence().results) if self.last > 2 else initial
        once = scf.IfOp(self._has_iteration(0).value, [x.type for x in initial], has_else=True)
        with ir.InsertionPoint(once.then_block):
            scf.yield_(self._whole_iteration([self.lower, *initial]))
        with ir.InsertionPoint(once.else_block):
            scf.yield_(initial)
        return list(once.results)

    def _in_sequence(self) -> scf.ForOp:
        loop = scf.ForOp(self.lower, self.upper, self.step, list(self.initial.values()))
        with ir.InsertionPoint(loop.body):
            scf.yield_(self._whole_iteration(loop.body.arguments, in_loop=True))
        return loop

    def _whole_iteration(
        self, arguments: Iterable[ir.Value], in_loop: bool = False
    ) -> list[ir.Value]:
        known = dict(zip([(self.counter, 0), *self.initial], arguments))
        for stage in range(self.last + 1):
            self._emit(known, stage, [stage])
        for stop in self.stops if in_loop else ():
            rewrite.clone(stop, functools.partial(self._find, known, iteration=0))
        return [self._find(known, x, 1) for x in self.next]

    def _pipelined(self) -> list[ir.Value]:
        known = dict(self.initial)
        for step in range(self.last):
            known[self.counter, step] = self._counter_at(step).value
            self._emit(known, step, range(step + 1))

        # From here on, iterations are counted back from the one that enters in the present step.
        carried = self._carried()
        entering = [self._find(known, x, self.last + iteration) for x, iteration in carried]
        start = self._counter_at(self.last)
        stop = self._has_iteration(self.last).select(self.upper, start)
        loop = self.steady = scf.ForOp(start.value, stop.value, self.step, entering)
        with ir.InsertionPoint(loop.body):
            known = dict(zip([(self.counter, 0), *carried], loop.body.arguments))
            self._emit(known, 0, range(self.last + 1))
            for stop in self.stops:
                rewrite.clone(
                    stop, functools.partial(self._find, known, iteration=-self.stage[stop])
                )
            scf.yield_([self._find(known, x, iteration + 1) for x, iteration in carried])

        known = dict(zip(carried, loop.results))
        for step in range(self.last):
            self._emit(known, step, range(step + 1, self.last + 1))
        return [self._find(known, x, 0) for x in self.next]

    def _counter_at(self, iteration: int) -> Expr:
        """Constants are folded, or later analyses would have to allow for an overflow."""
        lower, step = map(inspect.constant_of, (self.lower, self.step))
        if iteration and lower is not None and step and lower + step * iteration < 2**31:
            return Expr(self.lower).like(int(lower + step * iteration))
        return Expr(self.lower) + Expr(self.step) * iteration if iteration else Expr(self.lower)

    def _has_iteration(self, iteration: int) -> Expr:
        """In 64 bits, because the counter of an iteration past the last may wrap."""
        if iteration == 0:
            return Expr(self.lower) < self.upper
        bounds = self.lower, self.upper, self.step
        lower, upper, step = (Expr(x).apply("arith.extsi", to=types.integer(64)) for x in bounds)
        return lower + step * iteration < upper

    def _emit(self, known: dict[Instance, ir.Value], step: int, stages: Iterable[int]) -> None:
        stages = set(stages)
        for op in self.ops:
            if ops.phase.matches(op):  # in every step, or skewed warpgroups would take turns
                op.clone()
            elif self.stage[op] in stages and op not in self.stops:
                iteration = step - self.stage[op]
                copy = rewrite.clone(op, functools.partial(self._find, known, iteration=iteration))
                known.update({(x, iteration): new for x, new in zip(op.results, copy.results)})

    def _find(self, known: dict[Instance, ir.Value], value: ir.Value, iteration: int) -> ir.Value:
        while (value, iteration) not in known and value in self.next:
            value, iteration = self.next[value], iteration - 1
        return known[value, iteration] if value in self.made_in or value in self.next else value

    def _carried(self) -> list[Instance]:
        """The instances that an earlier step made and that this or a later one reads."""
        # An argument exists a stage before the value that is yielded to it, and always by stage -1.
        ready = self.made_in | dict.fromkeys(self.next, -1)
        for _ in self.next:
            for argument, value in self.next.items():
                ready[argument] = max(-1, ready.get(value, 0) - 1)
        wanted = [(x, self.stage[op]) for op in self.ops for x in rewrite.inputs(op)]
        wanted += [(x, 0) for x in self.next]
        carried: dict[Instance, None] = {}
        while wanted:
            value, age = wanted.pop()
            if value not in ready or (value, -age) in carried:
                continue
            if age > ready[value]:
                carried[value, -age] = None
                wanted.append((value, age - 1))
            elif value in self.next:
                wanted.append((self.next[value], age + 1))
        return list(carried)[::-1]
