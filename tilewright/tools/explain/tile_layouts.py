"""Reads the tiles that matter: each dot's operands, and what lies in shared memory."""

import dataclasses
from collections import Counter

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import matrix
from tilewright.tools.explain.facts import Dot, Operand, SharedTile
from tilewright.tools.explain.names import line_of, name_of, ring_of, type_name

_OPERANDS = "a", "b", "accumulator", "scales", "more scales"
_AS_WRITTEN, _TRANSPOSED = "explain.as_written", "explain.transposed"


def mark_as_written(function: ir.Operation) -> None:
    """Before layouts are assigned. A dot that is then transposed is a new op, with no mark."""
    for dot in filter(ops.is_dot, inspect.walk(function)):
        attributes.put(dot, _AS_WRITTEN, True)


def mark_transposed(function: ir.Operation) -> None:
    """In its location, which is all that a dot's slices and its `dot_issue` inherit."""
    for dot in filter(ops.is_dot, inspect.walk(function)):
        if _AS_WRITTEN not in dot.attributes:
            marked = ir.Location.name(_TRANSPOSED, dot.location)
            dot.operation.location = ir.Location.name(name_of(dot), marked)


def _is_transposed(dot: ir.Operation) -> bool:
    inner = dot.location.child_loc if dot.location.is_a_name() else dot.location
    return inner.is_a_name() and inner.name_str == _TRANSPOSED


def dots(function: ir.Operation) -> tuple[Dot, ...]:
    """Best before the loops are expanded: a route is not followed across iterations."""
    found = (op for op in inspect.walk(function) if ops.is_dot(op) or ops.is_issue(op))
    counts = Counter(map(_dot, found))
    return tuple(dataclasses.replace(each, count=count) for each, count in counts.items())


def _dot(dot: ir.Operation) -> Dot:
    instruction, shape = attributes.get(dot, "instruction"), inspect.signature_of(dot)[1:]
    is_issued = instruction not in (None, matrix.FMA)
    in_tensor_memory = is_issued and inspect.target_of(inspect.function_of(dot)).tensor_columns

    def route(name: str, tile: ir.Value) -> tuple[str, ...]:
        stops = _storage(tile) if name == "accumulator" else _route(tile)
        return (*stops, "tensor") if in_tensor_memory and not types.is_shared(tile.type) else stops

    operands = tuple(
        Operand(
            name,
            type_name(tile.type),
            str(types.layout_of(tile.type)) if types.has_layout(tile.type) else None,
            route(name, tile),
        )
        for name, tile in zip(_OPERANDS, dot.operands)
    )
    found = Dot(name_of(dot), line_of(dot), instruction, shape, operands)
    if not is_issued:
        return found
    warps, split = matrix.partition_of(types.layout_of(dot.result.type))
    copies = inspect.threads_of(inspect.function_of(dot)).warps // warps
    return dataclasses.replace(found, transposed=_is_transposed(dot), split=split, copies=copies)


def _route(tile: ir.Value) -> tuple[str, ...]:
    """Where a tile starts, and each place that it passes through."""
    op = inspect.producer(tile)
    if op is None:
        return "carried", *_storage(tile)
    if ops.has(op, Trait.REARRANGES):
        stays = types.is_shared(tile.type) == types.is_shared(op.operands[0].type)
        return _route(op.operands[0]) + (() if stays else _storage(tile))
    if ring := op if memory.is_ring_load(op) else ring_of(op):
        return name_of(op), attributes.get(ring, "route"), "ring"
    return "computed" if ops.view_of(op) is None else name_of(op), *_storage(tile)


def _storage(tile: ir.Value) -> tuple[str, ...]:
    if not types.has_layout(tile.type):
        return ()
    return ("shared",) if types.is_shared(tile.type) else ("registers",)


def shared_tiles(function: ir.Operation) -> tuple[SharedTile, ...]:
    """For final IR. The rings come first, in the order in which events number them."""
    everything = list(inspect.walk(function))
    holders = [*filter(ops.ring.matches, everything), *filter(memory.is_scratch, everything)]
    return tuple(dict.fromkeys(map(_shared_tile, holders)))


def _shared_tile(op: ir.Operation) -> SharedTile:
    tile, depth = attributes.get(op, "tile", op.result.type), attributes.get(op, "depth")
    layout = types.layout_of(tile)
    return SharedTile(
        name_of(op),
        line_of(op),
        type_name(tile),
        str(layout),
        layout.swizzle,
        attributes.get(op, "route", "registers"),
        depth,
        attributes.get(op, "offset"),
        depth * attributes.get(op, "pitch") if depth else types.bytes_of(tile),
    )
