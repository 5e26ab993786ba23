"""A block's LDS: its bytes, who touched each one last, and whether that access is safely over.

An access is outstanding until its wave waits for it. Other waves may rely on it only after the
next barrier. The check needs no particular interleaving: whichever access comes second finds it.
"""

import functools
from typing import NamedTuple

import numpy as np

from tilewright.emulators.amdgcn.listing import Instruction
from tilewright.emulators.amdgcn.wave import LANES
from tilewright.emulators.faults import Fault

CAPACITY = {"gfx942": 64 * 1024, "gfx950": 160 * 1024}
GRANULE = {"gfx942": 512, "gfx950": 1280}  # of a block's allocation

_OUTSTANDING = np.iinfo(np.int64).max
_RECORD = np.dtype([("wave", "i4"), ("line", "i4"), ("is_async", "?")], True)


class Lds:
    def __init__(self, size: int, waves: int) -> None:
        self.barriers = 0  # how many the block has passed
        self.conflicts: dict[int, int] = {}  # cycles lost to bank conflicts, by line
        self._data = np.zeros(size, np.uint8)
        # Accesses are numbered from 1. `_completed` is the value of `barriers` at their wait.
        self._instructions: dict[int, Instruction] = {}
        self._records = np.zeros(1024, _RECORD)
        self._records[0] = -1, 0, False
        self._completed = np.full(len(self._records), -1)
        self._count = 0
        # For each byte: each wave's last read and write, and the write that gave it its value.
        self._reads = np.zeros((waves, size), np.int32)
        self._writes = np.zeros((waves, size), np.int32)
        self._origin = np.zeros(size, np.int32)

    def complete(self, access: int) -> None:
        self._completed[access] = self.barriers

    def read(
        self, wave: int, instruction: Instruction, addresses: np.ndarray, size: int
    ) -> tuple[np.ndarray, int]:
        """`size` bytes from each address as rows, and the number of this access."""
        places = self._places(addresses, size)
        origins = self._origin.take(places)
        if not origins.all():
            raise Fault(
                f"reads LDS byte {places[origins.argmin()]}, which was never written; "
                "if another wave is yet to write it, this is an LDS race"
            )
        recent = self._recent(origins)
        if recent.any():
            # Several waves may have written the same value: one finished write is enough.
            doubtful, origins = places[recent], origins[recent]
            writes = self._writes[:, doubtful]
            settled = ((writes >= origins) & ~self._unordered(writes, wave, False)).any(0)
            if not settled.all():
                byte = doubtful[settled.argmin()]
                writers = self._writes[:, byte]
                raise self._race(wave, "reads", byte, "writes", writers.max())
        access = self._record(wave, instruction, False)
        self._reads[wave][places] = access
        return self._data.take(places).reshape(-1, size), access

    def write(
        self,
        wave: int,
        instruction: Instruction,
        addresses: np.ndarray,
        rows: np.ndarray,
        is_async: bool = False,
    ) -> int:
        """An async copy from global memory does not complete in order with LDS instructions."""
        places, values = self._places(addresses, rows.shape[1]), rows.ravel()
        origins = self._origin.take(places)
        repeated = self._recent(origins)
        if repeated.any():
            repeated &= self._records["line"][origins] == instruction.line
            repeated &= self._data[places] == values
        changed = places[~repeated]
        for verb, history in (("reads", self._reads), ("writes", self._writes)):
            earlier = history.take(changed, axis=1)
            if not self._recent(earlier).any():
                continue
            unordered = self._unordered(earlier, wave, is_async)
            if unordered.any():
                other, index = np.argwhere(unordered)[0]
                raise self._race(wave, "writes", changed[index], verb, earlier[other, index])
        access = self._record(wave, instruction, is_async)
        self._data[places] = values
        self._writes[wave][places] = access
        self._origin[changed] = access
        return access

    def _places(self, addresses: np.ndarray, size: int) -> np.ndarray:
        if len(addresses) and (last := int(addresses.max())) + size > len(self._data):
            raise Fault(
                f"LDS out of range: {size} bytes at {last}, and the block has {len(self._data)}"
            )
        return (addresses[:, None] + np.arange(size)).ravel()

    def _record(self, wave: int, instruction: Instruction, is_async: bool) -> int:
        self._count += 1
        if self._count == len(self._records):
            self._records = np.resize(self._records, 2 * self._count)
            self._completed = np.resize(self._completed, 2 * self._count)
        self._records[self._count] = wave, instruction.line, is_async
        self._completed[self._count] = _OUTSTANDING
        self._instructions[instruction.line] = instruction
        return self._count

    def _recent(self, accesses: np.ndarray) -> np.ndarray:
        """Which had not completed by the last barrier."""
        return self._completed.take(accesses) >= self.barriers

    def _unordered(self, accesses: np.ndarray, wave: int, is_async: bool) -> np.ndarray:
        """Which of the accesses, a row for each wave, may overlap one that `wave` starts now."""
        unordered = self._recent(accesses)
        own = accesses[wave]
        in_flight = self._completed[own] == _OUTSTANDING
        unordered[wave] = in_flight & self._records["is_async"][own] & (not is_async)
        return unordered

    def _race(self, wave: int, verb: str, byte: int, other_verb: str, access: int) -> Fault:
        other, line, is_async = self._records[access].item()
        instruction, counter = self._instructions[line], "vmcnt" if is_async else "lgkmcnt"
        if other == wave:
            return Fault(
                f"missing wait: {verb} LDS byte {byte} before a vmcnt wait covers this wave's "
                f"own {instruction}"
            )
        if self._completed[access] == _OUTSTANDING:
            cause = f"no {counter} wait has covered that, and a barrier must follow the wait"
        else:
            cause = f"no barrier lies between its {counter} wait and this access"
        return Fault(
            f"LDS race: {verb} byte {byte}, which wave {other} {other_verb} "
            f"at {instruction}; {cause}"
        )


class Banking(NamedTuple):
    """How an access of one width is served: each group of lanes in a cycle, at best."""

    banks: int
    groups: tuple[int, ...]  # each lane's group
    size: int


# The group of each four lanes of a half wave, for 16-byte reads.
_WIDE_READ_GROUPS = {"gfx942": (0, 1, 2, 3, 1, 0, 3, 2), "gfx950": (0, 1, 1, 0, 1, 0, 0, 1)}


def banking(chip: str, size: int, reading: bool) -> Banking:
    banks = 64 if chip == "gfx950" and reading else 32
    if reading and size > 8:
        groups = np.array(_WIDE_READ_GROUPS[chip])[LANES % 32 // 4] + 4 * (LANES // 32)
    else:
        groups = LANES // min(32, 4 * banks // (16 if size == 12 else size))
    return Banking(banks, tuple(groups.tolist()), size)


@functools.lru_cache(maxsize=8192)
def conflict_cycles(model: Banking, addresses: bytes, active: bytes) -> int:
    """The cycles beyond one a group. Lanes that share a word share its cycle."""
    lanes = np.frombuffer(active, bool)
    words = np.frombuffer(addresses, np.int64)[:, None] // 4 + np.arange((model.size + 3) // 4)
    distinct = np.unique(words * 8 + np.array(model.groups)[lanes, None])
    load = np.bincount(distinct % (8 * model.banks), minlength=8 * model.banks)
    return int(np.maximum(load.reshape(model.banks, 8).max(0) - 1, 0).sum())
