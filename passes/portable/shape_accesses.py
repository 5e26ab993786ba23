"""Makes the matrices that dots take from memory, and give to it, accesses of their own."""

import math
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, targets, types
from tilewright.dialect.analysis import dot_flow, memory
from tilewright.dialect.analysis.graphs import final_uses
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass
from tilewright.passes.scheduling.timetable import position_of, set_position


@dataclass(frozen=True)
class ShapeAccesses(Pass):
    """Load a part of a loaded tile by itself, and access a box as the matrix of its rows.

    Copy engines can then serve them. With bulk copies a box of three axes is a folded matrix, and
    any other is a row gather. `share-rings` joins again the parts that overlap.

        slice (load %x, %i, %j) {offsets = [0, 64]}   ->   load %x, %i, %j + 64
        reshape (load: 8x16x64)   ->   load {fold = [16, ...]}: 128x64
    """

    name = "shape-accesses"
    accepts = (Level.PORTABLE,)

    target: str = targets.SM_90A.name

    def run(self, function: ir.Operation) -> None:
        if not any(map(ops.is_dot, everything := list(inspect.walk(function)))):
            return
        target, written = targets.gpu_target(self.target), memory.written_regions(function)
        for op in filter(ops.slice_.matches, everything):
            load = memory.loaded_by(op.operands[0])
            if load and memory.region_of(load) not in written and is_for_dots(op.result):
                _load_part(op, load)
        rewrite.remove_dead_code(function)
        for op in inspect.walk(function):
            if ops.load.matches(op) and _is_box(op, op.result) and _becomes_rows(op.result):
                _load_rows(op, target)
            elif target.bulk_copy and ops.store.matches(op) and _is_result(op, op.operands[0]):
                with rewrite.before(op):
                    rows = _flatten(op, op.operands[0].type, target)
                    op.operands[0] = ops.reshape(op.operands[0], to=rows)


def is_for_dots(tile: ir.Value) -> bool:
    uses = final_uses(tile, lambda op: ops.has(op, Trait.PERMUTES) or ops.slice_.matches(op))
    return all(ops.dot.matches(x.owner) and x.operand_number != dot_flow.ACCUMULATOR for x in uses)


def _load_part(cut: ir.Operation, load: ir.Operation) -> None:
    order, source = list(range(cut.result.type.rank)), inspect.producer(cut.operands[0])
    while source is not None and source != load:
        order = [attributes.get(source, "dims")[axis] for axis in order]
        source = inspect.producer(source.operands[0])
    corner = dict(zip(order, attributes.get(cut, "offsets")))
    shape = [cut.result.type.shape[order.index(axis)] for axis in range(len(order))]
    special = [
        x for x in (ops.gathered_axis(load), attributes.get(load, "clipped")) if x is not None
    ]
    if attributes.get(load, "fold") or any(
        shape[axis] != load.result.type.shape[axis] for axis in special
    ):
        return
    with rewrite.before(load):
        offsets = list(load.operands)
        for axis, dim in enumerate(attributes.get(load, "dims")):
            if corner[axis]:
                offsets[1 + dim] = (Expr(offsets[1 + dim]) + corner[axis]).value
        part = inspect.Op(load.clone())
    for index, offset in enumerate(offsets):
        part.operands[index] = offset
    part.result.set_type(types.tile(shape, part.result.type.element_type))
    with rewrite.before(cut):
        is_transposed = order != sorted(order)
        result = ops.transpose(part.result, dims=order) if is_transposed else part.result
    rewrite.replace(cut, [result])


def _is_box(access: ir.Operation, tile: ir.Value) -> bool:
    rank = len(types.shape_of(tile.type))
    return rank > 2 and memory.contiguous_axis(access) == rank - 1


def _is_result(store: ir.Operation, tile: ir.Value) -> bool:
    return _is_box(store, tile) and dot_flow.follows_a_dot(tile)


def _becomes_rows(box: ir.Value) -> bool:
    """Whether the box, perhaps converted, is only ever reshaped to the matrix of its rows."""
    uses = final_uses(box, lambda op: ops.has(op, Trait.ELEMENTWISE) and len(op.operands) == 1)
    users, columns = (x.owner for x in uses), box.type.shape[-1:]
    return all(ops.reshape.matches(x) and x.result.type.shape[1:] == columns for x in users)


def _load_rows(load: ir.Operation, target: targets.Target) -> None:
    box = load.result.type
    with rewrite.before(load):
        load.result.set_type(_flatten(load, box, target))
    with rewrite.after(load):
        as_box = ops.reshape(load.result, to=box)
    set_position(as_box.owner, position_of(load))
    load.result.replace_all_uses_except(as_box, as_box.owner.operation)


def _flatten(access: ir.Operation, box: ir.Type, target: targets.Target) -> ir.Type:
    """Change an access's address to that of a matrix, and give the matrix's type."""
    *outer, (along, columns) = zip(attributes.get(access, "dims"), box.shape)
    outer = [(dim, size) for dim, size in outer if size > 1] or outer[:1]
    rows, engine = math.prod(size for _, size in outer), target.bulk_copy
    if len(outer) == 1 or (engine and len(outer) == 2 and max(box.shape[:-1]) <= engine.max_box):
        attributes.put(access, "dims", (outer[-1][0], along))
        attributes.put(access, "fold", (outer[1][1], outer[0][0], 1) if outer[1:] else None)
    else:
        line = types.tile([rows], types.i32())
        offsets = [Expr(ops.broadcast(x, to=line, dims=())) for x in ops.offsets_of(access)]
        row = Expr(ops.iota(to=line, axis=0))
        for dim, size in reversed(outer):
            offsets[dim] += row % size
            row //= size
        for index, offset in enumerate(offsets, len(access.operands) - len(offsets)):
            access.operands[index] = offset.value
        attributes.put(access, "dims", (ops.GATHERED, along))
    return types.tile((rows, columns), box.element_type)
