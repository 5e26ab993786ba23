"""Reading a DLPack capsule.

The capsule is borrowed rather than consumed: while it lives so does the memory, and its own
destructor tells the producer when it is gone.
"""

import ctypes
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.errors import LaunchError

# Device types. Pinned host memory is host memory, and managed memory is a GPU's.
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "rocm", 11: "cpu", 13: "cuda"}
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
# By code, bits and lanes.
_NAMED_TYPES = {
    (6, 8, 1): "bool",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}
_READ_ONLY, _IS_COPY, _IS_PADDED = 1, 2, 4
_VERSION = 1, 3  # a producer may withhold fp8 from a consumer of 1.0
_REFUSALS = AttributeError, BufferError, RuntimeError, TypeError, ValueError
_ARRAY_TYPES = {"jax": "Array", "cupy": "ndarray"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Private prototypes: the attributes of `ctypes.pythonapi` are shared with other libraries.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    capsule: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None is row-major
    dtype: str
    read_only: bool


@dataclass
class Loans:
    """The JAX arrays of one op, by identity. They are kept until its kernels have finished."""

    fresh: dict[int, Any] = field(default_factory=dict)  # JAX has not seen what these hold
    exported: dict[int, Any] = field(default_factory=dict)


JAX_LOANS: ContextVar[Loans | None] = ContextVar("tilewright_jax_loans", default=None)


def is_from(library: str, value: object) -> bool:
    """Whether a value is an array of "jax" or "cupy". Whoever holds one has imported that."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, getattr(module, _ARRAY_TYPES[library], ()))


def claim(fresh: Any) -> None:
    """Note an array that was just allocated for kernels to fill."""
    if (loans := JAX_LOANS.get()) and is_from("jax", fresh):
        loans.fresh[id(fresh)] = fresh


def device_of(producer: Any, name: str) -> tuple[str, int]:
    """The kind of device that holds a producer's memory, and which of those it is."""
    if is_from("jax", producer) and isinstance(producer, sys.modules["jax"].core.Tracer):
        raise LaunchError(
            f"'{name}' is a JAX tracer, which has no memory; call Tilewright outside jax.jit, "
            "jax.grad and jax.vmap"
        )
    try:
        device_type, ordinal = producer.__dlpack_device__()
    except _REFUSALS as error:
        raise LaunchError(f"'{name}' could not be exported through DLPack: {error}") from error
    if device_type not in _DEVICE_KINDS:
        raise LaunchError(
            f"'{name}' is on DLPack device type {int(device_type)}; move it to the host or a GPU"
        )
    return _DEVICE_KINDS[device_type], ordinal


def export(producer: Any, stream: int | None, name: str) -> Exported:
    """Ask for a producer's memory, to be used on `stream`, or with none on the host."""
    try:
        try:
            capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:
            capsule = producer.__dlpack__(stream=stream)
    except _REFUSALS as error:
        raise LaunchError(f"'{name}' could not be exported through DLPack: {error}") from error

    if _is_capsule(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if versioned.major != _VERSION[0]:
            raise LaunchError(f"'{name}' uses DLPack {versioned.major}, not {_VERSION[0]}")
        tensor, flags = versioned.tensor, versioned.flags
    elif _is_capsule(capsule, b"dltensor"):
        tensor, flags = _Tensor.from_address(_pointer_in(capsule, b"dltensor")), 0
    else:
        raise LaunchError(f"the __dlpack__ of '{name}' gave no unused DLPack capsule")

    shape = tuple(tensor.shape[: tensor.ndim])
    if not tensor.data and 0 not in shape:
        raise LaunchError(f"'{name}' is a {type(producer).__name__} with no memory of its own")
    if flags & _IS_PADDED and tensor.bits < 8:
        raise LaunchError(f"'{name}' has padded {tensor.bits}-bit elements; pack them in bytes")
    if flags & _IS_COPY and stream is not None:
        raise LaunchError(
            f"'{name}' is exported as a copy, which could be freed while a kernel reads it; "
            "convert it first, as with torch.from_dlpack"
        )

    read_only = bool(flags & (_READ_ONLY | _IS_COPY))  # what is written to a copy would be lost
    if is_from("jax", producer):
        # JAX promises that its arrays never change, but its legacy capsules cannot say so.
        loans = JAX_LOANS.get() or Loans()
        loans.exported[id(producer)] = producer
        read_only = id(producer) not in loans.fresh

    return Exported(
        capsule,
        tensor.data + tensor.byte_offset,
        shape,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        _dtype_name(tensor),
        read_only,
    )


def _dtype_name(tensor: _Tensor) -> str:
    if name := _NAMED_TYPES.get((tensor.code, tensor.bits, tensor.lanes)):
        return name
    if tensor.lanes == 1 and tensor.code in _TYPE_CODES:
        return f"{_TYPE_CODES[tensor.code]}{tensor.bits}"
    return f"(DLPack code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes)"
