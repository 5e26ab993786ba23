"""Tiles of indices and scalars: reading their form, and computing them again for other threads."""

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Layout
from tilewright.dialect.ops.traits import Trait

_MAX_OPS = 256
_SIGNS = {"arith.addi": 1, "arith.subi": -1}


def scalar_in(tile: ir.Value) -> ir.Value | None:
    """The scalar that a tile repeats."""
    op = inspect.producer(tile)
    if op is None or not ops.broadcast.matches(op) or attributes.get(op, "dims"):
        return None
    return op.operands[0]


def unmoved(value: ir.Value) -> ir.Value:
    while (op := inspect.producer(value)) is not None and ops.move.matches(op):
        value = op.operands[0]
    return value


def split_scalar(value: ir.Value, name: str) -> tuple[ir.Value, ir.Value | None]:
    """The tile and the broadcast scalar that op `name` joins into `value`; else (value, None)."""
    op = inspect.producer(value)
    if op is not None and op.name == name:
        for tile, other in (list(op.operands), list(op.operands)[::-1]):
            if (scalar := scalar_in(other)) is not None:
                return tile, scalar
    return value, None


def start_of(line: ir.Value, depth: int = 0) -> Expr | None:
    """Builds the first element of a one-axis tile that counts up in ones."""
    op = inspect.producer(line)
    if ops.iota.matches(op):
        return Expr(0)
    if op is None or op.name not in ("arith.addi", "arith.subi") or depth > _MAX_OPS:
        return None
    counting, other = op.operands
    if op.name == "arith.addi" and scalar_in(counting) is not None:
        counting, other = other, counting
    step = scalar_in(other)
    start = None if step is None else start_of(counting, depth + 1)
    return start and start.apply(op.name, step)


def bounded(start: Expr, first: Expr, stop: ir.Value, most: int) -> tuple[ir.Value, ir.Value]:
    """Builds the offset and the count of a bounded access to those of `most` lines from `start`
    for which `first + i < stop`. A negative `start` must have overflowed."""
    left = Expr(stop) - first
    count = (first < stop).select(left.below(most).select(left, most), 0)
    count = (start < 0).select(0, count)
    return start.maximum(0).value, count.value


def distance(first: ir.Value, second: ir.Value) -> int | None:
    """The constant by which an offset, or each of a tile of them, lies beyond another."""
    (a, before), (b, after) = map(base_and_constant, (first, second))
    is_alike = a is b if a is None or b is None else _is_alike(a, b, set())
    return after - before if is_alike else None


def base_and_constant(value: ir.Value) -> tuple[ir.Value | None, int]:
    """A constant has no base."""
    total = 0
    while (op := inspect.producer(value)) is not None and op.name in _SIGNS:
        base, term = op.operands
        if op.name == "arith.addi" and inspect.constant_of(term) is None:
            base, term = term, base
        if (step := inspect.constant_of(term)) is None:
            break
        value, total = base, total + _SIGNS[op.name] * int(step)
    number = inspect.constant_of(value)
    return (value, total) if number is None else (None, total + int(number))


def _is_alike(a: ir.Value, b: ir.Value, seen: set[tuple[ir.Value, ir.Value]]) -> bool:
    """Whether two values are computed in the same way, from memory that is only read."""
    if a == b or (a, b) in seen:
        return True
    x, y = inspect.producer(a), inspect.producer(b)
    if x is None or y is None or x.name != y.name or a.type != b.type or len(seen) > _MAX_OPS:
        return False
    if not (ops.has(x, Trait.THREAD_LOCAL) or ops.constant.matches(x)) or _may_change(x):
        return False
    seen.add((a, b))
    settings = [{name: op.attributes[name] for name in op.attributes} for op in (x, y)]
    pairs = zip(x.operands, y.operands)
    return settings[0] == settings[1] and all(_is_alike(*pair, seen) for pair in pairs)


def _may_change(op: ir.Operation) -> bool:
    region = memory.region_of(op)
    return region is not None and region in memory.written_regions(inspect.function_of(op))


class Block(NamedTuple):
    """The address of a `load` or a `store`."""

    offsets: list[ir.Value]
    dims: tuple[int, ...]


