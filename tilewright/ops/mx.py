"""Arrays in the OCP Microscaling formats and NVFP4, and any matmul's operand as kernels take it."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.dialect.formats import BLOCK, MX, NVFP4, block_of
from tilewright.errors import LaunchError
from tilewright.ops import four_bit
from tilewright.ops.dispatch import is_traced, routed
from tilewright.ops.four_bit import is_four_bit
from tilewright.ops.operands import array_of, float_element
from tilewright.ops.views import as_rows
from tilewright.runtime import arguments
from tilewright.runtime.arrays import Array, describe, empty
from tilewright.runtime.elements import FLOATS, is_number, scalar


def packed_bytes(length: int, format: str) -> int:
    """What `length` elements occupy."""
    return length * (4 if is_four_bit(format) else MX[format].bits) // 8


def check_format(format: Any) -> None:
    if not isinstance(format, str) or format not in (*MX, NVFP4):
        raise LaunchError(f"unknown MX format {format!r}; choose from {', '.join(MX)}, {NVFP4}")


class Operand(NamedTuple):
    """An MXTensor, an Int4Tensor or a float array, as kernels take it. Floats have no format."""

    data: Any
    scales: Any = 0  # a kernel's argument cannot be None
    format: str | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.format is None:
            return self.data.shape
        if is_four_bit(self.format):
            return (*self.data.shape[:-1], 2 * self.data.shape[-1])
        return (*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK)

    def arrays(self) -> tuple[Any, ...]:
        return self.data, *(self.scales if isinstance(self.scales, tuple) else [self.scales])

    def tile(self, rows: tuple[Any, ...], step: Any, BK: int, dtype: Any = tw.f32) -> "Operand":
        """In a kernel: the `step`th run of BK elements of the rows that a subscript picks.

        int4 and NVFP4 are decoded to `dtype`. With None, NVFP4 stays as it is.
        """
        if self.format and is_four_bit(self.format) and dtype is not None:
            values = four_bit.decoded(self.data, self.scales, self.format, rows, step, BK, dtype)
            return Operand(values, None)

        def run(x: Any, length: int) -> Any:
            return x[*rows, step * length : (step + 1) * length]

        if self.format is None:
            return Operand(run(self.data, BK), None)
        data = run(self.data, packed_bytes(BK, self.format))
        scales = self.scales[0] if self.format == NVFP4 else self.scales
        return Operand(data, run(scales, BK // block_of(self.format)), self.format)

    def with_tensor_scale(self, x: Any) -> Any:
        """In a kernel: values or their sums, times the scale that `tile` leaves out."""
        if self.format != NVFP4:
            return x
        return x * (self.scales[1][0] if self.scales[1].ndim else self.scales[1])

    def values(self) -> Any:
        """In a kernel: a tile as f32."""
        if self.format is None:
            return self.data.astype(tw.f32)
        return tw.dequantize(self.data, self.scales, self.format)


@tw.kernel
def dequantize(data: Any, scales: Any, out: Any, *, format: str, BM: int, BK: int) -> None:
    *batches, height, width = out.shape
    step, row, *batch = tw.grid(tw.cdiv(width, BK), tw.cdiv(height, BM), *batches)
    rows = (*batch, slice(row * BM, (row + 1) * BM))
    x = Operand(data, scales, format)
    out[*rows, step * BK : (step + 1) * BK] = x.with_tensor_scale(x.tile(rows, step, BK).values())


@dataclass(frozen=True, eq=False)
class MXTensor:
    """A (..., K) array whose blocks of 32 along the last axis each share a power-of-two scale.

    `scales` is (..., K / 32) E8M0 bytes. `data` is the codes packed low bits first: either
    (..., K * bits / 8) bytes, or (..., K / 32, 4 * bits) as in gpt-oss checkpoints. Both are uint8,
    and neither is copied.

    The format `"nvfp4"` has fp4 codes, an e4m3 scale for each 16, and a `tensor_scale` that
    multiplies them all: a number, or an f32 array with one element.
    """

    data: Any
    scales: Any
    format: str
    tensor_scale: Any = None

    def __post_init__(self) -> None:
        if not is_traced():  # or its arrays have no memory, and an op checks them when it runs
            operand(self, "MXTensor")

    @property
    def shape(self) -> tuple[int, ...]:
        scales = self.scales if is_traced() else describe(self.scales)
        return (*scales.shape[:-1], scales.shape[-1] * block_of(self.format))

    def dequantize(self, dtype: Any = None) -> Any:
        """The values, as an array of `dtype` or else f32."""
        return dequantize_mx(self, dtype)


@routed
def dequantize_mx(x: Any, dtype: Any = None) -> Any:
    element = "f32" if dtype is None else float_element(dtype, "dtype")
    return dequantized(operand(x, type(x).__name__), element)


def dequantized(x: Operand, element: str) -> Any:
    out = empty(x.data, x.shape, element)
    if 0 not in x.shape:
        arrays = x.data, x.scales, describe(out)
        if x.format == NVFP4:
            data, scales, rows = as_rows(x.data, x.scales[0], arrays[2])
            arrays = data, (scales, x.scales[1]), rows
        dequantize(
            *(arrays if is_four_bit(x.format) else as_rows(*arrays)), format=x.format, BM=64, BK=128
        )
    return out


@functools.singledispatch
def operand(value: Any, name: str) -> Operand:
    """Describe and check a float array, or a kind of array that is registered here."""
    return Operand(array_of(value, name, FLOATS))


@operand.register
def _operand(value: MXTensor, name: str) -> Operand:
    check_format(value.format)
    block = block_of(value.format)
    names = f"{name}.data", f"{name}.scales"
    data, scales = bytes_of(value.data, names[0]), describe(value.scales, names[1])
    if value.format == NVFP4 and scales.element == "f8E4M3FN":
        scales = dataclasses.replace(scales, element="u8")
    scales = bytes_of(scales, names[1])
    arguments.device_of(names, (data, scales))
    block_bytes = packed_bytes(block, value.format)
    in_blocks = len(data.shape) == len(scales.shape) + 1 and data.shape[-1] == block_bytes
    rows = _joined_blocks(data, names[0]) if in_blocks else data
    blocks, rest = divmod(rows.shape[-1], block_bytes)
    if rest:
        length = rows.shape[-1] * block / block_bytes
        raise LaunchError(
            f"{names[0]} has rows of {rows.shape[-1]} bytes, so in {value.format} K is {length:g}; "
            f"K must be a multiple of {block}"
        )
    if scales.shape != (wanted := (*rows.shape[:-1], blocks)):
        raise LaunchError(
            f"{names[1]} has shape {scales.shape}, but {value.format} data of shape {data.shape} "
            f"needs scales of shape {wanted}: one for every {block} elements, not shuffled"
        )
    if value.format == NVFP4:
        return Operand(rows, (scales, _tensor_scale(value.tensor_scale, name, data)), NVFP4)
    if value.tensor_scale is not None:
        raise LaunchError(f"{name} has a tensor_scale, which only {NVFP4} takes")
    return Operand(rows, scales, value.format)


def _tensor_scale(value: Any, of: str, data: Array) -> Array | float:
    name = f"{of}.tensor_scale"
    if value is None or is_number(value):
        return 1.0 if value is None else float(scalar(value, "f32", name))
    scale = describe(value, name, lift_scalar=True)
    if scale.element != "f32" or set(scale.shape) != {1}:
        raise LaunchError(f"{name} is {scale.element} of shape {scale.shape}; it must be one f32")
    arguments.device_of((f"{of}.data", name), (data, scale))
    return scale.with_axes((1,), (1,))


def bytes_of(value: Any, name: str) -> Array:
    array = describe(value, name)
    if array.element != "u8":
        raise LaunchError(f"{name} is {array.element}; it must be uint8, so view its bytes as that")
    return array


def _joined_blocks(data: Array, name: str) -> Array:
    *leading, blocks, size = data.shape
    if blocks > 1 and 0 not in leading and data.strides[-2] != size * data.strides[-1]:
        raise LaunchError(
            f"{name} has shape {data.shape} and strides {data.strides}, which leave gaps between "
            "a row's blocks; pass a contiguous copy"
        )
    return data.with_axes((*leading, blocks * size), (*data.strides[:-2], data.strides[-1]))
