"""A ring's mbarriers. As in hardware, a wait sees only the parity of a barrier's phase."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.dialect.interpreter.program import Step, TileType
from tilewright.dialect.interpreter.races import Access, Clocks
from tilewright.dialect.interpreter.shared_memory import SharedTile
from tilewright.errors import SimulationError


class Wait(NamedTuple):
    """What a warpgroup yields when it may have to stop."""

    step: Step
    reason: str = ""
    is_over: Callable[[], bool] = lambda: True


Waiting = Generator[Wait, None, None]


class SharedCopy(NamedTuple):
    step: Step
    sequence: int
    offsets: tuple[int, ...]

    def __str__(self) -> str:
        return f"number {self.sequence} from {list(self.offsets)} by {self.step}"


@dataclass
class Fill:
    """One `copy_in`, or all the warpgroups' runs of one `fill`."""

    sequence: int
    tile: SharedTile
    # An asynchronous copy's accesses stay in flight, and its data away, until an `await`.
    in_flight: Sequence[Access] = ()
    land: Callable[[], None] = lambda: None
    published: np.ndarray | None = None  # the publisher's vector clock
    landed: bool = False
    publishers: dict[int, np.ndarray] = field(default_factory=dict)  # warps, with their clocks


@dataclass
class _Slot:
    address: int
    full_phases: int = 0
    empty_phases: int = 0
    acquired: dict[int, int] = field(default_factory=dict)  # the sequence number, by first warp
    fill: Fill | None = None
    awaited: set[int] = field(default_factory=set)  # the warps that have seen `fill`
    released: set[int] = field(default_factory=set)  # those of them that have finished with it
    clock: np.ndarray | int = 0  # their vector clock at that time

    def fill_of(self, sequence: int) -> Fill | None:
        return self.fill if self.fill and self.fill.sequence == sequence else None


