"""The matmul `a @ b.T`, where either side may be in an MX format, NVFP4 or int4."""

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.dialect.formats import MX, NVFP4
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.four_bit import group_of, int4_format, is_four_bit
from tilewright.ops.gemm import epilogues
from tilewright.ops.gemm.dense_tiles import ping_pongs
from tilewright.ops.gemm.split_k import LEAST_SPLIT, finish_splits
from tilewright.ops.mx import Operand, dequantized, operand
from tilewright.ops.operands import float_element, target_of
from tilewright.ops.results import dtype_of, result_for
from tilewright.ops.tiling import banded, with_load_role
from tilewright.ops.views import with_unit_axis
from tilewright.runtime.arrays import describe, empty
from tilewright.runtime.elements import FLOATS

_FEW_ROWS = 64


def decoded_type(a: Operand, b: Operand) -> Any:
    """In a kernel: the type in which a 4-bit operand meets the other."""
    return next((x.data.dtype for x in (a, b) if x.format is None), tw.bf16)


def multiply_add(a: Operand, b: Operand, acc: Any) -> Any:
    """In a kernel: `acc + a @ b.T` for two tiles."""
    floats = [x.data.dtype for x in (a, b) if x.format is None]
    if tw.f32 in floats or len(set(floats)) == 2:
        return tw.dot(a.values(), b.values().T, acc)
    if len(floats) == 2:
        return tw.dot(a.data, b.data.T, acc)
    scales = {"a_scales": a.scales, "b_scales": b.scales}
    return tw.scaled_dot(a.data, b.data, acc, **scales, a_format=a.format, b_format=b.format)


