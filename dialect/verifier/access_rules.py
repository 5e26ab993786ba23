"""What loads, stores and atomics require of their views, offsets, layouts and routes."""

from collections.abc import Sequence

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.layout import standard_layouts
from tilewright.dialect.ops.definition import FROM_PLACED, Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rules,
    Site,
    check_axis,
    check_dims,
    expect,
    expect_index,
    expect_layout,
    expect_like,
)

RULES = Rules()


@RULES.on(ops.load)
def _load(site: Site) -> None:
    check_window(site.result, site.operands, site)


@RULES.on(ops.store, ops.copy_out)
def _store(site: Site) -> None:
    if site["adds"] is not None:
        _atomic(site)
        if not site.operands[0].shared:
            raise Violation("only a tile in shared memory is stored with adds; use atomic_add")
    check_window(site.operands[0], site.operands[1:], site)


@RULES.on(ops.gather)
def _gather(site: Site) -> None:
    _check_indexed(site.result, site.operands)


@RULES.on(*ops.names_with(Trait.INDEXED) & ops.names_with(Trait.WRITES))
def _scatter(site: Site) -> None:
    _check_indexed(site.operands[0], site.operands[ops.TABLE[site.name].operands.index("view") :])


@RULES.on(*ops.names_with(Trait.ATOMIC))
def _atomic(site: Site) -> None:
    tile, kind = site.operands[0], site["kind"] or "add"
    floats = {"add": ["f32", "f16", "bf16"], "umax": [], "umin": []}.get(kind, ["f32"])
    expect(tile, "the tile", Sort.TILE, elements=["i32", "i64", *floats])
    if site.results:
        expect_like(site.operands[1], "what is compared", tile.shape, tile.element)


def check_window(tile: Form, address: Sequence[Form], site: Site) -> None:
    (view, *offsets), dims = address, site["dims"]
    if site["clipped"] is not None:
        is_vector_store = len(dims) == 1 and ops.store.matches(site.op)
        if not (len(dims) == 2 or is_vector_store) or ops.GATHERED in dims or not offsets:
            raise Violation("clipped needs a matrix, a last operand, and no row gather")
        check_axis(site["clipped"], len(dims))
        expect_index(offsets.pop(), "the count of lines")
    _check_view(view, len(offsets), "offsets")
    expect(tile, "the value", Sort.TILE, Sort.SCALAR, elements=[view.element])
    gathered = [dims.index(ops.GATHERED)] if ops.GATHERED in dims and len(dims) == 2 else []
    for offset in offsets:
        if gathered and len(tile.shape) == 2:
            expect_like(offset, "each offset", [tile.shape[gathered[0]]], "i32")
        else:
            expect_index(offset, "each offset")
    along = [dim for axis, dim in enumerate(dims) if axis not in gathered]
    check_dims(along, len(tile.shape) - len(gathered), len(view.sizes))
    if (fold := site["fold"]) is not None:
        if len(dims) != 2 or gathered or site["clipped"] is not None or len(fold) != 3:
            raise Violation("fold is [lines, axis, step], for a matrix with no other special rows")
        lines, axis, step = fold
        check_axis(axis, len(view.sizes))
        is_apart = axis != dims[0] and (axis != dims[1] or step >= tile.shape[1])
        if not (lines > 0 and tile.shape[0] % lines == 0 and 0 < step < 2**16 and is_apart):
            raise Violation(f"{tile} cannot be folded into runs of {lines} that lie {step} apart")


def _check_indexed(tile: Form, address: Sequence[Form]) -> None:
    view, *indices = address
    _check_view(view, len(indices), "indices")
    expect(tile, "the value", Sort.TILE, elements=[view.element])
    for index in indices:
        expect_like(index, "each index", tile.shape, "i32")


def _check_view(view: Form, count: int, what: str) -> None:
    expect(view, "the memory operand", Sort.VIEW)
    if count != len(view.sizes):
        raise Violation(f"{view} needs {len(view.sizes)} {what}, one for each axis, not {count}")


# Layouts and hardware.


@RULES.at([Level.PORTABLE], ops.load, ops.dot, ops.scaled_dot)
def _no_route_or_instruction(site: Site) -> None:
    for name in ("route", "instruction"):
        if site[name] is not None:
            raise Violation(f"portable IR names no {name}; the compiler chooses it")


