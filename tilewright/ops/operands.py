"""Checks and views that the library's ops share."""

from collections.abc import Sequence
from typing import Any

from tilewright.dialect.formats import FP8, OCP
from tilewright.dialect.targets import Target
from tilewright.driver.targets import table_on
from tilewright.errors import LaunchError
from tilewright.runtime import arguments
from tilewright.runtime.arrays import MAX_SIZE, Array, describe, row_major_strides
from tilewright.runtime.elements import DTYPES, FLOATS

_SPELLINGS = {name: element for element, dtype in DTYPES.items() for name in (element, dtype.name)}


def target_of(**named: Any) -> Target | None:
    """What will run these described arrays, which must be on one device. None is the CPU."""
    return table_on(arguments.device_of(list(named), list(named.values())))


def array_of(value: Any, name: str, elements: Sequence[str]) -> Array:
    array = describe(value, name)
    if array.element not in elements:
        raise LaunchError(f"{name} is {array.element}; it must be {' or '.join(elements)}")
    return array


def float_element(dtype: Any, name: str, elements: Sequence[str] = FLOATS) -> str:
    """The element type that a NumPy, PyTorch or Tilewright dtype, or its name, stands for."""
    spelling = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or dtype
    element = _SPELLINGS.get(str(spelling).rpartition(".")[2])
    if element is None or element not in elements:
        raise LaunchError(f"{name} is {dtype!r}; it must be {' or '.join(elements)}")
    return element


def check_fp8_flavour(target: Target | None, **elements: str) -> None:
    """The same byte is another number in the other flavour, so none is ever reinterpreted."""
    for name, element in elements.items():
        if target and element in FP8 and element not in target.fp8:
            found, wanted = ("OCP", "FNUZ") if element in OCP else ("FNUZ", "OCP")
            remedy = " or ".join(FP8[each].dtype for each in target.fp8)
            raise LaunchError(
                f"{name} is {FP8[element].dtype}, an {found} type, but fp8 on {target.name} is "
                f"{wanted}; use {remedy}"
            )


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
