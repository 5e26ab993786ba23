"""The `tw` functions that make, rearrange and update tiles."""

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active, arithmetic, conversion, dtypes, fp4, hidden, shapes
from tilewright.language.dtypes import DType, Type
from tilewright.language.tile import Tile, describe
from tilewright.runtime.sizes import Size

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


def arange(start: Any, stop: Any = None) -> Tile:
    """The i32 tile of `range(start)` or `range(start, stop)`, whose length is compile-time."""
    first, stop = (0, start) if stop is None else (start, stop)
    if (
        type(stop) is hidden.HiddenLength
        and stop.start is not None
        and dtypes.as_number(first) == 0
    ):
        places = stop.start + arange(*hidden.revealed([stop]))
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


def bitcast(x: Any, dtype: Any) -> Tile:
    """The same bits as another type. If its width differs, so does the length of the last axis."""
    source, target = conversion.as_tile(x), dtypes.as_dtype(dtype)
    if target == dtypes.u8:
        return conversion.unsigned(bitcast(source, dtypes.i8))
    if source.dtype == target:
        return source
    if source.dtype == dtypes.f4e2m1:
        return bitcast(fp4.packed(source), target)
    if target == dtypes.f4e2m1:  # the i32 that a u8 array gave are still bytes
        return fp4.unpacked(
            bitcast(source if source.low_bytes is None else source.low_bytes, dtypes.i8)
        )
    if source.dtype.bits != target.bits:
        return _reinterpret(source, target)
    if source.dtype.stored == target.stored:
        return conversion.retyped(source, target)
    return conversion.apply("arith.bitcast", [source], target)


def _reinterpret(source: Tile, target: DType) -> Tile:
    if dtypes.boolean in (source.dtype, target):
        raise CompileError("tw.bitcast does not take or give booleans; .astype converts values")
    if not source.shape or source.shape[-1] * source.dtype.bits % target.bits:
        raise CompileError(
            f"{source.dtype} has {source.dtype.bits} bits and {target} has {target.bits}, so "
            f"tw.bitcast needs a last axis that holds a whole number of {target}, unlike {source}; "
            ".astype converts values"
        )
    *leading, length = source.shape
    shape = (*leading, length * source.dtype.bits // target.bits)
    held = (*shapes.long_axes(shape[:-1]), len(leading))
    result = Type(shapes.along(shape, held), target)
    operands = [shapes.materialize(source, held)]
    [handle] = active.builder().emit("tile.reinterpret", operands, [result])
    return shapes.from_whole(handle, *result).reshape(shape)


def online_softmax(
    scores: Any, max: Any, sum: Any, scale: Any = 1.0, *, axis: Any = -1
) -> tuple[Tile, ...]:
    """One step of the softmax of `scale * scores` along one `axis` of a matrix or a vector.

    `max` and `sum` lack that axis, and start at -inf and 0. Returns the unnormalised probabilities,
    the new `max`, the new `sum`, and the factor by which to rescale earlier results, all in f32.
    """
    scores = conversion.convert(scores, dtypes.f32)
    if scores.ndim not in (1, 2):
        raise CompileError(
            f"tw.online_softmax takes (M, N) or (N,) scores, not {scores}; use .reshape"
        )
    [axis] = shapes.as_axes([axis], scores)
    if scores.ndim == 1:
        running = state(max, (), "the running max"), state(sum, (), "the running sum")
        weights, *rest = online_softmax(scores[None], *running, scale)
        return weights.reshape(scores.shape), *(x.reshape(()) for x in rest)
    if axis == 0:
        weights, *rest = online_softmax(transpose(scores), max, sum, scale)
        return transpose(weights), *rest
    scale = conversion.as_operand(scale)
    if scale.shape if isinstance(scale, Tile) else not 0 < scale < math.inf:
        raise CompileError(
            f"tw.online_softmax takes a positive scalar scale, not {describe(scale)}"
        )
    max = state(max, scores.shape[:1], "the running max")
    sum = state(sum, scores.shape[:1], "the running sum")
    operands = [shapes.whole(x) for x in (scores, max, sum, conversion.convert(scale, dtypes.f32))]
    handles = active.builder().emit("tile.online_softmax", operands)
    return tuple(
        shapes.from_whole(x, *like.type) for x, like in zip(handles, (scores, max, sum, max))
    )


def state(value: Any, shape: tuple[int, ...], what: str, dtype: DType = dtypes.f32) -> Tile:
    """An operand that an op updates, or a number to start it from."""
    if isinstance(value, Tile) and (value.dtype != dtype or value.shape not in ((), shape)):
        remedy = f"start it as tw.full({shape}, ..., tw.{dtype})"
        raise CompileError(f"{what} must be {Type(shape, dtype)}, not {value}; {remedy}")
    return full(shape, value, dtype)
