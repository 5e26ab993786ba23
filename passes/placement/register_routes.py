"""Routes for tiles that threads read from shared memory with plain loads, and no bank conflicts.

A tile that a loop only reuses is loaded straight into the dot's registers. In a loop with several
dots, whose registers are scarce, or with two warpgroups that can ping-pong, an async copy takes a
tile that runs along K, or one that reads can transpose; such a row gather needs both. Any other
passes through registers into shared memory, and is transposed there if no read can do that.
"""

import math

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import dot_flow, fetches, indices, memory, work
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis, Layout, standard_layouts
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync
from tilewright.passes.base import remark
from tilewright.passes.placement import staging
from tilewright.passes.scheduling import budget
from tilewright.passes.scheduling.timetable import position_of

_LEAST_STAGED_BYTES = 32  # in a row; shorter ones, such as scales, are loaded where they are used
_LEAST_PING_PONG_CYCLES = 1024  # of a warp's dots in a step; fewer do not repay the barriers


def restage_operands(
    function: ir.Operation, written: set, divisors: dict, stages: int | None
) -> None:
    ping_pong = _ping_pong_bodies(function, written, divisors, stages or 2)
    for move in list(filter(memory.is_scratch, inspect.walk(function))):
        load, reads = memory.loaded_by(move.operands[0]), inspect.users(move.result)
        if load is None or memory.region_of(load) in written:
            continue
        has_plain_indices = indices.sources(indices.row_offsets(load), written) is not None
        wants_ring = load.block in ping_pong
        if has_plain_indices and all(_is_for_dots(x, load, wants_ring) for x in reads):
            with rewrite.before(load):
                for read in reads:
                    _restage(function, load, move.operands[0], read, divisors, wants_ring)


def ring_for_an_addend(
    function: ir.Operation, load: ir.Operation, divisors: dict, stages: int | None
) -> None:
    """A matrix that joins a dot's result, such as a bias, where two warpgroups can be skewed. They
    have no registers to prefetch it into, and a copy reads whole rows."""
    target, threads = inspect.target_of(function), inspect.threads_of(function)
    tile, dots = load.result.type, dot_flow.dots_in(load.block)
    if len(dots) != 2 or not ops.is_loop(load.parent) or fetches.is_scheduled(load.parent):
        return
    if threads.warps != 2 * target.group_warps or Sync.PHASE not in target.sync:
        return
    if tile != types.with_element(dots[0].result.type, types.element_of(tile)):
        return
    reader, bits, minor = types.layout_of(tile), types.bits_of(tile), memory.contiguous_axis(load)
    is_aligned = memory.aligned_run(load, divisors) * bits >= WIDEST
    if not is_aligned or minor != 1 or ops.gathered_axis(load) is not None:
        return
    loads = load, *filter(memory.is_ring_load, inspect.walk(function))
    rings = {x: attributes.get(x, attributes.DEPTH) or stages or 2 for x in loads}
    has_room = budget.shared_bytes_needed(function, rings) <= target.shared_bytes
    is_third_ring = has_room and len(rings) == 3 and stages != 1
    if is_third_ring and _suits_async_copy(function, load, reader, True):
        attributes.put(load, "route", "direct")
        with rewrite.after(load):
            read = ops.move(load.result, to=tile)
        load.result.replace_all_uses_except(read, read.owner.operation)
        shared = staging.choose(reader, minor, bits, threads, target, True).shared
        load.result.set_type(types.with_layout(tile, shared))


def _is_for_dots(read: ir.Operation, load: ir.Operation, may_decode: bool) -> bool:
    return staging.feeds_dots(read) or (
        may_decode and ops.move.matches(read) and dot_flow.is_packed(load)
    )


def _ping_pong_bodies(
    function: ir.Operation, written: set, divisors: dict, slots: int
) -> set[ir.Block]:
    """Of the loops that are skewed by hand, or that could be if rings brought their operands."""
    target, threads = inspect.target_of(function), inspect.threads_of(function)
    if Sync.PHASE not in target.sync or threads.warps != 2 * target.group_warps:
        return set()
    loops = inspect.loops_in(function)
    chosen = [x for x in loops if attributes.get(x, attributes.STAGGER) == "skew"]
    # Rings share their bytes with nothing, and any loaded tile may become one.
    writes = filter(memory.is_scratch, inspect.walk(function))
    need = sum(
        types.bytes_of(x.result.type) * (slots if staging.load_behind(x) else 1) for x in writes
    )
    if slots > 1 and need <= target.shared_bytes:
        chosen += [x for x in loops if _only_accumulates_copies(function, x, written, divisors)]
    return set(map(inspect.body, chosen))


