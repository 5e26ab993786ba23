"""Sends tiles between global and shared memory directly, by TMA where it can take them."""

from collections import Counter
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.definition import Level
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis, Digit, Layout
from tilewright.dialect.standard_layouts import panels_of, row_major, swizzled
from tilewright.dialect.targets import BulkCopy
from tilewright.passes.base import Pass, remark
from tilewright.passes.support import memory, rewrite, scalars
from tilewright.passes.support.dot_plans import contiguous_axis

_TMA_ALIGNMENT = 16


@dataclass(frozen=True)
class RouteOperands(Pass):
    """Choose each operand's way in and each result's way out.

    A load that only dots read goes straight to shared memory, with a `route`. The last store of a
    dot's result is staged in shared memory, one panel at a time. Memory that the program both reads
    and writes stays with the math threads, in program order.

        %k = load: registers; move (transpose %k): shared   ->   transpose (load {route}: shared)
    """

    name = "route-operands"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        if (engine := inspect.target_of(function).bulk_copy) is None:
            raise inspect.error_at(function, "this target has no TMA; run stage-operands instead")
        router = _Router(function, engine)
        everything = list(inspect.walk(function))
        written = memory.written_regions(function)
        for op in filter(ops.load.matches, everything):
            if memory.region_of(op) not in written and _feeds_only_dots(op.result):
                router.load(op)
        if any(map(ops.dot.matches, everything)):
            accesses = Counter(map(memory.region_of, everything))
            for op in filter(ops.store.matches, everything):
                if accesses[memory.region_of(op)] == 1 and not inspect.repeats(op):
                    router.store(op)
        rewrite.remove_dead_code(function)


def _feeds_only_dots(tile: ir.Value) -> bool:
    def only(user: ir.Operation) -> bool:
        if memory.is_scratch(user):
            return all(map(ops.dot.matches, inspect.users(user.result)))
        return ops.transpose.matches(user) and _feeds_only_dots(user.result)

    users = inspect.users(tile)
    return bool(users) and all(map(only, users))


class _Router:
    def __init__(self, function: ir.Operation, engine: BulkCopy) -> None:
        self.function = function
        self.engine = engine
        self.warps = inspect.threads_of(function).warps
        self.divisors = scalars.divisors(function)

    def load(self, op: ir.Operation) -> None:
        shape, bits = op.result.type.shape, types.bits_of(op.result.type)
        minor = 0 if contiguous_axis(op) == 0 else 1
        layout = (
            swizzled(shape, minor, bits) or swizzled(shape, 1 - minor, bits) or row_major(shape)
        )
        obstacle = self._obstacle(op, layout, bits)
        if obstacle:
            remark(self.function, op, f"threads copy this tile, not TMA: {obstacle}")
        attributes.put(op, "route", "threads" if obstacle else "tma")
        _share(op.result, layout)

    def store(self, op: ir.Operation) -> None:
        tile, view, *offsets = op.operands
        held, bits = types.layout_of(tile.type), types.bits_of(tile.type)
        if len(held.dims) != 2 or not self._in_slabs(held):
            return
        whole = swizzled(held.shape, 1, bits)
        panels = whole and panels_of(whole, bits)
        if whole is None or not panels:
            return
        if obstacle := self._obstacle(op, whole, bits):
            remark(self.function, op, f"threads store this tile, not TMA: {obstacle}")
            return
        shape, dims = (held.shape[0], panels[1]), attributes.get(op, "dims")
        part, staged = held.slice((0, 0), shape), swizzled(shape, 1, bits)
        if part is None or staged is None:
            return
        with rewrite.before(op):
            for column in range(0, held.shape[1], shape[1]):
                piece = ops.slice_(tile, to=types.with_layout(tile.type, part), offsets=(0, column))
                piece = ops.move(piece, to=types.with_layout(tile.type, staged))
                at = list(offsets)
                at[dims[1]] = (Expr(at[dims[1]]) + column).value
                ops.store(piece, view, *at, dims=dims)
        op.erase()

    def _in_slabs(self, layout: Layout) -> bool:
        """Whether each warp holds whole swizzle periods of neighbouring rows, and only those."""
        by_warp = layout.dims[0][:1] == (Digit(self.warps, Axis.WARP, 1),)
        return by_warp and layout.shape[0] // self.warps % 8 == 0

    def _obstacle(self, op: ir.Operation, layout: Layout, bits: int) -> str | None:
        """Why the copy engine cannot serve this access."""
        view, minor = ops.operand(op, "view"), contiguous_axis(op)
        name, panels = inspect.name_of(view), panels_of(layout, bits)
        if minor is None:
            return f"neither of its axes is contiguous in '{name}'"
        if not attributes.of_argument(view, attributes.ALIGNED):
            return f"the base, strides or rows of '{name}' are not multiples of 16 bytes"
        if view.type.rank > self.engine.max_rank:
            return f"'{name}' has more than {self.engine.max_rank} axes"
        if panels is None or panels[0] != minor:
            return "its rows are not a multiple of 32 bytes, or their number of 8"
        offset = ops.operand(op, "offsets")[attributes.get(op, "dims")[minor]]
        if self.divisors[offset] * bits < _TMA_ALIGNMENT * 8:
            return "its offset along the contiguous axis may not be a multiple of 16 bytes"
        return None


def _share(tile: ir.Value, layout: Layout) -> None:
    """Put a tile in shared memory, with its transposes, and drop the moves that took it there."""
    tile.set_type(types.with_layout(tile.type, layout))
    for user in inspect.users(tile):
        if ops.transpose.matches(user):
            _share(user.result, layout.select(attributes.get(user, "dims")))
        else:
            user.result.replace_all_uses_with(tile)
