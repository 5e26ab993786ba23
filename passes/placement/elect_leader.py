"""Lets one warpgroup compute for all what each would otherwise compute a copy of."""

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, exits, fetches, memory, work
from tilewright.dialect.expr import constant
from tilewright.dialect.layout import Axis
from tilewright.dialect.layout.standard_layouts import row_major, swizzled
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.dialect.targets import Target
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import is_asynchronous


@dataclass(frozen=True)
class ElectLeader(Pass):
    """Give a loop's copied `wgmma` dots, and the work on their results, to the first warpgroup.

    Requires routed operands. What the others need reaches them through shared memory, the smallest
    first, so that they work on it while the leader goes on. A loop stays as it is if that would
    cost more than the copies do, or take a ring's second slot.

        %s = dot; %p = exp2 %s; dot %p, %v
        ->   %p = if is_leader { %s = dot; exp2 %s }; dot (move %p {by_leader}: shared), %v
    """

    name = "elect-leader"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        if inspect.threads_of(function).warps == target.group_warps or target.tensor_columns:
            return
        for loop in inspect.loops_in(function):
            dots = dot_flow.products_in(inspect.body(loop))
            dots = [x for x in dots if is_asynchronous(x, target) and _is_copied(x.result)]
            if dots and _is_free(loop) and (election := _Election(loop, dots)).pays():
                election.apply()
                rewrite.remove_dead_code(function)


def _is_copied(value: ir.Value) -> bool:
    """Whether it is a tile of which every warpgroup holds all."""
    if not types.is_tile(value.type) or types.is_shared(value.type):
        return False
    return types.layout_of(value.type).span(Axis.WARP) <= _target_of(value).group_warps


def _target_of(value: ir.Value) -> Target:
    return inspect.target_of(inspect.function_of(inspect.terminator(rewrite.block_of(value))))


def _is_free(loop: ir.Operation) -> bool:
    """Whether only their data orders a loop's ops."""
    written = memory.written_regions(inspect.function_of(loop))
    if fetches.is_scheduled(loop) or exits.stop_of(loop) or inspect.loops_in(loop):
        return False
    return not any(memory.region_of(op) in written for op in inspect.walk(loop))


def _is_private(op: ir.Operation) -> bool:
    """Whether one warpgroup can run it without the others."""
    inside = op, *inspect.walk(op)
    shares = any(types.is_shared(x.type) for each in inside for x in each.results)
    return not shares and all(ops.effect_of(x) in (Effect.NONE, Effect.READ) for x in inside)


def _may_follow(op: ir.Operation) -> bool:
    return _is_private(op) and bool(op.results) and all(map(_is_copied, op.results))


