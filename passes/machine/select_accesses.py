"""Picks the special instructions for threads' loads, stores and moves."""

import functools
from collections.abc import Container, Hashable
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import dot_flow, indices, memory, scalars
from tilewright.dialect.layout import shared_access
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.layout.standard_layouts import panels_of
from tilewright.dialect.targets import Target
from tilewright.passes.machine.decision import Decision, Marks


@dataclass(frozen=True)
class SelectAccesses(Decision):
    """Name the instruction of each access that can do better than a plain load or store.

    Also picks the loops that compute their threads' addresses once, before they start.

    move %shared   ->   move %shared {tile.access = "ldmatrix"}
    """

    name = "select-accesses"
    writes = attributes.ACCESS, attributes.HOISTS_ADDRESSES

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        target, threads = inspect.target_of(function), inspect.threads_of(function)
        written = memory.written_regions(function)
        divisors = functools.cache(lambda: scalars.divisors(function))
        for op in everything:
            if target.buffer_accesses and _looks_up_lines(op):
                yield op, attributes.ACCESS, "offsets"
            elif ops.store.matches(op) and memory.in_quads(op, divisors()):
                yield op, attributes.ACCESS, "quads"
            elif op.name in (ops.load.name, ops.store.name):
                yield op, attributes.ACCESS, _global(op, target, threads, written)
            elif op.name in (ops.move.name, ops.slice_.name) and not memory.relabels(op):
                if types.is_shared(op.operands[0].type):
                    yield op, attributes.ACCESS, _shared_read(op, target, threads)
                elif types.is_shared(op.result.type):
                    yield op, attributes.ACCESS, _shared_write(op, op.result.type, target, threads)
            elif ops.fill.matches(op):
                slot = attributes.get(op.operands[0].owner, "tile")
                yield op, attributes.ACCESS, _shared_write(op, slot, target, threads)
            elif ops.is_loop(op) and attributes.PROGRAMS not in op.attributes:
                has_dots = any(map(ops.is_dot, inspect.children(inspect.body(op))))
                is_urgent = _serves_a_matmul(op) or inspect.has_leader(inspect.body(op))
                if target.buffer_accesses or (target.ldmatrix and has_dots) or is_urgent:
                    yield op, attributes.HOISTS_ADDRESSES, True


def _serves_a_matmul(loop: ir.Operation) -> bool:
    """Whether threads gather its rows, or read rings beside its asynchronous dots. Reading the
    thread's index there would hold up the dots."""
    body = inspect.children(inspect.body(loop))
    if any(map(ops.is_issue, body)):
        reads = (x for x in body if ops.move.matches(x) and types.is_shared(x.operands[0].type))
        return dot_flow.is_matmul(loop) and any(True for _ in reads)
    copies = list(filter(ops.copy_in.matches, body))
    if all(ops.gathered_axis(x) is None for x in copies) or any(map(ops.await_.matches, body)):
        return False
    # A load role that also copies through its registers has none to spare.
    routes = {attributes.get(x.operands[0].owner, "route") for x in copies}
    issues = filter(ops.is_issue, inspect.walk(inspect.function_of(loop)))
    return "threads" not in routes and not any(map(dot_flow.feeds_a_dot, issues))


def _global(
    op: ir.Operation, target: Target, threads: Threads, written: Container[Hashable]
) -> str | None:
    if ops.load.matches(op) and op.result.type == types.i32():
        if target.scalar_loads:  # that cache is not coherent, but no wait for it drains the copies
            return None if memory.region_of(op) in written else "scalar"
        # In a loop, the shuffle would wait for a load whose latency is otherwise hidden.
        return None if inspect.repeats(op) else "uniform"
    if target.buffer_accesses and _has_aligned_rows(op):
        return "buffer"
    may_take_words = target.unaligned_loads and ops.load.matches(op) and not indices.is_gathered(op)
    return "words" if may_take_words and memory.gains_by_whole_rows(op, threads) else None


def _looks_up_lines(op: ir.Operation) -> bool:
    """Whether it gathers other rows of an aligned view in each iteration of a steady loop."""
    is_copy = ops.copy_in.matches(op) and ops.gathered_axis(op) is not None
    if not (is_copy or indices.is_gathered(op)) or attributes.STEADY not in op.parent.attributes:
        return False
    is_aligned = attributes.of_argument(ops.view_of(op), attributes.ALIGNED, False)
    return is_aligned and indices.lines_move(op)


def _has_aligned_rows(op: ir.Operation) -> bool:
    view, minor = ops.operand(op, "view"), memory.contiguous_axis(op)
    rank = len(attributes.get(op, "dims"))
    is_line = rank == 1 and ops.load.matches(op) and inspect.repeats(op)
    is_matrix = (rank == 2 or is_line) and minor is not None
    is_aligned = attributes.of_argument(view, attributes.ALIGNED, False)
    has_rows = ops.gathered_axis(op) is None and attributes.get(op, "clipped") != minor
    return is_matrix and is_aligned and has_rows and view.type.element_type.width >= 8


def _shared_read(op: ir.Operation, target: Target, threads: Threads) -> str | None:
    held, shared = (types.layout_of(x.type) for x in (op.result, op.operands[0]))
    bits, corner = types.bits_of(op.result.type), attributes.get(op, "offsets", ())
    if target.ldmatrix and len(held.dims) == 2 and bits in target.ldmatrix_bits:
        fits = shared_access.matrix_read(held, shared, threads, bits, corner)
        return "ldmatrix" if fits else None
    if target.stmatrix and len(held.dims) == 2 and bits == 8:  # such chips have both
        fits = shared_access.matrix_read(held, shared, threads, bits, corner)
        return "ldmatrix" if fits and fits.transposing else None
    if target.transposing_reads and bits == 16:
        access = shared_access.plan(held, shared, threads, bits, True, corner)
        return "transposing" if access.transposing else None
    return None


def _shared_write(op: ir.Operation, tile: ir.Type, target: Target, threads: Threads) -> str | None:
    source = op.operands[len(op.operands) - 1].type
    held, shared, bits = types.layout_of(source), types.layout_of(tile), types.bits_of(tile)
    if target.stmatrix and bits == 16:  # it takes MMA fragments, four at a time, to panels
        fits = any(shared_access.is_in_fragments(held.dims[::order]) for order in (1, -1))
        return "stmatrix" if fits and not held.registers % 8 and panels_of(shared, 16) else None
    # TMA dictates the swizzle, in which the pairs of neighbouring rows share banks.
    if bits == 32 and any(ops.copy_out.matches(x) for y in op.results for x in inspect.users(y)):
        plain = shared_access.plan(held, shared, threads, bits, False)
        return "swapping" if shared_access.swapping(plain, bits, target).swap else None
    return None
