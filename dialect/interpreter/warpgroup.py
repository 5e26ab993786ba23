"""Runs a buffered function as one warpgroup sees it.

A warpgroup computes whole tiles, but owns only the elements that its warps hold. It writes only
those, and the rest may be garbage. Scalars are the same in every thread.
"""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import GeneratorType
from typing import Any

import numpy as np

from tilewright.dialect import ops
from tilewright.dialect.interpreter import atomics, evaluator, scaled, tile_ops
from tilewright.dialect.interpreter.clusters import Cluster
from tilewright.dialect.interpreter.commit_groups import Copy, CopyQueue
from tilewright.dialect.interpreter.evaluator import Evaluator, Rule, Running
from tilewright.dialect.interpreter.global_memory import TMA_ALIGNMENT, check_tma
from tilewright.dialect.interpreter.program import Step, TileType
from tilewright.dialect.interpreter.races import Access, Kind, mask_of
from tilewright.dialect.interpreter.rings import Fill, Ring, SharedCopy, Wait
from tilewright.dialect.interpreter.shared_memory import SharedTile
from tilewright.dialect.interpreter.views import Selection, View, adds
from tilewright.dialect.interpreter.worker import Launch, Worker, interleave
from tilewright.dialect.layout import Space, layout_tables, standard_layouts
from tilewright.dialect.ops.definition import Effect
from tilewright.dialect.targets import Sync

# Before each of these, another warpgroup may run.
_PAUSES = {
    x.name for x in ops.TABLE.values() if x.effect != Effect.NONE or x in (ops.move, ops.dot)
}
_ASYNC_COPY_ALIGNMENT = 4  # in bytes, of the offset of a load role's async copy
_CARRIERS = {ops.for_.name, ops.dot_wait.name}
_SHARED_READERS = ops.move, ops.slice_, ops.reflow, ops.take, ops.dot, ops.copy_out
_TAKE_SHARED = _CARRIERS | {
    x.name for x in (*_SHARED_READERS, ops.transpose, ops.reshape, ops.hold)
}
_TAKE_SHARED.update(ops.ISSUES)


def run_cluster(launch: Launch, positions: Sequence[Sequence[int]], chance: random.Random) -> None:
    cluster, warpgroups = Cluster(launch, positions), {}
    for worker, role in itertools.product(cluster.workers, ("math", "load")):
        block = f"block {worker.position[0]}'s " if positions[1:] else ""
        for number, warps in enumerate(launch.warpgroups_of(role)):
            running = Warpgroup(cluster, worker, role, warps).run_function()
            warpgroups[f"{block}{role} warpgroup {number}"] = running
    interleave(warpgroups, chance)
    for ring in (x for worker in cluster.workers for x in worker.rings.values()):
        ring.check_drained()


@dataclass(eq=False)
class InFlight:
    """A `dot_issue` or a `copy_out`. As a value it is the dot's result, which only a wait opens."""

    step: Step
    reads: list[tuple[SharedTile, Access]]
    result: Any = None


