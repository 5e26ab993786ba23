"""`tw.f4e2m1`. Tile IR has no such type: a value is its code, in the low half of an i8."""

from tilewright.errors import CompileError
from tilewright.language.functions import bitcasts, elementwise
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.tile import Tile

_ROUNDER = 2.0**23  # adding it leaves the nearest integer in the low bits


def encode(x: Tile) -> Tile:
    """The nearest value to an f32, ties to even. It saturates, and NaN gives zero."""
    size = abs(x)
    # The codes count 0, 0.5, 1, 1.5, 2, 3, 4, 6: three slopes, and then the limit.
    code = conversion.constant(_ROUNDER + 7, dtypes.f32)
    for slope, start in ((2, 0), (1, 2), (0.5, 4)):
        code = conversion.apply(
            "arith.minnumf", [code, elementwise.fma(size, slope, _ROUNDER + start)]
        )
    code, sign = bitcasts.bitcast(code, dtypes.i32) & 7, bitcasts.bitcast(x, dtypes.i32) >> 28 & 8
    return _from_codes(elementwise.where(size >= 0, code | sign, 0).astype(dtypes.i8))


def decode(x: Tile) -> Tile:
    """As f32. Placed in an f16, the fields have their meaning but for the exponent's bias."""
    code = conversion.retyped(x, dtypes.i8).astype(dtypes.i32)
    bits = ((code & 8) << 12 | (code & 7) << 9).astype(dtypes.i16)
    return bitcasts.bitcast(bits, dtypes.f16).astype(dtypes.f32) * 2.0**14


def packed(x: Tile) -> Tile:
    """i8, each with two neighbours along the last axis, low bits first."""
    if not x.shape or x.shape[-1] % 2:
        raise CompileError(
            f"tw.bitcast packs two {x.dtype} in a byte, so it needs a last axis of even length, "
            f"unlike {x}; .astype converts values"
        )
    pairs = bitcasts.bitcast(conversion.retyped(x, dtypes.i8), dtypes.i16)
    return (pairs | pairs >> 4).astype(dtypes.i8)


def unpacked(data: Tile) -> Tile:
    """From i8, with twice the length along the last axis."""
    wide = (data if data.shape else data.reshape(1)).astype(dtypes.i16)
    return _from_codes(bitcasts.bitcast(wide & 0x0F | (wide & 0xF0) << 4, dtypes.i8))


def _from_codes(codes: Tile) -> Tile:
    return conversion.retyped(codes, dtypes.f4e2m1)
