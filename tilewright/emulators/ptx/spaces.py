"""The state spaces: global, shared, local and tensor memory, and parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.memory import Memory, bounds
from tilewright.emulators.ptx.races import Access, Shadow, Trace

if TYPE_CHECKING:
    from tilewright.emulators.ptx.warp import Warp

SHARED_START = 1024  # the driver keeps the first KiB
# Where these spaces lie among generic addresses, which no host array has.
WINDOWS = {"shared": 1 << 60, "local": 2 << 60, "param": 3 << 60}
_MOST_CELLS = 2**26  # of one array. A larger one is not checked for races


def require_aligned(addresses: np.ndarray, size: int) -> None:
    if np.count_nonzero(odd := addresses & size - 1):
        raise Fault(f"misaligned address: {addresses[odd > 0][0]:#x} is no multiple of {size}")


class Space:
    """Addresses are int64, and data is a row of bytes for each."""

    name: str

    def __init__(self) -> None:
        self.released: dict[object, np.ndarray | None] = {}  # the vector that each atomic carries

    def peek(self, addresses: np.ndarray, size: int) -> np.ndarray:
        raise NotImplementedError

    def poke(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        raise NotImplementedError

    def touch(
        self,
        warp: "Warp",
        access: Access,
        addresses: np.ndarray,
        size: int,
        rows: np.ndarray | None = None,
    ) -> Trace | None:
        """Check for races, before `rows` are written."""
        return None

    def read(self, warp: "Warp", access: Access, addresses: np.ndarray, size: int) -> np.ndarray:
        require_aligned(addresses, size)
        rows = self.peek(addresses, size)
        self.touch(warp, access, addresses, size)
        return rows

    def write(
        self, warp: "Warp", access: Access, addresses: np.ndarray, rows: np.ndarray
    ) -> Trace | None:
        size = rows.shape[1]
        require_aligned(addresses, size)
        trace = self.touch(warp, access, addresses, size, rows)
        self.poke(addresses, rows)
        if access.kind == "write" and self.peek(addresses, size).tobytes() != rows.tobytes():
            raise Fault(f"{self.name}-memory race: two lanes write different values to one address")
        return trace


def _cells(offsets: np.ndarray, size: int, cell: int) -> np.ndarray:
    first = (offsets // cell)[:, None]
    return first if size <= cell else first + np.arange(size // cell)


class Global(Space):
    name = "global"

    def __init__(self, buffers: Sequence[np.ndarray], cell: int) -> None:
        super().__init__()
        self._memory = Memory(buffers)
        written = [x for x in buffers if x.size and x.flags.writeable]
        self._cell = cell = min([cell, *(x.itemsize for x in written)])
        spans: list[list[int]] = []
        for start, end in sorted(map(bounds, written)):
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            elif end - start <= _MOST_CELLS * cell:
                spans.append([start, end])
        # The spans are laid end to end. An address is in one if an odd number of edges precede it.
        self._edges = np.array(spans, np.int64).reshape(-1)
        sizes = np.diff(self._edges)[::2]
        self._shifts = np.cumsum(sizes) - sizes - self._edges[::2]
        self._shadow = Shadow(
            "global",
            int(sizes.sum()) // cell,
            lambda warp: (warp.block.number % 2, warp.number % 2),
        )

    def peek(self, addresses: np.ndarray, size: int) -> np.ndarray:
        return self._memory.read(addresses, size)

    def poke(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        self._memory.write(addresses, rows)

    def touch(
        self,
        warp: "Warp",
        access: Access,
        addresses: np.ndarray,
        size: int,
        rows: np.ndarray | None = None,
    ) -> Trace | None:
        if warp.is_early:
            raise Fault("missing wait: the previous kernel may run until griddepcontrol.wait")
        places = self._edges.searchsorted(addresses, "right")
        if not np.count_nonzero(places & 1):
            return None
        kept = (places & 1).astype(bool)
        if access.lanes is not None and len(access.lanes) > 1:
            access = access._replace(lanes=access.lanes[kept])
        cells = _cells(addresses[kept] + self._shifts[places[kept] // 2], size, self._cell)
        if rows is None:
            return self._shadow.touch(warp, access, cells)
        old = self.peek(addresses, size)  # which checks the range
        return self._shadow.touch(warp, access, cells, lambda: (old != rows).any(1)[kept])


class _OnChip(Space):
    def __init__(self, start: int, size: int) -> None:
        super().__init__()
        self._start, self._end = start, start + size
        self._data = np.full(-(-self._end // 64) * 64, 0xFF, np.uint8)  # a NaN of every type

    def require_inside(self, addresses: np.ndarray, size: int) -> None:
        offsets = (addresses - self._start).view(np.uint64)
        if len(offsets) and int(offsets.max()) + size > self._end - self._start:
            raise Fault(
                f"wild address: {size} bytes at offset {offsets.max().view(np.int64)} of "
                f"{self.name} memory, which has {self._end - self._start}"
            )

    def peek(self, addresses: np.ndarray, size: int) -> np.ndarray:
        self.require_inside(addresses, size)
        return self._data.reshape(-1, size).take(addresses // size, 0)

    def poke(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        self.require_inside(addresses, rows.shape[1])
        self._data.reshape(-1, rows.shape[1])[addresses // rows.shape[1]] = rows


class Parameters(_OnChip):
    name = "param"

    def __init__(self, data: bytes) -> None:
        super().__init__(0, len(data))
        self._data[: len(data)] = list(data)

    def poke(self, addresses: np.ndarray, rows: np.ndarray) -> None:
        raise Fault("wild address: a kernel cannot write its parameters")


class Local(_OnChip):
    """One warp's, with each lane's part after the last's."""

    name = "local"

    def __init__(self, size: int) -> None:
        self._size = -(-size // 16) * 16
        super().__init__(0, 32 * self._size)

    def of_lanes(self, addresses: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        if (addresses.view(np.uint64) >= self._size).any():
            raise Fault(f"wild address: a thread has {self._size} bytes of local memory")
        return addresses + self._size * lanes


class Shared(_OnChip):
    name = "shared"

    def __init__(self, size: int, cell: int) -> None:
        super().__init__(SHARED_START, size)
        self._cell = cell
        self._shadow = Shadow("shared", len(self._data) // cell, lambda warp: warp.name)

    def touch(
        self,
        warp: "Warp",
        access: Access,
        addresses: np.ndarray,
        size: int,
        rows: np.ndarray | None = None,
    ) -> Trace | None:
        cells = _cells(addresses, size, self._cell)
        if rows is not None:
            old = self.peek(addresses, size)
            return self._shadow.touch(warp, access, cells, lambda: (old != rows).any(1))
        trace = self._shadow.touch(warp, access, cells)
        if self._shadow.is_blank(cells):
            raise Fault("never written: this shared memory holds nothing yet")
        return trace

    def latest_writes(self, addresses: np.ndarray) -> np.ndarray:
        return self._shadow.written.take(addresses // self._cell)

    def waive_fence(self, address: int) -> None:
        self._shadow.unfenced += _cells(np.array([address]), 4, self._cell)[0].tolist()

    def reserve(self, address: int, stamp: int) -> None:
        """Eight bytes for an mbarrier, or with a stamp of 0, for data again."""
        self.require_inside(np.array([address]), 8)
        self._shadow.written[_cells(np.array([address]), 8, self._cell)] = stamp


class Tensor:
    """128 lanes by 512 columns of words. A cell is one word."""

    def __init__(self) -> None:
        self.allocated, self.may_allocate = np.zeros(512, bool), True
        self._words = np.zeros(128 * 512, np.uint32)
        self._shadow = Shadow("tensor", len(self._words), lambda warp: warp.number)

    def room_for(self, count: int) -> int | None:
        """The last place, so that code which takes its address for zero goes wrong."""
        places = range(512 - count, -1, -count)
        return next((x for x in places if not self.allocated[x : x + count].any()), None)

    def cells(self, lanes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if lanes.max() >= 128 or columns.max() >= 512 or not self.allocated[columns].all():
            raise Fault(
                f"wild address: lane {lanes.max()} or columns {columns.min()} to {columns.max()} "
                "of tensor memory are not allocated"
            )
        return lanes * 512 + columns

    def load(
        self, warp: "Warp", access: Access, cells: np.ndarray
    ) -> tuple[np.ndarray, Trace | None]:
        trace = self._shadow.touch(warp, access, cells)
        if self._shadow.is_blank(cells):
            raise Fault("never written: this tensor memory holds nothing yet")
        return self._words.take(cells), trace

    def store(self, warp: "Warp", access: Access, cells: np.ndarray, words: Any) -> Trace | None:
        self._words[cells] = words
        return self._shadow.touch(warp, access, cells)
