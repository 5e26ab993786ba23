"""Checks that the library's ops share."""

from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime import arguments
from tilewright.runtime.arrays import Array, describe
from tilewright.runtime.elements import DTYPES, FLOATS
from tilewright.targets import target_on

_SPELLINGS = {name: element for element in FLOATS for name in (element, DTYPES[element].name)}


def float_arrays(op: str, **named: Any) -> tuple[list[Array], str]:
    """Arrays of one float type on one device, and the target that will run them."""
    arrays = [describe(value, name) for name, value in named.items()]
    if arrays[0].element not in FLOATS or any(x.element != arrays[0].element for x in arrays):
        found = ", ".join(f"{name} is {x.element}" for name, x in zip(named, arrays))
        raise LaunchError(f"{op} takes arrays of one type, {' or '.join(FLOATS)}, but {found}")
    return arrays, target_on(arguments.device_of(list(named), arrays))


def float_element(dtype: Any, name: str) -> str:
    """The element type that a NumPy, PyTorch or Tilewright dtype, or its name, stands for."""
    spelling = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    if spelling not in _SPELLINGS:
        raise LaunchError(f"{name} is {dtype!r}; it must be {' or '.join(FLOATS)}")
    return _SPELLINGS[spelling]
