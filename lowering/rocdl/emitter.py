"""What lowering for AMD chips adds to the shared emitter."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from mlir import ir
from mlir.dialects import llvm, rocdl

from tilewright.dialect import attributes, formats, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices
from tilewright.dialect.expr import Expr, constant, value_of
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.lowering.simt import entry
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    advance,
    assembly,
    intrinsic,
    run_type,
    split,
)

# Good to one unit in the last place, with denormal numbers taken as zero.
_HARDWARE = {
    "math.exp2": "llvm.amdgcn.exp2",
    "math.log2": "llvm.amdgcn.log",
    "math.sqrt": "llvm.amdgcn.sqrt",
}
_QUIETING = {"math.exp2", "math.fma", "arith.addf", "arith.subf", "arith.mulf", "arith.divf"}
_DOMAIN = '#llvm.alias_scope_domain<id = "shared memory">'
ANY_LOADS, _ANY_SHARED = 63, 15  # the counters' largest values
ARITHMETIC = 0x40F  # lets the instructions that touch no memory cross a `sched_barrier`
_FLAGS = 0x00027000  # of a buffer: raw 32-bit data
_ZEROS = "tilewright.zeros"


def wait(loads: int = ANY_LOADS, shared: int = _ANY_SHARED) -> None:
    """Until at most so many instructions of each kind are unfinished; the defaults never wait."""
    rocdl.s_waitcnt(loads & 15 | loads >> 4 << 14 | 7 << 4 | shared << 8)


def resource(base: ir.Value, reach: Expr) -> ir.Value:
    """A buffer of so many bytes. Loads past its end give zeros, and stores are dropped."""
    no_stride, size = (
        constant(0, types.integer(16)),
        reach.apply("arith.extui", to=types.integer(64)),
    )
    return rocdl.make_buffer_rsrc(
        llvm.PointerType.get(8), base, no_stride, size.value, value_of(_FLAGS)
    )


def as_words(size: int) -> ir.Type:
    """LLVM selects buffer instructions for only a few types, and aborts on the rest."""
    return run_type(types.i32(), size // 4) if size >= 4 else types.integer(8 * size)


def declare_zeros() -> None:
    """As many as the widest load takes."""
    size, linkage = WIDEST // 8, ir.Attribute.parse("#llvm.linkage<internal>")
    zeros = ir.StringAttr.get("\0" * size)
    llvm.mlir_global(
        entry.byte_array(size),
        _ZEROS,
        linkage,
        constant=True,
        value=zeros,
        addr_space=1,
        alignment=size,
    )


def _scope(name: str) -> ir.Attribute:
    return ir.ArrayAttr.get(
        [ir.Attribute.parse(f'#llvm.alias_scope<id = "{name}", domain = {_DOMAIN}>')]
    )


def fp8_kind(name: str) -> str:
    return "fp8" if formats.FP8[name].exponent_bits == 4 else "bf8"


class RocdlEmitter(Emitter):
    """Make it at the start of the kernel, where it reads the registers that never change."""

    device_scope = "agent"
    register = "v"
    paired: tuple[str, ...] = ("f32", "f16")

    def __init__(self, function: ir.Operation, rules: Mapping[str, Rule], blocks: Expr) -> None:
        super().__init__(function, rules)
        self.blocks = blocks
        self.loop_thread: Expr | None = None  # within a loop, whose addresses are worth keeping
        self.taken: set[ir.Operation] = set()  # branches and loads whose checks are known to pass
        self.near: set[ir.Operation] = set()  # gathers whose arrays 32-bit offsets reach
        self.remainder: ir.Operation | None = None  # a loop of copies, left with its last step
        self.interleaves: list[ir.Operation] = []  # by the numbers of their marks
        # Of the gathers in a loop: what LLVM would not hoist, since lanes exchange it.
        self.fixed_lines: dict[ir.Operation, list[tuple[Expr, Expr]]] = {}
        self.stride_limits: dict[tuple[int, int], int] = {}
        self._gathers = any(map(indices.is_gathered, inspect.walk(function)))
        self._thread = rocdl.workitem_id_x(types.i32())
        self.warp = Expr(rocdl.readfirstlane(types.i32(), self._thread)) // self.threads.lanes
        # Told that threads' accesses and async copies are unrelated, LLVM leaves their order to
        # our waits, and does not put vmcnt(0) before every access.
        self.copies = _scope("copies")
        self._reads = {"alias_scopes": _scope("reads"), "noalias_scopes": self.copies}

    def thread(self) -> Expr:
        if self.loop_thread is not None:
            return self.loop_thread
        warps, lanes = self.threads.warps, self.threads.lanes
        if warps <= self.target.group_warps:
            (opaque,) = assembly("", ["=v", "0"], [self._thread], [types.i32()])
            return Expr(opaque) % (warps * lanes)
        # A larger block has no register to keep it in, so each lane counts those below it.
        (lane,) = assembly("", ["=v", "0"], [value_of(0)], [types.i32()])
        for half in ("lo", "hi"):
            lane = intrinsic(f"llvm.amdgcn.mbcnt.{half}", lane.type, value_of(-1), lane)
        return self.warp % warps * lanes | Expr(lane) % lanes

    def emit_ops(self, body: Sequence[ir.Operation]) -> None:
        """Each step of a program reads its views anew: together they overflow the registers."""
        for op in body:
            in_program = any(attributes.get(x, attributes.PROGRAMS) for x in inspect.ancestors(op))
            is_seldom = op.parent == self.remainder or not inspect.repeats(op)
            if in_program and op.name != "scf.if" and is_seldom:
                for view in (x for x in rewrite.inputs(op) if types.is_view(x.type)):
                    words = self._words_of(view, apart=attributes.STEADY in op.attributes)
                    self.values[view] = entry.read_argument(view.type, words)
            with self._fresh_rows(op):
                super().emit_ops([op])
            for tile, stride in zip(op.results, attributes.get(op, attributes.PINNED, ())):
                for value in self.values[tile][::stride] if stride else ():
                    assembly("", ["v"], [value], [])

    @contextlib.contextmanager
    def pairing(self, elements: tuple[str, ...]) -> Iterator[None]:
        """For a while, only these types are added and multiplied two at a time."""
        kept, self.paired = self.paired, elements
        yield
        self.paired = kept

    @contextlib.contextmanager
    def _fresh_rows(self, op: ir.Operation) -> Iterator[None]:
        """As with `thread`, a row gather outside a steady loop finds its addresses anew. Shared
        with one after the loop, they would hold two registers a row throughout it."""
        is_gather = (
            op.name in (ops.load.name, ops.copy_in.name) and ops.gathered_axis(op) is not None
        )
        lists = indices.row_offsets(op) if is_gather and self.loop_thread is None else []
        kept = {x: self.values[x] for x in lists if not ops.broadcast.matches(inspect.producer(x))}
        for tile, rows in kept.items():
            self.values[tile] = [assembly("", ["=v", "0"], [x], [x.type])[0] for x in rows]
        yield
        self.values.update(kept)

    def _words_of(self, argument: ir.Value, apart: bool) -> Iterator[ir.Value]:
        """Unless they are `apart`, LLVM loads them together, and spills and reloads them so."""
        segment = intrinsic("llvm.amdgcn.kernarg.segment.ptr", llvm.PointerType.get(4))
        word, earlier = types.integer(64), list(argument.owner.arguments)[: argument.arg_number]
        for index in itertools.count(first := len(entry.words_of(earlier))):
            if apart or index == first:
                (segment,) = assembly("", ["=s", "0"], [segment], [segment.type])
            yield llvm.load(word, advance(segment, index, word), alignment=8, invariant=True)

    def pair(self, word: ir.Value, mask: int) -> Registers:
        if mask == self.threads.lanes // 2 and self.target.swaps_halves:
            both = llvm.StructType.get_literal([word.type] * 2)
            halves = rocdl.permlane32_swap(both, word, word, False, False)
            return [llvm.extractvalue(word.type, halves, [i]) for i in range(2)]
        return [word, self.from_lane(word, self.thread() % self.threads.lanes ^ mask)]

    def from_lane(self, word: ir.Value, lane: Expr | int) -> ir.Value:
        return rocdl.ds_bpermute(word.type, (Expr(lane) * 4).value, word)

    def uniform(self, word: ir.Value) -> ir.Value:
        return rocdl.readfirstlane(word.type, word)

    def rarely(self, condition: Expr) -> Expr:
        """The whole wave takes it, so it needs no lane mask, and its code goes out of line."""
        lanes = Expr(rocdl.ballot(types.integer(64), condition.value))
        never = condition.like(0).value
        return Expr(intrinsic("llvm.expect", condition.type, lanes.differs(0).value, never))

    def fence(self, releases: bool) -> None:
        """LLVM 22.1 can drop the wait for the cache's write-back (llvm-project 178316)."""
        super().fence(releases)
        wait(loads=0)

    def pin_gathers(self) -> None:
        """LLVM moves no load past this point, which becomes no instruction."""
        if self._gathers:
            assembly("", ["~{memory}"], [], [])

    def or_zeros(self, pointer: ir.Value, inside: Expr) -> ir.Value:
        """What is out of range is read from a block of zeros, so no load needs a branch."""
        return llvm.select(inside.value, pointer, llvm.mlir_addressof(pointer.type, _ZEROS))

    def read_global(
        self, run: ir.Type, pointer: ir.Value, alignment: int, inside: Expr
    ) -> ir.Value:
        return llvm.load(run, self.or_zeros(pointer, inside), alignment=alignment)

    def write_shared(self, run: ir.Value, pointer: ir.Value, alignment: int) -> None:
        llvm.store(run, pointer, alignment=alignment, **self._reads)

    def read_shared(self, run: ir.Type, pointer: ir.Value, alignment: int) -> ir.Value:
        return llvm.load(run, pointer, alignment=alignment, **self._reads)

    def read_transposed(self, pointer: ir.Value, element: ir.Type) -> Registers:
        halves = rocdl.ds_read_tr16_b64_(
            ir.VectorType.get([4], types.integer(16)), pointer, **self._reads
        )
        return self.unpack(
            split(llvm.bitcast(ir.VectorType.get([2], types.i32()), halves)), element
        )

    def narrow_pair(self, op: ir.Operation, pair: Registers) -> ir.Value:
        """Where the chip cannot round to bf16, LLVM's way tests for NaN. Arithmetic gives only
        quiet ones, which need just a clamp so that rounding does not carry out of them."""
        source = inspect.producer(op.operands[0])
        is_quiet = source is not None and source.name in _QUIETING
        if (
            self.target.rounds_to_bf16
            or str(types.element_of(op.result.type)) != "bf16"
            or not is_quiet
        ):
            return super().narrow_pair(op, pair)
        clamped = [Expr(llvm.bitcast(types.i32(), x)) for x in pair]
        if source is not None and source.name == "math.exp2":  # only a NaN has its sign set
            clamped = [x.apply("arith.minui", 0x7FFF0000) for x in clamped]
        else:
            clamped = [x.minimum(0x7FFF0000).apply("arith.minui", -0x10000) for x in clamped]
        low, high = (x + (x >> 16 & 1) + 0x7FFF for x in clamped)
        return self.pick_bytes(low, high, (2, 3, 6, 7)).value

    def pick_bytes(self, low: Expr, high: Expr, picks: Sequence[Expr | int]) -> Expr:
        selector = value_of(sum(x << 8 * i for i, x in enumerate(picks)))
        return Expr(intrinsic("llvm.amdgcn.perm", types.i32(), high.value, low.value, selector))

    def widen_fp8(self, name: str, word: ir.Value) -> Registers:
        widen, pair = (
            f"llvm.amdgcn.cvt.pk.f32.{fp8_kind(name)}",
            ir.VectorType.get([2], types.f32()),
        )
        return [intrinsic(widen, pair, word, constant(half, types.integer(1))) for half in (0, 1)]

    def widen_fp8_to(self, element: ir.Type, name: str, word: ir.Value) -> Registers:
        """An fp8 value is exact in 16 bits, so nothing needs rounding."""
        if element == types.f32():
            return self.widen_fp8(name, word)
        pair = ir.VectorType.get([2], element)
        if self.target.converts_mx:
            widen = f"llvm.amdgcn.cvt.scalef32.pk.{element}.{fp8_kind(name)}"
            halves = (constant(half, types.integer(1)) for half in (0, 1))
            return [intrinsic(widen, pair, word, constant(1.0, types.f32()), x) for x in halves]
        floats = [split(x) for x in self.widen_fp8(name, word)]
        if str(element) == "f16":
            return [intrinsic("llvm.amdgcn.cvt.pkrtz", pair, *two) for two in floats]
        words = ([Expr(x).apply("arith.bitcast", to=word.type) for x in two] for two in floats)
        return [llvm.bitcast(pair, self.pick_bytes(a, b, (2, 3, 6, 7)).value) for a, b in words]

    def narrow_fp8(self, name: str, four: Registers) -> Registers:
        narrow, most = f"llvm.amdgcn.cvt.pk.{fp8_kind(name)}.f32", formats.FP8[name].largest
        clamped = [x.differs(x).select(x, x.maximum(-most).minimum(most)) for x in map(Expr, four)]
        word = value_of(0)
        for half in (0, 1):
            pair = (x.value for x in clamped[2 * half : 2 * half + 2])
            word = intrinsic(narrow, word.type, *pair, word, constant(half, types.integer(1)))
        return [word]

    def exp2(self, x: Expr) -> Expr:
        return Expr(intrinsic(_HARDWARE["math.exp2"], x.type, x.value))

    def arithmetic(self, op: ir.Operation, operands: Registers) -> ir.Value | None:
        element = types.element_of(op.result.type)
        if op.name == "arith.fptosi":
            return intrinsic("llvm.fptosi.sat", element, *operands)
        if element != types.f32():
            return None
        if op.name == "arith.divf" and inspect.constant_of(op.operands[0]) == 1:
            return rocdl.rcp(element, operands[1])
        return intrinsic(_HARDWARE[op.name], element, *operands) if op.name in _HARDWARE else None
