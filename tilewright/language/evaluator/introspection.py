"""Questions about a run-time value that Python would answer without asking it.

`is`, `isinstance`, `hasattr` and `in` would see the compiler's stand-in. Here each has the answer
that the real number or array would give, or is refused where that is not known.
"""

import functools
import operator
import sys
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NoReturn

import numpy as np

from tilewright.errors import CompileError
from tilewright.language import remedies
from tilewright.language.functions import numpy_torch, ranges
from tilewright.language.values import dtypes
from tilewright.language.values.chosen_views import ChosenView
from tilewright.language.values.dtypes import DType, Kind
from tilewright.language.values.rows import Row
from tilewright.language.values.tile import NoResult, RunTimeValue, Tile, describe
from tilewright.language.values.view import View

_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    Tile: ("shape", "dtype", "ndim", "T", "mT", "astype", "reshape", "at"),
    Row: (),
    **dict.fromkeys((View, ChosenView), ("shape", "dtype", "ndim")),
    DType: ("name", "bits", "is_fp8"),
}
_NUMBERS = {Kind.BOOLEAN: bool, Kind.INTEGER: int, Kind.FLOAT: float}
_SEARCHABLE = Sequence, Set, Mapping


def attribute(owner: RunTimeValue | DType, name: str) -> Any:
    if isinstance(owner, NoResult):
        owner.refuse()
    if not _has(owner, name):
        listed = ", ".join(f".{x}" for x in _ATTRIBUTES[type(owner)])
        listed += " and the commonest methods of NumPy and PyTorch" * isinstance(owner, Tile)
        remedy = remedies.for_attribute(owner, name) or f"; it has {listed}" * bool(listed)
        raise CompileError(f"{owner} has no attribute `{name}`{remedy}")
    value = getattr(owner, name)
    if name == "size":
        return _Size(value)
    return Spelling(value, owner) if isinstance(owner, DType) and name == "name" else value


def _has(owner: RunTimeValue | DType, name: str) -> bool:
    if name in _ATTRIBUTES.get(type(owner), ()):
        return True
    if isinstance(owner, View) and name in ("size", "dim", "numel"):
        return True
    return not isinstance(owner, DType) and numpy_torch.method(owner, name) is not None


class _Size(functools.partial):
    """PyTorch's method, which must not pass for NumPy's number."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise CompileError("`.size` is a method, as in PyTorch; `.numel()` counts the elements")

    __eq__ = __ne__ = __bool__ = _refuse

    def __repr__(self) -> str:
        return "PyTorch's method `.size`; `.numel()` counts the elements"


class Spelling(str):
    """An element type as text. Tests that expect NumPy's or PyTorch's name for it pass too."""

    _all: tuple[str, ...]

    def __new__(cls, text: str, dtype: DType | None = None) -> "Spelling":
        self, theirs = super().__new__(cls, text), dtype and dtypes.as_numpy(dtype).name
        self._all = (text, theirs, f"torch.{theirs}") if theirs else (text,)
        return self

    def __eq__(self, other: object) -> bool:
        return other in self._all

    def __ne__(self, other: object) -> bool:
        return other not in self._all

    def __contains__(self, part: Any) -> bool:
        return any(part in each for each in self._all)

    def startswith(self, *how: Any) -> bool:
        return any(each.startswith(*how) for each in self._all)

    __hash__ = str.__hash__


def has_attribute(owner: RunTimeValue | DType, name: str) -> bool:
    if name in _ATTRIBUTES.get(type(owner), ()):
        return True
    kinds = [np.dtype] if isinstance(owner, DType) else _python_types(owner)
    if any(hasattr(kind, name) for kind in kinds):
        attribute(owner, name)  # which refuses, if only outside a kernel might it have one
        return True
    return False


def _python_types(value: RunTimeValue) -> list[type]:
    """Those that it could have if the kernel ran as plain Python."""
    if isinstance(value, NoResult):
        value.refuse()
    kinds: list[type] = [np.ndarray]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Tensor)
    if isinstance(value, Tile) and not value.shape:
        kinds += _NUMBERS[value.dtype.kind], dtypes.as_numpy(value.dtype).type
    return kinds


def is_instance(value: RunTimeValue, classes: Any) -> bool:
    answers = {issubclass(kind, classes) for kind in _python_types(value)}
    if isinstance(value, classes) or answers == {True}:
        return True
    if True in answers:
        raise type_refusal(value)
    return False


def type_refusal(value: RunTimeValue) -> CompileError:
    return CompileError(
        f"{value!r} has no Python type in a kernel; ask for its .dtype or .ndim, or make the "
        "choice with a keyword-only parameter"
    )


def is_same(a: Any, b: Any) -> bool:
    for value, other in ((a, b), (b, a)):
        if isinstance(value, DType):
            return value == other
        if isinstance(value, RunTimeValue):
            kinds = tuple(_python_types(value))
            if a is not b and isinstance(other, (RunTimeValue, *kinds)):
                raise CompileError(
                    f"`is` cannot compare {value!r}, which is known only at run time, with "
                    f"{describe(other)}; use `==` for numbers, or test a boolean by itself"
                )
    return a is b


def is_searched_at_run_time(item: Any, container: Any) -> bool:
    if isinstance(container, RunTimeValue):
        raise CompileError(f"`in` cannot search {container}; write `(t == value).any()`")
    if isinstance(item, Tile):
        return isinstance(container, _SEARCHABLE)
    is_sequence = type(container) in (tuple, list) and dtypes.as_number(item) is not None
    return is_sequence and any(isinstance(x, Tile) for x in container)


def contains(container: Iterable[Any], item: Any) -> Tile | bool:
    """`item in container`, as comparisons."""
    numbers = [x for x in ranges.unroll(container) if not isinstance(x, str | None)]
    if tiles := [x for x in (item, *numbers) if isinstance(x, Tile) and x.shape]:
        raise CompileError(f"`in` takes scalars, not {tiles[0]}; write `(t == 1) | (t == 2)`")
    return functools.reduce(operator.or_, (item == x for x in numbers)) if numbers else False