class _Election:
    def __init__(self, loop: ir.Operation, dots: list[ir.Operation]) -> None:
        self.loop, self.function, self.dots = loop, inspect.function_of(loop), dots
        *self.ops, self.end = inspect.children(inspect.body(loop))
        carried = list(zip(ops.Loop(loop).carried, self.end.operands, loop.results))
        self.led, tiles, count = set(dots), {x.result for x in dots}, 0
        while count < len(tiles):
            count = len(tiles)
            for op in self.ops:
                if not tiles.isdisjoint(rewrite.inputs(op)) and _may_follow(op):
                    self.led.add(op)
                    tiles.update(op.results)
            tiles.update(argument for argument, yielded, _ in carried if yielded in tiles)
        wanted = (x for op in self.ops if op not in self.led for x in rewrite.inputs(op))
        told = list(dict.fromkeys(x for x in wanted if x in tiles))
        self.told = sorted(told, key=lambda x: self._urgency(x, told))
        self.results = [result for _, yielded, result in carried if yielded in tiles]

    def _urgency(self, tile: ir.Value, told: list[ir.Value]) -> tuple[int, int]:
        """Small tiles go first, unless they need larger ones."""
        needed = rewrite.needed_by([tile], self.end.block)
        sources = {tile, *(x for op in needed for x in rewrite.inputs(op))}
        return max(types.bytes_of(x.type) for x in told if x in sources), len(needed)

    def pays(self) -> bool:
        model = work.Model(self.function)
        timing, others = model.timing, model.threads.warps // model.target.group_warps - 1
        led = work.total(map(model.of, filter(self.led.__contains__, self.ops)))
        sizes = [memory.footprint(x.type, model.target.shared_alignment) for x in self.told]
        # Ping-pong would have hidden the leader's own work.
        cost = led.busy + sum(x / timing.shared_bytes + timing.barrier_latency for x in sizes)
        rings = filter(memory.is_ring_load, inspect.walk(self.function))
        taken = budget.shared_bytes_needed(self.function, {x: 1 + (x in self.ops) for x in rings})
        last = (memory.footprint(x.type, model.target.shared_alignment) for x in self.results)
        has_room = taken + max([sum(sizes), *last]) <= model.target.shared_bytes
        return has_room and others * led.matrix > cost

    def _helpers(self, made: set[ir.Value]) -> set[ir.Operation]:
        """The ops that only serve the leader's, as a mask's do. They can run under its dots."""
        found: set[ir.Operation] = set()
        for op in reversed(self.ops):
            users = {rewrite.ancestor_in(op.block, y) for x in op.results for y in inspect.users(x)}
            is_local = all(_is_copied(x) or not types.is_tile(x.type) for x in op.results)
            is_free = made.isdisjoint(op.results) and _is_private(op) and is_local
            if is_free and users and users <= self.led | found:
                found.add(op)
        return found

    def apply(self) -> None:
        made = {*self.told, *(x for op in self.led for x in op.results)}
        for op in self.ops:
            if not made.isdisjoint(rewrite.inputs(op)):
                made.update(op.results)
        helpers = self._helpers(made)
        self.led |= helpers
        first = set(rewrite.needed_by([x.result for x in self.dots], self.end.block))
        # What needs nothing of the leader's stays in front. Each stretch ends with what it tells.
        waiting = [op for op in self.ops if op in self.led or made & set(rewrite.inputs(op))]
        goals = [*([x] for x in self.told), [x for op in self.led for x in op.results]]
        stretches = [set(rewrite.needed_by(x, self.end.block)) for x in goals]
        for stretch, tile in zip(stretches, [*self.told, None]):
            taken, waiting = ([x for x in waiting if (x in stretch) == y] for y in (True, False))
            for op in (x for x in taken if x not in self.led):
                op.move_before(self.end)
            with rewrite.before(self.end, self.dots[0]):
                taken.sort(key=lambda x: (x not in first, x not in first and x not in helpers))
                renamed = _by_leader([x for x in taken if x in self.led])
                if tile is not None:
                    _tell(renamed.get(tile, tile), [x for x in waiting if x not in self.led])
        for op in waiting:
            op.move_before(self.end)
        with rewrite.after(self.loop):
            for result in self.results:
                _tell(result, inspect.users(result))


def _by_leader(body: list[ir.Operation]) -> dict[ir.Value, ir.Value]:
    """Move ops into a new branch, and give the new names of their results. Others get zeros."""
    inside = {x for op in body for x in (op, *inspect.walk(op))}
    tiles = [x for op in body for x in op.results if not inside.issuperset(inspect.users(x))]
    if not tiles:
        return {}
    branch = scf.IfOp(ops.is_leader(), [x.type for x in tiles], has_else=True)
    for tile, result in zip(tiles, branch.results):
        for use in [x for x in tile.uses if inspect.Op(x.owner) not in inside]:
            use.owner.operands[use.operand_number] = result
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([constant(0, x.type) for x in tiles])
    with ir.InsertionPoint(branch.then_block):
        scf.yield_(tiles)
    for op in body:
        op.move_before(inspect.terminator(branch.then_block))
    return dict(zip(tiles, branch.results))


def _tell(tile: ir.Value, users: list[ir.Operation]) -> None:
    """Hand the leader's tile to these ops. A `wgmma` reads it where it then lies."""
    shape, bits = tile.type.shape, types.bits_of(tile.type)
    panels = swizzled(shape, 1, bits) if len(shape) == 2 and bits >= 8 else None
    inside = {x for op in users for x in (op, *inspect.walk(op))}
    uses = [x for x in tile.uses if inspect.Op(x.owner) in inside]
    shared = ops.move(
        tile, to=types.with_layout(tile.type, panels or row_major(shape)), by_leader=True
    )
    read = ops.move(shared, to=tile.type)
    for user, index in [(inspect.Op(x.owner), x.operand_number) for x in uses]:
        in_place = panels and index == 0 and is_asynchronous(user, _target_of(tile))
        user.operands[index] = shared if in_place else read
