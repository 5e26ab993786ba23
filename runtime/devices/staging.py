"""Lending host arrays to a GPU for the length of one launch."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.runtime.arrays import HOST, Array, to_numpy
from tilewright.runtime.devices.gpus import Gpu
from tilewright.runtime.signature import Parameter

STREAM = 0  # the legacy default stream, with which plain copies are ordered
_ALLOCATION_ALIGNMENT = 256


@contextlib.contextmanager
def staged(gpu: Gpu, parameters: Sequence[Parameter], values: Sequence[Any]) -> Iterator[list[Any]]:
    """Give the arguments as they lie on the GPU, and afterwards fetch the written ones.

    Whole byte ranges travel, so strides, alignment and overlaps are the same on both sides.
    """
    moved = list(values)
    with gpu.current(), contextlib.ExitStack() as allocations:
        for start, stop, members in _regions(values):
            padding, size = start % _ALLOCATION_ALIGNMENT, stop - start
            base = allocations.enter_context(gpu.allocated(padding + size)) + padding
            gpu.upload(base, start, size)
            for i in members:
                address = base + values[i].address - start
                moved[i] = replace(values[i], address=address, device=gpu.device)
        yield moved
        gpu.wait(STREAM)
        for parameter, host, device in zip(parameters, values, moved):
            if parameter.written and device is not host:
                # By way of a buffer, since the gaps between a view's elements are somebody else's.
                to_numpy(host)[...] = to_numpy(downloaded(gpu, device))


def _regions(values: Sequence[Any]) -> list[tuple[int, int, list[int]]]:
    """Disjoint byte ranges that cover the arrays, and the positions of the arrays in each."""
    ranges = [(*x.byte_range(), i) for i, x in enumerate(values) if type(x) is Array]
    regions: list[tuple[int, int, list[int]]] = []
    for start, stop, position in sorted(ranges):
        if start == stop:
            continue
        if regions and start < regions[-1][1]:
            first, last, members = regions.pop()
            regions.append((first, max(last, stop), [*members, position]))
        else:
            regions.append((start, stop, [position]))
    return regions


def downloaded(gpu: Gpu, array: Array) -> Array:
    """The same view of a host copy of all the bytes that it spans."""
    start, stop = array.byte_range()
    buffer = np.empty(stop - start, np.uint8)
    gpu.download(buffer.ctypes.data, start, stop - start)
    address = buffer.ctypes.data + array.address - start
    return replace(array, address=address, device=HOST, owner=buffer)
