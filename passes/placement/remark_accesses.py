"""Remarks on the slow accesses to memory that a program's author can avoid."""

import math
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import indices, memory, scalars
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass, remark
from tilewright.passes.placement import staging

_WORD = 32
_DIVISIONS = "arith.divsi", "arith.divui", "arith.remsi", "arith.remui"


@dataclass(frozen=True)
class RemarkAccesses(Pass):
    """Remark on loads and stores of under 16 bytes a thread, and on tiles that change threads
    through shared memory in a loop.

    Requires routes, and changes nothing else. It is silent about tiles too small to give each
    thread 16 bytes, about a line that has a remark already, and about a width that only follows
    from a wider type beside it. Beside dots a word will do, since a fragment gives no more.
    """

    name = "remark-accesses"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        threads, divisors = inspect.threads_of(function), scalars.divisors(function)
        places = attributes.get(function, attributes.REMARK_PLACES, ())
        explained = {(file, line) for _, file, line, _ in places}
        enough = _WORD if any(map(ops.is_dot, inspect.walk(function))) else WIDEST
        for op in inspect.walk(function):
            if ops.view_of(op) is not None:
                place = inspect.place_of(op)
                is_explained = place is not None and (place.file, place.line) in explained
                problem = None if is_explained else _narrow(op, enough, threads, divisors)
            else:
                is_repeated_staging = memory.is_scratch(op) and inspect.repeats(op)
                problem = _staged(op, threads) if is_repeated_staging else None
            if problem:
                remark(function, op, problem)


def _is_large(tile: ir.Type, threads: Threads) -> bool:
    bits = math.prod(types.shape_of(tile)) * types.bits_of(tile)
    return bits >= WIDEST * threads.warps * threads.lanes


def _narrow(op: ir.Operation, enough: int, threads: Threads, divisors: dict) -> str | None:
    tile = (op.result if op.results else op.operands[0]).type
    if types.is_shared(tile) or not _is_large(tile, threads) or ops.has(op, Trait.ATOMIC):
        return None
    bits = max(types.bits_of(tile), 8)
    width = memory.access_width(op, tile, threads, divisors)
    if ops.has(op, Trait.INDEXED):
        cause = _why_indexed(op) if width == 1 else None
    else:
        cause = _why_narrow(op, tile, WIDEST // bits, threads, divisors)
    if cause is None or width * bits >= enough:
        return None
    action = "stored" if memory.writes(op) else "loaded"
    size = width * bits // 8
    return f"this tile is {action} {size} byte{'s' * (size > 1)} at a time, not 16: {cause}"


def _why_indexed(op: ir.Operation) -> str | None:
    """Indices that come from memory, or that flatten several axes, leave no choice."""
    behind = indices.sources(ops.operand(op, "indices"), ())
    if behind is None or any(ops.view_of(x) or x.name in _DIVISIONS for x in behind):
        return None
    remedy = "index the contiguous axis with a slice, in a tile whose sizes are multiples of 16"
    return f"each element has its own index; {remedy}"


def _why_narrow(
    op: ir.Operation, tile: ir.Type, run: int, threads: Threads, divisors: dict
) -> str | None:
    view, minor = ops.operand(op, "view"), memory.contiguous_axis(op)
    name = inspect.name_of(view)
    if minor is None:
        return f"none of its axes is contiguous in '{name}'; pass an array in which one is"
    if not attributes.of_argument(view, attributes.ALIGNED):
        remedy = "pass one whose base, rows and other strides are positive multiples of 16 bytes"
        return f"'{name}' is not an aligned array; {remedy}"
    base, shift = indices.base_and_constant(memory.first_column(op))
    if shift % run and (base is None or divisors[base] >= run):
        remedy = "if you can, shift along an axis that is not contiguous"
        return f"its offset is {shift % run} past a multiple of {run}; {remedy}"
    if divisors[memory.first_column(op)] < run:
        promise = f"tw.assume(offset % {run} == 0)"
        return f"its offset along the contiguous axis may not be aligned; promise {promise}"
    if memory.longest_run(op, divisors).length < run or tile.shape[minor] % run:
        return f"its rows are not whole 16 bytes; make their length a multiple of {run}"
    count = run * threads.warps * threads.lanes
    if math.prod(tile.shape) % count:
        return f"{threads.warps} warps share it; make its size a multiple of {count} elements"
    return None


def _staged(move: ir.Operation, threads: Threads) -> str | None:
    tile, readers = move.operands[0].type, list(memory.readers(move.result))
    if not _is_large(tile, threads) or any(map(_is_a_route, readers)):
        return None
    if staging.load_behind(move) and any(map(ops.is_dot, inspect.children(move.block))):
        return None  # a route
    if any(map(ops.take.matches, readers)) or _follows_a_take(move.operands[0]):
        cause = "a scan, a sort or an index moves its elements between warps; shorten that axis"
    elif any(map(ops.slice_.matches, readers)):
        cause = "a slice of it lies in other threads; load that part from its array"
    elif any(ops.has(x, Trait.REARRANGES) and not ops.move.matches(x) for x in _users(move)):
        cause = "a reshape would cut across threads; use sizes that are powers of two"
    elif any(ops.reduce.matches(x) for read in readers for x in _users(read)):
        cause = "warps share the axis that is reduced; keep a whole tile, and reduce after the loop"
    else:
        remedy = "pass arrays that need no transpose, or take it out of the loop"
        cause = f"it is used in two layouts, as with a transpose; {remedy}"
    return f"this tile passes through shared memory in every iteration: {cause}"


def _follows_a_take(tile: ir.Value, depth: int = 4) -> bool:
    """As a scan's result does, by a few elementwise ops."""
    if (op := inspect.producer(tile)) is None or not ops.has(op, Trait.ELEMENTWISE):
        return ops.take.matches(op)
    return depth > 0 and any(_follows_a_take(x, depth - 1) for x in op.operands)


def _users(op: ir.Operation) -> list[ir.Operation]:
    return [user for result in op.results for user in inspect.users(result)]


def _is_a_route(read: ir.Operation) -> bool:
    """Whether it takes a shared tile to a dot or to global memory."""
    return ops.has(read, Trait.DOT | Trait.WRITES) or any(map(ops.is_dot, _users(read)))
