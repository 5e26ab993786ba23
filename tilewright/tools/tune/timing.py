"""Timing launches: by device events after an L2 flush on a GPU, and by the clock on the CPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.runtime import arrays
from tilewright.runtime.arrays import HOST, Array
from tilewright.runtime.devices import gpus

Launch = Callable[[], None]

ROUNDS = 5
_ROUND_SECONDS = 0.01  # of one contestant
_MOST_SAMPLES = 20  # in a round
_FLUSH_BYTES = 256 << 20  # several times any L2


def median_seconds(
    launches: Sequence[Launch], values: Sequence[Any], reset: Launch, advance: Callable[[], Any]
) -> list[float]:
    """Launches on `values` take turns, so that they share the chip's clock and temperature."""
    samples: list[list[float]] = [[] for _ in launches]
    with _stopwatch(values) as seconds_of:
        for _ in range(ROUNDS):
            for launch, own in zip(launches, samples):
                taken: list[float] = []
                while sum(taken) < _ROUND_SECONDS and len(taken) < _MOST_SAMPLES:
                    reset()
                    taken.append(seconds_of(launch))
                own += taken
                advance()
    return list(map(statistics.median, samples))


@contextlib.contextmanager
def _stopwatch(values: Sequence[Any]) -> Iterator[Callable[[Launch], float]]:
    device = next((x.device for x in values if type(x) is Array), HOST)
    if device == HOST:
        yield _wall_seconds
        return
    gpu, stream = gpus.at(device), arrays.launch_stream(device, values)
    with (
        gpu.current(),
        gpu.allocated(_FLUSH_BYTES) as flush,
        gpu.event() as start,
        gpu.event() as end,
    ):

        def device_seconds(launch: Launch) -> float:
            # The flush also keeps the GPU busy while the host enqueues the rest.
            gpu.clear(flush, _FLUSH_BYTES, stream)
            gpu.record(start, stream)
            launch()
            gpu.record(end, stream)
            gpu.wait(stream)
            return gpu.seconds_between(start, end)

        yield device_seconds


def _wall_seconds(launch: Launch) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start
