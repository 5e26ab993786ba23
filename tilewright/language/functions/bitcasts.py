"""`tw.bitcast`, also between types of different widths."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.values import conversion, dtypes, fp4, shapes
from tilewright.language.values.dtypes import DType, Type
from tilewright.language.values.tile import Tile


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
