"""Element types, and how Python numbers take one."""

import enum
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilewright.dialect import formats
from tilewright.errors import CompileError
from tilewright.language.guards import varying
from tilewright.runtime import elements

Number = bool | int | float


class Kind(enum.IntEnum):
    """In order of promotion."""

    BOOLEAN = 0
    INTEGER = 1
    FLOAT = 2


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. `name` is how MLIR spells it, or "u8" or "u32"."""

    name: str
    bits: int
    kind: Kind

    def __repr__(self) -> str:
        return "boolean" if self.kind is Kind.BOOLEAN else self.name.removesuffix("FN").lower()

    def __eq__(self, other: Any) -> bool:
        """It also equals PyTorch's type, and whatever NumPy's does."""
        if type(other) is DType:
            return self.name == other.name
        if type(other).__module__ == "torch":
            return str(other) == f"torch.{as_numpy(self).name}"
        try:
            return isinstance(other, np.dtype | type | str) and np.dtype(other) == as_numpy(self)
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def dtype(self) -> np.dtype:
        """So that NumPy takes it, as in `np.finfo(x.dtype)`."""
        return as_numpy(self)

    @property
    def is_fp8(self) -> bool:
        return self.name in formats.FP8

    @property
    def is_minifloat(self) -> bool:
        """It can be chosen or carried, but arithmetic on it is in f32."""
        return self.kind is Kind.FLOAT and self.bits <= 8

    @property
    def stored(self) -> "DType":
        """Its type in IR, where integers have no sign, and an fp4 code has a byte to itself."""
        return {"u8": i8, "u32": i32, f4e2m1.name: i8}.get(self.name, self)

    def holds(self, number: int) -> bool:
        """Whether an integer is in this integer type's range."""
        least = 0 if self in (u8, u32) else -(1 << self.bits - 1)
        return 0 <= number - least < 1 << self.bits


boolean = DType("i1", 1, Kind.BOOLEAN)
i8 = DType("i8", 8, Kind.INTEGER)
u8 = DType("u8", 8, Kind.INTEGER)  # of arrays only: its values are read as i32
i16 = DType("i16", 16, Kind.INTEGER)
i32 = DType("i32", 32, Kind.INTEGER)
u32 = DType("u32", 32, Kind.INTEGER)
i64 = DType("i64", 64, Kind.INTEGER)
f4e2m1 = DType("f4E2M1FN", 4, Kind.FLOAT)  # of values only: arrays hold pairs, as u8
f8e4m3 = DType("f8E4M3FN", 8, Kind.FLOAT)
f8e5m2 = DType("f8E5M2", 8, Kind.FLOAT)
f8e4m3fnuz = DType("f8E4M3FNUZ", 8, Kind.FLOAT)
f8e5m2fnuz = DType("f8E5M2FNUZ", 8, Kind.FLOAT)
f16 = DType("f16", 16, Kind.FLOAT)
bf16 = DType("bf16", 16, Kind.FLOAT)
f32 = DType("f32", 32, Kind.FLOAT)

_ALL = boolean, i8, u8, i16, i32, u32, i64, f8e4m3, f8e5m2, f8e4m3fnuz, f8e5m2fnuz, f16, bf16, f32
BY_NAME = {dtype.name: dtype for dtype in _ALL}
_NUMPY = elements.DTYPES | {f4e2m1.name: np.dtype(ml_dtypes.float4_e2m1fn)}
_BY_NUMPY_NAME = {_NUMPY[dtype.name].name: dtype for dtype in (*_ALL, f4e2m1)}
_BY_PYTHON_TYPE = {bool: boolean, int: i32, float: f32}


class Type(NamedTuple):
    """The type of a tile, or of a scalar if `shape` is empty."""

    shape: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        if not self.shape:
            return f"a scalar of {self.dtype}"
        return f"a {self.shape} tile of {self.dtype}"


def as_dtype(given: Any) -> DType:
    """The element type that a user means by one of ours, NumPy's, PyTorch's or Python's."""
    if isinstance(given, DType):
        return given
    if isinstance(given, type) and given in _BY_PYTHON_TYPE:
        return _BY_PYTHON_TYPE[given]
    if isinstance(given, np.dtype | type) and np.dtype(given).name in _BY_NUMPY_NAME:
        return _BY_NUMPY_NAME[np.dtype(given).name]
    is_named = isinstance(given, str) or type(given).__module__ == "torch"
    if is_named and (found := _BY_NUMPY_NAME.get(str(given).removeprefix("torch."))):
        return found
    if type(given) is int:
        raise CompileError(
            f"{given} is not an element type; a shape is one tuple, as in (8, {given})"
        )
    known = ", ".join(f"tw.{dtype}" for dtype in _BY_NUMPY_NAME.values())
    raise CompileError(f"{given!r} is not an element type; use one of {known}")


def as_numpy(dtype: DType) -> np.dtype:
    return _NUMPY[dtype.name]


def as_torch(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], as_numpy(dtype).name)


def as_number(value: Any) -> Number | None:
    """A Python or NumPy number as a plain Python one; None for anything else."""
    varying.refuse_any([value])
    if isinstance(value, np.generic):
        value = value.item()
    return next((kind(value) for kind in _BY_PYTHON_TYPE if isinstance(value, kind)), None)


def default_for(number: Number) -> DType:
    """The type of a number that meets no run-time value."""
    dtype = _BY_PYTHON_TYPE[type(number)]
    return i64 if dtype is i32 and not i32.holds(int(number)) else dtype


def promote(a: DType, b: DType) -> DType:
    """The higher kind, then the wider type. Where neither holds the other, f32 or i64."""
    if a != b and u32 in (a, b) and a.kind == b.kind:
        return i64
    if a != b and (a.is_minifloat or b.is_minifloat or (a.kind, a.bits) == (b.kind, b.bits)):
        return f32
    return max(a, b, key=lambda dtype: (dtype.kind, dtype.bits))
