"""The state of a warp and of its block."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.emulators.ptx.clocks import Clock
from tilewright.emulators.ptx.listing import Instruction
from tilewright.emulators.ptx.races import Trace
from tilewright.emulators.ptx.spaces import Global, Local, Parameters, Shared, Tensor

if TYPE_CHECKING:
    from tilewright.emulators.ptx.barriers import Meeting
    from tilewright.emulators.ptx.mbarriers import Mbarrier

LANES = np.arange(32)
EVERY_LANE = np.ones(32, bool)
ALL, NONE = EVERY_LANE.tobytes(), bytes(32)

Completion = Callable[["Warp"], None]  # of asynchronous work, in the warp that waits for it


class Wait(NamedTuple):
    is_over: Callable[[], bool]
    reason: Callable[[], str]
    instruction: Instruction


class Groups:
    """Asynchronous work that each lane commits in groups, and waits for in order."""

    def __init__(self) -> None:
        self._commits = np.zeros(32, int)
        # With the number of its group, and the first of the lanes that started it.
        self.unfinished: list[tuple[Completion, int, int]] = []

    def add(self, finish: Completion, lane: int = 0) -> None:
        self.unfinished.append((finish, int(self._commits[lane]), lane))

    def add_to_latest(self, finish: Completion) -> None:
        self.unfinished += [(finish, group, lane) for _, group, lane in self.unfinished[-1:]]

    def commit(self, warp: "Warp") -> None:
        self._commits += warp.active

    def wait(self, warp: "Warp", pending: int) -> None:
        covered = ((self._commits - pending) * warp.active).tolist()
        work, self.unfinished = self.unfinished, []
        for finish, group, lane in work:
            if group < covered[lane]:
                finish(warp)
            else:
                self.unfinished.append((finish, group, lane))

    def drain(self, warp: "Warp") -> None:
        self.commit(warp)
        self.wait(warp, 0)


@dataclass(eq=False)
class Block:
    number: int
    memory: Global
    parameters: Parameters
    shared: Shared
    spare_agents: list[int]  # for mbarriers
    # Copies that will land, and who started them.
    events: deque[tuple[Callable[[], None], Instruction, "Warp"]] = field(default_factory=deque)
    warps: list["Warp"] = field(default_factory=list)
    meetings: dict[int, "Meeting"] = field(default_factory=dict)
    mbarriers: dict[int, "Mbarrier"] = field(default_factory=dict)
    boxes: set[int] = field(default_factory=set)  # where TMA's loads have started, in shared memory
    tensor: Tensor = field(default_factory=Tensor)
    cluster: list["Block"] = field(default_factory=list, repr=False)  # itself among them
    spare_registers: int = 0  # a lane, over all warps


class Warp:
    """Registers hold arrays of 32, of any type of their width, and never change them in place.

    Lanes that have branched apart are paths. One path runs, and the others are parked.
    """

    def __init__(
        self,
        block: Block,
        number: int,
        clock: Clock,
        instructions: list[Instruction],
        registers: list[Any],
        local: Local,
    ) -> None:
        self.block, self.number, self.clock, self.local = block, number, clock, local
        self.name = f"warp {number} of block {block.number}"
        self.r, self.pc, self._instructions = registers, 0, instructions
        self.path: np.ndarray | None = None  # the running lanes. None is all 32
        self.mask: np.ndarray | None = None  # those of them that the guard lets through
        self.wait: Wait | None = None
        self.parked: dict[int, tuple[np.ndarray, Wait | None]] = {}
        self.living, self.ended, self.jumps = EVERY_LANE, False, 0
        self.polls: Counter[int] = Counter()  # strong reads by place, since the lanes last met
        self.has_polled = False  # in this time slice
        self.copies, self.dots = Groups(), Groups()
        self.uncounted_copies: list[Trace] = []  # by any mbarrier
        self.bulk_reads, self.bulk_writes = Groups(), Groups()
        self.tensor_loads, self.tensor_stores = Groups(), Groups()
        self.fenced_registers: list[Any] | None = None  # as they were at `wgmma.fence`
        self.register_limit = 0
        self.is_early = False  # the previous kernel may still be running
        self.published: np.ndarray | None = None  # its clock at its last fence for the cluster
        self.cluster_arrivals: list[np.ndarray | None] = []  # its clock at each

    @property
    def instruction(self) -> Instruction:
        return self._instructions[self.pc - 1]

    @property
    def active(self) -> np.ndarray:
        return EVERY_LANE if self.mask is None else self.mask

    @property
    def lanes(self) -> np.ndarray:
        return LANES if self.mask is None else LANES[self.mask]

    def record(self) -> int:
        """A time for the current instruction."""
        return self.clock.history.record(self._instructions[self.pc - 1], self.name)

    def later(self, event: Callable[[], None]) -> None:
        self.block.events.append((event, self.instruction, self))

    def set(self, slot: int, value: np.ndarray) -> None:
        if self.mask is not None:
            value = np.where(self.mask, value, self.r[slot].view(value.dtype))
        self.r[slot] = value

    def set_active(self, slot: int, values: np.ndarray) -> None:
        """From a value for each active lane."""
        if self.mask is not None:
            given, values = values, self.r[slot].view(values.dtype).copy()
            values[self.mask] = given
        self.r[slot] = values

    def sleep(self, is_over: Callable[[], bool], reason: Callable[[], str]) -> bool:
        self.wait = Wait(is_over, reason, self.instruction)
        return True

    def retry(self, is_over: Callable[[], bool], reason: Callable[[], str]) -> bool:
        """Sleep, and then run this instruction again."""
        self.sleep(is_over, reason)
        self.pc -= 1
        return True

    def park(self, pc: int, lanes: np.ndarray, wait: Wait | None = None) -> None:
        if pc in self.parked:
            lanes, wait = lanes | self.parked[pc][0], None
        self.parked[pc] = lanes, wait

    def resume(self, rank: Callable[[int], int]) -> None:
        """Go on with the parked path that is furthest behind, so that it can catch up."""
        self.pc = min(self.parked, key=lambda pc: (not _is_over(self.parked[pc][1]), rank(pc)))
        lanes, self.wait = self.parked.pop(self.pc)
        self.path = self.mask = None if lanes.tobytes() == ALL else lanes
        if not self.parked:
            self.polls.clear()

    def can_run(self) -> bool:
        return _is_over(self.wait) or any(_is_over(wait) for _, wait in self.parked.values())


def _is_over(wait: Wait | None) -> bool:
    return wait is None or wait.is_over()


# Runs one instruction, and says whether the warp has jumped, begun to wait or ended.
Action = Callable[[Warp], bool | None]
