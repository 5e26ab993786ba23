"""A model of the time that a steady loop takes, from its assembly. No chip has confirmed it.

The waves of one SIMD issue in order, and compete for its matrix, vector and scalar units. The other
three SIMDs do the same at the same time, so LDS and global memory serve it at a quarter of their
rates. Bank conflicts, cache misses and the code around the loop are left out.
"""

import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from tilewright.emulators.amdgcn import lds, listing
from tilewright.emulators.amdgcn.listing import Instruction
from tilewright.errors import SimulationError

_SIMDS, _MOST_WAVES, _REGISTERS = 4, 8, 512  # of a compute unit; of a SIMD; of a SIMD's lane
_ISSUE = 4  # cycles between two instructions of a wave
_MATRIX_ISSUE = 8  # for which an MFMA also holds the vector unit
_BARRIER, _BRANCH = 32, 8
_LATENCIES = {"lds": 64, "constants": 64, "memory": 500}
_COUNTERS = {"lds": "lgkmcnt", "constants": "lgkmcnt", "memory": "vmcnt"}
_MOST_PENDING = {"lgkmcnt": 16, "vmcnt": 64}
_WARM_UP, _MEASURED = 4, 12  # iterations


@dataclass(frozen=True)
class Estimate:
    """In an iteration, each of a SIMD's `waves` goes once round the loop."""

    cycles: float
    waves: int
    busy: dict[str, float]  # each unit's cycles in an iteration
    stalls: Counter[int]  # the cycles in which no MFMA ran, by the line that ended them

    @property
    def share(self) -> float:
        """Of the rate at which the loop's MFMAs would run with nothing else to do."""
        return self.busy["mfma"] / self.cycles


@dataclass(frozen=True)
class _Step:
    instruction: Instruction
    cycles: int = _ISSUE  # until the wave's next instruction
    holds: dict[str, int] = field(default_factory=dict)  # units that must be free, and for how long
    queue: tuple[str, int] | None = None  # a unit that serves it later, and for how long
    waits: dict[str, int] = field(default_factory=dict)  # how many accesses may still be pending


@dataclass
class _Wave:
    block: int
    position: int = 0  # in the loop, unrolled
    time: int = 0
    priority: int = 0
    at_barrier: bool = False
    pending: dict[str, deque[int]] = field(
        default_factory=lambda: {name: deque(maxlen=n) for name, n in _MOST_PENDING.items()}
    )  # when the latest accesses complete


