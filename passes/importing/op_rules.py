"""What each op on tensors and memrefs means, beside linalg's structured ones and scalars."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from mlir import ir

from tilewright.dialect import attributes, types
from tilewright.passes.importing import bodies, given_types, scalars, structured, tensors, terms
from tilewright.passes.importing.indices import (
    Indices,
    flattened,
    index,
    product,
    row_major,
    unflattened,
)
from tilewright.passes.importing.tensors import Cell, Memref, Placing, Read, Role, Tensor
from tilewright.passes.importing.terms import Buffer, Term

if TYPE_CHECKING:
    from tilewright.passes.importing.reading import Function

_DYNAMIC = ir.ShapedType.get_dynamic_size()
RULES: dict[str, Callable[..., Any]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def _viewed(
    reader: "Function",
    value: ir.Value,
    shape: Indices,
    placing: Placing,
    inverse: Placing | None = None,
) -> Tensor | Memref:
    of = reader.values[value]
    if not isinstance(of, Memref):
        return tensors.view(of, shape, placing)
    back = (lambda at: inverse(of.inverse(at))) if inverse and of.inverse else None  # type: ignore[misc]
    return Memref(of.cell, shape, lambda at: of.placing(placing(at)), back)


def _constant_tensor(value: ir.Attribute, type_: ir.Type) -> Tensor:
    shape, element = tuple(map(index, type_.shape)), scalars.element_of(type_)
    if isinstance(value, ir.DenseElementsAttr) and value.is_splat:
        return tensors.filled(shape, element, bodies.number_of(value.get_splat_value()))
    if not isinstance(value, ir.DenseElementsAttr) and not str(value).startswith("dense_resource"):
        raise terms.refusal("a constant must be dense<...> or dense_resource<...>")
    if isinstance(type_.element_type, ir.IndexType) and isinstance(value, ir.DenseElementsAttr):
        value = ir.DenseElementsAttr.get(np.array(list(value), np.int64).reshape(type_.shape))
    else:
        given_types.check_storable(type_)
    return tensors.source(Buffer(element, shape, row_major(shape), constant=value))


@_rule("arith.constant")
def _constant(reader: "Function", op: ir.Operation) -> Tensor | Term:
    if types.is_tile(op.result.type):
        return _constant_tensor(op.attributes["value"], op.result.type)
    return bodies.number_of(op.attributes["value"])


@_rule("memref.get_global")
def _global(reader: "Function", op: ir.Operation) -> Memref:
    defined = ir.SymbolTable(reader.op.parent.operation)[op.attributes["name"].value]
    if not all(x in defined.attributes for x in ("constant", "initial_value")):
        raise terms.refusal("a global must be a constant; pass other memory as an argument")
    tensor = _constant_tensor(defined.attributes["initial_value"], op.result.type)
    return Memref(Cell(tensor), tensor.shape)


@_rule("tensor.empty", "memref.alloc", "memref.alloca")
def _empty(reader: "Function", op: ir.Operation) -> Tensor | Memref:
    shape = reader.mixed(op.result.type.shape, iter(op.operands))
    tensor = tensors.undefined(shape, scalars.element_of(op.result.type))
    return Memref(Cell(tensor), shape) if types.is_view(op.result.type) else tensor


@_rule("memref.dealloc")
def _nothing(reader: "Function", op: ir.Operation) -> None:
    pass


@_rule("tensor.dim", "memref.dim")
def _dim(reader: "Function", op: ir.Operation) -> Term:
    return bodies.size_along(
        reader.values[op.operands[0]], terms.integer(reader.size(op.operands[1]))
    )


@_rule("affine.apply")
def _affine(reader: "Function", op: ir.Operation) -> Term:
    return bodies.applied(op, list(map(reader.size, op.operands)))


@_rule("cf.assert")
def _assert(reader: "Function", op: ir.Operation) -> None:
    condition, message = reader.values[op.operands[0]], op.attributes["msg"].value
    if not isinstance(condition, Term) or any(x.op == "argument" for x in terms.walk([condition])):
        raise terms.refusal("cf.assert may test only sizes; remove this one")
    if condition.op == "zero":
        reader.equate(condition.detail, index(0), message)
    else:
        reader.require(condition, message)


@_rule("tensor.cast", "memref.cast")
def _cast(reader: "Function", op: ir.Operation) -> Any:
    value = reader.values[op.operands[0]]
    for size, stated in zip(value.shape, types.sizes_of(op.result.type)):
        if stated is not None:
            reader.equate(size, index(stated))
    return value


@_rule("tensor.splat")
def _splat(reader: "Function", op: ir.Operation) -> Tensor:
    value, *sizes = op.operands
    return tensors.view(
        reader.tensor(value), reader.mixed(op.result.type.shape, iter(sizes)), lambda _: ()
    )


@_rule("tensor.from_elements")
def _from_elements(reader: "Function", op: ir.Operation) -> Tensor:
    shape = tuple(map(index, op.result.type.shape))
    elements = list(map(reader.tensor, op.operands))

    def define(read: Read, at: Indices) -> Term:
        values = [scalars.widened(read(x, ())) for x in elements]
        for number, value in enumerate(values):
            is_here = terms.zero(flattened(at, row_major(shape)) - number)
            values[0] = scalars.select(is_here, value, values[0])
        return values[0]

    element = scalars.element_of(op.result.type)
    return Tensor(shape, element, Role.MAP, elements, define) if elements else _empty(reader, op)


@_rule("tensor.extract", "memref.load")
def _extract(reader: "Function", op: ir.Operation) -> Tensor | Term:
    tensor, at = reader.tensor(op.operands[0]), tuple(map(reader.size, list(op.operands)[1:]))
    for x, size in zip(at, tensor.shape):
        reader.require(terms.nonnegative(size - x - 1), "an index is out of range")
    return tensors.view(tensor, (), lambda _: at)


@_rule("tensor.generate")
def _generate(reader: "Function", op: ir.Operation, shape: Indices | None = None) -> Tensor:
    body = bodies.Body(op, reader.known(op))

    def define(read: Read, at: Indices) -> Term:
        return body.term(body.yielded[0], read, lambda axis: terms.integer(at[axis]))

    shape = reader.mixed(op.result.type.shape, iter(op.operands)) if shape is None else shape
    element = scalars.element_of(op.result.type)
    return Tensor(shape, element, Role.MAP, body.captured, define, gathers=body.gathers)


@_rule(
    *(f"{kind}.{verb}_shape" for kind in ("tensor", "memref") for verb in ("collapse", "expand")),
    "tensor.reshape",
)
def _reshape(reader: "Function", op: ir.Operation) -> Tensor | Memref:
    source, *sizes = op.operands
    before, stated = reader.values[source].shape, op.result.type.shape
    if "collapse" in op.name:
        groups = attributes.get(op, "reassociation")
        after = tuple(product(before[axis] for axis in group) for group in groups)
    elif "expand" in op.name:
        after = reader.mixed(list(op.attributes["static_output_shape"]), iter(sizes))
    else:
        given = (tensors.inlined(reader.tensor(sizes[0]), (index(n),)) for n in range(len(stated)))
        after = tuple(reader.size(y) if x == _DYNAMIC else index(x) for x, y in zip(stated, given))
    reader.equate(product(before), product(after))

    def between(old: Indices, new: Indices) -> Placing:
        return lambda at: unflattened(flattened(at, row_major(old)), new)

    return _viewed(reader, source, after, between(after, before), between(before, after))


def _slice(
    reader: "Function", op: ir.Operation, whole: Indices, part: ir.Type, first: int
) -> tuple[Indices, Placing]:
    dynamic = iter(list(op.operands)[first:])
    names = "static_offsets", "static_sizes", "static_strides"
    offsets, sizes, steps = (reader.mixed(list(op.attributes[x]), dynamic) for x in names)
    for offset, size, step, limit in zip(offsets, sizes, steps, whole):
        for spare in (offset, size, step, limit - offset - (size - 1) * step - 1):
            reader.require(terms.nonnegative(spare * size), "a slice is out of range")
    kept: list[int] = []  # a slice may drop axes of length 1
    for axis, stated in enumerate(op.attributes["static_sizes"]):
        if len(kept) < part.rank and stated == part.shape[len(kept)]:
            kept.append(axis)

    def placing(at: Indices) -> Indices:
        own = dict(zip(kept, at))
        return tuple(x + step * own.get(n, 0) for n, (x, step) in enumerate(zip(offsets, steps)))

    return tuple(sizes[axis] for axis in kept), placing


@_rule("tensor.extract_slice", "memref.subview")
def _extract_slice(reader: "Function", op: ir.Operation) -> Tensor | Memref:
    source = op.operands[0]
    return _viewed(
        reader, source, *_slice(reader, op, reader.values[source].shape, op.result.type, 1)
    )


@_rule("tensor.insert_slice")
def _insert_slice(reader: "Function", op: ir.Operation) -> Tensor:
    part, base = reader.values[op.operands[0]], reader.values[op.operands[1]]
    shape, placing = _slice(reader, op, base.shape, op.operands[0].type, 2)
    for pair in zip(shape, part.shape):
        reader.equate(*pair)
    return tensors.assembled(base, part, placing)


@_rule("tensor.concat")
def _concat(reader: "Function", op: ir.Operation) -> Tensor:
    parts, axis = list(map(reader.tensor, op.operands)), op.attributes["dim"].value
    shape, start = list(parts[0].shape), [index(0)] * len(parts[0].shape)
    shape[axis] = sum((x.shape[axis] for x in parts), index(0))
    result = tensors.undefined(tuple(shape), parts[0].element)
    for part in parts:
        for other in set(range(len(shape))) - {axis}:
            reader.equate(shape[other], part.shape[other])
        result = tensors.assembled(result, part, _shifted(tuple(start)))
        start[axis] += part.shape[axis]
    return result


@_rule("tensor.pad")
def _pad(reader: "Function", op: ir.Operation) -> Tensor:
    source, dynamic = reader.tensor(op.operands[0]), iter(list(op.operands)[1:])
    low, high = (
        reader.mixed(list(op.attributes[x]), dynamic) for x in ("static_low", "static_high")
    )
    for amount in (*low, *high):
        reader.require(terms.nonnegative(amount), "padding is negative")
    shape = tuple(x + size + y for x, size, y in zip(low, source.shape, high))
    return tensors.assembled(_generate(reader, op, shape), source, _shifted(low))


@_rule("memref.copy")
def _copy(reader: "Function", op: ir.Operation) -> None:
    source = reader.tensor(op.operands[0])
    for pair in zip(source.shape, reader.values[op.operands[1]].shape):
        reader.equate(*pair)
    reader.written(op, [source])


@_rule("linalg.softmax")
def _softmax(reader: "Function", op: ir.Operation) -> Tensor:
    source, output = map(reader.tensor, op.operands)
    for pair in zip(source.shape, output.shape):
        reader.equate(*pair)
    if not scalars.is_float(source.element) or source.element != output.element:
        raise terms.refusal("linalg.softmax takes and gives floats of one type")
    result = structured.softmax(source, op.attributes["dimension"].value)
    reader.written(op, [result])
    return result


def _shifted(start: Indices) -> Placing:
    return lambda at: tuple(x + y for x, y in zip(at, start))
