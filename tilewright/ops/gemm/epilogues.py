"""What the matmuls do to their sums: a bias, and then the caller's function."""

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.language.values import pieces
from tilewright.ops.operands import array_of
from tilewright.ops.tiling import add_splits
from tilewright.runtime.arrays import Array, describe, row_major_strides
from tilewright.runtime.elements import FLOATS

Bias = tuple[Array, ...]  # empty if there is none
_ROWS, _COLUMNS = 4, 256


def checked(bias: Any, epilogue: Any, shape: tuple[int, ...], by_row: bool = False) -> Bias:
    """The bias as a view of this shape. Unless `by_row`, one that all rows share is a vector."""
    if epilogue is not None and not callable(epilogue):
        raise LaunchError(f"epilogue is a {type(epilogue).__name__}; it must be a function")
    if bias is None:
        return ()
    bias = array_of(bias.reshape(1) if getattr(bias, "ndim", 1) == 0 else bias, "bias", FLOATS)
    axes = [(1, 0)] * (len(shape) - len(bias.shape)) + list(zip(bias.shape, bias.strides))
    if len(axes) > len(shape) or any(size not in (1, n) for (size, _), n in zip(axes, shape)):
        raise LaunchError(f"bias has shape {bias.shape}, which does not broadcast to {shape}")
    axes = [(n, stride if size == n else 0) for (size, stride), n in zip(axes, shape)]
    if not by_row and (shape[-2] == 1 or axes[-2][1] == 0):
        del axes[-2]
    return (bias.with_axes(*zip(*axes)),)


def finished(acc: Any, bias: Any, epilogue: Callable | None, batch: Any, m: Any, n: Any) -> Any:
    """In a kernel, for the tile of f32 sums that starts at row `m` and column `n`."""
    for each in bias:
        rows = [slice(m, m + acc.shape[0])] if each.ndim == len(batch) + 2 else []
        acc += each[*batch, *rows, n : n + acc.shape[1]].astype(tw.f32)
    if epilogue is None:
        return acc
    given = pieces.hide("epilogue", [acc], corner=(m, n))
    return pieces.reveal(epilogue(*given), given)


@tw.kernel
def sum_and_finish(partial: Any, out: Any, bias: Any, *, epilogue: Any) -> None:
    column, row = tw.grid(tw.cdiv(out.shape[1], _COLUMNS), tw.cdiv(out.shape[0], _ROWS))
    m, n, total = row * _ROWS, column * _COLUMNS, tw.zeros((_ROWS, _COLUMNS), partial.dtype)
    for split in range(partial.shape[0]):
        total += partial[split, m : m + _ROWS, n : n + _COLUMNS]
    sums = total if out.dtype == tw.i32 else total.astype(tw.f32)
    out[m : m + _ROWS, n : n + _COLUMNS] = finished(sums, bias, epilogue, (), m, n)


def finish_splits(partial: Any, out: Any, bias: Bias, epilogue: Callable | None) -> None:
    """Fill the (M, N) `out` from the (splits, M, N) partial results of split-K."""
    whole = describe(out)
    if bias or epilogue is not None or whole.strides != row_major_strides(whole.shape):
        sum_and_finish(partial, out, bias, epilogue=epilogue)
    else:
        add_splits(partial, out)
