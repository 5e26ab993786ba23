"""Matrix instructions, and the layouts that follow from their fragments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.dialect import formats
from tilewright.dialect.layout import Axis, Digit, Layout

# A dot by ordinary fused multiply-adds, with both operands in shared memory. It fits any shape.
FMA = "fma"
HALVES = ("f16", "bf16")
BYTES = ("i8",)  # which are summed in i32
_WIDE_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32}
PANEL = 64  # the 16-bit elements in a row of the widest swizzle
_BESIDE_ACCUMULATOR, _FOR_OPERAND = 26, 4  # the registers that ptxas asks for, at one `wgmma`


@dataclass(frozen=True)
class MatrixInstruction:
    """A family of matrix instructions, described by the fragment that one warpgroup holds.

    An asynchronous one reads its operands from shared memory; the others take both in registers.
    """

    name: str
    elements: tuple[str, ...]  # for a scaled dot, formats
    fragment: Layout  # of the accumulator, at the least M and N
    k: int
    max_n: int
    asynchronous: bool = False
    cycles: int = 8  # for which one fragment holds the matrix unit of each of its warps
    sums_in_f32: bool = True

    def __post_init__(self) -> None:
        assert self.max_n % self.fragment.shape[1] == 0

    @property
    def warps(self) -> int:
        return self.fragment.count(Axis.WARP)

    @property
    def bits(self) -> int:
        """Of an operand's element, or of the bytes that pack them."""
        return _WIDE_BITS.get(self.elements[0], 8)

    @property
    def k_lanes(self) -> int:
        """How many lanes share a row, of the accumulator or of an operand."""
        return self.fragment.select([1]).count(Axis.LANE)

    @property
    def takes_scales(self) -> bool:
        """Whether a lane holds a block of each operand. Plain fp8 dots can use that too."""
        return self.k // self.k_lanes == formats.BLOCK

    def cycles_for(self, names: Sequence[str | None]) -> int:
        """One that takes scales runs twice as long unless both formats are under 8 bits."""
        is_narrow = all(name and formats.SCALED[name].bits < 8 for name in names)
        return self.cycles * (2 if self.takes_scales and not is_narrow else 1)

    @property
    def is_in_panels(self) -> bool:
        """Whether `b` may lie in panels along N."""
        return self.asynchronous and self.bits == 16

    def splits(self, element: str, m: int, n: int, k: int, warps: int) -> list[int]:
        """Into how many parts these warps can divide the columns, as well as the rows."""
        rows, columns = self.fragment.shape
        groups, spare = divmod(warps, self.warps)
        if element not in self.elements or spare or k % self.k or n % columns:
            return []
        if self.is_in_panels:  # of which `wgmma` can take half
            columns = PANEL // 2 if n == PANEL and self.name == "wgmma" else PANEL
        options = [x for x in range(1, groups + 1) if groups % x == 0]
        options = [x for x in options if x == 1 or n % (columns * x) == 0]
        return [x for x in options if m % (rows * groups // x) == 0]

    def takes_formats(self, names: Sequence[str | None]) -> bool:
        return all(name in self.elements for name in names if name)

    def fits(self, element: str, m: int, n: int, k: int, warps: int) -> bool:
        return bool(self.splits(element, m, n, k, warps))

    def with_paired_rows(self) -> "MatrixInstruction":
        """The same instruction, where a thread's two rows are neighbours and not eight apart. With
        its first operand in registers, it cannot tell which rows those are."""
        (*warps, halves, lanes), columns = self.fragment.dims
        return replace(self, fragment=Layout.of([[*warps, lanes, halves], columns]))

    def least_registers(self, columns: int, holds_operand: bool) -> int:
        """That a thread must start with, for an asynchronous dot of this many columns."""
        return min(columns, self.max_n) // 2 + _BESIDE_ACCUMULATOR + _FOR_OPERAND * holds_operand

    def accumulator(self, m: int, n: int, warps: int, split: int = 1) -> Layout:
        """Warps take neighbouring fragments, and repeat in registers, across then down.

        An asynchronous instruction reads neighbouring columns, so each warpgroup has one run of
        them. Rows then lie as on the first `warps // split` warps, which the others copy.
        """
        (rows, columns), held = self.fragment.shape, self.fragment.registers
        stacked, across = warps // self.warps // split, n // (columns * split)
        down = Digit(m // (rows * stacked), Axis.REGISTER, held * across)
        repeats = Digit(across, Axis.REGISTER, held)
        if self.asynchronous:
            above = Digit(stacked, Axis.WARP, self.warps)
            beside = Digit(split, Axis.WARP, self.warps * stacked), repeats
        else:
            above = Digit(stacked, Axis.WARP, self.warps * split)
            beside = repeats, Digit(split, Axis.WARP, self.warps)
        return Layout.of([[down, above, *self.fragment.dims[0]], [*beside, *self.fragment.dims[1]]])

    def runs(self, k: int) -> list[int]:
        """How many neighbours along K a lane's operand may hold: first as in the accumulator, so
        that a result feeds the next dot in place, then as the widest read gives them."""
        as_accumulator = self.fragment.dims[1][-1].size
        least = [1] if self.k == self.k_lanes else []
        runs = as_accumulator, *least, 64 // self.bits, 128 // self.bits
        return [run for run in runs if k % (run * self.k_lanes) == 0]

    def in_registers(self, m: int, k: int, warps: int) -> Layout:
        """The first operand of an asynchronous one: an accumulator whose elements are 16 bits."""
        if self.bits == 32:  # a pair of the accumulator's columns is one word
            rows, columns = self.accumulator(m, 2 * k, warps).dims
            halved = (
                [x._replace(stride=x.stride // 2) if x.axis == Axis.REGISTER else x for x in dim]
                for dim in (rows, columns[:-1])
            )
            return Layout.of(list(halved))
        halves = self.accumulator(m, k * self.bits // 16, warps)
        return halves.narrowed(16 // self.bits)

    def operands(self, m: int, n: int, k: int, warps: int, split: int, run: int) -> list[Layout]:
        """Both register operands. Any order of K is right as long as the two agree on it."""
        (side,), held = self.fragment.dims[0], k // self.k_lanes
        along_k = [
            Digit(held // run, Axis.REGISTER, run),
            Digit(self.k_lanes, Axis.LANE, side.size),
            Digit(run, Axis.REGISTER, 1),
        ]
        a, b = self._sides(m, n, warps, split, along_k, along_k)
        return [a, b.select([1, 0])]

    def scaled_operands(
        self, m: int, n: int, k: int, warps: int, split: int, names: Sequence[Any]
    ) -> Sequence[Layout | None]:
        """The bytes of both operands, then their scales. A lane takes neighbouring blocks in
        successive instructions, so that one load gives it several scales."""
        (side,), steps = self.fragment.dims[0], k // self.k
        lanes = Digit(self.k_lanes, Axis.LANE, side.size)

        def along_k(bits: int) -> list[Digit]:
            if bits < 8:
                return [lanes, Digit(steps * formats.BLOCK * bits // 8, Axis.REGISTER, 1)]
            # Two lanes share each 8-bit block, and each lane has halves of two.
            return [
                Digit(2, Axis.REGISTER, 16),
                Digit(lanes.size // 2, Axis.LANE, 2 * lanes.stride),
                Digit(steps, Axis.REGISTER, 32),
                Digit(2, Axis.LANE, lanes.stride),
                Digit(16, Axis.REGISTER, 1),
            ]

        blocks = [lanes, Digit(steps, Axis.REGISTER, 1)]
        data = (along_k(formats.MX[name].bits) for name in names)
        return [
            *self._sides(m, n, warps, split, *data),
            *self._sides(m, n, warps, split, blocks, blocks),
        ]

    def _sides(self, m: int, n: int, warps: int, split: int, *along_k: list[Digit]) -> list[Layout]:
        """Tiles with K last, one for the dot's rows and one for its columns."""
        (side,), layouts = self.fragment.dims[0], []
        spreads = Digit(warps // split, Axis.WARP, split), Digit(split, Axis.WARP, 1)
        for size, spread, inner in zip((m, n), spreads, along_k):
            held = math.prod(x.size for x in inner if x.axis == Axis.REGISTER)
            repeats = Digit(size // (spread.size * side.size), Axis.REGISTER, held)
            layouts.append(Layout.of([[repeats, spread, side], inner]))
        return layouts


@dataclass(frozen=True)
class MmaSync(MatrixInstruction):
    """One warp's dot. Four lanes share a row, and each takes a word of it at a time."""

    def runs(self, k: int) -> list[int]:
        runs = (2,) * (self.bits > 8) + (32 // self.bits, 128 // self.bits)
        return [run for run in runs if k % (4 * run) == 0]

    def operands(self, m: int, n: int, k: int, warps: int, split: int, run: int) -> list[Layout]:
        """With a run of two, the first is laid out as an accumulator."""
        (rows, columns), (halves, side) = self.fragment.shape, self.fragment.dims[0]
        held, stacked = k // self.k_lanes, warps // split

        def along_k(pitch: int) -> list[Digit]:
            lanes = Digit(self.k_lanes, Axis.LANE, 1)
            return [Digit(held // run, Axis.REGISTER, pitch), lanes, Digit(run, Axis.REGISTER, 1)]

        down = [
            Digit(m // (rows * stacked), Axis.REGISTER, 2 * held),
            Digit(stacked, Axis.WARP, split),
            halves._replace(stride=run),
            side,
        ]
        repeats = Digit(n // (columns * split), Axis.REGISTER, held)
        across = [repeats, Digit(split, Axis.WARP, 1), side]
        return [Layout.of([down, along_k(2 * run)]), Layout.of([along_k(run), across])]

    def scaled_operands(
        self, m: int, n: int, k: int, warps: int, split: int, names: Sequence[Any]
    ) -> list[Layout]:
        """A lane has eight codes of each block, and all the scales of one row and one column."""
        widths, sides = [formats.SCALED[name].bits for name in names], []
        for side, bits in enumerate(widths):
            run = 4 if min(widths) == 8 else bits  # words, as `ldmatrix` gives them, if both agree
            layout = self.operands(m, n, k * bits // 8, warps, split, run)[side]
            sides.append(layout.select([side, 1 - side]))
        blocks, (halves, eight) = k // formats.block_of(names[0]), self.fragment.dims[0]
        lines = [halves._replace(axis=Axis.LANE, stride=1), eight], [eight]
        return [*sides, *_by_lines(m, n, blocks, warps, split, lines)]


@dataclass(frozen=True)
class QuadPairs(MatrixInstruction):
    """Volta's four 8x8 dots of eight lanes each, in a square. A lane has a whole line along K."""

    @property
    def k_lanes(self) -> int:
        return 1

    def runs(self, k: int) -> list[int]:
        return [k]

    def operands(self, m: int, n: int, k: int, warps: int, split: int, run: int) -> list[Layout]:
        within = Digit(2, Axis.LANE, 16), Digit(4, Axis.LANE, 1)
        lines = [[dim[0], *within] for dim in self.fragment.dims]
        a, b = _by_lines(m, n, k, warps, split, lines)
        return [a, b.select([1, 0])]


@dataclass(frozen=True)
class Tcgen05(MatrixInstruction):
    """Its accumulator is in tensor memory, as are its other operands that are not shared. Their
    layouts are those of the registers that they move to and from."""

    asynchronous: bool = True

    @property
    def takes_scales(self) -> bool:
        return False  # no lane holds a block

    def least_registers(self, columns: int, holds_operand: bool) -> int:
        return 0

    def in_registers(self, m: int, k: int, warps: int) -> Layout:
        if self.k_lanes > 1:
            return super().in_registers(m, k, warps)
        rows = Digit(warps, Axis.WARP, 1), Digit(32, Axis.LANE, 1)
        repeats = Digit(m // (32 * warps), Axis.REGISTER, k)
        return Layout.of([[repeats, *rows], [Digit(k, Axis.REGISTER, 1)]])

    def scaled_operands(
        self, m: int, n: int, k: int, warps: int, split: int, names: Sequence[Any]
    ) -> Sequence[Layout | None]:
        """The bytes are shared. Each warp has all its warpgroup's scales: a word has four blocks,
        and successive words are for lines 32 apart."""
        blocks, stacked, rows = (
            k // formats.block_of(names[0]),
            warps // self.warps // split,
            self.fragment.shape[0],
        )

        def scales(outer: list[Digit], lines: int) -> Layout:
            inner = Digit(lines // 32, Axis.REGISTER, 4), Digit(32, Axis.LANE, 1)
            along_k = Digit(blocks // 4, Axis.REGISTER, lines // 8), Digit(4, Axis.REGISTER, 1)
            return Layout.of([[*outer, *inner], along_k])

        repeats = Digit(m // (rows * stacked), Axis.REGISTER, rows // 32 * blocks)
        of_a = scales([repeats, Digit(stacked, Axis.WARP, self.warps)], rows)
        return None, None, of_a, scales([Digit(split, Axis.WARP, self.warps * stacked)], n // split)


def _by_lines(
    m: int, n: int, k: int, warps: int, split: int, lines: Sequence[Sequence[Digit]]
) -> list[Layout]:
    """Tiles with K last, of which a lane has one whole line of each fragment."""
    spreads = Digit(warps // split, Axis.WARP, split), Digit(split, Axis.WARP, 1)
    layouts = []
    for size, spread, lanes in zip((m, n), spreads, lines):
        repeats = Digit(size // spread.size // math.prod(x.size for x in lanes), Axis.REGISTER, k)
        layouts.append(Layout.of([[repeats, spread, *lanes], [Digit(k, Axis.REGISTER, 1)]]))
    return layouts


def partition_of(accumulator: Layout) -> tuple[int, int]:
    """The warps that hold different parts of it, and how many parts its columns have."""
    return accumulator.count(Axis.WARP), accumulator.select([1]).count(Axis.WARP)


def has_paired_rows(accumulator: Layout) -> bool:
    return any(x.axis == Axis.REGISTER for x in accumulator.dims[0][-1:])


def mma_sync(k: int, elements: tuple[str, ...] = HALVES) -> MatrixInstruction:
    kind = {formats.OCP: "fp8", tuple(formats.MX): "mx"}.get(elements, elements[0])
    name = f"mma_m16n8k{k}" + ("" if kind == "f16" else f"_{kind}")
    return MmaSync(name, elements, Layout.parse("2r2 8l4, 4l1 2r1"), k, max_n=8)


MMA_M8N8K4 = QuadPairs(
    "mma_m8n8k4", ("f16",), Layout.parse("2l4 2l16 2r2 2l1, 2l8 2r4 2l2 2r1"), k=4, max_n=16
)
WGMMA = MatrixInstruction(
    "wgmma",
    HALVES,
    Layout.parse("4w1 2r2 8l4, 4l1 2r1"),
    k=16,
    max_n=256,
    asynchronous=True,
    cycles=4,
)
WGMMA_FP8 = replace(WGMMA, name="wgmma_fp8", elements=formats.OCP, k=32, sums_in_f32=False)
WGMMA_I8 = replace(WGMMA, name="wgmma_i8", elements=BYTES, k=32)
WGMMA_TF32 = replace(WGMMA, name="wgmma_tf32", elements=("tf32",), k=8)


def tcgen05(rows: int, elements: tuple[str, ...] = HALVES) -> MatrixInstruction:
    """With 128 rows a thread has a whole one. 64 take as long, and lie as `wgmma`'s do."""
    kind = (
        "" if elements == HALVES else "_fp8" if elements == formats.OCP else f"_{elements[0][:5]}"
    )
    fragment = Layout.parse("4w1 32l1, 16r1") if rows == 128 else WGMMA.fragment
    k, cycles = 256 // _WIDE_BITS.get(elements[0], 8), fragment.shape[1] // 2
    if elements[0] in formats.SCALED:  # its scales come for 128 lines by four blocks
        fragment, k = Layout.parse("4w1 32l1, 128r1"), 4 * formats.block_of(elements[0])
        cycles = k * formats.SCALED[elements[0]].bits // 4
    return Tcgen05(f"tcgen05_m{rows}{kind}", elements, fragment, k, max_n=256, cycles=cycles)


def mfma(side: int, k: int, elements: tuple[str, ...] = HALVES) -> MatrixInstruction:
    """An MFMA with its operands exchanged, which gives the transpose of its own accumulator.

    A lane then holds a row, in runs of four columns, exactly as the next dot takes them.
    """
    fragment = Layout.parse({32: "32l1, 4r4 2l32 4r1", 16: "16l1, 4l16 4r1"}[side])
    kind = "" if elements == HALVES else "_scaled" if elements[0] in formats.MX else "_fp8"
    if elements == ("f32",):
        return MatrixInstruction(
            f"mfma_{side}x{side}x{k}_f32", elements, fragment, k, side, cycles=2 * side
        )
    name = f"mfma_{side}x{side}x{k}{'_i8' if elements == BYTES else kind}"
    return MatrixInstruction(name, elements, fragment, k, side, cycles=side)
