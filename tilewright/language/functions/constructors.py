"""The `tw` functions that make tiles."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.values import conversion, dtypes, hidden_lengths, shapes, subscripts
from tilewright.language.values.dtypes import DType, Type
from tilewright.language.values.tile import Tile


def arange(start: Any, stop: Any = None, step: int = 1) -> Tile:
    """The i32 tile of `range(start)` or `range(start, stop, step)`, of a compile-time length."""
    first, stop = (0, start) if stop is None else (start, stop)
    if (step := subscripts.step_of(slice(first, stop, step))) != 1:
        span = subscripts.run_time_span(first, stop, step, "tw.arange")
        return span.start + arange(span.length) * step
    is_of_piece = type(stop) is hidden_lengths.HiddenLength and stop.start is not None
    if is_of_piece and dtypes.as_number(first) == 0:
        places = stop.start + arange(*hidden_lengths.revealed([stop]))
        return Tile(places.handle, places.dtype, shapes.as_shape(stop), places.axes)
    length = conversion.length_between(first, stop, "tw.arange")
    steps = zeros(length, dtypes.i32)
    if length > 1:
        [handle] = active.builder().emit("tile.iota", [], [steps.type], axis=0)
        steps = shapes.from_stored(handle, steps.type)
    if dtypes.as_number(first) == 0:
        return steps
    return conversion.as_index(first, "the start of tw.arange") + steps


def zeros(shape: Any, dtype: Any = dtypes.f32) -> Tile:
    """A tile of zeros."""
    return full(shape, 0, dtype)


def full(shape: Any, value: Any, dtype: Any = None) -> Tile:
    """A tile filled with a number or a scalar, whose type it has unless told."""
    return broadcast_to(
        value if dtype is None else conversion.convert(value, dtypes.as_dtype(dtype)), shape
    )


def broadcast_to(x: Any, shape: Any) -> Tile:
    """`x` repeated to `shape`, by NumPy's rule."""
    return shapes.broadcast(conversion.as_tile(x), shapes.as_shape(shape))


def transpose(x: Any, axes: Any = None) -> Tile:
    """Axis `k` of the result is axis `axes[k]` of `x`. By default the axes are reversed."""
    return shapes.transpose(conversion.as_tile(x), axes)


def state(value: Any, shape: tuple[int, ...], what: str, dtype: DType = dtypes.f32) -> Tile:
    """An operand that an op updates, or a number to start it from."""
    if isinstance(value, Tile) and (value.dtype != dtype or value.shape not in ((), shape)):
        remedy = f"start it as tw.full({shape}, ..., tw.{dtype})"
        raise CompileError(f"{what} must be {Type(shape, dtype)}, not {value}; {remedy}")
    return full(shape, value, dtype)
