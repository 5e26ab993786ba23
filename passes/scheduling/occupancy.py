"""How many blocks share a multiprocessor, and what that leaves to each.

A kernel that keeps the matrix unit busy by itself takes all of shared memory. One whose warps
take turns at serial work, because it has one math warpgroup or no dot, needs other blocks beside
it, to fill the gaps.
"""

from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.dialect.analysis import dot_flow, fetches, memory
from tilewright.dialect.targets import Target
from tilewright.passes.scheduling import budget

_RESERVED_BYTES = 1024  # of shared memory, that the system keeps for each block
_MOST_BLOCKS = 4  # that shared memory is saved for


class Share(NamedTuple):
    has_load_role: bool
    shared_bytes: int


def choose(function: ir.Operation, least_bytes: int, roles: bool | None) -> Share:
    """`least_bytes` is the shared memory with which every ring still prefetches."""
    target, warps = inspect.target_of(function), inspect.threads_of(function).warps
    everything = list(inspect.walk(function))
    loads = list(filter(memory.is_ring_load, everything))
    alone = Share("load" in target.roles and roles is not False, target.shared_bytes)
    has_dots = any(map(ops.is_dot, everything))
    if has_dots:  # the load role's threads would take as many registers as the math ones
        may_drop_role = not roles and all(map(_suits_math_warps, loads))
        if not (may_drop_role and _is_serial(function, everything)):
            return alone
    has_role = alone.has_load_role and not has_dots
    need = min(budget.peak_registers(inspect.body(function)), target.thread_registers)
    threads = (warps + has_role * target.group_warps) * target.lanes
    for blocks in range(min(target.block_registers // (threads * need), _MOST_BLOCKS), 1, -1):
        if least_bytes <= bytes_each(target, blocks):
            return Share(has_role, bytes_each(target, blocks))
    return alone


def free_bytes(function: ir.Operation, used: int) -> int:
    """How much shared memory a buffered kernel that needs `used` may take, and lose no block."""
    target = inspect.target_of(function)
    has_dots = any(map(ops.is_issue, inspect.walk(function)))
    if has_dots and attributes.get(function, attributes.LOAD_WARPS):
        return target.shared_bytes
    return losing_no_block(target, used)


def losing_no_block(target: Target, used: int) -> int:
    blocks = (target.shared_bytes + _RESERVED_BYTES) // (used + _RESERVED_BYTES)
    return bytes_each(target, min(max(blocks, 1), _MOST_BLOCKS))


def even_share(target: Target, used: int) -> int:
    """As `free_bytes`, on a chip that reserves none."""
    granule = target.shared_granule
    granules, needed = target.shared_bytes // granule, -(-used // granule)
    return granules // min(max(granules // needed, 1), _MOST_BLOCKS) * granule


def bytes_each(target: Target, blocks: int) -> int:
    return (target.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES


def _is_serial(function: ir.Operation, everything: list[ir.Operation]) -> bool:
    """Whether one warpgroup alternates between async dots and work of its own."""
    target = inspect.target_of(function)
    if not target.asynchronous_mma or inspect.threads_of(function).warps > target.group_warps:
        return False
    dots = filter(ops.is_dot, everything)
    return not all(inspect.repeats(x) and dot_flow.only_multiplies(x.parent) for x in dots)


def _suits_math_warps(load: ir.Operation) -> bool:
    """Whether they can fill its ring ahead, with little work and against no schedule by hand."""
    if memory.by_load_role(load) or ops.gathered_axis(load) is not None:
        return False
    if attributes.get(load, "route") == "threads":
        return False
    loop = fetches.loop_of(load)
    return not inspect.repeats(load) or (load.parent == loop and not fetches.is_scheduled(loop))
