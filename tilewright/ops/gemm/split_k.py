"""Adds up the partial results of split-K, in a fixed order so that results repeat."""

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.ops.gemm.epilogues import Bias, finished
from tilewright.ops.views import reshaped
from tilewright.runtime.arrays import describe, row_major_strides

LEAST_SPLIT = 1024  # elements along K, below which a split does not repay the second kernel
_ROWS, _COLUMNS = 4, 256


@tw.kernel
def sum_rows(partial: Any, out: Any, *, SIZE: int = 1024) -> None:
    """For a flat result, whose programs are full however few its rows are."""
    at = tw.grid(tw.cdiv(out.shape[0], SIZE)) * SIZE
    total = tw.zeros((SIZE,), partial.dtype)
    for split in range(partial.shape[0]):
        total += partial[split, at : at + SIZE]
    out[at : at + SIZE] = total


@tw.kernel
def sum_and_finish(partial: Any, out: Any, bias: Any, *, epilogue: Any) -> None:
    column, row = tw.grid(tw.cdiv(out.shape[1], _COLUMNS), tw.cdiv(out.shape[0], _ROWS))
    m, n, total = row * _ROWS, column * _COLUMNS, tw.zeros((_ROWS, _COLUMNS), partial.dtype)
    for split in range(partial.shape[0]):
        total += partial[split, m : m + _ROWS, n : n + _COLUMNS]
    sums = total if out.dtype == tw.i32 else total.astype(tw.f32)
    out[m : m + _ROWS, n : n + _COLUMNS] = finished(sums, bias, epilogue, (), m, n)


def finish_splits(partial: Any, out: Any, bias: Bias, epilogue: Callable | None) -> None:
    """Fill the (M, N) `out` from the (splits, M, N) partial results."""
    whole, (splits, height, width) = describe(out), partial.shape
    if bias or epilogue is not None or whole.strides != row_major_strides(whole.shape):
        sum_and_finish(partial, out, bias, epilogue=epilogue)
    else:
        sum_rows(reshaped(partial, splits, height * width), reshaped(out, height * width))
