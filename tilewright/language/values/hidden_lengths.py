"""Lengths that a tile program is not allowed to know.

An op gives a user's function one piece of a larger array at a time, and which piece is the op's
own business. A hidden length only tells that it is above 1 and equal to itself. That is all that
elementwise code asks, so any other use, which would depend on the tiling, is refused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright.errors import CompileError


@dataclass(frozen=True, eq=False, repr=False)
class HiddenLength:
    _length: int
    _reader: str  # the function that it is hidden from
    start: Any = None  # of the piece along this axis, if the function may number the elements

    def refuse(self, doing: str) -> NoReturn:
        raise CompileError(
            f"{self._reader} must work element by element, because it is given only a piece of "
            f"each row and column at a time, but this {doing}; do that outside the op"
        )

    def __repr__(self) -> str:
        return "?"

    def _as_number(self, *_: Any) -> NoReturn:
        self.refuse("depends on the size of the piece")

    def _exceeds(self, other: Any) -> bool:
        return other is not self and ((type(other) is int and other <= 1) or self._as_number())

    def __eq__(self, other: object) -> bool:
        return not self._exceeds(other) if isinstance(other, int | float) else other is self

    def __le__(self, other: Any) -> bool:
        return not self._exceeds(other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __ge__(self, other: Any) -> bool:
        return other is self or self._exceeds(other)

    __gt__, __hash__ = _exceeds, object.__hash__
    __index__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _as_number
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _as_number
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _as_number


def revealed(shape: Iterable[Any]) -> tuple[int, ...]:
    return tuple([x._length if type(x) is HiddenLength else x for x in shape])


def refuse_any(lengths: Iterable[Any], doing: str = "depends on the size of the piece") -> None:
    for length in lengths:
        if type(length) is HiddenLength:
            length.refuse(doing)
