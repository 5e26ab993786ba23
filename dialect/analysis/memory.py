"""Which global memory an op touches, how widely, and where shared tiles come from."""

import math
from collections.abc import Hashable, Iterable, Iterator

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import index_runs
from tilewright.dialect.layout import Axis, Layout, layout_tables
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait


def region_of(op: ir.Operation) -> Hashable | None:
    """A name that two ops share if they may touch the same global memory."""
    view = ops.view_of(op)
    return None if view is None else region_of_view(view)


def region_of_view(view: ir.Value) -> Hashable:
    alias = attributes.of_argument(view, attributes.ALIAS)
    return ("argument", view.arg_number) if alias is None else ("alias", alias)


def writes(op: ir.Operation) -> bool:
    return ops.has(op, Trait.WRITES)


def orders(op: ir.Operation) -> bool:
    """Whether it is an atomic that also orders the program's other accesses."""
    return ops.atomic.matches(op) and bool(inspect.users(op.result))


def commute(*accesses: ir.Operation) -> bool:
    """Whether they are atomics that may run in any order."""
    if not all(ops.has(op, Trait.ATOMIC) and not orders(op) for op in accesses):
        return False
    kinds = {attributes.get(op, "kind", "add") for op in accesses}
    return len(kinds) == 1 and kinds.isdisjoint(("exchange", "cas"))


def written_regions(function: ir.Operation) -> set[Hashable]:
    views = [x for x in inspect.body(function).arguments if types.is_view(x.type)]
    return {region_of(op) for view in views for op in inspect.users(view) if writes(op)}


def is_ring_load(op: ir.Operation | None) -> bool:
    return op is not None and ops.load.matches(op) and types.is_shared(op.result.type)


def by_load_role(op: ir.Operation) -> bool:
    """Whether the schedule gives the op to the warps that only load."""
    return attributes.get(op, attributes.ROLE) == "load"


def ring_traffic(body: Iterable[ir.Operation]) -> int:
    """The bytes that these ops load into rings."""
    return sum(types.bytes_of(x.result.type) for x in filter(is_ring_load, body))


def sum_bytes(layout: Layout, threads: Threads) -> int:
    """Of shared memory, for a `cluster_sum`: every thread's registers."""
    return 4 * layout.registers * threads.warps * threads.lanes


def is_scratch(op: ir.Operation | None) -> bool:
    """Whether the op puts a register tile into shared memory."""
    return op is not None and ops.move.matches(op) and types.is_shared(op.result.type)


def relabels(op: ir.Operation | None) -> bool:
    """Whether the op gives another name to the bytes of a shared tile, or to some of them."""
    if op is None or op.name not in (ops.transpose.name, ops.reshape.name, ops.slice_.name):
        return False
    return types.is_shared(op.result.type)


def origin(tile: ir.Value) -> ir.Operation | None:
    """The op that filled a shared tile; None if a loop carries it."""
    op = inspect.producer(tile)
    while op is not None and relabels(op):
        op = inspect.producer(op.operands[0])
    return op


def readers(tile: ir.Value) -> Iterator[ir.Operation]:
    """The ops that read a shared tile under any name."""
    for user in inspect.users(tile):
        yield from readers(user.result) if relabels(user) else [user]


def ring_readers(ring: ir.Value) -> list[ir.Operation]:
    """The ops that read any tile of a ring, also after an expanded loop has carried it."""
    names = [op.result for op in inspect.users(ring) if ops.await_.matches(op)]
    found = []
    for use in (use for name in names for use in name.uses):
        user = inspect.Op(use.owner)
        if renamed := [user.result] if relabels(user) else rewrite.passed_to(use):
            names += [x for x in renamed if x not in names]
        else:
            found.append(user)
    return found


def barriers_of(ring: ir.Operation) -> int:
    """The address of the mbarriers that a ring uses, which may be another's."""
    return attributes.get(ring, attributes.SHARED_BARRIERS, attributes.get(ring, "barriers"))


def readers_to_fence(ring: ir.Value) -> list[ir.Operation]:
    """Those that read by threads what TMA overwrites, which is through another proxy."""
    if attributes.get(ring.owner, "route") != "tma":
        return []
    return [op for op in ring_readers(ring) if not ops.is_issue(op)]


def needs_proxy_fence(ring: ir.Value, *routes: str) -> bool:
    """Whether threads fill a ring by such a route, and anything but threads may read it."""
    is_filled = attributes.get(ring.owner, "route") in routes
    return is_filled and not all(map(ops.move.matches, ring_readers(ring)))


def first_column(access: ir.Operation) -> ir.Value:
    """The offset along the tile's contiguous axis."""
    return ops.offsets_of(access)[attributes.get(access, "dims")[contiguous_axis(access)]]


def aligned_run(access: ir.Operation, divisors: dict[ir.Value, int]) -> int:
    """How many neighbours a copy can take at once. It checks no bound along its rows."""
    is_bounded = attributes.get(access, "clipped") == contiguous_axis(access)
    return 1 if is_bounded and not writes(access) else longest_run(access, divisors).length


