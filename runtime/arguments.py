"""Matching a call to a kernel's parameters, checking it, and packing it into words."""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime import elements, specialise
from tilewright.runtime.arrays import HOST, Array, Device, describe
from tilewright.runtime.replay import sizes
from tilewright.runtime.signature import Parameter


def in_order(
    kernel: str, names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    """One argument for each of `names`."""
    if not named and len(positional) == len(names):
        return positional
    takes = f"{kernel} takes {len(names)} run-time arguments ({', '.join(names)})"
    if len(positional) > len(names):
        raise LaunchError(f"{takes}, but got {len(positional)}")
    rest = names[len(positional) :]
    for name in named:
        if name not in rest:
            problem = "was given twice" if name in names else "is not one of them"
            raise LaunchError(f"{takes}; '{name}' {problem}")
    if missing := [name for name in rest if name not in named]:
        raise LaunchError(f"{takes}; missing: {', '.join(missing)}")
    return [*positional, *(named[name] for name in rest)]


def described(
    names: Sequence[str], arguments: Sequence[Any], lift_scalars: bool = False
) -> list[Any]:
    """Arrays as `Array`s, and numbers as they are."""
    return [
        x if elements.is_number(x) else describe(x, name, lift_scalar=lift_scalars)
        for name, x in zip(names, arguments)
    ]


def device_of(names: Sequence[str], values: Sequence[Any]) -> Device:
    """The one device that holds all the arrays."""
    devices = {value.device for value in values if type(value) is Array}
    if len(devices) > 1:
        places = [f"'{n}' is on {x.device}" for n, x in zip(names, values) if type(x) is Array]
        raise LaunchError(f"a kernel's arrays must be on one device, but {', '.join(places)}")
    return devices.pop() if devices else HOST


class Signature:
    """A kernel's parameters, prepared for checking and packing many calls."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = tuple(parameters)
        self.names = tuple(parameter.name for parameter in parameters)
        self.hazards = specialise.hazards(parameters)
        # One memory for each view, so that a repeated shape is checked once.
        self._views = [sizes.cached(functools.partial(_checked_strides, x)) for x in parameters]
        fields = ("8s" if p.shape is None else f"Q{2 * len(p.shape)}q" for p in parameters)
        self._words = struct.Struct("=" + "".join(fields))

    def accept(self, values: Sequence[Any]) -> list[Any]:
        """Check described arguments one by one, and give them as the kernel expects them."""
        accepted = []
        for parameter, strides_for, value in zip(self.parameters, self._views, values):
            if (type(value) is Array) == (parameter.shape is None):
                kinds = "a number", "an array"
                wanted, given = kinds if parameter.shape is None else reversed(kinds)
                raise LaunchError(f"'{parameter.name}' takes {wanted}, not {given}")
            if parameter.shape is None:
                value = elements.scalar(value, parameter.element, parameter.name)
            else:
                offset = value.address % specialise.ALIGNMENT
                strides = strides_for(
                    value.element, value.shape, value.strides, offset, value.read_only
                )
                if strides != value.strides:
                    value = value.with_axes(value.shape, strides)
            accepted.append(value)
        return accepted

    def refuse_overlaps(self, values: Sequence[Any]) -> None:
        for pair in specialise.overlaps(self.hazards, values):
            other, written = sorted(pair, key=lambda i: self.parameters[i].written)
            starts, stops = zip(*(values[i].byte_range() for i in pair))
            raise LaunchError(
                f"'{self.names[written]}' is written and overlaps '{self.names[other]}' over "
                f"{min(stops) - max(starts)} bytes; pass a copy, or compile for arguments that "
                "overlap (tile.alias)"
            )

    def pack(self, accepted: Sequence[Any]) -> bytes:
        """The words that `runtime.signature` describes."""
        fields: list[Any] = []
        for value in accepted:
            if type(value) is Array:
                fields += (value.address, *value.shape, *value.strides)
            else:
                fields.append(value.tobytes())
        return self._words.pack(*fields)


def _checked_strides(
    parameter: Parameter,
    element: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    read_only: bool,
) -> tuple[int, ...]:
    """Check a view. Strides that address nothing are replaced by ones that keep every promise."""
    assert parameter.shape is not None and parameter.strides is not None
    name = parameter.name
    if element != parameter.element:
        raise LaunchError(f"'{name}' holds {element}, but the kernel takes {parameter.element}")
    if len(shape) != len(parameter.shape) or not _agree(parameter.shape, shape):
        raise LaunchError(
            f"'{name}' has shape {shape}, but the kernel takes {spelled(parameter.shape)}"
        )
    given = strides
    strides = tuple(
        stride if size > 1 and 0 not in shape else specialise.ALIGNMENT if fixed is None else fixed
        for size, stride, fixed in zip(shape, strides, parameter.strides)
    )
    if not _agree(parameter.strides, strides):
        raise LaunchError(
            f"'{name}' has strides {given}, but the kernel takes {spelled(parameter.strides)}; "
            "pass a copy in that order, or compile for this one"
        )
    if parameter.aligned:
        units = [axis for axis, fixed in enumerate(parameter.strides) if fixed == 1]
        unit = max(units, default=None)
        if reason := specialise.misalignment(element, shape, strides, offset, unit):
            raise LaunchError(
                f"'{name}' was promised to be aligned to {specialise.ALIGNMENT} bytes, but "
                f"{reason}; compile for this array, without tile.aligned"
            )
    if parameter.written and read_only:
        raise LaunchError(f"'{name}' is read-only, but the kernel writes it; pass a writable copy")
    if parameter.written and _overlaps_itself(shape, strides):
        raise LaunchError(
            f"'{name}' is written, but with shape {shape} and strides {given} it overlaps itself; "
            "pass a copy"
        )
    return strides


def spelled(numbers: Sequence[int | None]) -> str:
    return f"({', '.join('?' if x is None else str(x) for x in numbers)})"


def _agree(static: Sequence[int | None], actual: Sequence[int]) -> bool:
    return all(fixed in (None, x) for fixed, x in zip(static, actual))


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some stride fails to step over all the smaller ones, as in any slice it does."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False
