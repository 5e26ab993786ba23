"""Checks one op: its level, then its shapes and types, then its layouts."""

from collections import defaultdict

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis import tensor_memory
from tilewright.dialect.layout import Axis, layout_tables
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.verifier import (
    access_rules,
    buffered_rules,
    control_rules,
    dot_rules,
    tile_rules,
)
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rule,
    Site,
    expect_like,
)

# Eight times a thread's registers. Code is unrolled over them, and LLVM's time grows faster still.
MAX_THREAD_ELEMENTS = 2048

_TAKE_TENSOR_MEMORY = {
    *ops.ISSUES,
    *(x.name for x in (ops.move, ops.dot_wait, ops.hold, ops.for_, ops.if_, ops.yield_)),
}
_RULES: dict[tuple[str, Level | None], list[Rule]] = defaultdict(list)
for _subject in (control_rules, buffered_rules, access_rules, tile_rules, dot_rules):
    for _name, _level, _rule in _subject.RULES:
        _RULES[_name, _level].append(_rule)


def check(site: Site) -> None:
    _check_level(site)
    _check_sorts(site)
    for rule in _RULES[site.name, None]:
        rule(site)
    _check_results(site)
    _check_layouts(site)
    for rule in _RULES[site.name, site.kernel.level]:
        rule(site)


def _check_level(site: Site) -> None:
    definition, level = ops.TABLE.get(site.name), site.kernel.level
    if definition and level not in definition.levels:
        levels = " or ".join(definition.levels)
        raise Violation(f"belongs to {levels} IR, but this function is {level}")


def _check_sorts(site: Site) -> None:
    for result in site.results:
        if result.sort == Sort.VIEW:
            raise Violation("a view is a kernel's argument, and is never selected or carried")
        if result.sort == Sort.RING and site.name != ops.ring.name:
            raise Violation("a ring comes from tile.ring, and is never selected or carried")


def _check_results(site: Site) -> None:
    """Shapes and elements only. Layouts are for the level's rules, which explain more."""
    definition = ops.TILE_OPS.get(site.name)
    if definition is None or definition.infer is None:
        return
    inferred = definition.infer([x.type for x in site.operands], site.values)
    roles = ["the result"] if len(inferred) == 1 else definition.results
    for role, result, type_ in zip(roles, site.results, inferred):
        if result.type != type_:
            expect_like(result, role, types.shape_of(type_), str(types.element_of(type_)))


def _check_layouts(site: Site) -> None:
    level = site.kernel.level
    # Every tile is an op's result or is carried by a loop, which has a result of the same type.
    for tile in (result for result in site.results if result.sort == Sort.TILE):
        if level != Level.PORTABLE:
            _check_fit(tile, site.kernel.threads)
        elif tile.layout is not None:
            raise Violation(f"portable tiles have no layout, unlike {tile}")
    if any(x.in_tensor_memory for x in (*site.operands, *site.results)):
        _check_tensor_memory(site)


def _check_fit(tile: Form, threads: layout_tables.Threads) -> None:
    if (layout := tile.layout) is None:
        raise Violation(f"{tile} needs a layout once its function is placed")
    for axis, count in ((Axis.WARP, threads.warps), (Axis.LANE, threads.lanes)):
        if count % (span := layout.span(axis)):
            name = axis.name.lower()
            raise Violation(f'"{layout}" spans {span} {name}s, which does not divide {count}')
    if layout.registers > MAX_THREAD_ELEMENTS:
        raise Violation(
            f'"{layout}" gives a thread {layout.registers} elements, over {MAX_THREAD_ELEMENTS};'
            " use smaller tiles or more warps"
        )


def _check_tensor_memory(site: Site) -> None:
    if (room := site.kernel.values.get(attributes.TENSOR_COLUMNS)) is None:
        raise Violation(f"uses tensor memory, so its function needs {attributes.TENSOR_COLUMNS}")
    if site.name not in _TAKE_TENSOR_MEMORY:
        raise Violation("cannot take a tile in tensor memory; tile.move it to registers")
    if site.name in (ops.move.name, *ops.ISSUES) and site.result.in_tensor_memory:
        in_place = ops.is_issue(site.op) and site.operands[2].in_tensor_memory
        if (site["column"] is None) != in_place:
            raise Violation("has a column if it does not add in place, and only then")
        if not tensor_memory.is_movable(site.result.placement, types.bits_of(site.result.type)):
            raise Violation(f"{site.result} is not whole columns of tensor memory")
        if (end := (site["column"] or 0) + tensor_memory.columns_of(site.op.result)) > room:
            raise Violation(f"reaches column {end} of tensor memory, of which it has {room}")
