"""Rounding to NVFP4, whose tensor scale puts the largest block's scale at the top of e4m3."""

from typing import Any

import tilewright as tw
from tilewright.dialect.formats import NVFP4, NVFP4_BLOCK
from tilewright.ops.mx import MXTensor
from tilewright.ops.views import as_rows
from tilewright.runtime.arrays import Array, describe, empty

_LARGEST_CODE, _LARGEST_SCALE = 6.0, 448.0
_RANGE = _LARGEST_CODE * _LARGEST_SCALE
_NUDGE = 2.0**-12  # less than a step of bf16
_BM, _BK = 16, 256
_SHARES = 256  # programs that search for the largest magnitude


def _tile(x: Any, number: Any) -> tuple[Any, Any, Any]:
    """A numbered tile's rows, its step along them, and its values."""
    *batches, height, width = x.shape
    number, step = divmod(number, tw.cdiv(width, _BK))
    number, row = divmod(number, tw.cdiv(height, _BM))
    rows: tuple[Any, ...] = (slice(row * _BM, (row + 1) * _BM),)
    for size in reversed(batches):
        number, place = divmod(number, size)
        rows = (place, *rows)
    return rows, step, x[*rows, step * _BK : (step + 1) * _BK].astype(tw.f32)


def _count(x: Any) -> Any:
    count = tw.cdiv(x.shape[-2], _BM) * tw.cdiv(x.shape[-1], _BK)
    for size in x.shape[:-2]:
        count *= size
    return count


@tw.kernel
def _search(x: Any, largest: Any) -> None:
    share, found = tw.grid(_SHARES), tw.zeros((_BM, _BK))
    for number in range(share, _count(x), _SHARES):
        sizes = tw.abs(_tile(x, number)[2])
        found = tw.where((sizes > found) & (sizes * 0 == 0), sizes, found)
    largest[share] = tw.max(found)


def _quotient(x: Any, unit: Any, outer: Any) -> Any:
    """Rounds to e4m3 or e2m1 as the exact `x / (unit * outer)` does, though `/` is approximate.

    Every tie is a bf16, so the remainder's sign tells which side of it the quotient is on. `unit`
    has at most four significant bits, which keeps its product with a bf16 exact.
    """
    near = (x * (1 / (unit * outer))).astype(tw.bf16).astype(tw.f32)
    rest = tw.fma(tw.abs(near) * -unit, outer, tw.abs(x))
    return near * tw.where(rest > 0, 1 + _NUDGE, tw.where(rest < 0, 1 - _NUDGE, 1.0))


@tw.kernel
def _quantize(x: Any, data: Any, scales: Any, largest: Any, tensor_scale: Any) -> None:
    number = tw.grid(max(_count(x), 1))
    most = tw.max(largest[:_SHARES])
    top = most * (1 / _RANGE)
    top = tw.fma(tw.fma(top, -_RANGE, most), 1 / _RANGE, top)  # the quotient, correctly rounded
    outer = tw.where(top >= 2.0**-100, top, tw.where(top > 0, 2.0**-100, 1.0))
    if number == 0:
        tensor_scale[0] = outer
    if _count(x):
        (rows, step, tile), COUNT = _tile(x, number), _BK // NVFP4_BLOCK
        blocks = tile.reshape((_BM, COUNT, NVFP4_BLOCK))
        wanted = _quotient(tw.max(tw.abs(blocks), axis=2), _LARGEST_CODE, outer)
        wanted = tw.minimum(wanted, _LARGEST_SCALE)
        scale = (wanted + tw.sum(blocks * 0, axis=2)).astype(tw.f8e4m3)  # NaN unless finite
        scales[*rows, step * COUNT : (step + 1) * COUNT] = tw.bitcast(scale, tw.u8)
        divisor = tw.where(scale.astype(tw.f32) > 0, scale.astype(tw.f32), 1)
        codes = _quotient(blocks, divisor[:, :, None], outer).reshape((_BM, _BK)).astype(tw.f4e2m1)
        data[*rows, step * (_BK // 2) : (step + 1) * (_BK // 2)] = tw.bitcast(codes, tw.u8)


def quantized(x: Array) -> MXTensor:
    *leading, length = x.shape
    data, scales = (empty(x, (*leading, length // n), "u8") for n in (2, NVFP4_BLOCK))
    largest, tensor_scale = empty(x, (_SHARES,), "f32"), empty(x, (1,), "f32")
    rows, *results = as_rows(x, describe(data), describe(scales))
    _search(rows, largest)
    _quantize(rows, *results, largest, tensor_scale)
    return MXTensor(data, scales, NVFP4, tensor_scale)
