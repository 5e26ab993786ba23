"""Counts bank conflicts, by evaluating the layouts of each access that threads make."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np
from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, scalars
from tilewright.dialect.analysis.memory import contiguous_axis
from tilewright.dialect.layout import layout_tables, shared_access
from tilewright.dialect.layout.shared_access import SharedAccess
from tilewright.dialect.layout.standard_layouts import listed_copy
from tilewright.dialect.targets import Sync, Target
from tilewright.dialect.targets.matrix import FMA
from tilewright.emulators.amdgcn import lds
from tilewright.tools.explain.facts import Access
from tilewright.tools.explain.names import line_of, name_of, ring_of

_WORD = 32  # the bits of a bank
_NUMBER = "explain.number"
_KINDS = {"ldmatrix": "matrix read", "stmatrix": "matrix write", "transposing": "transposing read"}


def number_ops(function: ir.Operation) -> None:
    """Before the loops are expanded, so that an op and its copies count once."""
    for number, op in enumerate(inspect.walk(function)):
        attributes.put(op, _NUMBER, number)


def accesses(function: ir.Operation) -> tuple[Access, ...]:
    """For final IR whose ops have been numbered."""
    planner, first = _Planner(function), {}
    for op in reversed(list(inspect.walk(function))):
        if (number := attributes.get(op, _NUMBER)) is not None:
            first[number] = op
    counts = Counter(x for number in sorted(first) for x in planner.accesses_of(first[number]))
    return tuple(dataclasses.replace(each, count=count) for each, count in counts.items())


def cycles_of(access: SharedAccess, bits: int, target: Target, reads: bool) -> tuple[int, int]:
    """The first warp's passes through the banks, and how many of them conflicts cause."""
    instructions, lane_bits = access.offsets.shape[2], access.width * bits
    if target.back_end != "rocdl":
        cycles = shared_access.cycles(access, bits, target, reads)
        return cycles, cycles - instructions * max(1, lane_bits // _WORD)
    model = lds.banking(target.name, lane_bits // 8, reads)
    everyone = np.ones(target.lanes, bool).tobytes()
    addresses = (access.offsets[0].T * bits // 8).astype(np.int64)
    lost = sum(lds.conflict_cycles(model, each.tobytes(), everyone) for each in addresses)
    return instructions * len(set(model.groups)) + lost, lost


class _Planner:
    """Evaluates the addresses of the instructions that each op names."""

    def __init__(self, function: ir.Operation) -> None:
        self.target, self.threads = inspect.target_of(function), inspect.threads_of(function)
        self.divisors = scalars.divisors(function)

    def accesses_of(self, op: ir.Operation) -> Iterator[Access]:
        if op.name in (ops.move.name, ops.slice_.name):
            if types.is_shared(op.operands[0].type) != types.is_shared(op.result.type):
                yield self._moved(op, op.operands[0].type, op.result.type)
        elif ops.fill.matches(op):
            yield self._moved(op, op.operands[2].type, attributes.get(ring_of(op), "tile"))
        elif attributes.get(op, "instruction") == FMA:
            for side, tile in enumerate(list(op.operands)[:2]):
                counted = self._counted(op, tile.type, "read", self._fma_reads(op, side))
                yield dataclasses.replace(counted, name=name_of(inspect.producer(tile) or op))
        elif ops.copy_in.matches(op) and (access := self._copy(op)):
            yield self._counted(op, attributes.get(ring_of(op), "tile"), "copy", access)

    def _counted(self, op: ir.Operation, tile: ir.Type, kind: str, access: SharedAccess) -> Access:
        bits = types.bits_of(tile)
        cycles = cycles_of(access, bits, self.target, reads=kind.endswith("read"))
        count = access.offsets.shape[2]
        return Access(name_of(op), line_of(op), kind, access.width * bits, count, *cycles)

    def _moved(self, op: ir.Operation, source: ir.Type, result: ir.Type) -> Access:
        writes, instruction = types.is_shared(result), attributes.get(op, attributes.ACCESS)
        held, shared = map(types.layout_of, (source, result) if writes else (result, source))
        bits, corner = types.bits_of(result), attributes.get(op, "offsets", ())
        access = None
        if instruction in ("ldmatrix", "stmatrix"):
            access = shared_access.matrix_read(held, shared, self.threads, bits, corner)
        transposes = instruction == "transposing"
        access = access or shared_access.plan(held, shared, self.threads, bits, transposes, corner)
        if instruction == "swapping":
            access = shared_access.swapping(access, bits, self.target)
        kind = _KINDS.get(instruction, "write" if writes else "read")
        return self._counted(op, result, kind, access)

    def _fma_reads(self, dot: ir.Operation, side: int) -> SharedAccess:
        """For each k, a thread reads each of its rows of `a`, or of its columns of `b`."""
        own = types.layout_of(dot.result.type).select([side])
        shared = types.layout_of(dot.operands[side].type).select([side, 1 - side])
        lines = layout_tables.offsets(shared).reshape(shared.shape)
        offsets = lines[layout_tables.elements(own, self.threads)[:1]]
        return SharedAccess(1, False, offsets.reshape(1, self.threads.lanes, -1))

    def _copy(self, op: ir.Operation) -> SharedAccess | None:
        """None where the hardware picks the addresses: for TMA, and for AMD's async copies."""
        ring, threads = ring_of(op), self.target.copiers(self.threads)
        route, tile = (attributes.get(ring, name) for name in ("route", "tile"))
        if route == "tma" or self.target.back_end == "rocdl":
            return None
        shared, bits = types.layout_of(tile), types.bits_of(tile)
        is_in_rows = Sync.COMMIT_GROUP in self.target.sync or ops.gathered_axis(op) is not None
        if route == "direct" and is_in_rows and shared.swizzle:
            held = listed_copy(shared, bits, threads).held
            return shared_access.plan(held, shared, threads, bits, False)
        # Runs are dealt to the threads in the array's order.
        run = memory.copied_run(op, shared, self.divisors)
        rows = layout_tables.offsets(shared).reshape(shared.shape)
        starts = (rows.T if contiguous_axis(op) == 0 else rows).ravel()[::run]
        firsts = np.arange(0, len(starts), threads.warps * threads.lanes)
        dealt = starts.take(np.arange(threads.lanes)[:, None] + firsts, mode="clip")
        return SharedAccess(run, False, dealt[None])
