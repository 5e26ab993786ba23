"""Loads, stores and atomics, and the fences that order them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import clusters, floats
from tilewright.emulators.ptx.clocks import joined
from tilewright.emulators.ptx.formats import U32, U64, Type, flushed, unsigned
from tilewright.emulators.ptx.operands import Decoder, Operands, elements
from tilewright.emulators.ptx.races import Access
from tilewright.emulators.ptx.spaces import WINDOWS, Space, require_aligned
from tilewright.emulators.ptx.warp import LANES, Action, Warp

Locator = Callable[[Warp], tuple[Space, np.ndarray]]

CACHE_HINTS = r"ca|cg|cs|lu|cv|wb|wt|nc|L[12]::.*"
_SCOPES = "cta", "cluster", "gpu", "sys"
# Each is a function of the value in memory and of the operands.
UPDATES: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "min": partial(floats.extreme, False, False),
    "max": partial(floats.extreme, True, False),
    "inc": lambda a, b: np.where(a >= b, 0, a + 1),
    "dec": lambda a, b: np.where((a == 0) | (a > b), b, a - 1),
    "exch": lambda a, b: b,
    "cas": lambda a, b, c: a ^ (a ^ c) * (a == b),
}


def _space(ops: Operands) -> str | None:
    name = ops.take("global", "shared", "shared::cta", "shared::cluster", "local", "param", "const")
    return name and {"shared::cta": "shared", "const": "global"}.get(name, name)


def locator(ops: Operands, text: str, space: str | None) -> Locator:
    """The space and the addresses of the active lanes. A generic address says its own space."""
    read = ops.address(text)

    def locate(warp: Warp) -> tuple[Space, np.ndarray]:
        addresses, name = read(warp), space
        if name is None:
            name = next(
                (x for x, at in WINDOWS.items() if 0 <= addresses[0] - at < 2**32), "global"
            )
            addresses = addresses - WINDOWS.get(name, 0)
        if name == "shared::cluster":
            block, first = clusters.resolved(warp, int(addresses[0]) - clusters.own_window(warp))
            return block.shared, addresses - addresses[0] + first
        if name == "shared":
            addresses = addresses & 0xFFFFFFFF if space else addresses
            return warp.block.shared, addresses - clusters.own_window(warp)
        if name == "local":
            return warp.local, warp.local.of_lanes(addresses, warp.lanes)
        return warp.block.parameters if name == "param" else warp.block.memory, addresses

    return locate


class _Ordering:
    """What a strong access passes on to those that see its value, and takes from the last."""

    def __init__(self, ops: Operands, default: str | None = None) -> None:
        ops.take("weak")
        named = ops.take("relaxed", "volatile", "acquire", "release", "acq_rel")
        self.semantics, self.scope = named or default, ops.take(*_SCOPES)

    def _keys(self, warp: Warp, addresses: np.ndarray) -> list[object]:
        within = warp.block.number if self.scope in ("cta", "cluster") else None
        return [(address, within) for address in set(addresses.tolist())]

    def read(self, warp: Warp, space: Space, addresses: np.ndarray) -> None:
        warp.has_polled = True
        if warp.parked:
            warp.polls[warp.pc] += 1
        if not space.released:
            return
        found = [space.released.get(key) for key in self._keys(warp, addresses)]
        for vector in {id(x): x for x in found}.values():
            if self.semantics in ("acquire", "acq_rel"):
                warp.clock.acquire(vector, warp.mask)
            else:
                warp.clock.observed = joined(warp.clock.observed, vector)

    def write(self, warp: Warp, space: Space, addresses: np.ndarray) -> None:
        releases = self.semantics in ("release", "acq_rel")
        vector = warp.clock.release(warp.mask) if releases else warp.clock.fenced
        if vector is None:
            return
        keys = self._keys(warp, addresses)
        olds = [space.released.get(key) for key in keys]
        news = {name: joined(old, vector) for name, old in {id(x): x for x in olds}.items()}
        space.released.update((key, news[id(old)]) for key, old in zip(keys, olds))


def _operands(ops: Operands, count: int) -> list[str]:
    has_policy = "L2::cache_hint" in ops.modifiers
    ops.ignore(CACHE_HINTS + "|v[248]")
    return ops.expect(count + has_policy)[:count]


def _gatherer(ops: Operands, text: str, kind: Type) -> Callable[[Warp], np.ndarray]:
    """A row of bytes for each active lane, from a vector of registers."""
    reads = [ops.reader(x, unsigned(kind.bits)) for x in elements(text)]

    def gather(warp: Warp) -> np.ndarray:
        rows = np.array([read(warp) for read in reads]).T.copy().view(np.uint8)
        return rows if warp.mask is None else rows[warp.mask]

    return gather


def _scatterer(ops: Operands, text: str, kind: Type) -> Callable[[Warp, np.ndarray], None]:
    targets, dtype = [ops.destination(x, kind) for x in elements(text)], unsigned(kind.bits).dtype

    def scatter(warp: Warp, rows: np.ndarray) -> None:
        for (slot, extend), values in zip(targets, rows.view(dtype).T):
            warp.set_active(slot, extend(values))

    return scatter


def _size(ops: Operands, vector: str) -> int:
    return ops.type.bits // 8 * len(elements(vector))


def _load(ops: Operands) -> Action:
    target, address = _operands(ops, 2)
    locate, ordering = locator(ops, address, _space(ops)), _Ordering(ops)
    scatter, size = _scatterer(ops, target, ops.type), _size(ops, target)
    # LLVM starts a loop of `cas` with a plain load. The loop checks it, so it may be stale.
    kind = "poll" if ordering.semantics or target in ops.file.guesses else "read"

    used = [x for x in range(size) if ops.instruction.used_bytes >> x & 1]

    def act(warp: Warp) -> None:
        (space, addresses), access = locate(warp), Access(kind, warp.lanes)
        if len(used) == size:
            rows = space.read(warp, access, addresses, size)
        else:
            require_aligned(addresses, size)
            rows = np.full((len(addresses), size), 0xFF, np.uint8)
            rows[:, used] = np.hstack([space.read(warp, access, addresses + x, 1) for x in used])
        scatter(warp, rows)
        if ordering.semantics:
            ordering.read(warp, space, addresses)

    return act


def _store(ops: Operands) -> Action:
    (address, source), name = _operands(ops, 2), _space(ops)
    locate, ordering = locator(ops, address, name), _Ordering(ops)
    gather, kind = _gatherer(ops, source, ops.type), "update" if ordering.semantics else "write"
    ops.writes(name, _size(ops, source))

    def act(warp: Warp) -> None:
        space, addresses = locate(warp)
        space.write(warp, Access(kind, warp.lanes), addresses, gather(warp))
        if ordering.semantics:
            ordering.write(warp, space, addresses)

    return act


def _atomic(returns: bool, ops: Operands) -> Action:
    name, kind, where = ops.need(*UPDATES), ops.type, _space(ops)
    ops.take("noftz")
    texts = _operands(ops, returns + 2 + (name == "cas"))
    locate, ordering = locator(ops, texts[returns], where), _Ordering(ops, "relaxed")
    gathers = [_gatherer(ops, text, kind) for text in texts[returns + 1 :]]
    scatter, size = _scatterer(ops, texts[0] if returns else "_", kind), _size(ops, texts[-1])
    ops.writes(where, size)

    def act(warp: Warp) -> None:
        space, addresses = locate(warp)
        require_aligned(addresses, size)
        old, given = space.peek(addresses, size), [x(warp).view(kind.dtype) for x in gathers]
        space.touch(warp, Access("update", warp.lanes, observes=returns), addresses, size, old)
        flush = flushed if kind.name == "f32" and space.name == "global" else np.asarray
        left = np.arange(len(addresses))[::-1]  # no order is promised, so not the obvious one
        while len(left):
            first = np.unique(addresses[left], return_index=True)[1]
            turn, left = left[first], np.delete(left, first)
            old[turn] = space.peek(addresses[turn], size)
            values = old[turn].view(kind.dtype), *(x[turn] for x in given)
            space.poke(addresses[turn], flush(UPDATES[name](*map(flush, values))).view(np.uint8))
        if returns:
            scatter(warp, old)
            ordering.read(warp, space, addresses)
        ordering.write(warp, space, addresses)

    return act


def _fence(ops: Operands) -> Action:
    semantics = ops.take("sc", "acq_rel", "acquire", "release")
    is_wide = ops.need(*_SCOPES, "gl") not in ("cta", "cluster")

    def act(warp: Warp) -> None:
        if is_wide and semantics != "release":
            warp.clock.acquire(warp.clock.observed, warp.mask)
        if is_wide and semantics != "acquire":
            warp.clock.fenced = joined(warp.clock.fenced, warp.clock.release(warp.mask))

    return act


def _proxy_fence(ops: Operands) -> Action:
    if ops.take("shared::cta", "shared::cluster", "global") == "global":
        return lambda warp: None
    return lambda warp: warp.clock.fence_proxy(warp.mask)


def _matrices(stores: bool, ops: Operands) -> Action:
    """Lane 8i + r gives the address of row r of matrix i, and lane 4r + c holds its c-th pair."""
    if ops.need("m8n8") and ops.type.bits != 16:
        raise Fault("unknown instruction: the elements of these matrices have 16 bits")
    count, transposes = int(ops.need("x1", "x2", "x4")[1]), ops.take("trans")
    vector, address = ops.expect(2)[:: -1 if stores else 1]
    locate, slots = locator(ops, address, _space(ops)), [ops.slot(x, U32) for x in elements(vector)]
    if len(slots) != count:
        raise Fault(f"unknown operands: it takes {count} registers")
    lanes = LANES[: 8 * count]

    def transposed(data: np.ndarray) -> np.ndarray:
        return data.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).copy() if transposes else data

    def load(warp: Warp) -> None:
        space, addresses = locate(warp)
        rows = space.read(warp, Access("read", lanes, warp.clock.whole), addresses[lanes], 16)
        for slot, values in zip(slots, transposed(rows).reshape(count, -1).view(np.uint32)):
            warp.r[slot] = values

    def store(warp: Warp) -> None:
        space, addresses = locate(warp)
        rows = transposed(np.array([warp.r[slot].view(np.uint32) for slot in slots]))
        space.write(warp, Access("write", lanes), addresses[lanes], rows.view("u1").reshape(-1, 16))

    return ops.converged(store if stores else load)


def _hint(ops: Operands) -> Action:
    """It changes only speed."""
    ops.modifiers.clear()
    return lambda warp: None


def _create_policy(ops: Operands) -> Action:
    d = ops.slot(ops.expect(1, 2)[0], U64)
    ops.ignore("L2::.*")
    return lambda warp: warp.set(d, np.zeros(32, np.uint64))


DECODERS: dict[str, Decoder] = {
    "ld": _load,
    "st": _store,
    "atom": partial(_atomic, True),
    "red": partial(_atomic, False),
    "fence": _fence,
    "membar": _fence,
    "fence.proxy.async": _proxy_fence,
    "ldmatrix.sync.aligned": partial(_matrices, False),
    "stmatrix.sync.aligned": partial(_matrices, True),
    "createpolicy.fractional": _create_policy,
}
DECODERS |= dict.fromkeys(("prefetch", "pmevent", "nanosleep"), _hint)
