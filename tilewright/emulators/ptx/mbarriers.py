"""Barriers in shared memory, which count arrivals and the bytes of copies."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import clusters
from tilewright.emulators.ptx.clocks import IN_FLIGHT, ORDERED, joined
from tilewright.emulators.ptx.formats import PRED, U32, U64
from tilewright.emulators.ptx.memory_instructions import locator
from tilewright.emulators.ptx.operands import Decoder, Operands
from tilewright.emulators.ptx.races import Trace
from tilewright.emulators.ptx.spaces import require_aligned
from tilewright.emulators.ptx.warp import EVERY_LANE, Action, Warp

_MOST = 2**20 - 1  # arrivals or bytes


class Mbarrier:
    def __init__(self, warp: Warp, lane: int, count: int, agent: int) -> None:
        self.count = self.pending = count
        self.bytes = self.phase = 0
        self.is_seen = True  # whether a wait has found the last phase complete
        self.agent, self.made = agent, warp.record() | int(warp.clock.threads[lane])
        self._gathered = np.zeros_like(warp.clock.known)
        self.completed: np.ndarray | None = None  # what a wait for the last phase acquires

    def update(self, arrivals: int = 0, size: int = 0, vector: np.ndarray | None = None) -> None:
        if arrivals and not self.is_seen:
            raise Fault("missing wait: no thread has waited for the mbarrier's last phase")
        self._gathered = np.asarray(joined(self._gathered, vector))
        self.pending, self.bytes = self.pending - arrivals, self.bytes + size
        if self.pending < 0 or abs(self.bytes) > _MOST:
            raise Fault(f"the mbarrier overflows: it now awaits {self}")
        if not (self.pending or self.bytes):
            self.pending, self.phase, self.completed = self.count, self.phase + 1, self._gathered
            self.is_seen = False

    def adopt(self, traces: list[Trace], time: int, rows: int | slice) -> np.ndarray:
        """Take over these accesses, and give a vector that is after them in those rows."""
        for trace in traces:
            trace.finish(self.agent, time)
        vector = np.zeros_like(self._gathered)
        vector[rows, self.agent] = time | self.agent
        return vector

    def __str__(self) -> str:
        return f"{self.pending} of {self.count} arrivals and {self.bytes} bytes"


def _addresses(ops: Operands, text: str) -> Callable[[Warp], list[int]]:
    is_shared = ops.take("shared", "shared::cta", "shared::cluster")
    locate = locator(ops, text, "shared" if is_shared else None)
    return lambda warp: locate(warp)[1].tolist()


def at(warp: Warp, address: int) -> Mbarrier:
    block, address = clusters.resolved(warp, address)
    if not (barrier := block.mbarriers.get(address)):
        raise Fault(f"no mbarrier has been initialised at shared address {address:#x}")
    clock, lanes = warp.clock, warp.lanes
    if clock.unordered(np.full((len(lanes), 1), barrier.made), lanes, ORDERED) is not None:
        raise Fault(f"race: nothing orders this after {clock.history.describe(barrier.made)}")
    return barrier


def _initialize(ops: Operands) -> Action:
    address, count = ops.expect(2)
    read, read_count = _addresses(ops, address), ops.reader(count, U32)

    def act(warp: Warp) -> None:
        block = warp.block
        require_aligned(np.array(read(warp)), 8)
        for lane, address in zip(warp.lanes, read(warp)):
            count, old = int(read_count(warp)[lane]), block.mbarriers.get(address)
            if not 1 <= count <= _MOST:
                raise Fault(f"an mbarrier cannot count {count}")
            if not (old or block.spare_agents):
                raise Fault(f"the emulator follows only {len(block.mbarriers)} mbarriers a block")
            agent = old.agent if old else block.spare_agents.pop()
            block.mbarriers[address] = Mbarrier(warp, lane, count, agent)
            block.shared.reserve(address, warp.record() | IN_FLIGHT)

    return act


def _invalidate(ops: Operands) -> Action:
    read = _addresses(ops, ops.expect(1)[0])

    def act(warp: Warp) -> None:
        for address in set(read(warp)):
            warp.block.spare_agents.insert(0, at(warp, address).agent)
            warp.block.shared.reserve(address, 0)
            del warp.block.mbarriers[address]

    return act


def _arrive(ops: Operands) -> Action:
    expects, is_relaxed = ops.take("expect_tx"), ops.take("release", "relaxed") == "relaxed"
    ops.take("cta", "cluster")
    state, address, amount = [*ops.expect(2, 3), "1"][:3]
    d, read, read_amount = ops.slot(state, U64), _addresses(ops, address), ops.reader(amount, U32)

    def act(warp: Warp) -> None:
        vector, addresses = None if is_relaxed else warp.clock.release(warp.mask), read(warp)
        barriers, phases = {x: at(warp, x) for x in set(addresses)}, []
        for address, amount in zip(addresses, read_amount(warp)[warp.active].tolist()):
            barrier = barriers[address]
            phases.append(barrier.phase)
            is_first = address not in addresses[: len(phases) - 1]
            arrivals, size = (1, amount) if expects else (amount, 0)
            barrier.update(arrivals, size, vector if is_first else None)
        warp.set_active(d, np.array(phases, np.uint64))

    return act


def _expect(ops: Operands) -> Action:
    ops.ignore("relaxed|cta|cluster")
    address, size = ops.expect(2)
    read, read_size = _addresses(ops, address), ops.reader(size, U32)

    def act(warp: Warp) -> None:
        for address, size in zip(read(warp), read_size(warp)[warp.active].tolist()):
            at(warp, address).update(size=size)

    return act


def _wait(sleeps: bool, ops: Operands) -> Action:
    """A `try_wait` never times out here, so a wait that nothing can end is seen at once."""
    kind = U32 if ops.take("parity") else U64
    acquires = ops.take("acquire", "relaxed") != "relaxed"
    ops.take("cta", "cluster")
    target, address, phase = ops.expect(3, 4)[:3]
    d, read, read_phase = ops.slot(target, PRED), _addresses(ops, address), ops.uniform(phase, kind)

    def act(warp: Warp) -> bool:
        address, *others = set(read(warp))
        if others:
            raise Fault("divergence: the lanes wait on different mbarriers")
        barrier, parity = at(warp, address), read_phase(warp) & 1
        is_over = barrier.phase & 1 != parity
        if sleeps and not is_over:
            return warp.retry(lambda: barrier.phase & 1 != parity, barrier.__str__)
        barrier.is_seen |= is_over
        if is_over and acquires:
            warp.clock.acquire(barrier.completed, warp.mask)
        warp.set(d, EVERY_LANE if is_over else ~EVERY_LANE)
        return False

    return act


def _arrive_after_copies(ops: Operands) -> Action:
    counts, read = ops.take("noinc"), _addresses(ops, ops.expect(1)[0])

    def act(warp: Warp) -> None:
        for address, lanes in Counter(read(warp)).items():
            barrier = at(warp, address)
            vector = barrier.adopt(warp.uncounted_copies, warp.record(), ORDERED)
            barrier.pending += 0 if counts else lanes
            warp.later(partial(barrier.update, lanes, 0, vector))
            warp.copies.add_to_latest(partial(learn, vector))
        warp.uncounted_copies = []

    def learn(vector: np.ndarray, warp: Warp) -> None:
        """The copies are done for a thread that waits for their group, too."""
        warp.clock.acquire(vector, warp.mask)

    return act


DECODERS: dict[str, Decoder] = {
    "mbarrier.init": _initialize,
    "mbarrier.inval": _invalidate,
    "mbarrier.arrive": _arrive,
    "mbarrier.expect_tx": _expect,
    "mbarrier.try_wait": partial(_wait, True),
    "mbarrier.test_wait": partial(_wait, False),
    "cp.async.mbarrier.arrive": _arrive_after_copies,
}
