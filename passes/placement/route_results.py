"""Sends a program's results out through shared memory, so that they leave in whole rows."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import (
    bulk_copies,
    dot_flow,
    exits,
    fetches,
    indices,
    memory,
    overlaps,
    scalars,
    scratch_space,
)
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis, Digit, Layout
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.layout.standard_layouts import blocked, panels_of, swizzled
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass, remark
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import position_of, set_position

_SWIZZLE_ROWS = 8


@dataclass(frozen=True)
class RouteResults(Pass):
    """Stage the results of a kernel with dots in shared memory, a piece at a time.

    A piece leaves by TMA, or through coalesced registers if it is a row scatter. Memory that the
    program may touch twice stays with the math threads, in program order. Atomic additions need no
    order, so a block of them leaves by TMA from within a loop too. Without bulk copies, threads
    store all results from their registers.

        store %t   ->   store (move (slice %t): shared); ...
    """

    name = "route-results"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        everything = list(inspect.walk(function))
        if not (inspect.target_of(function).bulk_copy and any(map(ops.is_dot, everything))):
            return
        accesses, router = defaultdict(list), _Router(function)
        for op in everything:
            accesses[memory.region_of(op)].append(op)
        are_apart = overlaps.Overlaps(function, router.divisors).are_apart
        last = [
            op
            for op in filter(ops.store.matches, everything)
            if (not inspect.repeats(op) or _streams(op))
            and all(x == op or are_apart(op, x) for x in accesses[memory.region_of(op)])
        ]
        sums = [x for x in accesses.values() if all(map(ops.atomic_add.matches, x))]
        for op in last:
            router.store(op)
        for op in itertools.chain(*sums):
            router.add(op)
        rewrite.remove_dead_code(function)


def _streams(store: ir.Operation) -> bool:
    """Whether a loop stores a dot's result to a new place each time, as a chunked scan does."""
    loop = store.parent
    if not overlaps.advances(store) or fetches.is_scheduled(loop) or exits.stop_of(loop):
        return False
    return ops.gathered_axis(store) is None and bool(dot_flow.dots_in(store.block))


def _room_beside_rings(function: ir.Operation) -> int:
    """The bytes that a piece may take. A second slot for a loop's loads is worth more."""
    loads = list(filter(memory.is_ring_load, inspect.walk(function)))
    least, doubled = (
        inspect.target_of(function).shared_bytes - budget.ring_bytes(function, depths)
        for depths in (dict.fromkeys(loads, 1), {x: 1 + inspect.repeats(x) for x in loads})
    )
    return doubled if doubled >= scratch_space.pack(function)[1] else least


def _scratch_beside(op: ir.Operation) -> int:
    """The bytes of the scratch tiles in an op's loop, which a schedule may keep all at once."""
    moves = filter(memory.is_scratch, inspect.children(op.block)) if inspect.repeats(op) else ()
    return sum(types.bytes_of(x.result.type) for x in moves)


