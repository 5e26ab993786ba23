"""Rules for a warpgroup's asynchronous dots on Hopper."""

import itertools

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.targets.matrix import WGMMA, partition_of
from tilewright.lowering.nvvm import back_edges, interleave
from tilewright.lowering.nvvm.descriptors import Descriptors
from tilewright.lowering.nvvm.emitter import PTX_TYPES, NvvmEmitter, keep_alive, keep_order, pin
from tilewright.lowering.simt.emitter import Registers, Rule, assembly

_ROWS = WGMMA.fragment.shape[0]
_RUN = 2  # interleaved instructions whose operands ptxas may compute together


def _issue(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    with back_edges.unhoistable_operand(emitter, op):
        emitter.anchor(op)
        return _multiply(emitter, op)


def _multiply(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    a, b, accumulator = op.operands
    warps, split = partition_of(types.layout_of(op.result.type))
    (m, k), n = a.type.shape, b.type.shape[1] // split
    stacked, groups = warps // WGMMA.warps // split, emitter.threads.warps // WGMMA.warps
    band = _ROWS * stacked  # the rows that the warpgroups cover at once
    overwrites = inspect.constant_of(accumulator) == 0
    acc = emitter.values[accumulator] if overwrites else pin(emitter.values[accumulator])
    first_column = emitter.group // stacked % split * n if split > 1 else 0
    right, left = Descriptors(emitter, b, 0, (0, first_column)), None
    if types.is_shared(a.type):
        place = emitter.group if stacked == groups else emitter.group % stacked
        left = Descriptors(emitter, a, 1, (place * _ROWS, 0))
    words = [] if left else emitter.pack(emitter.values[a])
    is_interleaved, uses = attributes.INTERLEAVED in op.attributes, []
    if words and not is_interleaved:
        keep_alive(words)
    acc, bits = list(acc), types.bits_of(a.type)
    step = WGMMA.k * WGMMA.bits // bits
    is_float = types.is_float(a.type)
    factors = ".".join(PTX_TYPES[str(x.type.element_type)] for x in (a, b))
    kind = f"k{step}.{'f32' if is_float else 's32'}.{factors}"
    flags = [1, 1] * is_float + [x.transposed for x in (left, right) if x and bits == 16]
    starts = list(range(0, n, WGMMA.max_n))
    if not is_float and n % 16 and n - starts[-1] > 24:  # then N is a multiple of 16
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
                keep_order()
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
    return pin(acc) if inspect.users(op.result) else acc


def _hold(emitter: NvvmEmitter, op: ir.Operation) -> None:
    if not types.is_shared(op.operands[0].type):
        keep_alive(emitter.pack(emitter.values[op.operands[0]]))


RULES: dict[str, Rule] = {
    ops.dot_issue.name: _issue,
    ops.dot_wait.name: _wait,
    ops.hold.name: _hold,
}
