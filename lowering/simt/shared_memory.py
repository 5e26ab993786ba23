"""Rules for threads' own accesses to shared memory: moves, slices, copies and plain products."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import llvm, scf

from tilewright.dialect import attributes, layout_tables, ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.simt import tiles
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    join,
    rolled_loop,
    run_type,
    split,
)
from tilewright.lowering.simt.global_memory import (
    WIDEST_ACCESS,
    Element,
    from_stored,
    indices_of,
    stored_type,
    to_stored,
)
from tilewright.passes.support.layout_choice import contiguous_axis

_READS_IN_FLIGHT = 8  # of one thread that copies a tile


class SharedTile:
    def __init__(self, emitter: Emitter, type_: ir.Type, start: Expr) -> None:
        self.emitter, self.start = emitter, start
        self.layout, self.element = types.layout_of(type_), type_.element_type
        self.element_bytes = types.bits_of(type_) // 8

    @staticmethod
    def of(emitter: Emitter, tile: ir.Value) -> "SharedTile":
        return SharedTile(emitter, tile.type, emitter.scalar(tile))

    def pointer(self, coordinates: Sequence[Expr | int]) -> ir.Value:
        return self.emitter.shared(
            self.start + self.layout.offset(coordinates) * self.element_bytes
        )

    def read(self, coordinates: Sequence[Expr | int], width: int = 1) -> Registers:
        run = run_type(stored_type(self.element), width)
        value = llvm.load(run, self.pointer(coordinates), alignment=width * self.element_bytes)
        return from_stored(split(value), self.element)

    def write(self, coordinates: Sequence[Expr | int], values: Registers) -> None:
        alignment = len(values) * self.element_bytes
        llvm.store(join(to_stored(values)), self.pointer(coordinates), alignment=alignment)

    def runs(self, held: ir.Type) -> tuple[int, list[list[Expr]]]:
        """How many of a register tile's elements one access can move, and where each run starts."""
        layout, limit = types.layout_of(held), WIDEST_ACCESS // types.bits_of(held)
        width = layout_tables.access_width(layout, self.layout, self.emitter.threads, limit)
        return width, self.emitter.coordinates(layout, range(0, layout.registers, width))


def move(emitter: Emitter, op: ir.Operation) -> Registers:
    source, result = op.operands[0], op.result
    if types.is_shared(source.type):
        tile = SharedTile.of(emitter, source)
        width, starts = tile.runs(result.type)
        return [value for start in starts for value in tile.read(start, width)]
    values = emitter.values[source]
    if not types.is_shared(result.type):
        layouts = types.layout_of(source.type), types.layout_of(result.type)
        return [values[i] for i in layout_tables.renaming(*layouts, emitter.threads) or ()]
    tile = SharedTile(emitter, result.type, Expr(attributes.get(op, "offset")))
    width, starts = tile.runs(source.type)
    for number, start in enumerate(starts):
        tile.write(start, values[number * width : (number + 1) * width])
    return [tile.start.value]


def _slice(emitter: Emitter, op: ir.Operation) -> Registers:
    offsets, layout = attributes.get(op, "offsets"), types.layout_of(op.result.type)
    if not types.is_shared(op.operands[0].type):
        return tiles.pick(emitter, op, lambda element: [*map(operator.add, element, offsets)])
    tile = SharedTile.of(emitter, op.operands[0])
    elements = emitter.coordinates(layout, range(layout.registers))
    return [tile.read([*map(operator.add, element, offsets)])[0] for element in elements]


def _dot(emitter: Emitter, op: ir.Operation) -> Registers:
    """For each k, a thread reads its rows of `a` and its columns of `b` once."""
    a, b = (SharedTile.of(emitter, x) for x in list(op.operands)[:2])
    layout = types.layout_of(op.result.type)
    elements = emitter.coordinates(layout, range(layout.registers))

    def wide(values: Registers) -> Expr:
        x = Expr(values[0])
        return x if x.type == types.f32() else x.apply("arith.extf", to=types.f32())

    loop = rolled_loop((0, a.layout.shape[1], 1), emitter.values[op.operands[2]])
    with ir.InsertionPoint(loop.body):
        k = Expr(loop.induction_variable)
        rows = {i: wide(a.read((i, k))) for i in dict.fromkeys(i for i, _ in elements)}
        columns = {j: wide(b.read((k, j))) for j in dict.fromkeys(j for _, j in elements)}
        sums = zip(elements, loop.inner_iter_args)
        scf.yield_([rows[i].apply("math.fma", columns[j], total).value for (i, j), total in sums])
    return list(loop.results)


@contextmanager
def _shares(
    op: ir.Operation, shape: Sequence[int], thread: Expr, threads: int, most: int = 1
) -> Iterator[list[list[Expr]]]:
    """A loop that deals a matrix's elements to threads, neighbours in global memory together."""
    minor, size = 0 if contiguous_axis(op) == 0 else 1, math.prod(shape)
    batch = math.gcd(most, size // threads) if size % threads == 0 else 1
    loop = rolled_loop((thread, size, threads * batch))
    with ir.InsertionPoint(loop.body):
        numbers = [Expr(loop.induction_variable) + i * threads for i in range(batch)]
        pairs = [[number // shape[minor], number % shape[minor]] for number in numbers]
        yield [pair if minor else pair[::-1] for pair in pairs]
        scf.yield_([])


def copy_in(
    emitter: Emitter, op: ir.Operation, slot: SharedTile, thread: Expr, threads: int
) -> None:
    """Fill a slot from a view of any strides and alignment."""
    view = ops.operand(op, "view")
    with _shares(op, slot.layout.shape, thread, threads, _READS_IN_FLIGHT) as elements:
        values = [Element(emitter, view, indices_of(emitter, op, x)).read() for x in elements]
        for element, value in zip(elements, values):
            slot.write(element, value)


def copy_slab_out(emitter: Emitter, op: ir.Operation, first_row: Expr, rows: int) -> None:
    """Store one warp's rows of a shared tile with its lanes."""
    tile, (_, lane) = SharedTile.of(emitter, op.operands[0]), emitter.warp_and_lane()
    with _shares(op, (rows, tile.layout.shape[1]), lane, emitter.threads.lanes) as ((i, j),):
        element = first_row + i, j
        place = Element(emitter, ops.operand(op, "view"), indices_of(emitter, op, element))
        place.write(tile.read(element))


RULES: dict[str, Rule] = {ops.move.name: move, ops.slice_.name: _slice, ops.dot.name: _dot}
