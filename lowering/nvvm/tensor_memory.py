"""A block's tensor memory: its allocation, its moves, and the barriers on which its dots complete.

A tile there is lowered to its first column, within its warpgroup's share.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, types
from tilewright.dialect.analysis import tensor_memory
from tilewright.dialect.expr import Expr, constant, value_of
from tilewright.dialect.targets import DOT_BARRIERS, MBARRIER_BYTES
from tilewright.lowering.nvvm import clusters, rings, roles
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.simt.emitter import Registers, assembly, register_type, when

_LANE = 1 << 16  # in an address
_MOST_WORDS = 32  # of one load or store, which takes neighbouring registers


def _run(text: str, *operands: ir.Value) -> None:
    assembly(f"tcgen05.{text};", [*"r" * len(operands), "~{memory}"], list(operands), [])


class TensorMemory:
    """Make it at the start of the kernel, where all threads meet.

    A warpgroup numbers its dots. Number `n` completes a phase of barrier `n % DOT_BARRIERS`. Where
    dots span two blocks, it does so in both, and each has a second barrier on which the first block
    learns that the other is ready.
    """

    def __init__(self, emitter: NvvmEmitter) -> None:
        self.emitter, function = emitter, emitter.function
        each = attributes.get(function, attributes.TENSOR_COLUMNS)
        groups = emitter.threads.warps // emitter.target.group_warps
        shares = tensor_memory.shares_of(function)
        self.size = value_of(tensor_memory.allocation(each * shares))
        first = attributes.get(function, attributes.DOT_BARRIERS)
        self.blocks = tensor_memory.blocks_of(function)
        self.group = f"cta_group::{self.blocks}"
        pitch = self.blocks * DOT_BARRIERS * MBARRIER_BYTES
        self.barriers = emitter.group * pitch + first
        answer = emitter.shared(first + groups * pitch)
        with ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block):
            # LLVM makes it a register, if it comes before any branch.
            self.count = llvm.alloca(llvm.PointerType.get(), value_of(1), types.i32())
        llvm.store(value_of(0), self.count)
        self._meet_partner()  # which must have started
        with when(emitter.warp.equals(0)):
            _run(f"alloc.{self.group}.sync.aligned.shared::cta.b32 [$0], $1", answer, self.size)
            _run(f"relinquish_alloc_permit.{self.group}.sync.aligned")
        with when(emitter.thread().equals(0)):
            for offset in range(first, first + groups * pitch, MBARRIER_BYTES):
                nvvm.mbarrier_init(emitter.shared(offset), value_of(1))
            nvvm.fence_mbarrier_init()
        _run("fence::before_thread_sync")
        nvvm.barrier0()
        self._meet_partner()
        _run("fence::after_thread_sync")
        self.start = Expr(emitter.from_lane(llvm.load(types.i32(), answer), 0))
        together = 2 if shares < groups else 1  # warpgroups in the halves of the same lanes
        share, half = emitter.group // together, emitter.group % together
        self.corner = self.start + share * each + half * 16 * _LANE

    def free(self) -> None:
        """At the end of the math role."""
        _run("fence::before_thread_sync")
        if not self._meet_partner():
            roles.meet(self.emitter, "role")
        _run("fence::after_thread_sync")
        with when(self.emitter.warp.equals(0)):
            _run(f"dealloc.{self.group}.sync.aligned.b32 $0, $1", self.start.value, self.size)

    def _meet_partner(self) -> bool:
        if self.blocks > 1:
            nvvm.cluster_arrive()
            nvvm.cluster_wait()
        return self.blocks > 1

    def issue(self, multiply: Callable[[Expr], None]) -> None:
        """Have one thread issue a dot for its warpgroup, and for its partner's if it has one.

        PTX wants each phase of a barrier seen before the next arrival, so all first wait for the
        dot that last had this one. Then they meet, which puts their moves before the dot.
        """
        number = self._issued()
        self._wait(number + DOT_BARRIERS)  # the same barrier and parity as for that dot
        _run("fence::before_thread_sync")
        roles.meet(self.emitter, "group")
        _run("fence::after_thread_sync")
        with ExitStack() as scopes:
            is_first_warp = (self.emitter.warp % self.emitter.target.group_warps).equals(0)
            scopes.enter_context(when(is_first_warp))
            if self.blocks > 1:
                is_ready = self.emitter.elected() & (clusters.rank() > 0)
                rings.arrive_in_first_block(is_ready, self._barrier(number, DOT_BARRIERS))
                scopes.enter_context(when(clusters.rank().equals(0)))
                self._wait(number, DOT_BARRIERS)
                _run("fence::after_thread_sync")
            multiply(elected := self.emitter.elected())
            self._commit(elected, self._barrier(number))
        llvm.store((number + 1).value, self.count)

    def _commit(self, elected: Expr, barrier: ir.Value) -> None:
        text = f"tcgen05.commit.{self.group}.mbarrier::arrive::one.shared::cluster"
        if self.blocks == 1:
            predicated(elected, f"{text}.b64 [$1];", ["r"], [barrier])
        else:
            operands = [barrier, constant(0b11, types.integer(16))]
            predicated(elected, f"{text}.multicast::cluster.b64 [$1], $2;", ["r", "h"], operands)

    def wait(self, pending: int) -> None:
        """A commit covers all earlier dots. A new barrier is past the phase before its first."""
        if pending < DOT_BARRIERS:  # older dots were waited for when their barriers were reused
            self._wait(self._issued() + (2 * DOT_BARRIERS - 1 - pending))
            _run("fence::after_thread_sync")

    def _wait(self, number: Expr, skipped: int = 0) -> None:
        rings.wait(self._barrier(number, skipped), number // DOT_BARRIERS & 1)

    def load(self, op: ir.Operation) -> Registers:
        tile, words = op.operands[0], []
        for form, address, count in self._pieces(tile.type, self.emitter.scalar(tile)):
            text = f"tcgen05.ld.{form} {_names(count)}, [${count}];"
            kinds = [*["=r"] * count, "r", "~{memory}"]
            words += assembly(text, kinds, [address], [types.i32()] * count)
        _run("wait::ld.sync.aligned")
        if types.bits_of(tile.type) < 32:
            return self.emitter.unpack(words, register_type(tile.type))
        return [llvm.bitcast(tile.type.element_type, x) for x in words]

    def store(self, op: ir.Operation) -> Registers:
        values, column = self.emitter.values[op.operands[0]], Expr(attributes.get(op, "column"))
        is_narrow = types.bits_of(op.result.type) < 32
        words = (
            self.emitter.pack(values)
            if is_narrow
            else [llvm.bitcast(types.i32(), x) for x in values]
        )
        for form, address, count in self._pieces(op.result.type, column):
            _run(f"st.{form} [${count}], {_names(count)}", *words[:count], address)
            words = words[count:]
        _run("wait::st.sync.aligned")
        return [column.value]

    def _pieces(self, tile: ir.Type, column: Expr) -> Iterator[tuple[str, ir.Value, int]]:
        """The form, the address and the words of each instruction that moves a tile."""
        layout, bits = types.layout_of(tile), types.bits_of(tile)
        shape, unit, spread = "32x32b", 1, 1
        if tensor_memory.takes_half_the_lanes(layout):
            has_pairs = tensor_memory.has_pairs(layout, bits)
            shape, unit, spread = ("16x256b", 4, 2) if has_pairs else ("16x128b", 2, 2)
        quarter = self.emitter.warp % self.emitter.target.group_warps * self.emitter.threads.lanes
        first, done = self.corner + quarter * _LANE + column, 0
        while left := layout.registers * bits // 32 - done:
            count = min(1 << left.bit_length() - 1, _MOST_WORDS)
            yield f"sync.aligned.{shape}.x{count // unit}.b32", (first + done * spread).value, count
            done += count

    def _issued(self) -> Expr:
        return Expr(llvm.load(types.i32(), self.count))

    def _barrier(self, number: Expr, skipped: int = 0) -> ir.Value:
        index = (number & DOT_BARRIERS - 1) + skipped
        return self.emitter.shared(self.barriers + index * MBARRIER_BYTES)


def _names(count: int) -> str:
    return "{" + ",".join(f"${i}" for i in range(count)) + "}"
