"""How each kind of argument travels through an op's schema, in one or more slots.

Dynamo traces `pack`. A slot that it does not fill keeps its default.
"""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tilewright.errors import LaunchError
from tilewright.ops import mods
from tilewright.ops.int4 import Int4Tensor
from tilewright.ops.mx import MXTensor
from tilewright.ops.operands import float_element
from tilewright.ops.pytorch import templates
from tilewright.ops.pytorch.templates import as_tensor
from tilewright.runtime.elements import DTYPES, FLOATS, FP8

Slots = Mapping[str, Any]

_RESULTS = *FLOATS, *FP8, "i32"
_TORCH_DTYPES = {element: getattr(torch, DTYPES[element].name) for element in _RESULTS}


@dataclass(frozen=True)
class Kind:
    """An argument that is its own slot."""

    declaration: str  # with {0} for its name

    def declarations(self, name: str) -> list[str]:
        return self.declaration.format(name).split("; ")

    def has_default(self) -> bool:
        return "=" in self.declaration.partition(";")[0]

    def pack(self, name: str, value: Any) -> Slots:
        return {name: self.converted(name, value)}

    def converted(self, name: str, value: Any) -> Any:
        return as_tensor(value, name)

    def unpack(self, name: str, slots: Slots) -> Any:
        return slots.get(name)


def _check(is_right: bool, name: str, value: Any, wanted: str) -> None:
    if not is_right:
        raise LaunchError(f"{name} is a {type(value).__name__}; it must be {wanted}")


class Flag(Kind):
    def converted(self, name: str, value: Any) -> Any:
        _check(isinstance(value, (int, np.integer, np.bool_)), name, value, "True or False")
        return bool(value)


class Text(Kind):
    def converted(self, name: str, value: Any) -> Any:
        _check(isinstance(value, str), name, value, "a string")
        return value


class Real(Kind):
    def converted(self, name: str, value: Any) -> Any:
        _check(isinstance(value, (numbers.Real, torch.SymFloat)), name, value, "a number")
        return float(value)


class Integer(Kind):
    def converted(self, name: str, value: Any) -> Any:
        if isinstance(value, np.integer):
            value = int(value)
        _check(isinstance(value, (int, torch.SymInt)), name, value, "an integer")
        if not -(2**63) <= value < 2**63:
            raise LaunchError(f"{name} is {value}; it must fit in 64 bits")
        return value


class Seed(Integer):
    def converted(self, name: str, value: Any) -> Any:
        is_unsigned = isinstance(value, (int, np.integer)) and 2**63 <= value < 2**64
        return super().converted(name, int(value) - 2**64 if is_unsigned else value)


class Integers(Integer):
    """None among them is -1, as for an open side of a window."""

    def converted(self, name: str, value: Any) -> Any:
        _check(isinstance(value, (tuple, list)), name, value, "a tuple of integers")
        return [-1 if x is None else Integer.converted(self, f"part of {name}", x) for x in value]


class Names(Kind):
    """Each ends a line of one string."""

    def converted(self, name: str, value: Any) -> Any:
        is_right = isinstance(value, (tuple, list)) and all(isinstance(x, str) for x in value)
        _check(is_right, name, value, "a tuple of names")
        return "".join([f"{x}\n" for x in value])

    def unpack(self, name: str, slots: Slots) -> Any:
        return tuple(slots[name].splitlines()) if name in slots else None


class Written(Kind):
    def converted(self, name: str, value: Any) -> Any:
        return as_tensor(value, name, may_be_written=True)


class Device(Kind):
    """An array that only says where the result goes."""

    def converted(self, name: str, value: Any) -> Any:
        return as_tensor(value, name).detach()


