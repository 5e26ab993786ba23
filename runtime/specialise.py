"""From a call's arguments to the parameters that a kernel is compiled for.

Sizes are never static, so a new length does not recompile.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tilewright.runtime.arrays import Array
from tilewright.runtime.elements import WIDTHS, element_of_number
from tilewright.runtime.replay import sizes
from tilewright.runtime.signature import Code, Parameter

ALIGNMENT = 16  # bytes
_STRIDE_LIMIT = 2**40  # bytes, in a tensor map


def parameter_for(name: str, value: Any, element: str | None, align: bool) -> Parameter:
    """The parameter for an Array or a number.

    `element` decides a number's type. `align` promises alignment for an array that has it.
    """
    if type(value) is not Array:
        return _scalar(name, element or element_of_number(value, name))
    align = align and value.may_be_aligned and value.address % ALIGNMENT == 0
    return _view(name, value.element, value.shape, value.strides, align)


_scalar = functools.lru_cache(maxsize=1024)(Parameter)


@sizes.cached
def _view(
    name: str, element: str, shape: tuple[int, ...], strides: tuple[int, ...], align: bool
) -> Parameter:
    unit = _unit_axis(shape, strides)
    static = tuple(1 if axis == unit else None for axis in range(len(shape)))
    aligned = align and misalignment(element, shape, strides, 0, unit) is None
    return Parameter(name, element, (None,) * len(shape), static, aligned)


def _unit_axis(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The axis whose stride is made static. Only axes of length 1 or 0 leave a choice."""
    last = len(shape) - 1
    if strides[last] == 1 or 0 in shape:
        return last  # row-major arrays agree whatever their lengths
    units = [axis for axis, stride in enumerate(strides) if stride == 1]
    longer = [axis for axis in units if shape[axis] > 1]
    return max(longer or units, default=last if shape[last] == 1 else None)


def misalignment(
    element: str, shape: Sequence[int], strides: Sequence[int], address: int, unit: int | None
) -> str | None:
    """How a view breaks the promise of `tile.aligned`, if it does."""
    width = WIDTHS[element]
    if unit is None:
        return "no axis has stride 1"
    if 0 in shape:
        return "it is empty"
    if address % ALIGNMENT:
        return f"it starts {address % ALIGNMENT} bytes past a multiple of {ALIGNMENT}"
    if shape[unit] * width % ALIGNMENT:
        return f"axis {unit} is {sizes.value_of(shape[unit]) * width} bytes long"
    for axis, (size, stride) in enumerate(zip(shape, strides)):
        step = stride * width
        if axis != unit and size > 1 and (step % ALIGNMENT or not 0 < step < _STRIDE_LIMIT):
            return f"axis {axis} has a stride of {sizes.value_of(step)} bytes"
    return None


def out_of_reach(code: Code, values: Sequence[Any]) -> Iterator[tuple[int, int, int, int]]:
    """Each view and axis whose rows 32-bit offsets cannot tell apart, with its stride's bounds."""
    for position, axis, most in code.stride_limits:
        shape, strides = values[position].shape, values[position].strides
        unit = _unit_axis(shape, strides)
        least = 0 if unit is None or unit == axis else shape[unit]
        if shape[axis] > 1 and not least <= strides[axis] <= most:
            yield position, axis, least, most


def hazards(parameters: Sequence[Parameter]) -> list[tuple[int, int]]:
    """The pairs of views that must not overlap: one is written, and no alias joins them."""
    views = [(i, each) for i, each in enumerate(parameters) if each.shape is not None]
    return [
        (i, j)
        for (i, a), (j, b) in itertools.combinations(views, 2)
        if (a.written or b.written) and (a.alias is None or a.alias != b.alias)
    ]


def overlaps(pairs: Sequence[tuple[int, int]], values: Sequence[Any]) -> list[tuple[int, int]]:
    """Those pairs of arrays whose byte ranges meet."""
    ranges: list[Any] = [type(value) is Array and value.byte_range() for value in values]
    return [(i, j) for i, j in pairs if _meet(*ranges[i], *ranges[j])]


def _meet(start: int, stop: int, other_start: int, other_stop: int) -> bool:
    return start < other_stop and other_start < stop and start < stop and other_start < other_stop


def with_aliases(
    parameters: Sequence[Parameter], pairs: Sequence[tuple[int, int]]
) -> tuple[Parameter, ...]:
    """Number the views that `pairs` join, directly or not, by the first of their group."""
    groups = list(range(len(parameters)))
    for i, j in pairs:
        kept, merged = sorted((groups[i], groups[j]))
        groups = [kept if group == merged else group for group in groups]
    return tuple(
        replace(parameter, alias=group) if groups.count(group) > 1 else parameter
        for parameter, group in zip(parameters, groups)
    )
