"""Rules for threads' own accesses to global memory. Every one checks its range."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.traits import Trait
from tilewright.lowering.simt import register_tiles
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    View,
    advance,
    either,
    run_type,
    when,
)

_NO_STEPS: Mapping[int, Expr | int] = {}


def stored_type(element: ir.Type) -> ir.Type:
    return types.integer(8) if element.width <= 8 else element


def to_stored(values: Registers) -> Registers:
    stored = stored_type(values[0].type)
    return [
        x if x.type == stored else Expr(x).apply("arith.extui", to=stored).value for x in values
    ]


def from_stored(values: Registers, element: ir.Type) -> Registers:
    return [Expr(x).differs(0).value for x in values] if element.width == 1 else values


class Element:
    """A place in a view, which may be out of range."""

    def __init__(
        self,
        emitter: Emitter,
        view: ir.Value,
        starts: Sequence[Expr],
        steps: Mapping[int, Expr | int] = _NO_STEPS,
    ) -> None:
        """`steps` are small and not negative. Added in 64 bits, they fold into the instruction."""
        lowered: View = emitter.values[view]
        self.emitter = emitter
        self.element = view.type.element_type
        self.stored = stored_type(self.element)
        self.indices = [start + steps.get(axis, 0) for axis, start in enumerate(starts)]
        tests = (index.below(size) for index, size in zip(self.indices, lowered.sizes))
        self.inside = functools.reduce(operator.and_, tests)
        wide = [start.apply("arith.extsi", to=types.integer(64)) for start in starts]
        for axis, step in steps.items():
            wide[axis] += Expr(step).apply("arith.extui", to=types.integer(64))
        self.offset = functools.reduce(operator.add, map(operator.mul, wide, lowered.strides))
        self.pointer = advance(lowered.base, self.offset, self.stored)

    @staticmethod
    def of(
        emitter: Emitter, op: ir.Operation, coordinates: Sequence[Expr | int], line: int = 0
    ) -> "Element":
        """One element of the tile that an op loads or stores."""
        starts = [Expr(emitter.values[x][line]) for x in ops.offsets_of(op)]
        steps = ops.steps_to(coordinates, attributes.get(op, "dims"), ops.fold_of(op))
        steps.pop(ops.GATHERED, None)
        element = Element(emitter, ops.operand(op, "view"), starts, steps)
        if count := ops.line_count(op):
            element.inside &= emitter.scalar(count) > coordinates[attributes.get(op, "clipped")]
        return element

    def read(self, width: int = 1) -> Registers:
        run = run_type(self.stored, width)
        value = self.emitter.read_global(run, self.pointer, self._bytes(width), self.inside)
        return from_stored(self.emitter.scatter(value, self.stored), self.element)

    def write(self, values: Registers, condition: Expr | None = None) -> None:
        run, inside = self.emitter.fuse(to_stored(values)), self.inside
        inside = inside & condition if condition else inside
        self.emitter.write_global(run, self.pointer, self._bytes(len(values)), inside)

    def add(self, values: Registers, condition: Expr | None = None) -> None:
        inside = self.inside & condition if condition else self.inside
        self.emitter.add_global(values, self.pointer, inside)

    def _bytes(self, width: int) -> int:
        return width * types.bits_of(self.stored) // 8


def runs(emitter: Emitter, op: ir.Operation, tile: ir.Type) -> tuple[int, list[list[Expr]]]:
    """The widest access that is aligned, and wholly in or out of range; and where each starts."""
    layout = types.layout_of(tile)
    width = memory.access_width(op, tile, emitter.threads, emitter.divisors)
    return width, emitter.coordinates(layout, range(0, layout.registers, width))


def _elements(emitter: Emitter, op: ir.Operation, tile: ir.Type) -> tuple[int, Iterator[Element]]:
    """As `runs`, but as places in the view."""
    width = memory.access_width(op, tile, emitter.threads, emitter.divisors)
    return width, elements(emitter, op, tile, width)


def elements(emitter: Emitter, op: ir.Operation, tile: ir.Type, width: int) -> Iterator[Element]:
    """The first of each run of this many registers."""
    layout, axis = types.layout_of(tile), ops.gathered_axis(op)
    starts = emitter.coordinates(layout, range(0, layout.registers, width))
    lines = [0] * len(starts)
    is_box = axis is None and not ops.fold_of(op)
    if is_box and not emitter.has_dots:  # beside dots, the steps would take scarce registers
        return _from_the_first(emitter, op, starts, register_tiles.held(tile)[::width])
    if axis is not None:
        listed = register_tiles.held(types.with_layout(tile, types.layout_of(tile).select([axis])))
        lines = [listed.index((element[axis],)) for element in register_tiles.held(tile)[::width]]
    return (Element.of(emitter, op, *x) for x in zip(starts, lines))


def _from_the_first(
    emitter: Emitter, op: ir.Operation, starts: list[list[Expr]], distances: list[tuple[int, ...]]
) -> Iterator[Element]:
    """Each address is the first plus whole strides, which spares it a product of 64 bits."""
    first, strides = Element.of(emitter, op, starts[0]), emitter.values[ops.view_of(op)].strides
    for start, distance in zip(starts, distances):
        element = Element.of(emitter, op, start)
        element.pointer = first.pointer
        for dim, count in zip(attributes.get(op, "dims"), distance):
            if count:
                element.pointer = advance(element.pointer, strides[dim] * count, element.stored)
        yield element


def load(emitter: Emitter, op: ir.Operation) -> Registers:
    width, starts = _elements(emitter, op, op.result.type)
    return [value for start in starts for value in start.read(width)]


def store(emitter: Emitter, op: ir.Operation) -> None:
    tile = op.operands[0]
    width, starts = _elements(emitter, op, tile.type)
    first = emitter.is_first_holder(types.layout_of(tile.type))
    for number, start in enumerate(starts):
        run = emitter.values[tile][number * width : (number + 1) * width]
        start.write(run, first)


def _indexed(emitter: Emitter, op: ir.Operation, width: int = 1) -> list[Element]:
    columns = [emitter.values[index][::width] for index in ops.operand(op, "indices")]
    view = ops.operand(op, "view")
    return [Element(emitter, view, list(map(Expr, indices))) for indices in zip(*columns)]


def _gather(emitter: Emitter, op: ir.Operation) -> Registers:
    width = memory.access_width(op, op.result.type, emitter.threads, emitter.divisors)
    return [value for start in _indexed(emitter, op, width) for value in start.read(width)]


def _scatter(emitter: Emitter, op: ir.Operation) -> None:
    tile = op.operands[0]
    first = emitter.is_first_holder(types.layout_of(tile.type))
    width = memory.access_width(op, tile.type, emitter.threads, emitter.divisors)
    write = Element.add if ops.has(op, Trait.ATOMIC) else Element.write
    for number, start in enumerate(_indexed(emitter, op, width)):
        write(start, emitter.values[tile][number * width : (number + 1) * width], first)


def _atomic(emitter: Emitter, op: ir.Operation) -> Registers:
    first = emitter.is_first_holder(types.layout_of(op.result.type))
    elements = _indexed(emitter, op)
    acting = [element.inside & first for element in elements]
    update = functools.partial(emitter.update, attributes.get(op, "kind"))
    zero = llvm.mlir_zero(op.result.type.element_type)

    def fence(releases: bool) -> None:
        if memory.orders(op):
            with when(functools.reduce(operator.or_, acting)):
                emitter.fence(releases)

    def old(acts: Expr, element: Element, *operands: ir.Value) -> ir.Value:
        return either(acts, lambda: [update(element.pointer, *operands)], [zero])[0]

    fence(releases=True)
    results = list(map(old, acting, elements, *(emitter.values[x] for x in list(op.operands)[:2])))
    fence(releases=False)
    return results


def _dim(emitter: Emitter, op: ir.Operation) -> Registers:
    return [emitter.values[op.operands[0]].sizes[attributes.get(op, "axis")].value]


RULES: dict[str, Rule] = {
    ops.dim.name: _dim,
    ops.load.name: load,
    ops.store.name: store,
    ops.gather.name: _gather,
    ops.scatter.name: _scatter,
    ops.atomic_add.name: _scatter,
    ops.atomic.name: _atomic,
}
