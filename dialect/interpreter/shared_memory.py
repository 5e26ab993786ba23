"""Shared memory as bytes: where tiles live, and what a read of one must follow."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.dialect import attributes, ops
from tilewright.dialect.analysis.memory import sum_bytes
from tilewright.dialect.interpreter.program import CompiledSteps, Step, TileType
from tilewright.dialect.interpreter.races import Access, Clocks, History, Kind, Shadow, warps_in
from tilewright.dialect.layout import Space, layout_tables
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.targets import BARRIER_BYTES, MBARRIER_BYTES, Target

_BARRIER_BYTES = {"barriers": BARRIER_BYTES, "invitations": MBARRIER_BYTES}  # for each slot


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory. Its layout comes from the type at each use, as on a GPU."""

    address: int
    version: int  # rises with each tile that is written
    writer: Step
    slot: tuple[Step, int] | None = None  # the ring op and the sequence number


class Allocation:
    """The addresses of each ring's slots and each move's tile; private ones until allocated."""

    def __init__(self, program: CompiledSteps, target: Target) -> None:
        function = program.function
        self.limit = function.attributes.get(attributes.SHARED_BYTES, target.shared_bytes)
        if self.limit > target.shared_bytes:
            raise function.error(
                f"the kernel takes {self.limit} bytes of shared memory, "
                f"and {target.name} has {target.shared_bytes}; use smaller tiles or fewer stages"
            )
        self.size = self.limit
        self.addresses: dict[Step, list[int]] = {}
        self.cell = 8  # the bytes of the smallest element, which no access splits
        self._alignment = target.shared_alignment
        self._regions: list[tuple[Step, range]] = []
        rings = program.find(ops.ring.name)
        for step in rings:
            self._place(step, step.attributes["tile"], step.attributes["depth"])
        for step in program.find(ops.move.name):
            if step.type.layout.space is Space.SHARED:
                self._place(step, step.type, 1)
        self.sum_bytes: dict[Step, range] = {}
        for step in program.find(ops.cluster_sum.name):
            if (start := step.attributes.get("offset")) is not None:
                threads = Threads(function.attributes[attributes.WARPS], target.lanes)
                self.sum_bytes[step] = range(start, start + sum_bytes(step.type.layout, threads))
                self._claim(step, self.sum_bytes[step], WIDEST // 8)
        for step in rings:
            for name in filter(step.attributes.__contains__, _BARRIER_BYTES):
                self._place_barriers(step, name)

    def _place(self, step: Step, type_: TileType, count: int) -> None:
        size, self.cell = _bytes_of(type_), min(self.cell, type_.dtype.itemsize)
        if "offset" not in step.attributes:
            self.addresses[step] = [self._private(size) for _ in range(count)]
            return
        first, pitch = step.attributes["offset"], step.attributes.get("pitch", size)
        self.addresses[step] = [first + slot * pitch for slot in range(count)]
        for address in self.addresses[step]:
            self._claim(step, range(address, address + size), type_.dtype.itemsize)

    def _place_barriers(self, step: Step, name: str) -> None:
        first = step.attributes[name]
        barriers = range(first, first + _BARRIER_BYTES[name] * step.attributes["depth"])
        for other, region in self._regions:
            if region.start < barriers.stop and barriers.start < region.stop:
                raise step.error(
                    f"this ring's {name}, bytes {first} to {barriers.stop}, "
                    f"overlap bytes {region.start} to {region.stop} of {other}"
                )
        self._claim(step, barriers, MBARRIER_BYTES)

    def _private(self, size: int) -> int:
        address = self.size + -self.size % self._alignment
        self.size = address + size
        return address

    def _claim(self, step: Step, region: range, alignment: int) -> None:
        if region.start < 0 or region.stop > self.limit:
            raise step.error(
                f"bytes {region.start} to {region.stop} lie outside "
                f"the kernel's {self.limit} bytes of shared memory"
            )
        if region.start % alignment:
            raise step.error(f"shared address {region.start} is not a multiple of {alignment}")
        self._regions.append((step, region))


class SharedMemory:
    """One block's. `masks` give, for each element of a tile, the warps that touch it."""

    def __init__(self, allocation: Allocation, clocks: Clocks) -> None:
        self.bytes = np.full(allocation.size, 0xFF, np.uint8)
        self.cell, self.clocks = allocation.cell, clocks
        self.shadow = Shadow(allocation.size // self.cell, clocks, "shared memory")

    def read(
        self, access: Access, tile: SharedTile, type_: TileType, masks: np.ndarray
    ) -> np.ndarray:
        """The whole tile, in which elements that no warp needs may be anything."""
        check = functools.partial(self._check_read, tile)
        self.shadow.touch(access, *_footprint(access, tile, type_, masks, self.cell), check)
        return self._storage(tile, type_)[_offsets(type_)]

    def write(
        self, access: Access, tile: SharedTile, type_: TileType, masks: np.ndarray, data: np.ndarray
    ) -> Callable[[], None]:
        """Begins a write. The data lands when the result is called."""
        self.shadow.touch(access, *_footprint(access, tile, type_, masks, self.cell))

        def land() -> None:
            written = masks != 0
            self._storage(tile, type_)[_offsets(type_)[written]] = data[written]

        return land

    def _storage(self, tile: SharedTile, type_: TileType) -> np.ndarray:
        return self.bytes[tile.address : tile.address + _bytes_of(type_)].view(type_.dtype)

    def _check_read(self, tile: SharedTile, access: Access, mask: int, history: History) -> None:
        """Each warp must follow a write of this very tile; of several copies, any one."""
        writes = [
            (earlier, maker)
            for earlier, makers in history
            if earlier.kind == Kind.WRITE
            for maker in warps_in(makers)
        ]
        step = access.step
        if not writes or writes[0][0].version < tile.version:
            raise step.error(
                f"write/read race on shared memory: {step} in warp {warps_in(mask)[0]} reads "
                f"bytes that {tile.writer} has not written yet; a barrier must come between"
            )
        if writes[0][0].version > tile.version:
            raise step.error(
                f"{step} reads the tile of {tile.writer}, which {writes[0][0].step} has "
                "overwritten; tiles that are live together need different bytes"
            )
        for warp in warps_in(mask):
            seen = [write for write in writes if self.clocks.follows(warp, *write)]
            if not seen:
                raise self.shadow.race(*writes[0], access, warp)
            if access.asynchronous and not any(self._is_fenced(warp, *write) for write in seen):
                raise step.error(
                    f"missing fence: {step} reads what threads wrote in {tile.writer}; they must "
                    "fence after writing and before the barrier or publish that hands it over"
                )

    def _is_fenced(self, warp: int, write: Access, maker: int) -> bool:
        if write.asynchronous:
            return True
        return write.fenced is not None and self.clocks.known[warp, maker] >= write.fenced


def _bytes_of(type_: TileType) -> int:
    return math.prod(type_.shape) * type_.dtype.itemsize


def _offsets(type_: TileType) -> np.ndarray:
    return layout_tables.offsets(type_.layout).reshape(type_.shape)


def _footprint(
    access: Access, tile: SharedTile, type_: TileType, masks: np.ndarray, cell: int
) -> tuple[slice, np.ndarray]:
    """The cells of a tile, and the warps that touch each."""
    if access.asynchronous and type_.layout.swizzle:
        # Hardware swizzles addresses, not offsets, so the pattern must begin with the tile.
        period = type_.dtype.itemsize << sum(type_.layout.swizzle)
        if tile.address % period:
            raise access.step.error(
                f"this tile's swizzle needs an address that is a multiple of {period}, "
                f"not {tile.address}"
            )
    by_offset = np.empty(math.prod(type_.shape), np.int64)
    by_offset[_offsets(type_)] = masks
    first, by_cell = tile.address // cell, by_offset.repeat(type_.dtype.itemsize // cell)
    return slice(first, first + len(by_cell)), by_cell
