"""Chooses each dot's instruction, how the warps divide it, and its operands' layouts."""

import math
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, standard_layouts, types
from tilewright.dialect.layout import Layout
from tilewright.dialect.layout_tables import Threads
from tilewright.dialect.matrix import MatrixInstruction
from tilewright.dialect.targets import Target

MAX_GROUPS = 4
_MAX_ASYNCHRONOUS_GROUPS = 3  # a fourth would leave each too few registers for an accumulator
_ACCUMULATOR_REGISTERS = 192  # more warps are used rather than more of these
_LARGE_TILE = 4096


@dataclass(frozen=True)
class DotPlan:
    instruction: MatrixInstruction | None
    accumulator: Layout
    operands: tuple[Layout | None, ...] = (None, None)  # None is read from shared memory


def loaded_by(tile: ir.Value) -> ir.Operation | None:
    """The load that a tile comes from, perhaps transposed."""
    op = inspect.producer(tile)
    while op is not None and ops.transpose.matches(op):
        op = inspect.producer(op.operands[0])
    return op if ops.load.matches(op) else None


def contiguous_axis(access: ir.Operation) -> int | None:
    """The axis of a loaded or stored tile that has unit stride in memory."""
    strides = types.strides_of(ops.operand(access, "view").type)
    dims = attributes.get(access, "dims")
    return next((axis for axis, dim in enumerate(dims) if strides[dim] == 1), None)


def works_by_rows(function: ir.Operation) -> bool:
    """Whether products are reduced or multiplied again, which is free if a row is one warp's."""
    names = [op.name for op in inspect.walk(function)]
    return names.count(ops.dot.name) > 1 or ops.reduce.name in names


def options(dot: ir.Operation, target: Target, warps: int) -> list[tuple[MatrixInstruction, int]]:
    """The instructions that fit, each with a number of groups that stand side by side."""
    element, *sizes = inspect.signature_of(dot)
    return [(x, split) for x in target.matrix for split in x.splits(element, *sizes, warps)]


def plan(dot: ir.Operation, target: Target, threads: Threads, by_rows: bool) -> DotPlan:
    (m, n), a = dot.result.type.shape, dot.operands[0]
    k, warps = a.type.shape[1], threads.warps

    def cost(option: tuple[MatrixInstruction, int]) -> tuple[int, ...]:
        """Large fragments hide most other work; plain products draw less power with small ones."""
        side, split = option[0].fragment.shape[0], option[1]
        return (split, -side) if by_rows else (side, m * split // warps + n // split)

    if not (choices := options(dot, target, warps)):
        # A thread's patch is nearly square, which needs the fewest reads for each product.
        return DotPlan(None, standard_layouts.blocked((m, n), threads, minor_lanes=16))
    instruction, split = min(choices, key=cost)
    accumulator = instruction.accumulator(m, n, warps, split)
    if instruction.asynchronous:
        operand = None if loaded_by(a) else instruction.accumulator(m, k, warps)
        return DotPlan(instruction, accumulator, (operand, None))
    run = instruction.runs(k)[-1 if loaded_by(a) else 0]
    return DotPlan(
        instruction, accumulator, tuple(instruction.operands(m, n, k, warps, split, run))
    )


def default_warps(function: ir.Operation, target: Target) -> int:
    """As many groups as every matrix instruction can use well; without one, by the largest tile."""
    group = target.group_warps
    everything = list(inspect.walk(function))
    dots = [op for op in filter(ops.dot.matches, everything) if options(op, target, group)]
    if not dots:
        sizes = [math.prod(types.shape_of(x.type)) for op in everything for x in op.results]
        return 2 * group if max(sizes, default=0) >= _LARGE_TILE else group
    widest = target.matrix[0]
    if widest.asynchronous:
        counts = range(group * _MAX_ASYNCHRONOUS_GROUPS, 0, -group)
        return next(n for n in counts if all(options(dot, target, n) for dot in dots))
    if works_by_rows(function):
        two_groups = all((widest, 1) in options(dot, target, 2 * group) for dot in dots)
    else:
        held = math.prod(dots[0].result.type.shape) // (group * target.lanes)
        two_groups = held > _ACCUMULATOR_REGISTERS and bool(options(dots[0], target, 2 * group))
    return 2 * group if two_groups else group
