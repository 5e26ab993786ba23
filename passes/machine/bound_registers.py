"""Leaves room for several blocks where nothing else hides a kernel's loads."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.passes.machine.decision import Decision, Marks
from tilewright.passes.scheduling import budget

_GROUPS = 4  # on a multiprocessor, so that each scheduler has as many warps to choose from
_MARGIN = 32  # registers, for addresses and the loads in flight


@dataclass(frozen=True)
class BoundRegisters(Decision):
    """With no dot and no ring, ask for enough blocks on a multiprocessor if their registers seem to
    suffice. The assembler would otherwise take them all, to issue every load at once. The request
    lapses if the kernel then spills.

        func {tile.warps = 8}   ->   func {tile.warps = 8, tile.blocks = 2}
    """

    name = "bound-registers"
    writes = (attributes.BLOCKS,)

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        target, warps = inspect.target_of(function), inspect.threads_of(function).warps
        names = ops.ring.name, *ops.ISSUES
        is_plain = not any(op.name in names or ops.is_dot(op) for op in everything)
        blocks = _GROUPS * target.group_warps // warps if is_plain else 1
        room = target.starting_registers(warps * blocks)
        fits = blocks > 1 and budget.peak_registers(inspect.body(function)) + _MARGIN <= room
        yield function, attributes.BLOCKS, blocks if fits else None
