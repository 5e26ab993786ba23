"""What the matmuls do to their sums: a bias, and then the caller's function."""

from collections.abc import Callable
from typing import Any

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.language.values import pieces
from tilewright.ops.operands import with_an_axis
from tilewright.ops.views import broadcast, without_axis
from tilewright.runtime.arrays import Array
from tilewright.runtime.elements import FLOATS

Bias = tuple[Array, ...]  # empty if there is none


def checked(bias: Any, epilogue: Any, shape: tuple[int, ...], by_row: bool = False) -> Bias:
    """The bias as a view of this shape. Unless `by_row`, one that all rows share is a vector."""
    if epilogue is not None and not callable(epilogue):
        raise LaunchError(f"epilogue is a {type(epilogue).__name__}; it must be a function")
    if bias is None:
        return ()
    view = broadcast(
        with_an_axis(bias, "bias", FLOATS), "bias", shape, "(E, N)" if by_row else "the result"
    )
    is_shared = not by_row and view.strides[-2] == 0
    return (without_axis(view, -2) if is_shared else view,)


def finished(acc: Any, bias: Any, epilogue: Callable | None, batch: Any, m: Any, n: Any) -> Any:
    """In a kernel, for the tile of f32 sums that starts at row `m` and column `n`.

    `m` is None if the rows are gathered, and the epilogue then cannot number them.
    """
    for each in bias:
        rows = [slice(m, m + acc.shape[0])] if each.ndim == len(batch) + 2 else []
        acc += each[*batch, *rows, n : n + acc.shape[1]].astype(tw.f32)
    if epilogue is None:
        return acc
    given = pieces.hide("epilogue", [acc], corner=(m, n))
    return pieces.reveal(epilogue(*given), given)
