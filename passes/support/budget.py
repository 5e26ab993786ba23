"""Dividing a block's registers between its roles, and its shared memory between its rings."""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, types
from tilewright.dialect.targets import Target
from tilewright.passes.support import memory, rewrite
from tilewright.passes.support.timetable import position_of, wait_of

BARRIER_BYTES = 16  # a full and an empty barrier for each slot
_REGISTER_STEP = 8
_SPARE_REGISTERS = 24  # of a math thread: addresses, counters and row statistics
_LOAD_REGISTERS = {"tma": (40, 24), "threads": (56,)}  # enough, and then the least that works


class Registers(NamedTuple):
    math: int
    load: int


def registers_in_flight(dots: Sequence[ir.Operation]) -> int:
    """What a math thread needs while all these dots run."""
    held = [x.type for dot in dots for x in (dot.operands[0], dot.result)]
    return _SPARE_REGISTERS + sum(
        types.layout_of(x).registers * types.bits_of(x) // 32 for x in held
    )


def role_registers(target: Target, warps: int, routes: set[str], need: int) -> Registers | None:
    """Registers for each thread of each role; None if an even share is all that one can use."""

    def share(total: int, warps: int) -> int:
        return total // (warps * target.lanes) // _REGISTER_STEP * _REGISTER_STEP

    all_warps = warps + target.group_warps
    at_launch = share(target.block_registers, all_warps)
    if at_launch >= target.thread_registers:
        return None
    pool = at_launch * all_warps * target.lanes
    for load in max(_LOAD_REGISTERS[route] for route in routes):
        math = share(pool - load * target.group_warps * target.lanes, warps)
        if math >= need + _REGISTER_STEP:
            break
    return Registers(math, share(pool - math * warps * target.lanes, target.group_warps))


def least_depth(load: ir.Operation) -> int:
    """One slot for each stage from a load's own to that of its last reader."""
    start = position_of(load)
    if start is None:
        return 1
    readers = (rewrite.ancestor_in(load.block, each) for each in memory.readers(load.result))
    last = max((at.stage for at in map(wait_of, readers) if at), default=start.stage)
    # Another role's stages say nothing about when the math role gets there.
    return last + 1 - (0 if attributes.get(load, attributes.ROLE) == "load" else start.stage)


def shared_bytes_needed(function: ir.Operation, depths: dict[ir.Operation, int]) -> int:
    alignment = inspect.target_of(function).shared_alignment
    slots = (
        depth * (memory.footprint(load.result.type, alignment) + BARRIER_BYTES)
        for load, depth in depths.items()
    )
    return sum(slots) + memory.pack_scratch(function)[1]
