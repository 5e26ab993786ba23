"""Routes that copy a tile from global memory into a ring, with no stop in the math registers."""

from collections.abc import Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import bulk_copies, indices, liveness, memory, scalars
from tilewright.dialect.analysis.dot_flow import is_packed, is_split
from tilewright.dialect.analysis.memory import contiguous_axis
from tilewright.dialect.layout import Layout
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.layout.standard_layouts import (
    blocked,
    listed_copy,
    panels_of,
    row_major,
    swizzled,
)
from tilewright.dialect.targets import Sync
from tilewright.passes.base import remark
from tilewright.passes.placement import staging
from tilewright.passes.scheduling import budget

_LEAST_ASYNC_BYTES = 4


class Copies:
    """The ways to route a load into a ring. A load that no copy can take stays in registers."""

    def __init__(self, function: ir.Operation) -> None:
        self.function, self.target = function, inspect.target_of(function)
        self.divisors = scalars.divisors(function)
        self.written = memory.written_regions(function)

    def feeds_only_dots(self, load: ir.Operation) -> bool:
        return staging.is_only_for_dots(load.result) and len(self._required_minors(load)) <= 1

    def for_dots(self, load: ir.Operation) -> None:
        if layout := self._route(load, *self._required_minors(load)):
            staging.share(load.result, layout)

    def for_threads(self, load: ir.Operation, stages: int | None) -> None:
        """Threads could load this tile themselves, so it gets a ring only if there is room."""
        tile, bits = load.result.type, types.bits_of(load.result.type)
        layout = tile.rank == 2 and swizzled(tile.shape, _minor(load), bits)
        layout = layout or row_major(tile.shape)
        readers = inspect.users(load.result) if bits == 16 and layout.swizzle else []
        for_dots = list(filter(staging.is_for_dots, readers))
        if not self._has_room(load, stages, replaces_scratch=bool(for_dots)):
            return
        if (bits == 8 and is_packed(load)) or is_split(
            load
        ):  # worth a ring even if threads must fill it
            if copied := self._route(load):
                _read_from(load, copied)
        elif ops.gathered_axis(load) is None and (route := self._engine(load, layout)):
            attributes.put(load, "route", route)
            _read_from(load, layout, for_dots)

    def by_elements(self, load: ir.Operation, stages: int | None) -> None:
        """For a scalar or a line of words, with an async copy for each. Any array will do."""
        if not (self.target.async_copy and self._has_room(load, stages, replaces_scratch=False)):
            return
        if ops.gather.matches(load):
            self._gather_line(load)
        elif types.is_tile(load.result.type):
            attributes.put(load, "route", "direct")
            _read_from(load, row_major(load.result.type.shape))
        else:
            shared = types.tile([1], load.result.type, row_major([1]))
            with rewrite.before(load):
                line = ops.load(*load.operands, to=shared, dims=[0], route="direct")
                held = ops.move(line, to=types.with_layout(shared, Layout.of([[]])))
                rewrite.replace(load, [ops.reduce(held, axis=0, kind="max")])

    def _gather_line(self, gather: ir.Operation) -> None:
        """As a row gather with rows of one element."""
        line, copiers = gather.result.type, self.target.copiers(inspect.threads_of(self.function))
        lists, shape = ops.operand(gather, "indices"), (*line.shape, 1)
        if memory.region_of(gather) in self.written or not indices.sources(lists, self.written):
            return
        shared = types.tile(shape, line.element_type, row_major(shape))
        with rewrite.before(gather):
            column = ops.load(*gather.operands, to=shared, dims=[ops.GATHERED, 0], route="direct")
            held = types.with_layout(shared, Layout.of([*types.layout_of(line).dims, []]))
            read = ops.reshape(ops.move(column, to=held), to=line)
        indices.recompute_offsets(load := inspect.Op(column.owner), blocked(line.shape, copiers))
        if load in scalars.early_loads(self.function):  # otherwise the new load is left unused
            rewrite.replace(gather, [read])

    def _has_room(self, load: ir.Operation, stages: int | None, replaces_scratch: bool) -> bool:
        if asks_for_a_ring(load):
            return True  # `schedule` reports it if there is none
        if not budget.has_registers_for_rings(self.function):
            return False

        def fits(slots: dict[ir.Operation, int]) -> bool:
            return budget.shared_bytes_needed(self.function, slots) <= self.target.shared_bytes

        def depths_of(loads: list[ir.Operation], in_loops: int) -> dict[ir.Operation, int]:
            usual = {x: (stages or in_loops) if inspect.repeats(x) else 1 for x in loads}
            return {
                x: attributes.get(x, attributes.DEPTH) or max(budget.least_depth(x), usual[x])
                for x in loads
            }

        others = list(filter(memory.is_ring_load, inspect.walk(self.function)))
        # The new ring must not take the room of the other rings' second slots.
        in_loops = 2 if fits(depths_of(others, 2)) else 1
        own = {load: depths_of([load], in_loops)[load] - replaces_scratch}
        return fits(depths_of(others, in_loops) | own)

    def _engine(self, load: ir.Operation, layout: Layout) -> str | None:
        """The route of an engine that fills this layout while the threads do other work."""
        if not bulk_copies.obstacle(self.function, load, layout, self.divisors):
            return "tma"
        is_aligned = attributes.of_argument(ops.view_of(load), attributes.ALIGNED)
        if not (is_aligned and self.target.async_copy and self.target.async_copy.scatters):
            return None
        if layout.swizzle is None and len(layout.dims) == 2 and contiguous_axis(load) != 1:
            return None
        run = memory.copied_run(load, layout, self.divisors) * types.bits_of(load.result.type) // 8
        is_worth_it = liveness.registers([load.result]) > budget.FEW_REGISTERS
        is_worth_it |= asks_for_a_ring(load)
        least = _LEAST_ASYNC_BYTES if Sync.MBARRIER in self.target.sync else WIDEST // 8
        return "direct" if run >= least and is_worth_it else None

    def _required_minors(self, load: ir.Operation) -> set[int]:
        """An asynchronous dot can transpose only 16-bit operands; reads into registers, any."""
        return set(_minors(load.result)) if self.target.asynchronous_mma else set()

    def _route(self, load: ir.Operation, required: int | None = None) -> Layout | None:
        """Give a load its route, and return its shared layout; None if it stays in registers."""
        shape, bits = load.result.type.shape, types.bits_of(load.result.type)
        minor = _minor(load) if required is None else required
        layout = swizzled(shape, minor, bits)
        # TMA takes no row gather, and only mbarriers let threads fill a ring by plain stores.
        if ops.gathered_axis(load) is not None or Sync.MBARRIER not in self.target.sync:
            return self._by_async_copy(load, layout if minor == contiguous_axis(load) else None)
        is_small = layout is None and bits == 8  # such as scales, which cost threads little
        layout = layout or (None if is_small else swizzled(shape, 1 - minor, bits))
        layout = layout or row_major(shape)
        if not (obstacle := bulk_copies.obstacle(self.function, load, layout, self.divisors)):
            route = "tma"
        elif is_small:
            in_words = memory.copied_run(load, layout, self.divisors) >= _LEAST_ASYNC_BYTES
            route = "direct" if in_words and self.target.async_copy else "threads"
        else:
            remark(self.function, load, f"threads copy this tile, not TMA: {obstacle}")
            route = "threads"
        attributes.put(load, "route", route)
        return layout

    def _by_async_copy(self, load: ir.Operation, layout: Layout | None) -> Layout | None:
        bits, is_gather = types.bits_of(load.result.type), ops.gathered_axis(load) is not None
        is_aligned = memory.aligned_run(load, self.divisors) * bits >= WIDEST
        if not is_aligned and not is_gather:
            remark(self.function, load, staging.UNALIGNED)
            return None
        if not self.target.async_copy:
            return None
        if layout is None or not is_aligned:
            problem = "they are not contiguous, aligned and a multiple of 32 bytes"
        elif indices.sources(indices.row_offsets(load), self.written) is None:
            problem = "their indices need more than scalars and arrays that are only read"
        else:
            attributes.put(load, "route", "direct")
            if is_gather:
                copiers = self.target.copiers(inspect.threads_of(self.function))
                indices.recompute_offsets(load, listed_copy(layout, bits, copiers).lines)
            return layout
        action = "gather" if is_gather else "load"
        remark(self.function, load, f"the math warps {action} these rows: {problem}")
        return None


