"""Reads a tile where it lies already, as a part of another in shared memory."""

import itertools
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices, memory
from tilewright.dialect.layout.standard_layouts import part_of
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.passes.base import Pass
from tilewright.passes.placement import staging
from tilewright.passes.scheduling.timetable import position_of

_BY_HAND = attributes.DEPTH, attributes.ROLE, attributes.WAIT


@dataclass(frozen=True)
class ShareRings(Pass):
    """Drop a load into a ring if another one, of the same block, holds all its elements. That
    saves the copy and its slots.

    Requires routed operands. Dots that read panels need the part to be whole ones. For plain reads,
    one layout must serve them all, with fewer new conflicts than the copy took cycles. Loads that
    are scheduled by hand keep their own rings.

        %k = load: 64x576; %v = load: 64x512   ->   %k = load; %v = slice %k: shared
    """

    name = "share-rings"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        target = inspect.target_of(function)
        share = _share_panels if target.asynchronous_mma or target.ldmatrix else _share_lines
        loads = [x for x in filter(memory.is_ring_load, inspect.walk(function)) if _is_free(x)]
        loads.sort(key=lambda x: -types.bytes_of(x.result.type))
        dropped: set[ir.Operation] = set()
        for whole, part in itertools.combinations(loads, 2):
            corner = _corner(whole, part) if dropped.isdisjoint((whole, part)) else None
            if corner is not None and _may_come_first(whole, part) and share(whole, part, corner):
                for op in _late_sources(whole, part):
                    op.move_before(part)
                dropped.add(part)
        if dropped:
            rewrite.remove_dead_code(function)


def _is_free(load: ir.Operation) -> bool:
    return not position_of(load) and all(attributes.get(load, x) is None for x in _BY_HAND)


def _order(whole: ir.Operation, part: ir.Operation) -> list[int]:
    """For each axis of the whole, the part's axis that runs the same way."""
    return [attributes.get(part, "dims").index(dim) for dim in attributes.get(whole, "dims")]


def _corner(whole: ir.Operation, part: ir.Operation) -> tuple[int, ...] | None:
    """Where the part, perhaps transposed, starts within the whole, if it lies there."""

    def form(load: ir.Operation) -> tuple:
        dims, bounded = attributes.get(load, "dims"), attributes.get(load, "clipped")
        rest = sorted(dims), None if bounded is None else dims[bounded], ops.fold_of(load)
        return load.block, load.operands[0], *rest

    if form(whole) != form(part):
        return None
    distances = list(map(indices.distance, *(list(x.operands)[1:] for x in (whole, part))))
    shape = [part.result.type.shape[axis] for axis in _order(whole, part)]
    corner = []
    for axis, (dim, outer) in enumerate(
        zip(attributes.get(whole, "dims"), whole.result.type.shape)
    ):
        if dim == ops.GATHERED or axis == attributes.get(whole, "clipped"):
            start = 0 if shape[axis] == outer else None
        elif axis == 0 and ops.fold_of(whole):
            start = 0
        else:
            start, distances[dim] = distances[dim], 0
        if start is None or not 0 <= start <= outer - shape[axis]:
            return None
        corner.append(start)
    return tuple(corner) if all(x == 0 for x in distances) else None


def _late_sources(whole: ir.Operation, part: ir.Operation) -> list[ir.Operation]:
    """The whole and what it needs, as far as they come after the part."""
    block = inspect.children(whole.block)
    later = set(block[block.index(part) + 1 :])
    return [x for x in rewrite.needed_by(whole.results, whole.block) if x in later]


def _may_come_first(whole: ir.Operation, part: ir.Operation) -> bool:
    """Nothing writes what a ring reads, but its address may need such memory, or the part."""
    sources = rewrite.needed_by(whole.results, whole.block)
    late = _late_sources(whole, part)[:-1]
    return part not in sources and not any(
        x.regions or ops.effect_of(x) != Effect.NONE for x in late
    )


def _share_panels(whole: ir.Operation, part: ir.Operation, corner: tuple[int, ...]) -> bool:
    source, tile = whole.result.type, part.result.type
    if attributes.get(whole, "dims") != attributes.get(part, "dims"):
        return False
    layout = part_of(types.layout_of(source), corner, tile.shape, types.bits_of(tile))
    if tile != source and layout != types.layout_of(tile):
        return False
    with rewrite.after(part):
        view = whole.result if tile == source else ops.slice_(whole.result, to=tile, offsets=corner)
    part.result.replace_all_uses_with(view)
    return True


def _share_lines(whole: ir.Operation, part: ir.Operation, corner: tuple[int, ...]) -> bool:
    function, order, tile = inspect.function_of(whole), _order(whole, part), whole.result.type
    machine = types.bits_of(tile), inspect.threads_of(function), inspect.target_of(function)
    readers = [inspect.users(x.result) for x in (whole, part)]
    minor = memory.contiguous_axis(whole)
    if minor is None or not all(map(ops.move.matches, itertools.chain(*readers))):
        return False
    own, others = ([(types.layout_of(x.result.type), ()) for x in each] for each in readers)
    reads = *own, *((held.select(order), corner) for held, _ in others)
    layout = staging.for_reads(tuple(tile.shape), minor, reads, *machine)
    apart = staging.read_cycles(types.layout_of(tile), own, *machine)
    apart += staging.read_cycles(types.layout_of(part.result.type), others, *machine)
    copy = types.bytes_of(part.result.type) / (4 * machine[2].banks * machine[1].warps)
    if staging.read_cycles(layout, reads, *machine) > apart + copy:
        return False
    whole.result.set_type(types.with_layout(tile, layout))
    for read in readers[1]:
        with rewrite.before(read):
            is_transposed = order != sorted(order)
            view = ops.transpose(whole.result, dims=order) if is_transposed else whole.result
            if view.type.shape == read.result.type.shape:
                read.operands[0] = view
            else:
                offsets = [corner[axis] for axis in order]
                rewrite.replace(read, [ops.slice_(view, to=read.result.type, offsets=offsets)])
    return True
