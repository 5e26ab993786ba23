"""Chooses the route by which each loaded tile reaches the dots that need it."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, fetches, indices, memory, scalars
from tilewright.dialect.analysis.dot_flow import is_packed, is_prepared, is_split
from tilewright.dialect.analysis.graphs import final_uses
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync, Target
from tilewright.passes.base import Pass
from tilewright.passes.placement import register_routes
from tilewright.passes.placement.copy_routes import Copies, asks_for_a_ring
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import position_of

# With no dot, less than this is fetched as well into registers, and more blocks fit.
_LEAST_TILE_BYTES, _LEAST_LOOP_BYTES = 2048, 8192
_LONGEST_LINE = 256  # that is copied element by element


@dataclass(frozen=True)
class RouteOperands(Pass):
    """Give each load the best route that the target's table offers for what reads it.

    | What reads the tile                | Routes, best first                                     |
    | ---------------------------------- | ------------------------------------------------------ |
    | Dots, from swizzled panels         | TMA; async copy; a ring that threads fill; registers   |
    | Dots, by plain shared-memory reads | Async copy; registers. Both search for a layout        |
    | Threads, in a loop                 | TMA; async copy; registers, which `prefetch-loads` has |

    Requires layouts. A load that a copy fills gets a `route` and a shared result. Memory that the
    program both reads and writes stays with the math threads, in program order.

        %k = load: registers; move (transpose %k): shared   ->   transpose (load {route}: shared)
    """

    name = "route-operands"
    accepts = (Level.PLACED,)

    stages: int | None = None  # the slots that each ring in a loop must have room for
    roles: bool | None = None

    def run(self, function: ir.Operation) -> None:
        target, copies = inspect.target_of(function), Copies(function)

        def loads() -> list[ir.Operation]:
            found = filter(ops.load.matches, inspect.walk(function))
            return [x for x in found if memory.region_of(x) not in copies.written]

        for_threads = [x for x in loads() if not copies.feeds_only_dots(x)]
        wanted = [x for x in for_threads if _gains_by_a_ring(x, target)]
        if Sync.MBARRIER not in target.sync:
            for load in (x for x in for_threads if x not in wanted):
                if is_packed(load) or is_prepared(load):
                    register_routes.stage_prepared(function, load, self.stages)
        if target.asynchronous_mma or target.ldmatrix:  # either reads panels along any axis
            for load in filter(copies.feeds_only_dots, loads()):
                copies.for_dots(load)
        else:
            register_routes.restage_operands(function, copies.written, copies.divisors, self.stages)
            rewrite.remove_dead_code(function)
            early = scalars.early_loads(function)
            for load in (x for x in loads() if x in early):
                register_routes.ring_for_an_addend(function, load, copies.divisors, self.stages)
        rewrite.remove_dead_code(function)
        if not wanted and Sync.MBARRIER not in target.sync:
            return
        # These get the shared memory that the dots leave, and those that make operands come first.
        early = scalars.early_loads(function)
        for load in sorted(wanted, key=lambda x: not _makes_an_operand(x)):
            if load in early:
                copies.for_threads(load, self.stages)
        gathers = list(filter(ops.gather.matches, inspect.walk(function)))
        small = [x for x in loads() if x in early] + gathers if Sync.MBARRIER in target.sync else []
        for load in filter(_joins_the_rings, small):
            if not _has_dots(load.parent) or self._has_room_for_copiers(function):
                copies.by_elements(load, self.stages)
        rewrite.remove_dead_code(function)
        for loop in inspect.loops_in(function):
            _spare_fences(loop)
        if target.asynchronous_mma:
            for read in reversed(list(filter(fetches.reads_a_line, inspect.walk(function)))):
                _hoist(read)

    def _has_room_for_copiers(self, function: ir.Operation) -> bool:
        """Whether a kernel with dots has a load role, and can spare it the registers."""
        target, warps = inspect.target_of(function), inspect.threads_of(function).warps
        need = budget.peak_registers(inspect.body(function))
        has_role = warps > target.group_warps if self.roles is None else self.roles
        return has_role and need <= budget.math_registers(target, warps, {"direct"}, need)


def _spare_fences(loop: ir.Operation) -> None:
    """If async copies bring one of a loop's f32 vectors, use them for all: reading one that TMA
    brought would need a proxy fence."""
    reads = filter(fetches.reads_a_line, inspect.children(inspect.body(loop)))
    loads = [
        inspect.Op(x.operands[0].owner) for x in reads if x.result.type.element_type == types.f32()
    ]
    if _has_dots(loop) and any(attributes.get(x, "route") == "direct" for x in loads):
        for load in (x for x in loads if x.result.type.rank == 1):
            attributes.put(load, "route", "direct")


def _hoist(read: ir.Operation) -> None:
    """Move a vector's load and read to the top of a loop with dots. The wait for its ring is a
    branch, which would otherwise cut the arithmetic on a tile in two."""
    load, loop = inspect.Op(read.operands[0].owner), read.parent
    if loop != fetches.loop_of(load) or not _has_dots(loop) or fetches.is_scheduled(loop):
        return
    if (address := fetches.ops_behind(load.operands, loop, ())) is None or exits.stop_of(loop):
        return
    body = inspect.children(inspect.body(loop))
    moved = [x for x in body if x in address or x in (load, read)]
    first = next(x for x in body if x not in moved)
    for op in moved:
        op.move_before(first)


def _makes_an_operand(load: ir.Operation) -> bool:
    return is_packed(load) or is_split(load) or is_prepared(load)


def _gains_by_a_ring(load: ir.Operation, target: Target) -> bool:
    """For a tile that threads read. Without mbarriers, only a loop with no dot has such rings."""
    tile, loop = load.result.type, fetches.loop_of(load)
    if not 0 < len(types.shape_of(tile)) <= 2 or tile.element_type.width < 8:
        return False
    body = list(inspect.walk(loop)) if loop else inspect.children(load.block)
    has_dots = any(map(ops.is_dot, body))
    if Sync.MBARRIER in target.sync:
        if is_prepared(load) or (inspect.repeats(load) and _makes_an_operand(load)):
            return True
        is_line = tile.rank == 1 and types.is_float(tile)
        if has_dots and is_line and inspect.repeats(load):
            return True
    elif Sync.COMMIT_GROUP not in target.sync or has_dots or load.parent != loop:
        return False
    if loop is None or fetches.is_carried(load) or fetches.feeds_an_address(load):
        return False
    if asks_for_a_ring(load):
        return True
    sizes = [types.bytes_of(x.result.type) for x in body if indices.reads_tile(x)]
    is_large = types.bytes_of(tile) >= _LEAST_TILE_BYTES
    if fetches.is_scheduled(loop):  # a load role can fetch what the schedule leaves open
        return has_dots and is_large and position_of(load) is None
    return has_dots or (is_large and sum(sizes) >= _LEAST_LOOP_BYTES)


def _joins_the_rings(load: ir.Operation) -> bool:
    """Whether it is a scalar that only goes into tiles, or beside dots a short line, in a loop that
    streams through rings.

    Their copies fill the memory's queues, so a load that is one iteration ahead would come late.
    """
    loop, tile = fetches.loop_of(load), load.result.type
    if types.element_of(tile) != types.f32() or load.parent != loop or memory.is_ring_load(load):
        return False
    if fetches.is_scheduled(loop) or asks_for_a_ring(load) or fetches.feeds_an_address(load):
        return False
    if not any(map(memory.is_ring_load, inspect.walk(loop))) or fetches.is_invariant(load, loop):
        return False
    if _has_dots(loop) and any(map(memory.is_scratch, inspect.walk(loop))):
        return False  # the math warps stage tiles themselves, and have no registers to spare
    if not types.is_tile(tile):
        return _only_spreads(load.result)
    return tile.rank == 1 and tile.shape[0] <= _LONGEST_LINE and _has_dots(loop)


def _has_dots(loop: ir.Operation) -> bool:
    return any(map(ops.is_dot, inspect.walk(loop)))


def _only_spreads(scalar: ir.Value) -> bool:
    uses = final_uses(scalar, lambda op: ops.has(op, Trait.ELEMENTWISE))
    return all(ops.broadcast.matches(x.owner) for x in uses)
