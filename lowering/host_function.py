"""A host function's IR as the runtime's steps."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, types
from tilewright.runtime import host_steps
from tilewright.runtime.chain import Constant, HostFunction
from tilewright.runtime.host_steps import Step
from tilewright.runtime.signature import Parameter

_DYNAMIC = ir.ShapedType.get_dynamic_size()
_HEXADECIMAL = re.compile(r'"0x([0-9A-F]*)"')
_RESOURCE_HEADER = 4  # bytes, which say how it is aligned

# For a call: the kernels to choose from, by number, and their parameters.
Callee = Callable[[ir.Operation], tuple[Sequence[int], Sequence[Parameter]]]


def lowered(function: ir.Operation, callee: Callee) -> HostFunction:
    return _Lowering(function, callee).result


class _Lowering:
    def __init__(self, function: ir.Operation, callee: Callee) -> None:
        if len(inspect.blocks(function)) != 1 or attributes.get(function, "function_type").results:
            raise inspect.error_at(function, "a host function has one block, and returns nothing")
        self._function, self._callee = function, callee
        arguments = list(inspect.body(function).arguments)
        self._values = {x: number for number, x in enumerate(arguments)}
        self._first = len(arguments)
        self._roots = {x: x for x in arguments}  # the argument that each view is of
        self._written: set[ir.Value | None] = set()
        self._steps: list[Step] = []
        self._constants: list[Constant] = []
        for op in inspect.children(inspect.body(function))[:-1]:
            self._values.update(zip(op.results, self._lower(op)))
        parameters = tuple(map(self._parameter, arguments))
        if len({x.name for x in parameters}) < len(parameters):
            raise inspect.error_at(function, f"two arguments have the same {attributes.NAME}")
        name = attributes.get(function, "sym_name")
        self.result = HostFunction(name, parameters, tuple(self._steps), tuple(self._constants))

    def _parameter(self, argument: ir.Value) -> Parameter:
        name, type_ = str(inspect.name_of(argument)), argument.type
        element = "i32" if isinstance(type_, ir.IndexType) else self._element(type_, self._function)
        if attributes.of_argument(argument, attributes.UNSIGNED) and element in ("i8", "i32"):
            element = element.replace("i", "u")
        if not types.is_view(type_):
            return Parameter(name, element)
        shape, strides = types.sizes_of(type_) or (1,), types.strides_of(type_) or (1,)
        alias = attributes.of_argument(argument, attributes.ALIAS)
        if None in strides and not isinstance(type_.layout, ir.StridedLayoutAttr):
            is_compact = self._add("is_compact", self._values[argument])
            self._add(
                "assert", is_compact, detail=f"'{name}' is not row-major; pass a contiguous copy"
            )
        return Parameter(
            name, element, shape, strides, alias=alias, written=argument in self._written
        )

    def _element(self, type_: ir.Type, op: ir.Operation) -> str:
        is_scalar = not isinstance(type_, ir.ShapedType)
        if (name := str(types.element_of(type_))) not in types.DTYPES or not (
            is_scalar or types.is_view(type_)
        ):
            raise inspect.error_at(op, f"a host function has views and scalars, not {type_}")
        return name

    def _add(self, name: str, *operands: int, detail: Any = None) -> int:
        self._steps.append(Step(name, operands, detail))
        return self._first + len(self._steps) - 1

    def _number(self, value: float) -> int:
        return self._add("number", detail=value)

    def _mixed(self, static: Sequence[int], dynamic: Any) -> list[int]:
        return [next(dynamic) if x == _DYNAMIC else self._number(x) for x in static]

    def _lower(self, op: ir.Operation) -> Sequence[int]:
        operands = [self._values[x] for x in op.operands]
        match op.name:
            case "arith.constant" if not isinstance(op.result.type, ir.ShapedType):
                return [self._number(op.attributes["value"].value)]
            case "arith.cmpi":
                name = arith.CmpIPredicate(op.attributes["predicate"].value).name
            case "cf.assert":
                return [self._add("assert", *operands, detail=op.attributes["msg"].value)]
            case "memref.dim":
                name = "size"
            case "memref.dealloc":
                return []
            case "memref.alloc":
                sizes = self._mixed(op.result.type.shape, iter(operands))
                return [self._add("alloc", *sizes, detail=self._element(op.result.type, op))]
            case "memref.get_global":
                self._constants.append(self._constant(op))
                return [self._add("global", detail=len(self._constants) - 1)]
            case "memref.extract_strided_metadata" if not list(op.results[0].uses):
                axes = list(map(self._number, range(op.operands[0].type.rank)))
                lengths = [
                    self._add(kind, *operands, x) for kind in ("size", "stride") for x in axes
                ]
                return [*operands, self._number(0), *lengths]  # a launch gives the first element
            case "memref.reinterpret_cast":
                self._roots[op.result] = self._roots.get(op.operands[0])
                dynamic, names = iter(operands[1:]), ("offsets", "sizes", "strides")
                numbers = [
                    x
                    for name in names
                    for x in self._mixed(list(op.attributes[f"static_{name}"]), dynamic)
                ]
                return [self._add("view", operands[0], *numbers)]
            case "memref.cast":
                self._roots[op.result] = self._roots.get(op.operands[0])
                return operands
            case "func.call":
                choices, parameters = self._callee(op)
                self._written.update(
                    self._roots.get(x) for x, p in zip(op.operands, parameters) if p.written
                )
                return [self._add("launch", *operands, detail=tuple(choices))]
            case _:
                name = op.name.removeprefix("arith.")
        if name not in host_steps.OPERATIONS or isinstance(op.result.type, ir.ShapedType):
            raise inspect.error_at(
                op, f"{op.name} cannot stand in a host function; move it into a kernel"
            )
        return [self._add(name, *operands)]

    def _constant(self, op: ir.Operation) -> Constant:
        defined = ir.SymbolTable(self._function.parent.operation)[op.attributes["name"].value]
        element, shape = self._element(op.result.type, op), tuple(op.result.type.shape)
        dtype, value = types.DTYPES[element], attributes.get(defined, "initial_value")
        if "constant" not in defined.attributes:
            raise inspect.error_at(
                op, "a global must be a constant; pass other memory as an argument"
            )
        if isinstance(value, ir.DenseElementsAttr) and value.is_splat:
            data = np.full(shape, value.get_splat_value().value, dtype).tobytes()
        elif isinstance(value, ir.DenseIntElementsAttr):
            data = np.array(value).tobytes()
        elif isinstance(value, ir.DenseElementsAttr) and '"' not in str(value):
            words = re.findall(r"[-+.\w]+", str(value).partition(">")[0])[1:]
            data = np.array(
                [ir.Attribute.parse(f"{x} : {element}").value for x in words], dtype
            ).tobytes()
        else:  # only the printer gives the bytes of every type
            alone = ir.Module.create(defined.location)
            defined.operation.clone(ip=ir.InsertionPoint(alone.body))
            data = bytes.fromhex("".join(_HEXADECIMAL.findall(str(alone))[-1:]))
            data = data[0 if isinstance(value, ir.DenseElementsAttr) else _RESOURCE_HEADER :]
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise inspect.error_at(
                defined,
                f"this {op.result.type} has {len(data)} bytes of contents; "
                "print the module without eliding them",
            )
        return Constant(element, shape, data)