def asks_for_a_ring(load: ir.Operation) -> bool:
    return attributes.DEPTH in load.attributes or memory.by_load_role(load)


def _minor(load: ir.Operation) -> int:
    return int(contiguous_axis(load) != 0 and load.result.type.rank > 1)


def _minors(tile: ir.Value) -> list[int]:
    """The axis that each use has as its minor one, for the tiles that no dot can transpose."""
    found, bits = [], types.bits_of(tile.type)
    for user in inspect.users(tile) if bits == 8 or is_split(inspect.producer(tile)) else ():
        if ops.transpose.matches(user):
            found += [attributes.get(user, "dims")[x] for x in _minors(user.result)]
        elif not ops.is_dot(user) and (
            panels := panels_of(types.layout_of(user.result.type), bits)
        ):
            found.append(panels[0])
    return found


def _read_from(load: ir.Operation, layout: Layout, in_place: Sequence[ir.Operation] = ()) -> None:
    """Put a load's tile in shared memory, and read it back for the users not `in_place`."""
    tile = load.result.type
    in_runs = types.layout_of(tile).renumbered(_minor(load))
    with rewrite.after(load):
        read = ops.move(load.result, to=types.with_layout(tile, in_runs))
        renamed = read if read.type == tile else ops.move(read, to=tile)
    load.result.replace_all_uses_except(renamed, read.owner.operation)
    for user in in_place:
        user.operands[0] = load.result
    staging.share(load.result, layout, in_place)