class Warpgroup(Evaluator):
    def __init__(self, cluster: Cluster, worker: Worker, role: str, warps: range) -> None:
        super().__init__(worker.position, worker.launch.order)
        self.worker, self.launch, self.clocks = worker, worker.launch, worker.clocks
        self.cluster, self.sums = cluster, 0
        self.role, self.warps, self.mask = role, warps, mask_of(warps)
        self.leads_role = warps == self.launch.warpgroups_of(role)[0]
        self.dots: list[InFlight] = []  # oldest first
        self.copies: list[InFlight] = []
        self.unfenced: list[Access] = []
        self.shares_copy = False  # the next one
        self.runs: Counter[Step] = Counter()
        self.queue = CopyQueue(self.clocks)
        self.rules = RULES
        if Sync.COMMIT_GROUP in self.launch.target.sync:
            self.rules = RULES | _COMMIT_GROUP_RULES

    def run_function(self) -> Running:
        yield Wait(self.launch.program.function)
        yield from self.run(self.launch.program.body, self.launch.arguments)
        self.queue.check_drained()
        for unfinished in self.dots + self.copies:
            raise unfinished.step.error(
                f"warp {self.warps[0]} exits with {unfinished.step} in flight; wait for it first"
            )

    def apply(self, step: Step, operands: tuple[Any, ...]) -> Any:
        for position, operand in enumerate(operands):
            if isinstance(operand, SharedTile) and step.name not in _TAKE_SHARED:
                raise step.error(f"{step.name} cannot take a tile in shared memory; move it out")
            accumulates = step.name in ops.ISSUES and position == 2
            if isinstance(operand, InFlight) and step.name not in _CARRIERS and not accumulates:
                raise step.error(f"{step} uses the result of {operand.step} with no dot_wait")
        if step.name in _PAUSES:
            return self._pause_and_apply(step, operands)
        return super().apply(step, operands)

    def _pause_and_apply(self, step: Step, operands: tuple[Any, ...]) -> Running:
        yield Wait(step)
        results = super().apply(step, operands)
        return (yield from results) if isinstance(results, GeneratorType) else results

    # Who touches what: an array of the tile's shape, with a mask of warps for each element.

    def _holders(self, type_: TileType) -> np.ndarray:
        return layout_tables.holders(type_.layout, self.launch.threads).reshape(type_.shape)

    def _own(self, type_: TileType) -> np.ndarray:
        return self._holders(type_) & self.mask if type_.shape else np.array(self.mask)

    def _version(self, step: Step) -> int:
        """The same number in each warpgroup's n-th run of a step."""
        self.runs[step] += 1
        return self.worker.version((step, self.runs[step]))

    # Global memory.

    def read(self, step: Step, selection: Selection) -> Any:
        self._touch_view(step, selection, self._own(step.type))
        return selection.read()

    def write(self, step: Step, selection: Selection, tile: Any) -> None:
        writers = self._holders(step.operand_types[0])
        if adds(step) or not tile.shape:
            writers = writers & -writers  # the first of them
        writers = np.asarray(writers & self.mask)
        if step.name == ops.store.name and ops.GATHERED not in step.attributes["dims"]:
            # Stores by one op at one place come from the same threads, so they keep their order.
            version = self.worker.version((step, *(self.values[x] for x in step.operands[2:])))
        else:
            version = self._version(step)
        self._touch_view(step, selection, writers, version)
        selection.only(writers != 0).write(step, tile)

    def update(self, step: Step, selection: Selection, tile: Any, compared: Any) -> Any:
        holders = self._holders(step.type)
        writers = holders & -holders & self.mask
        access = self._touch_view(step, selection, writers, self._version(step))
        if atomics.orders(step):
            self.worker.views.touch_all(access, np.bitwise_or.reduce(writers[selection.chosen]))
        return atomics.update(step, selection.only(writers != 0), tile, compared)

    def _touch_view(
        self, step: Step, selection: Selection, masks: Any, version: int = 0, later: bool = False
    ) -> Access:
        """Only a write has a version."""
        commutes = adds(step) and not atomics.orders(step)
        kind = Kind.ADD if commutes else Kind.WRITE if version else Kind.READ
        time = None if later else self.clocks.time
        access = Access(step, kind, time, version, whole_warp=True, program=self.programs_begun)
        self.worker.views.touch(access, selection, masks)
        self.among_programs(step, selection.only(masks != 0))
        return access

    # Shared memory.

    def _fetch(
        self, step: Step, position: int, tile: Any, masks: Any, by: InFlight | None = None
    ) -> np.ndarray:
        """The data of an operand. If it is in shared memory, `masks` says which warps need what."""
        type_ = step.operand_types[position]
        if type_.layout.space is not Space.SHARED:
            return tile
        if not isinstance(tile, SharedTile):
            raise step.error(f"{step} reads a shared tile that no move or copy_in has written")
        if tile.slot and not self.worker.rings[tile.slot[0]].is_held(tile.slot[1], self.warps):
            raise step.error(
                f"{step} reads number {tile.slot[1]} of {tile.slot[0]} after its release"
            )
        access = Access(step, Kind.READ, self.clocks.time, tile.version)
        if by:
            access.time, access.asynchronous = None, True
            by.reads.append((tile, access))
        return self.worker.shared.read(access, tile, type_, masks)

    def _write_shared(self, tile: SharedTile, type_: TileType, masks: Any, data: Any) -> None:
        access = Access(tile.writer, Kind.WRITE, self.clocks.time, tile.version)
        land = self.worker.shared.write(access, tile, type_, masks, data)
        land()
        self.unfenced.append(access)

    def _move(self, step: Step, source: Any) -> Any:
        if step.type.layout.space is not Space.SHARED:
            return self._fetch(step, 0, source, self._own(step.type))
        tile = SharedTile(self.launch.allocation.addresses[step][0], self._version(step), step)
        if self.leads_role or not step.attributes.get("by_leader"):
            self._write_shared(tile, step.type, self._own(step.operand_types[0]), source)
        return tile

    def _slice(self, step: Step, source: Any) -> Any:
        if step.type.layout.space is Space.SHARED:
            start = step.operand_types[0].layout.offset(step.attributes["offsets"])
            return replace(source, address=source.address + start * step.type.dtype.itemsize)
        masks = np.zeros(step.operand_types[0].shape, np.int64)
        masks[tile_ops.window(step)] = self._own(step.type)
        return self._fetch(step, 0, source, masks)[tile_ops.window(step)]

    def _pick(self, step: Step, source: Any, places: tuple[np.ndarray, ...]) -> np.ndarray:
        masks = np.zeros(step.operand_types[0].shape, np.int64)
        np.bitwise_or.at(masks, places, self._own(step.type))
        return self._fetch(step, 0, source, masks)[places]

    def _relabel(self, step: Step, source: Any) -> Any:
        return source if isinstance(source, SharedTile) else tile_ops.RULES[step.name](step, source)

    def _fence(self, step: Step) -> None:
        while self.unfenced:
            self.unfenced.pop().fenced = self.clocks.time

    def _barrier(self, step: Step) -> Running:
        match step.attributes["scope"]:
            case "warp":
                for warp in self.warps:
                    self.clocks.join([warp])
            case "group" if Sync.NAMED_BARRIER in self.launch.target.sync:  # else the block's
                self.clocks.join(self.warps)
            case _:
                yield from self.worker.join_role(step, self.role)

    def _sum(self, step: Step, *part: Any) -> Running:
        self.sums += 1
        return self.cluster.sum(step, self.sums, self.worker, self.warps, *part)

    # Dots.

    def _dot(self, step: Step, a: Any, b: Any, *rest: Any, by: InFlight | None = None) -> Any:
        own = self._own(step.type)
        rows = np.bitwise_or.reduce(own, axis=1, keepdims=True)
        columns = self.mask if by else np.bitwise_or.reduce(own, axis=0, keepdims=True)
        a, b = self._fetch(step, 0, a, rows, by), self._fetch(step, 1, b, columns, by)
        return (scaled.scaled_dot if rest[1:] else tile_ops.dot)(step, a, b, *rest)

    def _dot_issue(self, step: Step, a: Any, b: Any, accumulator: Any, *scales: Any) -> InFlight:
        dot = InFlight(step, [])
        start = accumulator.result if isinstance(accumulator, InFlight) else accumulator
        dot.result = self._dot(step, a, b, start, *scales, by=dot)
        self.dots.append(dot)
        return dot

    def _dot_wait(self, step: Step, dot: Any) -> Any:
        newer = (
            self.dots[::-1].index(dot) if isinstance(dot, InFlight) and dot in self.dots else None
        )
        pending = step.attributes.get("pending", newer)
        if pending is not None:
            if newer is not None and pending > newer and step.is_used:
                raise step.error(
                    f"pending = {pending} does not cover {dot.step}, whose result is used; "
                    f"it must be at most {newer}"
                )
            self._retire(self.dots, pending, whole_warp=True)
        return dot.result if isinstance(dot, InFlight) else dot

    def _retire(self, queue: list[InFlight], pending: int, whole_warp: bool = False) -> None:
        while len(queue) > pending:
            for _, access in queue.pop(0).reads:
                access.time, access.whole_warp = self.clocks.time, whole_warp

    # Rings and copies.

    def _acquire(self, step: Step, ring: Ring, sequence: Any) -> Running:
        if self.leads_role or ring.route == "registers":
            yield from ring.acquire(step, int(sequence), self.warps)

    def _multicast(self, step: Step, ring: Ring, sequence: Any, is_same: Any) -> None:
        if is_same and len(self.cluster.workers) == 1:
            raise step.error("a block with no partner cannot share a copy")
        self.shares_copy = bool(is_same)

    def _copy_in(self, step: Step, ring: Ring, sequence: Any, view: View, *offsets: Any) -> Running:
        if not self.leads_role:
            return
        sequence, type_ = int(sequence), ring.type
        address = ring.claim(step, sequence, self.warps)
        is_shared, self.shares_copy = self.shares_copy, False
        if is_shared:
            theirs = self.cluster.partner_of(self.worker).rings[ring.step]
            yield from ring.meet(theirs, SharedCopy(step, sequence, tuple(map(int, offsets))))
        tile = SharedTile(address, self._version(step), step, (ring.step, sequence))
        selection = Selection.box(step, view, offsets, type_.shape)
        # Any warp of the warpgroup may copy any element; TMA is started by the first.
        masks = np.full(type_.shape, mask_of(self._senders(ring)))
        read = self._touch_view(step, selection, masks, later=ring.route != "threads")
        if ring.route == "threads":
            self._write_shared(tile, type_, masks, selection.read())
            ring.fill(Fill(sequence, tile))
            return
        if ring.route == "tma":
            check_tma(step, view, offsets)
        elif type_.layout.swizzle or type_.dtype.itemsize < _ASYNC_COPY_ALIGNMENT:
            check_tma(step, view, offsets, _ASYNC_COPY_ALIGNMENT)
        write = Access(step, Kind.WRITE, None, tile.version, asynchronous=True)
        land = self.worker.shared.write(write, tile, type_, masks, selection.read())
        ring.fill(Fill(sequence, tile, (read, write), land))

    def _fill(self, step: Step, ring: Ring, sequence: Any, source: Any) -> None:
        address = ring.claim(step, sequence := int(sequence), self.warps)
        tile = SharedTile(address, self._version(step), step, (ring.step, sequence))
        self._write_shared(tile, ring.type, self._own(step.operand_types[2]), source)
        ring.fill(Fill(sequence, tile))

    def _copy_share(self, step: Step, ring: Ring, sequence: Any, view: View, *offsets: Any) -> None:
        type_, threads = ring.type, self.launch.threads
        tile = SharedTile(ring.slot_of(int(sequence)).address, self._version(step), step)
        if type_.layout.swizzle:
            copy = standard_layouts.listed_copy(type_.layout, 8 * type_.dtype.itemsize, threads)
            masks = self._own(replace(type_, layout=copy.held))
        else:  # plain rows are dealt to the threads in runs of 16 bytes
            runs = np.arange(np.prod(type_.shape)) * type_.dtype.itemsize // TMA_ALIGNMENT
            masks = (1 << runs // threads.lanes % threads.warps).reshape(type_.shape)
            masks &= mask_of(self.warps)
        selection = Selection.box(step, view, offsets, type_.shape)
        check_tma(step, view, offsets)
        self._touch_view(step, selection, masks)
        write = Access(step, Kind.WRITE, None, tile.version)
        land = self.worker.shared.write(write, tile, type_, masks, selection.read())
        self.queue.start(ring, int(sequence), Copy(tile, write, land))

    def _publish(self, step: Step, ring: Ring, sequence: Any) -> None:
        if self.leads_role or ring.route == "registers":
            ring.publish(step, int(sequence), self._senders(ring))

    def _senders(self, ring: Ring) -> range:
        return self.warps[:1] if ring.route == "tma" else self.warps

    def _release(self, step: Step, ring: Ring, sequence: Any) -> None:
        if self.role != "math":
            raise step.error("only math warps release a slot, and this is the load role")
        for reader in self.dots + self.copies:
            if any(tile.slot == (ring.step, sequence) for tile, _ in reader.reads):
                raise step.error(
                    f"number {sequence} of {ring.step} is released while {reader.step} "
                    "is in flight and reads it; wait for that first"
                )
        ring.release(step, int(sequence), self.warps)

    def _copy_out(self, step: Step, tile: Any, view: View, *offsets: Any) -> None:
        check_tma(step, view, offsets)
        shape = step.operand_types[0].shape
        slab = np.indices(shape)[0] * self.launch.threads.warps // shape[0]
        masks = 1 << slab & self.mask
        copy = InFlight(step, [])
        data = self._fetch(step, 0, tile, masks, copy)
        self.copies.append(copy)
        # No op waits for the writes themselves, so they stay in flight until the kernel ends.
        selection = Selection.box(step, view, offsets, shape)
        self._touch_view(step, selection, masks, self._version(step), later=True)
        selection.only(masks != 0).write(step, data)


RULES: dict[str, Rule] = {
    **evaluator.RULES,
    ops.in_role.name: lambda self, step: np.bool_(step.attributes["role"] == self.role),
    ops.is_leader.name: lambda self, step: np.bool_(self.leads_role),
    ops.set_registers.name: lambda self, step: None,
    ops.hold.name: lambda self, step, tile: None,
    ops.move.name: Warpgroup._move,
    ops.slice_.name: Warpgroup._slice,
    ops.reflow.name: lambda self, step, x: self._pick(step, x, tile_ops.reflowed(step)),
    ops.take.name: lambda self, step, x, *at: self._pick(step, x, tile_ops.taken(step, *at)),
    ops.transpose.name: Warpgroup._relabel,
    ops.reshape.name: Warpgroup._relabel,
    ops.dot.name: Warpgroup._dot,
    **dict.fromkeys(ops.ISSUES, Warpgroup._dot_issue),
    ops.dot_wait.name: Warpgroup._dot_wait,
    ops.ring.name: lambda self, step: self.worker.rings[step],
    ops.acquire.name: Warpgroup._acquire,
    ops.cluster.name: lambda self, step: self.cluster.place_of(self.worker),
    ops.cluster_sum.name: Warpgroup._sum,
    ops.stand_by.name: Warpgroup._sum,
    ops.multicast.name: Warpgroup._multicast,
    ops.copy_in.name: Warpgroup._copy_in,
    ops.fill.name: Warpgroup._fill,
    ops.publish.name: Warpgroup._publish,
    ops.await_.name: lambda self, step, ring, n: ring.await_(step, int(n), self.warps),
    ops.release.name: Warpgroup._release,
    ops.copy_out.name: Warpgroup._copy_out,
    ops.copy_wait.name: lambda self, step: self._retire(self.copies, step.attributes["pending"]),
    ops.fence.name: Warpgroup._fence,
    ops.barrier.name: Warpgroup._barrier,
    ops.take_turn.name: lambda self, step: self.worker.take_turn(step, self.warps),
    ops.pass_turn.name: lambda self, step: self.worker.pass_turn(step, self.warps),
}
# These rings have no mbarriers: a wait count and the block's barriers order their slots.
_COMMIT_GROUP_RULES: dict[str, Rule] = {
    ops.acquire.name: lambda *_: None,
    ops.publish.name: lambda *_: None,
    ops.release.name: lambda *_: None,
    ops.copy_in.name: Warpgroup._copy_share,
    ops.await_.name: lambda self, step, *slot: self.queue.await_(step, slot[0], int(slot[1])),
}
