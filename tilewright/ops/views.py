"""Other views of described arrays, so that one kernel serves every form of them."""

from collections.abc import Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.arrays import MAX_SIZE, Array, describe, row_major_strides


def permuted(x: Array, *axes: int) -> Array:
    return x.with_axes([x.shape[i] for i in axes], [x.strides[i] for i in axes])


def transposed(x: Array) -> Array:
    return permuted(x, *range(len(x.shape) - 2), -1, -2)


def broadcast(x: Array, name: str, shape: Sequence[int], axes: str) -> Array:
    """`x` with this shape, by NumPy's rules. Errors spell the shape as `axes`."""
    missing = len(shape) - len(x.shape)
    sizes, strides = (1,) * missing + x.shape, (0,) * missing + x.strides
    if missing < 0 or any(size not in (1, wanted) for size, wanted in zip(sizes, shape)):
        raise LaunchError(
            f"{name} has shape {x.shape}; it must broadcast to {axes}, which is {tuple(shape)}"
        )
    return x.with_axes(shape, [0 if size == 1 else step for size, step in zip(sizes, strides)])


def without_axis(x: Array, axis: int) -> Array:
    """The first element along it."""
    return permuted(x, *(i for i in range(len(x.shape)) if i != axis % len(x.shape)))


def with_unit_axis(x: Array, axis: int) -> Array:
    return x.with_axes(
        (*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 0, *x.strides[axis:])
    )


def reshaped(fresh: Any, *shape: int) -> Array:
    """A view of a row-major array that the op has allocated."""
    array = describe(fresh)
    axes = zip(array.shape, array.strides, row_major_strides(array.shape))
    assert 0 in array.shape or all(size == 1 or x == y for size, x, y in axes), array
    return array.with_axes(shape, row_major_strides(shape))


def as_rows(*arrays: Array) -> list[Array]:
    """Views of arrays with the same leading axes, with as few of those as strides allow, but one.

    So a tile of rows is full even where the last leading axis is short.
    """
    sizes: list[int] = []
    strides: list[list[int]] = []  # of each axis, in each array
    for axis, size in enumerate(arrays[0].shape[:-1]):
        if size == 1:
            continue
        steps = [x.strides[axis] for x in arrays]
        if sizes and strides[-1] == [step * size for step in steps] and sizes[-1] * size < MAX_SIZE:
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            strides.append(steps)
    if not sizes:
        sizes, strides = [1], [[0] * len(arrays)]
    return [
        x.with_axes([*sizes, x.shape[-1]], [*steps, x.strides[-1]])
        for x, steps in zip(arrays, zip(*strides))
    ]


def is_start_of(x: Array, whole: Array) -> bool:
    """Whether `x`, which has the same leading axes, is a view of only the first columns."""
    if x.address != whole.address or x.element != whole.element:
        return False
    steps = zip(whole.shape, x.strides, whole.strides)
    return 0 < x.shape[-1] < whole.shape[-1] and all(n == 1 or a == b for n, a, b in steps)
