"""What the warpgroups of one block share, and the order in which they run."""

import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dialect import attributes, ops, targets
from tilewright.dialect.interpreter.atomics import ProgramOrder
from tilewright.dialect.interpreter.global_memory import GlobalMemory, WatchedViews
from tilewright.dialect.interpreter.program import CompiledSteps, Step
from tilewright.dialect.interpreter.races import Clocks
from tilewright.dialect.interpreter.rings import Ring, Wait, Waiting
from tilewright.dialect.interpreter.shared_memory import Allocation, SharedMemory
from tilewright.dialect.layout.layout_tables import Threads


class Launch:
    """What is the same for every block."""

    def __init__(self, program: CompiledSteps, arguments: Sequence[Any]) -> None:
        facts = program.function.attributes
        self.program, self.arguments = program, arguments
        self.target = targets.gpu_target(facts[attributes.TARGET])
        self.threads = Threads(facts[attributes.WARPS], self.target.lanes)
        self.warps = range(self.threads.warps + facts.get(attributes.LOAD_WARPS, 0))
        self.allocation = Allocation(program, self.target)
        self.watched = WatchedViews(program, arguments)
        self.order = ProgramOrder.of(program, arguments)

    def warps_of(self, role: str) -> range:
        math = self.threads.warps
        return self.warps[:math] if role == "math" else self.warps[math:]

    def warpgroups_of(self, role: str) -> list[range]:
        warps, size = self.warps_of(role), self.target.group_warps
        return [warps[first : first + size] for first in range(0, len(warps), size)]


class Worker:
    """One block's memories, rings, barriers and ping-pong turn."""

    def __init__(self, launch: Launch, position: Sequence[int]) -> None:
        self.launch, self.position = launch, position
        self.clocks = Clocks(len(launch.warps))
        self.shared = SharedMemory(launch.allocation, self.clocks)
        self.views = GlobalMemory(launch.watched, self.clocks)
        self.rings = {
            step: Ring(step, launch.allocation.addresses[step], launch.threads.warps, self.clocks)
            for step in launch.program.find(ops.ring.name)
        }
        self._versions: dict[Hashable, int] = {}
        self._arrivals = {"math": 0, "load": 0}  # of warpgroups, at their role's barriers
        self._turn = 0
        self._turn_is_taken = False
        self._turn_clock: np.ndarray | int = 0

    def version(self, key: Hashable) -> int:
        """A number for one written tile, on which all the warpgroups that write it agree."""
        return self._versions.setdefault(key, len(self._versions) + 1)

    def join_role(self, step: Step, role: str) -> Waiting:
        warpgroups = len(self.launch.warpgroups_of(role))
        complete = (self._arrivals[role] // warpgroups + 1) * warpgroups
        self._arrivals[role] += 1
        if self._arrivals[role] == complete:
            self.clocks.join(self.launch.warps_of(role))
        yield Wait(step, f"the other {role} warpgroups", lambda: self._arrivals[role] >= complete)

    def take_turn(self, step: Step, warps: range) -> Waiting:
        yield Wait(step, "the turn", lambda: self._is_turn_of(warps) and not self._turn_is_taken)
        self._turn_is_taken = True
        self.clocks.receive(warps, self._turn_clock)

    def pass_turn(self, step: Step, warps: range) -> None:
        if not (self._is_turn_of(warps) and self._turn_is_taken):
            raise step.error(
                f"the warpgroup of warp {warps[0]} passes a turn that it has not taken"
            )
        self._turn += 1
        self._turn_is_taken = False
        self._turn_clock = self.clocks.send(warps)

    def _is_turn_of(self, warps: range) -> bool:
        warpgroups = self.launch.warpgroups_of("math")
        return warps == warpgroups[self._turn % len(warpgroups)]


def interleave(warpgroups: Mapping[str, Iterator[Wait]], chance: random.Random) -> None:
    """Run named warpgroups to their ends.

    The first in a random order that can move does, so it gets as far ahead as it legally can. The
    order is drawn again never, now and then, or at every step.
    """
    waits = {
        name: wait for name, warpgroup in warpgroups.items() if (wait := next(warpgroup, None))
    }
    order = chance.sample(list(warpgroups), len(warpgroups))
    restlessness = chance.choice((0, 0, 0.05, 1))
    while waits:
        if chance.random() < restlessness:
            chance.shuffle(order)
        name = next((name for name in order if name in waits and waits[name].is_over()), None)
        if name is None:
            states = "".join(f"\n  {name} {_state(waits.get(name))}" for name in warpgroups)
            raise next(iter(waits.values())).step.error(f"deadlock:{states}")
        if wait := next(warpgroups[name], None):
            waits[name] = wait
        else:
            del waits[name]


def _state(wait: Wait | None) -> str:
    return f"waits in {wait.step} for {wait.reason}" if wait else "has exited"
