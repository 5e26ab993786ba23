"""Rules for warpgroup dots, and for storing their fragments."""

import itertools

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.layout.shared_access import is_in_fragments
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.dialect.targets.matrix import WGMMA, partition_of
from tilewright.lowering.nvvm import interleave
from tilewright.lowering.nvvm.emitter import PTX_TYPES, NvvmEmitter
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Registers, Rule, assembly, join, lower_loop
from tilewright.lowering.simt.shared_memory import SharedTile

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # by the bytes in a panel's row
_ROWS = WGMMA.fragment.shape[0]
_RUN = 2  # interleaved instructions whose operands ptxas may compute together


class Descriptors:
    """Matrix descriptors for the parts of one shared operand. Version 1 is for `tcgen05`."""

    def __init__(
        self,
        emitter: NvvmEmitter,
        operand: ir.Value,
        k_axis: int,
        corner: tuple[Expr | int, ...],
        version: int = 0,
    ) -> None:
        self.tile = tile = SharedTile.of(emitter, operand)
        panels = panels_of(tile.layout, 8 * tile.element_bytes)
        assert panels is not None
        minor, width = panels
        self.transposed = int(minor != k_axis)
        row_bytes = width * tile.element_bytes
        between_panels = tile.layout.shape[1 - minor] * row_bytes if self.transposed else 16
        low = (
            emitter.within_block(tile.start + self._bytes(*corner)) >> 4 | between_panels >> 4 << 16
        )
        # Made anew for each dot: kept across a loop, descriptors would crowd out other scalars.
        self.low = Expr(assembly("mov.b32 $0, $1;", ["=r", "r"], [low.value], [low.type])[0])
        high = 8 * row_bytes >> 4 | version << 14 | _SWIZZLE_MODES[row_bytes] << 30
        self.high = value_of(high - (high >> 31 << 32))

    def at(self, row: int, column: int) -> ir.Value:
        low = self.low + (self._bytes(row, column) >> 4)
        return llvm.bitcast(types.integer(64), join([low.value, self.high]))

    def _bytes(self, row: Expr | int, column: Expr | int) -> Expr | int:
        # The unit applies the swizzle to the final address.
        return self.tile.layout.offset((row, column), swizzled=False) * self.tile.element_bytes


def _pin(registers: Registers) -> Registers:
    """Define registers anew, so that LLVM moves no use of them across a fence or a wait."""
    constraints = ["=r"] * len(registers) + [str(i) for i in range(len(registers))]
    return assembly("", constraints, registers, [x.type for x in registers])


def _use(words: Registers) -> Registers:
    """Have LLVM compute words by here, and keep them until here."""
    assembly("", ["r"] * len(words), words, [])
    return words


def _issue(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    emitter.anchor(op)
    a, b, accumulator = op.operands
    warps, split = partition_of(types.layout_of(op.result.type))
    (m, k), n = a.type.shape, b.type.shape[1] // split
    stacked, groups = warps // WGMMA.warps // split, emitter.threads.warps // WGMMA.warps
    band = _ROWS * stacked  # the rows that the warpgroups cover at once
    overwrites = inspect.constant_of(accumulator) == 0
    acc = emitter.values[accumulator] if overwrites else _pin(emitter.values[accumulator])
    first_column = emitter.group // stacked % split * n if split > 1 else 0
    right, left = Descriptors(emitter, b, 0, (0, first_column)), None
    if types.is_shared(a.type):
        place = emitter.group if stacked == groups else emitter.group % stacked
        left = Descriptors(emitter, a, 1, (place * _ROWS, 0))
    words = [] if left else emitter.pack(emitter.values[a])
    is_interleaved, uses = attributes.INTERLEAVED in op.attributes, []
    if words and not is_interleaved:
        _use(words)
    acc, bits = list(acc), types.bits_of(a.type)
    step = WGMMA.k * WGMMA.bits // bits
    is_float = types.is_float(a.type)
    factors = ".".join(PTX_TYPES[str(x.type.element_type)] for x in (a, b))
    kind = f"k{step}.{'f32' if is_float else 's32'}.{factors}"
    flags = [1, 1] * is_float + [x.transposed for x in (left, right) if x and bits == 16]
    starts = list(range(0, n, WGMMA.max_n))
    if not is_float and n % 16 and n - starts[-1] > 24:  # longer integer ones go in sixteens
        starts.append(n - 8)

    if not is_interleaved:
        nvvm.wgmma_fence_aligned()
    for depth in range(0, k, step):
        for repeat, row in enumerate(range(0, m, band)):
            start = (repeat * k + depth) // step * 4
            first = [left.at(row, depth)] if left else words[start : start + 4]
            if is_interleaved:
                uses.append(llvm.InlineAsmOp(None, first, "", "r,r,r,r", has_side_effects=True))
                nvvm.wgmma_fence_aligned()
            for column, end in itertools.pairwise([*starts, n]):
                part = slice((repeat * n + column) // 2, (repeat * n + end) // 2)
                adds = depth > 0 or not overwrites
                operands = [*first, right.at(depth, column)]
                acc[part] = _instruction(kind, acc[part], adds, operands, flags)
            if is_interleaved and len(uses) % _RUN == 0 and 4 * len(uses) < len(words):
                assembly("pmevent 0;", [], [], [])
    nvvm.wgmma_commit_group_sync_aligned()
    if is_interleaved:
        interleave.sink_into([x.operation for x in uses])
    return acc


def _instruction(
    kind: str, acc: Registers, adds: bool, operands: Registers, flags: list
) -> Registers:
    """Inline, because the NVVM op cannot take `a` from registers."""
    tied = acc if adds else []
    names = [f"${i}" for i in range(len(acc) + len(tied) + len(operands))]
    *a, b = names[-len(operands) :]
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * len(acc)}{kind} "
        f"{_braced(names[: len(acc)])}, {_braced(a)}, {b}, "
        f"{', '.join(map(str, [int(adds), *flags]))};"
    )
    kinds = ["r" if x.type == types.i32() else "l" for x in operands]
    results = ["=f" if types.is_float(x.type) else "=r" for x in acc]
    constraints = results + [str(i) for i in range(len(tied))] + kinds
    return assembly(text, constraints, tied + operands, [x.type for x in acc])


