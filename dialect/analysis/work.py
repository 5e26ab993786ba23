"""What each placed op asks of the units, by the target's machine model."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, scalars
from tilewright.dialect.layout import Axis
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets.matrix import partition_of

_ARITHMETIC = "arith.addf", "arith.subf", "arith.mulf", "math.fma", ops.exponent.name
_MODIFIERS = "arith.negf", "math.absf", "arith.bitcast"  # which their users apply for nothing


class Work(NamedTuple):
    """In cycles, for one warpgroup."""

    matrix: float = 0
    vector: float = 0
    transcendental: float = 0
    memory: float = 0  # its threads' own accesses, shared or global
    latency: float = 0  # in which it can do nothing else

    @property
    def busy(self) -> float:
        """For how long it keeps the other warpgroups from all but the matrix unit."""
        return max(self.vector, self.transcendental, self.memory)

    @property
    def serial(self) -> float:
        """For a warp that is alone, whose instructions hardly overlap."""
        return self.vector + self.transcendental + self.memory


def total(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(Work(), *parts)))


class Model:
    def __init__(self, function: ir.Operation) -> None:
        self.target, self.threads = inspect.target_of(function), inspect.threads_of(function)
        self.function, self.timing = function, self.target.timing

    @functools.cached_property
    def divisors(self) -> dict[ir.Value, int]:
        return scalars.divisors(self.function)

    def of(self, op: ir.Operation) -> Work:
        """A branch counts as its likely side, or else as its longer one. A loop counts nothing."""
        if ops.if_.matches(op):
            sides = [total(map(self.of, inspect.children(x))) for x in inspect.blocks(op)]
            return sides[0] if attributes.LIKELY in op.attributes else max(sides, key=sum)
        tiles = [x.type for x in (*op.results, *op.operands) if types.is_tile(x.type)]
        if not tiles or op.regions:
            return Work()
        if ops.is_dot(op):
            return self._dot(op)
        if memory.is_scratch(op):
            return Work(memory=self._shared(tiles[1]), latency=self.timing.barrier_latency)
        if types.is_shared(tiles[0]):
            return Work()
        if ops.view_of(op):
            return self._global(op, tiles[0])
        if types.is_shared(tiles[-1]):
            return Work(memory=self._shared(tiles[0]), latency=self.timing.shared_latency)
        if ops.reduce.matches(op):
            return self._reduce(op)
        is_work = ops.has(op, Trait.SAME_LAYOUT) and not ops.has(op, Trait.REPEATS)
        return self._elementwise(op, tiles[0]) if is_work and op.name not in _MODIFIERS else Work()

    def _elementwise(self, op: ir.Operation, tile: ir.Type) -> Work:
        count, timing = types.layout_of(tile).registers, self.timing
        if ops.has(op, Trait.TRANSCENDENTAL) or ops.shifted_exp2.matches(op):
            issued = 1 + ops.shifted_exp2.matches(op)
            return Work(0, count * issued * timing.arithmetic, count * timing.transcendental)
        in_pairs = types.bits_of(tile) < 32 and types.is_float(tile)
        each = timing.arithmetic if op.name in _ARITHMETIC else timing.logic
        return Work(vector=count * each / (1 + in_pairs))

    def _reduce(self, op: ir.Operation) -> Work:
        source, timing = types.layout_of(op.operands[0].type), self.timing
        steps = math.log2(source.select([attributes.get(op, "axis")]).count(Axis.LANE))
        shuffles = types.layout_of(op.result.type).registers * steps
        is_sum = attributes.get(op, "kind") == "sum"
        each = timing.arithmetic if is_sum else timing.logic / (1 + self.target.integer_max3)
        vector = (source.registers + shuffles) * each + shuffles * timing.logic
        return Work(vector=vector, latency=steps * timing.shuffle_latency)

    def _global(self, op: ir.Operation, tile: ir.Type) -> Work:
        width = memory.access_width(op, tile, self.threads, self.divisors)
        count = types.layout_of(tile).registers // width
        return Work(memory=count * self.target.group_warps * self.timing.memory)

    def _dot(self, dot: ir.Operation) -> Work:
        instruction = self.target.instruction(attributes.get(dot, "instruction"))
        held, k = types.layout_of(dot.result.type), inspect.signature_of(dot)[3]
        if instruction is None:
            return Work(vector=2 * held.registers * k * self.timing.arithmetic)
        count = held.registers // instruction.fragment.registers * k // instruction.k
        cycles = count * instruction.cycles_for(ops.formats_of(dot))
        if not instruction.asynchronous:
            return Work(cycles)
        # It reads shared memory itself: its columns of `b` anew for each band of its rows.
        (warps, split), (a, b, *_) = partition_of(held), (x.type for x in dot.operands)
        bands = held.shape[0] // instruction.fragment.shape[0]
        read = types.bytes_of(b) * bands + types.bytes_of(a) * split * types.is_shared(a)
        return Work(max(cycles, read * instruction.warps / warps / self.timing.shared_bytes))

    def _shared(self, tile: ir.Type) -> float:
        threads = self.target.group_warps * self.threads.lanes
        size = types.layout_of(tile).registers * threads * types.bits_of(tile) / 8
        return size / self.timing.shared_bytes
