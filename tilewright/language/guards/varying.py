"""Captured numbers that change from call to call, and so are kept out of the compiled code.

A `Varying` stands for one while a kernel is built. Python's arithmetic on it is recorded, and the
host repeats that for each call, so it keeps its precision. Where a result meets a run-time value it
becomes a parameter, of the type that a constant would have had. A test of its truth becomes a
condition of the build. Any other use raises `NeedsValue`, and the build starts again with the
number itself.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

if TYPE_CHECKING:
    from tilewright.language.values.dtypes import DType

_MOST_STEPS = 256
_MOST_PARAMETERS = 64
_PURE = abs, min, max, round, pow, int, float


class NeedsValue(BaseException):
    """No `except Exception` of a helper may swallow this."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


def exactly(numbers: Iterable[Any]) -> tuple[Any, ...]:
    """As a key, which tells -0.0 from 0.0 and finds NaN again."""
    return tuple([x if x and x == x else repr(x) for x in numbers])


class Formulas:
    """From a call's captured numbers to the parameters that one build made of them.

    Values are numbered: the captured numbers, and then the result of each step.
    """

    def __init__(self, numbers: Sequence[Any], varying: Collection[int] = ()) -> None:
        self._count = len(numbers)
        self._fixed = [k for k in range(len(numbers)) if k not in varying]
        self._fixed_values = exactly(numbers[k] for k in self._fixed)
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...], type]] = []
        self._known: dict[Hashable, int] = {}
        self._conditions: dict[int, bool] = {}
        self._parameters: list[int] = []
        self.stand_ins = [
            Varying(x, k, frozenset([k]), self) if k in varying else x
            for k, x in enumerate(numbers)
        ]

    def __call__(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The parameters' values, or None if the build does not serve these numbers."""
        if exactly([numbers[k] for k in self._fixed]) != self._fixed_values:
            return None
        values = list(numbers)
        try:
            for function, operands, kind in self._steps:
                values.append(result := function(*[values[k] for k in operands]))
                if type(result) is not kind:
                    return None
        except (ArithmeticError, ValueError):  # the next build meets it too, and says where
            return None
        if any(bool(values[k]) != held for k, held in self._conditions.items()):
            return None
        return [values[k] for k in self._parameters]

    def step(self, function: Callable[..., Any], operands: Sequence[Any]) -> "Varying":
        sources = frozenset[int]().union(*(x._sources for x in operands if type(x) is Varying))
        try:
            value = function(*map(value_of, operands))
        except Exception:
            raise NeedsValue(sources) from None
        if not _is_number(value) or len(self._steps) >= _MOST_STEPS:
            raise NeedsValue(sources)
        slots = tuple(x._slot if type(x) is Varying else self._constant(x) for x in operands)
        return Varying(value, self._slot((function, slots), function, slots, value), sources, self)

    def _constant(self, number: Any) -> int:
        return self._slot(f"{type(number)} {number!r}", lambda: number, (), number)

    def _slot(
        self, key: Hashable, function: Callable[..., Any], operands: tuple[int, ...], value: Any
    ) -> int:
        if key not in self._known:
            self._known[key] = self._count + len(self._steps)
            self._steps.append((function, operands, type(value)))
        return self._known[key]


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, Varying) or isinstance(value, np.number | np.bool_)


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Varying", *others: Any) -> Any:
        if not all(map(_is_number, others)):
            return NotImplemented
        return self._formulas.step(function, (*others, self) if is_reflected else (self, *others))

    return method


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    function = getattr(operator, name)
    return _operator(function), _operator(function, is_reflected=True)


class Varying:
    __array_ufunc__ = None  # so that a NumPy scalar leaves an operator to this

    def __init__(self, value: Any, slot: int, sources: frozenset[int], formulas: Formulas) -> None:
        self._value, self._slot, self._sources, self._formulas = value, slot, sources, formulas

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("and_")
    __or__, __ror__ = _operators("or_")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")
    __lt__, __le__, __gt__, __ge__ = (_operators(x)[0] for x in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = (_operators(x)[0] for x in ("eq", "ne"))
    __neg__, __pos__, __invert__, __abs__ = (
        _operators(x)[0] for x in ("neg", "pos", "invert", "abs")
    )

    def __bool__(self) -> bool:
        return self._formulas._conditions.setdefault(self._slot, bool(self._value))

    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsValue(self._sources)

    __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = _refuse


def value_of(number: Any) -> Any:
    """In this build's call. Only its type holds for the others."""
    return number._value if type(number) is Varying else number


def settled(number: Varying) -> Any:
    """Its value, as a condition of the build. The numbers behind it may still change."""
    if not number == number._value:  # noqa: SIM201 (for NaN)
        number._refuse()
    return number._value


def is_arithmetic(operands: Sequence[Any], run_time: type) -> bool:
    """Whether an operator's operands are only numbers and values of the class `run_time`."""
    return all(_is_number(x) or isinstance(x, run_time) for x in operands)


def refuse_any(values: Iterable[Any]) -> None:
    if found := [x._sources for x in values if type(x) is Varying]:
        raise NeedsValue(frozenset[int]().union(*found))


def computed(function: Any, operands: Sequence[Any]) -> Varying | None:
    """The result of a call, if it is one of numbers that the host can repeat."""
    first = next((x for x in operands if type(x) is Varying), None)
    if first is None or not all(map(_is_number, operands)):
        return None
    is_of_math = getattr(math, getattr(function, "__name__", ""), None) is function
    is_pure = is_of_math or any(function is each for each in _PURE)
    return first._formulas.step(function, operands) if is_pure else None


def as_parameter(number: Varying, dtype: "DType") -> int:
    """Its place among the parameters that come after the kernel's own."""
    formulas = number._formulas
    slot = formulas.step(_conversion(dtype), [number])._slot
    if slot not in formulas._parameters:
        if len(formulas._parameters) == _MOST_PARAMETERS:
            number._refuse()
        formulas._parameters.append(slot)
    return formulas._parameters.index(slot)


@functools.cache
def _conversion(dtype: "DType") -> Callable[[Any], Any]:
    """As for a constant: an integer must fit, and a float may overflow."""
    scalar = dtype.dtype.type
    if issubclass(scalar, np.integer):
        return lambda x: scalar(int(x))

    def rounded(x: Any) -> Any:
        with np.errstate(over="ignore") if abs(x) > 65504 else contextlib.nullcontext():
            return scalar(float(x))

    return rounded
