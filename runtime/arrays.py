"""NumPy, PyTorch and DLPack arrays, described in one way.

PyTorch is never imported here: whoever holds a tensor has imported it already.
"""

import contextlib
import functools
import itertools
import math
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import LaunchError
from tilewright.runtime import dlpack
from tilewright.runtime.elements import DTYPES, WIDTHS, element_named
from tilewright.runtime.replay import sizes, tape

MAX_SIZE = 2**31 - 1  # of an axis, because indices are i32
_DEFAULT_STREAMS = {"cuda": 1, "rocm": 0}  # as DLPack numbers them


class Device(NamedTuple):
    kind: str  # "cpu", "cuda" or "rocm"
    ordinal: int = 0

    def __str__(self) -> str:
        return "the host" if self == HOST else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")
ABSENT = "absent"  # the kind of a device that is only compiled for. Its ordinal counts its workers
# Past all memory, so that they cannot be packed for a launch, and far apart.
_NO_ADDRESSES = itertools.count(1 << 64, 1 << 64)


@dataclass(slots=True, eq=False)
class Array:
    """Strided memory that somebody else owns. Kernels take it like any other array."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    element: str
    device: Device
    read_only: bool
    owner: Any  # the caller's array
    capsule: object = None  # keeps a DLPack export alive
    may_be_aligned: bool = True  # if not, one kernel serves it at every length and address

    @property
    def T(self) -> "Array":
        return self.with_axes(self.shape[::-1], self.strides[::-1])

    def with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> "Array":
        """Another view from the same address. The caller answers for its staying in bounds."""
        # `dataclasses.replace` would cost a launch several microseconds for each view.
        rest = self.element, self.device, self.read_only, self.owner, self.capsule
        return Array(self.address, tuple(shape), tuple(strides), *rest)

    def disowned(self) -> "Array":
        """The description alone, which keeps no memory alive."""
        rest = self.element, self.device, self.read_only
        return Array(self.address, self.shape, self.strides, *rest, None)

    def byte_range(self) -> tuple[int, int]:
        """From the lowest byte to just past the highest; empty if the array is."""
        start, stop = _extent(self.shape, self.strides, self.element)
        return self.address + start, self.address + stop


@sizes.cached
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], element: str) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    lowest, highest = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return lowest * WIDTHS[element], (highest + 1) * WIDTHS[element]


@sizes.cached
def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def launch_stream(device: Device, values: Sequence[Any]) -> int:
    """CuPy's current stream if all the arrays among `values` are CuPy's, else `current_stream`."""
    if "cupy" in sys.modules:
        owners = [x.owner for x in values if type(x) is Array]
        if owners and all(dlpack.is_from("cupy", x) for x in owners):
            with owners[0].device:
                return sys.modules["cupy"].cuda.get_current_stream().ptr
    return current_stream(device)


def current_stream(device: Device) -> int:
    """PyTorch's current stream if it uses this kind of GPU, else the legacy default stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized() or device.kind != _gpu_kind(torch):
        return 0
    # The public `current_stream` builds a Stream object, which costs as much as a launch.
    return torch._C._cuda_getCurrentRawStream(device.ordinal)


def _gpu_kind(torch: Any) -> str:
    """PyTorch's ROCm build calls AMD's GPUs `cuda` too."""
    return "rocm" if torch.version.hip else "cuda"


def is_array_type(kind: type) -> bool:
    """Whether `describe` takes values of this type."""
    return issubclass(kind, (Array, np.ndarray)) or hasattr(kind, "__dlpack__")


def describe(value: Any, name: str = "array", *, lift_scalar: bool = False) -> Array:
    """Describe an array without copying it. Errors call it `name`.

    With `lift_scalar`, a 0-d array is seen as one of shape (1,).
    """
    if type(value) is Array:
        array = value
    elif is_tensor(value):
        array = _from_torch(value, name)
    elif isinstance(value, np.ndarray):
        array = _from_numpy(value, name)
    elif hasattr(value, "__dlpack__"):
        array = _from_dlpack(value, name)
    else:
        raise LaunchError(
            f"'{name}' is a {type(value).__name__}, not a NumPy, PyTorch or DLPack array"
        )

    if not array.shape:
        if not lift_scalar:
            raise LaunchError(f"'{name}' has no axes; pass a number, or reshape it to (1,)")
        array = array.with_axes((1,), (1,))
    if max(array.shape) > MAX_SIZE:
        raise LaunchError(
            f"'{name}' has shape {array.shape}, but an axis holds at most {MAX_SIZE} elements; "
            "split that axis in two"
        )
    if array.address % WIDTHS[array.element] and 0 not in array.shape:
        raise LaunchError(
            f"'{name}' starts at {array.address:#x}, which is not a multiple of its "
            f"{WIDTHS[array.element]}-byte elements; pass a copy"
        )
    return array


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


_ELEMENTS: dict[object, str] = {}  # by NumPy's or PyTorch's dtype, whose names are slow to make
_device = functools.cache(Device)


