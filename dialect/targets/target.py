"""What a chip can do, as a frozen table. Passes ask it, and never compare a target's name.

Matrix instructions, copy engines and ways to synchronise are listed independently, so a new chip
can mix those of the others.
"""

import enum
from dataclasses import dataclass

from tilewright.dialect.formats import FNUZ
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.targets.matrix import (
    MatrixInstruction,
)
from tilewright.dialect.targets.timing import NVIDIA, Timing
from tilewright.errors import CompileError

MBARRIER_BYTES = 8
BARRIER_BYTES = 2 * MBARRIER_BYTES  # a full and an empty barrier for each slot
DOT_BARRIERS = 8  # of each warpgroup, on which its dots in tensor memory complete in turn
MOST_PAIRED_GROUPS = 2  # warpgroups whose dots span two blocks, which takes twice the barriers
MAX_CLUSTER = 8  # blocks
REGISTER_STEP = 8  # a thread has a multiple of this many


class Sync(enum.Flag):
    """Ways to synchronise, beside the barrier of the whole block that every chip has."""

    NONE = 0
    MBARRIER = enum.auto()  # each slot of a ring has a full and an empty barrier
    NAMED_BARRIER = enum.auto()  # some of a block's warpgroups meet, as ping-pong needs
    COMMIT_GROUP = enum.auto()  # a wait for async copies counts whole tiles, and no other loads
    LOAD_COUNTER = enum.auto()  # a wait for async copies counts all load instructions
    PHASE = enum.auto()  # a barrier that also sets priorities, and that no instruction crosses


@dataclass(frozen=True)
class BulkCopy:
    """An engine, such as TMA, that copies whole tiles between global and shared memory."""

    max_rank: int
    max_box: int


@dataclass(frozen=True)
class AsyncCopy:
    """An instruction, such as `cp.async`, by which each lane sends bytes to shared memory."""

    lane_bytes: int
    scatters: bool  # each lane names its destination; otherwise a warp's bytes land side by side


@dataclass(frozen=True)
class IssueCosts:
    """In cycles, for a chip that runs instructions in the order that the compiler gives them."""

    matrix: int  # for which a matrix instruction holds up the others
    vector: int
    transcendental: int


@dataclass(frozen=True)
class Target:
    name: str  # the assembler's, then "+" and a suffix if several tables share an architecture
    back_end: str  # the package in `lowering`
    multiprocessors: int  # of a typical chip, for when there is no device to ask
    lanes: int
    group_warps: int  # in a warpgroup: one for each of a multiprocessor's schedulers
    max_warps: int
    block_registers: int
    thread_registers: int
    shared_bytes: int
    shared_alignment: int
    banks: int
    matrix: tuple[MatrixInstruction, ...]
    accumulator_registers: int = 192  # of a thread, in the largest tile of the library's matmul
    shared_granule: int = 1  # a block is given shared memory in multiples of so many bytes
    tensor_columns: int = 0  # of tensor memory, which then holds every asynchronous dot's result
    paired_dots: bool = False  # one dot can span the tensor memory of two blocks
    sync: Sync = Sync.NONE
    roles: tuple[str, ...] = ("math",)  # warp specialization: a role can lend its registers
    dependent_launch: bool = False  # a kernel can start while the previous one ends
    clusters: bool = False  # of blocks that reach each other's shared memory, by TMA too

    # Copy engines
    bulk_copy: BulkCopy | None = None
    async_copy: AsyncCopy | None = None

    # Accesses to global memory
    buffer_accesses: bool = False  # a descriptor checks their range, with no branch
    unaligned_loads: bool = False  # a word may start at any byte
    scalar_loads: bool = False  # a warp loads one value for all its lanes, by a cache of its own
    adds_bf16_atomically: bool = True
    adds_vectors_atomically: bool = False  # of floats, up to 16 bytes

    # Accesses to shared memory
    ldmatrix: bool = False  # a warp reads four 8x8 matrices at once, and can transpose them
    ldmatrix_bits: tuple[int, ...] = (16, 32)  # of the elements for which that is used
    stmatrix: bool = False  # a warp writes them likewise
    transposing_reads: bool = False  # of 16-bit elements
    wide_read_lanes: tuple[tuple[int, ...], ...] = ()  # served together, if not neighbours

    # Arithmetic
    swaps_halves: bool = False  # one instruction trades the two halves of a warp
    integer_max3: bool = False  # one instruction takes the greatest of three integers
    reduces_integers: bool = False  # one instruction reduces a word over all lanes
    rounds_to_bf16: bool = True  # in one instruction
    multiplies_bf16: bool = False  # two at a time
    converts_bytes: bool = False  # any byte of a word to f32, in one full-rate instruction
    converts_mx: bool = False  # two 4-bit or 8-bit codes and their scale to bf16, likewise
    fp8: tuple[str, ...] = ()  # the types that its dots take
    converts_fp8: bool = True  # those types, by instructions of its own

    timing: Timing = NVIDIA
    issue_costs: IssueCosts | None = None  # None where the assembler orders the instructions
    dies: int = 1  # that take blocks in rotation, each with its own cache
    defaults_from: str = ""  # the target whose `set_defaults` hold where this one has none

    def __post_init__(self) -> None:
        if "load" in self.roles and Sync.MBARRIER | Sync.NAMED_BARRIER not in self.sync:
            raise CompileError(f"{self.name} has a load role, which needs both kinds of barrier")
        if self.bulk_copy and Sync.MBARRIER not in self.sync:
            raise CompileError(f"{self.name} has bulk copies, which need mbarriers to report to")

    def __hash__(self) -> int:
        return hash(self.name)  # tables are cache keys, and their layouts are slow to hash

    @property
    def architecture(self) -> str:
        return self.name.partition("+")[0]

    @property
    def group(self) -> Threads:
        return Threads(self.group_warps, self.lanes)

    @property
    def asynchronous_mma(self) -> bool:
        """Whether dots read shared memory themselves, and run beside the threads' other work."""
        return any(each.asynchronous for each in self.matrix)

    @property
    def async_copy_bytes(self) -> int:
        return self.async_copy.lane_bytes if self.async_copy else 0

    @property
    def slot_barrier_bytes(self) -> int:
        return BARRIER_BYTES if Sync.MBARRIER in self.sync else 0

    @property
    def dot_barrier_bytes(self) -> int:
        """For four warpgroups, and for the address of tensor memory."""
        return (4 * DOT_BARRIERS + 2) * 8 if self.tensor_columns else 0

    def starting_registers(self, warps: int) -> int:
        """Of each thread of a block, before any role lends its own."""
        return self.block_registers // (warps * self.lanes) // REGISTER_STEP * REGISTER_STEP

    def copiers(self, math: Threads) -> Threads:
        """The threads that share an async copy: as many as a slot's mbarrier expects, or all."""
        return self.group if Sync.MBARRIER in self.sync else math

    def multiplies(self, *elements: str | None) -> bool:
        """Whether one matrix instruction takes these types, or these MX formats, as they are."""
        return any(set(elements) <= set(each.elements) for each in self.matrix)

    def decodes_pairs(self, bits: int) -> bool:
        """Whether MX codes of this width have a short way to bf16: an instruction, or for fp4 a
        table of FNUZ codes."""
        return bits != 6 if self.converts_mx else bits == 4 and self.fp8 == FNUZ

    def instruction(self, name: str) -> MatrixInstruction | None:
        """A matrix instruction by name; None for `FMA`."""
        return next((each for each in self.matrix if each.name == name), None)