@with_load_role
@tw.kernel
def scaled_gemm(
    a: Any,
    a_scales: Any,
    b: Any,
    b_scales: Any,
    out: Any,
    bias: Any = (),
    *,
    epilogue: Any = None,
    a_format: str | None,
    b_format: str | None,
    BM: int,
    BN: int,
    BK: int,
    one_row: bool = False,
    decodes: bool = True,
) -> None:
    """`out` is (splits, M, N): each of its matrices gets the sums over an equal share of K.

    With `one_row` of tiles, `b` is read only once. Unless it `decodes`, dots take NVFP4.
    """
    left, right = Operand(a, a_scales, a_format), Operand(b, b_scales, b_format)
    splits, height, width = out.shape
    rows, columns = tw.cdiv(height, BM), tw.cdiv(width, BN)
    tile, split = tw.grid(rows * columns, splits)
    row, column = banded(tile, rows, columns)
    of_a, of_b = slice(row * BM, (row + 1) * BM), slice(column * BN, (column + 1) * BN)
    steps, dtype = tw.cdiv(left.shape[-1], BK), decoded_type(left, right) if decodes else None

    acc = tw.zeros((BM, BN), tw.f32)
    first = max(steps * split // splits, 0)  # so that loads are known not to start before a row
    for step in range(first, steps * (split + 1) // splits):
        with tw.schedule(once=one_row):
            weights = right.tile((of_b,), step, BK, dtype)
        acc = multiply_add(left.tile((of_a,), step, BK, dtype), weights, acc)
    acc = left.with_tensor_scale(right.with_tensor_scale(acc))
    out[split, of_a, of_b] = epilogues.finished(acc, bias, epilogue, (), of_a.start, of_b.start)


def scaled_matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    epilogue: Callable | None = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """`a @ b.T` for (M, K) and (N, K) operands, each an MXTensor, an Int4Tensor or a float array.

    Sums are f32. `bias` and `epilogue` are as in `matmul`.
    """
    a, b = operand(a, "a"), operand(b, "b")
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[1]:
        raise LaunchError(
            f"scaled_matmul got a {a.shape} and b {b.shape}, but they must be (M, K) and (N, K)"
        )
    (m, k), n = a.shape, b.shape[0]
    bias = epilogues.checked(bias, epilogue, (m, n))
    target = target_of(a=a.data, b=b.data, bias=bias and bias[0])
    element = result_element(a, b, dtype_of(out, out_dtype))
    result = result_for(out, a.data, (m, n), element, (*a.arrays(), *b.arrays(), *bias))
    out = result.written
    if m and n:
        a = decoded_once(target, a, b, m)
        decodes = not (target and a.format == NVFP4 and target.multiplies(a.format, b.format))
        tiles = tiles_for(target, a, b, m, n, decodes)
        splits = _splits(target, m, n, k, **tiles)
        whole = with_unit_axis(describe(out), 0)
        partial = whole if splits == 1 else empty(a.data, (splits, m, n), "f32")
        arrays = a.data, a.scales, b.data, b.scales, partial
        settings = dict(tiles, a_format=a.format, b_format=b.format, one_row=m <= tiles["BM"])
        settings["decodes"] = decodes
        if splits == 1:
            scaled_gemm(*arrays, bias, epilogue=epilogue, **settings)
        else:
            scaled_gemm(*arrays, **settings)
            finish_splits(partial, out, bias, epilogue)
    return result.delivered()


def decoded_once(target: Target | None, a: Operand, b: Operand, m: int) -> Operand:
    """`a` in bf16, if the kernel cannot decode both operands, or would be slow to."""
    # Past K, such a row decodes to `-zero * scale`, so the other operand must give zeros there.
    is_wrong = a.format == b.format == int4_format(0)
    is_slow = (
        target is not None
        and m > _FEW_ROWS
        and 0 not in a.shape
        and a.format in MX
        and b.format in MX
        and target.decodes_pairs(MX[b.format].bits)  # as each warp would, for both operands
        and not target.multiplies(a.format, b.format)
    )
    return Operand(describe(dequantized(a, "bf16"))) if is_wrong or is_slow else a


def _float_element(a: Operand, b: Operand) -> str:
    """The type that the operands' values meet in."""
    floats = {x.data.element for x in (a, b) if x.format is None} & set(FLOATS) or {"bf16"}
    return floats.pop() if len(floats) == 1 else "f32"


def result_element(a: Operand, b: Operand, out_dtype: Any) -> str:
    return _float_element(a, b) if out_dtype is None else float_element(out_dtype, "out_dtype")


def tiles_for(
    target: Target | None, a: Operand, b: Operand, m: int, n: int, decodes: bool = True
) -> dict[str, int]:
    """The tile for `m` rows of `a` and `n` rows of `b`."""
    bits = [MX[x.format].bits for x in (a, b) if x.format in MX]
    if target is None:
        tile = (16 if m <= 16 else 128), 128, 128
    elif not decodes:
        tile = _copied_tile(target, m, [4])
    elif _float_element(a, b) == "f32":
        tile = 64, 128, 64
    elif is_four_bit(a.format) or is_four_bit(b.format):
        formats = [x.format for x in (a, b) if x.format]
        rows, columns, depth = _four_bit_tile(target, m if b.format else n, formats)
        tile = (rows, columns, depth) if b.format else (columns, rows, depth)
    elif target.multiplies(a.format, b.format):
        tile = _copied_tile(target, m, bits) if target.bulk_copy else _scaled_tile(m, bits)
    elif _float_element(a, b) == "bf16" and bits and all(map(target.decodes_pairs, bits)):
        rows, columns, depth = _paired_tile(target, m if b.format else n, bits)
        tile = (rows, columns, depth) if b.format else (columns, rows, depth)
    elif not target.asynchronous_mma:  # a warp decodes all that it multiplies
        tile = 2 * target.lanes, 64 if len(bits) == 2 and not target.converts_fp8 else 128, 64
    elif len(bits) == 2:
        tile = 128, 128, 64
    elif not bits:
        tile = (64, 256, 64) if m <= 64 else (128, 256, 64)
    else:
        float_rows, depth = _decoding_tile(n if a.format else m, bits[0], _float_element(a, b))
        tile = (128, float_rows, depth) if a.format else (float_rows, 128, depth)
    return dict(zip(("BM", "BN", "BK"), tile))


def _four_bit_tile(target: Target, rows: int, formats: list[str]) -> tuple[int, int, int]:
    """For so many rows that multiply an operand which the kernel itself decodes."""
    decodes_both = len(formats) == 2
    most = 256 if target.asynchronous_mma and not decodes_both else 128
    most = 64 if not (target.bulk_copy or target.issue_costs) else most  # or four warps spill
    height = min(max(16, 1 << max(rows - 1, 0).bit_length()), most)
    depth = 128 if height <= most // 2 and not decodes_both else 64
    if target.asynchronous_mma and height <= 32 and not decodes_both:
        # Long steps keep more bytes in flight, but each of their scales takes a register.
        depth = 256 if 0 < group_of(formats[0]) < 128 else 512
    return height, 128, depth


def _copied_tile(target: Target, m: int, bits: list[int]) -> tuple[int, int, int]:
    """For instructions that take scales, in steps of 128 bytes of the wider format."""
    rows = 32 if m <= _FEW_ROWS and not target.asynchronous_mma else 128
    return rows, 128, 256 if max(bits) == 4 else 128


def _scaled_tile(m: int, bits: list[int]) -> tuple[int, int, int]:
    """For instructions that take scales: the largest that do not spill, in steps that give each
    lane a word of scales."""
    if m <= 16 and max(bits) == 4:
        return 16, 128, 512
    if m <= 64:
        return 32, 128, 256
    return 256 if m > 128 and max(bits) == 4 else 128, 128 if 6 in bits else 256, 256


def _paired_tile(target: Target, rows: int, bits: list[int]) -> tuple[int, int, int]:
    """For so many rows that multiply an operand which each warp decodes for all of them. A step has
    whole words of scales."""
    if rows <= _FEW_ROWS:
        return max(16, 1 << (rows - 1).bit_length()), 128, 256
    if len(bits) == 2:
        return 128, 128, 128
    return 192 if rows > 128 and bits == [4] and ping_pongs(target) else 128, 256, 128


def _decoding_tile(float_rows: int, bits: int, element: str) -> tuple[int, int]:
    """The 16-bit operand's rows and the step along K, for 128 MX rows decoded in registers.

    Few rows leave the matmul waiting for memory, so those take long steps.
    """
    if float_rows <= 32:
        return 16 if float_rows <= 16 else 32, 512 if bits == 4 else 256
    if float_rows <= 64:
        return 64, 256
    step = 128 if bits == 4 and element == "bf16" else 64  # f16 is split into two tiles
    return (128, 128) if float_rows <= 128 else (256, step)


def _splits(target: Target | None, m: int, n: int, k: int, BM: int, BN: int, BK: int) -> int:
    """More than one only where the tiles would leave at least half of the chip idle."""
    if target is None:
        return 1
    room = target.multiprocessors // (tw.cdiv(m, BM) * tw.cdiv(n, BN))
    return max(1, min(room, k // max(BK, LEAST_SPLIT)))
