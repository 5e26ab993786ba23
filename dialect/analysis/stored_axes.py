"""Which axis of a dot's operand is the contiguous one in the array that it comes from."""

import math

from mlir import ir

from tilewright.dialect import attributes, ops, rewrite
from tilewright.dialect.analysis import dot_flow, memory
from tilewright.dialect.ops.traits import Trait


def stored_axis(tile: ir.Value, block: ir.Block) -> int | None:
    """None unless this block makes the tile from bytes or words of an aligned array."""
    axes: dict[ir.Value, int | None] = {}
    for op in rewrite.needed_by([tile], block):
        if ops.load.matches(op):
            is_aligned = attributes.of_argument(ops.view_of(op), attributes.ALIGNED)
            is_of_other_width = dot_flow.is_packed(op) or dot_flow.is_split(op)
            if is_aligned and is_of_other_width and ops.gathered_axis(op) is None:
                axes[op.result] = memory.contiguous_axis(op)
        elif known := [axis for x in op.operands if (axis := axes.get(x)) is not None]:
            axes |= dict.fromkeys(op.results, _in_result(op, known[0]))
    return axes.get(tile)


def _in_result(op: ir.Operation, axis: int) -> int | None:
    """The axis along which lie the elements that were neighbours along an operand's."""
    if ops.transpose.matches(op):
        return attributes.get(op, "dims").index(axis)
    if ops.broadcast.matches(op):
        return attributes.get(op, "dims")[axis]
    if ops.reshape.matches(op):
        apart, shape = math.prod(op.operands[0].type.shape[axis + 1 :]), op.result.type.shape
        return max((x for x in range(len(shape)) if math.prod(shape[x:]) > apart), default=None)
    return axis if ops.has(op, Trait.SAME_LAYOUT) else None
