"""The registry of layout rules: for each op, how layouts spread across it and how it is placed."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices, memory, takes
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis, Digit, Layout, Space, layout_tables
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.layout.standard_layouts import row_major, swizzled
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import matrix
from tilewright.passes.base import remark
from tilewright.passes.placement import layout_hints, staging
from tilewright.passes.placement.dot_plans import Partition
from tilewright.passes.placement.layout_choice import LayoutChoice
from tilewright.passes.placement.layout_hints import Hint
from tilewright.passes.scheduling.timetable import position_of, set_position

_MAX_RANK = 4


class Rule(NamedTuple):
    """`hints` guide the choice of every tile's layout. Then `place` gives the op's results theirs,
    and moves each operand that is not in the layout that the op needs."""

    place: Callable[["_Placer", ir.Operation], None]
    hints: Callable[[ir.Operation], Iterable[Hint]] = lambda op: ()


def place(
    function: ir.Operation, partitions: Sequence[Partition | None], scans_apart: bool
) -> None:
    """The function names its target and warps, and each dot in turn has a partition."""
    ruled = [(op, RULES[op.name]) for op in inspect.walk(function) if op.name in RULES]
    hints = (hint for op, rule in ruled for hint in rule.hints(op))
    placer = _Placer(function, LayoutChoice(function, partitions, hints, scans_apart))
    for op, rule in ruled:
        if placer.choice.recomputed.isdisjoint(op.results):
            with rewrite.before(op):
                rule.place(placer, op)


class _Placer:
    """Retypes the ops in program order, so each finds its operands placed."""

    def __init__(self, function: ir.Operation, choice: LayoutChoice) -> None:
        self.function, self.choice = function, choice
        self.moved: dict[tuple[ir.Value, Layout], ir.Value] = {}

    def _region(self, op: ir.Operation) -> None:
        for index, result in enumerate(op.results):
            if types.is_tile(result.type):
                layout = self._settle(result)
                if ops.is_loop(op):
                    self._require(op, ops.Loop.operand_number(index), layout)
                    inspect.body(op).arguments[1 + index].set_type(result.type)

    def _yield(self, op: ir.Operation) -> None:
        for index, result in enumerate(op.parent.results):
            self._require(op, index, types.layout_of(result.type))

    def _same_layout(self, op: ir.Operation) -> None:
        tiles = [x for x in (*op.results, *op.operands) if types.is_tile(x.type)]
        if tiles:
            layout = self._settle(op.result) if op.results else self._present(*tiles)
            for index in range(len(op.operands)):
                self._require(op, index, layout)

    def _load(self, op: ir.Operation) -> None:
        if not types.is_tile(op.result.type):
            return
        self._place_offsets(op, layout := self._settle(op.result))
        least = WIDEST // 8 * self.choice.threads.warps * self.choice.threads.lanes
        fits = least <= types.bytes_of(op.result.type) <= self.choice.target.shared_bytes // 4
        if fits and ops.gathered_axis(op) is None and self._is_transposing(op, layout):
            copy = op.clone().result
            self._settle(copy, self.choice.coalesced(op)[1])
            op.result.replace_all_uses_with(self._move(copy, layout))

    def _store(self, op: ir.Operation) -> None:
        if self._is_transposing(op, layout := self._take_as_is(op)):
            self._require(op, 0, layout := self.choice.coalesced(op)[1])
        self._place_offsets(op, layout)

    def _is_transposing(self, access: ir.Operation, layout: Layout) -> bool:
        """Whether threads hold a matrix across its rows in memory, in a kernel with no dots."""
        minor = memory.contiguous_axis(access)
        least = {Axis.LANE: min((x.stride for x in layout.digits(Axis.LANE)), default=1)}
        last = () if minor is None else layout.dims[minor][-1:]
        is_across = any(x.stride > least.get(x.axis, 1) for x in last)
        return is_across and len(layout.dims) == 2 and not self.choice.plans

    def _place_offsets(self, access: ir.Operation, layout: Layout) -> None:
        if (axis := ops.gathered_axis(access)) is not None:
            for index in range(1, len(access.operands)):
                self._require(access, index, layout.select([axis]))

    def _broadcast(self, op: ir.Operation) -> None:
        self._require(op, 0, self._settle(op.result).select(attributes.get(op, "dims")))

    def _transpose(self, op: ir.Operation) -> None:
        self._settle(op.result, self._take_as_is(op).select(attributes.get(op, "dims")))

    def _reshape(self, op: ir.Operation) -> None:
        source, shape = self._take_as_is(op), op.result.type.shape
        if (layout := source.reshape(shape)) is None:
            self._require(op, 0, row_major(source.shape))
            shared = ops.reshape(
                op.operands[0], to=types.with_layout(op.result.type, row_major(shape))
            )
            self._settle(op.result)
            op.result.replace_all_uses_with(ops.move(shared, to=op.result.type))
        else:
            self._settle(op.result, layout)

    def _reflow(self, op: ir.Operation) -> None:
        self._require(op, 0, row_major(op.operands[0].type.shape))
        self._settle(op.result)

    def _reinterpret(self, op: ir.Operation) -> None:
        shape = op.result.type.shape
        if self._take_as_is(op).reinterpreted(shape) is None:
            self._require(op, 0, self.choice.in_runs(op)[1])
        self._settle(op.result, types.layout_of(op.operands[0].type).reinterpreted(shape))

    def _slice(self, op: ir.Operation) -> None:
        source, offsets = self._take_as_is(op), list(attributes.get(op, "offsets"))
        for axis in layout_hints.shuffled_axes(op, source):
            source = source.without(axis)
            line = types.with_layout(op.result.type, source)
            op.operands[0] = ops.take(op.operands[0], to=line, axis=axis, start=offsets[axis])
            offsets[axis] = 0
            attributes.put(op, "offsets", offsets)
        layout = source.slice(offsets, op.result.type.shape)
        if layout is None:
            self._require(op, 0, self._staging(op.operands[0]))
        self._settle(op.result, layout)

    def _atomic(self, op: ir.Operation) -> None:
        """Of the threads that hold an element only the first runs the atomic, and it then hands the
        old value to the others. To say so, the tile gets a row for each copy."""
        self._same_layout(op)
        layout, threads = types.layout_of(op.result.type), self.choice.threads
        copies = layout.copies(Axis.WARP, threads.warps) + layout.copies(Axis.LANE, threads.lanes)
        if not copies or not memory.orders(op):
            return
        line = Layout.of([itertools.chain(*layout.dims)])
        rows, first_row = (Layout.of([x, *line.dims]) for x in (copies, ()))

        def spread(tile: ir.Value) -> ir.Value:
            flat = ops.reshape(tile, to=types.with_layout(tile.type, line))
            return ops.broadcast(flat, to=types.with_layout(tile.type, rows), dims=(1,))

        tile, compared, view, *address = (
            spread(x) if types.is_tile(x.type) else x for x in op.operands
        )
        is_first = Expr(ops.iota(to=address[0].type, axis=0)).equals(0)
        address[0] = is_first.select(address[0], -1).value
        old = ops.atomic(tile, compared, view, *address, kind=attributes.get(op, "kind"))
        set_position(old.owner.operation, position_of(op))
        if copies[0].axis == Axis.WARP:
            old = self._move(old, row_major(rows.shape))
        told = ops.take(old, to=types.with_layout(tile.type, first_row), axis=0)
        rewrite.replace(op, [ops.reshape(told, to=op.result.type)])

    def _take(self, op: ir.Operation) -> None:
        source, layout = self._present(op.operands[0]), self._settle(op.result)
        is_near = takes.route(op, source, layout, self.choice.threads).stays_in_registers
        self._require(op, 0, source if is_near else self._staging(op.operands[0]))
        for index in range(1, len(op.operands)):
            self._require(op, index, layout)

    def _dot(self, op: ir.Operation) -> None:
        plan = self.choice.plans[op]
        instruction = plan.instruction
        attributes.put(op, "instruction", instruction.name if instruction else matrix.FMA)
        a, b, *_ = op.operands
        if instruction is None:
            shapes = " by ".join("x".join(map(str, x.type.shape)) for x in (a, b))
            problem = f"no matrix instruction takes {shapes} {a.type.element_type}"
            remark(self.function, op, f"{problem}, so this dot uses plain multiply-adds")
        for index, layout in enumerate(plan.operands):
            if layout and plan.has_paired_rows:
                self._require(op, index, layout)
                continue
            if layout and instruction and instruction.asynchronous and self._trades(a, layout):
                layout = None  # it would cross shared memory anyway, where this dot can read it
            if layout is not None and memory.loaded_by(op.operands[index]):
                self._require(op, index, self._staging(op.operands[index]))
            along_k = 1 if plan.scales else 1 - index
            minor = along_k if instruction and instruction.bits != 16 else None
            self._require(op, index, layout or self._staging(op.operands[index], minor))
        for index, layout in enumerate(plan.scales, 3):
            self._require(op, index, layout)
        self._require(op, 2, self._settle(op.result, plan.accumulator))

    def _reduce(self, op: ir.Operation) -> None:
        layout, axis = self._take_as_is(op), attributes.get(op, "axis")
        remaining = layout_hints.remaining_axes(op)
        if any(digit.axis == Axis.WARP for digit in layout.dims[axis]):
            partial = _reduce_within_warps(op.operands[0], axis, attributes.get(op, "kind"))
            is_dealt = layout_hints.reads_many_parts(layout, axis) and types.is_tile(op.result.type)
            result = self.choice.layouts[op.result] if is_dealt else layout.select(remaining)
            layout = _with_axis(result, axis, partial.type.shape[axis])
            op.operands[0] = self._move(partial, layout)
        self._settle(op.result, layout.select(remaining))

    def _settle(self, tile: ir.Value, layout: Layout | None = None) -> Layout:
        layout = layout or self.choice.layouts[tile]
        tile.set_type(types.with_layout(tile.type, layout))
        return layout

    def _present(self, *tiles: ir.Value) -> Layout:
        """The layout of the first of these tiles that has one already."""
        placed = [tile for tile in tiles if tile not in self.choice.recomputed]
        return types.layout_of(placed[0].type) if placed else self.choice.default(tiles[0])

    def _trades(self, tile: ir.Value, layout: Layout) -> bool:
        """Whether a computed 16-bit tile would have to change threads for this layout."""
        if tile in self.choice.recomputed or memory.loaded_by(tile):
            return False
        held = types.layout_of(tile.type)
        is_local = layout_tables.renaming(held, layout, self.choice.threads)
        return not is_local and types.bits_of(tile.type) == 16

    def _take_as_is(self, op: ir.Operation) -> Layout:
        layout = self._present(op.operands[0])
        self._require(op, 0, layout)
        return layout

    def _staging(self, tile: ir.Value, minor: int | None = None) -> Layout:
        """A shared layout whose minor axis is, if it can be, the one that threads hold in runs."""
        held, bits = self._present(tile), types.bits_of(tile.type)
        if len(held.shape) != 2:
            return row_major(held.shape)
        if minor is None:
            minor = staging.k_axis(held)
        options = (swizzled(held.shape, axis, bits) for axis in (minor, 1 - minor))
        return next(filter(None, options), row_major(held.shape))

    def _require(self, op: ir.Operation, index: int, layout: Layout) -> None:
        tile = op.operands[index]
        if not types.is_tile(tile.type):
            return
        if tile in self.choice.recomputed:
            held = layout if layout.space is Space.REGISTERS else self.choice.default(tile)
            copy = self._recompute(tile, held, {})
            op.operands[index] = self._move(copy, layout)
            return
        if (tile, layout) not in self.moved:
            # Outside any loop that the tile itself is outside of.
            with rewrite.before(rewrite.ancestor_in(rewrite.block_of(tile), op), op):
                self.moved[tile, layout] = self._redo(tile, layout) or self._move(tile, layout)
        op.operands[index] = self.moved[tile, layout]

    def _redo(self, line: ir.Value, layout: Layout) -> ir.Value | None:
        """Cheap work on a line is done again, if its inputs have moved to this layout already."""
        op = inspect.producer(line)
        if line.type.rank != 1 or layout.space is not Space.REGISTERS or op is None:
            return None
        if op.name not in ("arith.addf", "arith.subf", "arith.mulf") or position_of(op):
            return None
        copies = {x: self.moved.get((indices.unmoved(x), layout)) for x in op.operands}
        if not all(copy or indices.scalar_in(x) for x, copy in copies.items()):
            return None
        copy = rewrite.clone(op, lambda x: copies[x] or self._recompute(x, layout, {}))
        self._settle(copy.result, layout)
        return copy.result

    def _move(self, tile: ir.Value, layout: Layout) -> ir.Value:
        source = types.layout_of(tile.type)
        if source == layout:
            return tile
        in_registers = source.space is layout.space is Space.REGISTERS
        if in_registers and not layout_tables.renaming(source, layout, self.choice.threads):
            shared = self._staging(tile)
            if shared.swizzle:
                machine = types.bits_of(tile.type), self.choice.threads, self.choice.target
                shared = staging.between(source, shared, layout, *machine)
            tile = ops.move(tile, to=types.with_layout(tile.type, shared))
        return ops.move(tile, to=types.with_layout(tile.type, layout))

    def _recompute(self, tile: ir.Value, layout: Layout, done: dict) -> ir.Value:
        op = inspect.producer(tile)
        if op is None or not types.is_tile(tile.type):
            return tile
        if (tile, layout) not in done:
            inner = (
                layout.select(attributes.get(op, "dims")) if ops.broadcast.matches(op) else layout
            )
            copy = rewrite.clone(op, lambda operand: self._recompute(operand, inner, done))
            self._settle(copy.result, layout)
            set_position(copy, None)  # it goes wherever its user does
            done[tile, layout] = copy.result
        return done[tile, layout]


def _reduce_within_warps(tile: ir.Value, axis: int, kind: str) -> ir.Value:
    """Reduce the digits at either end of an axis that are not warps, to leave less to trade."""
    for end in (-1, 0):
        layout = types.layout_of(tile.type)
        digits = layout.dims[axis][::-1] if end else layout.dims[axis]
        local = [digit.axis for digit in digits].index(Axis.WARP)
        if local == 0 or len(layout.dims) == _MAX_RANK:
            continue
        cut = len(digits) - local if end else local
        halves = layout.dims[axis][:cut], layout.dims[axis][cut:]
        split = Layout((*layout.dims[:axis], *halves, *layout.dims[axis + 1 :]))
        tile = ops.reshape(tile, to=types.with_layout(tile.type, split))
        tile = ops.reduce(tile, axis=axis - end, kind=kind)
    return tile


def _with_axis(layout: Layout, axis: int, size: int) -> Layout:
    """With a new axis, all of which is in each thread."""
    whole = (Digit(size, Axis.REGISTER, layout.registers),)
    spread = Layout((*layout.dims[:axis], whole, *layout.dims[axis:]))
    return spread.select(range(len(spread.dims)))


_SAME_LAYOUT = Rule(
    _Placer._same_layout, lambda op: layout_hints.alike([*op.operands, *op.results])
)
_DOT = Rule(_Placer._dot, lambda op: layout_hints.alike([op.operands[2], op.result]))
RULES: dict[str, Rule] = {
    **dict.fromkeys(ops.names_with(Trait.SAME_LAYOUT), _SAME_LAYOUT),
    **dict.fromkeys(ops.names_with(Trait.DOT), _DOT),
    ops.for_.name: Rule(_Placer._region, layout_hints.of_carried),
    ops.if_.name: Rule(_Placer._region, layout_hints.of_carried),
    ops.yield_.name: Rule(_Placer._yield),
    ops.load.name: Rule(_Placer._load, layout_hints.of_row_gather),
    ops.store.name: Rule(_Placer._store, layout_hints.of_row_gather),
    ops.broadcast.name: Rule(_Placer._broadcast, layout_hints.of_broadcast),
    ops.reduce.name: Rule(_Placer._reduce, layout_hints.of_reduce),
    ops.transpose.name: Rule(_Placer._transpose, layout_hints.of_transpose),
    ops.slice_.name: Rule(_Placer._slice, layout_hints.of_slice),
    ops.reshape.name: Rule(_Placer._reshape, layout_hints.both_ways(Layout.reshape)),
    ops.reinterpret.name: Rule(_Placer._reinterpret, layout_hints.both_ways(Layout.reinterpreted)),
    ops.atomic.name: _SAME_LAYOUT._replace(place=_Placer._atomic),
    ops.take.name: Rule(_Placer._take, layout_hints.of_take),
    ops.reflow.name: Rule(_Placer._reflow),
}
