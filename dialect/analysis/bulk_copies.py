"""What the engine that copies whole tiles can take."""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis.memory import contiguous_axis
from tilewright.dialect.layout import Layout
from tilewright.dialect.layout.standard_layouts import panels_of, row_major
from tilewright.dialect.targets import BulkCopy

_ALIGNMENT = 16


def panels_for(engine: BulkCopy, layout: Layout, bits: int) -> tuple[int, int] | None:
    """The minor axis and the width of what one copy fills. A small plain tile is one panel."""
    shape = layout.shape
    is_plain = len(shape) <= 2 and layout == row_major(shape) and max(shape) <= engine.max_box
    if is_plain and shape[-1] * bits % (8 * _ALIGNMENT) == 0:
        return len(shape) - 1, shape[-1]
    return panels_of(layout, bits)


def obstacle(
    function: ir.Operation, op: ir.Operation, layout: Layout, divisors: dict[ir.Value, int]
) -> str | None:
    """Why the engine cannot serve an access whose tile has this shared layout."""
    if (engine := (target := inspect.target_of(function)).bulk_copy) is None:
        return f"{target.name} has no bulk copies"
    view, minor = ops.operand(op, "view"), contiguous_axis(op)
    name, bits, most = inspect.name_of(view), types.bits_of(view.type), engine.max_rank
    if minor is None:
        return f"neither of its axes is contiguous in '{name}'"
    if not attributes.of_argument(view, attributes.ALIGNED):
        return f"the base, strides or rows of '{name}' are not multiples of 16 bytes"
    clipped = attributes.get(op, "clipped")
    if clipped is None and view.type.rank > most:  # a bounded map leaves the other axes out
        return f"'{name}' has more than {most} axes"
    if clipped == minor:
        return "it is bounded along the contiguous axis"
    if (panels := panels_for(engine, layout, bits)) is None or panels[0] != minor:
        if panels and bits != 16:
            kind = "an 8-bit" if bits == 8 else "a tf32"
            return f"{kind} operand's K must be contiguous in '{name}'"
        return "its rows are not a multiple of 32 bytes, or their number of 8"
    if (fold := ops.fold_of(op)) and not _is_in_boxes(fold, op, minor, layout, function):
        return f"its runs of {fold.lines} rows do not suit the boxes that TMA copies"
    offset = ops.operand(op, "offsets")[attributes.get(op, "dims")[minor]]
    if divisors[offset] * bits < _ALIGNMENT * 8:
        return "its offset along the contiguous axis may not be a multiple of 16 bytes"
    return None


def _is_in_boxes(
    fold: ops.Fold, op: ir.Operation, minor: int, layout: Layout, function: ir.Operation
) -> bool:
    """Whether what one warp copies is a part of one run, or whole runs that make a box."""
    rows = layout.shape[0] // (inspect.threads_of(function).warps if ops.store.matches(op) else 1)
    is_box = fold.step == 1 and fold.axis not in attributes.get(op, "dims")
    return minor == 1 and (fold.lines % rows == 0 or (is_box and rows % fold.lines == 0))