class _Router:
    def __init__(self, function: ir.Operation) -> None:
        self.function = function
        self.threads = inspect.threads_of(function)
        self.divisors = scalars.divisors(function)
        self.written = memory.written_regions(function)
        self.room = _room_beside_rings(function)

    def store(self, op: ir.Operation) -> None:
        op = self._without_odd_rows(self._stacked(op))
        tile = op.operands[0]
        held, bits = types.layout_of(tile.type), types.bits_of(tile.type)
        shape = self._piece(held, bits)
        while shape and math.prod(shape) * bits > 8 * self.room:
            shape = None if shape[1] % 2 else (shape[0], shape[1] // 2)
        part, staged = shape and held.slice((0, 0), shape), shape and swizzled(shape, 1, bits)
        if not part or not staged:
            return
        if (fold := ops.fold_of(op)) and fold.lines % part.shape[0] and part.shape[0] % fold.lines:
            return
        if ops.gathered_axis(op) is None:
            if obstacle := bulk_copies.obstacle(self.function, op, staged, self.divisors):
                remark(self.function, op, f"threads store this tile, not TMA: {obstacle}")
            else:
                is_out_of_order = any(
                    x.axis == Axis.REGISTER and x.stride > 1 for x in part.dims[1][-1:]
                )
                _in_pieces(op, part, [part.renumbered(1), staged] if is_out_of_order else [staged])
        elif (
            ops.gathered_axis(op) == 0
            and memory.aligned_run(op, self.divisors) * bits == WIDEST
            and indices.sources(indices.row_offsets(op), self.written)
        ):
            rows = blocked(part.shape, self.threads, width=WIDEST // bits)
            whole = rows.repeated(held.shape)
            assert whole is not None
            indices.recompute_offsets(op, whole.select([0]))
            _in_pieces(op, part, [staged, rows])

    def _stacked(self, op: ir.Operation) -> ir.Operation:
        """If warpgroups stand side by side, put their parts one above another in a folded store,
        so that each warp has rows of its own."""
        tile, dims = op.operands[0], attributes.get(op, "dims")
        held, window = types.layout_of(tile.type), ops.window_of(op)
        is_plain = ops.GATHERED not in dims and window["clipped"] is None and not window["fold"]
        if len(dims) != 2 or not is_plain or [x.axis for x in held.dims[1][:1]] != [Axis.WARP]:
            return op
        rows, (parts, *columns) = held.dims
        apart, stacked = Layout.of([rows, [parts], columns]), Layout.of([[parts, *rows], columns])
        if parts.size == self.threads.warps or not self._band(stacked.dims[0]):
            return op
        with rewrite.before(op):
            tile = ops.reshape(tile, to=types.with_layout(tile.type, apart))
            tile = ops.transpose(tile, dims=(1, 0, 2))
            op.operands[0] = ops.reshape(tile, to=types.with_layout(tile.type, stacked))
        attributes.put(op, "fold", ops.Fold(held.shape[0], dims[1], stacked.shape[1]))
        return op

    def _without_odd_rows(self, op: ir.Operation) -> ir.Operation:
        """Rows that are left over from whole pieces get a store of their own, by threads."""
        tile = op.operands[0].type
        if len(types.shape_of(tile)) != 2 or ops.gathered_axis(op) is not None or ops.fold_of(op):
            return op
        (rows, columns), held = tile.shape, types.layout_of(tile)
        whole = rows - rows % (_SWIZZLE_ROWS * self.threads.warps)
        if whole in (0, rows):
            return op
        head = held.slice((0, 0), (whole, columns))
        rest = held.slice((whole, 0), (rows - whole, columns))
        if not head or not rest or not self._piece(head, types.bits_of(tile)):
            return op
        with rewrite.before(op):
            first = _store_piece(op, (0, 0), [head])
            _store_piece(op, (whole, 0), [rest])
        op.erase()
        return first

    def add(self, op: ir.Operation) -> None:
        """In one piece, so that a loop pays for one fence and one wait."""
        tile, view = op.operands[0], ops.operand(op, "view")
        with rewrite.before(op):
            if tile.type.rank != 2 or not (block := indices.block_of(ops.operand(op, "indices"))):
                return
            store = inspect.Op(ops.store(tile, view, *block.offsets, dims=block.dims, adds=True))
        tile = self._stacked(store).operands[0]
        held, bits = types.layout_of(tile.type), types.bits_of(tile.type)
        if not self._piece(held, bits) or not (staged := swizzled(held.shape, 1, bits)):
            return store.erase()
        divisors = scalars.divisors(self.function)
        if obstacle := bulk_copies.obstacle(self.function, store, staged, divisors):
            remark(self.function, op, f"threads add this tile, not TMA: {obstacle}")
            return store.erase()
        loads = filter(memory.is_ring_load, inspect.walk(self.function))
        depths = {x: attributes.get(x, attributes.DEPTH, 1) for x in loads}
        free = inspect.target_of(self.function).shared_bytes - types.bytes_of(tile.type)
        if budget.ring_bytes(self.function, depths) + _scratch_beside(op) > free:
            remark(self.function, op, "threads add this tile, not TMA: shared memory is full")
            return store.erase()
        with rewrite.before(store):
            store.operands[0] = shared = ops.move(tile, to=types.with_layout(tile.type, staged))
        for each in (store, shared.owner.operation):
            set_position(each, position_of(op))
        op.erase()

    def _piece(self, held: Layout, bits: int) -> tuple[int, int] | None:
        """A panel if each warp has rows of its own, and a few rows if it has columns."""
        if len(held.dims) != 2 or not (whole := swizzled(held.shape, 1, bits)):
            return None
        least, panels = _SWIZZLE_ROWS * self.threads.warps, panels_of(whole, bits)
        if held.shape[0] % least or not panels:
            return None
        rows, columns = map(self._band, held.dims)
        return (rows, panels[1]) if rows else (least, columns) if columns else None

    def _band(self, digits: tuple[Digit, ...]) -> int | None:
        """The length of an axis that the warps cover side by side, if they do."""
        band = list(itertools.dropwhile(lambda digit: digit.axis == Axis.REGISTER, digits))
        is_by_warp = band[:1] == [Digit(self.threads.warps, Axis.WARP, 1)]
        return math.prod(digit.size for digit in band) if is_by_warp else None


def _in_pieces(store: ir.Operation, part: Layout, stops: list[Layout]) -> None:
    starts = (range(0, x, step) for x, step in zip(store.operands[0].type.shape, part.shape))
    with rewrite.before(store):
        for corner in itertools.product(*starts):
            _store_piece(store, corner, [part, *stops])
    store.erase()


def _store_piece(store: ir.Operation, corner: tuple[int, ...], path: list[Layout]) -> ir.Operation:
    """Store the part of a tile that starts at `corner`, which takes these layouts in turn."""
    (tile, view, *_), window = store.operands, ops.window_of(store)
    steps = ops.steps_to(corner, window["dims"], window["fold"])
    if (fold := ops.fold_of(store)) and fold.lines >= path[0].shape[0]:
        window["fold"] = None

    def offset_of(axis: int, offset: ir.Value) -> ir.Value:
        if types.is_tile(offset.type):
            line = types.with_layout(offset.type, path[-1].select([0]))
            offset = ops.slice_(offset, to=line, offsets=corner[:1])
        return (Expr(offset) + steps.get(axis, 0)).value

    piece = ops.slice_(tile, to=types.with_layout(tile.type, path[0]), offsets=corner)
    for layout in path[1:]:
        piece = ops.move(piece, to=types.with_layout(tile.type, layout))
    address = [offset_of(*x) for x in enumerate(ops.offsets_of(store))]
    if count := ops.line_count(store):
        axis = attributes.get(store, "clipped")
        left = Expr(count) - corner[axis]
        address.append(left.maximum(0).minimum(path[0].shape[axis]).value)
    return inspect.Op(ops.store(piece, view, *address, **window))
