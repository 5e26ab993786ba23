"""Rounding to the MX formats. It works on bits, since a GPU's division and log2 are inexact."""

import math
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dialect.formats import BLOCK, MX, NAN_SCALE, NVFP4, SCALE_BIAS, Minifloat, block_of
from tilewright.errors import LaunchError
from tilewright.ops import nvfp4
from tilewright.ops.mx import MXTensor, check_format, packed_bytes
from tilewright.ops.operands import array_of
from tilewright.ops.views import as_rows
from tilewright.runtime.arrays import describe, empty
from tilewright.runtime.elements import FLOATS

_ROUNDINGS = ("floor", "rceil")
# The fields of an f32. Its exponent has the same bias as a scale.
_MANTISSA_BITS = 23
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


def _power_of_two(biased_exponent: Any) -> Any:
    return tw.bitcast(biased_exponent << _MANTISSA_BITS, tw.f32)


def _scale_of(largest: Any, element: Minifloat, rounding: str) -> Any:
    """The E8M0 code for a finite block, from the bits of its largest magnitude."""
    limit = int(np.float32(element.largest).view(np.int32))
    # The bits of two floats differ by the exponent of their quotient, and a fraction.
    excess = largest - limit + _MANTISSA if rounding == "rceil" else largest - (limit & ~_MANTISSA)
    return tw.maximum((excess >> _MANTISSA_BITS) + SCALE_BIAS, 0)


def _encode(x: Any, element: Minifloat) -> Any:
    """The code of the nearest value, ties to even, saturating."""
    magnitude = tw.minimum(tw.abs(x), element.largest)
    least_normal = SCALE_BIAS + 1 - element.bias
    exponent = tw.maximum(tw.bitcast(magnitude, tw.i32) >> _MANTISSA_BITS, least_normal)
    # The last place of `anchor` is the format's, so adding it rounds and counts the places.
    anchor = _power_of_two(exponent + (_MANTISSA_BITS - element.mantissa_bits))
    places = tw.bitcast(magnitude + anchor, tw.i32) & _MANTISSA
    sign = (tw.bitcast(x, tw.i32) >> 31) & (1 << element.bits - 1)
    return sign | (((exponent - least_normal) << element.mantissa_bits) + places)


@tw.kernel
def quantize(
    x: Any, data: Any, scales: Any, *, format: str, rounding: str, BM: int = 16, BK: int = 256
) -> None:
    *batches, height, width = x.shape
    step, row, *batch = tw.grid(tw.cdiv(width, BK), tw.cdiv(height, BM), *batches)
    element, m, BLOCKS = MX[format], row * BM, BK // BLOCK
    tile = x[*batch, m : m + BM, step * BK : (step + 1) * BK].astype(tw.f32)
    blocks = tile.reshape((BM, BLOCKS, BLOCK))

    largest = tw.max(tw.bitcast(blocks, tw.i32) & _MAGNITUDE, axis=2)
    finite, scale = largest < _INFINITY, _scale_of(largest, element, rounding)
    scales[*batch, m : m + BM, step * BLOCKS : (step + 1) * BLOCKS] = tw.where(
        finite, scale, NAN_SCALE
    )
    quotients = blocks * _power_of_two(2 * SCALE_BIAS - scale)[:, :, None]
    codes = tw.where(finite[:, :, None], _encode(quotients, element), 0)

    # A word is the fewest codes that fill whole bytes.
    CODES = 8 // math.gcd(8, element.bits)
    WORDS, BYTES = BK // CODES, packed_bytes(CODES, format)
    words = tw.sum(codes.reshape((BM, WORDS, CODES)) << tw.arange(CODES) * element.bits, axis=2)
    if BYTES == 1:
        data[*batch, m : m + BM, step * WORDS : (step + 1) * WORDS] = words
    else:
        rows, firsts = m + tw.arange(BM)[:, None], (step * WORDS + tw.arange(WORDS)) * BYTES
        for byte in tw.unroll(range(BYTES)):
            data[*batch, rows, firsts + byte] = words >> 8 * byte


def quantize_mx(x: Any, format: str, *, rounding: str = "floor") -> MXTensor:
    """Round a (..., K) float array to an MX format, in blocks of 32 along its last axis.

    `rounding` chooses the scales: `"floor"` is OCP's rule, which may clamp a block's largest
    values, and `"rceil"` takes the least scale that clamps none. `"nvfp4"` has blocks of
    16, and takes the nearest scale.
    """
    check_format(format)
    if not isinstance(rounding, str) or rounding not in _ROUNDINGS:
        raise LaunchError(f"unknown rounding {rounding!r}; choose from {', '.join(_ROUNDINGS)}")
    x = array_of(x, "x", FLOATS)
    *leading, length = x.shape
    if length % (block := block_of(format)):
        raise LaunchError(
            f"quantize_mx got x {x.shape}, but K must be a multiple of {block}; "
            f"pad the last axis from {length} to {tw.cdiv(length, block) * block} with zeros"
        )
    if format == NVFP4:
        if rounding != "floor":
            raise LaunchError(f"{NVFP4} has only one way to choose scales; leave `rounding` out")
        return nvfp4.quantized(x)
    data = empty(x, (*leading, packed_bytes(length, format)), "u8")
    scales = empty(x, (*leading, length // BLOCK), "u8")
    if 0 not in x.shape:
        quantize(*as_rows(x, describe(data), describe(scales)), format=format, rounding=rounding)
    return MXTensor(data, scales, format)
