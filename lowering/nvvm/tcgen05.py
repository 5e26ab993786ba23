"""Rules for dots in tensor memory. A warpgroup's threads meet, and then one of them issues."""

import itertools

from mlir import ir

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.targets.matrix import partition_of
from tilewright.lowering.nvvm.descriptors import Descriptors
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.nvvm.tensor_memory import TensorMemory
from tilewright.lowering.simt.emitter import Registers, Rule

_STEP_BYTES = 32  # of one instruction, along K
# The instruction's kind, and the type's code in its descriptor.
_KINDS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "f32": ("tf32", 2),
    "i8": ("i8", 1),
    "f8E4M3FN": ("f8f6f4", 0),
    "f8E5M2": ("f8f6f4", 1),
    "mxfp8_e4m3": ("mxf8f6f4.block_scale.scale_vec::1X", 0),
    "mxfp8_e5m2": ("mxf8f6f4.block_scale.scale_vec::1X", 1),
    "mxfp4": ("mxf4.block_scale.scale_vec::2X", 1),
    "nvfp4": ("mxf4nvf4.block_scale.scale_vec::4X", 1),
}


class _Dot:
    """One warpgroup's part of a dot. Both operands are seen with K last."""

    def __init__(self, memory: TensorMemory, op: ir.Operation) -> None:
        emitter, (a, b, accumulator, *self.scales) = memory.emitter, op.operands
        instruction = emitter.target.instruction(attributes.get(op, "instruction"))
        assert instruction is not None
        self.memory, self.emitter, self.a, self.max_n = memory, emitter, a, instruction.max_n
        warps, split = partition_of(types.layout_of(op.result.type))
        stacked, self.rows = warps // instruction.warps // split, instruction.fragment.shape[0]
        self.band, (self.m, n) = self.rows * stacked, op.result.type.shape
        self.spanned = self.rows * memory.blocks
        self.n, self.is_float = n // split, types.is_float(op.result.type)
        self.adds = types.is_tensor(accumulator.type)
        given = attributes.get(op, "column")
        self.column = emitter.scalar(accumulator) if self.adds else Expr(given)
        self.step = 8 * _STEP_BYTES // types.bits_of(a.type)
        self.steps = a.type.shape[1] // self.step
        self.blocks = self.scales[0].type.shape[1] if self.scales else 0
        names = (x or str(y.type.element_type) for x, y in zip(ops.formats_of(op), (a, b)))
        (self.kind, _), *_ = kinds = [_KINDS[name] for name in names]
        self.codes = [code for _, code in kinds]

        self.b_order = 1 if self.scales else -1
        corner = (emitter.group // stacked % split * self.n, 0)[:: self.b_order]
        self.right = Descriptors(emitter, b, int(bool(self.scales)), corner)
        self.left = None
        if types.is_shared(a.type):
            corner = emitter.group % stacked * self.rows, 0
            self.left = Descriptors(emitter, a, 1, corner)

    def issue(self, elected: Expr) -> None:
        starts = list(range(0, self.n, self.max_n))
        if (
            not self.is_float and self.n % 16 and self.n - starts[-1] > 32
        ):  # then N is a multiple of 16
            starts.append(self.n - 8)
        parts = list(itertools.pairwise([*starts, self.n]))
        for step, repeat, (start, stop) in itertools.product(
            range(self.steps), range(self.m // self.band), parts
        ):
            self._instruction(elected, step, repeat, start, stop - start)

    def _instruction(self, elected: Expr, step: int, repeat: int, start: int, n: int) -> None:
        def address(column: Expr) -> ir.Value:
            return (self.memory.corner + column).value

        depth, words = step * self.step, _STEP_BYTES // 4
        if self.left:
            a = self.left.at(repeat * self.band, depth)
        else:
            a = address(self.emitter.scalar(self.a) + (repeat * self.steps + step) * words)
        b = self.right.at(*(start, depth)[:: self.b_order])
        word = self.codes[0] << 7 | self.codes[1] << 10 | n // 8 << 17 | self.spanned // 16 << 24
        word |= bool(self.left and self.left.transposed) << 15 | self.right.transposed << 16
        scales = []
        if self.scales:  # a column has four blocks' scales for 32 lines
            four, byte = divmod(step * self.blocks // self.steps, 4)
            of_a, of_b = map(self.emitter.scalar, self.scales)
            of_a += (repeat * self.blocks // 4 + four) * self.rows // 32
            scales = [address(of_a), address(of_b + (four * self.n + start) // 32)]
            word |= byte << 4 | ("nvf4" not in self.kind) << 23 | byte << 29  # 23: E8M0
        else:
            word |= (1 if self.is_float else 2) << 4
        places = f"[$1], {'$2' if self.left else '[$2]'}, $3, $4, {'[$6], [$7], ' * bool(scales)}$5"
        adds = Expr(int(self.adds or step > 0)) > 0
        d = address(self.column + repeat * self.n + start)
        predicated(
            elected,
            f"tcgen05.mma.{self.memory.group}.kind::{self.kind} {places};",
            ["r", "l" if self.left else "r", "l", "r", "b", *"r" * len(scales)],
            [d, a, b, value_of(word), adds.value, *scales],
        )


def _issue(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    emitter.anchor(op)
    dot = _Dot(emitter.tensor_memory, op)
    emitter.tensor_memory.issue(dot.issue)
    return [dot.column.value]


def _wait(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    emitter.anchor(op)
    emitter.tensor_memory.wait(attributes.get(op, "pending", 0))
    return emitter.values[op.operands[0]]


RULES: dict[str, Rule] = {
    ops.dot_issue.name: _issue,
    ops.scaled_dot_issue.name: _issue,
    ops.dot_wait.name: _wait,
    ops.hold.name: lambda emitter, op: None,
}
