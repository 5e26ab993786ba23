"""Blackwell's dots in tensor memory, and its copies from shared memory.

Those of one warp run in order, as one agent, which others learn of only through a commit. In a
pair, each block has its own rows of A and D, all their scales and B's, and half of B's lines.
"""

from functools import partial

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx import clusters, mbarriers
from tilewright.emulators.ptx.clocks import ORDERED
from tilewright.emulators.ptx.descriptors import Descriptor, chunks_of
from tilewright.emulators.ptx.formats import (
    F32,
    PRED,
    S32,
    TYPES,
    U32,
    U64,
    Type,
    factors,
    unsigned,
)
from tilewright.emulators.ptx.memory_instructions import locator
from tilewright.emulators.ptx.mma import scale_count, summed
from tilewright.emulators.ptx.operands import Decoder, Operands
from tilewright.emulators.ptx.races import Access
from tilewright.emulators.ptx.spaces import Tensor
from tilewright.emulators.ptx.tensor_memory import address_of, group_size
from tilewright.emulators.ptx.warp import Action, Block, Warp

_NARROW = {0: "e4m3", 1: "e5m2", 5: "padded fp4"}
# The types of the factors, by their codes in an instruction descriptor.
_KINDS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::i8": {0: "u8", 1: "s8"},
    "kind::f8f6f4": _NARROW,
    "kind::mxf8f6f4": _NARROW,
    "kind::mxf4": {1: "fp4"},
    "kind::mxf4nvf4": {1: "fp4"},
}
_LANES = np.arange(128)


def _access(warp: Warp, kind: str) -> Access:
    if len(warp.lanes) != 1:
        raise Fault("divergence: one thread must issue it")
    return Access(kind, warp.lanes, warp.clock.pipeline, "tcgen05")


class _Shape:
    """What an instruction descriptor says, with M for one of so many blocks."""

    def __init__(self, word: int, kind: str, blocks: int) -> None:
        def field(start: int, bits: int = 1) -> int:
            return word >> start & 2**bits - 1

        is_scaled, names = "mx" in kind, [_KINDS[kind].get(field(at, 3), "") for at in (7, 10)]
        self.m, self.n = 16 * field(24, 5) // blocks, 8 * field(17, 6)
        self.result = S32 if kind == "kind::i8" else F32
        self.transposes = bool(field(15)), bool(field(16))
        is_known = all(names) and not field(0, 3) and not field(6)
        is_known &= self.m in (128, 128 if is_scaled or blocks > 1 else 64)
        if not is_scaled:
            is_known &= field(4, 2) == 1 + (self.result == S32)
        is_long_integer = self.result == S32 and (self.n > 32 or blocks > 1)
        has_transposed_bytes = self.transposes[1] and kind not in ("kind::f16", "kind::tf32")
        step = blocks * (16 if is_long_integer or has_transposed_bytes else 8)
        if not (is_known and self.n in range(step, 257, step)):
            raise Fault(f"unknown operand: instruction descriptor {word:#x} is not modelled")
        self.left, self.right = (TYPES[name] for name in names)
        self.saturates, self.sign = bool(field(3)), (-1) ** (field(13) + field(14))
        self.scale = TYPES["ue8m0" if field(23) else "ue4m3"]
        self.first_scales = field(29, 2), field(4, 2)


def _shared(
    warp: Warp, block: Block, word: int, kind: Type, lines: int, transposed: bool
) -> np.ndarray:
    reads = _access(warp, "read")
    return Descriptor.of(word, 1).operand(warp, block, reads, kind, range(lines), transposed)[0]


