"""Estimates the cycles of a placed and routed kernel, to compare ways of placing one program.

Every loop is taken to be long. The matrix unit's time is added to that of the other work, unless
warpgroups never meet and so can hide each other's.
"""

import math

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import liveness, memory, work
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.dialect.targets.matrix import partition_of
from tilewright.passes.scheduling import budget

_ITERATIONS = 64
_HIDDEN = 0.75  # of the shorter of two kinds of work that overlap
_SPILL = 8  # cycles for each register of each warp
_TRANSPOSED_BYTES = 16  # a cycle: 128 threads have 64 each in flight, for about 500 cycles
_SPARE_REGISTERS = 16  # for addresses and counters


def cycles(function: ir.Operation) -> float:
    """Infinite if the kernel cannot be launched."""
    model, everything = work.Model(function), list(inspect.walk(function))
    target, warps = model.target, model.threads.warps
    rings = dict.fromkeys(filter(memory.is_ring_load, everything), 1)
    if budget.shared_bytes_needed(function, rings) > target.shared_bytes:
        return math.inf
    routes = {attributes.get(x, "route") for x in rings if "load" in target.roles}
    starting = target.starting_registers(warps + target.group_warps * bool(routes))
    if any(_least_registers(x, model) > starting for x in filter(ops.dot.matches, everything)):
        return math.inf
    room = budget.math_registers(target, warps, routes, target.thread_registers) - _SPARE_REGISTERS
    return sum(_of_body(x, model, room) for x in (function, *inspect.loops_in(function)))


def _least_registers(dot: ir.Operation, model: work.Model) -> int:
    instruction = model.target.instruction(attributes.get(dot, "instruction"))
    if not (instruction and instruction.asynchronous):
        return 0
    held = types.layout_of(dot.result.type)
    columns = held.shape[1] // partition_of(held)[1]
    return instruction.least_registers(columns, not types.is_shared(dot.operands[0].type))


def _transposing_copy(op: ir.Operation) -> float:
    """Threads that transpose a tile on its way into a ring wait for memory several times."""
    if not (ops.load.matches(op) and attributes.get(op, "route") == "threads"):
        return 0
    panels = panels_of(types.layout_of(op.result.type), types.bits_of(op.result.type))
    is_transposed = panels and panels[0] != memory.contiguous_axis(op)
    return types.bytes_of(op.result.type) / _TRANSPOSED_BYTES if is_transposed else 0


def _of_body(holder: ir.Operation, model: work.Model, registers: int) -> float:
    """Of all runs of a function's or a loop's own ops."""
    body, warps = inspect.body(holder), model.threads.warps
    inner = {x for loop in inspect.loops_in(holder) for x in inspect.walk(loop)}
    asked, groups = (
        work.total(map(model.of, inspect.children(body))),
        warps // model.target.group_warps,
    )
    matrix, other = groups * asked.matrix, groups * (asked.vector + asked.memory) + asked.latency
    meets = any(memory.is_scratch(x) and x not in inner for x in inspect.walk(holder))
    once = matrix + other - _HIDDEN * min(matrix, other) * (groups > 1 and not meets)
    once += sum(map(_transposing_copy, inspect.children(body)))

    # A tile that only waits for a loop to end is spilled outside it.
    carried = ops.Loop(holder).initial if ops.is_loop(holder) else []
    kept = (x for x in rewrite.inputs(holder) if types.is_tile(x.type) and x not in carried)
    live = liveness.after_each_op(body, frozenset(kept))
    if model.target.tensor_columns:  # where the accumulators that a loop carries wait
        sums = (x for x in inspect.terminator(body).operands if ops.is_dot(inspect.producer(x)))
        registers += liveness.registers(sums)
    if (spilled := max((n - registers for op, n in live if op not in inner), default=0)) > 0:
        once += matrix + spilled * warps * _SPILL  # each dot is then waited for at once
    loops = inspect.loops_around(inspect.terminator(body))
    return once * _ITERATIONS ** sum(attributes.PROGRAMS not in x.attributes for x in loops)
