"""Decodes the 4-bit formats in kernels: int4, and NVFP4 where no instruction takes it.

An operand's `scales` are then a pair: int4's scales and zeros, or NVFP4's scales and tensor scale.
"""

from typing import Any

import tilewright as tw
from tilewright.dialect.formats import BLOCK, NVFP4, NVFP4_BLOCK, SCALE_BIAS

_INT4 = "int4/"  # and then the length of a group, or 0 for the whole row


def int4_format(group: int) -> str:
    return f"{_INT4}{group}"


def group_of(format: str) -> int:
    """The elements that share a scale, or 0 for a whole row."""
    return NVFP4_BLOCK if format == NVFP4 else int(format.removeprefix(_INT4))


def is_four_bit(format: str | None) -> bool:
    return format is not None and (format == NVFP4 or format.startswith(_INT4))


def decoded(data: Any, scales: Any, format: str, rows: Any, step: Any, BK: int, dtype: Any) -> Any:
    """The `step`th run of BK values of some rows. NVFP4's lack the tensor scale, and are exact."""
    packed = data[*rows, step * (BK // 2) : (step + 1) * (BK // 2)]
    if format == NVFP4:
        ones = tw.full((packed.shape[0], BK // BLOCK), SCALE_BIAS, tw.i8)
        values = tw.dequantize(packed, ones, "mxfp4", tw.f32 if dtype == tw.f32 else tw.bf16)
        COUNT = BK // NVFP4_BLOCK
        own = scales[0][*rows, step * COUNT : (step + 1) * COUNT].astype(tw.i8)
        own = tw.bitcast(own, tw.f8e4m3)
        return (values * _repeated(own.astype(values.dtype), BK)).astype(dtype)

    GROUP, (*leading, lines) = group_of(format), rows
    codes = (packed[:, :, None] >> 4 * tw.arange(2) & 15).reshape((packed.shape[0], BK))
    working = dtype if scales[0].dtype == scales[1].dtype == dtype else tw.f32

    def load(x: Any) -> Any:
        if GROUP == 0 or GROUP >= BK:
            return x[*leading, step // (GROUP // BK) if GROUP else 0, lines].astype(working)
        return x[*leading, step * (BK // GROUP) : (step + 1) * (BK // GROUP), lines].T.astype(
            working
        )

    def spread(x: Any) -> Any:
        return x[:, None] if x.ndim == 1 else _repeated(x, BK)

    scale, zero = map(load, scales)
    if working == tw.f32:
        return ((codes.astype(working) - spread(zero)) * spread(scale)).astype(dtype)
    # Codes become floats with this added. One subtraction removes it and the zero's whole part.
    MAGIC = 128 if working == tw.bf16 else 1024
    whole = zero + MAGIC
    rest = (whole - MAGIC - zero) * scale
    return tw.fma((codes + MAGIC).astype(working) - spread(whole), spread(scale), spread(rest))


def _repeated(scales: Any, BK: int) -> Any:
    height, count = scales.shape
    return tw.broadcast_to(scales[:, :, None], (height, count, BK // count)).reshape((height, BK))


def packed_pairs(codes: Any) -> Any:
    """A matrix of 4-bit codes as bytes, the first of each two in the low bits."""
    height, width = codes.shape
    return tw.sum(codes.reshape((height, width // 2, 2)) << 4 * tw.arange(2), axis=2)
