"""Counts the memory instructions of straight code, and spreads them among its matrix ones."""

import math
from collections import defaultdict
from collections.abc import Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.instruction_groups import Group
from tilewright.dialect.layout import shared_access

_MEMORY = ("shared_write", "memory_read", "shared_read")
_BITS_AHEAD = 512  # that a lane reads before the matrix instruction that needs them, for latency
_MOST_AHEAD = 8  # reads
_DRAIN_CYCLES = 256  # until the reads that follow a dot have finished
_WRITE_CYCLES = 48  # that a write takes, beyond the gap that spreading leaves after the last
_LOAD_CYCLES = 512  # that a load takes; the next step begins by waiting for it


class Stretch:
    """Gap `g` comes after `g` matrix instructions. Dependences give each op a range of gaps."""

    def __init__(
        self, function: ir.Operation, run: Sequence[ir.Operation], divisors: dict[ir.Value, int]
    ) -> None:
        self.target, self.threads = inspect.target_of(function), inspect.threads_of(function)
        self.divisors = divisors
        self.slots = self.cycles = 0
        self.run, self.work = run, {op: self._instructions(op) for op in run}
        self.ends_the_step = bool(run) and run[-1] in inspect.children(run[0].block)[-2:-1]
        self.dots: dict[ir.Operation, range] = {}
        for op, (kind, size) in self.work.items():
            if kind == "matrix":
                self.dots[op] = range(self.slots, self.slots + size)
                self.slots += size

    def spread(self) -> list[Group]:
        earliest, latest = self._windows()
        gaps: dict[int, list[Group]] = defaultdict(list)
        for kind in _MEMORY:
            by_window: dict[tuple[int, int, int], int] = defaultdict(int)
            for op in (op for op in self.run if self.work[op].kind == kind):
                by_window[self._memory_window(op, earliest[op], latest[op])] += self.work[op].size
            for (first, last, ahead), size in by_window.items():
                ahead = min(ahead, size)
                # The rest keep the same lead over the instructions that need them.
                last -= (last - first) * max(ahead - 1, 0) // max(size, 1)
                for number in range(ahead):  # at their usual pace, under any dot before
                    lead = (ahead - number) * (last - first) // max(size - ahead, 1)
                    gaps[max(first - lead, 0)].append(Group(kind, 1))
                for number in range(size - ahead):
                    gap = first + math.ceil((number + 1) * (last - first) / (size - ahead + 1))
                    gaps[gap].append(Group(kind, 1))
        matrix = Group("matrix", 1)
        return [x for gap in range(self.slots + 1) for x in (matrix, *gaps[gap])][1:]

    def lead(self) -> int:
        """The matrix instructions that can hide the last reads of a tile that this overwrites."""
        first = next(iter(self.dots))
        has_operands = not any(inspect.producer(x) in self.run for x in list(first.operands)[:2])
        if not (has_operands and any(map(memory.is_scratch, self.run))):
            return 0
        return min(_DRAIN_CYCLES * self.slots // self.cycles, len(self.dots[first]) // 4)

    def _windows(self) -> tuple[dict[ir.Operation, int], dict[ir.Operation, int]]:
        earliest: dict[ir.Operation, int] = {}
        for op in self.run:
            sources = [earliest.get(x, 0) for x in map(inspect.producer, rewrite.inputs(op))]
            earliest[op] = self.dots[op].stop if op in self.dots else max(sources, default=0)
        latest: dict[ir.Operation, int] = {}
        for op in reversed(self.run):
            users = [latest.get(user, self.slots) for user in _users(op)]
            latest[op] = self.dots[op].start if op in self.dots else min(users, default=self.slots)
        return earliest, latest

    def _memory_window(self, op: ir.Operation, earliest: int, latest: int) -> tuple[int, int, int]:
        """The first and last gap, and how many go in the first. Reads run just ahead of a dot."""
        earliest = max(earliest, min(self.lead(), latest))
        fed = [dot for dot in self.dots.values() if dot.start == latest]
        if ops.copy_in.matches(op) and ops.gathered_axis(op) is not None:
            return latest, latest, 0  # they go together, once all reads have finished
        if self.work[op].kind == "shared_read" and fed:
            tile = op.result.type
            bits = types.layout_of(tile).registers * types.bits_of(tile)
            ahead = min(_BITS_AHEAD * self.work[op].size // bits, _MOST_AHEAD)
            return latest, fed[0].stop - 1, ahead
        if self.work[op].kind == "shared_read":  # it takes over the registers of a dot before it
            before = self.run[: self.run.index(op)]
            spans = [self.dots[x] for x in before if x in self.dots]
            earliest = max([earliest, *(x[len(x) // 2] for x in spans)])
        if any(map(_transposes_in_registers, self.run)):
            # Every write of a transposed block needs all its loads' registers, so loads come after.
            middle = (earliest + latest) // 2
            halves = {"shared_write": (earliest, middle), "memory_read": (middle, latest)}
            earliest, latest = halves.get(self.work[op].kind, (earliest, latest))
        elif self.work[op].kind == "memory_read" and self.ends_the_step:
            latest = max(earliest, latest - _LOAD_CYCLES * self.slots // self.cycles)
            earliest += (latest - earliest) // 4  # time to find the addresses
        if self.work[op].kind == "shared_write":  # the next barrier waits for it
            latest = max(earliest, latest - _WRITE_CYCLES * self.slots // self.cycles)
        return earliest, latest, 0

    def _instructions(self, op: ir.Operation) -> Group:
        """About what one op becomes. Arithmetic is counted once LLVM has optimised it."""
        tiles = [x.type for x in (*op.results, *op.operands) if types.is_tile(x.type)]
        if ops.copy_in.matches(op):
            tiles = [attributes.get(op.operands[0].owner, "tile")]
        if not tiles or op.regions:
            return Group("scalar", 0)
        held, bits = types.layout_of(tiles[0]).registers, types.bits_of(tiles[0])
        if matrix := self.target.instruction(attributes.get(op, "instruction", "")):
            count = held // matrix.fragment.registers * inspect.signature_of(op)[3] // matrix.k
            self.cycles += count * matrix.cycles_for(ops.formats_of(op))
            return Group("matrix", count)
        if ops.load.matches(op):
            width = memory.access_width(op, tiles[0], self.threads, self.divisors)
            return Group("memory_read", held // width)
        if ops.copy_in.matches(op):
            at_once = self.threads.warps * self.threads.lanes * (self.target.async_copy_bytes or 1)
            return Group("memory_read", math.ceil(types.bytes_of(tiles[0]) / at_once))
        if op.name in (ops.move.name, ops.slice_.name) and any(map(types.is_shared, tiles)):
            reads = types.is_shared(tiles[1])
            registers, shared = map(types.layout_of, tiles if reads else tiles[::-1])
            transposes = reads and self.target.transposing_reads
            access = shared_access.plan(
                registers, shared, self.threads, bits, transposes, attributes.get(op, "offsets", ())
            )
            return Group("shared_read" if reads else "shared_write", access.offsets.shape[2])
        if ops.reflow.matches(op) or (ops.take.matches(op) and types.is_shared(tiles[1])):
            return Group("shared_read", held)
        return Group("scalar", 0)


def _users(op: ir.Operation) -> list[ir.Operation]:
    return [rewrite.ancestor_in(op.block, user) for x in op.results for user in inspect.users(x)]


def _transposes_in_registers(op: ir.Operation) -> bool:
    return memory.is_scratch(op) and ops.move.matches(inspect.producer(op.operands[0]))
