"""Finds the gathers and scatters that move whole rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices, scalars
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass


@dataclass(frozen=True)
class ListRows(Pass):
    """Make a load or a store of a matrix access in which one index counts along each line, and the
    others are the same throughout it. It can then be wide, and go through a ring. Lines that are
    neighbours make a plain access, or up to a limit a bounded one, which TMA can serve.

        gather %x, (broadcast %rows), (%k + iota)
        ->   load %x, %rows, (broadcast %k) {dims = [-1, 1]}
    """

    name = "list-rows"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        indexed = [
            x for x in inspect.walk(function) if x.name in (ops.gather.name, ops.scatter.name)
        ]
        for op in indexed:
            rewrite.rebuild(op, _by_rows)
        if indexed:
            rewrite.remove_dead_code(function)


def _by_rows(op: ir.Operation) -> list[ir.Value] | None:
    tiles = ops.operand(op, "indices")
    if tiles[0].type.rank == 1:
        return _as_line(op, tiles)
    spreads = [inspect.producer(x) for x in tiles]
    if tiles[0].type.rank != 2 or not all(map(ops.broadcast.matches, spreads)):
        return None
    offsets = [x.owner.operands[0] for x in tiles]
    for along in (1, 0):
        varying = [i for i, x in enumerate(spreads) if attributes.get(x, "dims") == (along,)]
        if len(varying) != 1 or (start := indices.start_of(offsets[varying[0]])) is None:
            continue
        offsets[varying[0]] = start.value
        box = _as_box(offsets)
        lines = box or _as_run(offsets) or _as_list(offsets, tiles[0].type.shape[1 - along])
        window = {
            "dims": (lines.axis, varying[0]) if along else (varying[0], lines.axis),
            "clipped": None if box or lines.axis == ops.GATHERED else 1 - along,
        }
        return _access(op, lines.operands, **window)
    return None


def _as_line(op: ir.Operation, tiles: list[ir.Value]) -> list[ir.Value] | None:
    offsets = [indices.scalar_in(x) for x in tiles]
    axes = [axis for axis, x in enumerate(offsets) if x is None]
    if len(axes) != 1:
        return None
    if start := indices.start_of(tiles[axes[0]]):
        return _access(op, [x or start.value for x in offsets], dims=axes)
    # A vector gains from a bound only if that lets its store be wide.
    run = _as_run([x or y for x, y in zip(offsets, tiles)], needs_constant_stop=True)
    if run is None or not ops.scatter.matches(op):
        return None
    return _access(op, run.operands, dims=axes, clipped=0)


def _access(op: ir.Operation, operands: list[ir.Value], **window: Any) -> list[ir.Value]:
    if ops.gather.matches(op):
        return [ops.load(op.operands[0], *operands, to=op.result.type, **window)]
    ops.store(*list(op.operands)[:2], *operands, **window)
    return []


class _Lines(NamedTuple):
    axis: int  # of the view
    operands: list[ir.Value]


def _as_list(offsets: list[ir.Value], count: int) -> _Lines:
    line = types.tile([count], types.i32())
    return _Lines(
        ops.GATHERED, [x if x.type == line else ops.broadcast(x, to=line, dims=()) for x in offsets]
    )


def _as_box(offsets: list[ir.Value]) -> _Lines | None:
    """For `start + iota` on one axis, and scalars on the others."""
    axes = [axis for axis, x in enumerate(offsets) if types.is_tile(x.type)]
    if len(axes) != 1 or (start := indices.start_of(offsets[axes[0]])) is None:
        return None
    return _Lines(axes[0], [start.value if types.is_tile(x.type) else x for x in offsets])


def _as_run(offsets: list[ir.Value], needs_constant_stop: bool = False) -> _Lines | None:
    """For `where(counting < stop, start + iota, -1)` on one axis, and scalars on the others."""
    axes = [axis for axis, x in enumerate(offsets) if types.is_tile(x.type)]
    select = inspect.producer(offsets[axes[0]]) if len(axes) == 1 else None
    if select is None or select.name != "arith.select":
        return None
    test, outside = inspect.producer(select.operands[0]), inspect.constant_of(select.operands[2])
    if test is None or test.name != "arith.cmpi" or outside is None or outside >= 0:
        return None
    first, start = (indices.start_of(x) for x in (test.operands[0], select.operands[1]))
    stop = indices.scalar_in(test.operands[1])
    is_less = test.attributes["predicate"].value == arith.CmpIPredicate.slt
    if not (is_less and first and start and stop and scalars.counts_up(start.value)):
        return None
    if needs_constant_stop and inspect.constant_of(stop) is None:
        return None
    offset, count = indices.bounded(start, first, stop, select.result.type.shape[0])
    return _Lines(axes[0], [*(offset if types.is_tile(x.type) else x for x in offsets), count])
