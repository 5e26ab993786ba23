"""Matrix instructions, and the layouts that follow from their fragments."""

from dataclasses import dataclass

from tilewright.dialect.layout import Axis, Digit, Layout

# A product by ordinary fused multiply-adds, with both operands in shared memory. It fits any shape.
FMA = "fma"


@dataclass(frozen=True)
class MatrixInstruction:
    """A family of matrix instructions, described by the fragment that one group of warps holds.

    An asynchronous one reads its operands from shared memory; the others take both in registers.
    """

    name: str
    elements: tuple[str, ...]
    fragment: Layout  # of the accumulator, at the least M and N
    k: int
    max_n: int
    asynchronous: bool = False
    cycles: int = 0  # where the compiler orders the instructions itself

    def __post_init__(self) -> None:
        assert self.max_n % self.fragment.shape[1] == 0

    @property
    def warps(self) -> int:
        return self.fragment.count(Axis.WARP)

    @property
    def k_lanes(self) -> int:
        """How many lanes share a row, of the accumulator or of an operand."""
        return self.fragment.select([1]).count(Axis.LANE)

    def splits(self, element: str, m: int, n: int, k: int, warps: int) -> list[int]:
        """The numbers of groups that can stand side by side, while the rest divide the rows."""
        rows, columns = self.fragment.shape
        groups, spare = divmod(warps, self.warps)
        if element not in self.elements or spare or k % self.k:
            return []
        options = [1] if self.asynchronous else [x for x in range(1, groups + 1) if groups % x == 0]
        return [x for x in options if m % (rows * groups // x) == 0 and n % (columns * x) == 0]

    def fits(self, element: str, m: int, n: int, k: int, warps: int) -> bool:
        return bool(self.splits(element, m, n, k, warps))

    def accumulator(self, m: int, n: int, warps: int, split: int = 1) -> Layout:
        """Groups take neighbouring fragments, and repeat in registers, across then down."""
        (rows, columns), held = self.fragment.shape, self.fragment.registers
        stacked, across = warps // self.warps // split, n // (columns * split)
        down = Digit(m // (rows * stacked), Axis.REGISTER, held * across)
        return Layout.of(
            [
                [down, Digit(stacked, Axis.WARP, self.warps * split), *self.fragment.dims[0]],
                [
                    Digit(across, Axis.REGISTER, held),
                    Digit(split, Axis.WARP, self.warps),
                    *self.fragment.dims[1],
                ],
            ]
        )

    def runs(self, k: int) -> list[int]:
        """How many neighbours along K a lane's operand may hold: first as in the accumulator, so
        that a result feeds the next product in place, then as the widest read gives them."""
        as_accumulator = self.fragment.dims[1][-1].size
        return [run for run in (as_accumulator, 8) if k % (run * self.k_lanes) == 0]

    def operands(self, m: int, n: int, k: int, warps: int, split: int, run: int) -> list[Layout]:
        """Both register operands. Any order of K is right as long as the two agree on it."""
        (side,), held = self.fragment.dims[0], k // self.k_lanes
        along_k = [
            Digit(held // run, Axis.REGISTER, run),
            Digit(self.k_lanes, Axis.LANE, side.size),
            Digit(run, Axis.REGISTER, 1),
        ]

        def outer(size: int, warps: Digit) -> list[Digit]:
            return [Digit(size // (warps.size * side.size), Axis.REGISTER, held), warps, side]

        rows = outer(m, Digit(warps // split, Axis.WARP, split))
        return [
            Layout.of([rows, along_k]),
            Layout.of([along_k, outer(n, Digit(split, Axis.WARP, 1))]),
        ]


_HALVES = ("f16", "bf16")

WGMMA = MatrixInstruction(
    "wgmma", _HALVES, Layout.parse("4w1 2r2 8l4, 4l1 2r1"), k=16, max_n=256, asynchronous=True
)


def mfma(side: int, k: int) -> MatrixInstruction:
    """An MFMA with its operands exchanged, which gives the transpose of its own accumulator.

    A lane then holds a row, in runs of four columns, exactly as the next product takes them.
    """
    fragment = Layout.parse({32: "32l1, 4r4 2l32 4r1", 16: "16l1, 4l16 4r1"}[side])
    return MatrixInstruction(f"mfma_{side}x{side}x{k}", _HALVES, fragment, k, side, cycles=side)
