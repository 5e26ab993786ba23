"""Which loads a loop repeats, and whether their addresses can be known an iteration early."""

from collections.abc import Container, Hashable, Iterable

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, memory
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.ops.traits import Trait

_BY_HAND = attributes.STAGE, attributes.ORDER, attributes.WAIT
_SHORT_LINE = 8  # elements in a thread


def is_fetch(op: ir.Operation) -> bool:
    return op.name in (ops.load.name, ops.gather.name)


def reads_a_line(op: ir.Operation) -> bool:
    """Whether threads take from a ring a few elements each, such as scales."""
    if not ops.move.matches(op) or not memory.is_ring_load(inspect.producer(op.operands[0])):
        return False
    tile = op.result.type
    return types.is_in_registers(tile) and types.layout_of(tile).registers <= _SHORT_LINE


def loop_of(load: ir.Operation) -> ir.Operation | None:
    """The innermost loop whose usual iterations run this load, and may be begun early."""
    loop = next(iter(inspect.loops_around(load)), None)
    if loop is None or attributes.PROGRAMS in loop.attributes or inspect.loops_in(loop):
        return None
    if (stop := exits.stop_of(loop)) and not attributes.get(stop, "idle"):
        return None
    is_rare = any(attributes.LIKELY in x.attributes and not taken for x, taken in branches(load))
    return None if is_rare else loop


def branches(op: ir.Operation) -> list[tuple[ir.Operation, bool]]:
    """The branches between an op and its loop, outermost first, each with the side taken."""
    found = []
    while ops.if_.matches(op.parent):
        found.append((op.parent, op.block == inspect.body(op.parent)))
        op = op.parent
    return found[::-1]


def is_scheduled(loop: ir.Operation) -> bool:
    """Before `schedule` has run, whether the program gives the loop a schedule by hand."""
    if attributes.get(loop, attributes.PHASES) or attributes.get(loop, attributes.STAGGER):
        return True
    return any(x in op.attributes for op in inspect.children(inspect.body(loop)) for x in _BY_HAND)


def is_carried(load: ir.Operation) -> bool:
    """Whether only the next iteration reads what it gives, so that it is early already."""
    return all(ops.yield_.matches(x) and ops.is_loop(x.parent) for x in inspect.users(load.result))


def address_of(load: ir.Operation) -> list[ir.Value]:
    """The values that say where a load in a loop reads, and whether it does."""
    return [*load.operands, *(branch.operands[0] for branch, _ in branches(load))]


def ops_behind(
    values: Iterable[ir.Value], loop: ir.Operation, written: Container[Hashable]
) -> set[ir.Operation] | None:
    """The loop's ops that give these values, in this iteration or an earlier one. None unless
    each thread can run them alone, with no dot, reduction or changing memory."""
    inside = set(inspect.walk(loop))
    yielded = dict(zip(ops.Loop(loop).carried, inspect.terminator(inspect.body(loop)).operands))

    def sources(value: ir.Value) -> list[ir.Value]:
        if value in yielded:
            return [yielded[value]]
        return rewrite.inputs(op) if (op := inspect.producer(value)) in inside else []

    found = set()
    for op in filter(inside.__contains__, map(inspect.producer, reachable(values, sources))):
        if not all(_is_repeatable(x, written) for x in (op, *inspect.walk(op))):
            return None
        found.add(op)
    return found


def is_invariant(load: ir.Operation, loop: ir.Operation) -> bool:
    sources = ops_behind(load.operands, loop, ()) or ()
    read = {*load.operands, *(x for op in sources for x in rewrite.inputs(op))}
    return read.isdisjoint(inspect.body(loop).arguments)


def _is_repeatable(op: ir.Operation, written: Container[Hashable]) -> bool:
    values = [*op.operands, *op.results]
    if memory.region_of(op) in written or any(types.is_shared(x.type) for x in values):
        return False
    plain = ops.constant, ops.dim, ops.if_, ops.yield_, ops.move
    return ops.has(op, Trait.THREAD_LOCAL) or any(x.matches(op) for x in plain)


def feeds_an_address(load: ir.Operation) -> bool:
    """Whether each thread makes another load's indices from it."""

    def users(op: ir.Operation) -> list[ir.Operation]:
        is_local = op == load or ops.has(op, Trait.THREAD_LOCAL) or ops.move.matches(op)
        return inspect.users(op.result) if is_local else []

    return any(map(is_fetch, reachable(users(load), users)))