def _from_torch(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.is_cuda:
        device = _device(_gpu_kind(torch), tensor.get_device())
    elif tensor.is_cpu:
        device = HOST
    else:
        raise LaunchError(f"'{name}' is on the {tensor.device} device; move it to cpu or cuda")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise LaunchError(f"'{name}' is a {kind} tensor; pass a dense, strided one")
    if tensor.is_neg():
        raise LaunchError(f"'{name}' is a lazily negated tensor; call resolve_neg() on it")
    dtype = tensor.dtype
    if dtype not in _ELEMENTS:
        # Lazily conjugated tensors end here too, being complex.
        _ELEMENTS[dtype] = element_named(str(dtype).removeprefix("torch."), name)
    try:
        address = tensor.data_ptr()
    except RuntimeError as error:
        raise LaunchError(f"'{name}' is a tensor with no memory of its own: {error}") from error
    if not address and tensor.numel():
        raise LaunchError(f"'{name}' is a {type(tensor).__name__} with no memory of its own")
    shape = tuple(tensor.shape)
    return Array(address, shape, tensor.stride(), _ELEMENTS[dtype], device, False, tensor)


def _from_numpy(array: np.ndarray, name: str) -> Array:
    dtype, width = array.dtype, array.itemsize
    if dtype not in _ELEMENTS:
        if not dtype.isnative:
            raise LaunchError(
                f"'{name}' is not in this machine's byte order; "
                f"convert it with astype('{dtype.name}')"
            )
        _ELEMENTS[dtype] = element_named(dtype.name, name)
    if any(stride % width and size > 1 for size, stride in zip(array.shape, array.strides)):
        raise LaunchError(
            f"'{name}' has strides of {array.strides} bytes, which are not whole {width}-byte "
            "elements; pass a copy"
        )
    strides = tuple([stride // width for stride in array.strides])
    read_only = not array.flags.writeable
    return Array(array.ctypes.data, array.shape, strides, _ELEMENTS[dtype], HOST, read_only, array)


def _from_dlpack(producer: Any, name: str) -> Array:
    kind, ordinal = dlpack.device_of(producer, name)
    device = HOST if kind == "cpu" else _device(kind, ordinal)
    stream = None if device == HOST else current_stream(device) or _DEFAULT_STREAMS[kind]
    exported = dlpack.export(producer, stream, name)
    return Array(
        exported.address,
        exported.shape,
        exported.strides or row_major_strides(exported.shape),
        element_named(exported.dtype, name),
        device,
        exported.read_only,
        producer,
        exported.capsule,
    )


def to_numpy(array: Array) -> np.ndarray:
    """A view of a host array's memory, which it keeps alive."""
    if array.device != HOST:
        raise LaunchError(f"an array on {array.device} cannot be viewed from the host")
    dtype = DTYPES[array.element]
    if 0 in array.shape:
        return np.empty(array.shape, dtype)
    interface = {
        "version": 3,
        "data": (array.address, array.read_only),
        "shape": array.shape,
        "strides": tuple(stride * dtype.itemsize for stride in array.strides),
        "typestr": f"=u{dtype.itemsize}",  # the interface cannot spell bf16 or fp8
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=array)).view(dtype)


def empty(like: Any, shape: Sequence[int], element: str) -> Any:
    """An uninitialised row-major array of the same kind as `like`, on the same device.

    Where `like` is on the host and its library cannot make a writable one, it is NumPy's.
    """
    owner = like.owner if isinstance(like, Array) else like
    shape, dtype = tuple(shape), DTYPES[element]
    if type(running := tape.RUNNING.get()) is tape.Rehearsal:
        address, device = running.addresses[len(running.allocations)], describe(like).device
        fresh = Array(address, shape, row_major_strides(shape), element, device, False, None)
        running.allocations.append(fresh)
        return fresh
    if owner is _NO_ADDRESSES:
        return without_memory(shape, element, like.device)
    if is_tensor(owner):
        torch = sys.modules["torch"]
        # By keyword, PyTorch parses the shape in half the time.
        tensor = torch.empty(size=shape, dtype=_torch_dtype(element), device=owner.device)
        if running:
            running.allocations.append(tensor)
            running.models.append(owner)
        return tensor
    if isinstance(owner, np.ndarray):
        return np.empty(shape, dtype)

    device = describe(like).device
    # CuPy allocates on its current device.
    with owner.device if dlpack.is_from("cupy", owner) else contextlib.nullcontext():
        result = _empty_from_library(owner, shape, dtype)
    if result is not None:
        dlpack.claim(result)
        made = describe(result, "the result", lift_scalar=True)
        if not made.read_only and made.device == device:
            return result
    if device == HOST:
        return np.empty(shape, dtype)
    raise LaunchError(
        f"cannot allocate a writable {element} {type(owner).__name__} on {device}; "
        "convert the inputs with torch.from_dlpack"
    )


def without_memory(shape: tuple[int, ...], element: str, device: Device) -> Array:
    strides = row_major_strides(shape)
    return Array(next(_NO_ADDRESSES), shape, strides, element, device, False, _NO_ADDRESSES)


@functools.cache
def _torch_dtype(element: str) -> Any:
    return getattr(sys.modules["torch"], DTYPES[element].name)


def _empty_from_library(owner: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Allocate by the array API or by NumPy's dispatch. None if the library offers neither."""
    try:
        if hasattr(owner, "__array_namespace__"):
            namespace = owner.__array_namespace__()
            theirs = getattr(namespace, dtype.name, dtype)
            return namespace.empty(shape, dtype=theirs, device=getattr(owner, "device", None))
    except (TypeError, ValueError):
        pass  # it lacks this element type, or takes no device
    try:
        if hasattr(owner, "__array_function__"):
            return np.empty_like(owner, dtype=dtype, order="C", shape=shape)
    except (TypeError, ValueError):
        pass
    return None