def _braced(names: list[str]) -> str:
    return names[0] if len(names) == 1 else "{" + ",".join(names) + "}"


def _wait(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    emitter.anchor(op)
    nvvm.wgmma_wait_group_sync_aligned(attributes.get(op, "pending", 0))
    acc = emitter.values[op.operands[0]]
    return _pin(acc) if inspect.users(op.result) else acc


def _hold(emitter: NvvmEmitter, op: ir.Operation) -> None:
    if not types.is_shared(op.operands[0].type):
        _use(emitter.pack(emitter.values[op.operands[0]]))


def _loop(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    is_anchored = attributes.get(op, attributes.ANCHOR) == "carried"
    state = [value_of(0)]
    for tile in ops.Loop(op).initial:
        flat, source = emitter.flatten([tile]), inspect.producer(tile)
        is_held = types.is_in_registers(tile.type)
        can_pin = is_held and flat[0].type.width == 32 and not ops.dot_issue.matches(source)
        state += _pin(flat) if is_anchored and can_pin else flat
    return lower_loop(emitter, op, state)


def _move(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    if types.is_shared(op.result.type):
        tile = SharedTile(emitter, op.result.type, Expr(attributes.get(op, "offset")))
        write_tile(emitter, op, op.operands[0], tile)
        return [tile.start.value]
    values = shared_memory.move(emitter, op)
    if attributes.get(op, attributes.ANCHOR) == "packed":
        return emitter.unpack(_use(emitter.pack(values)), values[0].type)
    return values


def write_tile(emitter: NvvmEmitter, op: ir.Operation, source: ir.Value, tile: SharedTile) -> None:
    """`stmatrix` stores 16-bit fragments, four 8x8 matrices at a time."""
    if (instruction := attributes.get(op, attributes.ACCESS)) != "stmatrix":
        return tile.write_all(source, swaps=instruction == "swapping")
    held, panels = types.layout_of(source.type), panels_of(tile.layout, 16)
    assert panels
    transposes = is_in_fragments(held.dims) != (panels[0] == 1)
    words, (warp, lane) = emitter.pack(emitter.values[source]), emitter.warp_and_lane()
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    order = nvvm.MMALayout.col if transposes else nvvm.MMALayout.row
    for first in range(0, len(words), 4):
        # Lane l gives the address of row l % 8 of matrix l // 8.
        holder, register = (lane % 8 // 2, lane % 2) if transposes else (lane % 8 * 4, 0)
        row = held.coordinates(warp, holder, lane // 8 * 2 + 2 * first + register)
        matrices = words[first : first + 4]
        nvvm.stmatrix(tile.pointer(row), matrices, order, shape, nvvm.LdStMatrixEltType.B16)


RULES: dict[str, Rule] = {
    ops.dot_issue.name: _issue,
    ops.dot_wait.name: _wait,
    ops.hold.name: _hold,
    ops.for_.name: _loop,
    ops.move.name: _move,
}
