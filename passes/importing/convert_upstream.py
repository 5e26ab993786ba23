"""Rewrites the upstream ops and types that tile IR spells in another way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, expr, inspect, ops, rewrite, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass


@dataclass(frozen=True)
class ConvertUpstream(Pass):
    """`index` becomes i32, and a memref with no axes gets one of length 1. `memref.dim`, `load`,
    `store` and `cast` and `tensor.splat` become tile ops.

        %n = memref.dim %x, %c0 : memref<?xf32>   ->   %n = tile.dim(%x) {axis = 0} -> i32
    """

    name = "convert-upstream-to-tile"
    accepts = tuple(Level)
    imports = True

    def run(self, function: ir.Operation) -> None:
        if not inspect.blocks(function):
            return
        attributes.put(function, "sym_visibility", None)
        body = list(inspect.walk(function))
        blocks = [x for op in (function, *body) for x in inspect.blocks(op)]
        for value in (
            *(x for block in blocks for x in block.arguments),
            *(x for op in body for x in op.results),
        ):
            value.set_type(_converted(value.type))
        signature = function.attributes["function_type"].value
        sides = (list(map(_converted, x)) for x in (signature.inputs, signature.results))
        attributes.put(function, "function_type", ir.FunctionType.get(*sides))
        for op in body:
            if op.name in _RULES:
                with rewrite.before(op):
                    if (results := _RULES[op.name](op)) is not None:
                        rewrite.replace(op, results)
            elif _lacks_offsets(op):
                with rewrite.before(op):
                    named = {x: op.attributes[x] for x in op.attributes}
                    operands = [*op.operands, expr.value_of(0)]
                    new = ir.Operation.create(op.name, list(op.results.types), operands, named)
                    rewrite.replace(op, new.results)


def _lacks_offsets(op: ir.Operation) -> bool:
    """Whether it is a load or a store whose view had no axes."""
    return (ops.load.matches(op) or ops.store.matches(op)) and types.is_view(op.operands[-1].type)


def _converted(type_: ir.Type) -> ir.Type:
    if types.is_view(type_):
        is_kept = type_.rank or type_.memory_space
        return type_ if is_kept else ir.MemRefType.get([1], type_.element_type)
    if isinstance(types.element_of(type_), ir.IndexType) and not isinstance(type_, ir.VectorType):
        return types.with_element(type_, types.i32())
    return type_


def _constant(op: ir.Operation) -> Sequence[ir.Value] | None:
    value = op.attributes["value"]
    if not isinstance(types.element_of(value.type), ir.IndexType):
        return None
    if isinstance(value, ir.DenseElementsAttr) and not value.is_splat:
        raise inspect.error_at(op, "a constant tile has one value throughout; write dense<VALUE>")
    number = inspect.constant_of(op.result)
    if number is None or not -(2**31) <= number < 2**31:
        raise inspect.error_at(op, f"an index has 32 bits, which cannot hold {number}; use i64")
    return [expr.constant(number, op.result.type)]


def _cast(op: ir.Operation) -> Sequence[ir.Value]:
    source, to = Expr(op.operands[0]), op.result.type
    if not isinstance(types.element_of(to), ir.IntegerType) or types.is_view(to):
        raise inspect.error_at(op, f"{op.name} takes scalars and tiles, not {to}")
    before, after = (types.element_of(x).width for x in (source.type, to))
    name = "trunci" if after < before else "extui" if op.name.endswith("ui") else "extsi"
    return [source.value if before == after else source.apply(f"arith.{name}", to=to).value]


def _dim(op: ir.Operation) -> Sequence[ir.Value]:
    view, axis = op.operands
    if (number := inspect.constant_of(axis)) is None:
        raise inspect.error_at(op, "the axis of memref.dim must be a constant")
    return [ops.dim(view, axis=number)]


def _load(op: ir.Operation) -> Sequence[ir.Value]:
    view, *offsets = op.operands
    return [ops.load(view, *(offsets or [expr.value_of(0)]), dims=(), to=op.result.type)]


def _store(op: ir.Operation) -> Sequence[ir.Value]:
    value, view, *offsets = op.operands
    ops.store(value, view, *(offsets or [expr.value_of(0)]), dims=())
    return []


_RULES: dict[str, Callable[[ir.Operation], Sequence[ir.Value] | None]] = {
    "arith.constant": _constant,
    "arith.index_cast": _cast,
    "arith.index_castui": _cast,
    "memref.dim": _dim,
    "memref.load": _load,
    "memref.store": _store,
    "memref.cast": lambda op: [op.operands[0]],
    "tensor.splat": lambda op: [ops.broadcast(op.operands[0], dims=(), to=op.result.type)],
}
