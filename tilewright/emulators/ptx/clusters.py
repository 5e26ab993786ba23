"""Clusters: their barrier, and addresses in the shared memory of their other blocks."""

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.clocks import joined
from tilewright.emulators.ptx.formats import U32
from tilewright.emulators.ptx.operands import Decoder, Operands
from tilewright.emulators.ptx.warp import Action, Block, Warp

_WINDOW = 1 << 24  # as on Hopper, where a block's own addresses have its rank in their top byte


def window(rank: int) -> int:
    """Where a block's shared memory begins."""
    return rank * _WINDOW


def own_window(warp: Warp) -> int:
    return window(warp.block.cluster.index(warp.block))


def resolved(warp: Warp, offset: int) -> tuple[Block, int]:
    """For an offset from the warp's own window: the block that it lies in, and where in that."""
    (rank, offset), blocks = divmod(own_window(warp) + offset, _WINDOW), warp.block.cluster
    if not 0 <= rank < len(blocks):
        raise Fault(f"wild address: a cluster of {len(blocks)} has no rank {rank}")
    if all(x.ended for x in blocks[rank].warps):
        raise Fault(f"wild address: block {blocks[rank].number} has ended")
    return blocks[rank], offset


def windows(warp: Warp, mask: int) -> list[int]:
    """Those of the ranks in a multicast's mask, as offsets from the warp's own."""
    return [window(x) - own_window(warp) for x in range(mask.bit_length()) if mask >> x & 1]


def group(warp: Warp, size: int) -> list[Block]:
    """The blocks of a `cta_group`: its own, or the even and the odd one of its pair."""
    first = warp.block.cluster.index(warp.block) & -size
    return [resolved(warp, x)[0] for x in windows(warp, 2**size - 1 << first)]


def _map(ops: Operands) -> Action:
    ops.need("shared::cluster")
    return ops.compute(lambda address, rank: address % _WINDOW + rank * _WINDOW, U32, U32, U32)


def _arrive(ops: Operands) -> Action:
    """A relaxed arrival passes on only what a fence has made ready."""
    is_relaxed = ops.take("release", "relaxed") == "relaxed"
    ops.ignore("aligned")

    def act(warp: Warp) -> None:
        warp.cluster_arrivals.append(warp.published if is_relaxed else warp.clock.release(None))

    return ops.converged(act)


def _wait(ops: Operands) -> Action:
    ops.ignore("acquire|aligned")

    def act(warp: Warp) -> bool:
        count, warps = len(warp.cluster_arrivals), [x for y in warp.block.cluster for x in y.warps]

        def absent() -> int:
            return sum(len(x.cluster_arrivals) < count and not x.ended for x in warps)

        if not count:
            raise Fault("deadlock: this warp has not arrived at its cluster's barrier")
        if absent():
            return warp.retry(lambda: not absent(), lambda: f"{absent()} more warps of its cluster")
        for vector in (x for other in warps for x in other.cluster_arrivals[count - 1 : count]):
            warp.clock.acquire(vector, None)
        return False

    return ops.converged(act)


def _publish(ops: Operands) -> Action:
    """A fence for the block's own shared memory, which only its cluster can use."""
    ops.ignore("release|cluster")

    def act(warp: Warp) -> None:
        warp.published = joined(warp.published, warp.clock.release(warp.mask))

    return act


DECODERS: dict[str, Decoder] = {
    "mapa": _map,
    "barrier.cluster.arrive": _arrive,
    "barrier.cluster.wait": _wait,
    "fence.mbarrier_init": _publish,
    "fence.release.sync_restrict::shared::cta": _publish,
}
