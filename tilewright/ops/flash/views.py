"""Other views of attention's arrays, so that one program serves every form of them."""

from collections.abc import Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.ops.operands import array_of
from tilewright.runtime.arrays import Array


def with_unit_axis(x: Array, axis: int) -> Array:
    return x.with_axes(
        (*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 0, *x.strides[axis:])
    )


def permuted(x: Array, *axes: int) -> Array:
    return x.with_axes([x.shape[i] for i in axes], [x.strides[i] for i in axes])


def with_an_axis(value: Any, name: str, elements: Sequence[str]) -> Array:
    """An array of one of these types, which the caller may give with no axes."""
    return array_of(value.reshape(1) if getattr(value, "ndim", 1) == 0 else value, name, elements)


def broadcast(x: Array, name: str, shape: Sequence[int], axes: str) -> Array:
    """`x` with this shape, by NumPy's rules. Errors spell the shape as `axes`."""
    missing = len(shape) - len(x.shape)
    sizes, strides = (1,) * missing + x.shape, (0,) * missing + x.strides
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(sizes, shape)):
        raise LaunchError(
            f"{name} has shape {x.shape}; it must broadcast to {axes}, which is {tuple(shape)}"
        )
    return x.with_axes(shape, [0 if size == 1 else step for size, step in zip(sizes, strides)])