@RULES.at([Level.BUFFERED], ops.load)
def _no_shared_load(site: Site) -> None:
    if site.result.shared:
        raise Violation("buffered IR fills shared memory with tile.copy_in")


@RULES.at([Level.BUFFERED], ops.store)
def _no_shared_store(site: Site) -> None:
    if site.operands[0].shared:
        raise Violation("buffered IR stores from shared memory with tile.copy_out")


@RULES.at(FROM_PLACED, ops.atomic)
def _one_alias(site: Site) -> None:
    if memory.orders(site.op) and len(memory.written_regions(site.kernel.function)) > 1:
        raise Violation("orders memory, so all written views need one alias; run order-atomics")


def _tile_and_route(site: Site) -> tuple[Form, str | None]:
    if not ops.copy_in.matches(site.op):
        return (site.results or site.operands)[0], site["route"]
    ring = site.op.operands[0].owner
    return site.kernel.forms[attributes.get(ring, "tile")], attributes.get(ring, "route")


@RULES.at(FROM_PLACED, ops.load, ops.store, ops.copy_in, ops.copy_out)
def _row_gather_offsets(site: Site) -> None:
    if (axis := ops.gathered_axis(site.op)) is None:
        return
    lists = [x for x in site.operands[1:] if x.sort == Sort.TILE]
    tile, route = _tile_and_route(site)
    layout = tile.placement.select([axis])
    bits, target = types.bits_of(tile.type), site.kernel.target
    if not ((target.async_copy and target.async_copy.scatters) or ops.store.matches(site.op)):
        across = standard_layouts.across_lanes(tile.shape[axis], target.lanes)
        if tile.shared or lists[0].placement == across:
            layout = across
    elif tile.shared and route == "direct" and tile.shape[1 - axis] == 1:
        layout = standard_layouts.blocked([tile.shape[axis]], target.copiers(site.kernel.threads))
    elif tile.shared:
        panels = standard_layouts.panels_of(tile.placement, bits)
        if route != "direct" or not panels or panels[0] == axis:
            raise Violation(
                "a row gather reaches shared memory by the direct route (async copy), in panels"
            )
        copiers = target.copiers(site.kernel.threads)
        layout = standard_layouts.listed_copy(tile.placement, bits, copiers).lines
    for offsets in lists:
        expect_layout(offsets, "a tile of offsets", layout)


@RULES.at(FROM_PLACED, ops.load, ops.copy_in)
def _async_copy(site: Site) -> None:
    tile, route = _tile_and_route(site)
    if route != "direct" or not tile.shared:
        return
    strides = types.strides_of(ops.operand(site.op, "view").type)
    for axis, (dim, digits) in enumerate(zip(site["dims"], tile.placement.dims)):
        if dim != ops.GATHERED and strides[dim] == 1 and digits and digits[-1].stride != 1:
            raise Violation(
                f"an async copy cannot transpose: axis {axis} is contiguous in the view, "
                f'but not in "{tile.placement}"'
            )


@RULES.at(FROM_PLACED, ops.load, ops.store, ops.copy_in)
def _fold(site: Site) -> None:
    if site["fold"] is not None and not site.kernel.target.bulk_copy:
        raise Violation(f"{site.kernel.target.name} has no bulk copies, and so no folded accesses")


@RULES.at(FROM_PLACED, ops.load)
def _has_route(site: Site) -> None:
    if site.result.shared and site["route"] is None:
        raise Violation('a load into shared memory needs a route, "tma" or "threads"')
    if not site.result.shared and site["route"] is not None:
        raise Violation("only a load into shared memory has a route")


@RULES.at(FROM_PLACED, ops.load, ops.ring)
def _route(site: Site) -> None:
    target, route = site.kernel.target, site["route"]
    has = {
        "tma": target.bulk_copy,
        "threads": Sync.MBARRIER in target.sync,
        "direct": target.async_copy,
        "registers": Sync.MBARRIER in target.sync and ops.ring.matches(site.op),
    }
    if route is not None and not has[route]:
        raise Violation(f'{target.name} has no route "{route}"')
    if route is not None and Sync.COMMIT_GROUP in target.sync:
        tile = site["tile"] if ops.ring.matches(site.op) else site.result.type
        layout = types.layout_of(tile)
        is_plain = layout == standard_layouts.row_major(layout.shape)
        if not is_plain and not standard_layouts.panels_of(layout, types.bits_of(tile)):
            raise Violation(f"{target.name} copies tiles only into swizzled panels or plain rows")
