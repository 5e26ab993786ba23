"""The rest of an array after a mod's indices, as in `(table[b, i] == j).any()`.

FlexAttention's indices are scalars, so to its users `table[b, i]` is a vector. Its length is known
only at run time, so no tile can hold it. A `Row` is a recipe for one element, and reducing it is a
run-time loop.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.functions import elementwise, ranges
from tilewright.language.values import conversion, dtypes, hidden_lengths, shapes, view
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import RunTimeValue, Tile, constant_int


@dataclass(eq=False, repr=False)
class Row(RunTimeValue):
    element: Callable[[Tile], Any]
    length: Any = None  # None for an axis that was added, and broadcasts

    def __repr__(self) -> str:
        return "a whole row of an array, whose length is known only at run time"

    def reduced(self, kind: str, axis: Any, keepdims: bool) -> "Tile | Row":
        """By "sum", "max" or "min"."""
        if axis is not None and constant_int(axis, "an axis") not in (0, -1):
            raise CompileError(f"{self} has no axis {axis}")
        first = self.element(conversion.as_tile(0))
        result = first if self.length is None else self._folded(kind, first)
        result = result if kind == "sum" else result.astype(first.dtype)
        return Row(lambda _: result) if keepdims else result

    def _folded(self, kind: str, first: Tile) -> Tile:
        combine = {"sum": operator.add, "max": elementwise.maximum, "min": elementwise.minimum}[
            kind
        ]
        start = conversion.convert(_neutral(kind, first.dtype), conversion.widen(first).dtype)
        start = shapes.broadcast(start, first.shape)

        def step(index: Tile, so_far: Any) -> Any:
            total = shapes.from_stored(so_far[0], start.type)
            return [shapes.stored(combine(total, self.element(index)))]

        [result] = ranges.fold(self.length, [shapes.stored(start)], step)
        return shapes.from_stored(result, start.type)


def _neutral(kind: str, dtype: dtypes.DType) -> Any:
    if kind == "sum":
        return 0
    if dtype.kind is Kind.FLOAT:
        return -math.inf if kind == "max" else math.inf
    least = 0 if dtype in (dtypes.boolean, dtypes.u32) else -(1 << dtype.bits - 1)
    return least if kind == "max" else least + (1 << dtype.bits) - 1


def as_row(value: Any) -> Row | None:
    """Of an array with one axis left."""
    if not isinstance(value, view.View) or value.ndim != 1:
        return value if isinstance(value, Row) else None
    writes = value.handle.writes

    def element(index: Tile) -> Any:
        if value.handle.writes != writes:
            raise CompileError(f"{value} was written since this row was computed; reduce it first")
        return value[index]

    return Row(element, value.size(0))


def mapped(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """An elementwise function's result, which is a row if an operand is."""
    if all(isinstance(x, Tile) or not isinstance(x, RunTimeValue) for x in arguments):
        return function(*arguments, **keywords)
    found = list(map(as_row, arguments))
    if not any(row is not None for row in found):
        return function(*arguments, **keywords)

    def element(index: Tile) -> Any:
        each = (x if row is None else row.element(index) for x, row in zip(arguments, found))
        return function(*each, **keywords)

    lengths = [row.length for row in found if row is not None and row.length is not None]
    return Row(element, lengths[0] if lengths else None)


def is_piece(value: Any) -> bool:
    """Whether it is a tile that a mod's author thinks of as a scalar."""
    return isinstance(value, Tile) and any(
        type(x) is hidden_lengths.HiddenLength for x in value.shape
    )