def _only_accumulates_copies(
    function: ir.Operation, loop: ir.Operation, written: set, divisors: dict
) -> bool:
    body = inspect.children(inspect.body(loop))
    dots = list(filter(ops.is_dot, body))
    if not dots or not all(map(dot_flow.accumulates, dots)) or fetches.is_scheduled(loop):
        return False
    if any(x.regions or memory.writes(x) for x in body) or inspect.repeats(loop):
        return False
    if work.total(map(work.Model(function).of, dots)).matrix < _LEAST_PING_PONG_CYCLES:
        return False
    for write in filter(memory.is_scratch, body):
        load, reads = memory.loaded_by(write.operands[0]), inspect.users(write.result)
        if load is None or load not in body or memory.region_of(load) in written:
            return False
        if len(reads) != 1 or not _is_for_dots(reads[0], load, True):
            return False
        axes = [_dims_of(write.operands[0]).index(x) for x in attributes.get(load, "dims")]
        reader = types.layout_of(reads[0].result.type).select(axes)
        is_aligned = memory.aligned_run(load, divisors) * types.bits_of(load.result.type) >= WIDEST
        if not (is_aligned and _suits_async_copy(function, load, reader, True)):
            return False
    return True


def stage_prepared(function: ir.Operation, load: ir.Operation, stages: int | None) -> None:
    """What a loop decodes or scales into an operand reaches its threads through shared memory."""
    users, minor = inspect.users(load.result), memory.contiguous_axis(load)
    preparing = [
        x for x in users if ops.reshape.matches(x) or not ops.has(x, Trait.DOT | Trait.PERMUTES)
    ]
    axis = ops.gathered_axis(load)
    if not preparing or minor is None or not _can_stage_rows(function, load):
        return
    tile, bits = load.result.type, types.bits_of(load.result.type)
    if not inspect.repeats(load) or tile.shape[minor] * bits < 8 * _LEAST_STAGED_BYTES:
        return
    threads, target = inspect.threads_of(function), inspect.target_of(function)
    widening = _shared_widening(function, load, stages or 2)
    wide = widening.result.type if widening else tile
    chosen = staging.choose(types.layout_of(tile), minor, types.bits_of(wide), threads, target)
    with rewrite.before(load):
        copy = inspect.Op(load.clone())
        lines = (
            None if axis is None else standard_layouts.across_lanes(tile.shape[axis], threads.lanes)
        )
        _retype(copy, chosen.loaded, lines if _looks_up_lines(copy) else None)
        value = copy.result
        if widening:
            value = (
                Expr(value).apply(widening.name, to=types.with_layout(wide, chosen.loaded)).value
            )
        for layout in dict.fromkeys((chosen.loaded, chosen.written, chosen.shared)):
            if layout != chosen.loaded:
                value = ops.move(value, to=types.with_layout(wide, layout))
        value = ops.move(value, to=wide)
    if widening:
        rewrite.replace(widening, [value])
    for use in [x for x in load.result.uses if inspect.Op(x.owner) in preparing]:
        use.owner.operands[use.operand_number] = value
    if len(preparing) == len(users):
        load.erase()


def _shared_widening(function: ir.Operation, load: ir.Operation, slots: int) -> ir.Operation | None:
    """A load's only use, if that widens fp8, several warps would each do all of it, and shared
    memory surely has room for the result."""
    (user, *others), target = inspect.users(load.result), inspect.target_of(function)
    if user.name != "arith.extf" or others or position_of(user) or not target.issue_costs:
        return None
    holders = types.layout_of(load.result.type).count(Axis.WARP)
    sharers = inspect.threads_of(function).warps // holders
    is_copied = 8 * target.async_copy_bytes >= WIDEST
    need = sum(
        types.bytes_of(x.result.type)
        * (attributes.get(x, attributes.DEPTH, slots) if is_copied else 1)
        for x in filter(indices.reads_tile, inspect.walk(function))
        if inspect.repeats(x)
    )
    has_room = 2 * need <= target.shared_bytes
    return user if types.bits_of(user.result.type) == 16 and sharers > 2 and has_room else None


