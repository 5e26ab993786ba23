"""Checks of arguments that the library's ops share."""

from collections.abc import Sequence
from typing import Any

from tilewright.dialect.formats import FP8, OCP
from tilewright.dialect.targets import Target
from tilewright.driver.targets import table_on
from tilewright.errors import LaunchError
from tilewright.runtime import arguments
from tilewright.runtime.arrays import Array, describe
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


def with_an_axis(value: Any, name: str, elements: Sequence[str]) -> Array:
    """`array_of` for an array that the caller may give with no axes."""
    return array_of(value.reshape(1) if getattr(value, "ndim", 1) == 0 else value, name, elements)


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