def longest_run(access: ir.Operation, divisors: dict[ir.Value, int]) -> index_runs.Run:
    """Which neighbours in an access are aligned, and in or out of range together."""
    if ops.has(access, Trait.INDEXED):
        return _indexed_run(access, divisors)
    view, minor = ops.operand(access, "view"), contiguous_axis(access)
    if minor is None or not attributes.of_argument(view, attributes.ALIGNED):
        return index_runs.Run(minor, 1)
    run = min(WIDEST // types.bits_of(view.type), divisors[first_column(access)])
    if attributes.get(access, "clipped") == minor:
        run = min(run, divisors[ops.line_count(access)])
    return index_runs.Run(minor, run)


def _indexed_run(access: ir.Operation, divisors: dict[ir.Value, int]) -> index_runs.Run:
    if ops.has(access, Trait.ATOMIC):
        is_float = types.is_float(ops.operand(access, "view").type.element_type)
        target = inspect.target_of(inspect.function_of(access))
        if not (ops.atomic_add.matches(access) and is_float and target.adds_vectors_atomically):
            return index_runs.Run(None, 1)
    return index_runs.longest(access, divisors)


def access_width(access: ir.Operation, tile: ir.Type, threads: Threads, divisors: dict) -> int:
    """How many of a thread's registers one load or store instruction takes."""
    layout, (minor, run) = types.layout_of(tile), longest_run(access, divisors)
    if minor is None:
        return 1
    return _run_along(layout, minor, math.gcd(run, layout.shape[minor]), threads)


def _run_along(layout: Layout, minor: int, limit: int, threads: Threads) -> int:
    # Number the elements as if the contiguous axis came last.
    last = layout.select(sorted(range(len(layout.dims)), key=lambda axis: axis == minor))
    return layout_tables.run_length(layout_tables.elements(last, threads), limit)


def in_quads(store: ir.Operation, divisors: dict[ir.Value, int]) -> Layout | None:
    """For 16-bit MMA fragments, their layout once each four lanes have traded pairs for eights."""
    if not ops.store.matches(store) or not inspect.target_of(inspect.function_of(store)).stmatrix:
        return None
    tile = store.operands[0].type
    if len(types.shape_of(tile)) != 2 or types.bits_of(tile) != 16 or types.is_shared(tile):
        return None
    (rows, columns), pairs = types.layout_of(tile).dims, Layout.parse("4l1 2r1").dims[0]
    blocks = columns[-3] if len(columns) > 2 and columns[-2:] == pairs else None
    if not blocks or blocks.axis != Axis.REGISTER or blocks.size % 4:
        return None
    held = blocks._replace(size=blocks.size // 4), pairs[0], pairs[1]._replace(size=8)
    is_aligned = longest_run(store, divisors) == (1, 8)
    return Layout((rows, (*columns[:-3], *held))).renumbered(1) if is_aligned else None


def gains_by_whole_rows(load: ir.Operation, threads: Threads) -> bool:
    """Whether a matrix of bytes can be loaded as words once its columns are known to exist."""
    tile, minor = load.result.type, contiguous_axis(load)
    if len(types.shape_of(tile)) != 2 or minor is None or tile.element_type.width != 8:
        return False
    is_plain = scalar_column(load) is not None and not ops.line_count(load)
    return is_plain and whole_row_run(load, threads) >= 4


def whole_row_run(load: ir.Operation, threads: Threads) -> int:
    """As `access_width`, for a chip that loads at any address and a tile whose rows are whole."""
    layout, minor = types.layout_of(load.result.type), contiguous_axis(load)
    assert minor is not None
    limit = math.gcd(WIDEST // types.bits_of(load.result.type), layout.shape[minor])
    return _run_along(layout, minor, limit, threads)


def scalar_column(access: ir.Operation) -> ir.Value | None:
    """The first column, if all the rows share it."""
    column = first_column(access)
    if ops.broadcast.matches(inspect.producer(column)):
        column = column.owner.operands[0]
    return None if types.is_tile(column.type) else column


def copied_run(access: ir.Operation, shared: Layout, divisors: dict[ir.Value, int]) -> int:
    """How many elements a thread can copy at once between a view and a shared tile."""
    offsets = layout_tables.offsets(shared).reshape(shared.shape)
    rows = offsets.T if contiguous_axis(access) == 0 else offsets
    return layout_tables.run_length(rows, aligned_run(access, divisors))


def loaded_by(tile: ir.Value) -> ir.Operation | None:
    """The load that a tile comes from, perhaps transposed."""
    op = inspect.producer(tile)
    while op is not None and ops.transpose.matches(op):
        op = inspect.producer(op.operands[0])
    return op if ops.load.matches(op) else None


def contiguous_axis(access: ir.Operation) -> int | None:
    """The axis of a loaded or stored tile that has unit stride in memory."""
    strides = types.strides_of(ops.operand(access, "view").type)
    dims = attributes.get(access, "dims")
    return next(
        (axis for axis, dim in enumerate(dims) if dim != ops.GATHERED and strides[dim] == 1), None
    )
