"""`tw`'s atomics. Each gives the old values, and orders memory if those are used."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.values.tile import Tile, describe
from tilewright.language.values.view import View

__all__ = ["atomic_add", "atomic_cas", "atomic_exchange", "atomic_max", "atomic_min"]

_WORDS = "f32", "i32", "u32", "i64"


def atomic_add(array: Any, indices: Any, value: Any) -> Tile:
    """`array[indices] += value`, with repeated indices all counted. Gives the old values."""
    return _checked("add", array, "f16", "bf16").atomic("add", indices, value)


def atomic_max(array: Any, indices: Any, value: Any) -> Tile:
    """Raises `array[indices]` to `value`, and gives the old values."""
    return _checked("max", array).atomic(_by_sign("max", array), indices, value)


def atomic_min(array: Any, indices: Any, value: Any) -> Tile:
    """Lowers `array[indices]` to `value`, and gives the old values."""
    return _checked("min", array).atomic(_by_sign("min", array), indices, value)


def atomic_exchange(array: Any, indices: Any, value: Any) -> Tile:
    """Stores `value` at `array[indices]`, and gives the old values."""
    return _checked("exchange", array).atomic("exchange", indices, value)


def atomic_cas(array: Any, indices: Any, expected: Any, value: Any) -> Tile:
    """Stores `value` where `array[indices]` has the bits of `expected`. Gives the old values."""
    return _checked("cas", array).atomic("cas", indices, value, expected)


def _by_sign(kind: str, array: View) -> str:
    return f"u{kind}" if array.dtype.name == "u32" else kind


def _checked(name: str, array: Any, *more_types: str) -> View:
    if not isinstance(array, View):
        raise CompileError(
            f"tw.atomic_{name} takes one of the kernel's arrays, not {describe(array)}"
        )
    if array.dtype.name not in (allowed := (*_WORDS, *more_types)):
        raise CompileError(
            f"tw.atomic_{name} takes arrays of {', '.join(allowed)}, but {array} is {array.dtype}"
        )
    return array
