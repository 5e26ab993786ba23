"""Lets one warpgroup compute for all what each would otherwise compute a copy of."""

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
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

    Requires routed operands. What the others need reaches them through shared memory. A loop stays
    as it is if that would cost more than the copies do, or take a ring's second slot.

        %s = dot; %p = exp2 %s; dot %p, %v
        ->   %p = if is_leader { %s = dot; exp2 %s }; dot (move %p {by_leader}: shared), %v
    """

    name = "elect-leader"
    accepts = (Level.PLACED,)

    stages: int | None = None  # the slots that each ring in a loop must have room for

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        if inspect.threads_of(function).warps == target.group_warps or target.tensor_columns:
            return
        for number, loop in enumerate(inspect.loops_in(function)):
            is_wanted = _copied_dots(loop) and _may_reorder(loop) and _Election(loop).pays()
            if is_wanted and _has_room(function, number, self.stages):
                _Election(loop).apply()
        if any(map(ops.is_leader.matches, inspect.walk(function))):
            rewrite.remove_dead_code(function)


def _copied_dots(loop: ir.Operation) -> list[ir.Operation]:
    dots = dot_flow.dots_in(inspect.body(loop))
    return [x for x in dots if _is_copied(x.result) and is_asynchronous(x, _target_of(x.result))]


def _has_room(function: ir.Operation, number: int, stages: int | None) -> bool:
    """Tries the election on a copy, in which the loop's rings keep the slots that they can have."""
    module = ir.Module.create()
    trial = inspect.Op(function.clone(ir.InsertionPoint(module.body)))
    loop = inspect.loops_in(trial)[number]
    rings = list(filter(memory.is_ring_load, inspect.walk(trial)))

    def asked(load: ir.Operation) -> int | None:
        return attributes.get(load, attributes.DEPTH, stages if inspect.repeats(load) else None)

    def fits(slots: int) -> bool:
        depths = {x: asked(x) or (slots if x.parent == loop else 1) for x in rings}
        return budget.shared_bytes_needed(trial, depths) <= inspect.target_of(trial).shared_bytes

    slots = 2 if fits(2) else 1
    _Election(loop).apply()
    return fits(slots)


def _is_copied(value: ir.Value) -> bool:
    """Whether it is a tile of which every warpgroup holds all."""
    if not types.is_tile(value.type) or types.is_shared(value.type):
        return False
    return types.layout_of(value.type).span(Axis.WARP) <= _target_of(value).group_warps


def _target_of(value: ir.Value) -> Target:
    return inspect.target_of(inspect.function_of(inspect.terminator(rewrite.block_of(value))))


def _may_reorder(loop: ir.Operation) -> bool:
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
    def __init__(self, loop: ir.Operation) -> None:
        self.loop, self.dots = loop, _copied_dots(loop)
        *self.ops, self.end = inspect.children(inspect.body(loop))
        carried = list(zip(ops.Loop(loop).carried, self.end.operands, loop.results))
        self.leaders_ops, tiles, count = set(self.dots), {x.result for x in self.dots}, 0
        while count < len(tiles):
            count = len(tiles)
            for op in self.ops:
                if not tiles.isdisjoint(rewrite.inputs(op)) and _may_follow(op):
                    self.leaders_ops.add(op)
                    tiles.update(op.results)
            tiles.update(argument for argument, yielded, _ in carried if yielded in tiles)
        wanted = (x for op in self.ops if op not in self.leaders_ops for x in rewrite.inputs(op))
        self.handed_over = sorted(dict.fromkeys(x for x in wanted if x in tiles), key=_bytes)
        self.results = [result for _, yielded, result in carried if yielded in tiles]

    def pays(self) -> bool:
        model = work.Model(inspect.function_of(self.loop))
        timing, others = model.timing, model.threads.warps // model.target.group_warps - 1
        led = work.total(map(model.of, filter(self.leaders_ops.__contains__, self.ops)))
        passing = sum(
            _bytes(x) / timing.shared_bytes + timing.barrier_latency for x in self.handed_over
        )
        return others * led.matrix > led.busy + passing  # ping-pong would have hidden its own work

    def _helpers(self) -> set[ir.Operation]:
        """The ops that only serve the leader's, as a mask's do. They can run under its dots."""
        found: set[ir.Operation] = set()
        for op in reversed(self.ops):
            users = {rewrite.ancestor_in(op.block, y) for x in op.results for y in inspect.users(x)}
            is_local = all(_is_copied(x) or not types.is_tile(x.type) for x in op.results)
            is_free = (
                _is_private(op) and is_local and not set(self.handed_over) & set(rewrite.inputs(op))
            )
            if (
                op not in self.leaders_ops
                and is_free
                and users
                and users <= self.leaders_ops | found
            ):
                found.add(op)
        return found

    def apply(self) -> None:
        """Collect the leader's ops into one branch, which ends where another op needs a result."""
        helpers, stretch = self._helpers(), list[ir.Operation]()
        first = set(rewrite.needed_by([x.result for x in self.dots], self.end.block))
        others = [x for x in self.ops if x not in self.leaders_ops | helpers]

        def finish(due: list[ir.Value]) -> None:
            stretch.sort(key=lambda x: (x not in first, x not in first and x not in helpers))
            with rewrite.before(self.end, self.dots[0]):
                renamed = _by_leader(stretch)
                for tile in due:
                    _hand_over(renamed.get(tile, tile), others)
            stretch.clear()

        def due() -> list[ir.Value]:
            return [x for x in self.handed_over if inspect.producer(x) in stretch]

        finish([x for x in self.handed_over if inspect.producer(x) is None])
        for op in self.ops:
            if op not in others:
                stretch.append(op)
                continue
            if not set(due()).isdisjoint(rewrite.inputs(op)):
                finish(due())
            op.move_before(self.end)
        finish([])
        with rewrite.after(self.loop):
            for result in self.results:
                _hand_over(result, inspect.users(result))


def _bytes(tile: ir.Value) -> int:
    return types.bytes_of(tile.type)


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


def _hand_over(tile: ir.Value, users: list[ir.Operation]) -> None:
    """Hand the leader's tile to these ops. A `wgmma` reads it where it then lies."""
    shape, bits = tile.type.shape, types.bits_of(tile.type)
    panels = swizzled(shape, 1, bits) if len(shape) == 2 and bits >= 8 else None
    inside = {x for op in users for x in (op, *inspect.walk(op))}
    if not (uses := [x for x in tile.uses if inspect.Op(x.owner) in inside]):
        return
    shared = ops.move(
        tile, to=types.with_layout(tile.type, panels or row_major(shape)), by_leader=True
    )
    read = ops.move(shared, to=tile.type)
    for user, index in [(inspect.Op(x.owner), x.operand_number) for x in uses]:
        in_place = panels and index == 0 and is_asynchronous(user, _target_of(tile))
        user.operands[index] = shared if in_place else read
