"""Chooses a register layout for each tile: from the dots, then from memory, then by default."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, scalars
from tilewright.dialect.layout import Layout, standard_layouts
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.placement import dot_plans, layout_costs, scans
from tilewright.passes.placement.layout_hints import Hint

_MAX_RECOMPUTED_DEPTH = 16
_FEW_REGISTERS = 32
_LONGEST_LIST = 256


class LayoutChoice:
    """Layouts spread from anchors along the dataflow. The first to reach a tile stays.

    Tiles made of indices and scalars alone take no part: they are recomputed for each use.
    """

    def __init__(
        self,
        function: ir.Operation,
        partitions: Sequence[dot_plans.Partition | None],
        hints: Iterable[Hint],
        scans_apart: bool,
    ) -> None:
        self.target, self.threads = inspect.target_of(function), inspect.threads_of(function)
        everything = list(inspect.walk(function))
        self.recomputed = _recomputed(everything)
        self.layouts: dict[ir.Value, Layout] = {}
        self._hints: dict[ir.Value, list[Hint]] = defaultdict(list)
        for hint in hints:
            self._hints[hint[0]].append(hint)
        dots = zip(filter(ops.is_dot, everything), partitions, strict=True)
        self.plans = {dot: dot_plans.plan(dot, x, self.target, self.threads) for dot, x in dots}
        if scans_apart:
            self._keep_apart(scans.tiles(everything, self.recomputed))
        self._spread([(dot.result, plan.accumulator) for dot, plan in self.plans.items()])
        for dot, plan in self.plans.items():
            for operand, layout in zip(dot.operands, plan.operands):
                is_staged = memory.loaded_by(operand) and not plan.has_paired_rows
                if layout is not None and plan.steers and not is_staged:
                    self._spread([(operand, layout)])
            self._spread(list(zip(list(dot.operands)[3:], plan.scales)))
        for line in _summarised_lists(everything) if self.plans else ():
            self._spread(
                [(line, standard_layouts.across_lanes(line.type.shape[0], self.threads.lanes))]
            )
        tiles = [x for op in everything for x in op.results if types.is_tile(x.type)]
        anchors = [self.coalesced(op) for op in everything if self._is_tile_access(op)]
        anchors += self._indexed_in_runs(function, everything)
        anchors += [self.in_runs(op) for op in everything if ops.reinterpret.matches(op)]
        anchors += [(x, self.default(x)) for x in tiles if x not in self.recomputed]
        for tile, layout in sorted(anchors, key=lambda anchor: -math.prod(anchor[1].shape)):
            if tile not in self.layouts:
                self._spread([(tile, self._cheapest(tile, layout))])

    def default(self, tile: ir.Value) -> Layout:
        return standard_layouts.blocked(tile.type.shape, self.threads)

    def in_runs(self, reinterpret: ir.Operation) -> tuple[ir.Value, Layout]:
        """The side with the narrower elements, in a layout that keeps each wide one together."""
        sides = reinterpret.operands[0], reinterpret.result
        tile = min(sides, key=lambda x: types.bits_of(x.type))
        width = WIDEST // types.bits_of(tile.type)
        return tile, standard_layouts.blocked(tile.type.shape, self.threads, width=width)

    @staticmethod
    def _is_tile_access(op: ir.Operation) -> bool:
        return op.name in (ops.load.name, ops.store.name) and bool(attributes.get(op, "dims"))

    def coalesced(self, access: ir.Operation) -> tuple[ir.Value, Layout]:
        return self._along(access, memory.contiguous_axis(access))

    def _indexed_in_runs(
        self, function: ir.Operation, everything: list[ir.Operation]
    ) -> list[tuple[ir.Value, Layout]]:
        indexed = [op for op in everything if ops.has(op, Trait.INDEXED)]
        divisors = scalars.divisors(function) if indexed else {}
        runs = ((op, memory.longest_run(op, divisors)) for op in indexed)
        return [self._along(op, run.axis) for op, run in runs if run.length > 1]

    def _along(self, access: ir.Operation, minor: int | None) -> tuple[ir.Value, Layout]:
        tile = access.result if access.results else access.operands[0]
        shape = tile.type.shape
        order = sorted(range(len(shape)), key=lambda axis: (axis != minor, -axis))
        share = max(1, math.prod(shape) // (self.threads.warps * self.threads.lanes))
        width = math.gcd(WIDEST // types.bits_of(tile.type), share)
        return tile, self._in_runs_up_to(width, shape, order)

    def _in_runs_up_to(self, width: int, shape: Sequence[int], order: Sequence[int]) -> Layout:
        """Runs and threads share a tile's factors of two. If those are few, threads come first."""
        layout = standard_layouts.blocked(shape, self.threads, order, width)
        if width > 1 and layout.registers > _FEW_REGISTERS:
            narrower = self._in_runs_up_to(width // 2, shape, order)
            return min(layout, narrower, key=lambda x: x.registers)
        return layout

    def _cheapest(self, tile: ir.Value, usual: Layout) -> Layout:
        """`usual`, unless another halves the accesses of the tiles that follow it, and does not
        pay for that in shuffles; or has as few, and a quarter of the shuffles; or saves a quarter
        of the work of a scan or a sort."""

        @functools.cache
        def cost(layout: Layout) -> layout_costs.Cost:
            return layout_costs.cost(self._reached([(tile, layout)]), self.threads)

        if max(old := cost(usual)) < layout_costs.NOTICEABLE:
            return usual
        # Beside dots, loaded tiles come by way of shared memory.
        options = layout_costs.alternatives(usual, self.threads, not self.plans, old.rounds > 0)
        new = cost(best := min(dict.fromkeys(options), key=lambda x: sum(cost(x))))
        saves_accesses = 2 * new.accesses + max(new.shuffles - old.shuffles, 0) <= old.accesses
        saves_shuffles = new.accesses <= old.accesses and 4 * new.shuffles <= old.shuffles
        saves_rounds = old.rounds and new.accesses <= old.accesses and 4 * sum(new) <= 3 * sum(old)
        return best if saves_accesses or (saves_shuffles and self.plans) or saves_rounds else usual

    def _keep_apart(self, tiles: list[ir.Value]) -> None:
        """Give these the layouts that are cheapest for them, and let those spread no further."""
        within = set(tiles)
        for tile in tiles:
            if tile not in self.layouts:
                options = layout_costs.alternatives(self.default(tile), self.threads, False, True)
                reached = (self._reached([(tile, x)], within) for x in dict.fromkeys(options))
                self.layouts |= min(
                    reached, key=lambda x: (-len(x), sum(layout_costs.cost(x, self.threads)))
                )

    def _spread(self, anchors: list[tuple[ir.Value, Layout]]) -> None:
        self.layouts |= self._reached(anchors)

    def _reached(
        self, anchors: list[tuple[ir.Value, Layout]], within: set[ir.Value] | None = None
    ) -> dict[ir.Value, Layout]:
        queue, found = deque(anchors), dict[ir.Value, Layout]()
        while queue:
            tile, layout = queue.popleft()
            is_known = tile in found or tile in self.layouts or tile in self.recomputed
            if is_known or not types.is_tile(tile.type) or (within and tile not in within):
                continue
            found[tile] = layout
            for _, neighbour, imply in self._hints[tile]:
                if (implied := imply(layout)) is not None:
                    queue.append((neighbour, implied))
        return found


def _summarised_lists(everything: list[ir.Operation]) -> list[ir.Value]:
    """Short lines of integers that are reduced to scalars, as lengths are to find a program's work.

    If every warp has all of one, it needs no barrier, and the load role can reduce it too.
    """
    reduced = [x.operands[0] for x in everything if ops.reduce.matches(x)]
    lines = [x for x in reduced if x.type.rank == 1 and not types.is_float(x.type)]
    return [x for x in lines if x.type.shape[0] <= _LONGEST_LIST]


def _recomputed(everything: list[ir.Operation]) -> set[ir.Value]:
    depths: dict[ir.Value, int] = {}
    for op in everything:
        cheap = ops.has(op, Trait.ELEMENTWISE | Trait.REPEATS)
        if cheap and types.is_tile(op.result.type) and not _is_worth_keeping(op):
            tiles = [x for x in op.operands if types.is_tile(x.type)]
            depth = max((depths.get(x, _MAX_RECOMPUTED_DEPTH) for x in tiles), default=0)
            if depth < _MAX_RECOMPUTED_DEPTH:
                depths[op.result] = depth + 1
    return set(depths)


def _is_worth_keeping(op: ir.Operation) -> bool:
    """A slow function of a whole matrix, which each iteration would otherwise compute again."""
    return ops.has(op, Trait.TRANSCENDENTAL) and op.result.type.rank > 1
