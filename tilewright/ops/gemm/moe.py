"""The grouped matmul of a mixture of experts (MoE)."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.dialect.formats import FP8, MX, NVFP4
from tilewright.errors import LaunchError
from tilewright.ops.four_bit import is_four_bit
from tilewright.ops.gemm import block_scales, epilogues
from tilewright.ops.gemm.dense import contiguous_rows
from tilewright.ops.gemm.routing import route
from tilewright.ops.gemm.scaled import (
    decoded_once,
    decoded_type,
    multiply_add,
    result_element,
    tiles_for,
)
from tilewright.ops.mx import Operand, dequantized, operand
from tilewright.ops.operands import array_of, check_fp8_flavour, float_element, target_of
from tilewright.ops.results import dtype_of, result_for
from tilewright.ops.tiling import banded, with_load_role
from tilewright.ops.views import as_rows, reshaped
from tilewright.runtime.arrays import HOST, Array, describe, empty, row_major_strides, to_numpy
from tilewright.runtime.elements import FLOATS

_IMBALANCE = 1.25  # tiles are sized for an expert this much busier than the mean
_FEW_ROWS = 64  # in a tile; most experts then have only one, and their weights are read once


@with_load_role
@tw.kernel
def moe_gemm(
    a: Any,
    a_scales: Any,
    w: Any,
    w_scales: Any,
    order: Any,
    tile_experts: Any,
    tile_ends: Any,
    topk_weights: Any,
    k: Any,
    out: Any,
    bias: Any = (),
    blocks: Any = (),
    *,
    epilogue: Any = None,
    a_format: str | None,
    w_format: str | None,
    BM: int,
    BN: int,
    BK: int,
    parts: int = 1,
    by_choice: bool = False,
) -> None:
    """`out` has a row for each assignment, and so has `a` if it is `by_choice`.

    `topk_weights` is a scalar if there are none. `blocks` is empty, or the scales of fp8 blocks.
    """
    left, right = Operand(a, a_scales, a_format), Operand(w, w_scales, w_format)
    rows, columns = tile_ends[w.shape[0]], tw.cdiv(out.shape[1], BN)
    row, column = banded(tw.grid(rows * columns), rows, columns)
    # Padding is -1, and so is its token: those rows read zeros and are not written.
    assignments, expert = order[row * BM : (row + 1) * BM], tile_experts[row]
    tokens, choices = divmod(assignments, k)
    of_a = (assignments,) if by_choice else (tokens, choices)[: a.ndim - 1]
    PART = BN // parts
    starts = [column * BN + part * PART for part in range(parts)]
    present, dtype = expert < w.shape[0], decoded_type(left, right)

    accs = [tw.zeros((BM, PART), tw.f32) for _ in starts]
    for step in range(tw.where(present, tw.cdiv(left.shape[-1], BK), 0)):
        with tw.schedule(once=BM <= _FEW_ROWS):
            weights = [right.tile((expert, slice(n, n + PART)), step, BK, dtype) for n in starts]
        inputs = left.tile(of_a, step, BK, dtype)
        if blocks:
            scales = blocks[0][*of_a, step], [blocks[1][expert, step, n // BK] for n in starts]
            accs = block_scales.multiply_add(
                inputs.data, [x.data.T for x in weights], *scales, accs
            )
        else:
            accs = [multiply_add(inputs, *pair) for pair in zip(weights, accs)]
    for n, acc in zip(starts, accs):
        acc = left.with_tensor_scale(right.with_tensor_scale(acc))
        acc = epilogues.finished(acc, bias, epilogue, (expert,), None, n)
        if epilogue is not None or NVFP4 in (a_format, w_format):
            acc = tw.where(present, acc, 0)
        if topk_weights.ndim:
            acc *= tw.where(present, topk_weights[tokens, choices], 0)[:, None]
        out[assignments, n : n + PART] = acc


def moe_matmul(
    a: Any,
    w: Any,
    topk_ids: Any,
    topk_weights: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    bias: Any = None,
    epilogue: Callable | None = None,
    out: Any = None,
    out_dtype: Any = None,
) -> Any:
    """`out[t, j] = topk_weights[t, j] * (w[topk_ids[t, j]] @ a[t])`, a (T, k, N) array.

    `a` is (T, K), or (T, k, K) with a row for each choice, and `w` is (E, N, K). Each is an
    MXTensor, an Int4Tensor or floats. Id -1 gives zeros. The host never waits for the device.

    `bias` is (E, N). It and then `epilogue` come before the weights. With `a_scale` (T, K / 128) or
    (T, k, K / 128) and `b_scale` (E, K / 128, N / 128), `a` and `w` are fp8.
    """
    if by_blocks := a_scale is not None or b_scale is not None:
        a, w = Operand(array_of(a, "a", list(FP8))), Operand(array_of(w, "w", list(FP8)))
    else:
        a, w = operand(a, "a"), operand(w, "w")
    ids = array_of(topk_ids, "topk_ids", ("i32", "i64"))
    weights = None if topk_weights is None else array_of(topk_weights, "topk_weights", FLOATS)
    _check_shapes(a.shape, w.shape, ids.shape, weights.shape if weights else None)
    (tokens, k), (experts, n, length) = ids.shape, w.shape
    blocks = (
        block_scales.checked(a_scale, b_scale, a.shape, (experts, length, n)) if by_blocks else ()
    )
    bias = epilogues.checked(bias, epilogue, (experts, n), by_row=True)
    others = dict(zip(("a_scale", "b_scale"), blocks), bias=bias and bias[0])
    target = target_of(a=a.data, w=w.data, topk_ids=ids, topk_weights=weights, **others)
    check_fp8_flavour(target, a=a.data.element, w=w.data.element)
    if ids.device == HOST:
        _check_ids(ids, experts)
    element = result_element(a, w, dtype_of(out, out_dtype))
    inputs = *a.arrays(), *w.arrays(), weights, *blocks, *bias
    is_dense = out is None or describe(out, "out").strides == row_major_strides((tokens, k, n))
    result = result_for(out, a.data, (tokens, k, n), element, inputs, is_dense)
    if tokens and k and n:
        busiest = round(_IMBALANCE * tokens * k / max(experts, 1))
        a = decoded_once(target, a, w, busiest)
        if is_four_bit(a.format) and a.format != NVFP4:  # its scales do not lie along its rows
            a = Operand(describe(dequantized(a, result_element(a, w, None))))
        if by_blocks and target:  # matrix instructions transpose only 16-bit operands
            a, w = Operand(contiguous_rows(a.data)), Operand(contiguous_rows(w.data))
        if by_blocks:
            tiles = block_scales.tiles_for(
                target, (a.data, w.data), busiest, n, min(experts, tokens * k), gathers=True
            )
        else:
            tiles = tiles_for(target, a, w, busiest, n)
        if len(a.shape) == 3 and a.format in MX and target and target.multiplies(a.format):
            data, scales = as_rows(a.data, a.scales)  # a second list of indices would spill
            a, tiles["by_choice"] = Operand(data, scales, a.format), len(data.shape) == 2
        routes = route(ids, experts, tiles["BM"])
        arrays = a.data, a.scales, w.data, w.scales, *routes, weights or 0
        rows = reshaped(result.written, tokens * k, n)
        settings = dict(tiles, a_format=a.format, w_format=w.format, epilogue=epilogue)
        moe_gemm(*arrays, k, rows, bias, blocks, **settings)
    return result.delivered()


def _check_shapes(
    a: tuple[int, ...], w: tuple[int, ...], ids: tuple[int, ...], weights: tuple[int, ...] | None
) -> None:
    if len(w) != 3 or len(ids) != 2 or a not in ((ids[0], w[2]), (*ids, w[2])):
        raise LaunchError(
            f"moe_matmul got a {a}, w {w} and topk_ids {ids}, but they must be "
            "(T, K) or (T, k, K), (E, N, K) and (T, k)"
        )
    if weights not in (None, ids):
        raise LaunchError(f"topk_weights has shape {weights}; it must match topk_ids, {ids}")


def _check_ids(ids: Array, experts: int) -> None:
    values = to_numpy(ids)
    if len(wild := np.argwhere((values < -1) | (values >= experts))):
        token, choice = wild[0]
        raise LaunchError(
            f"topk_ids[{token}, {choice}] is {values[token, choice]}, but w has {experts} experts; "
            f"an id is from 0 to {experts - 1}, or -1 for none"
        )


@with_load_role
@tw.kernel
def moe_weight_gemm(
    dout: Any, a: Any, order: Any, tile_ends: Any, k: Any, dw: Any, *, BM: int, BN: int, BK: int
) -> None:
    """A program adds up one tile of one expert, over its run of the sorted assignments."""
    experts, height, width = dw.shape
    rows, columns = tw.cdiv(height, BN), tw.cdiv(width, BK)
    tile, expert = tw.grid(rows * columns, experts)
    row, column = banded(tile, rows, columns)
    ns, ks = slice(row * BN, (row + 1) * BN), slice(column * BK, (column + 1) * BK)
    acc = tw.zeros((BN, BK), tw.f32)
    for step in range(tile_ends[expert - 1], tile_ends[expert]):  # the first starts at 0
        at = divmod(order[step * BM : (step + 1) * BM], k)
        acc = tw.dot(dout[*at, ns].T, a[*at[: a.ndim - 1], ks], acc)
    dw[expert, ns, ks] = acc


def moe_weight_gradient(dout: Any, a: Any, topk_ids: Any, experts: int, out_dtype: Any) -> Any:
    """For each expert, the sum of `outer(dout[t, j], a[t])` over its assignments, in a fixed order.

    `dout` has the type of `a`.
    """
    dout, a, ids = describe(dout, "dout"), describe(a, "a"), describe(topk_ids, "topk_ids")
    _, k, n = dout.shape
    dw = empty(dout, (experts, n, a.shape[-1]), float_element(out_dtype, "out_dtype"))
    if 0 not in describe(dw).shape:
        target = target_of(dout=dout, a=a, topk_ids=ids)
        is_wide = target and target.asynchronous_mma and a.element != "f32" and a.shape[-1] > 128
        depth = 32 if a.element == "f32" else 64
        tiles = {"BM": depth, "BN": 128, "BK": 256 if is_wide else 128 if a.shape[-1] > 16 else 16}
        routes = route(ids, experts, depth)
        moe_weight_gemm(dout, a, routes.order, routes.tile_ends, k, dw, **tiles)
    return dw
