"""Where an op's result goes: to a fresh array, or to the caller's `out`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.runtime.arrays import Array, describe, empty
from tilewright.runtime.specialise import overlaps


@tw.kernel
def copy(source: Any, out: Any, factor: Any = None, *, SIDE: int = 64) -> None:
    *batches, height, width = out.shape
    column, row, *batch = tw.grid(tw.cdiv(width, SIDE), tw.cdiv(height, SIDE), *batches)
    m, n = row * SIDE, column * SIDE
    tile = source[*batch, m : m + SIDE, n : n + SIDE]
    out[*batch, m : m + SIDE, n : n + SIDE] = tile if factor is None else float(tile) * factor


def apart_from(written: Sequence[Array], x: Array) -> Array:
    """`x`, or a copy if it overlaps what a kernel writes, whose programs run in no set order."""
    if not any(overlaps([(0, 1)], [each, x]) for each in written):
        return x
    copy(x, fresh := describe(empty(x, x.shape, x.element)))
    return fresh


def dtype_of(out: Any, out_dtype: Any) -> Any:
    return describe(out, "out").element if out_dtype is None and out is not None else out_dtype


class Result(NamedTuple):
    written: Any  # by the op's kernels
    out: Any

    def delivered(self) -> Any:
        if self.written is not self.out and 0 not in describe(self.out).shape:
            copy(self.written, self.out)
        return self.out


def result_for(
    out: Any,
    like: Array,
    shape: tuple[int, ...],
    element: str,
    inputs: Sequence[Any],
    is_usable: bool = True,
) -> Result:
    """Programs run in no set order, so an `out` that overlaps `inputs` is filled afterwards."""
    if out is None:
        return Result(fresh := empty(like, shape, element), fresh)
    array = describe(out, "out")
    if (array.element, array.shape, array.device) != (element, shape, like.device):
        raise LaunchError(
            f"out is {array.element} {array.shape} on {array.device}, "
            f"but the result is {element} {shape} on {like.device}"
        )
    is_apart = not any(overlaps([(0, 1)], [array, x]) for x in inputs if type(x) is Array)
    return Result(out if is_apart and is_usable else empty(like, shape, element), out)