class Dtype(Kind):
    def converted(self, name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value
        return _TORCH_DTYPES[float_element(value, name, _RESULTS)]


@dataclass(frozen=True)
class OrTensor(Kind):
    """A number, which goes as the `other` kind, or else an array."""

    other: Kind

    def pack(self, name: str, value: Any) -> Slots:
        if isinstance(value, (*templates.NUMBERS, np.generic)):
            return self.other.pack(name, value)
        return {f"{name}_tensor": as_tensor(value, name)}

    def unpack(self, name: str, slots: Slots) -> Any:
        return slots.get(f"{name}_tensor", slots.get(name))


def or_tensor(other: Kind) -> Kind:
    return OrTensor(other.declaration + "; Tensor? {0}_tensor=None", other)


class Parts(Kind):
    """A sequence of arrays, or one array with the parts along its first axis."""

    def pack(self, name: str, value: Any) -> Slots:
        if isinstance(value, (list, tuple)):
            return {name: [as_tensor(x, f"{name}[{i}]") for i, x in enumerate(value)]}
        return {name: [], f"{name}_tensor": as_tensor(value, name)}

    def unpack(self, name: str, slots: Slots) -> Any:
        return slots.get(f"{name}_tensor", slots[name])


class Operand(Kind):
    """A float array, an MXTensor or an Int4Tensor."""

    def pack(self, name: str, value: Any) -> Slots:
        if not isinstance(value, (MXTensor, Int4Tensor)):
            return super().pack(name, value)
        data, scales = as_tensor(value.data, name), as_tensor(value.scales, name)
        if isinstance(value, Int4Tensor):
            return {
                name: data,
                f"{name}_scales": scales,
                f"{name}_zeros": as_tensor(value.zeros, name),
            }
        if scales.dtype == torch.float8_e4m3fn and value.format == "nvfp4":
            scales = scales.view(torch.uint8)
        outer = (
            {} if value.tensor_scale is None else SCALE.pack(f"{name}_outer", value.tensor_scale)
        )
        return {name: data, f"{name}_scales": scales, f"{name}_format": value.format, **outer}

    def unpack(self, name: str, slots: Slots) -> Any:
        arrays = slots[name], slots.get(f"{name}_scales")
        if f"{name}_zeros" in slots:
            return Int4Tensor(*arrays, slots[f"{name}_zeros"])
        if f"{name}_format" not in slots:
            return slots[name]
        return MXTensor(*arrays, slots[f"{name}_format"], SCALE.unpack(f"{name}_outer", slots))


class Function(Kind):
    def pack(self, name: str, value: Any) -> Slots:
        _check(callable(value), name, value, "a function")
        leaves: templates.Leaves = {}
        template = templates.split(value, name, leaves, True)
        handle = templates.handle_of(template, name, tuple(leaves))
        return {name: handle, f"{name}_captures": list(leaves.values()) or None}

    def unpack(self, name: str, slots: Slots) -> Any:
        if name not in slots:
            return None
        return templates.join(slots[name], slots.get(f"{name}_captures", ()))


class Mod(Kind):
    def pack(self, name: str, value: Any) -> Slots:
        _check(callable(value), name, value, "a function")
        if not torch.compiler.is_dynamo_compiling():
            mods.arrays_of(value, name)  # which learns what to take from objects
        leaves: templates.Leaves = {}
        template = templates.split(value, name, leaves, True, extras := templates.Extras())
        if extras.untraceable:
            templates.leave_graph(extras.untraceable[0])
            return _pack_eagerly(self, name, value)
        return {
            name: templates.handle_of(template, name, tuple(leaves)),
            f"{name}_captures": list(leaves.values()) or None,
            f"{name}_integers": extras.integers or None,
            f"{name}_floats": extras.floats or None,
        }

    def unpack(self, name: str, slots: Slots) -> Any:
        if name not in slots:
            return None
        held = (slots.get(f"{name}_{x}", ()) for x in ("captures", "integers", "floats"))
        return templates.join(slots[name], *held)


_pack_eagerly = torch.compiler.disable(Mod.pack)

TENSOR = Kind("Tensor {0}")
OPTIONAL_TENSOR = Kind("Tensor? {0}=None")
DEVICE = Device("Tensor {0}")
FLAG = Flag("bool? {0}=None")
TEXT = Text("str? {0}=None")
NAMES = Names("str? {0}=None")
REAL = Real("float? {0}=None")
INTEGER = Integer("SymInt? {0}=None")
INTEGERS = Integers("SymInt[]? {0}=None")
DTYPE = Dtype("ScalarType? {0}=None")
SCALE = or_tensor(REAL)
SEED = or_tensor(Seed("SymInt? {0}=None"))
PARTS = Parts("Tensor[] {0}; Tensor? {0}_tensor=None")
OPERAND = Operand(
    "Tensor {0}; Tensor? {0}_scales=None; str? {0}_format=None; Tensor? {0}_zeros=None; "
    "float? {0}_outer=None; Tensor? {0}_outer_tensor=None"
)
FUNCTION = Function("str? {0}=None; Tensor[]? {0}_captures=None")
MOD = Mod(FUNCTION.declaration + "; SymInt[]? {0}_integers=None; float[]? {0}_floats=None")
