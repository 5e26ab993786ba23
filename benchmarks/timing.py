"""Times contestants on one GPU, in turn, so that they share its clock and its temperature."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_FLUSH_BYTES = 256 << 20  # several times the L2
_ROUNDS = 3
_HEAD_START = 100  # flushes, so that the events time the kernels and not the host that queues them
_ROUND_MILLISECONDS = 30
_REST_SECONDS = 0.02  # the chip is limited by power, so each contestant starts from the same state


def _samples(run: Callable[[], object], count: int, flush: torch.Tensor) -> list[float]:
    """Only runs that were queued before the device reached them count, if there are any."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for _ in range(_HEAD_START):
        flush.zero_()
    queued_ahead = []
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
        if not start.query():
            queued_ahead.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in queued_ahead or events]


def median_seconds(contestants: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    slowest = max(min(_samples(run, 3, flush)) for run in contestants.values())
    count = min(100, max(5, round(_ROUND_MILLISECONDS / slowest)))
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(_ROUNDS):
        for name, run in contestants.items():
            time.sleep(_REST_SECONDS)
            samples[name] += _samples(run, count, flush)
    return {name: statistics.median(times) / 1e3 for name, times in samples.items()}
