"""Which warps touch which bytes, and so how wide a barrier two accesses need between them."""

import enum
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, scalars
from tilewright.dialect.analysis.overlaps import Overlaps
from tilewright.dialect.layout import layout_tables
from tilewright.dialect.ops.traits import Trait


class Scope(enum.IntEnum):
    NONE = 0
    WARP = 1
    GROUP = 2
    ROLE = 3


@dataclass(frozen=True, eq=False)
class Access:
    """One op's use of a region of global memory, or of scratch bytes from `start`."""

    op: ir.Operation
    writes: bool
    region: Hashable = None
    start: int = 0
    warps: np.ndarray | None = None  # for each byte, a bit mask

    @property
    def asynchronous(self) -> bool:
        return ops.has(self.op, Trait.ASYNCHRONOUS)


class Accesses:
    """The accesses that the math role orders with barriers. Rings order their own."""

    def __init__(self, function: ir.Operation) -> None:
        self.function, self.threads = function, inspect.threads_of(function)
        self.target = inspect.target_of(function)
        self.written = memory.written_regions(function)
        self.of = {op: list(self._accesses(op)) for op in inspect.walk(function)}
        self._scopes: dict[tuple[Access, Access], Scope] = {}

    @functools.cached_property
    def overlaps(self) -> Overlaps:
        return Overlaps(self.function, scalars.divisors(self.function))

    def scope(self, earlier: Access, later: Access) -> Scope:
        """The narrowest barrier that orders the two; NONE if they do not conflict."""
        if (earlier, later) not in self._scopes:
            self._scopes[earlier, later] = self._scope(earlier, later)
        return self._scopes[earlier, later]

    def _scope(self, a: Access, b: Access) -> Scope:
        if not (a.writes or b.writes) or a.region != b.region:
            return Scope.NONE
        if a.warps is None or b.warps is None:
            return self._global_scope(a.op, b.op)
        start = max(a.start, b.start)
        length = min(a.start + len(a.warps), b.start + len(b.warps)) - start
        if length <= 0:
            return Scope.NONE
        first, second = a.warps[start - a.start :][:length], b.warps[start - b.start :][:length]
        masks = (first | second)[(first != 0) & (second != 0)]
        changes = masks[np.diff(masks, prepend=0) != 0]
        return max(map(self._spanning, set(changes.tolist())), default=Scope.NONE)

    def _global_scope(self, a: ir.Operation, b: ir.Operation) -> Scope:
        if memory.commute(a, b) or self.overlaps.are_apart(a, b):
            return Scope.NONE
        if not self.overlaps.keep_threads(a, b):
            return Scope.ROLE
        # Lanes trade the elements of a store in quads, so others write them than load them.
        trade = {memory.in_quads(op, self.overlaps.divisors) is not None for op in (a, b)}
        return Scope.WARP if len(trade) > 1 else Scope.NONE

    def _spanning(self, mask: int) -> Scope:
        lowest, highest = (mask & -mask).bit_length() - 1, mask.bit_length() - 1
        if lowest == highest:
            return Scope.WARP
        group = self.target.group_warps
        return Scope.GROUP if lowest // group == highest // group else Scope.ROLE

    def _accesses(self, op: ir.Operation) -> Iterator[Access]:
        region = memory.region_of(op)
        if region in self.written and not ops.copy_out.matches(op):
            yield Access(op, memory.writes(op), region)
        if memory.is_scratch(op):
            warps = self.target.group_warps if "by_leader" in op.attributes else self.threads.warps
            writers = self._holders(op.operands[0]) & (1 << warps) - 1
            yield self._scratch(op, op.result, writers, writes=True)
        elif not memory.relabels(op):
            for index, tile in enumerate(op.operands):
                if types.is_shared(tile.type) and memory.is_scratch(memory.origin(tile)):
                    yield self._scratch(op, tile, self._readers(op, index), writes=False)

    def _scratch(self, op: ir.Operation, tile: ir.Value, masks: np.ndarray, writes: bool) -> Access:
        move = memory.origin(tile)
        assert move is not None
        if (start := attributes.get(move, "offset")) is None:
            raise inspect.error_at(move, "this tile has no address yet; run allocate first")
        by_offset = np.empty(masks.size, np.int64)
        by_offset[layout_tables.offsets(types.layout_of(tile.type))] = masks.ravel()
        return Access(op, writes, None, start, by_offset.repeat(types.bits_of(tile.type) // 8))

    def _holders(self, tile: ir.Value) -> np.ndarray:
        masks = layout_tables.holders(types.layout_of(tile.type), self.threads)
        return masks.reshape(tile.type.shape)

    def _readers(self, op: ir.Operation, index: int) -> np.ndarray:
        """For each element of a shared operand, the warps that read it."""
        shape, warps = op.operands[index].type.shape, self.threads.warps
        if ops.move.matches(op):
            return self._holders(op.result)
        if ops.copy_out.matches(op):
            return 1 << np.arange(warps).repeat(math.prod(shape) // warps)
        return np.full(shape, (1 << warps) - 1)
