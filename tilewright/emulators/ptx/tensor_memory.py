"""Blackwell's tensor memory: its allocation, and copies between it and registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import clusters
from tilewright.emulators.ptx.clocks import IN_FLIGHT
from tilewright.emulators.ptx.formats import U32
from tilewright.emulators.ptx.memory_instructions import locator
from tilewright.emulators.ptx.operands import Decoder, Operands, elements, integer
from tilewright.emulators.ptx.races import Access, Trace
from tilewright.emulators.ptx.warp import LANES, Action, Warp

# From a thread and the number of one of its registers, the lane and the column.
_SHAPES: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "32x32b": lambda t, n: (t, n),
    "16x32bx2": lambda t, n: (t % 16, n),
    "16x128b": lambda t, n: (t // 4 + n % 2 * 8, t % 4 + n // 2 * 4),
    "16x256b": lambda t, n: (t // 4 + n // 2 % 2 * 8, t % 4 * 2 + n % 2 + n // 4 * 8),
}


def address_of(ops: Operands, text: str) -> Callable[[Warp], tuple[int, int]]:
    """A lane and a column, in which the active threads must agree."""
    read = ops.address(text)

    def place(warp: Warp) -> tuple[int, int]:
        address, *others = set(read(warp).tolist())
        if others:
            raise Fault(f"divergence: the lanes differ in {text}")
        return address >> 16, address & 0xFFFF

    return place


def group_size(ops: Operands) -> int:
    return int(ops.need("cta_group::1", "cta_group::2")[-1])


def _collective(ops: Operands) -> int:
    ops.need("sync")
    ops.need("aligned")
    return group_size(ops)


def _allocate(ops: Operands) -> Action:
    (target, count), size = ops.expect(2), _collective(ops)
    locate = locator(ops, target, ops.take("shared::cta") and "shared")
    read_count = ops.uniform(count, U32)
    ops.writes("shared", 4)

    def act(warp: Warp) -> bool:
        tensor, count, (space, addresses) = warp.block.tensor, read_count(warp), locate(warp)
        clusters.group(warp, size)
        if count not in (32, 64, 128, 256, 512) or not tensor.may_allocate:
            raise Fault(f"{count} columns cannot be allocated, or the permit has been given up")
        if (first := tensor.room_for(count)) is None:
            return warp.retry(lambda: tensor.room_for(count) is not None, lambda: "free columns")
        tensor.allocated[first : first + count] = True
        word = np.array([[first]], np.uint32).view(np.uint8)
        space.write(warp, Access("write", None, warp.clock.whole), addresses[:1], word)
        warp.block.shared.waive_fence(int(addresses[0]))  # Triton has TMA overwrite it with none
        return False

    return ops.converged(act)


def _free(ops: Operands) -> Action:
    """The first block of a pair to come here may free the columns of both."""
    read_first, read_count = (ops.uniform(text, U32) for text in ops.expect(2))
    size = _collective(ops)

    def act(warp: Warp) -> None:
        tensor, columns = warp.block.tensor, read_first(warp) + np.arange(read_count(warp))
        cells = tensor.cells(np.arange(128)[:, None], columns)
        blocks, access = warp.block.cluster, Access("write", None, warp.clock.whole)
        tensors = [x.tensor for x in blocks[blocks.index(warp.block) & -size :][:size]]
        for each in tensors if all(x.allocated[columns].all() for x in tensors) else ():
            each.store(warp, access, cells, np.uint32(2**32 - 1))
        tensor.allocated[columns] = False

    return ops.converged(act)


def _give_up_permit(ops: Operands) -> Action:
    _collective(ops)
    return ops.converged(lambda warp: setattr(warp.block.tensor, "may_allocate", False))


def _finish(trace: Trace | None, warp: Warp) -> None:
    assert trace
    trace.finish(warp.clock.whole, warp.record())


def _copy(stores: bool, ops: Operands) -> Action:
    shape = ops.need(*_SHAPES)
    ops.ignore(r"x\d+")
    texts = ops.expect(2 + (shape == "16x32bx2"))
    vector, address, *half = (texts[-1], *texts[:-1]) if stores else texts
    slots, place = [ops.slot(x, U32) for x in elements(vector)], address_of(ops, address)
    lanes, columns = _SHAPES[shape](LANES, np.arange(len(slots))[:, None])
    columns = columns + LANES // 16 * sum(map(integer, half))
    access = Access("write" if stores else "read", None, IN_FLIGHT)

    def act(warp: Warp) -> None:
        tensor, (lane, column) = warp.block.tensor, place(warp)
        if ((lane + lanes) // 32 != warp.number % 4).any():
            raise Fault(f"wild address: lane {lane} is not in this warp's quarter of tensor memory")
        cells = tensor.cells(lane + lanes, column + columns)
        if stores:
            words = np.array([warp.r[slot].view(np.uint32) for slot in slots])
            warp.tensor_stores.add(partial(_finish, tensor.store(warp, access, cells, words)))
            return
        # The chip holds back a use of the registers, but not a write to the columns.
        words, trace = tensor.load(warp, access, cells)
        for slot, values in zip(slots, words):
            warp.r[slot] = values
        warp.tensor_loads.add(partial(_finish, trace))

    return ops.converged(act)


def _wait(stores: bool, ops: Operands) -> Action:
    return ops.converged(
        lambda warp: (warp.tensor_stores if stores else warp.tensor_loads).drain(warp)
    )


DECODERS: dict[str, Decoder] = {
    "tcgen05.alloc": _allocate,
    "tcgen05.dealloc": _free,
    "tcgen05.relinquish_alloc_permit": _give_up_permit,
    "tcgen05.ld.sync.aligned": partial(_copy, False),
    "tcgen05.st.sync.aligned": partial(_copy, True),
    "tcgen05.wait::ld.sync.aligned": partial(_wait, False),
    "tcgen05.wait::st.sync.aligned": partial(_wait, True),
    "tcgen05.fence::before_thread_sync": lambda ops: lambda warp: None,
    "tcgen05.fence::after_thread_sync": lambda ops: lambda warp: None,
}
