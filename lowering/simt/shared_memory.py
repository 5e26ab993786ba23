"""Rules for threads' own accesses to shared memory: moves, slices, copies and plain dots."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.memory import contiguous_axis
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import layout_tables, shared_access
from tilewright.dialect.layout.shared_access import SharedAccess, transposed_source
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.lowering.simt import register_tiles
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    advance,
    rolled_loop,
    run_type,
)
from tilewright.lowering.simt.global_memory import (
    Element,
    from_stored,
    stored_type,
    to_stored,
)

_REGISTERS_IN_FLIGHT = 16  # of one thread that copies a tile
_TRANSPOSED_ROWS = 4  # of bytes, a word


class SharedTile:
    def __init__(self, emitter: Emitter, type_: ir.Type, start: Expr) -> None:
        self.emitter, self.start = emitter, start
        self.layout, self.element = types.layout_of(type_), type_.element_type
        self.stored = stored_type(self.element)
        self.element_bytes = types.bits_of(type_) // 8

    @staticmethod
    def of(emitter: Emitter, tile: ir.Value) -> "SharedTile":
        return SharedTile(emitter, tile.type, emitter.scalar(tile))

    def address(self, coordinates: Sequence[Expr | int]) -> Expr:
        return self.start + self.layout.offset(coordinates) * self.element_bytes

    def pointer(self, coordinates: Sequence[Expr | int]) -> ir.Value:
        return self.emitter.shared(self.address(coordinates))

    def read(self, pointer: ir.Value, width: int = 1) -> Registers:
        value = self.emitter.read_shared(
            run_type(self.stored, width), pointer, width * self.element_bytes
        )
        return from_stored(self.emitter.scatter(value, self.stored), self.element)

    def write(self, pointer: ir.Value, values: Registers) -> None:
        alignment = len(values) * self.element_bytes
        self.emitter.write_shared(self.emitter.fuse(to_stored(values)), pointer, alignment)

    def at(self, coordinates: Sequence[Expr | int]) -> ir.Value:
        return self.read(self.pointer(coordinates))[0]

    def pointers(
        self,
        held: ir.Type,
        transposes: bool = False,
        corner: tuple[int, ...] = (),
        swaps: bool = False,
    ) -> tuple[SharedAccess, Registers]:
        """The widest access for a register tile, and the pointer of each of its instructions.

        Most addresses differ from an earlier one, in every thread, by flipping the same low bits
        and adding the same constant. Those take no register of their own.
        """
        layout, threads, bits = types.layout_of(held), self.emitter.threads, types.bits_of(held)
        access = shared_access.plan(layout, self.layout, threads, bits, transposes, corner)
        access = shared_access.swapping(access, bits, self.emitter.target) if swaps else access
        offsets, low = access.offsets * self.element_bytes, self.emitter.target.shared_alignment - 1
        warp, lane = self.emitter.warp_and_lane()
        added: dict[bytes, tuple[ir.Value, int]] = {}
        flipped: dict[bytes, tuple[Expr, int]] = {}
        pointers = {}
        for number in np.argsort(offsets[0, 0], kind="stable").tolist():
            column, register = offsets[:, :, number], number * access.width
            first = int(column[0, 0])
            by_adding = (column - first).tobytes()
            by_flipping = ((column ^ first & low) - (first & ~low)).tobytes()
            if by_flipping not in flipped and by_adding not in added:
                source = (
                    transposed_source(lane, register) if access.transposing else (lane, register)
                )
                if access.swap:
                    lanes, apart = access.swap
                    source = lane, (lane // lanes % 2 * apart) ^ register
                element = layout.coordinates(warp, *source)
                shifted = [*map(operator.add, element, corner)] if corner else element
                flipped[by_flipping] = self.address(shifted), first
            if by_adding not in added:
                address, other = flipped[by_flipping]
                bits_apart = (first ^ other) & low
                added[by_adding] = self.emitter.shared(address ^ bits_apart), other ^ bits_apart
            base, start = added[by_adding]
            pointers[number] = advance(base, first - start, types.integer(8))
        return access, [pointers[number] for number in sorted(pointers)]

    def read_all(self, op: ir.Operation) -> Registers:
        """The result of a move or a slice."""
        transposes = attributes.get(op, attributes.ACCESS) == "transposing"
        corner = attributes.get(op, "offsets", ())
        access, pointers = self.pointers(op.result.type, transposes, corner)
        if access.transposing:
            return [x for at in pointers for x in self.emitter.read_transposed(at, self.element)]
        return [value for at in pointers for value in self.read(at, access.width)]

    def write_all(self, source: ir.Value, swaps: bool = False) -> None:
        values = self.emitter.values[source]
        access, pointers = self.pointers(source.type, swaps=swaps)
        if access.swap:
            lanes, apart = access.swap
            is_odd = (self.emitter.warp_and_lane()[1] & lanes).differs(0)
            values = [is_odd.select(values[n ^ apart], x).value for n, x in enumerate(values)]
        for number, pointer in enumerate(pointers):
            self.write(pointer, values[number * access.width : (number + 1) * access.width])


def move(emitter: Emitter, op: ir.Operation) -> Registers:
    source, result = op.operands[0], op.result
    if types.is_shared(source.type):
        return SharedTile.of(emitter, source).read_all(op)
    values = emitter.values[source]
    if not types.is_shared(result.type):
        layouts = types.layout_of(source.type), types.layout_of(result.type)
        return [values[i] for i in layout_tables.renaming(*layouts, emitter.threads) or ()]
    tile = SharedTile(emitter, result.type, Expr(attributes.get(op, "offset")))
    tile.write_all(source)
    return [tile.start.value]


def slice_(emitter: Emitter, op: ir.Operation) -> Registers:
    corner = attributes.get(op, "offsets")
    if types.is_shared(op.operands[0].type):
        tile = SharedTile.of(emitter, op.operands[0])
        return [tile.address(corner).value] if memory.relabels(op) else tile.read_all(op)
    return register_tiles.pick(emitter, op, lambda element: [*map(operator.add, element, corner)])


def _reflow(emitter: Emitter, op: ir.Operation) -> Registers:
    """An element lies as far in as its number says, plus the padding that comes before it."""
    tile, layout = SharedTile.of(emitter, op.operands[0]), types.layout_of(op.result.type)
    before, after = (attributes.get(op, name) for name in ("before", "after"))
    padded, values = tile.layout.shape, []
    for element in emitter.coordinates(layout, range(layout.registers)):
        number = sum(x * math.prod(after[axis + 1 :]) for axis, x in enumerate(element))
        offset = number = Expr(number).minimum(math.prod(before) - 1)
        for axis in range(1, len(before)):
            if gap := (padded[axis] - before[axis]) * math.prod(padded[axis + 1 :]):
                offset += number // math.prod(before[axis:]) * gap
        values += tile.read(emitter.shared(tile.start + offset * tile.element_bytes))
    return values


def dot(emitter: Emitter, op: ir.Operation) -> Registers:
    """For each k, a thread reads its rows of `a` and its columns of `b` once."""
    a, b = (SharedTile.of(emitter, x) for x in list(op.operands)[:2])
    layout = types.layout_of(op.result.type)
    elements = emitter.coordinates(layout, range(layout.registers))
    total = types.element_of(op.result.type)

    def wide(value: ir.Value) -> Expr:
        x, name = Expr(value), "arith.extf" if types.is_float(total) else "arith.extsi"
        return x if x.type == total else x.apply(name, to=total)

    def added(x: Expr, y: Expr, so_far: ir.Value) -> ir.Value:
        return (x.apply("math.fma", y, so_far) if types.is_float(total) else x * y + so_far).value

    loop = rolled_loop((0, a.layout.shape[1], 1), emitter.values[op.operands[2]])
    with ir.InsertionPoint(loop.body):
        k = Expr(loop.induction_variable)
        rows = {i: wide(a.at((i, k))) for i in dict.fromkeys(i for i, _ in elements)}
        columns = {j: wide(b.at((k, j))) for j in dict.fromkeys(j for _, j in elements)}
        acc = zip(elements, loop.inner_iter_args)
        scf.yield_([added(rows[i], columns[j], so_far) for (i, j), so_far in acc])
    return list(loop.results)


@contextmanager
def shares(
    op: ir.Operation, shape: Sequence[int], thread: Expr, threads: int, most: int = 1, run: int = 1
) -> Iterator[list[list[Expr]]]:
    """A loop that deals a tile's runs to threads, neighbours in global memory together."""
    minor, size = 0 if contiguous_axis(op) == 0 else len(shape) - 1, math.prod(shape) // run
    batch = math.gcd(most, size // threads) if size % threads == 0 else 1
    loop = rolled_loop(
        (0, size // threads, batch) if size % threads == 0 else (thread, size, threads)
    )
    with ir.InsertionPoint(loop.body):
        first = Expr(loop.induction_variable)
        first = first * threads + thread if size % threads == 0 else first
        numbers = [(first + i * threads) * run for i in range(batch)]
        if len(shape) == 1:
            yield [[number] for number in numbers]
        else:
            pairs = [[number // shape[minor], number % shape[minor]] for number in numbers]
            yield [pair if minor else pair[::-1] for pair in pairs]
        scf.yield_([])


def copy_in(
    emitter: Emitter, op: ir.Operation, slot: SharedTile, thread: Expr, threads: int
) -> None:
    """Fill a slot from a view of any strides and alignment."""
    panels, minor = panels_of(slot.layout, 8 * slot.element_bytes), contiguous_axis(op)
    if panels and minor == 1 - panels[0]:
        run = math.gcd(memory.aligned_run(op, emitter.divisors), slot.layout.shape[minor])
        if run > 1:
            return _copy_transposed(op, slot, run, thread, threads)
    run = memory.copied_run(op, slot.layout, emitter.divisors)
    most = _REGISTERS_IN_FLIGHT // math.ceil(run * slot.element_bytes / 4)
    with shares(op, slot.layout.shape, thread, threads, most, run) as elements:
        values = [Element.of(emitter, op, x).read(run) for x in elements]
        for element, value in zip(elements, values):
            slot.write(slot.pointer(element), value)


def _copy_transposed(
    op: ir.Operation, slot: SharedTile, run: int, thread: Expr, threads: int
) -> None:
    """A thread reads the same run of four rows, and writes its columns. Two lanes side by side read
    a whole sector, and the others go down the rows, so that they write to different banks."""
    order = 1 if contiguous_axis(op) == 1 else -1
    rows, columns = slot.layout.shape[::order]
    down, across = rows // _TRANSPOSED_ROWS, columns // run
    side = math.gcd(across, 2)
    loop = rolled_loop((thread, down * across, threads))
    with ir.InsertionPoint(loop.body):
        number = Expr(loop.induction_variable)
        top = number // side % down * _TRANSPOSED_ROWS
        left = (number // (side * down) * side + number % side) * run
        starts = ((top + row, left)[::order] for row in range(_TRANSPOSED_ROWS))
        runs = [Element.of(slot.emitter, op, start).read(run) for start in starts]
        for column, values in enumerate(zip(*runs)):
            slot.write(slot.pointer((top, left + column)[::order]), list(values))
        scf.yield_([])


def copy_slab_out(emitter: Emitter, op: ir.Operation, first_row: Expr, rows: int) -> None:
    """Store one warp's rows of a shared tile with its lanes."""
    tile, (_, lane) = SharedTile.of(emitter, op.operands[0]), emitter.warp_and_lane()
    with shares(op, (rows, tile.layout.shape[1]), lane, emitter.threads.lanes) as ((i, j),):
        element = first_row + i, j
        place = Element.of(emitter, op, element)
        if attributes.get(op, "adds"):
            place.add([tile.at(element)])
        else:
            place.write([tile.at(element)])


RULES: dict[str, Rule] = {
    ops.move.name: move,
    ops.slice_.name: slice_,
    ops.reflow.name: _reflow,
    ops.dot.name: dot,
}
