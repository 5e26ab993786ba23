"""Walks a program's ops, tracks which tiles are live, and decides what to fuse."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import exits, memory, takes
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.traits import Trait
from tilewright.lowering.atomics import fence
from tilewright.lowering.cpu import arithmetic, atomics, builder, narrow, rearrange, views
from tilewright.lowering.cpu.builder import Num
from tilewright.lowering.cpu.dot import dot
from tilewright.lowering.cpu.lazy_tiles import Buffer, Iota, Map, Splat, Tile
from tilewright.lowering.cpu.reduce import reduce
from tilewright.lowering.cpu.scratch import Scratch
from tilewright.lowering.loops import loop_until

_MOST_FUSED_OPERATIONS = 48
Rule = Callable[..., Any]  # takes the walker, the op and its lowered operands


class Walker:
    """Each value is lowered to a `Num`, a `Tile` or a `View`."""

    def __init__(self, scratch: Scratch, registers: int, worker: tuple[Num, Num]) -> None:
        self.worker = worker  # its index and the count
        self.scratch = scratch
        self.registers = registers
        self._scalars_and_views: dict[ir.Value, Any] = {}
        self._dying: set[ir.Value] = set()  # tiles whose last use is in the current op's regions

    def bind(self, values: Iterable[ir.Value], lowered: Iterable[Any]) -> None:
        for value, item in zip(values, lowered, strict=True):
            if not isinstance(item, Tile):
                self._scalars_and_views[value] = item
            elif inspect.users(value):
                self.scratch.live[value] = item

    def lowered(self, value: ir.Value) -> Any:
        return self.scratch.live.get(value) or self._scalars_and_views[value]

    def run(self, operations: list[ir.Operation], arguments: Iterable[ir.Value] = ()) -> list[Any]:
        """Lower the ops of a block whose `arguments` are bound, and return what it yields."""
        live = self.scratch.live
        for op, (before, after) in zip(operations, _last_uses(operations, arguments)):
            self.scratch.collect()
            operands = [self.lowered(x) for x in op.operands]
            for value in before:
                del live[value]
            if ops.has(op, Trait.TERMINATOR):
                return operands
            with op.location:
                self.bind(op.results, self._lower(op, operands, after))
            for value in after:
                del live[value]
        return []

    def _lower(self, op: ir.Operation, operands: list[Any], dying: set[ir.Value]) -> Sequence[Any]:
        if ops.GATHERED in _dims(op):
            raise inspect.error_at(
                op, f"{op.name} with -1 in dims is only for GPUs; use tile.gather or tile.scatter"
            )
        for name, kind in (("clipped", "bounded (clipped)"), ("fold", "folded")):
            if attributes.get(op, name) is not None:
                raise inspect.error_at(op, f"a {kind} {op.name} is only for GPUs")
        if op.name not in RULES:
            raise inspect.error_at(op, f"{op.name} has no CPU code; run the portable passes first")
        self._dying = dying
        results = RULES[op.name](self, op, *operands)
        return [results] if isinstance(results, Tile | Num) else results or []

    def _constant(self, op: ir.Operation) -> Num:
        if types.is_tile(op.result.type):
            raise inspect.error_at(op, f"{op.name} has no CPU code; run the portable passes first")
        return narrow.constant(op.attributes["value"].value, op.result.type)

    def _load(self, op: ir.Operation, view: views.View, *offsets: Num) -> Tile | Num:
        if not _shape(op):
            return views.load_scalar(view, offsets)
        return views.load(self.scratch, view, offsets, _dims(op), _shape(op))

    def _store(self, op: ir.Operation, tile: Tile | Num, view: views.View, *offsets: Num) -> None:
        if isinstance(tile, Num):
            views.store_scalar(tile, view, offsets)
        else:
            views.store(self.scratch, tile, view, offsets, _dims(op))

    def _gather(self, op: ir.Operation, view: views.View, *indices: Tile) -> Tile:
        return views.gather(self.scratch, view, indices, views.adjacent_axis(op, view))

    def _scatter(self, op: ir.Operation, tile: Tile, view: views.View, *indices: Tile) -> None:
        if ops.has(op, Trait.ATOMIC):
            atomics.update(self.scratch, "add", (tile, tile), view, indices)
        else:
            views.scatter(self.scratch, tile, view, indices, views.adjacent_axis(op, view))

    def _atomic(
        self, op: ir.Operation, tile: Tile, compared: Tile, view: views.View, *indices: Tile
    ) -> Tile:
        if orders := memory.orders(op):
            fence(releases=True)
        old = atomics.update(
            self.scratch, attributes.get(op, "kind"), (tile, compared), view, indices
        )
        if orders:
            fence(releases=False)
        return old

    def _take(self, op: ir.Operation, source: Tile, *given: Tile) -> Tile:
        indices = takes.pattern_of(op) or given[0]
        return rearrange.take(self.scratch, source, indices, attributes.get(op, "axis"), _shape(op))

    def _map(self, op: ir.Operation, *operands: Any) -> Tile | Num:
        if not (shape := _shape(op)):
            return arithmetic.compute(op, *operands)
        tiles = tuple(Splat(shape, x.element, x) if isinstance(x, Num) else x for x in operands)
        tile = Map(shape, narrow.register_type(op.result.type), op, tiles)
        # Fusing into several users, or into a loop, would repeat the work.
        users = inspect.users(op.result)
        used_once = len(users) == 1 and users[0].parent == op.parent
        if used_once and tile.operations < _MOST_FUSED_OPERATIONS:
            return tile
        return self.scratch.stored(tile)

    def _loop(self, op: ir.Operation, start: Num, stop: Num, step: Num, *initial: Any) -> list:
        """Each carried tile has one buffer, which the body may update in place."""
        block, first = inspect.body(op), list(initial)
        counter_type = block.arguments[0].type
        for number, item in enumerate(first):
            if isinstance(item, Tile):
                others = [x for x in first[:number] + first[number + 1 :] if isinstance(x, Tile)]
                first[number] = self.scratch.writable(item, keep=others)
        buffers = [x if isinstance(x, Buffer) else None for x in first]

        def iteration(counter: Num, scalars: list[Num]) -> list[Num]:
            self.bind(
                block.arguments, [counter.resize(counter_type.width), *_merge(buffers, scalars)]
            )
            return self._run_into(block, buffers)

        # The counter has 64 bits, so that stepping past the end cannot wrap round.
        scalars = [x for x in first if isinstance(x, Num)]
        stop = stop.where(step > 0, start)
        if (ending := exits.stop_of(op)) is None:
            return _merge(buffers, builder.loop(start, stop, step.max(1), scalars, iteration))
        lower, upper, stride = map(builder.i64, (start, stop, step.max(1)))
        results = loop_until(
            [Expr(x.value) for x in (lower.like(0), upper.max(lower) - lower, stride)],
            [x.value for x in scalars],
            lambda n, *carried: [x.value for x in iteration(lower + Num(n), [*map(Num, carried)])],
            lambda: self.lowered(ending.operands[0]).value,
        )
        return _merge(buffers, list(map(Num, results)))

    def _branch(self, op: ir.Operation, condition: Num) -> list:
        """A tile that the first block only passes on, as a guarded mask does, stays in place."""
        scratch = self.scratch
        then, *otherwise = inspect.blocks(op)
        buffers: list[Any] = []
        for x in inspect.terminator(then).operands:
            if not types.is_tile(x.type):
                buffers.append(None)
            elif x in self._dying and scratch.is_sole_reader(x) and scratch.live[x] not in buffers:
                buffers.append(scratch.live[x])
            else:
                buffers.append(scratch.new(types.shape_of(x.type), narrow.register_type(x.type)))
        scalars = builder.branch(
            condition,
            [narrow.register_type(x) for x in op.results.types if not types.is_tile(x)],
            lambda: self._run_into(then, buffers),
            lambda: self._run_into(otherwise[0], buffers) if otherwise else [],
        )
        return _merge(buffers, scalars)

    def _run_into(self, block: ir.Block, buffers: Sequence[Buffer | None]) -> list[Num]:
        """Lower a block. The tiles that it yields go into `buffers`; the scalars are returned."""
        targets = [buffer for buffer in buffers if buffer]
        with self.scratch.reserving(targets):
            yielded = self.run(inspect.children(block), block.arguments)
            self.scratch.assign(targets, [x for x in yielded if isinstance(x, Tile)])
        return [x for x in yielded if isinstance(x, Num)]


def _shape(op: ir.Operation) -> tuple[int, ...]:
    return types.shape_of(op.result.type)


def _dims(op: ir.Operation) -> tuple[int, ...]:
    return attributes.get(op, "dims", ())


def _of_tile(function: Callable[..., Any], *names: str, shaped: bool = False) -> Rule:
    """For a function of the scratch, the operand, these attributes and perhaps the new shape."""

    def rule(walker: Walker, op: ir.Operation, source: Any) -> Any:
        values = [attributes.get(op, name) for name in names]
        return function(walker.scratch, source, *values, *[_shape(op)] * shaped)

    return rule


# The registry of lowering for the CPU.
RULES: dict[str, Rule] = {
    **dict.fromkeys(arithmetic.NAMES, Walker._map),
    **dict.fromkeys(ops.names_with(Trait.INDEXED), Walker._scatter),
    ops.atomic.name: Walker._atomic,
    ops.take.name: Walker._take,
    ops.gather.name: Walker._gather,
    ops.load.name: Walker._load,
    ops.store.name: Walker._store,
    ops.constant.name: Walker._constant,
    ops.for_.name: Walker._loop,
    ops.if_.name: Walker._branch,
    ops.worker.name: lambda walker, op: walker.worker,
    ops.assume.name: lambda *_: None,  # a broken promise must not become undefined behaviour
    ops.stop.name: lambda *_: None,  # its loop reads the condition
    ops.dim.name: lambda _, op, view: view.sizes[attributes.get(op, "axis")].resize(32),
    ops.iota.name: lambda _, op: Iota(_shape(op), types.i32(), attributes.get(op, "axis")),
    ops.dot.name: lambda walker, op, a, b, c: dot(walker.scratch, a, b, c, walker.registers),
    ops.reduce.name: _of_tile(reduce, "axis", "kind"),
    ops.broadcast.name: _of_tile(rearrange.broadcast, "dims", shaped=True),
    ops.transpose.name: _of_tile(rearrange.transpose, "dims"),
    ops.reshape.name: _of_tile(rearrange.reshape, shaped=True),
    ops.reflow.name: _of_tile(rearrange.reflow, "before", "after", shaped=True),
    ops.slice_.name: _of_tile(rearrange.slice_, "offsets", shaped=True),
    ops.reinterpret.name: lambda walker, op, source: rearrange.reinterpret(
        walker.scratch, source, op.operands[0].type, op.result.type
    ),
}


def _merge(buffers: Sequence[Buffer | None], scalars: Sequence[Num]) -> list[Buffer | Num]:
    """The buffers, with the scalars in their gaps."""
    remaining = iter(scalars)
    return [buffer or next(remaining) for buffer in buffers]


def _last_uses(
    operations: list[ir.Operation], arguments: Iterable[ir.Value]
) -> list[tuple[set[ir.Value], set[ir.Value]]]:
    """For each op, the block's own tiles that die as it starts, and those that die as it ends.

    The first are its operands, which it may overwrite. The second are used in its regions.
    """
    defined = [*arguments, *(x for op in operations for x in op.results)]
    unseen = {x for x in defined if types.is_tile(x.type)}
    deaths = []
    for op in reversed(operations):
        after = unseen.intersection(x for inner in inspect.walk(op) for x in inner.operands)
        unseen -= after
        before = unseen.intersection(op.operands)
        unseen -= before
        deaths.append((before, after))
    return deaths[::-1]
