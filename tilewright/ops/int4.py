"""Weights as 4-bit integers, with a scale and a zero for each group of a row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops import four_bit, mx
from tilewright.ops.dispatch import is_traced
from tilewright.ops.operands import array_of
from tilewright.runtime import arguments
from tilewright.runtime.arrays import describe, empty
from tilewright.runtime.devices import outputs
from tilewright.runtime.elements import FLOATS

GROUPS = 32, 64, 128, 256, 512, 1024
_CHECKPOINTS = "gptq", "gptq_v2", "awq"
_SIDE = 64


@dataclass(frozen=True, eq=False)
class Int4Tensor:
    """An (..., N, K) array whose values are `(code - zero) * scale`.

    `data` is (..., N, K / 2) uint8, with the first of each two codes in the low bits. `scales` and
    `zeros` are (..., K / group, N) floats. A group is a power of two from 32 to 1024, or all of K.
    """

    data: Any
    scales: Any
    zeros: Any

    def __post_init__(self) -> None:
        if not is_traced():  # or its arrays have no memory, and an op checks them when it runs
            mx.operand(self, "Int4Tensor")

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, pairs = (self.data if is_traced() else describe(self.data)).shape
        return (*leading, 2 * pairs)

    def dequantize(self, dtype: Any = None) -> Any:
        """The values, as an array of `dtype` or else f32."""
        return mx.dequantize_mx(self, dtype)

    @classmethod
    def from_checkpoint(
        cls, qweight: Any, scales: Any, qzeros: Any, format: str, g_idx: Any = None
    ) -> "Int4Tensor":
        """From a linear layer's arrays in the format `"gptq"`, `"gptq_v2"` or `"awq"`.

        Experts may be stacked on leading axes. Pass GPTQ's `g_idx`, so that a layer whose groups
        were reordered is refused.
        """
        if not isinstance(format, str) or format not in _CHECKPOINTS:
            raise LaunchError(f"unknown format {format!r}; choose from {', '.join(_CHECKPOINTS)}")
        words, packed = array_of(qweight, "qweight", ["i32"]), array_of(qzeros, "qzeros", ["i32"])
        given = array_of(scales, "scales", FLOATS)
        if min(len(words.shape), len(given.shape)) < 2:
            raise LaunchError(f"qweight {words.shape} and scales {given.shape} must be matrices")
        (*leading, groups, n), is_awq = given.shape, format == "awq"
        k = words.shape[-2] * (1 if is_awq else 8)
        wanted = (*leading, *((k, n // 8) if is_awq else (k // 8, n))), (*leading, groups, n // 8)
        if (words.shape, packed.shape) != wanted or n % 8 or k % 2:
            raise LaunchError(
                f"with scales {given.shape}, 4-bit {format} has qweight {wanted[0]} and qzeros "
                f"{wanted[1]}, not {words.shape} and {packed.shape}"
            )
        if g_idx is not None and groups:
            order = outputs.read({"": array_of(g_idx, "g_idx", ["i32", "i64"])})[""]
            if order.shape[-1] != k or (order != np.arange(k) * groups // k).any():
                raise LaunchError(
                    "g_idx reorders the groups (desc_act); sort the weights' and the activations' "
                    "columns by it first"
                )
        data = empty(words, (*leading, n, k // 2), "u8")
        zeros = empty(given, given.shape, given.element)
        if 0 not in (*given.shape, k):
            _repack(words, packed, data, zeros, format=format)
        return cls(data, scales, zeros)


@tw.kernel
def _repack(words: Any, packed_zeros: Any, data: Any, zeros: Any, *, format: str) -> None:
    *batches, height, pairs = data.shape
    step, row, *batch = tw.grid(tw.cdiv(pairs, _SIDE), tw.cdiv(height, _SIDE), *batches)
    n, k = row * _SIDE + tw.arange(_SIDE), step * 2 * _SIDE + tw.arange(2 * _SIDE)
    # AWQ puts a word's even columns before its odd ones.
    shift = 4 * (n % 8 // 2 + n % 2 * 4 if format == "awq" else n % 8)
    if format == "awq":
        codes = words[*batch, k[None, :], n[:, None] // 8] >> shift[:, None]
    else:
        codes = words[*batch, k[None, :] // 8, n[:, None]] >> 4 * (k % 8)
    lines = slice(row * _SIDE, (row + 1) * _SIDE)
    data[*batch, lines, step * _SIDE : (step + 1) * _SIDE] = four_bit.packed_pairs(codes & 15)
    for group in range(step, zeros.shape[-2], tw.cdiv(pairs, _SIDE)):
        stored = packed_zeros[*batch, group, n // 8] >> shift
        zeros[*batch, group, lines] = (stored + (format == "gptq")) & 15  # which stores one less


@mx.operand.register
def _operand(value: Int4Tensor, name: str) -> mx.Operand:
    names = [f"{name}.{x}" for x in ("data", "scales", "zeros")]
    data = mx.bytes_of(value.data, names[0])
    scales = array_of(value.scales, names[1], FLOATS)
    zeros = array_of(value.zeros, names[2], FLOATS)
    arguments.device_of(names, (data, scales, zeros))
    *leading, pairs = data.shape
    groups = scales.shape[-2] if len(scales.shape) > 1 else 0
    fitting = [0] if groups == 1 or not pairs else [x for x in GROUPS if x * groups == 2 * pairs]
    wanted = (*leading[:-1], groups, *leading[-1:])
    if not (fitting and leading and scales.shape == zeros.shape == wanted):
        raise LaunchError(
            f"{name} has data {data.shape}, scales {scales.shape} and zeros {zeros.shape}, but "
            "they must be (..., N, K / 2) and twice (..., K / group, N), for a group that is all "
            f"of K or one of {', '.join(map(str, GROUPS))}"
        )
    return mx.Operand(data, (scales, zeros), four_bit.int4_format(fitting[0]))


@tw.kernel
def _quantize(x: Any, data: Any, scales: Any, zeros: Any, *, GROUP: int, BM: int) -> None:
    *batches, groups, height = scales.shape
    group, row, *batch = tw.grid(groups, tw.cdiv(height, BM), *batches)
    lines = slice(row * BM, (row + 1) * BM)
    tile = x[*batch, lines, group * GROUP : (group + 1) * GROUP].astype(tw.f32)
    low, high = tw.minimum(tw.min(tile, axis=1), 0), tw.maximum(tw.max(tile, axis=1), 0)
    # A group that is not finite gets a scale of NaN. Codes are chosen for the stored scale.
    stored = (high / 15 - low / 15 + tw.sum(tile * 0, axis=1)).astype(scales.dtype)
    scale = tw.where(stored > 0, stored.astype(tw.f32), 1)
    zero = tw.minimum(tw.round(-low / scale), 15)
    codes = tw.minimum(tw.maximum(tw.round(tile / scale[:, None]) + zero[:, None], 0), 15)
    pairs = slice(group * (GROUP // 2), (group + 1) * (GROUP // 2))
    data[*batch, lines, pairs] = four_bit.packed_pairs(codes.astype(tw.i32) & 15)
    scales[*batch, group, lines], zeros[*batch, group, lines] = stored, zero


def check_group(shape: tuple[int, ...], group: Any) -> None:
    if type(group) is not int or group not in GROUPS:
        raise LaunchError(f"group is {group!r}; choose from {', '.join(map(str, GROUPS))}")
    if len(shape) < 2 or shape[-1] % group:
        raise LaunchError(
            f"quantize_int4 got x {tuple(shape)}, but it must be (..., N, K) with K a multiple of "
            f"{group}; pad it with zeros, or choose a smaller group"
        )


def quantize_int4(x: Any, group: int = 128) -> Int4Tensor:
    """Round (..., N, K) floats to 16 even steps over the range of each group, which includes 0.

    The scales and the zeros have the type of `x`.
    """
    x = array_of(x, "x", FLOATS)
    check_group(x.shape, group)
    *leading, n, k = x.shape
    data = empty(x, (*leading, n, k // 2), "u8")
    scales, zeros = (empty(x, (*leading, k // group, n), x.element) for _ in range(2))
    if 0 not in x.shape:
        _quantize(x, data, scales, zeros, GROUP=group, BM=4096 // group)
    return Int4Tensor(data, scales, zeros)