def _can_stage_rows(function: ir.Operation, load: ir.Operation) -> bool:
    """Whether any rows that it gathers can be staged. With `ldmatrix`, rings take those."""
    if ops.gathered_axis(load) is None:
        return True
    sources = indices.sources(indices.row_offsets(load), memory.written_regions(function))
    return sources is not None and inspect.target_of(function).buffer_accesses


def _restage(
    function: ir.Operation,
    load: ir.Operation,
    tile: ir.Value,
    read: ir.Operation,
    divisors: dict,
    wants_ring: bool,
) -> None:
    target, threads = inspect.target_of(function), inspect.threads_of(function)
    reader, bits = types.layout_of(read.result.type), types.bits_of(tile.type)
    copy = inspect.Op(load.clone())
    dims, clipped = (attributes.get(load, name) for name in ("dims", "clipped"))
    attributes.put(copy, "dims", _dims_of(tile))
    if clipped is not None:
        attributes.put(copy, "clipped", _dims_of(tile).index(dims[clipped]))
    if all(dot.block != load.block for dot in inspect.users(read.result)):
        _retype(copy, reader)
        read.result.replace_all_uses_with(copy.result)
        return

    minor = memory.contiguous_axis(copy)
    aligned = memory.aligned_run(copy, divisors) * bits >= WIDEST
    if not aligned:
        remark(function, load, staging.UNALIGNED)
    is_async = aligned and _suits_async_copy(function, copy, reader, wants_ring)
    chosen = staging.choose(reader, 1 if minor is None else minor, bits, threads, target, is_async)
    shared, lines = types.with_layout(tile.type, chosen.shared), None
    if (axis := ops.gathered_axis(copy)) is not None:
        lines = standard_layouts.across_lanes(reader.shape[axis], threads.lanes)
    if is_async:
        if lines:
            indices.recompute_offsets(copy, lines)
        copy.result.set_type(shared)
        attributes.put(copy, "route", "direct")
        read.operands[0] = copy.result
        return
    shares_lines = target.buffer_accesses and _looks_up_lines(copy)
    _retype(copy, chosen.loaded, lines if shares_lines else None)
    with rewrite.before(inspect.producer(read.operands[0]), load):
        transposed = copy.result
        if chosen.written != chosen.loaded:
            transposed = ops.move(transposed, to=types.with_layout(tile.type, chosen.written))
        read.operands[0] = ops.move(transposed, to=shared)


def _suits_async_copy(
    function: ir.Operation, load: ir.Operation, reader: Layout, wants_ring: bool
) -> bool:
    target, threads = inspect.target_of(function), inspect.threads_of(function)
    chunk, is_gather = target.async_copy_bytes, ops.gathered_axis(load) is not None
    size = math.prod(reader.shape) * types.bits_of(load.result.type) // 8
    if not chunk or size % (chunk * threads.warps * threads.lanes):
        return False
    has_depth = attributes.get(load, attributes.DEPTH)
    if 8 * chunk < WIDEST and not (is_gather and has_depth):  # a load into registers is wider
        return False
    minor, bits = memory.contiguous_axis(load), types.bits_of(load.result.type)
    reads_well = staging.has_wide_reads(reader, minor, bits, target)
    if has_depth:
        return reads_well or not is_gather
    has_dots = len(dot_flow.dots_in(load.block)) > 1
    may_skew = has_dots and threads.warps > target.group_warps
    suits = minor == staging.k_axis(reader) if is_gather and not may_skew else reads_well
    return suits and (wants_ring or has_dots)


def _looks_up_lines(load: ir.Operation) -> bool:
    """Whether each iteration loads indices, so that finding each address only once saves work."""
    behind = indices.sources(indices.row_offsets(load), ()) or ()
    return any(ops.view_of(op) and op.block == load.block for op in behind)


def _retype(load: ir.Operation, layout: Layout, lines: Layout | None = None) -> None:
    load.result.set_type(types.with_layout(load.result.type, layout))
    if (axis := ops.gathered_axis(load)) is not None:
        indices.recompute_offsets(load, lines or layout.select([axis]))


def _dims_of(tile: ir.Value) -> list[int]:
    """The view's axes that a loaded tile runs along, after any transposes."""
    op = tile.owner
    dims = attributes.get(op, "dims")
    return list(dims) if ops.load.matches(op) else [_dims_of(op.operands[0])[x] for x in dims]
