"""Keeps the axis of length 1 of a dot with one row or column, so that `pad-tiles` can pad it.

The front end holds such a tile as a vector, and gives it the axis only for each dot. Padded, every
change back to a vector would cross shared memory.

    for (%v: 64) { reshape (dot (broadcast (load: 32)), %b, (broadcast %v)) }
    ->   for (%m: 1x64) { dot (load: 1x32), %b, %m }
"""

import functools

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices
from tilewright.dialect.ops.traits import Trait


def keep(function: ir.Operation, dots: list[ir.Operation]) -> None:
    everything = list(inspect.walk(function))
    is_scheduled = any(attributes.get(op, attributes.STAGE) is not None for op in everything)
    if is_scheduled or not any(1 in dot.result.type.shape for dot in dots):
        return
    steps = [x for x in everything if ops.online_softmax.matches(x)]
    units = _vectors_from([op.results[0] for op in (*dots, *steps)])
    for vector, unit in units.items():
        vector.set_type(_matrix_type(vector.type, unit))
    for op in reversed(everything):  # so that each finds the operands that were written
        with rewrite.before(op):
            _mend(op, units)
    operand = functools.cache(_operand)
    for dot in dots:
        for index in range(2):
            if (axis := _added_axis(inspect.producer(dot.operands[index]))) is not None:
                dot.operands[index] = operand(dot.operands[index].owner.operands[0], axis)
    rewrite.remove_dead_code(function)


def _vectors_from(matrices: list[ir.Value]) -> dict[ir.Value, int]:
    """Those that follow from these element by element, and where each would have its unit axis."""
    pending = [
        (op.result, tile.type.shape.index(1))
        for tile in matrices
        for op in inspect.users(tile)
        if tile.type.shape.count(1) == 1 and ops.reshape.matches(op) and op.result.type.rank == 1
    ]
    units: dict[ir.Value, int] = {}
    while pending:
        vector, unit = pending.pop()
        if vector not in units:
            units[vector] = unit
            for use in vector.uses:
                is_elementwise = ops.has(use.owner, Trait.ELEMENTWISE)
                names = use.owner.results if is_elementwise else rewrite.passed_to(use)
                pending += [(x, unit) for x in names]
    return units


def _mend(op: ir.Operation, units: dict[ir.Value, int]) -> None:
    """Make an op agree with the vectors that have become matrices."""

    def widen(index: int, result: ir.Value) -> None:
        if result in units and types.is_tile(op.operands[index].type):
            op.operands[index] = _as_matrix(op.operands[index], units[result])

    if ops.is_loop(op):
        for index, result in enumerate(op.results):
            widen(ops.Loop.operand_number(index), result)
    elif ops.yield_.matches(op):
        for index, result in enumerate(op.parent.results):
            widen(index, result)
    elif ops.has(op, Trait.ELEMENTWISE):
        for index in range(len(op.operands)):
            widen(index, op.result)
    elif any(x in units for x in op.operands):
        _mend_reader(op, units)


def _mend_reader(op: ir.Operation, units: dict[ir.Value, int]) -> None:
    tile = op.operands[0]
    if (unit := _added_axis(op)) is not None:
        op.result.replace_all_uses_with(_as_matrix(tile, unit))
    elif ops.reduce.matches(op):
        op.operands[0] = ops.reduce(tile, axis=1 - units[tile], kind=attributes.get(op, "kind"))
    elif ops.store.matches(op) and ops.gathered_axis(op) is None:
        view, offsets, dims = op.operands[1], ops.offsets_of(op), _matrix_dims(op, units[tile])
        if None in dims:
            ops.scatter(tile, view, *indices.of_block(offsets, dims, tile.type))
        else:
            ops.store(tile, view, *offsets, dims=dims)
        op.erase()
    else:
        for index, each in enumerate(op.operands):
            if each in units:
                vector = types.with_axes(each.type, [1 - units[each]])
                op.operands[index] = ops.reshape(each, to=vector)


def _operand(vector: ir.Value, unit: int) -> ir.Value:
    """As a matrix, made where the vector is. One that is loaded can then take a matrix's routes."""
    op = inspect.producer(vector)
    with rewrite.after(op) if op else rewrite.before(inspect.children(vector.owner)[0]):
        if not op or not ops.load.matches(op) or None in (dims := _matrix_dims(op, unit)):
            return _as_matrix(vector, unit)
        load = op.clone()
    attributes.put(load, "dims", dims)
    load.result.set_type(_matrix_type(vector.type, unit))
    return load.result


def _added_axis(op: ir.Operation | None) -> int | None:
    """The unit axis, if the op is a broadcast that only gives one to a vector."""
    if not op or not ops.broadcast.matches(op) or op.result.type.rank != 2:
        return None
    dims = attributes.get(op, "dims")
    return 1 - dims[0] if len(dims) == 1 and op.result.type.shape[1 - dims[0]] == 1 else None


def _matrix_dims(access: ir.Operation, unit: int) -> list[int | None]:
    """The unit axis runs along the last other axis of the view, if it has one."""
    dims = list(attributes.get(access, "dims"))
    others = (x for x in range(ops.operand(access, "view").type.rank) if x not in dims)
    dims.insert(unit, max(others, default=None))
    return dims


def _matrix_type(vector: ir.Type, unit: int) -> ir.Type:
    return types.tile([*vector.shape, 1] if unit else [1, *vector.shape], vector.element_type)


def _as_matrix(tile: ir.Value, unit: int) -> ir.Value:
    if tile.type.rank == 2:
        return tile if tile.type.shape[unit] == 1 else ops.transpose(tile, dims=(1, 0))
    if (scalar := indices.scalar_in(tile)) is not None:
        return ops.broadcast(scalar, to=_matrix_type(tile.type, unit), dims=())
    return ops.broadcast(tile, to=_matrix_type(tile.type, unit), dims=(1 - unit,))
