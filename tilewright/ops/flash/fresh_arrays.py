"""Makes, clears and rounds the arrays that attention's backward pass returns."""

import math
from typing import Any

import tilewright as tw
from tilewright.ops.views import reshaped
from tilewright.runtime.arrays import Array, describe, empty


@tw.kernel
def clear_rows(x: Any, indptr: Any, *, ROWS: int = 32, WIDTH: int = 64) -> None:
    """Zero the rows of (rows, heads, size) that belong to no sequence."""
    m = tw.grid(tw.cdiv(x.shape[0], ROWS)) * ROWS
    start, stop = (0, 0) if indptr is None else (indptr[0], indptr[indptr.shape[0] - 1])
    if m < start or min(m + ROWS, x.shape[0]) > stop:
        rows = m + tw.arange(ROWS)
        unused = tw.where((rows < start) | (rows >= stop), rows, -1)
        for h in range(x.shape[1]):
            for d in range(0, x.shape[2], WIDTH):
                x[unused, h, d : d + WIDTH] = 0.0


@tw.kernel
def sum_to_shape(x: Any, out: Any, *, ROWS: int = 8, WIDTH: int = 128) -> None:
    """Both are (rows, 1, size), but `out` may have a length of 1 where `x` has not."""
    column, row = tw.grid(tw.cdiv(out.shape[2], WIDTH), tw.cdiv(out.shape[0], ROWS))
    total = tw.zeros((ROWS, WIDTH), tw.f32)
    for m in range(row * ROWS, x.shape[0], out.shape[0]):
        for d in range(column * WIDTH, x.shape[2], out.shape[2]):
            total += x[m : m + ROWS, 0, d : d + WIDTH]
    out[row * ROWS : (row + 1) * ROWS, 0, column * WIDTH : (column + 1) * WIDTH] = total


def _as_rows(fresh: Any) -> Array:
    return reshaped(with_axes(fresh), math.prod(fresh.shape[:-1]), 1, math.prod(fresh.shape[-1:]))


def zeroed(fresh: Any) -> Any:
    if 0 not in fresh.shape:
        clear_rows(_as_rows(fresh), None)
    return fresh


def rounded_like(sums: Any, original: Any, q: Array) -> Any:
    """The gradient with its array's type and shape."""
    if with_axes(original).element == "f32" and sums.shape == original.shape:
        return sums
    if 0 in sums.shape:
        return zeroed(fresh_like(original, q))
    sum_to_shape(_as_rows(sums), _as_rows(fresh := fresh_like(original, q)))
    return fresh


def with_axes(x: Any) -> Array:
    return describe(x, lift_scalar=True)


def fresh_like(x: Any, q: Array) -> Any:
    """A fresh array of q's kind, with the shape and type of `x`."""
    array = with_axes(x)
    return empty(q, () if getattr(x, "ndim", 1) == 0 else array.shape, array.element)
