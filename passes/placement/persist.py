"""Makes a persistent kernel: the grid becomes a loop, so that one block runs many programs."""

import functools
import operator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, memory
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass


@dataclass(frozen=True)
class Persist(Pass):
    """Assign the programs to the workers in pairs, one from each end of the grid's first axis.

    That balances programs whose cost rises or falls along it. If their dots cost the same, they go
    singly and in order instead. Rings outlive the loop, so the next program's loads run under this
    one's epilogue, and no launch limit applies to the grid.

        %i = program_id %n; body   ->   for k in 0..count { %i = ...; body } {tile.programs}
    """

    name = "persist"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        *body, end = inspect.children(inspect.body(function))
        if any(map(ops.worker.matches, inspect.walk(function))):
            return
        grid = next(filter(ops.program_id.matches, body), None)
        outside = set(rewrite.needed_by(grid.results, grid.block) if grid else ())
        for op in filter(ops.load.matches, body[: body.index(grid)] if grid else ()):
            outside.update(_if_the_same_in_every_program(op))
        with rewrite.before(end, grid):
            extents = [Expr(x).maximum(0) for x in (grid.operands if grid else [1])]
            _require_countable(extents)
            total = functools.reduce(operator.mul, extents)
            is_split = attributes.CLUSTER in function.attributes  # a cluster then works as one
            worker, workers = map(Expr, ops.cluster()[2:] if is_split else ops.worker())
            is_halved = any(attributes.COMMON in x.attributes for x in inspect.walk(function))
            if grid and (is_halved or _runs_in_order(grid)):
                assignment, loop = None, scf.ForOp(worker.value, total.value, workers.value)
            else:
                assignment = _Assignment(total, worker, workers)
                loop = scf.ForOp(value_of(0), assignment.iterations.value, value_of(1))
            attributes.put(loop, attributes.PROGRAMS, True)
            with ir.InsertionPoint(loop.body):
                number = Expr(loop.induction_variable)
                coordinates = _coordinates(
                    assignment.program(number) if assignment else number, extents
                )
                if assignment:
                    coordinates[0] = _from_both_ends(coordinates[0], extents[0])
                scf.yield_([])
        for op in body:
            if op not in outside:
                op.move_before(inspect.terminator(loop.body))
        if grid:
            rewrite.replace(grid, [x.value for x in coordinates])


def _runs_in_order(grid: ir.Operation) -> bool:
    """Whether a kernel has dots, and no loop or branch depends on its first coordinate.

    Pairs would then balance nothing, and would keep neighbours from reading an operand together.
    """

    def following(value: ir.Value) -> list[ir.Value]:
        return [x for use in value.uses if not ops.is_dot(use.owner) for x in dot_flow.made_by(use)]

    def decides(use: ir.OpOperand) -> bool:
        return ops.stop.matches(use.owner) or (use.owner.regions and not rewrite.passed_to(use))

    uses = (use for value in reachable([grid.results[0]], following) for use in value.uses)
    return any(map(ops.is_dot, inspect.walk(grid.parent))) and not any(map(decides, uses))


def _if_the_same_in_every_program(load: ir.Operation) -> list[ir.Operation]:
    """A scalar load from before the grid, with its inputs. Each program would wait for it anew."""
    sources = rewrite.needed_by(load.results, load.block)
    written = memory.written_regions(inspect.function_of(load))
    has_tiles = any(types.is_tile(x.type) for op in sources for x in op.results)
    may_differ = any(op.regions or memory.region_of(op) in written for op in sources)
    return [] if has_tiles or may_differ else sources


def _require_countable(extents: list[Expr]) -> None:
    """Programs are numbered in i32. The host checks that first, where it knows the extents."""
    if len(extents) > 1:
        sizes = (x.apply("arith.extui", to=types.integer(64)) for x in extents)
        count = functools.reduce(lambda so_far, size: so_far.minimum(2**31) * size, sizes)
        ops.assume((count < 2**31).value, enforced=True)


class _Assignment:
    """Gives each worker two programs a round. The last few go singly, which ends sooner."""

    def __init__(self, total: Expr, worker: Expr, workers: Expr) -> None:
        self.worker, self.per_round = worker, workers * 2
        rounds, rest = total // self.per_round, total % self.per_round
        tail = (rest > workers).select(2, 1)
        self.paired = (rounds + tail - 1) * 2
        self.iterations = rounds * 2 + (rest - self.worker * tail).maximum(0).minimum(tail)

    def program(self, iteration: Expr) -> Expr:
        within = (iteration < self.paired).select(self.worker * 2 + (iteration & 1), self.worker)
        return (iteration >> 1) * self.per_round + within


def _coordinates(number: Expr, extents: list[Expr]) -> list[Expr]:
    coordinates = []
    for extent in extents[:-1]:
        coordinates.append(number % extent)
        number //= extent
    return [*coordinates, number]


def _from_both_ends(number: Expr, extent: Expr) -> Expr:
    """Neighbouring numbers are the last and the first of an axis, then the next two inwards."""
    inwards = number >> 1
    return (number & 1).equals(0).select(extent - 1 - inwards, inwards)
