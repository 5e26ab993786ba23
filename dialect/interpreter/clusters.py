"""The blocks of a cluster, and the sums for which they all meet."""

import functools
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from tilewright.dialect.interpreter.program import Step
from tilewright.dialect.interpreter.rings import Wait
from tilewright.dialect.interpreter.worker import Launch, Worker


class Cluster:
    """A launch with no clusters has one for each block."""

    def __init__(self, launch: Launch, positions: Sequence[Sequence[int]]) -> None:
        self.launch = launch
        self.workers = [Worker(launch, position) for position in sorted(positions, key=tuple)]
        self._warpgroups = sum(len(launch.warpgroups_of(x)) for x in ("math", "load"))
        # For each meeting: what each warpgroup has brought, by its block and its first warp.
        self._meetings: dict[int, dict[tuple[Worker, int], Any]] = defaultdict(dict)
        self._sum: Step | None = None  # the latest

    def place_of(self, worker: Worker) -> tuple[Any, ...]:
        """What `tile.cluster` gives."""
        (index, count), size = worker.position, len(self.workers)
        return tuple(map(np.int32, (index % size, size, index // size, count // size)))

    def partner_of(self, worker: Worker) -> Worker:
        return self.workers[-1 - self.workers.index(worker)]

    def sum(
        self, step: Step, number: int, worker: Worker, warps: range, tile: Any = None
    ) -> Generator[Wait, None, Any]:
        """A warpgroup's part in a meeting, to which the load role brings no tile."""
        brought, expected = self._meetings[number], self._warpgroups * len(self.workers)
        brought[worker, warps[0]] = tile
        self._sum = self._sum if tile is None else step
        if len(brought) == expected and self._sum and "offset" in self._sum.attributes:
            for ring in (x for each in self.workers for x in each.rings.values()):
                ring.check_idle(self._sum, self.launch.allocation.sum_bytes[self._sum])
        yield Wait(step, "the rest of its cluster", lambda: len(brought) == expected)
        if tile is None or worker is not self.workers[0]:
            return tile
        return functools.reduce(np.add, (brought[x, warps[0]] for x in self.workers))
