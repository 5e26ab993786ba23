"""Spreads a loop's other instructions among its matrix instructions."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, instruction_groups, ops, shared_access, types
from tilewright.dialect.definition import Level
from tilewright.dialect.elementwise import ELEMENTWISE
from tilewright.dialect.instruction_groups import Group
from tilewright.dialect.targets import IssueCosts
from tilewright.passes.base import Pass
from tilewright.passes.support import rewrite

_BOUNDARIES = {ops.phase.name, ops.barrier.name, "scf.if", "scf.for", "scf.yield"}
_TRANSCENDENTAL = {"math.exp2", "math.log2", "math.sqrt", "arith.divf"}
_IN_PAIRS = {"arith.addf", "arith.subf", "arith.mulf", "math.fma", "arith.truncf"}
_READS_AHEAD = 4  # of the matrix instruction that needs them, to cover their latency


@dataclass(frozen=True)
class GroupInstructions(Pass):
    """End each stretch of a loop that has dots with the order in which to issue its instructions.

    A stretch runs between barriers or branches. Its instructions are counted from the layouts. Memory
    instructions are spread evenly, and each matrix instruction is followed by the vector work that
    the target's issue costs say it hides. A loop's `tile.groups` states the orders instead.

        dot; exp2; phase   ->   dot; exp2; interleave {groups = "matrix:1 transcendental:2 ..."}; phase
    """

    name = "group-instructions"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        costs = inspect.target_of(function).issue_costs
        for loop in [op for op in inspect.walk(function) if op.name == "scf.for"]:
            stated = attributes.get(loop, attributes.GROUPS)
            is_user_loop = not attributes.get(loop, attributes.PROGRAMS)
            stretches = list(_stretches(function, loop)) if costs and is_user_loop else []
            if stated is not None and len(stated) != len(stretches):
                problem = f"this loop has {len(stretches)} stretches whose order can be stated"
                raise inspect.error_at(loop, f"{problem}, but it has groups for {len(stated)}")
            for number, (end, counts) in enumerate(stretches):
                if stated:
                    groups = _repeated(instruction_groups.parse(stated[number]), counts["matrix"])
                else:
                    assert costs is not None
                    groups = _spread(counts, costs)
                with rewrite.before(end, loop):
                    ops.interleave(groups=instruction_groups.spell(groups))
            attributes.put(loop, attributes.GROUPS, None)


def _stretches(
    function: ir.Operation, loop: ir.Operation
) -> Iterator[tuple[ir.Operation, Counter]]:
    """The op that ends each stretch with matrix instructions, and what is in it."""
    counts: Counter = Counter()
    for op in inspect.children(inspect.body(loop)):
        if op.name not in _BOUNDARIES:
            counts.update(_instructions(function, op))
            continue
        if counts["matrix"]:
            yield op, counts
        counts = Counter()


def _instructions(function: ir.Operation, op: ir.Operation) -> dict[str, int]:
    """About what one op becomes, by class; and the cycles of its matrix instructions."""
    target, threads = inspect.target_of(function), inspect.threads_of(function)
    tiles = [x.type for x in (*op.results, *op.operands) if types.is_tile(x.type)]
    if ops.copy_in.matches(op):
        tiles = [attributes.get(op.operands[0].owner, "tile")]
    if not tiles:
        return {}
    held, bits = types.layout_of(tiles[0]).registers, types.bits_of(tiles[0])
    if ops.dot.matches(op) and (matrix := target.instruction(attributes.get(op, "instruction"))):
        count = held // matrix.fragment.registers * tiles[1].shape[1] // matrix.k
        return {"matrix": count, "cycles": count * matrix.cycles}
    if ops.load.matches(op) or ops.copy_in.matches(op):
        at_once = threads.warps * threads.lanes * shared_access.WIDEST // 8
        return {"memory_read": math.ceil(types.bytes_of(tiles[0]) / at_once)}
    if ops.move.matches(op) and any(map(types.is_shared, tiles)):
        reads = types.is_shared(tiles[1])
        layouts = map(types.layout_of, tiles if reads else tiles[::-1])
        access = shared_access.plan(*layouts, threads, bits, reads and target.transposing_reads)
        return {"shared_read" if reads else "shared_write": access.offsets.shape[2]}
    if ops.move.matches(op) and bits == 16 and not ops.dot.matches(inspect.users(op.result)[0]):
        return {"vector": held // 2}  # a turn in registers
    if ops.reduce.matches(op):
        return {"vector": types.layout_of(tiles[-1]).registers // 2}
    if op.name in _TRANSCENDENTAL:
        return {"transcendental": held}
    return {"vector": held // 2 if op.name in _IN_PAIRS else held} if op.name in ELEMENTWISE else {}


def _repeated(pattern: list[Group], matrix: int) -> list[Group]:
    each = sum(group.size for group in pattern if group.kind == "matrix")
    return pattern * math.ceil(matrix / each)


def _spread(counts: Counter, costs: IssueCosts) -> list[Group]:
    slots = counts["matrix"]
    hidden = counts["cycles"] // slots - costs.matrix
    price = {"transcendental": costs.transcendental, "vector": costs.vector}
    work = sum(counts[kind] * cycles for kind, cycles in price.items())
    # Vector work goes first and fills what it can hide under; any more is shared out evenly.
    busy = min(slots, math.ceil(work / hidden))
    ahead = min(counts["shared_read"], _READS_AHEAD)
    left = counts - Counter(shared_read=ahead)
    groups = [Group("shared_read", ahead)]
    for slot in range(slots):
        groups.append(Group("matrix", 1))
        for kind in ("transcendental", "vector", "shared_write", "memory_read", "shared_read"):
            over = busy if kind in price else slots
            if slot < over:
                due = [math.ceil(left[kind] * n / over) for n in (slot, slot + 1)]
                groups.append(Group(kind, due[1] - due[0]))
    return groups
