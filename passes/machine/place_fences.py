"""Says which ops must first settle the thread's own memory accesses."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, work
from tilewright.dialect.targets import Sync
from tilewright.passes.machine.decision import Decision, Marks, earlier, later

_LOAD_CYCLES = 1024  # from a step's first load until its last has landed
_MEETINGS = ops.barrier.name, ops.phase.name, ops.skew.name


@dataclass(frozen=True)
class PlaceFences(Decision):
    """Give each `release` and `await` the fence that its ring needs.

    A release must not overtake the reads of its slot, and an MMA must see what async copies wrote.
    Where one counter covers all loads, a single wait also replaces LLVM's wait for each word.

        %t = move %slot; release   ->   %t = move %slot; release {tile.fenced = "proxy"}
    """

    name = "place-fences"
    writes = (attributes.FENCED,)

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        target = inspect.target_of(function)
        sync, rings = target.sync, list(filter(ops.ring.matches, everything))
        thread_reads: dict[Hashable, list[ir.Operation]] = defaultdict(list)
        for ring in rings:
            thread_reads[_freed_with(ring)] += memory.readers_to_fence(ring.result)
        releases = Sync.LOAD_COUNTER in sync and any(map(memory.orders, everything))
        loops = inspect.loops_in(function) if Sync.LOAD_COUNTER in sync and not rings else ()
        unhurried = {x for x in loops if _outlasts_its_loads(function, x)}
        for op in everything:
            if ops.release.matches(op) and attributes.IMPLIED not in op.attributes:
                reads = thread_reads[_freed_with(op.operands[0].owner)]
                if reads and not _is_fenced_since(op, reads):
                    yield op, attributes.FENCED, "proxy"
                elif Sync.PHASE in sync and (waiting := _waits_for_reads(op)) is not None:
                    yield waiting, attributes.FENCED, "shared"
            elif ops.await_.matches(op):
                # The copy's writers have moved on, so its readers take the fence.
                if target.asynchronous_mma and _needs_fence(op) and not _precedes_a_fence(op):
                    yield op, attributes.FENCED, "proxy"
            elif ops.barrier.matches(op):
                is_free = op.parent in unhurried and _precedes_prefetched_write(op)
                if is_free or (releases and _may_follow_a_store(op)):
                    yield op, attributes.FENCED, "loads"
            elif (
                ops.interleave.matches(op)
                and op.parent in unhurried
                and _precedes_yield_of_bytes(op)
            ):
                yield op, attributes.FENCED, "loads"


def _freed_with(ring: ir.Operation) -> Hashable:
    return attributes.get(ring, attributes.SHARED_BARRIERS, ring.result)


def _needs_fence(op: ir.Operation) -> bool:
    return ops.await_.matches(op) and memory.needs_proxy_fence(op.operands[0], "direct")


def _precedes_a_fence(await_: ir.Operation) -> bool:
    """Awaits share the last one's, if nothing reads a tile between them."""
    idle = itertools.takewhile(lambda x: ops.await_.matches(x) or memory.relabels(x), later(await_))
    return any(map(_needs_fence, idle))


def _is_fenced_since(release: ir.Operation, reads: list[ir.Operation]) -> bool:
    """A second fence would only wait for the stores to global memory that came since."""
    for op in earlier(release):
        if ops.fence.matches(op) or attributes.get(op, attributes.FENCED, None) == "proxy":
            return True
        if any(x in reads for x in (op, *inspect.walk(op))):
            return False
    return False


def _waits_for_reads(release: ir.Operation) -> ir.Operation | None:
    """The warps must have finished reading when they next meet. A barrier waits for that by itself,
    a schedule's phase can be told to, and otherwise the release does."""
    for op in later(release):
        if ops.release.matches(op):
            return None  # its wait serves both
        if ops.phase.matches(op) and "priority" in op.attributes:
            return op
        if any(x.name in _MEETINGS for x in (op, *inspect.walk(op))):
            return release if attributes.get(op, "scope", "warp") == "warp" else None
    return release


def _may_follow_a_store(barrier: ir.Operation) -> bool:
    """Before one wave tells other programs of the block's stores, each waits for its own."""
    loop = barrier.parent
    return attributes.STEADY not in loop.attributes or any(map(memory.writes, inspect.walk(loop)))


def _outlasts_its_loads(function: ir.Operation, loop: ir.Operation) -> bool:
    """Whether it is a steady loop whose dots take so long that a wait for all loads is free."""
    dots = filter(ops.is_dot, inspect.children(inspect.body(loop)))
    cycles = work.total(map(work.Model(function).of, dots)).matrix
    return attributes.STEADY in loop.attributes and cycles >= _LOAD_CYCLES


def _precedes_prefetched_write(barrier: ir.Operation) -> bool:
    """Whether the tile that is written next was loaded an iteration ago."""
    is_wide = attributes.get(barrier, "scope") != "warp"
    if not (is_wide and memory.is_scratch(write := later(barrier)[0])):
        return False
    tile = write.operands[0]
    while (source := inspect.producer(tile)) is not None and ops.move.matches(source):
        tile = source.operands[0]
    return source is None


def _precedes_yield_of_bytes(op: ir.Operation) -> bool:
    """Loaded bytes are packed into words to be carried."""
    end, *more = later(op)
    loaded = (x for x in end.operands if ops.load.matches(inspect.producer(x)))
    return not more and any(types.is_tile(x.type) and types.bits_of(x.type) == 8 for x in loaded)
