"""How many slots each ring gets."""

from collections.abc import Iterable
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import dot_flow, memory, scratch_space
from tilewright.dialect.targets import Sync
from tilewright.passes.scheduling import budget, occupancy
from tilewright.passes.scheduling.budget import Depths

_STAGES_WITH_ROLES = 4
_STAGES_TO_STREAM = 12  # small tiles of a matmul need more, to cover the latency of memory
_STAGES_WITHOUT = 2  # each one more lengthens the prologue and the epilogue
_STAGES_WITH_COMMIT_GROUPS = 3  # for a plain matmul; other loops leave the room to a second block


class RingDepths(NamedTuple):
    """The options that bear on them."""

    stages: int | None
    roles: bool | None
    overlap: bool

    def asked(self, load: ir.Operation) -> int | None:
        return attributes.get(
            load, attributes.DEPTH, self.stages if inspect.repeats(load) else None
        )

    def least(self, function: ir.Operation, loads: list) -> Depths:
        """The depths that were asked for, or else the least that work. They must fit."""
        depths = {}
        for load in loads:
            least = budget.least_depth(load)
            depths[load] = self.asked(load) or least
            if depths[load] < least:
                problem = f"this tile is live for {least} stages, but its ring has {depths[load]}"
                raise inspect.error_at(load, f"{problem}; give it more slots")
        need, target = budget.shared_bytes_needed(function, depths), inspect.target_of(function)
        if need > target.shared_bytes:
            raise inspect.error_at(
                max(
                    loads, key=lambda x: depths[x] * types.bytes_of(x.result.type), default=function
                ),
                f"the kernel needs {need} bytes of shared memory and {target.name} has "
                f"{target.shared_bytes}; use smaller tiles or fewer stages",
            )
        return depths

    def assign(self, function: ir.Operation, loads: list, room: int) -> None:
        """Deepen the rings of inner loops together while they fit, then double those outside."""
        depths = self.least(function, loads)
        free = [x for x in loads if self.asked(x) is None]
        enclosing = {loop for x in loads for loop in inspect.loops_around(x)[1:]}
        repeated = [x for x in free if inspect.repeats(x)]
        inner = [x for x in repeated if inspect.loops_around(x)[0] not in enclosing]
        outer = [x for x in repeated if x not in inner and memory.by_load_role(x)]
        target = inspect.target_of(function)
        most = _STAGES_WITH_ROLES if "load" in target.roles else _STAGES_WITHOUT
        if Sync.COMMIT_GROUP in target.sync and self.overlap:
            inner = [x for x in inner if _only_streams(x.parent)]
            most = _STAGES_WITH_COMMIT_GROUPS
        steps = [dict.fromkeys(inner, depth) for depth in range(2, most + 1)]
        if Sync.MBARRIER in target.sync:  # a ring whose readers span stages needs its slot first
            steps.insert(1, {x: min(budget.prefetching_depth(x), most) for x in inner})
        last = len(steps) - (most > _STAGES_WITH_COMMIT_GROUPS)  # a fourth slot gains least
        steps[last:last] = [{x: 2} for x in outer]
        steps += [{x: 2} for x in free if not inspect.repeats(x) and memory.by_load_role(x)]
        loops = {inspect.loops_around(x)[0] for x in inner if memory.by_load_role(x)}
        matmuls = [x for x in loops if dot_flow.is_matmul(x)]
        streams = [
            x for x in inner if memory.by_load_role(x) and inspect.loops_around(x)[0] in matmuls
        ]
        luxuries = [dict.fromkeys(streams, x + 1) for x in range(most, _STAGES_TO_STREAM)]
        scratch = scratch_space.pack(function)[1]
        depths = _deepened(function, depths, steps, room - scratch)
        # A fifth slot is worth less than another block, or a second buffer for results.
        if not self.roles and inspect.threads_of(function).warps == target.group_warps:
            room = occupancy.losing_no_block(target, budget.shared_bytes_needed(function, depths))
        depths = _deepened(function, depths, luxuries, room - 2 * scratch)
        for load, depth in depths.items():
            attributes.put(load, attributes.DEPTH, depth)


def _only_streams(loop: ir.Operation) -> bool:
    """Whether memory is all that a loop waits for."""
    return dot_flow.only_multiplies(loop) or not any(map(ops.is_dot, inspect.walk(loop)))


def _deepened(function: ir.Operation, depths: Depths, steps: Iterable[Depths], room: int) -> Depths:
    """Take in turn each step with which the rings still fit."""
    for step in steps:
        deeper = depths | {x: max(depth, depths[x]) for x, depth in step.items()}
        depths = deeper if budget.ring_bytes(function, deeper) <= room else depths
    return depths
