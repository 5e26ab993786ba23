"""Dots, and the block-scaled MX formats that their operands may have."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.dialect import formats
from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.functions import along_axis, bitcasts, constructors
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.dtypes import DType, Kind, Type
from tilewright.language.values.tile import Shape, Tile, describe


class _Matrix(NamedTuple):
    """Rows of K values: bytes and scales in an MX format, or else plain floats."""

    shape: Shape  # in values
    data: Tile
    scales: Tile | None = None


def dot(a: Any, b: Any, acc: Any = None, *, precision: str = "exact") -> Tile:
    """`acc + a @ b`: in f32 for tiles of one float type or one fp8 flavour, and in i32 for i8.

    As in NumPy, either may be a vector, and leading axes are batches that broadcast. For f32 tiles,
    `precision` may be "tf32x3" or "tf32", which let matrix instructions be used.
    """
    formats.check_precision(precision)
    a, b = conversion.as_tile(a), conversion.as_tile(b)
    _check_types(a.dtype, b.dtype)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        remedy = "; transpose the second with .T" * (b.ndim == 2 and a.shape[-1:] == b.shape[-1:])
        raise CompileError(f"a dot multiplies (M, K) by (K, N), not {a.shape} by {b.shape}{remedy}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batches = shapes.common_shape([replace(x, shape=x.shape[:-2]) for x in (left, right)])
    shape = (*batches, *a.shape[-2:-1], *b.shape[1:][-1:])
    total = dtypes.i32 if a.dtype == dtypes.i8 else dtypes.f32
    acc = constructors.state(0 if acc is None else acc, shape, "a dot's accumulator", total)
    acc = acc.reshape((*batches, left.shape[-2], right.shape[-1]))
    allowed = precision if a.dtype is dtypes.f32 and precision != "exact" else None
    return _batched(left, right, acc, allowed).reshape(shape)


def _batched(a: Tile, b: Tile, acc: Tile, precision: str | None) -> Tile:
    """One dot for each matrix of `b`."""
    if acc.ndim == 2:
        return _emit_dot("tile.dot", a, b, acc, precision=precision)
    if math.prod(b.shape[:-2]) == 1:
        rows = (x.reshape((-1, x.shape[-1])) for x in (a, acc))
        return _batched(next(rows), b.reshape(b.shape[-2:]), next(rows), precision).reshape(
            acc.shape
        )

    def entry(x: Tile, index: int) -> Tile:
        return x[min(index, len(x) - 1)] if x.ndim == acc.ndim else x

    each = [_batched(entry(a, i), entry(b, i), acc[i], precision) for i in range(len(acc))]
    return along_axis.stack(each)


def _check_types(a: DType, b: DType) -> None:
    if a.is_fp8 and b.is_fp8:
        if _flavour(a) != _flavour(b):
            raise CompileError(
                f"a dot cannot mix fp8 flavours, but {a} is {_flavour(a)} and "
                f"{b} is {_flavour(b)}; convert one with .astype"
            )
    elif dtypes.f4e2m1 in (a, b):
        raise CompileError("tw.dot does not take fp4; use tw.scaled_dot, or convert with .astype")
    elif a != b or (a.kind is not Kind.FLOAT and a != dtypes.i8):
        raise CompileError(
            f"a dot takes two tiles of one float type or of i8, not {a} and {b}; "
            "convert with .astype"
        )


def scaled_dot(
    a: Any,
    b: Any,
    acc: Any = None,
    *,
    a_scales: Any = None,
    b_scales: Any = None,
    a_format: str | None = None,
    b_format: str | None = None,
) -> Tile:
    """`acc + A @ B.T` in f32, for (M, K) and (N, K) matrices.

    An operand with a format and scales is as in `dequantize`. One may have neither, and be f16 or
    bf16. The format may also be "nvfp4": fp4 codes with an e4m3 scale, not negative, for each 16.
    """
    if a_format is None and b_format is None:
        raise CompileError(
            "tw.scaled_dot needs `a_format`, `b_format` or both; tw.dot multiplies plain tiles"
        )
    left, right = _operand("a", a, a_scales, a_format), _operand("b", b, b_scales, b_format)
    if left.shape[1] != right.shape[1]:
        raise CompileError(
            f"tw.scaled_dot multiplies (M, K) by (N, K) values, not {left.shape} by {right.shape}"
        )
    shape = (left.shape[0], right.shape[0])
    scales = [x.scales for x in (left, right) if x.scales is not None]
    named = {"a_format": a_format, "b_format": b_format}
    acc = constructors.state(0 if acc is None else acc, shape, "a dot's accumulator")
    return _emit_dot("tile.scaled_dot", left.data, right.data, acc, *scales, **named)


def dequantize(data: Any, scales: Any, format: str, dtype: Any = dtypes.f32) -> Tile:
    """The (M, K) values of an MX `format`, from rows of packed bytes and (M, K / 32) scales."""
    dtype = dtypes.as_dtype(dtype)
    if dtype.kind is not Kind.FLOAT:
        raise CompileError(f"tw.dequantize gives floats, not {dtype}; convert with .astype")
    shape, *tiles = _scaled(data, scales, format, "`data`", "`scales`", formats.MX)
    result = Type(shape, dtype if dtype == dtypes.bf16 else dtypes.f32)
    operands = [shapes.whole(x) for x in tiles if x is not None]
    [handle] = active.builder().emit("tile.dequantize", operands, [result], format=format)
    return shapes.from_whole(handle, *result).astype(dtype)


def _emit_dot(name: str, a: Tile, b: Tile, acc: Tile, *scales: Tile, **values: Any) -> Tile:
    operands = [shapes.whole(x) for x in (a, b, acc, *scales)]
    [handle] = active.builder().emit(name, operands, **values)
    return shapes.from_whole(handle, *acc.type)


def _flavour(dtype: DType) -> str:
    return "OCP" if dtype.name in formats.OCP else "FNUZ"


def _operand(name: str, data: Any, scales: Any, format: str | None) -> _Matrix:
    if format is not None:
        return _scaled(data, scales, format, f"`{name}`", f"`{name}_scales`", formats.SCALED)
    if scales is not None:
        raise CompileError(f"`{name}_scales` is given without `{name}_format`; give both")
    tile = conversion.as_tile(data)
    if tile.ndim != 2 or tile.dtype not in (dtypes.f16, dtypes.bf16):
        raise CompileError(
            f"with no `{name}_format`, `{name}` must be a matrix of f16 or bf16, not {tile}; "
            "give its format and scales, or convert it with .astype"
        )
    return _Matrix(tile.shape, tile)


def _scaled(
    data: Any,
    scales: Any,
    format: Any,
    data_name: str,
    scales_name: str,
    known: dict[str, formats.Minifloat],
) -> _Matrix:
    if not isinstance(format, str) or format not in known:
        raise CompileError(f"{describe(format)} is not an MX format; use one of {', '.join(known)}")
    data = _codes(conversion.as_tile(data), format, data_name)
    if data.ndim != 2:
        raise CompileError(f"{data_name} must have two axes, but its shape is {data.shape}")
    (rows, row_bytes), bits = data.shape, known[format].bits
    if row_bytes * 8 % (bits * formats.BLOCK):
        raise CompileError(
            f"K must be a multiple of {formats.BLOCK}, but rows of {row_bytes} bytes in "
            f"{data_name} hold {row_bytes * 8 / bits:g} values of {format}; "
            f"take a multiple of {bits * formats.BLOCK // 8} bytes"
        )
    k = row_bytes * 8 // bits
    wanted = (rows, k // (block := formats.block_of(format)))
    if scales is None or (scales := conversion.as_tile(scales)).shape != wanted:
        raise CompileError(
            f"{scales_name} {'is missing' if scales is None else f'has the shape {scales.shape}'}, "
            f"but {(rows, k)} values of {format} need {wanted} scales, one for each "
            f"{block} along K"
        )
    if format == formats.NVFP4 and scales.dtype == dtypes.f8e4m3:
        scales = bitcasts.bitcast(scales, dtypes.i8)
    return _Matrix((rows, k), data, _bytes(scales, scales_name))


def _codes(data: Tile, format: str, name: str) -> Tile:
    if data.dtype == dtypes.f4e2m1 and formats.SCALED[format].bits == 4:
        return bitcasts.bitcast(data, dtypes.i8)
    if not data.dtype.is_fp8:
        return _bytes(data, name)
    if formats.FP8[data.dtype.name] != formats.SCALED[format]:
        raise CompileError(
            f"{name} holds {data.dtype} ({_flavour(data.dtype)}), but the elements of {format} are "
            f"{formats.SCALED[format].dtype} (OCP); pass that type or its bytes"
        )
    return bitcasts.bitcast(data, dtypes.i8)


def _bytes(tile: Tile, name: str) -> Tile:
    if tile.dtype not in (dtypes.i8, dtypes.i32):
        raise CompileError(
            f"{name} must hold bytes, as i8 or as the i32 that a u8 array gives, not {tile.dtype}"
        )
    return tile.astype(dtypes.i8)
