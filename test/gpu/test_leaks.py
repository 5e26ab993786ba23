"""Launches leave nothing behind. Each count is this process's own, so others may share the GPU."""

import ctypes
import gc
import itertools
import sys

import pytest
import torch
from accuracy import normal

import tilewright as tw
from tilewright.runtime.devices import gpus

pytestmark = pytest.mark.gpu


class Heap(ctypes.Structure):
    """glibc's `struct mallinfo`. The resident size would miss a leak into freed memory."""

    _fields_ = [(name, ctypes.c_uint) for name in [*"abcd", "mapped", *"ef", "used", *"gh"]]


def held():
    torch.cuda.synchronize()
    gc.collect()
    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo", ctypes.CDLL(None)))()
    device = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), len(gpus._loaded)
    return sys.getallocatedblocks(), heap.mapped + heap.used, device


def check_growth(launch, warm_up, count, most_objects):
    """A leak of one object, or of malloc's least 32 bytes, a launch exceeds what is allowed."""
    launch()
    torch.cuda._sleep(200_000_000)  # so that the driver's queue grows to its full length now
    for _ in range(warm_up):
        launch()
    objects, heap, device = held()
    for _ in range(count):
        launch()
    later_objects, later_heap, later_device = held()
    assert later_objects - objects < most_objects < count
    assert ctypes.c_int(later_heap - heap).value < 24 * count
    assert later_device == device


def test_100_000_replayed_launches():
    """There are more addresses than the launcher keeps tensor maps for."""
    pool = normal(1400, 2, 128, dtype=torch.bfloat16, device="cuda")
    q, *keys = (pool[None, start : start + 128] for start in range(1200))
    turns = itertools.cycle([k for k in keys for _ in range(4)])
    check_growth(lambda: tw.ops.attention(q, next(turns), q), 5000, 100_000, most_objects=1000)


def test_launches_with_ever_new_shapes_and_addresses():
    """The warm-up fills every bounded cache. One, of 4,096 keys, empties when it is full."""
    pool = normal(1, 21300, 2, 128, dtype=torch.bfloat16, device="cuda")
    numbers = itertools.count()

    def launch():
        start = next(numbers)
        q, k = pool[:, start : start + 65 + start % 150], pool[:, start : start + 2 + start % 1201]
        tw.ops.attention(q, k, k, splits=1)

    check_growth(launch, 5000, 15000, most_objects=5000)