class Ring:
    def __init__(self, step: Step, addresses: list[int], math_warps: int, clocks: Clocks) -> None:
        self.step, self.math_warps, self.clocks = step, math_warps, clocks
        self.type: TileType = step.attributes["tile"]
        self.route: str = step.attributes["route"]
        self.slots = [_Slot(address) for address in addresses]
        self.shared: list[SharedCopy] = []  # with the partner, so far

    def slot_of(self, sequence: int) -> _Slot:
        return self.slots[sequence % len(self.slots)]

    def acquire(self, step: Step, sequence: int, warps: range) -> Waiting:
        lap, slot = self._locate(step, sequence)
        reason = f"the release of {self._name(sequence - len(self.slots))}"
        yield Wait(step, reason, lambda: slot.empty_phases % 2 == lap % 2)
        if slot.empty_phases != lap:
            raise self._out_of_step(step, sequence, slot.empty_phases)
        slot.acquired[warps[0]] = sequence
        self.clocks.receive(warps, slot.clock)

    def claim(self, step: Step, sequence: int, warps: range) -> int:
        """The address that a `copy_in` or a `fill` may write."""
        _, slot = self._locate(step, sequence)
        if slot.acquired.get(warps[0]) != sequence:
            name = step.name.removeprefix("tile.")
            raise step.error(f"{name} without acquire: {self._name(sequence)} is not acquired")
        if (fill := slot.fill_of(sequence)) and (
            self.route != "registers" or warps[0] in fill.publishers
        ):
            raise step.error(f"{self._name(sequence)} was already filled by {fill.tile.writer}")
        return slot.address

    def meet(self, partner: "Ring", copy: SharedCopy) -> Waiting:
        """Either block may be the one that copies, so neither's data comes before both are here."""
        number = len(self.shared)
        self.shared.append(copy)
        yield Wait(copy.step, f"its partner to share {copy}", lambda: len(partner.shared) > number)
        if (theirs := partner.shared[number]) != copy:
            raise copy.step.error(f"this block shares {copy}, but its partner shares {theirs}")

    def fill(self, fill: Fill) -> None:
        if not (slot := self.slot_of(fill.sequence)).fill_of(fill.sequence):
            slot.fill, slot.awaited, slot.released = fill, set(), set()

    def publish(self, step: Step, sequence: int, warps: range) -> None:
        fill = self._locate(step, sequence)[1].fill_of(sequence)
        if fill is None:
            raise step.error(f"publish without copy_in: {self._name(sequence)} was never written")
        if warps[0] in fill.publishers:
            raise step.error(f"{self._name(sequence)} is published twice")
        fill.publishers |= dict.fromkeys(warps, self.clocks.send(warps))
        if self.route != "registers" or len(fill.publishers) == self.math_warps:
            fill.published = np.maximum.reduce(list(fill.publishers.values()))

    def await_(self, step: Step, sequence: int, warps: range) -> Generator[Wait, None, SharedTile]:
        lap, slot = self._locate(step, sequence)
        self._check_not_released(step, sequence, warps)

        def is_full() -> bool:
            return slot.full_phases % 2 != lap % 2

        def can_land() -> bool:
            return (
                slot.fill is not None and slot.fill.published is not None and not slot.fill.landed
            )

        yield Wait(step, f"the publish of {self._name(sequence)}", lambda: is_full() or can_land())
        fill = slot.fill
        if fill and not is_full():
            fill.land()
            fill.landed = True
            slot.full_phases += 1
        if fill is None or fill.published is None or slot.full_phases != lap + 1:
            raise self._out_of_step(step, sequence, slot.full_phases)
        self.clocks.receive(warps, fill.published)
        slot.awaited.update(warps)
        for access in fill.in_flight:
            access.awaited = dict.fromkeys(warps, self.clocks.time) | access.awaited
        return fill.tile

    def release(self, step: Step, sequence: int, warps: range) -> None:
        _, slot = self._locate(step, sequence)
        self._check_not_released(step, sequence, warps)
        if not self.is_held(sequence, warps):
            raise step.error(f"release without await: {self._name(sequence)} was not awaited")
        slot.clock = np.maximum(slot.clock, self.clocks.send(warps))
        slot.released.update(warps)
        if len(slot.released) == self.math_warps:
            slot.empty_phases += 1

    def is_held(self, sequence: int, warps: range) -> bool:
        """Whether these warps are between their `await` and their `release`."""
        slot = self.slot_of(sequence)
        return slot.fill_of(sequence) is not None and warps[0] in slot.awaited - slot.released

    def check_idle(self, step: Step, taken: range) -> None:
        """For an op that takes over these bytes."""
        size = math.prod(self.type.shape) * self.type.dtype.itemsize
        for slot in self.slots:
            overlaps = slot.address < taken.stop and taken.start < slot.address + size
            if overlaps and slot.fill and len(slot.released) < self.math_warps:
                raise step.error(
                    f"{step} overwrites {self._name(slot.fill.sequence)}, still in use"
                )

    def check_drained(self) -> None:
        for fill in (slot.fill for slot in self.slots):
            if fill and fill.in_flight and not fill.landed:
                raise fill.tile.writer.error(
                    f"the block exits with this copy in flight: "
                    f"{self._name(fill.sequence)} is never awaited"
                )

    def _locate(self, step: Step, sequence: int) -> tuple[int, _Slot]:
        """How many numbers have used the slot before this one, and the slot."""
        if sequence < 0:
            raise step.error(f"sequence numbers count from 0, and this one is {sequence}")
        return sequence // len(self.slots), self.slot_of(sequence)

    def _check_not_released(self, step: Step, sequence: int, warps: range) -> None:
        lap, slot = self._locate(step, sequence)
        if lap < slot.empty_phases or (slot.fill_of(sequence) and warps[0] in slot.released):
            raise step.error(f"warp {warps[0]} has already released {self._name(sequence)}")

    def _out_of_step(self, step: Step, sequence: int, phases: int) -> SimulationError:
        expected = phases * len(self.slots) + sequence % len(self.slots)
        return step.error(
            f"this wait for {self._name(sequence)} passes on another phase of the same parity, "
            f"while its barrier is at number {expected}; a sequence number was skipped or repeated"
        )

    def _name(self, sequence: int) -> str:
        return f"number {sequence} of {self.step}"