def _scales(
    warp: Warp, tensor: Tensor, place: tuple[int, int], lines: int, chosen: slice, kind: Type
) -> np.ndarray:
    """Each quarter of the lanes has its own copy, in which a column serves 32 lines."""
    line = np.arange(lines)
    cells = tensor.cells(place[0] + line % 32 + _LANES[::32, None], place[1] + line // 32)
    copies = tensor.load(warp, _access(warp, "read"), cells)[0].view("u1").reshape(4, -1, 4)
    if chosen.stop > 4 or (copies[..., chosen] != copies[0, :, chosen]).any():
        raise Fault("the scales overrun their column, or differ between quarters of tensor memory")
    return factors(copies[0, :, chosen].copy(), kind)


def _multiply(ops: Operands) -> Action:
    kind, size = ops.need(*_KINDS), group_size(ops)
    count = scale_count(ops, kind) if "mx" in kind else 0
    target, a, b, described, *scales, adds = ops.expect(7 if count else 5)
    place, scale_places = address_of(ops, target), [address_of(ops, x) for x in scales]
    a_place = address_of(ops, a) if a.startswith("[") else None
    read_a, read_b = (ops.uniform(x, U64) for x in ("0" if a_place else a, b))
    read_shape, read_adds = ops.uniform(described, U32), ops.uniform(adds, PRED)

    def act(warp: Warp) -> None:
        shape, blocks = _Shape(read_shape(warp), kind, size), clusters.group(warp, size)
        if a_place and (shape.transposes[0] or "padded" in shape.left.name):
            raise Fault("unknown operand: A in tensor memory is transposed or padded")
        corners = {x(warp)[0] for x in (place, a_place) if x}
        if corners not in ({0}, {16 * (shape.m == 64)}):
            raise Fault(f"wild address: A and D start at lane {sorted(corners)} of tensor memory")
        word, lines = read_b(warp), shape.n // size
        halves = [_shared(warp, x, word, shape.right, lines, shape.transposes[1]) for x in blocks]
        for block in blocks:
            multiply(warp, block, shape, np.concatenate(halves))

    def multiply(warp: Warp, block: Block, shape: _Shape, columns: np.ndarray) -> None:
        tensor, reads = block.tensor, _access(warp, "read")
        lanes = _LANES[shape.m // 4 > _LANES % 32, None]

        def cells(corner: tuple[int, int], columns: int) -> np.ndarray:
            return tensor.cells(corner[0] + lanes, corner[1] + np.arange(columns))

        if a_place:
            rows = factors(tensor.load(warp, reads, cells(a_place(warp), 8))[0], shape.left)
        else:
            rows = _shared(warp, block, read_a(warp), shape.left, shape.m, shape.transposes[0])
        both = [rows, columns]
        for side, (at, first) in enumerate(zip(scale_places, shape.first_scales)):
            chosen = slice(first, first + count)
            found = _scales(warp, tensor, at(warp), len(both[side]), chosen, shape.scale)
            both[side] = both[side] * found.repeat(both[side].shape[1] // count, 1)
        exact, written = (shape.sign * both[0]).dot(both[1].T), cells(place(warp), shape.n)
        if read_adds(warp):
            exact += tensor.load(warp, reads, written)[0].view(shape.result.dtype)
        words = summed(exact, shape.result, shape.saturates).view(np.uint32)
        tensor.store(warp, _access(warp, "write"), written, words)

    return act


def _copy(ops: Operands) -> Action:
    lines, bits = map(int, ops.need("128x256b", "128x128b", "32x128b")[:-1].split("x"))
    if lines == 32:
        ops.need("warpx4")
    target, source = ops.expect(2)
    place, read = address_of(ops, target), ops.uniform(source, U64)

    def act(warp: Warp) -> None:
        tensor, (lane, column) = warp.block.tensor, place(warp)
        chunks = chunks_of(Descriptor.of(read(warp), 1), range(lines))[:: 256 // bits]
        data = warp.block.shared.read(warp, _access(warp, "read"), chunks, 16)
        cells = tensor.cells(lane + _LANES[:, None], column + np.arange(bits // 32))
        words = data.view(np.uint32).reshape(lines, -1)[_LANES % lines]
        tensor.store(warp, _access(warp, "write"), cells, words)

    return act


def _commit(ops: Operands) -> Action:
    size, multicasts = group_size(ops), bool(ops.take("multicast::cluster"))
    ops.need("mbarrier::arrive::one")
    barrier, *mask = ops.expect(1 + multicasts)
    locate = locator(ops, barrier, ops.take("shared::cluster") and "shared")
    read_mask = ops.uniform(mask[0], unsigned(16)) if multicasts else None

    def arrive(warp: Warp, address: int, barrier: mbarriers.Mbarrier, vector: np.ndarray) -> None:
        if size > 1:
            clusters.resolved(warp, address)  # its block must still be there
        barrier.update(1, 0, vector)

    def act(warp: Warp) -> None:
        vector = warp.clock.release(warp.mask)
        vector[ORDERED, warp.clock.pipeline] = warp.clock.history.now
        windows = clusters.windows(warp, read_mask(warp)) if read_mask else [0]
        for address in (x + y for x in locate(warp)[1].tolist() for y in windows):
            warp.later(partial(arrive, warp, address, mbarriers.at(warp, address), vector))

    return act


DECODERS: dict[str, Decoder] = {
    "tcgen05.mma": _multiply,
    "tcgen05.cp.cta_group::1": _copy,
    "tcgen05.commit": _commit,
}
