"""Runs a grid: all its blocks at once, with their warps and copies interleaved at random."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import launch
from tilewright.emulators.ptx.program import Program, load
from tilewright.emulators.ptx.warp import Block, Warp
from tilewright.errors import SimulationError

_LONGEST_TIME_SLICE = 600  # instructions that one warp runs before another may
_PATIENCE = 2  # polls by some lanes, after which the others go first, as they may hold the lock
_LANDING_CHANCE = 0.1  # that a copy lands while some warp could run


@dataclass(frozen=True)
class Report:
    """Totals over all warps, by line of the PTX. Absent lines count 0."""

    executions: Counter[int]


def run(
    ptx: str,
    *,
    arguments: Sequence[bytes],
    buffers: Sequence[np.ndarray],
    blocks: int | tuple[int, ...],
    threads: int,
    dynamic_shared: int = 0,
    cluster: int = 1,
    seed: int = 0,
) -> Report:
    """Run the one kernel in `ptx`, changing `buffers` in place. Raises SimulationError.

    `arguments` has the bytes of each parameter. Pointers are the host addresses of `buffers`.
    """
    program = load(ptx)
    grid = blocks if isinstance(blocks, tuple) else (blocks,)
    started = launch.start(program, arguments, buffers, grid, threads, dynamic_shared, cluster)
    counts = [0] * len(program.steps)
    with np.errstate(all="ignore"):
        _run_blocks(program, started, counts, random.Random(seed))
    executions: Counter[int] = Counter()
    for each, count in zip(program.instructions, counts):
        executions[each.line] += count
    return Report(+executions)


def _run_blocks(
    program: Program, blocks: list[Block], counts: list[int], chooser: random.Random
) -> None:
    living = [warp for block in blocks for warp in block.warps]
    while living:
        ready = [warp for warp in living if warp.can_run()]
        copying = [block for block in blocks if block.events]
        if copying and (not ready or chooser.random() < _LANDING_CHANCE):
            event, instruction, warp = chooser.choice(copying).events.popleft()
            try:
                event()
            except Fault as fault:
                raise SimulationError(f"{instruction}, in {warp.name}: {fault}") from None
            continue
        if not ready:
            raise _deadlock(living)
        warp = chooser.choice(ready)
        try:
            _run_warp(program, warp, counts, chooser.randint(1, _LONGEST_TIME_SLICE))
        except Fault as fault:
            raise SimulationError(f"{warp.instruction}, in {warp.name}: {fault}") from None
        if warp.ended:
            living.remove(warp)


def _run_warp(program: Program, warp: Warp, counts: list[int], budget: int) -> None:
    """A warp that branches after a poll is likely to be spinning, so it yields to the others."""
    steps, stops, warp.has_polled = program.steps, True, False
    for _ in range(budget):
        if stops or warp.parked:
            if warp.parked and (stops or warp.pc in program.labelled or warp.pc in warp.parked):
                _switch_path(program, warp)
            if warp.ended or warp.has_polled or (warp.wait and not warp.wait.is_over()):
                return
            warp.wait = None
        index = warp.pc
        counts[index] += 1
        warp.pc = index + 1
        stops = bool(steps[index](warp))


def _switch_path(program: Program, warp: Warp) -> None:
    assert warp.path is not None
    if warp.path.any():
        warp.park(warp.pc, warp.path, warp.wait)
    sign = 1
    if max(warp.polls.values(), default=0) > _PATIENCE:
        sign = -1
        warp.polls.clear()
    warp.resume(lambda pc: sign * program.ranks[pc])


def _deadlock(living: list[Warp]) -> SimulationError:
    waiting: dict[str, list[str]] = {}
    for warp in living:
        if warp.block is living[0].block:
            for wait in filter(None, [warp.wait, *(wait for _, wait in warp.parked.values())]):
                text = f"{wait.instruction} for {wait.reason()}"
                waiting.setdefault(text, []).append(str(warp.number))
    lines = [f"\n  warp {', '.join(warps)} waits at {text}" for text, warps in waiting.items()]
    return SimulationError(f"deadlock in block {living[0].block.number}:{''.join(lines)}")