def block_of(tiles: list[ir.Value]) -> Block | None:
    """For index tiles of which one counts along each axis, and the others repeat a scalar."""
    offsets, dims = [], {}
    for dim, tile in enumerate(tiles):
        spread = inspect.producer(tile)
        if spread is None or not ops.broadcast.matches(spread):
            return None
        offsets.append(spread.operands[0])
        if axes := attributes.get(spread, "dims"):
            if len(axes) > 1 or axes[0] in dims or (start := start_of(offsets[-1])) is None:
                return None
            offsets[-1], dims[axes[0]] = start.value, dim
    is_whole = len(dims) == tiles[0].type.rank
    return Block(offsets, tuple(dims[axis] for axis in sorted(dims))) if is_whole else None


def of_block(offsets: list[ir.Value], dims: Sequence[int | None], tile: ir.Type) -> list[ir.Value]:
    """Builds the index tiles that `block_of` reads. An axis with no entry in `dims` repeats."""
    whole, tiles = types.with_element(tile, types.i32()), []
    for dim, offset in enumerate(offsets):
        axes = [axis for axis, x in enumerate(dims) if x == dim]
        for axis in axes:
            line = types.tile([tile.shape[axis]], types.i32())
            start = Expr(ops.broadcast(offset, to=line, dims=()))
            offset = (start + ops.iota(to=line, axis=0)).value
        tiles.append(offset if offset.type == whole else ops.broadcast(offset, to=whole, dims=axes))
    return tiles


def row_offsets(access: ir.Operation) -> list[ir.Value]:
    return [x for x in ops.operand(access, "offsets") if types.is_tile(x.type)]


def lines_move(gather: ir.Operation) -> bool:
    """Whether the block of a row gather computes which rows it takes."""
    along = next(dim for dim in attributes.get(gather, "dims") if dim != ops.GATHERED)
    offsets = (x for dim, x in enumerate(ops.offsets_of(gather)) if dim != along)
    return any(rewrite.block_of(x) == gather.block for x in offsets)


def reads_tile(op: ir.Operation) -> bool:
    return op.name in (ops.load.name, ops.gather.name) and types.is_tile(op.result.type)


def sources(tiles: list[ir.Value], written: Container[Hashable]) -> list[ir.Operation] | None:
    """The ops behind one-axis tiles; None unless they need only scalars and unchanging memory."""

    def makers(values: Iterable[ir.Value]) -> list[ir.Operation | None]:
        return [inspect.producer(x) for x in values if types.is_tile(x.type)]

    found: list[ir.Operation] = []
    for op in reachable(makers(tiles), lambda x: makers(x.operands if x else ())):
        if op is None or len(found) == _MAX_OPS or memory.region_of(op) in written:
            return None
        if not (ops.has(op, Trait.THREAD_LOCAL) or ops.move.matches(op)):
            return None
        found.append(op)
    return found


def recompute_offsets(access: ir.Operation, layout: Layout) -> None:
    """Compute an access's tiles of offsets anew in `layout`, each op beside its original."""

    def tiles_for(op: ir.Operation) -> list[ir.Value]:
        return [unmoved(x) for x in op.operands if types.is_tile(x.type)]

    starts, copies = map(unmoved, row_offsets(access)), {}
    for tile in reachable(starts, lambda x: tiles_for(x.owner)):
        with rewrite.before(tile.owner):
            copies[tile] = tile.owner.clone().result
        copies[tile].set_type(types.with_layout(tile.type, layout))
    for op in (x.owner for x in copies.values()):
        for index, operand in enumerate(op.operands):
            op.operands[index] = copies.get(unmoved(operand), operand)
    for index in range(len(access.operands) - len(ops.offsets_of(access)), len(access.operands)):
        access.operands[index] = copies[unmoved(access.operands[index])]


def is_gathered(op: ir.Operation) -> bool:
    """Whether the op is a row gather whose offsets lie across the lanes of every warp."""
    if not ops.load.matches(op) or (axis := ops.gathered_axis(op)) is None:
        return False
    own = types.layout_of(op.result.type).select([axis])
    return types.layout_of(row_offsets(op)[0].type) != own
