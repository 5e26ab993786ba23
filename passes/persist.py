"""Turns the grid into a loop, so that one block runs many programs."""

import functools
import operator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.dialect.expr import Expr, value_of
from tilewright.passes.base import Pass
from tilewright.passes.support import rewrite


@dataclass(frozen=True)
class Persist(Pass):
    """Deal the programs to the workers in rounds, every other round backwards.

    That balances programs whose cost rises or falls along the grid. Rings outlive the loop, so the
    next program's loads run under this one's epilogue, and no grid is too large to launch.

        %i = program_id %n; body   ->   for round in 0..rounds { %i = ...; body } {tile.programs}
    """

    name = "persist"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        *body, end = inspect.children(inspect.body(function))
        if any(map(ops.worker.matches, inspect.walk(function))):
            return
        grid = next(filter(ops.program_id.matches, body), None)
        outside = _needed_by(grid, body) if grid else set()
        with rewrite.before(end, grid):
            extents = [Expr(x).maximum(0) for x in (grid.operands if grid else ())]
            total = functools.reduce(operator.mul, extents, Expr(1))
            index, count = map(Expr, ops.worker(to=[types.i32()] * 2))

            def seat(turn: Expr) -> Expr:
                return (turn & 1).equals(0).select(index, count - 1 - index)

            full = total // count
            rounds = full + (seat(full) < total % count).select(1, 0)
            loop = scf.ForOp(value_of(0), rounds.value, value_of(1))
            attributes.put(loop.operation, attributes.PROGRAMS, True)
            with ir.InsertionPoint(loop.body):
                turn = Expr(loop.induction_variable)
                program, coordinates = turn * count + seat(turn), []
                for extent in extents[:-1]:
                    coordinates.append(program % extent)
                    program //= extent
                scf.yield_([])
        for op in body:
            if op not in outside:
                op.move_before(inspect.terminator(loop.body))
        if grid:
            rewrite.replace(grid, [x.value for x in (*coordinates, program)])


def _needed_by(op: ir.Operation, body: list[ir.Operation]) -> set[ir.Operation]:
    needed = {op}
    for each in reversed(body):
        if each in needed:
            needed.update(filter(None, map(inspect.producer, rewrite.inputs(each))))
    return needed
