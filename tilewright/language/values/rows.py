"""The rest of an array after a mod's indices, as in `(table[b, i] == j).any()`.

FlexAttention's indices are scalars, so to its users `table[b, i]` is a vector. Its length is known
only at run time, so no tile can hold it. A `Row` is a recipe for one element, and reducing it is a
run-time loop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.dialect.ops import Sign
from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.functions import elementwise
from tilewright.language.values import conversion, dtypes, hidden_lengths, shapes, view
from tilewright.language.values.dtypes import Kind, Type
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
        builder, first = active.builder(), self.element(conversion.as_tile(0))
        if self.length is None:
            result = first
        else:
            start = conversion.convert(_neutral(kind, first.dtype), conversion.widen(first).dtype)
            result = self._folded(builder, kind, Type(first.shape, start.dtype), start)
        result = result if kind == "sum" else result.astype(first.dtype)
        return Row(lambda _: result) if keepdims else result

    def _folded(self, builder: Any, kind: str, type_: Type, start: Tile) -> Tile:
        carried = shapes.stored_type(type_)
        body = builder.new_region([Type((), dtypes.i32), carried], is_loop=True)
        with builder.inside(body):
            counter, so_far = body.arguments
            counter.sign = Sign.NONNEGATIVE
            pair = shapes.from_stored(so_far, type_), self.element(Tile(counter, dtypes.i32))
            extreme = elementwise.maximum if kind == "max" else elementwise.minimum
            result = pair[0] + pair[1] if kind == "sum" else extreme(*pair)
            builder.emit("scf.yield", [shapes.stored(result)])
        bounds = [conversion.as_tile(x).handle for x in (0, self.length, 1)]
        first = shapes.stored(shapes.broadcast(start, type_.shape))
        return shapes.from_stored(builder.loop([*bounds, first], [carried], body, {})[0], type_)


def _neutral(kind: str, dtype: dtypes.DType) -> Any:
    if kind == "sum":
        return 0
    if dtype.kind is Kind.FLOAT:
        return -math.inf if kind == "max" else math.inf
    least = 0 if dtype in (dtypes.boolean, dtypes.u32) else -(1 << dtype.bits - 1)
    return least if kind == "max" else least + (1 << dtype.bits) - 1


def as_row(value: Any) -> Row | None:
    """Of an array with one axis left."""
    if isinstance(value, view.View) and value.ndim == 1:
        return Row(value.__getitem__, value.size(0))
    return value if isinstance(value, Row) else None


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
