"""Walks buffered IR and builds one thread's code, with one rule for each op.

A register tile becomes the list of values that a thread holds, a scalar a list of one, and a shared
tile a list of its byte offset in the block's shared memory.
"""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import arith, llvm, scf, vector

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import exits, scalars
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.layout import Axis, Layout
from tilewright.lowering import atomics
from tilewright.lowering.loops import loop_until

Registers = list[ir.Value]
Rule = Callable[[Any, ir.Operation], Any]

SHARED_SYMBOL = "shared_memory"
_DYNAMIC_INDEX = -(2**31)
_WORK = "arith.", "math.", ops.dot.name, ops.scaled_dot.name, ops.exponent.name


@dataclass(frozen=True)
class View:
    base: ir.Value
    sizes: list[Expr]
    strides: list[Expr | int]


class Emitter(abc.ABC):
    """What the rules share. A back end fills in the few things that differ between chips."""

    device_scope = "device"  # LLVM's name for the scope of an atomic that all blocks see
    register: str  # inline assembly's constraint for a thread's 32-bit register
    paired: tuple[str, ...] = ()  # the types that one instruction adds or multiplies two of

    def __init__(self, function: ir.Operation, rules: Mapping[str, Rule]) -> None:
        self.function = function
        self.target = inspect.target_of(function)
        self.threads = inspect.threads_of(function)
        self.divisors = scalars.divisors(function)
        self.has_dots = any(ops.is_dot(x) or ops.is_issue(x) for x in inspect.walk(function))
        self.values: dict[ir.Value, Any] = {}
        self._rules = rules
        self._shared = llvm.mlir_addressof(llvm.PointerType.get(3), SHARED_SYMBOL)
        self._words: dict[tuple[ir.Value, ...], ir.Value] = {}
        self._places: dict[ir.Value, tuple[ir.Value, int]] = {}

    @abc.abstractmethod
    def thread(self) -> Expr:
        """The index in the block, read afresh so that addresses are not kept across loops."""

    @abc.abstractmethod
    def pair(self, word: ir.Value, mask: int) -> Registers:
        """In either order, this lane's i32 and that of the lane whose index differs by `mask`."""

    @abc.abstractmethod
    def from_lane(self, word: ir.Value, lane: Expr | int) -> ir.Value:
        """That lane's i32."""

    @abc.abstractmethod
    def arithmetic(self, op: ir.Operation, operands: Registers) -> ir.Value | None:
        """The chip's own form of an elementwise op, where the upstream op will not do."""

    @abc.abstractmethod
    def exp2(self, x: Expr) -> Expr: ...

    @abc.abstractmethod
    def pick_bytes(self, low: Expr, high: Expr, picks: Sequence[Expr | int]) -> Expr:
        """Four bytes, lowest first, by their numbers: 0 to 3 in `low`, and 4 to 7 in `high`."""

    @abc.abstractmethod
    def widen_fp8(self, name: str, word: ir.Value) -> Registers:
        """Four values of the target's own flavour, as two vectors of two wider floats."""

    @abc.abstractmethod
    def narrow_fp8(self, name: str, four: Registers) -> Registers:
        """Four f32 values, saturated, in one i32 or two i16."""

    def uniform(self, word: ir.Value) -> ir.Value:
        """An i32 that all lanes agree on, in a form that tells the back end so."""
        return self.from_lane(word, 0)

    def rarely(self, condition: Expr) -> Expr:
        """The condition of a branch that is seldom needed, and that any thread may safely take."""
        return condition

    def widen_fp8_to(self, element: ir.Type, name: str, word: ir.Value) -> Registers:
        """As `widen_fp8`, but in this type if the chip has a short way to it."""
        return self.widen_fp8(name, word)

    def update(self, kind: str, pointer: ir.Value, value: ir.Value, compared: ir.Value) -> ir.Value:
        """An atomic that all blocks see. Gives the old value."""
        return atomics.update(kind, pointer, value, compared, self.device_scope)

    def fence(self, releases: bool) -> None:
        """For all blocks: it releases before an atomic, or acquires after one."""
        atomics.fence(releases, self.device_scope)

    def masked(self, word: Expr, mask: int, flips: int) -> Expr:
        return word & mask ^ flips

    def shared(self, offset: Expr | int) -> ir.Value:
        """A pointer to a byte of shared memory."""
        return advance(self._shared, offset, types.integer(8))

    def narrow_pair(self, op: ir.Operation, pair: Registers) -> ir.Value:
        """Two elements of an `arith.truncf`, as one i32."""
        halves = ir.VectorType.get([2], types.element_of(op.result.type))
        return llvm.bitcast(types.i32(), arith.truncf(halves, join(pair)))

    def read_global(
        self, run: ir.Type, pointer: ir.Value, alignment: int, inside: Expr
    ) -> ir.Value:
        """Zeros unless it is `inside` its array."""
        zeros = [llvm.mlir_zero(run)]
        return either(inside, lambda: [llvm.load(run, pointer, alignment=alignment)], zeros)[0]

    def write_global(self, run: ir.Value, pointer: ir.Value, size: int, inside: Expr) -> None:
        with when(inside):
            llvm.store(run, pointer, alignment=size)

    def add_global(self, values: Registers, pointer: ir.Value, inside: Expr) -> None:
        """Atomically, element by element. Only a chip that adds vectors is given several."""
        (value,) = values
        with when(inside):
            self.update("add", pointer, value, value)

    def write_shared(self, run: ir.Value, pointer: ir.Value, alignment: int) -> None:
        llvm.store(run, pointer, alignment=alignment)

    def read_shared(self, run: ir.Type, pointer: ir.Value, alignment: int) -> ir.Value:
        return llvm.load(run, pointer, alignment=alignment)

    def read_transposed(self, pointer: ir.Value, element: ir.Type) -> Registers:
        """For a target with transposing reads."""
        raise NotImplementedError

    def emit(self, block: ir.Block) -> Registers:
        """Lower a block's ops; gives what it yields, in the form that loops carry."""
        *body, end = inspect.children(block)
        self.emit_ops(body)
        return self.flatten(list(end.operands))

    def emit_ops(self, body: Sequence[ir.Operation]) -> None:
        for op in body:
            with op.location:
                results = self._rules[op.name](self, op)
            if op.results:
                self.values.update(zip(op.results, results if _is_multiple(op) else [results]))

    def anchor(self, op: ir.Operation) -> None:
        """If the op asks for it, use the tiles computed since the last op of its kind, so that LLVM
        cannot sink that work past it."""
        if attributes.get(op, attributes.ANCHOR) != "work":
            return
        block = inspect.children(op.block)
        before = reversed(block[: block.index(op)])
        stretch = list(itertools.takewhile(lambda x: x.name != op.name and not x.regions, before))
        members = set(stretch)
        made = [x.result for x in stretch if x.name.startswith(_WORK)]
        if ops.phase.matches(op):  # a tile may cross it in halves
            made += [x.result for x in stretch if ops.slice_.matches(x) and x.operands[0] in made]
        for tile in made:
            if types.is_tile(tile.type) and not members.issuperset(inspect.users(tile)):
                for value in dict.fromkeys(self.flatten([tile])):
                    if types.bits_of(value.type) == 32:  # the others have no whole register
                        assembly("", [self.register], [value], [])

    def scalar(self, value: ir.Value) -> Expr:
        return Expr(self.values[value][0])

    def warp_and_lane(self) -> tuple[Expr, Expr]:
        thread = self.thread()
        return thread // self.threads.lanes, thread % self.threads.lanes

    def coordinates(self, layout: Layout, registers: Sequence[int]) -> list[list[Expr]]:
        """The element in each of these registers. Equal coordinates are one value."""
        corner = [Expr(x) for x in layout.coordinates(*self.warp_and_lane(), 0)]
        steps = [layout.coordinates(0, 0, register) for register in registers]
        along = [
            {n: x + n for n in sorted({step[d] for step in steps})} for d, x in enumerate(corner)
        ]
        return [[along[d][n] for d, n in enumerate(step)] for step in steps]

    def is_first_holder(self, layout: Layout, warps: int | None = None) -> Expr:
        """Of the threads that hold the same elements, whether this is the one that writes them.
        They are the math role's, or else a group of so many `warps`."""
        conditions, (warp, lane) = [], self.warp_and_lane()
        for axis, index in zip((Axis.WARP, Axis.LANE), (warp % warps if warps else warp, lane)):
            used = sum(index // d.stride % d.size * d.stride for d in layout.digits(axis))
            count = (warps or self.threads.warps) if axis == Axis.WARP else self.threads.lanes
            conditions.append(index.equals(index if layout.count(axis) == count else used))
        return conditions[0] & conditions[1]

    def pack(self, narrow: Registers) -> Registers:
        """Values of 16 or 8 bits, two or four to an i32."""
        count = 32 // narrow[0].type.width
        return [self._as_integer(narrow[i : i + count]) for i in range(0, len(narrow), count)]

    def _as_integer(self, run: Registers) -> ir.Value:
        """The one that they were unpacked from, if any. LLVM joins bytes best by plain shifts."""
        integer = types.integer(len(run) * run[0].type.width)
        if (known := self._words.get(tuple(run))) is not None:
            return known
        if len(run) < 4:
            return llvm.bitcast(integer, join(run))
        pairs = (run[:2], run[2:])
        parts = [y for x in pairs for y in ([self._words[*x]] if (*x,) in self._words else x)]
        if len(parts) == 2:  # ptxas can then have both conversions write one register
            return llvm.bitcast(integer, join(parts))
        if all(self.place_of(x)[0].type == integer for x in run):
            return self._gather_bytes(list(map(self.place_of, run))).value
        word, shift = Expr(0), 0
        for part in parts:
            word |= Expr(part).apply("arith.extui", to=integer) << shift
            shift += part.type.width
        return word.value

    def _gather_bytes(self, places: list[tuple[ir.Value, int]]) -> Expr:
        """A word from four bytes of others. One permute reaches two of them."""
        words = list(dict.fromkeys(word for word, _ in places))
        if len(words) > 2:
            low, high = (self._gather_bytes(2 * half) for half in (places[:2], places[2:]))
            return self.pick_bytes(low, high, (0, 1, 4, 5))
        picks = [4 * words.index(word) + start // 8 for word, start in places]
        return self.pick_bytes(Expr(words[0]), Expr(words[-1]), picks)

    def unpack(self, words: Registers, element: ir.Type) -> Registers:
        narrow = []
        for word in words:
            count = word.type.width // element.width
            run = split(llvm.bitcast(ir.VectorType.get([count], element), word))
            self._words[tuple(run)] = word
            self._places.update((x, (word, i * element.width)) for i, x in enumerate(run))
            narrow += run
        return narrow

    def place_of(self, value: ir.Value) -> tuple[ir.Value, int]:
        """The integer that a value was unpacked from, or else itself; and its first bit there."""
        return self._places.get(value, (value, 0))

    def fuse(self, values: Registers) -> ir.Value:
        """One value for a run of neighbours, to be written to memory. Narrow ones go as words."""
        if _fill_words(values[0].type, len(values)):
            return join(self.pack(values))
        return (
            self._as_integer(values) if _is_byte_pair(values[0].type, len(values)) else join(values)
        )

    def scatter(self, run: ir.Value, element: ir.Type) -> Registers:
        """The reverse of `fuse`."""
        in_words = types.element_of(run.type) != element
        return self.unpack(split(run), element) if in_words else split(run)

    def carried_types(self, type_: ir.Type) -> list[ir.Type]:
        if types.is_addressed(type_):
            return [types.i32()]
        width = _carried_width(type_)
        return [run_type(register_type(type_), width)] * (types.layout_of(type_).registers // width)

    def flatten(self, values: Sequence[ir.Value]) -> Registers:
        held = [(self.values[x], _carried_width(x.type)) for x in values]
        return [self.fuse(x[i : i + width]) for x, width in held for i in range(0, len(x), width)]

    def unflatten(self, models: Sequence[ir.Value], flat: Sequence[ir.Value]) -> list[Registers]:
        rest, groups = iter(flat), []
        for model in models:
            runs = [next(rest) for _ in self.carried_types(model.type)]
            if not types.is_addressed(model.type):
                runs = [x for run in runs for x in self.scatter(run, register_type(model.type))]
            groups.append(runs)
        return groups


def _carried_width(type_: ir.Type) -> int:
    """LLVM would give each narrow value a register of its own across a branch."""
    if not types.is_tile(type_) or types.is_addressed(type_):
        return 1
    element = register_type(type_)
    return 32 // element.width if _fill_words(element, types.layout_of(type_).registers) else 1


def _fill_words(element: ir.Type, count: int) -> bool:
    return element.width in (8, 16) and element.width * count % 32 == 0


def _is_byte_pair(element: ir.Type, count: int) -> bool:
    return element.width == 8 and count == 2


def register_type(type_: ir.Type) -> ir.Type:
    """The type of an element in LLVM, which has no fp8."""
    return types.integer(8) if types.is_fp8(type_) else types.element_of(type_)


def _is_multiple(op: ir.Operation) -> bool:
    return bool(op.regions) or len(op.results) > 1


def join(values: Sequence[ir.Value]) -> ir.Value:
    """One value for a run of neighbours: a vector, unless there is only one."""
    if len(values) == 1:
        return values[0]
    return vector.from_elements(ir.VectorType.get([len(values)], values[0].type), list(values))


def split(value: ir.Value) -> Registers:
    if not isinstance(value.type, ir.VectorType):
        return [value]
    return list(vector.ToElementsOp(value).results)


def run_type(element: ir.Type, width: int) -> ir.Type:
    """The type that `Emitter.fuse` gives."""
    if _is_byte_pair(element, width):
        return types.integer(16)
    if _fill_words(element, width):
        element, width = types.i32(), width * element.width // 32
    return element if width == 1 else ir.VectorType.get([width], element)


def advance(pointer: ir.Value, count: Expr | int, element: ir.Type) -> ir.Value:
    index = [value_of(count)]
    return llvm.getelementptr(pointer.type, pointer, index, [_DYNAMIC_INDEX], element, None)


def assembly(
    text: str, constraints: Sequence[str], inputs: Registers, results: Sequence
) -> Registers:
    """One inline instruction, which LLVM neither moves nor removes."""
    packed = llvm.StructType.get_literal(results) if len(results) > 1 else next(iter(results), None)
    op = llvm.InlineAsmOp(packed, inputs, text, ",".join(constraints), has_side_effects=True)
    if len(results) <= 1:
        return list(op.results)
    return [llvm.extractvalue(type_, op.result, [i]) for i, type_ in enumerate(results)]


def intrinsic(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(result, name, list(operands), [], [])


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition.value).then_block):
        yield
        scf.yield_([])


def either(condition: Expr, then: Callable[[], Registers], otherwise: Registers) -> Registers:
    """The values of `then`, which runs only if the condition holds."""
    branch = scf.IfOp(condition.value, [x.type for x in otherwise], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_(then())
    with ir.InsertionPoint(branch.else_block):
        scf.yield_(otherwise)
    return list(branch.results)


def rolled_loop(bounds: Sequence[Expr | int], initial: Sequence[ir.Value] = ()) -> scf.ForOp:
    """A loop that neither LLVM nor the assembler may unroll."""
    loop = scf.ForOp(*map(value_of, bounds), list(initial))
    annotation = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    loop.attributes["llvm.loop_annotation"] = annotation
    return loop


def lower_loop(
    emitter: Emitter, op: ir.Operation, state: Registers | None = None
) -> list[Registers]:
    """`state` resumes it: the counter's distance from its start, then the carried values."""
    body = inspect.body(op)
    lower, upper, step = map(emitter.scalar, ops.Loop(op).bounds)
    # An unsigned distance from the start has room for the step past an end near 2^31.
    distance, *carried = state or [0, *emitter.flatten(ops.Loop(op).initial)]
    bounds = Expr(distance), upper.maximum(lower) - lower, step

    def iteration(distance: ir.Value, *carried: ir.Value) -> Registers:
        arguments, flat = list(body.arguments), [(lower + distance).value, *carried]
        emitter.values.update(zip(arguments, emitter.unflatten(arguments, flat)))
        return emitter.emit(body)

    if stop := exits.stop_of(op):
        results = loop_until(
            bounds, carried, iteration, lambda: emitter.values[stop.operands[0]][0]
        )
        return emitter.unflatten(list(op.results), results)
    loop = rolled_loop(bounds, carried)
    loop.attributes["unsignedCmp"] = ir.UnitAttr.get()
    with ir.InsertionPoint(loop.body):
        scf.yield_(iteration(*loop.body.arguments))
    return emitter.unflatten(list(op.results), loop.results)


def lower_branch(emitter: Emitter, op: ir.Operation) -> list[Registers]:
    blocks = inspect.blocks(op)
    flat = [type_ for result in op.results for type_ in emitter.carried_types(result.type)]
    branch = scf.IfOp(emitter.scalar(op.operands[0]).value, flat, has_else=len(blocks) > 1)
    for block, lowered in zip(blocks, inspect.blocks(branch)):
        with ir.InsertionPoint(lowered):
            scf.yield_(emitter.emit(block))
    return emitter.unflatten(list(op.results), branch.results)
