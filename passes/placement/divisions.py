"""Proposes a block's number of math warps, together with a partition for each of its dots."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import dot_flow, liveness, tensor_memory
from tilewright.dialect.analysis.memory import loaded_by
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.targets import Target
from tilewright.passes.placement import dot_plans
from tilewright.passes.placement.dot_plans import Partition
from tilewright.passes.placement.warps import without_dots

_MAX_ASYNCHRONOUS_GROUPS = 3  # a fourth would leave each too few registers for an accumulator
_ACCUMULATOR_REGISTERS = 192  # of a thread in a block of up to two warpgroups
_ACCUMULATOR_REGISTERS_OF_MANY = 96  # and in a larger one
_ACCUMULATOR_REGISTERS_OF_DECODERS = 128  # from which a second warpgroup hides the decoding
_DECODING = 3  # the cost of an operand's element that is decoded, beside 1 for one that is read
_SCHEDULE = attributes.STAGE, attributes.ORDER, attributes.WAIT, attributes.STAGGER
_MOST_TRIED_OPS = 5000  # over all candidates, since each is placed to find its cost

# What a policy dislikes in a dot's partition, worst first.
Policy = Callable[[ir.Operation, Partition], tuple]


class Division(NamedTuple):
    warps: int
    partitions: tuple[Partition | None, ...]  # in program order; None takes plain multiply-adds
    scans_apart: bool = False  # scans have layouts of their own, and not those of the dots


def candidates(function: ir.Operation, target: Target, warps: int | None) -> list[Division]:
    """The usual division, and others if it has a flaw."""
    kernel = _Kernel(function, target)
    usual = kernel.divide(warps or kernel.usual_warps(), lambda dot, x: (-x.warps, x.transposed))
    if kernel.fits(usual) and not kernel.has_flaw(usual, may_grow=warps is None):
        return [usual]
    counts = [warps] if warps else kernel.counts
    others = itertools.starmap(kernel.divide, itertools.product(counts, _policies()))
    # Warps that only ever compute copies gain nothing.
    useful = (x for x in others if warps or x.warps in {y.warps for y in x.partitions if y})
    found = list(dict.fromkeys([usual, *useful]))
    found = list(filter(kernel.fits, found)) or found
    found[1:] = sorted(found[1:], key=kernel.matrix_work)
    return found[: max(2, _MOST_TRIED_OPS // kernel.size)]


def _policies() -> Iterator[Policy]:
    """Neighbouring dots are best oriented alike, so each policy prefers one orientation."""
    for liked in (False, True):

        def whole_rows(dot: ir.Operation, x: Partition, liked: bool = liked) -> tuple:
            """Copies of a result can feed the next dot from registers, which parts cannot."""
            return x.transposed != liked, x.split > 1 and dot_flow.feeds_a_dot(dot), -x.warps

        def no_copies(dot: ir.Operation, x: Partition, liked: bool = liked) -> tuple:
            return x.transposed != liked, -x.warps

        def each_its_own(dot: ir.Operation, x: Partition, liked: bool = liked) -> tuple:
            return -x.warps, _stages_needlessly(dot, x), x.split, x.transposed != liked

        yield from (whole_rows, no_copies, each_its_own)


def _stages_needlessly(dot: ir.Operation, partition: Partition) -> bool:
    """Whether the one computed operand is the one that the instruction reads from shared memory."""
    first, second = list(dot.operands)[:2][:: -1 if partition.transposed else 1]
    return partition.instruction.asynchronous and bool(loaded_by(first)) and not loaded_by(second)


class _Kernel:
    def __init__(self, function: ir.Operation, target: Target) -> None:
        everything = list(inspect.walk(function))
        self.function, self.target, self.size = function, target, len(everything)
        self.dots = list(filter(ops.is_dot, everything))
        self.is_by_hand = any(name in op.attributes for op in everything for name in _SCHEDULE)
        self.by_rows = dot_flow.works_by_rows(function)
        most = _MAX_ASYNCHRONOUS_GROUPS if target.asynchronous_mma else 2
        self.counts = [target.group_warps * groups for groups in range(most, 0, -1)]

    def divide(self, warps: int, policy: Policy) -> Division:
        def best(dot: ir.Operation) -> Partition | None:
            options = dot_plans.options(dot, self.target, warps)
            return min(options, key=lambda x: (policy(dot, x), self._rank(dot, x)), default=None)

        return Division(warps, tuple(map(best, self.dots)))

    def _rank(self, dot: ir.Operation, partition: Partition) -> tuple[int, ...]:
        """Large fragments hide most other work; plain dots draw less power with small ones."""
        instruction, warps, split, transposed = partition
        side, (m, n) = instruction.fragment.shape[0], dot.result.type.shape[:: 1 - 2 * transposed]
        if self.target.tensor_columns and not self.by_rows:  # 64 rows take as long as 128
            return -side, split
        if self.by_rows or instruction.asynchronous:
            return split, -side
        # Each warp reads all that it multiplies, and decodes it too.
        costs = [_DECODING if dot_flow.is_decoded(x) else 1 for x in list(dot.operands)[:2]]
        row, column = costs[:: 1 - 2 * transposed]
        traffic = row * m * split // warps + column * n // split
        if not (ops.scaled_dot.matches(dot) and instruction.takes_scales):
            return side, traffic
        # A lane has a scale for each step, and loads them best as words. Slices halve the rows.
        steps = inspect.signature_of(dot)[3] // instruction.k
        fragments = m * split // warps // side
        return steps % 4 > 0 or (fragments > 1 and fragments % 2 > 0), side, traffic, -split

    def _as_written(self, dot: ir.Operation, warps: int) -> list[Partition]:
        """The partitions that need no transpose, no copies and no split of an asynchronous dot."""
        options = dot_plans.options(dot, self.target, warps)
        return [x for x in options if _is_plain(x, warps)]

    def usual_warps(self) -> int:
        """As many warpgroups as every dot can use well."""
        target, group = self.target, self.target.group_warps
        if not any(dot_plans.instruction_for(dot, target) for dot in self.dots):
            return without_dots(self.function, target)
        dots = [dot for dot in self.dots if self._as_written(dot, group)]
        fitting = [n for n in self.counts if all(self._as_written(dot, n) for dot in dots)]
        if not dots or fitting == [group]:
            return group
        if target.asynchronous_mma:
            return max(fitting, key=lambda n: sum(self._tallest(dot, n) for dot in dots))
        if target.ldmatrix:  # the more rows a warp has, the fewer reads each dot needs
            two_groups = self._held(group) > _ACCUMULATOR_REGISTERS
            if "load" in target.roles:  # no second block hides the arithmetic
                is_large = self._held(group) >= _ACCUMULATOR_REGISTERS_OF_DECODERS
                two_groups |= self._have_whole_rows(dots, 2 * group) if self.by_rows else is_large
        elif self.by_rows:
            two_groups = self._have_whole_rows(dots, 2 * group)
        elif any(sum(map(dot_flow.is_decoded, list(x.operands)[:2])) == 1 for x in dots):
            two_groups = self._held(group) >= _ACCUMULATOR_REGISTERS_OF_DECODERS
        else:
            two_groups = self._held(group) > _ACCUMULATOR_REGISTERS
        return 2 * group if two_groups else group

    def _tallest(self, dot: ir.Operation, warps: int) -> int:
        return max(x.instruction.fragment.shape[0] for x in self._as_written(dot, warps))

    def fits(self, division: Division) -> bool:
        """Whether tensor memory, if there is any, holds what each block's dots keep there, and
        threads can load each result."""
        columns, layouts = Counter[ir.Block](), []
        for dot, x in zip(self.dots, division.partitions if self.target.tensor_columns else ()):
            if x is not None:
                (_, *sides, k), order = inspect.signature_of(dot), 1 - 2 * x.transposed
                (m, n), first = sides[::order], dot.operands[x.transposed]
                layouts.append(x.instruction.accumulator(m, n, x.warps, x.split))
                if not dot_flow.chains_into(dot):
                    columns[dot.block] += tensor_memory.columns(layouts[-1], 32)
                if ops.dot.matches(dot) and not loaded_by(first):
                    held = x.instruction.in_registers(m, k, x.warps // x.split)
                    columns[dot.block] += tensor_memory.columns(held, x.instruction.bits)
        if any(x.registers > _ACCUMULATOR_REGISTERS for x in layouts):
            return False
        shares = tensor_memory.shares(division.warps, self.target, layouts)
        return max(columns.values(), default=0) * shares <= self.target.tensor_columns

    def _have_whole_rows(self, dots: list[ir.Operation], warps: int) -> bool:
        fits = (self._as_written(dot, warps) for dot in dots)
        shapes = ({(x.instruction.fragment, x.split) for x in each} for each in fits)
        return all((self.target.matrix[0].fragment, 1) in each for each in shapes)

    def _held(self, warps: int) -> int:
        threads = Threads(warps, self.target.lanes)
        return max(liveness.accumulator_registers(x, threads) for x in {x.block for x in self.dots})

    def has_flaw(self, division: Division, may_grow: bool) -> bool:
        pairs = [(dot, x) for dot, x in zip(self.dots, division.partitions) if x]
        if not all(_is_plain(x, division.warps) for _, x in pairs):
            return True
        if self.is_by_hand:  # its schedule may rest on the usual division
            return False
        if any(itertools.starmap(_stages_needlessly, pairs)):
            return True
        if any(dot_plans.reads_across_k(dot, 1, self.target) for dot, _ in pairs):
            return True
        is_large = division.warps > 2 * self.target.group_warps
        room = _ACCUMULATOR_REGISTERS_OF_MANY if is_large else _ACCUMULATOR_REGISTERS
        if pairs and self._held(division.warps) > room:
            return True
        # One narrow dot may be all that stops the others from using more warps.
        more = [n for n in self.counts if n > division.warps and self.target.asynchronous_mma]
        return may_grow and any(self._as_written(dot, n) for dot in self.dots for n in more)

    def matrix_work(self, division: Division) -> int:
        sizes = (types.bytes_of(x.result.type) * inspect.signature_of(x)[3] for x in self.dots)
        pairs = zip(sizes, division.partitions)
        return sum(size * division.warps // x.warps for size, x in pairs if x)


def _is_plain(partition: Partition, warps: int) -> bool:
    is_split = partition.instruction.asynchronous and partition.split > 1
    return partition.warps == warps and not partition.transposed and not is_split
