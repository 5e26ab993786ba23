"""Dividing a block's registers between its roles, and its shared memory between its rings."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite
from tilewright.dialect.analysis import dot_flow, liveness, memory, scratch_space
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync, Target
from tilewright.passes.scheduling.timetable import Timetable, position_of, wait_of

FEW_REGISTERS = 2  # that are always worth spending on the next tile, if there are any
_REGISTER_STEP = 8
_SPARE_REGISTERS = 24  # of a math thread: addresses, counters and row statistics
_MARGIN = 16  # for what an estimate misses, such as the assembler's temporaries
# Enough, and then the least that works.
_LOAD_REGISTERS = {"tma": (40, 24), "direct": (56, 40), "threads": (56,)}


Depths = dict[ir.Operation, int]


class Registers(NamedTuple):
    math: int
    load: int


def registers_in_flight(dots: Sequence[ir.Operation]) -> int:
    """What a math thread needs while all these dots run. It takes results from tensor memory one
    at a time."""
    if dots and inspect.target_of(inspect.function_of(dots[0])).tensor_columns:
        largest = max(liveness.registers([x.result]) for x in dots)
        return _SPARE_REGISTERS + largest + liveness.registers(x.operands[0] for x in dots)
    return _SPARE_REGISTERS + liveness.registers(liveness.in_flight(dots))


def registers_across_steps(table: Timetable) -> int:
    """What a thread needs for its accumulators, and for the tiles that outlive their stage."""
    stages = {op: table.positions[op].stage for op in table.ops}
    return _SPARE_REGISTERS + liveness.registers(liveness.across_stages(stages))


def peak_registers(block: ir.Block, within: ir.Operation | None = None) -> int:
    """What a math thread needs at most, in program order; perhaps only within one loop."""
    inside = set(inspect.walk(within)) if within else None
    counts = (
        count
        for op, count in liveness.after_each_op(block)
        if not ops.has(op, Trait.REARRANGES) and (inside is None or op in inside)
    )
    return _SPARE_REGISTERS + max(counts, default=0)


def is_alone(loop: ir.Operation) -> bool:
    """Whether registers leave no other warp to keep an in-order chip's matrix unit busy."""
    function = inspect.function_of(loop)
    target = inspect.target_of(function)
    if not target.issue_costs or inspect.threads_of(function).warps > target.group_warps:
        return False
    # The peak leaves out the operands that are on their way to a dot, and their addresses.
    return peak_registers(inspect.body(function), loop) + 2 * _MARGIN > target.thread_registers // 2


def free_registers(function: ir.Operation, loop: ir.Operation) -> int:
    """What a math thread can surely spare in a scheduled loop."""
    target, table = inspect.target_of(function), Timetable(loop, function)
    need = peak_registers(inspect.body(function), loop)
    if table.waits.keys() & table.dots:
        need = max(need, registers_in_flight(table.dots))
    routes = load_role_routes(filter(memory.is_ring_load, inspect.walk(function)))
    warps = inspect.threads_of(function).warps
    free = math_registers(target, warps, routes, need) - need - _MARGIN
    beside_another = target.block_registers // (2 * warps * target.lanes) - need - _MARGIN
    if not routes and beside_another >= 0 and any(map(ops.is_dot, table.ops)):
        # The dots gain more by a second block than by large tiles that come early.
        free = min(free, max(beside_another, _MARGIN // 2))
    return max(free, 0)


def has_registers_for_rings(function: ir.Operation) -> bool:
    """False if rings alone would make a kernel with no dot spill. Filling them takes registers."""
    if any(map(ops.is_dot, inspect.walk(function))):
        return True
    target, warps = inspect.target_of(function), inspect.threads_of(function).warps
    need, alone = peak_registers(inspect.body(function)), math_registers(target, warps, set(), 0)
    if "load" in target.roles:
        return not math_registers(target, warps, {"direct"}, need) < need <= alone + _MARGIN
    return abs(need - alone) > _MARGIN


def load_role_routes(loads: Iterable[ir.Operation]) -> set[str]:
    taken = (x for x in loads if memory.by_load_role(x))
    return {attributes.get(x, "route") for x in taken}


def keeps_even_share(target: Target, warps: int, need: int) -> bool:
    """Whether the math role is well served by the registers that it has at launch."""
    threads = (warps + target.group_warps) * target.lanes
    return need + 2 * _MARGIN <= target.block_registers // threads


def role_registers(target: Target, warps: int, routes: set[str], need: int) -> Registers | None:
    """Registers for each thread of each role; None if an even share is all that one can use."""

    def share(total: int, warps: int) -> int:
        return total // (warps * target.lanes) // _REGISTER_STEP * _REGISTER_STEP

    all_warps = warps + target.group_warps
    at_launch = share(target.block_registers, all_warps)
    if at_launch >= target.thread_registers:
        return None
    pool = at_launch * all_warps * target.lanes
    for load in max((_LOAD_REGISTERS[route] for route in routes), key=min):
        math = share(pool - load * target.group_warps * target.lanes, warps)
        if math >= need + _REGISTER_STEP:
            break
    return Registers(math, share(pool - math * warps * target.lanes, target.group_warps))


def math_registers(target: Target, warps: int, routes: set[str], need: int) -> int:
    """`routes` are those of the load role, if there is one."""
    if routes and (split := role_registers(target, warps, routes, need)):
        return split.math
    return min(target.thread_registers, target.block_registers // (warps * target.lanes))


def least_depth(load: ir.Operation) -> int:
    """One slot for each stage from a load's own to that of its last reader."""
    start = position_of(load)
    if start is None:
        return 1
    readers = (rewrite.ancestor_in(load.block, each) for each in memory.readers(load.result))
    last, order = max(filter(None, map(wait_of, readers)), default=start)
    if (
        Sync.MBARRIER not in inspect.target_of(inspect.function_of(load)).sync
        and order < start.order
    ):
        last -= 1  # all warps have finished with the slot before that step's copy
    # Another role's stages say nothing about when the math role gets there.
    first = start.stage
    if memory.by_load_role(load):
        dots = dot_flow.dots_in(load.block)
        first = min([first, *(at.stage for at in map(position_of, dots) if at)])
    return last + 1 - first


def prefetching_depth(load: ir.Operation) -> int:
    """The slots that its readers hold at once, and one more to fill meanwhile."""
    least = least_depth(load)
    if not memory.by_load_role(load) or position_of(load) is None:
        return least + 1
    readers = [rewrite.ancestor_in(load.block, x) for x in memory.readers(load.result)]
    first = min((at.stage for at in map(position_of, readers) if at), default=0)
    last = max((at.stage for at in map(wait_of, readers) if at), default=0)
    return max(least, last - first + 2)


def ring_bytes(function: ir.Operation, depths: Depths) -> int:
    target = inspect.target_of(function)
    alignment, barriers = target.shared_alignment, target.slot_barrier_bytes
    slots = (
        depth * (scratch_space.footprint(load.result.type, alignment) + barriers)
        for load, depth in depths.items()
    )
    return sum(slots) + target.dot_barrier_bytes


def shared_bytes_needed(function: ir.Operation, depths: Depths) -> int:
    return ring_bytes(function, depths) + scratch_space.pack(function)[1]