def estimate(assembly: str, dynamic_lds: int = 0) -> Estimate:
    """The steady loop's time, with as many blocks on a compute unit as fit there."""
    loop, directives = listing.steady_loop(assembly), listing.parse(assembly).directives
    if not loop:
        raise SimulationError("no loop of this kernel has an MFMA")
    chip = re.findall(r"gfx\w+", directives["target"])[0]
    waves = -(-int(re.findall(r"max_flat_workgroup_size: +(\d+)", assembly)[0]) // 64)
    registers = -(-int(re.findall(r"\.vgpr_count: +(\d+)", assembly)[0]) // 8) * 8
    lds_bytes = int(directives["group_segment_fixed_size"]) + dynamic_lds
    lds_bytes += -lds_bytes % lds.GRANULE[chip]
    room = _SIMDS * min(_MOST_WAVES, _REGISTERS // registers)
    blocks = min(room // waves, lds.CAPACITY[chip] // max(lds_bytes, 1))
    together = max(1, waves // _SIMDS)
    count = max(together, blocks * waves // _SIMDS)
    simd = _Simd([_step(x, chip) for x in loop], [_Wave(n // together) for n in range(count)])
    if together > 1 and listing.is_skewed(assembly):
        for wave in simd.waves[1::2]:
            wave.at_barrier = True
    return simd.run()


def _step(each: Instruction, chip: str) -> _Step:
    kind, opcode = each.kind, each.opcode
    if kind == "mfma":
        return _Step(each, holds={"mfma": 4 * each.passes, "vector": _MATRIX_ISSUE})
    if re.match(r"v_pk_(add|mul|fma)_f32", opcode):  # packed f32 does not hide under an MFMA
        return _Step(each, holds={"mfma": _ISSUE, "vector": _ISSUE})
    if kind in ("valu", "transcendental"):
        is_wide = re.match(r"v_(mul_(lo|hi)_[ui]32|mad_[ui]64)", opcode)
        cycles = 16 if is_wide else 8 if kind == "transcendental" else _ISSUE
        return _Step(each, cycles, {"vector": cycles})
    if kind in ("lds_read", "lds_write"):
        return _Step(each, queue=("lds", _SIMDS * _lds_cycles(each, chip)))
    if kind in ("memory_read", "memory_write", "spill"):
        # Four lanes a cycle, or sixteen that copy neighbouring words to LDS.
        copies_words = opcode.endswith("dword") and "lds" in each.text
        return _Step(each, queue=("memory", _SIMDS * (4 if copies_words else 16)))
    if kind == "wait":
        counts = re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", each.text)
        return _Step(each, waits={counter: int(count) for counter, count in counts})
    if kind == "nop":
        return _Step(each, _ISSUE * (int(each.operands[0], 0) + 1))
    if re.match(r"s_(buffer_)?load", opcode):
        return _Step(each, queue=("constants", _ISSUE))
    return _Step(each, _BRANCH if kind == "branch" else _ISSUE, {"scalar": _ISSUE})


def _lds_cycles(each: Instruction, chip: str) -> int:
    bits = re.search(r"_[biuf](\d+)", each.opcode)
    size = max(4, int(bits[1]) // 8) if bits else 4
    groups = len(set(lds.banking(chip, size, each.kind == "lds_read").groups))
    return groups * (2 if re.match(r"ds_(read|write)2", each.opcode) else 1)


class _Simd:
    def __init__(self, steps: list[_Step], waves: list[_Wave]) -> None:
        self.steps, self.waves = steps, waves
        self.free: dict[str, int] = defaultdict(int)  # when each unit next is
        self.issued = 0  # MFMAs
        self.stalls: Counter[int] = Counter()

    def run(self) -> Estimate:
        """Timed by the count of MFMAs, since blocks need not keep pace with each other."""
        busy: Counter[str] = Counter()
        for step in self.steps:
            is_packed = "mfma" in step.holds and step.instruction.kind != "mfma"
            busy.update({"vector": _ISSUE} if is_packed else step.holds)
            busy.update(dict([step.queue] if step.queue else []))
        count = len(self.waves)
        mfmas = count * sum(step.instruction.kind == "mfma" for step in self.steps)
        start = self._run_until(_WARM_UP * mfmas)
        self.stalls.clear()
        cycles = (self._run_until((_WARM_UP + _MEASURED) * mfmas) - start) / _MEASURED
        stalls = Counter({line: idle // _MEASURED for line, idle in self.stalls.items()})
        return Estimate(cycles, count, {unit: count * x for unit, x in busy.items()}, +stalls)

    def _run_until(self, mfmas: int) -> int:
        while self.issued < mfmas:
            starts = ((self._start(x), x) for x in self.waves if not x.at_barrier)
            start, wave = min(starts, key=lambda x: (x[0], -x[1].priority, x[1].time))
            self._issue(wave, start)
        return self.free["mfma"]

    def _start(self, wave: _Wave) -> int:
        step = self.steps[wave.position]
        waits = step.waits
        if step.queue:
            counter = _COUNTERS[step.queue[0]]
            waits = {counter: _MOST_PENDING[counter] - 1}
        arrivals = (wave.pending[x][-n - 1] for x, n in waits.items() if len(wave.pending[x]) > n)
        return max([wave.time, *arrivals, *(self.free[unit] for unit in step.holds)])

    def _issue(self, wave: _Wave, start: int) -> None:
        step = self.steps[wave.position]
        each = step.instruction
        wave.position, wave.time = (wave.position + 1) % len(self.steps), start + step.cycles
        if each.kind == "mfma":
            self.issued += 1
            self.stalls[each.line] += start - self.free["mfma"]
        for unit, cycles in step.holds.items():
            self.free[unit] = start + cycles
        if step.queue:
            unit, cycles = step.queue
            self.free[unit] = max(self.free[unit], start) + cycles
            pending = wave.pending[_COUNTERS[unit]]
            pending.append(max(self.free[unit] + _LATENCIES[unit], pending[-1] if pending else 0))
        if each.opcode == "s_setprio":
            wave.priority = int(each.operands[0], 0)
        if each.kind == "barrier":
            wave.at_barrier = True
            block = [other for other in self.waves if other.block == wave.block]
            if all(other.at_barrier for other in block):
                for other in block:
                    other.at_barrier, other.time = False, start + _BARRIER
