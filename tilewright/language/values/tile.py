"""Run-time values. Their operators emit ops, so plain Python can compute with them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tilewright.errors import CompileError
from tilewright.language import active, limits
from tilewright.language.values import dtypes, hidden_lengths
from tilewright.language.values.affine import Affine
from tilewright.language.values.dtypes import DType, Type

if TYPE_CHECKING:
    from tilewright.language.values.builder import Handle

Shape = tuple[int, ...]


def _operator(symbol: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: arithmetic.binary(symbol, self, other)


def _operators(symbol: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator and its reflection."""
    return _operator(symbol), lambda self, other: arithmetic.binary(symbol, other, self)


class RunTimeValue:
    """A scalar, a tile or a view. Views have operators only to explain that they must be loaded."""

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")
    __pow__, __rpow__ = _operators("**")
    __and__, __rand__ = _operators("&")
    __or__, __ror__ = _operators("|")
    __xor__, __rxor__ = _operators("^")
    __lshift__, __rlshift__ = _operators("<<")
    __rshift__, __rrshift__ = _operators(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operator("=="), _operator("!=")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        # NumPy makes a 0-d array of a scalar that it compares.
        operands = [x[()] if isinstance(x, np.ndarray) else x for x in inputs]
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return numpy_torch.call(function, operands, keywords)

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return numpy_torch.call(function, arguments, keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        return numpy_torch.call(function, arguments, keywords or {})

    def __getattr__(self, name: str) -> Any:
        """PyTorch's methods."""
        if name.startswith("_") or (found := numpy_torch.method(self, name)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`")
        return found

    def __divmod__(self, other: Any) -> tuple["Tile", "Tile"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Tile", "Tile"]:
        return other // self, other % self

    def __matmul__(self, other: Any) -> "Tile":
        if rows.as_row(self) is not None and rows.as_row(other) is not None:
            return self.dot(other)
        return dots.dot(self, other)

    def __pos__(self) -> "Tile":
        return conversion.as_tile(self)

    def __neg__(self) -> "Tile":
        return rows.mapped(arithmetic.negate, self)

    def __invert__(self) -> "Tile":
        return rows.mapped(arithmetic.invert, self)

    def __abs__(self) -> "Tile":
        return rows.mapped(elementwise.abs, self)

    def __bool__(self) -> bool:
        self._refuse("a truth value", "use `&`, `|`, tw.where, tw.minimum or tw.maximum")

    def __index__(self) -> int:
        self._refuse(
            "an integer",
            "index an array or `tw.stack(items)` with it, or make it a "
            "keyword-only parameter, or use tw.unroll for a loop's index",
        )

    def __float__(self) -> float:
        self._refuse("a number", "use tw's functions, such as tw.exp, in place of math's")

    def __hash__(self) -> int:
        self._refuse("a key", "compare it with `==`, or look it up in an array")

    def __iter__(self) -> Iterator[Any]:
        self._refuse("a sequence", "index it, as in `for i in range(len(x))` or `x[0], x[1]`")

    def _refuse(self, wanted: str, remedy: str) -> NoReturn:
        active.builder()  # a helper being tried as plain Python is inlined instead
        raise CompileError(
            f"Python needs {wanted} at compile time here, but {self!r} is known only at run time; "
            + remedy
        )


@dataclass(eq=False, repr=False)
class NoResult(RunTimeValue):
    """What a run-time branch gives if one side gives an atomic's values, and the other no such."""

    def refuse(self) -> NoReturn:
        raise CompileError(f"this is {self!r}; give the other side a value of the same type")

    def _refuse(self, wanted: str, remedy: str) -> NoReturn:
        self.refuse()

    def __repr__(self) -> str:
        return "an atomic's result on only one side of a run-time branch"


@dataclass(eq=False, repr=False)
class Tile(RunTimeValue):
    """A tile, or a scalar if `shape` is empty.

    The SSA value holds only the `axes` along which elements may differ, in increasing order and
    never one of length 1. The other axes are virtual until an op needs them, so `r[:, None]` costs
    nothing and arithmetic happens on the smallest tile that will do.
    """

    handle: "Handle"
    dtype: DType
    shape: Shape = ()
    axes: Shape = ()
    known_form: Affine | None = None
    # On the result of an integer `%`: a simpler value that is zero in the same places.
    same_zeros: "Tile | None" = None
    # On unsigned bytes that were widened to i32: the same tile as i8.
    low_bytes: "Tile | None" = None
    # On an atomic's old values, which a program may pass along as if they were None.
    is_incidental: bool = False

    def __post_init__(self) -> None:
        if math.prod(hidden_lengths.revealed(self.shape)) > limits.TILE_ELEMENTS:
            raise CompileError(
                f"a {self.shape} tile has more than {limits.TILE_ELEMENTS} elements; "
                "loop over smaller tiles"
            )

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def form(self) -> Affine:
        """The value of a scalar, in terms of other scalars."""
        return self.known_form or Affine.of(self.handle)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Tile":
        return shapes.transpose(self, None)

    @property
    def mT(self) -> "Tile":
        return self.swapaxes(-1, -2)

    def astype(self, dtype: Any) -> "Tile":
        return conversion.convert(self, dtypes.as_dtype(dtype))

    def reshape(self, *shape: Any) -> "Tile":
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no length; `.ndim` tells it from a tile")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tile":
        return subscripts.read(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise CompileError("a tile cannot be changed in place; write `t = t.at[index].set(value)`")

    @property
    def at(self) -> "subscripts.At":
        return subscripts.At(self)

    def __repr__(self) -> str:
        return str(self.type)


def is_incidental(value: Any) -> bool:
    return isinstance(value, NoResult) or (isinstance(value, Tile) and value.is_incidental)


def describe(value: Any) -> str:
    """A value as an error message names it."""
    text = repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def constant_int(value: Any, what: str) -> int:
    """An integer that must be known at compile time."""
    number = dtypes.as_number(value)
    if type(number) is not int:
        remedy = "; use a constant or a keyword-only parameter" if isinstance(value, Tile) else ""
        if remedy and what == "an axis":
            remedy += ", or tw.maximum or tw.minimum to compare two values"
        raise CompileError(f"{what} must be a compile-time integer, not {describe(value)}{remedy}")
    return number


# These modules define the operators above in terms of `Tile`, so they come after it.
from tilewright.language.values import arithmetic, conversion, rows, shapes, subscripts  # noqa: E402, I001
from tilewright.language.functions import dots, elementwise, numpy_torch  # noqa: E402
