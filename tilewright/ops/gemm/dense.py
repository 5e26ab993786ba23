"""Matmul of float arrays, fp8 included, and of int8."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dialect.formats import FP8, OCP, check_precision
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops import views
from tilewright.ops.gemm import block_scales, epilogues
from tilewright.ops.gemm.dense_tiles import choose_tiles, needs_tma
from tilewright.ops.gemm.split_k import finish_splits
from tilewright.ops.operands import (
    check_fp8_flavour,
    float_element,
    target_of,
    with_an_axis,
)
from tilewright.ops.results import copy, dtype_of, result_for
from tilewright.ops.tiling import banded, with_load_role
from tilewright.runtime.arrays import Array, describe, empty
from tilewright.runtime.elements import FLOATS, WIDTHS, is_number, scalar
from tilewright.runtime.specialise import ALIGNMENT, parameter_for

_ELEMENTS = (*FLOATS, *FP8)
_LEAST_REUSE = 512  # uses of each element, from which an aligned copy repays itself
_LONG_K, _LONG_PRODUCT = 4096, 2**36  # from which multicast gains an fp8 product 1 to 2%


def _by_line(scale: Any, out: Any) -> bool:
    return scale.ndim == out.ndim - 1


def _single(scale: Any) -> Any:
    return scale[*[0] * scale.ndim] if scale.ndim else scale


@with_load_role
@tw.kernel
def gemm(
    a: Any,
    b: Any,
    out: Any,
    a_scale: Any = 1.0,
    b_scale: Any = 1.0,
    bias: Any = (),
    *,
    BM: int,
    BN: int,
    BK: int,
    epilogue: Any,
    parts: int = 1,
    transposed: bool = False,
    flush: bool = False,
    scaled: bool = False,
    by_blocks: bool = False,
    precision: str = "exact",
    split: bool = False,
    cluster: int = 1,
) -> None:
    """A tile's columns are cut into `parts` accumulators, which share each load of `a`.

    With `transposed` it computes `b.T @ a.T`, so that `wgmma` takes any BM that is a multiple of 8.
    With `flush`, the last tiles move up to end with the rows, and some are computed twice.
    With `split`, each matrix of `out` gets the partial result of an equal share of K (split-K).
    With `by_blocks`, each step along K has scales of its own.
    """
    *batches, height, width = out.shape
    rows, columns = tw.cdiv(height, BM), tw.cdiv(width, BN)
    tile, *batch = tw.grid(rows * columns, *batches, 1)[:-1]
    row, column = banded(tile, rows, columns)
    m, PART = row * BM, BN // parts
    if flush and epilogue is None:  # which may have effects
        unit = math.gcd(BM, ALIGNMENT)
        m = min(m, tw.cdiv(max(height - BM, 0), unit) * unit)
    starts = [column * BN + part * PART for part in range(parts)]
    # A batch axis of length 1 is shared.
    of_a, of_b = ([min(i, size - 1) for i, size in zip(batch, x.shape)] for x in (a, b))

    total = tw.i32 if a.dtype == tw.i8 and not by_blocks else tw.f32
    accs = [tw.zeros((PART, BM) if transposed else (BM, PART), total) for _ in starts]
    first, end = 0, a.shape[-1]
    if split:
        share = tw.cdiv(tw.cdiv(end, BK), batches[0]) * BK
        first, end = batch[0] * share, min((batch[0] + 1) * share, end)
    for k in tw.range(first, end, BK, split=cluster):
        left = a[*of_a, m : m + BM, k : k + BK]
        rights = [b[*of_b, k : k + BK, n : n + PART] for n in starts]
        if by_blocks:
            of_rows = a_scale[*batch, m : m + BM, k // BK]
            of_parts = [b_scale[*batch, k // BK, n // BK] for n in starts]
            accs = block_scales.multiply_add(left, rights, of_rows, of_parts, accs, precision)
        else:
            pairs = [(right.T, left.T) if transposed else (left, right) for right in rights]
            accs = [tw.dot(*pair, x, precision=precision) for pair, x in zip(pairs, accs)]
    for n, acc in zip(starts, [x.T if transposed else x for x in accs]):
        acc = acc.astype(tw.f32) if out.dtype != tw.i32 else acc
        if scaled:
            acc *= (
                a_scale[*batch, m : m + BM][:, None] if _by_line(a_scale, out) else _single(a_scale)
            )
            acc *= b_scale[*batch, n : n + PART] if _by_line(b_scale, out) else _single(b_scale)
        out[*batch, m : m + BM, n : n + PART] = epilogues.finished(acc, bias, epilogue, batch, m, n)


_gemm_in_pairs = gemm.with_options(multicast=True)


def matmul(
    a: Any,
    b: Any,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Callable | None = None,
    precision: str = "exact",
) -> Any:
    """`a @ b` for (..., M, K) and (..., K, N) arrays, whose leading axes broadcast. Sums are f32.
    Those of int8 are i32, and so is the result unless there is a scale, a bias, an epilogue or
    `out_dtype`.

    A scale multiplies the sums. It is a number, or an f32 array with one element, or with one for
    each row of `a` or each column of `b`. Or they are for blocks of 128: `a_scale` is
    (..., M, K / 128) and `b_scale` (..., K / 128, N / 128), rounded up.

    `bias` is a float array that broadcasts to the result, and is added to the scaled sums.

    `epilogue` is an elementwise function in the kernel language. It takes those f32 sums and
    returns what to store, as in `lambda x: tw.maximum(x, 0)`.

    `precision` is for f32 operands: "exact", "tf32x3" or "tf32".
    """
    a, b = describe(a, "a"), describe(b, "b")
    shape = (*_batches(a, b), a.shape[-2], b.shape[-1])
    scaled = a_scale is not None or b_scale is not None
    scales: tuple[Any, ...]
    if by_blocks := scaled and block_scales.are_given(a_scale, b_scale, a.shape, b.shape):
        scales = block_scales.checked(a_scale, b_scale, a.shape, b.shape)
        scales = tuple(views.broadcast(x, "", (*shape[:-2], *x.shape[-2:]), "") for x in scales)
    else:
        scales = _scale(a_scale, "a_scale", shape, -1), _scale(b_scale, "b_scale", shape, -2)
    bias = epilogues.checked(bias, epilogue, shape)
    target = target_of(a=a, b=b, a_scale=scales[0], b_scale=scales[1], bias=bias and bias[0])
    is_plain = not (scaled or bias) and epilogue is None
    element = _result_element(a.element, b.element, dtype_of(out, out_dtype), target, is_plain)
    check_precision(precision)
    precision = precision if a.element == "f32" else "exact"
    result = result_for(out, a, shape, element, (a, b, *scales, *bias))
    out = result.written
    if 0 not in shape:
        a, b = _with_rank(a, len(shape)), _with_rank(b, len(shape))
        if (WIDTHS[a.element] == 1 or precision != "exact") and target is not None:
            # Matrix instructions transpose only 16-bit operands.
            a, b = contiguous_rows(a), views.transposed(contiguous_rows(views.transposed(b)))
        if target is not None and min(*shape[-2:], a.shape[-1]) >= _LEAST_REUSE:
            a, b = _aligned(a), _aligned(b)
        may_split = len(shape) == 2 and not by_blocks
        along_k = a.strides[-1] == 1, b.strides[-2] == 1
        alignments = tuple(math.gcd(max(x.strides[-2:]) * WIDTHS[x.element], 128) for x in (a, b))
        tiles, splits = choose_tiles(
            target, a.element, shape, a.shape[-1], may_split, along_k, alignments
        )
        if by_blocks:
            tiles = block_scales.tiles_for(
                target, (a, b), shape[-2], shape[-1], math.prod(shape[:-2])
            )
            tiles["by_blocks"] = True
        if target is not None and needs_tma(target, tiles):
            a, b = _aligned(a), _aligned(b)
        settings = dict(tiles, scaled=scaled and not by_blocks, precision=precision)
        if splits == 1:
            kernel = _gemm_in_pairs if _repays_multicast(target, a, b) and not by_blocks else gemm
            kernel(a, b, out, *scales, bias, epilogue=epilogue, **settings)
        else:
            partial = empty(
                a, (splits, *shape), "i32" if a.element == "i8" and not scaled else "f32"
            )
            a, b = _with_rank(a, 3), _with_rank(b, 3)
            scales = tuple(_for_each_split(x, splits) for x in scales)
            gemm(a, b, partial, *scales, epilogue=None, **settings, split=True)
            finish_splits(partial, out, bias, epilogue)
    return result.delivered()


def _repays_multicast(target: Target | None, a: Array, b: Array) -> bool:
    if target is None or not target.clusters or a.element not in FP8:
        return False
    return a.shape[-1] >= _LONG_K and a.shape[-2] * a.shape[-1] * b.shape[-1] >= _LONG_PRODUCT


def _result_element(a: str, b: str, out_dtype: Any, target: Target | None, is_plain: bool) -> str:
    if a == b == "i8":
        if out_dtype is None:
            return "i32" if is_plain else "bf16"
        return float_element(out_dtype, "out_dtype", (*FLOATS, *["i32"] * is_plain))
    check_fp8_flavour(target, a=a, b=b)
    one_flavour = a in FP8 and b in FP8 and (a in OCP) == (b in OCP)
    if not (one_flavour or (a == b and a in FLOATS)):
        raise LaunchError(
            f"matmul takes arrays of one type, {' or '.join(FLOATS)} or i8, or fp8 arrays of one "
            f"flavour, OCP or FNUZ, but a is {a}, b is {b}"
        )
    if out_dtype is None:
        return "bf16" if one_flavour else a
    element = float_element(out_dtype, "out_dtype", _ELEMENTS)
    check_fp8_flavour(target, out_dtype=element)
    return element


def _batches(a: Array, b: Array) -> tuple[int, ...]:
    problem = "they must be (..., M, K) and (..., K, N)"
    if len(a.shape) >= 2 and len(b.shape) >= 2 and a.shape[-1] == b.shape[-2]:
        if a.shape[:-2] == b.shape[:-2]:
            return a.shape[:-2]
        try:
            return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            problem = "their leading axes do not broadcast"
    raise LaunchError(f"matmul got a {a.shape} and b {b.shape}, but {problem}")


def _scale(value: Any, name: str, shape: tuple[int, ...], shared: int) -> Array | float:
    """A number, or a view with the result's `shape` less the axis along which it is `shared`, or
    one with all its axes and a single element."""
    if value is None or is_number(value):
        return 1.0 if value is None else float(scalar(value, "f32", name))
    scale, matrix = with_an_axis(value, name, ["f32"]), list(shape)
    matrix[shared] = 1
    if shared == -1 and len(scale.shape) == 1:  # unlike in NumPy, it lies along the rows
        view = views.broadcast(scale, name, shape[:-1], "(..., M)")
    else:
        spelled = "(..., M, 1)" if shared == -1 else "(..., 1, N)"
        view = views.without_axis(views.broadcast(scale, name, matrix, spelled), shared)
    if math.prod(scale.shape) == 1:
        return scale.with_axes([1] * len(shape), [1] * len(shape))
    return view


def _for_each_split(scale: Array | float, splits: int) -> Array | float:
    if isinstance(scale, float):
        return scale
    return scale.with_axes((splits, *scale.shape), (0, *scale.strides))


def _with_rank(x: Array, rank: int) -> Array:
    """Give every shared batch axis length 1, whether it is missing or has stride 0."""
    if rank == 2:
        return x
    missing = rank - len(x.shape)
    batches = [size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides)]
    return x.with_axes([1] * missing + batches + [*x.shape[-2:]], [0] * missing + [*x.strides])


def contiguous_rows(x: Array) -> Array:
    return x if x.strides[-1] == 1 or 0 in x.shape else _copied(x, x.shape[-1])


def _aligned(x: Array) -> Array:
    """Only rows of whole 16-byte words can be copied asynchronously. Zeros fill the last word."""
    if x.strides[-2] == 1 != x.strides[-1]:
        return views.transposed(_aligned(views.transposed(x)))
    if parameter_for("x", x, None, True).aligned:
        return x
    word = ALIGNMENT // WIDTHS[x.element]
    return _copied(x, tw.cdiv(x.shape[-1], word) * word)


def _copied(x: Array, width: int) -> Array:
    out = describe(empty(x, (*x.shape[:-1], width), x.element))
    copy(x, out)
    return out
