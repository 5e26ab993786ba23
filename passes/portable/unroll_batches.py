"""Keeps the matrices of a batched dot apart, where the front end stacks and slices them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass

_MAX_DEPTH = 100  # of an expression; deeper ones are sliced whole


@dataclass(frozen=True)
class UnrollBatches(Pass):
    """A batched dot is one dot for each entry of the first axis, and a stack of their results.
    In one layout, a stack would cross shared memory at each dot.

    So what follows from it entry by entry is computed, carried and stored that way, and each
    accumulator stays in its dot's registers. Any other use still gets the stack.

        for (%s: 2xMxN) { stack (dot %a0, %b0, %s[0]), (dot %a1, %b1, %s[1]) }
        ->   for (%s0, %s1: MxN) { dot %a0, %b0, %s0;  dot %a1, %b1, %s1 }
    """

    name = "unroll-batches"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        if not (stacked := _stacked(everything)):
            return
        if any(attributes.get(op, attributes.STAGE) is not None for op in everything):
            return
        lengths = {x.type.shape[0] for x in stacked}
        stores = [
            x for x in everything if _is_plain(x, ops.store.name) and x.operands[0] in stacked
        ]
        holders = [(op, [x in stacked for x in op.results]) for op in everything if op.regions]
        for op, chosen in holders:
            for index in (k for k, is_chosen in enumerate(chosen) if is_chosen):
                op = _carry_entries(op, index)
        for store in stores:
            with rewrite.before(store):
                for k in range(store.operands[0].type.shape[0]):
                    entry = _sliced(store.operands[0], k)
                    _access(store, k).operands[0] = entry
            store.erase()
        entries = _Entries()
        for op in list(inspect.walk(function)):
            if (cut := _cut_by(op)) and cut.operands[0].type.shape[0] in lengths:
                index = attributes.get(cut, "offsets")[0]
                op.result.replace_all_uses_with(entries.of(cut.operands[0], index, 0))
        rewrite.remove_dead_code(function)


def _stacked(everything: Sequence[ir.Operation]) -> set[ir.Value]:
    """The tiles that follow, entry by entry, from as many dots as they have entries."""
    spread = [
        op.result
        for op in filter(ops.broadcast.matches, everything)
        if ops.dot.matches(inspect.producer(op.operands[0]))
        and op.result.type.rank == 3
        and tuple(attributes.get(op, "dims")) == (1, 2)
    ]
    counts = Counter(x.type for x in spread)

    def following(tile: ir.Value) -> Iterator[ir.Value]:
        for use in tile.uses:
            made = use.owner.results if _keeps_entries(use.owner) else rewrite.passed_to(use)
            yield from (x for x in made if x.type.rank > 1)

    return set(reachable((x for x in spread if counts[x.type] >= x.type.shape[0]), following))


def _keeps_entries(op: ir.Operation) -> bool:
    """Whether each entry of the result follows from the same entry of each tile operand."""
    if ops.reduce.matches(op):
        return attributes.get(op, "axis") > 0
    if op.name in (ops.broadcast.name, ops.transpose.name):
        return tuple(attributes.get(op, "dims"))[:1] == (0,)
    return ops.has(op, Trait.ELEMENTWISE)


def _is_plain(op: ir.Operation, name: str) -> bool:
    if op.name != name or ops.gathered_axis(op) is not None:
        return False
    return all(attributes.get(op, x) is None for x in ("clipped", "fold"))


def _cut_by(op: ir.Operation) -> ir.Operation | None:
    """The slice, if this is the reshape after one that takes a whole entry."""
    cut = inspect.producer(op.operands[0]) if ops.reshape.matches(op) else None
    if cut is None or not ops.slice_.matches(cut):
        return None
    rest = cut.operands[0].type.shape[1:]
    return cut if op.result.type.shape == rest and cut.result.type.shape == [1, *rest] else None


def _entry_type(tile: ir.Type) -> ir.Type:
    return types.tile(tile.shape[1:], tile.element_type) if tile.rank > 1 else tile.element_type


def _sliced(tile: ir.Value, index: int) -> ir.Value:
    shape, element = tile.type.shape, tile.type.element_type
    offsets = (index, *[0] * (len(shape) - 1))
    cut = ops.slice_(tile, to=types.tile([1, *shape[1:]], element), offsets=offsets)
    return ops.reshape(cut, to=_entry_type(tile.type))


def _stack(entries: Sequence[ir.Value], tile: ir.Type) -> ir.Value:
    position = Expr(ops.iota(to=types.tile(tile.shape[:1], types.i32()), axis=0))
    result, *rest = (ops.broadcast(x, to=tile, dims=[*range(1, tile.rank)]) for x in entries)
    for index, entry in enumerate(rest, 1):
        test = (position < index).value
        is_earlier = ops.broadcast(test, to=types.with_element(tile, types.integer(1)), dims=(0,))
        result = Expr(is_earlier).select(result, entry).value
    return result


def _carry_entries(op: ir.Operation, index: int) -> ir.Operation:
    """Gives the loop or branch again, with more results. Nothing reads its old one."""
    tile, first = op.results[index].type, len(op.results)
    for k in range(tile.shape[0]):

        def advance(block: ir.Block, _: ir.Value, k: int = k) -> ir.Value:
            with rewrite.before(end := inspect.terminator(block)):
                return _sliced(end.operands[index], k)

        with rewrite.before(op):
            initial = _sliced(
                ops.Loop(op).initial[index] if ops.is_loop(op) else constant(0, tile), k
            )
        op = rewrite.add_result(op, initial, advance)
    with rewrite.after(op):
        op.results[index].replace_all_uses_with(_stack(list(op.results)[first:], tile))
    if ops.is_loop(op):
        carried = ops.Loop(op).carried
        with rewrite.before(inspect.children(inspect.body(op))[0], op):
            carried[index].replace_all_uses_with(_stack(carried[first:], tile))
    return op


def _access(op: ir.Operation, index: int) -> ir.Operation:
    """A copy of a load or a store, for one entry."""
    along, *dims = attributes.get(op, "dims")
    place = len(op.operands) - len(ops.offsets_of(op)) + along
    offset = (Expr(op.operands[place]) + index).value
    copy = inspect.Op(op.clone())
    copy.operands[place] = offset
    attributes.put(copy, "dims", tuple(dims))
    return copy


class _Entries:
    """Computes single entries of tiles, each right after its tile."""

    def __init__(self) -> None:
        self._known: dict[tuple[ir.Value, int], ir.Value | None] = {}

    def of(self, tile: ir.Value, index: int, depth: int) -> ir.Value | None:
        """None only for a vector whose elements cannot be had as scalars."""
        if (tile, index) not in self._known:
            op = inspect.producer(tile)
            entry = self._derived(op, index, depth + 1) if op and depth < _MAX_DEPTH else None
            if entry is None and tile.type.rank > 1:
                first = op or inspect.children(tile.owner)[0]
                with (rewrite.after if op else rewrite.before)(first):
                    entry = _sliced(tile, index)
            self._known[tile, index] = entry
        return self._known[tile, index]

    def _derived(self, op: ir.Operation, index: int, depth: int) -> ir.Value | None:
        if len(op.results) != 1:
            return None
        to, dims = _entry_type(op.result.type), attributes.get(op, "dims", ())
        if op.name == "arith.select" and types.is_tile(op.operands[0].type):
            test = self.of(op.operands[0], index, depth)
            if test is not None and (holds := inspect.constant_of(test)) is not None:
                return self.of(op.operands[1 if holds else 2], index, depth)
        operands: list = list(op.operands)
        if _keeps_entries(op):
            operands = [self.of(x, index, depth) if types.is_tile(x.type) else x for x in operands]
            if any(x is None for x in operands):
                return None
        with rewrite.after(op):
            if ops.broadcast.matches(op):
                if operands[0].type == to:
                    return operands[0]
                return ops.broadcast(operands[0], to=to, dims=[x - 1 for x in dims if x])
            if ops.iota.matches(op) and attributes.get(op, "axis") == 0:
                return constant(index, to)
            if (holds := _compared(op, operands)) is not None:
                return constant(holds, to)
            if _is_plain(op, ops.load.name):
                copy = _access(op, index)
            elif _keeps_entries(op):
                copy = rewrite.clone(op, dict(zip(op.operands, operands)).__getitem__)
            else:
                return None
        if ops.reduce.matches(op):
            attributes.put(copy, "axis", attributes.get(op, "axis") - 1)
        elif ops.transpose.matches(op):
            attributes.put(copy, "dims", tuple(x - 1 for x in dims[1:]))
        copy.result.set_type(to)
        return copy.result


def _compared(op: ir.Operation, operands: Sequence[ir.Value]) -> bool | None:
    """A stack chooses each entry by `<` on constants."""
    if op.name != "arith.cmpi" or attributes.get(op, "predicate") != arith.CmpIPredicate.slt:
        return None
    first, second = map(inspect.constant_of, operands)
    return None if first is None or second is None else first < second
