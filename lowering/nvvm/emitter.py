"""What lowering for NVIDIA chips adds to the shared emitter."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm, scf

from tilewright.dialect import attributes, formats, inspect, ops, types
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.targets import Sync
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    assembly,
    intrinsic,
    run_type,
    split,
    when,
)
from tilewright.runtime.signature import TensorMap

ALL_LANES = -1
_MOST_UNBRANCHED_STORES = 256  # ptxas takes minutes over a block with thousands
PTX_TYPES = {"f16": "f16", "bf16": "bf16", "f32": "tf32", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
PTX_TYPES["i8"] = "s8"
PTX_TYPES |= {name: f"e{x.exponent_bits}m{x.mantissa_bits}" for name, x in formats.SCALED.items()}

# The special function unit's forms, good to two units in the last place. The exact ones are calls,
# which would stall the dots in flight.
_APPROXIMATE = {
    "math.exp2": "llvm.nvvm.ex2.approx.ftz.f32",
    "math.log2": "llvm.nvvm.lg2.approx.f",
    "math.sqrt": "llvm.nvvm.sqrt.approx.f",
    "arith.divf": "llvm.nvvm.div.full",
}


def _is_compound(condition: ir.Value) -> bool:
    op = inspect.producer(condition)
    return op is not None and op.name in ("arith.andi", "arith.ori")


def _filled_ring(op: ir.Operation) -> ir.Operation | None:
    """The ring that this op helps to fill, if only some of the warps do that."""
    fills = op.name in (ops.acquire.name, ops.multicast.name, ops.copy_in.name, ops.publish.name)
    ring = inspect.producer(op.operands[0]) if fills else None
    return None if ring is None or attributes.get(ring, "route") == "registers" else ring


def predicated(condition: Expr, text: str, constraints: list[str], operands: Registers) -> None:
    """One instruction that writes memory; its operands count from `$1`.

    A branch that parts a warp's lanes can make ptxas give up uniform registers for the kernel.
    """
    assembly(f"@$0 {text}", ["b", *constraints, "~{memory}"], [condition.value, *operands], [])


def pin(registers: Registers) -> Registers:
    """Define registers anew, so that LLVM moves no use of them across a fence or a wait."""
    constraints = ["=r"] * len(registers) + [str(i) for i in range(len(registers))]
    return assembly("", constraints, registers, [x.type for x in registers])


def keep_alive(words: Registers) -> Registers:
    """Have LLVM compute words by here, and keep them until here."""
    assembly("", ["r"] * len(words), words, [])
    return words


def keep_order() -> None:
    """ptxas moves nothing across this event, which only profilers see."""
    assembly("pmevent 0;", [], [], [])


class NvvmEmitter(Emitter):
    """Make it at the start of the kernel, where it reads the registers that never change."""

    register = "r"
    paired = ("bf16", "f16")

    def __init__(self, function: ir.Operation, rules: Mapping[str, Rule]) -> None:
        super().__init__(function, rules)
        self._stores = 0
        self.has_mbarriers = Sync.MBARRIER in self.target.sync
        self.tensor_maps: dict[TensorMap, ir.Value] = {}
        self.tensor_memory: Any = None  # a `TensorMemory`, if the kernel has any
        self.invitations: dict[ir.Value, ir.Value] = {}  # a ring's variable of their parities
        self.is_same: Expr | None = None  # between a `multicast` and its copy
        self.role_start = 0  # the first warp of the role being lowered
        self.is_one_warp = False  # whether one warp runs that role
        self.loop_thread: Expr | None = None  # within a loop, whose addresses are worth keeping
        # The shuffle tells ptxas that the index is uniform, so branches on it need no care.
        warp = Expr(nvvm.read_ptx_sreg_tid_x(types.i32())) // self.threads.lanes
        self.warp = Expr(self.from_lane(warp.value, 0))
        self.group = self.warp // self.target.group_warps
        self.group_threads = self.target.group_warps * self.threads.lanes

    def emit_ops(self, body: Sequence[ir.Operation]) -> None:
        """The ops that fill a slot share one branch."""
        if self.is_one_warp or not self.has_mbarriers:
            return super().emit_ops(body)
        for ring, run in itertools.groupby(body, _filled_ring):
            with nullcontext() if ring is None else self._filling(ring):
                super().emit_ops(list(run))

    def anchor(self, op: ir.Operation) -> None:
        super().anchor(op)
        if attributes.KEEP_ORDER in op.attributes:
            keep_order()

    @contextmanager
    def _filling(self, ring: ir.Operation) -> Iterator[None]:
        """Only the warps that fill a ring: one for TMA, otherwise the role's first warpgroup."""
        if attributes.get(ring, "route") == "tma":
            with when(self.warp.equals(self.role_start)):
                yield
            return
        with nullcontext() if self.role_start else when(self.group.equals(0)):
            yield
        self.join_warp()

    def thread(self) -> Expr:
        if self.loop_thread is not None:
            return self.loop_thread
        return Expr(assembly("mov.u32 $0, %tid.x;", ["=r"], [], [types.i32()])[0])

    def pair(self, word: ir.Value, mask: int) -> Registers:
        return [word, self._shuffle(word, mask, nvvm.ShflKind.bfly)]

    def write_global(self, run: ir.Value, pointer: ir.Value, size: int, inside: Expr) -> None:
        self._stores += 1
        if self._stores > _MOST_UNBRANCHED_STORES:
            super().write_global(run, pointer, size, inside)
            return
        bits = min(8 * size, 32)
        parts = split(llvm.bitcast(run_type(types.integer(bits), 8 * size // bits), run))
        if bits == 8:  # registers are no narrower than 16 bits
            parts = [Expr(parts[0]).apply("arith.extui", to=types.integer(16)).value]
        names = ", ".join(f"${2 + i}" for i in range(len(parts)))
        shape = f".v{len(parts)}" * (len(parts) > 1)
        kinds = ["l", *("r" if bits == 32 else "h") * len(parts)]
        predicated(inside, f"st.global{shape}.b{bits} [$1], {{{names}}};", kinds, [pointer, *parts])

    def add_global(self, values: Registers, pointer: ir.Value, inside: Expr) -> None:
        if len(values) == 1:
            super().add_global(values, pointer, inside)
            return
        element = values[0].type
        words = run_type(types.i32(), len(values) * element.width // 32)
        parts = split(llvm.bitcast(words, self.fuse(values)))
        names = ", ".join(f"${2 + i}" for i in range(len(parts)))
        shape, operand = (f".v{len(parts)}", f"{{{names}}}") if parts[1:] else ("", names)
        kind = f"{shape}.f32" if element.width == 32 else f".noftz{shape}.{element}x2"
        text = f"red.relaxed.gpu.global.add{kind} [$1], {operand};"
        predicated(inside, text, ["l", *"r" * len(parts)], [pointer, *parts])

    def update(self, kind: str, pointer: ir.Value, value: ir.Value, compared: ir.Value) -> ir.Value:
        """With no instruction, LLVM adds bf16 by swapping a word, which may overhang the array."""
        if str(value.type) != "bf16" or self.target.adds_bf16_atomically:
            return super().update(kind, pointer, value, compared)
        half = types.integer(16)
        loop = scf.WhileOp([half], [Expr(0).apply("arith.trunci", to=half).value])
        with ir.InsertionPoint(attempt := loop.before.blocks.append(half)):
            guess = attempt.arguments[0]
            total = llvm.bitcast(half, (Expr(llvm.bitcast(value.type, guess)) + value).value)
            text = "atom.relaxed.gpu.global.cas.b16 $0, [$1], $2, $3;"
            kinds = ["=h", "l", "h", "h", "~{memory}"]
            (found,) = assembly(text, kinds, [pointer, guess, total], [half])
            scf.condition(Expr(found).differs(guess).value, [found])
        with ir.InsertionPoint(again := loop.after.blocks.append(half)):
            scf.yield_(list(again.arguments))
        return llvm.bitcast(value.type, loop.result)

    def from_lane(self, word: ir.Value, lane: Expr | int) -> ir.Value:
        return self._shuffle(word, lane, nvvm.ShflKind.idx)

    def pick_bytes(self, low: Expr, high: Expr, picks: Sequence[Expr | int]) -> Expr:
        selector = value_of(sum(x << 4 * i for i, x in enumerate(picks)))
        return Expr(intrinsic("llvm.nvvm.prmt", types.i32(), low.value, high.value, selector))

    def masked(self, word: Expr, mask: int, flips: int) -> Expr:
        """Given two instructions, ptxas joins them and then loads a constant anew for each."""
        operands = [word.value, value_of(mask), value_of(flips)]
        text = "lop3.b32 $0, $1, $2, $3, 0x6a;"
        return Expr(llvm.InlineAsmOp(types.i32(), operands, text, "=r,r,r,r").result)

    def widen_fp8(self, name: str, word: ir.Value) -> Registers:
        pair = ir.VectorType.get([2], ir.F16Type.get())
        halves = self.unpack([word], types.integer(16))
        return [intrinsic(f"llvm.nvvm.{PTX_TYPES[name]}x2.to.f16x2.rn", pair, x) for x in halves]

    def narrow_fp8(self, name: str, four: Registers) -> Registers:
        narrow, half = f"llvm.nvvm.ff.to.{PTX_TYPES[name]}x2.rn", types.integer(16)
        return [intrinsic(narrow, half, four[i + 1], four[i]) for i in (0, 2)]

    def elected(self) -> Expr:
        """True in one lane of the warp, always the same one. All lanes must be here."""
        return Expr(nvvm.elect_sync(types.integer(1)))

    def join_warp(self) -> None:
        nvvm.bar_warp_sync(value_of(ALL_LANES))

    def exp2(self, x: Expr) -> Expr:
        return Expr(intrinsic(_APPROXIMATE["math.exp2"], x.type, x.value))

    def arithmetic(self, op: ir.Operation, operands: Registers) -> ir.Value | None:
        element, f32 = types.element_of(op.result.type), types.f32()
        if op.name == "arith.fptosi":
            return intrinsic("llvm.fptosi.sat", element, *operands)
        if op.name == "arith.extf" and (str(operands[0].type), element) == ("bf16", f32):
            word, start = self.place_of(operands[0])
            if (word.type.width, start) == (32, 16):  # ptxas would move it down, and up again
                return llvm.bitcast(f32, (Expr(word) & -(1 << 16)).value)
        if op.name == "arith.select" and element == f32 and _is_compound(op.operands[0]):
            # LLVM would select once for each part of the condition.
            text = "selp.f32 $0, $2, $3, $1;"
            return llvm.InlineAsmOp(f32, operands, text, "=f,b,f,f").result
        if op.name not in _APPROXIMATE:
            return None
        if element != f32:
            operands = [Expr(x).apply("arith.extf", to=f32).value for x in operands]
        if op.name == "arith.divf" and inspect.constant_of(op.operands[0]) == 1:
            result = nvvm.rcp_approx_ftz_f(f32, operands[1])
        else:
            result = intrinsic(_APPROXIMATE[op.name], f32, *operands)
        return result if element == f32 else Expr(result).apply("arith.truncf", to=element).value

    def _shuffle(self, word: ir.Value, lane: Expr | int, kind: nvvm.ShflKind) -> ir.Value:
        last = value_of(self.threads.lanes - 1)
        return nvvm.shfl_sync(word.type, value_of(ALL_LANES), word, value_of(lane), last, kind)
