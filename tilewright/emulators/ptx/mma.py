"""A warp's dots, and how their operands are spread over its registers."""

import functools
from collections.abc import Callable

import numpy as np

from tilewright.emulators.faults import Fault
from tilewright.emulators.ptx.formats import TYPES, U32, Type, factors
from tilewright.emulators.ptx.operands import Decoder, Operands, elements
from tilewright.emulators.ptx.warp import Action, Warp


@functools.cache
def _places(rows: int, columns: int, run: int, pack: int) -> np.ndarray:
    """Where each element of a matrix is, among the elements of its registers laid end to end.

    Four lanes share a row, with `run` elements each. The next run of a lane is eight rows down, or
    if there are no more, further along. A register has `pack` elements.
    """
    row, column = np.indices((rows, columns))
    lane = row % 8 * 4 + column // run % 4
    own = (column // (4 * run) * (rows // 8) + row // 8) * run + column % run
    return (own // pack * 32 + lane) * pack + own % pack


class Fragment:
    """A matrix in a vector of registers. A factor's rows run along K, so B is transposed."""

    def __init__(
        self, ops: Operands, text: str, kind: Type, shape: tuple[int, int], is_factor: bool
    ) -> None:
        self.slots, self.kind = [ops.slot(x, U32) for x in elements(text)], kind
        pack = 32 // kind.bits
        if len(self.slots) * 32 * pack != shape[0] * shape[1]:
            raise Fault(f"unknown operands: {len(self.slots)} registers do not hold {shape}")
        self._places = _places(*shape, pack if is_factor else 2, pack)
        self._order = self._places.argsort(None)

    def words(self, warp: Warp) -> np.ndarray:
        return np.concatenate([warp.r[slot].view(np.uint32) for slot in self.slots])

    def factor(self, warp: Warp) -> np.ndarray:
        return factors(self.words(warp), self.kind).take(self._places)

    def addend(self, words: np.ndarray) -> np.ndarray:
        return words.view(self.kind.dtype).take(self._places)

    def registers(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.take(self._order).view(np.uint32).reshape(-1, 32)


def summed(exact: np.ndarray, kind: Type, saturates: bool) -> np.ndarray:
    if kind.is_float:
        return exact.astype(kind.dtype)
    return (exact.clip(-(2**31), 2**31 - 1) if saturates else exact).astype("i8").astype("i4")


def shape_of(ops: Operands) -> tuple[int, ...]:
    if not (found := ops.match(r"m(\d+)n(\d+)k(\d+)")):
        raise Fault("unknown instruction: it needs a shape")
    return tuple(map(int, found.groups()))


def scale_count(ops: Operands, kind: str) -> int:
    """For each line of a block-scaled dot."""
    ops.need("block_scale")
    named = ops.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32")
    if named and named.endswith("X"):
        return int(named[-2])
    return 1 if kind == "kind::mxf8f6f4" else 4 if named == "block16" else 2


def _scaled(
    ops: Operands, fragment: Fragment, texts: list[str], count: int, lines: int
) -> Callable[[Warp], np.ndarray]:
    """One of the four lanes that hold a line has its scales. A selector picks lane and bytes."""
    read, kind, line = ops.reader(texts[0], U32), ops.types[4], np.arange(lines)
    read_byte, read_thread = (ops.uniform(x, TYPES["u16"]) for x in elements(texts[1]))

    def factor(warp: Warp) -> np.ndarray:
        byte, lane = read_byte(warp), read_thread(warp) * lines // 8
        if lane > 3 or byte not in range(0, 4, count):
            raise Fault(f"unknown operand {texts[1]}")
        words = read(warp).take(line % 8 * 4 + lane + line // 8)
        scales = factors(words.view(np.uint8).reshape(-1, 4)[:, byte : byte + count].copy(), kind)
        values = fragment.factor(warp)
        return values * scales.repeat(values.shape[1] // count, 1)

    return factor


def _by_quad_pairs(ops: Operands) -> Action:
    """Lanes 4q to 4q + 3, and those 16 further on, compute dot q of four."""
    d, a, b, c = ([ops.slot(x, U32) for x in elements(text)] for text in ops.expect(4))
    if [len(x) for x in (d, a, b, c)] != [8, 2, 2, 8]:
        raise Fault("unknown operands: the sums take eight registers, and a factor two")
    i, lane = np.indices((8, 32))
    row, column = (lane & 1) + (i & 2) + lane // 16 * 4, (i & 4) + (lane & 2) + (i & 1)
    holders = [lane % 16 // 4 * 4 + line % 4 + line // 4 * 16 for line in (row, column)]

    def act(warp: Warp) -> None:
        words = (np.stack([warp.r[slot].view(np.uint32) for slot in x], 1) for x in (a, b))
        left, right = (factors(x, TYPES["f16"])[at] for x, at in zip(words, holders))
        exact = (left * right).sum(-1) + [warp.r[slot].view(np.float32) for slot in c]
        for slot, values in zip(d, exact.astype(np.float32).view(np.uint32)):
            warp.r[slot] = values

    return ops.converged(act)


def _multiply(ops: Operands) -> Action:
    (m, n, k), saturates = shape_of(ops), bool(ops.take("satfinite"))
    kind = ops.take("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4") or ""
    count, types = scale_count(ops, kind) if "mx" in kind else 0, ops.types
    if [ops.need("row", "col") for _ in "ab"] != ["row", "col"] or len(types) != 4 + bool(count):
        raise Fault("unknown instruction: a dot is .row.col, with a type for each matrix")
    if (m, n, k, *(x.name for x in types)) == (8, 8, 4, "f32", "f16", "f16", "f32"):
        return _by_quad_pairs(ops)
    if "mxf4" in kind:
        types[1:3] = [TYPES["fp4"]] * 2
    if k * types[1].bits not in (128, 256) or types[0].bits > 32:
        raise Fault("unknown instruction: this shape is not modelled for these types")
    texts, shapes = ops.expect(8 if count else 4), [(m, n), (m, k), (n, k), (m, n)]
    d, a, b, c = (Fragment(ops, texts[i], types[i], shapes[i], i in (1, 2)) for i in range(4))
    left = _scaled(ops, a, texts[4:6], count, m) if count else a.factor
    right = _scaled(ops, b, texts[6:8], count, n) if count else b.factor

    def act(warp: Warp) -> None:
        exact = left(warp).dot(right(warp).T) + c.addend(c.words(warp))
        for slot, values in zip(d.slots, d.registers(summed(exact, d.kind, saturates))):
            warp.r[slot] = values

    return ops.converged(act)


DECODERS: dict[str, Decoder] = {"mma.sync.aligned": _multiply}
