"""What each chip can do, as frozen tables. Passes ask these, and never compare a target's name."""

from dataclasses import dataclass

from tilewright.dialect.layout import Axis, Digit, Layout
from tilewright.errors import CompileError


@dataclass(frozen=True)
class MatrixInstruction:
    """A family of matrix instructions, described by the fragment that one group of warps holds."""

    name: str
    elements: tuple[str, ...]
    fragment: Layout  # of the accumulator, at the least M and N
    k: int
    max_n: int
    asynchronous: bool

    def __post_init__(self) -> None:
        assert self.max_n % self.fragment.shape[1] == 0

    @property
    def warps(self) -> int:
        return self.fragment.count(Axis.WARP)

    def fits(self, element: str, m: int, n: int, k: int, warps: int) -> bool:
        rows, columns = self.fragment.shape
        groups, spare = divmod(warps, self.warps)
        if element not in self.elements or spare:
            return False
        return m % (rows * groups) == 0 and n % columns == 0 and k % self.k == 0

    def accumulator(self, m: int, n: int, warps: int) -> Layout:
        """Groups take neighbouring rows; the fragment repeats in registers, across then down."""
        (rows, columns), held = self.fragment.shape, self.fragment.registers
        groups, across = warps // self.warps, n // columns
        down = Digit(m // (rows * groups), Axis.REGISTER, held * across)
        return Layout.of(
            [
                [down, Digit(groups, Axis.WARP, self.warps), *self.fragment.dims[0]],
                [Digit(across, Axis.REGISTER, held), *self.fragment.dims[1]],
            ]
        )


# A product by ordinary fused multiply-adds, with both operands in shared memory. It fits any shape.
FMA = "fma"

WGMMA = MatrixInstruction(
    name="wgmma",
    elements=("f16", "bf16"),
    fragment=Layout.parse("4w1 2r2 8l4, 4l1 2r1"),
    k=16,
    max_n=256,
    asynchronous=True,
)


@dataclass(frozen=True)
class BulkCopy:
    """The limits of an engine that copies tiles between global and shared memory."""

    max_rank: int
    max_box: int


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int
    group_warps: int  # warps that issue a matrix instruction, or change registers, together
    max_warps: int
    block_registers: int
    thread_registers: int
    shared_bytes: int
    shared_alignment: int
    banks: int
    matrix: tuple[MatrixInstruction, ...]
    bulk_copy: BulkCopy | None

    def instruction(self, name: str) -> MatrixInstruction | None:
        """A matrix instruction by name; None for `FMA`."""
        return next((each for each in self.matrix if each.name == name), None)


SM_90A = Target(
    name="sm_90a",
    lanes=32,
    group_warps=4,
    max_warps=32,
    block_registers=65536,
    thread_registers=255,
    shared_bytes=227 * 1024,
    shared_alignment=1024,
    banks=32,
    matrix=(WGMMA,),
    bulk_copy=BulkCopy(max_rank=5, max_box=256),
)

GPU_TARGETS = {target.name: target for target in (SM_90A,)}


def gpu_target(name: str) -> Target:
    if name not in GPU_TARGETS:
        raise CompileError(f"unknown GPU target '{name}'; choose from {', '.join(GPU_TARGETS)}")
    return GPU_TARGETS[name]
