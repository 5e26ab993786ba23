"""What a kernel's author calls an op, and where they wrote it."""

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.ops.traits import Trait
from tilewright.tools.explain.facts import Line

_NAME = "explain.name"
_FILLERS = ops.copy_in.name, ops.fill.name
_ON_A_RING = {*_FILLERS, ops.await_.name, ops.release.name}


def line_of(op: ir.Operation) -> Line | None:
    place = inspect.place_of(op)
    if place is None:
        return None
    return Line(place.file, place.line, place.text())


def keep_names(function: ir.Operation) -> None:
    """Write each op's name on it, since a tile that a pipeline carries cannot be traced back."""
    for op in inspect.walk(function):
        attributes.put(op, _NAME, name_of(op))


def name_of(op: ir.Operation) -> str:
    """The array whose elements the op handles, or else its variable, if it has one."""
    if kept := attributes.get(op, _NAME):
        return kept
    ring = op if ops.ring.matches(op) else ring_of(op)
    if ring is not None:
        fillers = (x for x in inspect.users(ring.result) if x.name in _FILLERS)
        op = next(fillers, ring)
    if ops.fill.matches(op) and (source := inspect.producer(op.operands[2])) is not None:
        return name_of(source)
    if memory.is_scratch(op):
        op = next(filter(memory.writes, inspect.users(op.result)), op)
    if (view := ops.view_of(op)) is not None:
        return inspect.name_of(view)
    if ops.has(op, Trait.REARRANGES) and (source := inspect.producer(op.operands[0])) is not None:
        return name_of(source)
    return op.location.name_str if op.location.is_a_name() else ""


def ring_of(op: ir.Operation) -> ir.Operation | None:
    return inspect.producer(op.operands[0]) if op.name in _ON_A_RING else None


def type_name(tile: ir.Type) -> str:
    return "x".join(map(str, (*types.shape_of(tile), types.element_of(tile))))
