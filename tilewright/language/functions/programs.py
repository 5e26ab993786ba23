"""The grid of programs that a kernel runs as, and what it may assume."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.values import arithmetic, conversion, dtypes
from tilewright.language.values.tile import Tile
from tilewright.runtime.replay.sizes import Size

_HOST_INTEGERS = int, Size


def grid(*extents: Any) -> Any:
    """Run the kernel once for each point of a grid, and return this run's coordinates.

    One extent gives a scalar, and several give a tuple. Neighbours along the first axis tend to
    run at the same time.
    """
    builder = active.builder()
    if builder.has_grid or builder.region is not builder.body:
        raise CompileError("call tw.grid once, outside any run-time loop or branch")
    if not extents:
        raise CompileError("tw.grid needs at least one extent")
    builder.has_grid = True
    operands = [conversion.as_scalar_index(x, "a grid's extent").handle for x in extents]
    handles = builder.emit("tile.program_id", operands)
    coordinates = tuple(Tile(handle, dtypes.i32) for handle in handles)
    return coordinates if len(extents) > 1 else coordinates[0]


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for integers. On Python ints it also works outside kernels."""
    if type(a) in _HOST_INTEGERS and type(b) in _HOST_INTEGERS and b:  # ops ask many times a call
        return -(-a // b)
    if all(conversion.is_integer(x) and not isinstance(x, Tile) for x in (a, b)):
        numerator, denominator = dtypes.as_number(a), dtypes.as_number(b)
        if numerator is not None and denominator:
            return -(-numerator // denominator)
    x, y = arithmetic.division_operands("tw.cdiv", a, b)
    if x.dtype == dtypes.u32:
        return x // y + (x % y != 0)
    return conversion.apply("arith.ceildivsi", [x, y])


def assume(condition: Any) -> None:
    """Promise that a scalar condition holds. The interpreter checks it; compiled code trusts it."""
    operand = conversion.as_operand(condition)
    if not isinstance(operand, Tile):
        if not operand:
            raise CompileError("this assumption is false at compile time")
    elif operand.shape:
        raise CompileError(f"tw.assume takes a scalar condition, not {operand}; add `.all()`")
    else:
        active.builder().emit("tile.assume", [operand.astype(dtypes.boolean).handle])
