"""Asynchronous copies: `cp.async`, and those of the tensor memory accelerator.

Their data moves at once, but its bytes are in flight until a wait covers them, and any access to
them before that is reported.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import clusters, mbarriers, tensor_maps
from tilewright.emulators.ptx.clocks import IN_FLIGHT
from tilewright.emulators.ptx.formats import PRED, S32, TYPES, U32, unsigned
from tilewright.emulators.ptx.listing import split
from tilewright.emulators.ptx.memory_instructions import CACHE_HINTS, UPDATES, locator
from tilewright.emulators.ptx.operands import Decoder, Operands, elements, integer
from tilewright.emulators.ptx.races import Access, Trace
from tilewright.emulators.ptx.spaces import require_aligned
from tilewright.emulators.ptx.tensor_maps import TensorMap
from tilewright.emulators.ptx.warp import Action, Block, Warp


def _finish(trace: Trace | None, lanes: np.ndarray, warp: Warp) -> None:
    """In the name of the lanes that started it."""
    if trace:
        trace.finish(warp.clock.threads[lanes, None], warp.record())


def _copy(ops: Operands) -> Action:
    has_policy = "L2::cache_hint" in ops.modifiers
    ops.ignore(CACHE_HINTS)
    ops.need("shared", "shared::cta")
    ops.need("global")
    target, source, amount, *rest = ops.expect(3 + has_policy, 4 + has_policy)
    locate, read_source, size = locator(ops, target, "shared"), ops.address(source), integer(amount)
    limit = rest[0] if len(rest) > has_policy else amount
    skips = ops.width(limit.lstrip("!")) == 1
    read_limit = ops.reader(limit, PRED if skips else U32)
    ops.writes("shared", size)

    def act(warp: Warp) -> None:
        (shared, addresses), sources, lanes = locate(warp), read_source(warp), warp.lanes
        counts = (~read_limit(warp) * size if skips else read_limit(warp))[lanes]
        rows = np.zeros((len(lanes), size), np.uint8)
        for count in set(counts.tolist()) - {0}:
            if count > size:
                raise Fault(f"it reads {count} bytes for a copy of {size}")
            which, memory = counts == count, warp.block.memory
            require_aligned(sources[which], size)
            rows[which, :count] = memory.peek(sources[which], count)
            memory.touch(warp, Access("read", lanes[which]), sources[which], count)
        trace = shared.write(warp, Access("write", lanes, IN_FLIGHT), addresses, rows)
        assert trace
        warp.copies.add(partial(_finish, trace, lanes), lanes[0])
        warp.uncounted_copies.append(trace)

    return act


def _commit(ops: Operands) -> Action:
    ops.expect(0)
    return lambda warp: warp.copies.commit(warp)


def _wait(ops: Operands) -> Action:
    pending = integer(ops.expect(1)[0])
    return lambda warp: warp.copies.wait(warp, pending)


# For each active lane: itself, its map, the box's corner, and its address in shared memory.
Boxes = Callable[[Warp], Iterator[tuple[np.ndarray, TensorMap, list[int], int]]]


def _boxes(ops: Operands, tensor: str, tile: str) -> Boxes:
    pointer, corner = split(tensor[1:-1])
    read_map, locate = locator(ops, f"[{pointer}]", None), locator(ops, tile, "shared")
    reads = [ops.reader(x, S32) for x in elements(corner)]
    ops.need(f"{len(reads)}d")
    ops.take("tile")

    def boxes(warp: Warp) -> Iterator[tuple[np.ndarray, TensorMap, list[int], int]]:
        starts, (space, pointers) = locate(warp)[1], read_map(warp)
        require_aligned(starts, 128)
        require_aligned(pointers, 64)
        maps = np.hstack([space.peek(pointers + half, 64) for half in (0, 64)])
        for lane, data, start in zip(warp.lanes, maps, starts):
            corner = [int(read(warp)[lane]) for read in reads]
            yield lane[None], tensor_maps.decoded(data.tobytes()), corner, start

    return boxes


def _chunks(tensor: TensorMap, start: int, size: int) -> np.ndarray:
    return tensor_maps.swizzled(start + np.arange(0, size, 16), tensor.swizzle)


def _load_box(ops: Operands) -> Action:
    multicasts = bool(ops.take("multicast::cluster"))
    tile, tensor, counter, *rest = ops.expect(3 + multicasts + bool(ops.take("L2::cache_hint")))
    read_mask = ops.uniform(rest[0], unsigned(16)) if multicasts else None
    if not multicasts:
        ops.take("cta_group::2")  # its mbarrier may be the other block's
    boxes, locate = _boxes(ops, tensor, tile), locator(ops, counter, "shared")

    def act(warp: Warp) -> None:
        if read_mask is None:
            return fill(warp, warp.block, 0)
        for window in clusters.windows(warp, read_mask(warp)):
            fill(warp, clusters.resolved(warp, window)[0], window)

    def fill(warp: Warp, block: Block, window: int) -> None:
        memory, shared, counters = block.memory, block.shared, locate(warp)[1] + window
        for (lane, tensor, corner, start), counter in zip(boxes(warp), counters.tolist()):
            barrier, (size, addresses, inside) = mbarriers.at(warp, counter), tensor.pieces(corner)
            access = Access("read", lane, IN_FLIGHT, "tma")
            data = np.zeros((len(inside), size), np.uint8)
            data[inside] = memory.peek(addresses[inside], size)
            read = memory.touch(warp, access, addresses[inside], size)
            chunks, rows = _chunks(tensor, start, data.size), data.reshape(-1, 16)
            written = shared.write(warp, access._replace(kind="write"), chunks, rows)
            block.boxes.add(int(chunks[0]))
            warp.later(partial(land, warp, barrier, [x for x in (read, written) if x], data.size))

    def land(warp: Warp, barrier: mbarriers.Mbarrier, traces: list[Trace], size: int) -> None:
        time = warp.clock.history.record(ops.instruction, warp.name)
        barrier.update(0, -size, barrier.adopt(traces, time, slice(None)))

    return act


def _store_box(update: Callable[..., np.ndarray] | None, ops: Operands) -> Action:
    boxes = _boxes(ops, *ops.expect(2 + bool(ops.take("L2::cache_hint")))[:2])

    def act(warp: Warp) -> None:
        memory, shared = warp.block.memory, warp.block.shared
        for lane, tensor, corner, start in boxes(warp):
            if min(corner) < 0:
                raise Fault(f"wild address: a box cannot be stored at {corner}")
            size, addresses, inside = tensor.pieces(corner)
            access = Access("read", lane, IN_FLIGHT, "tma")
            chunks, addresses = _chunks(tensor, start, size * len(inside)), addresses[inside]
            rows = shared.peek(chunks, 16).reshape(-1, size)[inside]
            wanted = inside.reshape(len(chunks), -1).any(1)
            read = shared.touch(warp, access, chunks[wanted], 16)
            if update:
                dtype = TYPES[tensor.element].dtype
                rows = update(memory.peek(addresses, size).view(dtype), rows.view(dtype)).view("u1")
            access = access._replace(kind="update" if update else "write")
            written = memory.write(warp, access, addresses, rows)
            warp.bulk_reads.add(partial(_finish, read, lane), lane[0])
            warp.bulk_writes.add(partial(_finish, written, lane), lane[0])

    return act


def _tensor_copy(reduces: bool, ops: Operands) -> Action:
    ops.need("global")
    ops.need("shared::cta", "shared::cluster")
    if not reduces and ops.take("mbarrier::complete_tx::bytes"):
        return _load_box(ops)
    ops.need("bulk_group")
    return _store_box(UPDATES[ops.need(*UPDATES)] if reduces else None, ops)


def _commit_bulk(ops: Operands) -> Action:
    ops.expect(0)

    def act(warp: Warp) -> None:
        warp.bulk_reads.commit(warp)
        warp.bulk_writes.commit(warp)

    return act


def _wait_for_bulk(ops: Operands) -> Action:
    pending, only_reads = integer(ops.expect(1)[0]), ops.take("read")

    def act(warp: Warp) -> None:
        warp.bulk_reads.wait(warp, pending)
        if not only_reads:
            warp.bulk_writes.wait(warp, pending)

    return act


DECODERS: dict[str, Decoder] = {
    "cp.async": _copy,
    "cp.async.commit_group": _commit,
    "cp.async.wait_group": _wait,
    "cp.async.wait_all": lambda ops: lambda warp: warp.copies.drain(warp),
    "cp.async.bulk.tensor": partial(_tensor_copy, False),
    "cp.reduce.async.bulk.tensor": partial(_tensor_copy, True),
    "cp.async.bulk.commit_group": _commit_bulk,
    "cp.async.bulk.wait_group": _wait_for_bulk,
}
