"""Rules for one warp's dots, by `mma.sync`."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, formats, ops, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.targets.matrix import MMA_M8N8K4
from tilewright.lowering.nvvm.emitter import PTX_TYPES, NvvmEmitter
from tilewright.lowering.simt import register_tiles, shared_memory
from tilewright.lowering.simt.emitter import Registers, Rule, assembly

_HELD = 4  # accumulator registers of one thread in one instruction
# By the blocks in one instruction: its kind, and the type of its scales.
_SCALED = {1: ("mxf8f6f4", "ue8m0"), 2: ("mxf4", "ue8m0"), 4: ("mxf4nvf4", "ue4m3")}


def _values_by_line(emitter: NvvmEmitter, operand: ir.Value, along_k: int) -> list[Registers]:
    """What a thread holds of each of its rows or columns, in the order of K."""
    lines = defaultdict(list)
    for element, value in sorted(
        zip(register_tiles.held(operand.type), emitter.values[operand]), key=operator.itemgetter(0)
    ):
        lines[element[1 - along_k]].append(value)
    return list(lines.values())


def _lines(emitter: NvvmEmitter, operand: ir.Value, along_k: int) -> list[Registers]:
    """As `_values_by_line`, packed into 32-bit words."""
    lines = _values_by_line(emitter, operand, along_k)
    if types.bits_of(operand.type) == 32:
        return [[llvm.bitcast(types.i32(), x) for x in line] for line in lines]
    return [emitter.pack(line) for line in lines]


def _dot(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    instruction = emitter.target.instruction(attributes.get(op, "instruction"))
    if instruction is None:
        return shared_memory.dot(emitter, op)
    emitter.anchor(op)
    a, b, accumulator = op.operands
    rows, columns = _lines(emitter, a, 1), _lines(emitter, b, 0)
    if instruction == MMA_M8N8K4:
        return _by_quad_pairs(rows, columns, list(emitter.values[accumulator]))
    words = instruction.k * instruction.bits // (32 * instruction.k_lanes)
    element, other = (PTX_TYPES[str(x.type.element_type)] for x in (a, b))
    total = "s32" if element == "s8" else "f32"
    # The shortest integer one is in halves of eight rows, which is all that Turing has.
    halves = 2 if element == "s8" and words == 1 else 1
    shape = f"m{16 // halves}n8k{instruction.k}"
    name = f"mma.sync.aligned.{shape}.row.col.{total}.{element}.{other}.{total}"
    acc = list(emitter.values[accumulator])
    steps = range(0, len(columns[0]), words)
    for k, column, row in itertools.product(steps, range(len(columns)), range(0, len(rows), 2)):
        first = (row // 2 * len(columns) + column) * _HELD
        left = [rows[row + half][k + word] for word in range(words) for half in (0, 1)]
        right, size = columns[column][k : k + words], _HELD // halves
        for half in range(halves):
            part = slice(first + half * size, first + (half + 1) * size)
            acc[part] = _instruction(name, left[half::halves], right, acc[part])
    return acc


def _by_quad_pairs(rows: list[Registers], columns: list[Registers], acc: Registers) -> Registers:
    name, size = "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32", MMA_M8N8K4.fragment.registers
    for k in range(0, len(rows[0]), 2):
        for number, (row, column) in enumerate(itertools.product(rows, columns)):
            part = slice(number * size, (number + 1) * size)
            acc[part] = _instruction(name, row[k : k + 2], column[k : k + 2], acc[part])
    return acc


def _scaled_dot(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    instruction = emitter.target.instruction(attributes.get(op, "instruction"))
    assert instruction is not None
    a, b, accumulator, *scales = op.operands
    names = [x for x in ops.formats_of(op) if x]
    blocks = instruction.k // formats.block_of(names[0])
    rows, columns = (
        _lines(emitter, x, 1) if blocks > 1 else _codes(emitter, x, formats.MX[name].bits)
        for x, name in zip((a, b), names)
    )
    of_rows, of_columns = (_values_by_line(emitter, x, 1) for x in scales)
    family, scale = _SCALED[blocks]
    kind = f"{family}.block_scale.scale_vec::{blocks}X"
    elements = ".".join(PTX_TYPES[x] for x in names)
    name = f"mma.sync.aligned.m16n8k{instruction.k}.row.col.kind::{kind}.f32.{elements}.f32.{scale}"
    acc = list(emitter.values[accumulator])
    counts = len(columns[0]) // 2, len(columns), len(of_rows)
    for step, column, row in itertools.product(*map(range, counts)):
        first = (row * len(columns) + column) * _HELD
        own = slice(step * blocks, (step + 1) * blocks)
        left = [rows[2 * row + half][2 * step + word] for word in (0, 1) for half in (0, 1)]
        right, part = columns[column][2 * step : 2 * step + 2], slice(first, first + _HELD)
        factors = [_in_a_word(emitter, x[own]) for x in (of_rows[row], of_columns[column])]
        acc[part] = _instruction(name, left, right, acc[part], factors)
    return acc


def _codes(emitter: NvvmEmitter, operand: ir.Value, bits: int) -> list[Registers]:
    """As `_lines`, with a byte for each code. One of four bits goes in the middle."""
    if bits == 8:
        return _lines(emitter, operand, 1)

    def of_four(three: Registers) -> list[Expr]:
        packed = Expr(emitter.pack([*three, three[-1]])[0])
        return [functools.reduce(operator.or_, (packed << 2 * i & 63 << 8 * i for i in range(4)))]

    def of_eight(four: Registers) -> list[Expr]:
        packed = Expr(emitter.pack(four)[0])
        even, odd = packed << 2 & 0x3C3C3C3C, packed >> 2 & 0x3C3C3C3C
        return [emitter.pick_bytes(even, odd, [i, i + 4, i + 1, i + 5]) for i in (0, 2)]

    size, spread = (3, of_four) if bits == 6 else (4, of_eight)
    return [
        [word.value for i in range(0, len(line), size) for word in spread(line[i : i + size])]
        for line in _values_by_line(emitter, operand, 1)
    ]


def _in_a_word(emitter: NvvmEmitter, scales: Registers) -> tuple[ir.Value, int]:
    """A word that has these bytes side by side, and the first one's number."""
    word, bit = emitter.place_of(scales[0])
    are_in_place = all(emitter.place_of(x) == (word, bit + 8 * i) for i, x in enumerate(scales))
    if are_in_place and word.type == types.i32() and bit // 8 % len(scales) == 0:
        return word, bit // 8
    return emitter.pack(scales * (4 // len(scales)))[0], 0


def _instruction(
    name: str, a: Registers, b: Registers, acc: Registers, scales: Sequence[tuple] = ()
) -> Registers:
    numbers = itertools.count()
    lists = ["{" + ",".join(f"${next(numbers)}" for _ in x) + "}" for x in (acc, a, b, acc)]
    lists += [f"${next(numbers)}, {{{byte}, 0}}" for _, byte in scales]
    kind = "f" if types.is_float(acc[0].type) else "r"
    kinds = [f"={kind}"] * len(acc) + ["r"] * len(a + b) + [kind] * len(acc) + ["r"] * len(scales)
    inputs = a + b + acc + [word for word, _ in scales]
    return assembly(f"{name} {', '.join(lists)};", kinds, inputs, [x.type for x in acc])


RULES: dict[str, Rule] = {ops.dot.name: _dot, ops.scaled_dot.name: _scaled_dot}
