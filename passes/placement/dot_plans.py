"""The ways in which warps can divide one dot, and the layouts that follow from each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import fetches, liveness
from tilewright.dialect.analysis.dot_flow import (
    ACCUMULATOR,
    chains_into,
    dots_in,
    feeds_a_dot,
    follows_a_dot,
    wants_long_runs,
)
from tilewright.dialect.analysis.memory import loaded_by
from tilewright.dialect.analysis.stored_axes import stored_axis
from tilewright.dialect.layout import Layout, standard_layouts
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.targets import Target
from tilewright.dialect.targets.matrix import HALVES, PANEL, MatrixInstruction, has_paired_rows

_SHORT_LOOP = 80  # tiles computed in an iteration; attention has about 40
_REGISTERS_FOR_TILES = {4: 192, 8: 192, 12: 128}  # by math warps; 32 or more are left for the rest


class Partition(NamedTuple):
    instruction: MatrixInstruction
    warps: int  # that hold different parts of the result; any others compute copies
    split: int  # into how many parts they divide the columns
    transposed: bool  # whether they compute `b.T @ a.T`


@dataclass(frozen=True)
class DotPlan:
    instruction: MatrixInstruction | None
    accumulator: Layout
    operands: tuple[Layout | None, ...] = (None, None)  # None is read from shared memory
    scales: tuple[Layout, ...] = ()
    # Whether operands are computed in these layouts. A transpose is not: threads would read their
    # inputs by columns, and the instruction can transpose a shared tile for nothing.
    steers: bool = True

    @property
    def has_paired_rows(self) -> bool:
        is_async = self.instruction is not None and self.instruction.asynchronous
        return is_async and has_paired_rows(self.accumulator)


def options(dot: ir.Operation, target: Target, warps: int) -> Iterator[Partition]:
    """For a block of this many math warps. Any block has some if one warpgroup has."""
    element, m, n, k = inspect.signature_of(dot)
    instructions = [x for x in target.matrix if x.takes_formats(ops.formats_of(dot))]
    for used in (count for count in range(warps, 0, -1) if warps % count == 0):
        for transposed in (False, True) if ops.dot.matches(dot) else (False,):
            shape = (n, m) if transposed else (m, n)
            for instruction in instructions:
                for split in instruction.splits(element, *shape, k, used):
                    # Such thin parts save too little to repay a trade before the next dot.
                    is_thin = split > 1 and instruction.is_in_panels and shape[1] // split < PANEL
                    if not (is_thin and feeds_a_dot(dot)):
                        yield Partition(instruction, used, split, transposed)


def instruction_for(dot: ir.Operation, target: Target) -> MatrixInstruction | None:
    """One that takes the dot in some way."""
    return next((x.instruction for x in options(dot, target, target.group_warps)), None)


def plan(
    dot: ir.Operation, partition: Partition | None, target: Target, threads: Threads
) -> DotPlan:
    """The dot has been transposed already, if its partition asks for that."""
    (element, m, n, k), (a, b, *_) = inspect.signature_of(dot), dot.operands
    if partition is None:
        # A thread's patch is nearly square, which needs the fewest reads for each dot.
        return DotPlan(None, standard_layouts.blocked((m, n), threads, minor_lanes=16))
    instruction, warps, split, _ = partition
    accumulator = instruction.accumulator(m, n, warps, split)
    if ops.scaled_dot.matches(dot):
        layouts = instruction.scaled_operands(m, n, k, warps, split, ops.formats_of(dot))
        scales = tuple(filter(None, layouts[2:]))
        return DotPlan(instruction, accumulator, tuple(layouts[:2]), scales)
    if reads_across_k(dot, 0, target) and instruction.asynchronous:
        # Each read of shared memory then serves both of a thread's rows.
        paired = instruction.with_paired_rows()
        first = paired.in_registers(m, k, warps // split)
        return DotPlan(instruction, paired.accumulator(m, n, warps, split), (first, None))
    if instruction.asynchronous:
        is_plain = (warps, split) == (threads.warps, 1) and not target.tensor_columns
        is_shared = loaded_by(a) and not (is_plain and _stays_in_registers(dot, threads))
        operand = None if is_shared else instruction.in_registers(m, k, warps // split)
        is_transposed = ops.transpose.matches(inspect.producer(a)) and element in HALVES
        steers = not is_transposed or (stored_axis(a, dot.block) == 1 and not target.tensor_columns)
        return DotPlan(instruction, accumulator, (operand, None), steers=steers)
    run = instruction.runs(k)[0 if follows_a_dot(a) else -1]
    if target.ldmatrix and not any(map(wants_long_runs, (a, b))):
        run = instruction.runs(k)[0]  # which is what those reads give
    return DotPlan(
        instruction, accumulator, tuple(instruction.operands(m, n, k, warps, split, run))
    )


def reads_across_k(dot: ir.Operation, index: int, target: Target) -> bool:
    """Whether an operand comes from bytes or words whose K is not contiguous. `wgmma` cannot read
    those from shared memory, but threads can transpose them on the way to registers."""
    if not (ops.dot.matches(dot) and target.asynchronous_mma) or target.tensor_columns:
        return False
    dots, is_by_hand = (
        dots_in(dot.block),
        ops.is_loop(dot.parent) and fetches.is_scheduled(dot.parent),
    )

    def is_across(dot: ir.Operation) -> bool:
        counts_on_a_ring = is_by_hand and loaded_by(dot.operands[index])
        return stored_axis(dot.operands[index], dot.block) == index and not counts_on_a_ring

    # Where one dot feeds another, registers are scarce. Those that share an accumulator must agree.
    if not is_across(dot) or any(map(feeds_a_dot, dots)):
        return False
    return all(map(is_across, dots)) or not any(map(chains_into, dots))


def _stays_in_registers(dot: ir.Operation, threads: Threads) -> bool:
    """Whether a loop keeps a loaded first operand, and so reads it only once."""
    load, dots = inspect.producer(dot.operands[0]), dots_in(dot.block)
    if load is None or not ops.load.matches(load):
        return False
    is_reused = inspect.repeats(dot) and load.block != dot.block
    # Such a dot is waited for in its own iteration, which rules out `chain` and some schedules.
    is_free = inspect.constant_of(dot.operands[ACCUMULATOR]) == 0 and len(dots) > 1
    is_free &= all(attributes.get(dot, x) is None for x in (attributes.STAGE, attributes.WAIT))
    if not (is_reused and is_free and inspect.signature_of(dot)[0] in HALVES):
        return False
    # Long arithmetic and other loads take registers of these warps, or of those that gather.
    body, plain = list(inspect.walk(dot.parent)), {loaded_by(x.operands[1]) for x in dots}
    loads = [load, *filter(ops.view_of, body)]
    is_simple = plain.issuperset(loads[1:]) and all(ops.gathered_axis(x) is None for x in loads)
    is_short = sum(types.is_tile(x.type) for op in body for x in op.results) <= _SHORT_LOOP
    held = [*liveness.accumulators(dots), *(x.operands[0] for x in dots)]
    registers = liveness.registers(held, threads)
    return is_simple and is_short and registers <= _REGISTERS_FOR_TILES.get(threads.warps, 0)
