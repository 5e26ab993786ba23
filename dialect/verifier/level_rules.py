"""What is legal at each level: no layouts while portable, then layouts that agree."""

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import memory, takes, tensor_memory
from tilewright.dialect.layout import Axis, Layout, Space, layout_tables, standard_layouts
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Sync, matrix
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import Rules, Site, expect_like

# Eight times a thread's registers. Code is unrolled over them, and LLVM's time grows faster still.
MAX_THREAD_ELEMENTS = 2048

_TAKE_TENSOR_MEMORY = {
    *ops.ISSUES,
    *(x.name for x in (ops.move, ops.dot_wait, ops.hold, ops.for_, ops.if_, ops.yield_)),
}
_FROM_PLACED = Rules()
_ONLY = {level: Rules() for level in Level}


def check_allowed(site: Site) -> None:
    definition, level = ops.TABLE.get(site.name), site.kernel.level
    if definition and level not in definition.levels:
        levels = " or ".join(definition.levels)
        raise Violation(f"belongs to {levels} IR, but this function is {level}")


def check(site: Site) -> None:
    level = site.kernel.level
    # Every tile is an op's result or is carried by a loop, which has a result of the same type.
    for tile in (result for result in site.results if result.sort == Sort.TILE):
        if level != Level.PORTABLE:
            _check_fit(tile, site.kernel.threads)
        elif tile.layout is not None:
            raise Violation(f"portable tiles have no layout, unlike {tile}")
    if any(x.in_tensor_memory for x in (*site.operands, *site.results)):
        _check_tensor_memory(site)
    _ONLY[level].apply(site)
    if level != Level.PORTABLE:
        _FROM_PLACED.apply(site)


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


def _expect_registers(form: Form, role: str) -> None:
    if form.shared:
        raise Violation(f"{role} must be in registers, unlike {form}; tile.move it there")


def _expect_shared(form: Form, role: str) -> None:
    if not form.shared:
        raise Violation(f"{role} must be in shared memory, unlike {form}; tile.move it there")


def _expect_layout(form: Form, role: str, layout: Layout | None) -> None:
    if layout is None:
        raise Violation(f"{role} cannot keep the source's storage; tile.move the source first")
    if form.placement != layout:
        raise Violation(f'{role} must have the layout "{layout}", not "{form.placement}"')


@_ONLY[Level.PORTABLE].on(ops.load, ops.dot, ops.scaled_dot)
def _no_route_or_instruction(site: Site) -> None:
    for name in ("route", "instruction"):
        if site[name] is not None:
            raise Violation(f"portable IR names no {name}; the compiler chooses it")


# Placed and buffered.


@_FROM_PLACED.on(*ops.names_with(Trait.SAME_LAYOUT))
def _one_register_layout(site: Site) -> None:
    tiles = [form for form in site.operands + site.results if form.sort == Sort.TILE]
    for tile in tiles:
        _expect_registers(tile, "each tile")
        _expect_layout(tile, "each tile", tiles[0].layout)


@_FROM_PLACED.on(ops.atomic)
def _atomic(site: Site) -> None:
    if memory.orders(site.op) and len(memory.written_regions(site.kernel.function)) > 1:
        raise Violation("orders memory, so all written views need one alias; run order-atomics")


@_FROM_PLACED.on(ops.broadcast)
def _broadcast(site: Site) -> None:
    _expect_registers(site.operands[0], "the source")
    _expect_registers(site.result, "the result")
    _expect_layout(site.operands[0], "the source", site.result.placement.select(site["dims"]))


@_FROM_PLACED.on(ops.reduce)
def _reduce(site: Site) -> None:
    source, axis = site.operands[0], site["axis"]
    _expect_registers(source, "the source")
    if any(digit.axis == Axis.WARP for digit in source.placement.dims[axis]):
        raise Violation(
            f'axis {axis} of "{source.layout}" is spread over warps; tile.move it first'
        )
    rest = [dim for dim in range(len(source.shape)) if dim != axis]
    _expect_layout(site.result, "the result", source.placement.select(rest))


@_FROM_PLACED.on(ops.transpose)
def _transpose(site: Site) -> None:
    _expect_layout(site.result, "the result", site.operands[0].placement.select(site["dims"]))


@_FROM_PLACED.on(ops.reshape)
def _reshape(site: Site) -> None:
    _expect_layout(site.result, "the result", site.operands[0].placement.reshape(site.result.shape))


@_FROM_PLACED.on(ops.reflow)
def _reflow(site: Site) -> None:
    source = site.operands[0]
    _expect_layout(source, "the source", standard_layouts.row_major(source.shape))
    _expect_registers(site.result, "the result")


@_FROM_PLACED.on(ops.take)
def _take(site: Site) -> None:
    (source, *indices), result = site.operands, site.result
    _expect_registers(result, "the result")
    for tile in indices:
        _expect_layout(tile, "the indices", result.layout)
    rest = site["axis"], takes.pattern_of(site.op), site.kernel.threads
    if not source.shared and takes.origins(source.placement, result.placement, *rest) is None:
        raise Violation(
            f'may need elements from other warps of "{source.layout}"; tile.move it first'
        )


@_FROM_PLACED.on(ops.reinterpret)
def _reinterpret(site: Site) -> None:
    _expect_registers(source := site.operands[0], "the source")
    _expect_layout(site.result, "the result", source.placement.reinterpreted(site.result.shape))


@_FROM_PLACED.on(ops.join)
def _join(site: Site) -> None:
    result, axis = site.result, site["axis"]
    _expect_registers(result, "the result")
    if not 0 <= axis < len(result.shape) or result.shape[axis] % 2:
        raise Violation(f"{result} has no halves along axis {axis}")
    shape = [size // 2 if dim == axis else size for dim, size in enumerate(result.shape)]
    for half in site.operands:
        expect_like(half, "each half", shape, result.element)
        _expect_layout(half, "each half", result.placement.slice([0] * len(shape), shape))


def _tile_and_route(site: Site) -> tuple[Form, str | None]:
    if not ops.copy_in.matches(site.op):
        return (site.results or site.operands)[0], site["route"]
    ring = site.op.operands[0].owner
    return site.kernel.forms[attributes.get(ring, "tile")], attributes.get(ring, "route")


@_FROM_PLACED.on(ops.load, ops.store, ops.copy_in, ops.copy_out)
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
        _expect_layout(offsets, "a tile of offsets", layout)


@_FROM_PLACED.on(ops.load, ops.copy_in)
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


@_FROM_PLACED.on(ops.load, ops.store, ops.copy_in)
def _fold(site: Site) -> None:
    if site["fold"] is not None and not site.kernel.target.bulk_copy:
        raise Violation(f"{site.kernel.target.name} has no bulk copies, and so no folded accesses")


@_FROM_PLACED.on(ops.slice_)
def _slice(site: Site) -> None:
    source, result = site.operands[0], site.result
    if source.shared and result.shared:
        if memory.is_scratch(memory.origin(site.op.operands[0])):
            raise Violation("only a ring's tile has parts in shared memory")
        window = site["offsets"], result.shape, types.bits_of(result.type)
        _expect_layout(result, "the result", standard_layouts.part_of(source.placement, *window))
    elif not source.shared:
        _expect_layout(result, "the result", source.placement.slice(site["offsets"], result.shape))


@_FROM_PLACED.on(ops.move)
def _move(site: Site) -> None:
    source, result = site.operands[0].placement, site.result.placement
    if source.space is result.space is Space.SHARED:
        raise Violation("cannot move from shared memory to shared memory; go through registers")
    if Space.TENSOR in (source.space, result.space):
        is_same = site.operands[0].as_loaded.layout == site.result.as_loaded.layout
        if not is_same or source.space is result.space:
            raise Violation("tensor memory is reached only from registers with the same digits")
    in_registers = source.space is result.space is Space.REGISTERS
    if in_registers and layout_tables.renaming(source, result, site.kernel.threads) is None:
        raise Violation(
            f'"{source}" and "{result}" give threads different elements; go through shared memory'
        )
    if site["offset"] is not None:
        _expect_shared(site.result, "a result with an offset")
        _check_allocated(site, site["offset"] + types.bytes_of(site.result.type))


@_ONLY[Level.BUFFERED].on(ops.dot_issue, ops.scaled_dot_issue)
def _in_tensor_memory(site: Site) -> None:
    if attributes.TENSOR_COLUMNS not in site.kernel.values:
        return
    for index, tile in enumerate((*site.operands, site.result)):
        is_zero = index == 2 and inspect.constant_of(site.op.operands[2]) == 0
        if not (tile.shared or tile.in_tensor_memory or is_zero):
            raise Violation(f"cannot use registers, unlike {tile}; tile.move it to tensor memory")


@_FROM_PLACED.on(ops.dot, ops.dot_issue, ops.scaled_dot, ops.scaled_dot_issue)
def _dot(site: Site) -> None:
    a, b, accumulator, *scales = (x.as_loaded for x in site.operands)
    _expect_registers(accumulator, "the accumulator")
    _expect_layout(site.result.as_loaded, "the result", accumulator.layout)
    instruction = _instruction(site)
    if instruction is None or instruction.asynchronous:
        _expect_shared(b, "b")
    if instruction is None:
        _expect_shared(a, "a")
        if scales or types.is_fp8(a.type):
            raise Violation(f'"{matrix.FMA}" takes only floats of 16 bits or more, and i8')
        return
    element, m, n, k = inspect.signature_of(site.op)
    warps, split = matrix.partition_of(accumulator.placement)
    if not instruction.fits(element, m, n, k, warps):
        warps = site.kernel.threads.warps
    if not (splits := instruction.splits(element, m, n, k, warps)):
        raise Violation(
            f"{instruction.name} does not fit {m}x{n}x{k} {element} on {warps} warps;"
            f' use "{matrix.FMA}"'
        )
    if not instruction.takes_formats(names := ops.formats_of(site.op)):
        raise Violation(f"{instruction.name} does not take {' with '.join(map(str, names))}")
    split = split if split in splits else splits[0]
    _expect_layout(accumulator, "the accumulator", instruction.accumulator(m, n, warps, split))
    if scales:
        layouts = instruction.scaled_operands(m, n, k, warps, split, names)
        roles = "a", "b", "a's scales", "b's scales"
        for operand, role, layout in zip((a, b, *scales), roles, layouts):
            _expect_layout(operand, role, layout or standard_layouts.swizzled(operand.shape, 1, 8))
        return
    if not instruction.asynchronous:
        pairs = [instruction.operands(m, n, k, warps, split, run) for run in instruction.runs(k)]
        pair = next((x for x in pairs if x[0] == a.placement), pairs[0])
        _expect_layout(a, "a", pair[0])
        _expect_layout(b, "b", pair[1])
        return
    for role, operand, along_k in (("a", a, 1), ("b", b, 0)):
        panels = standard_layouts.panels_of(operand.placement, instruction.bits)
        if not operand.shared:
            _expect_layout(operand, role, instruction.in_registers(m, k, warps // split))
        elif panels and instruction.bits != 16 and panels[0] != along_k:
            raise Violation(f"{instruction.name} cannot transpose {role}; its panels run along K")
        elif panels is None:
            raise Violation(
                f'{instruction.name} reads {role} in swizzled panels, not "{operand.layout}"'
            )


def _instruction(site: Site) -> matrix.MatrixInstruction | None:
    target = site.kernel.target
    names = [*(each.name for each in target.matrix), matrix.FMA]
    if site["instruction"] not in names:
        raise Violation(f"must name an instruction of {target.name}: {' or '.join(names)}")
    return target.instruction(site["instruction"])


@_FROM_PLACED.on(ops.load)
def _load(site: Site) -> None:
    if site.result.shared and site["route"] is None:
        raise Violation('a load into shared memory needs a route, "tma" or "threads"')
    if not site.result.shared and site["route"] is not None:
        raise Violation("only a load into shared memory has a route")


def _check_allocated(site: Site, end: int) -> None:
    kernel = site.kernel
    size = kernel.values.get(attributes.SHARED_BYTES, kernel.target.shared_bytes)
    if end > size:
        raise Violation(f"reaches byte {end} of shared memory, which has {size}")


# Placed alone.


@_ONLY[Level.PLACED].on(ops.for_, ops.if_)
def _carried(site: Site) -> None:
    for result in site.results:
        _expect_registers(result, "a carried or yielded tile")


# Buffered alone.

_BUFFERED = _ONLY[Level.BUFFERED]


@_BUFFERED.on(ops.load)
def _no_shared_load(site: Site) -> None:
    if site.result.shared:
        raise Violation("buffered IR fills shared memory with tile.copy_in")


@_BUFFERED.on(ops.store)
def _no_shared_store(site: Site) -> None:
    if site.operands[0].shared:
        raise Violation("buffered IR stores from shared memory with tile.copy_out")


@_BUFFERED.on(ops.fill)
def _fill(site: Site) -> None:
    _expect_registers(site.operands[2], "the tile")


@_BUFFERED.on(ops.copy_out)
def _copy_out(site: Site) -> None:
    _expect_shared(tile := site.operands[0], "the tile")
    if tile.shape[0] % (warps := site.kernel.threads.warps):
        raise Violation(f"{tile.shape[0]} rows do not divide into a slab for each of {warps} warps")


@_BUFFERED.on(ops.dot, ops.dot_issue, ops.scaled_dot, ops.scaled_dot_issue)
def _synchronicity(site: Site) -> None:
    instruction = _instruction(site)
    asynchronous = instruction is not None and instruction.asynchronous
    kinds = (
        (ops.scaled_dot, ops.scaled_dot_issue) if site.operands[3:] else (ops.dot, ops.dot_issue)
    )
    wanted = kinds[asynchronous]
    if site.name != wanted.name:
        timing = "asynchronous" if asynchronous else "synchronous"
        raise Violation(f"{site['instruction']} is {timing}; use {wanted.name}")


@_BUFFERED.on(ops.ring)
def _ring(site: Site) -> None:
    size = types.bytes_of(site["tile"])
    if (pitch := site["pitch"] or size) < size:
        raise Violation(f"slots of {size} bytes overlap at a pitch of {pitch}")
    if site["halves"] is not None:
        (axis, lines), shape, kernel = site["halves"], site["tile"].shape, site.kernel
        is_pair = kernel.target.paired_dots and kernel.values.get(attributes.CLUSTER) == 2
        divides = axis < len(shape) and lines and not (lines % 32 or shape[axis] % lines)
        if not (is_pair and divides and site["route"] == "tma"):
            raise Violation("halves need TMA, dots that span two blocks, and runs of 32 lines")
    if site["offset"] is not None:
        _check_allocated(site, site["offset"] + (site["depth"] - 1) * pitch + size)


@_BUFFERED.on(ops.ring, ops.move)
def _addressed(site: Site) -> None:
    kernel = site.kernel
    if attributes.SHARED_BYTES not in kernel.values:
        return
    if ops.ring.matches(site.op):
        needed = ["offset", "pitch", *["barriers"] * (Sync.MBARRIER in kernel.target.sync)]
    else:
        needed = ["offset"] * site.result.shared
    for name in needed:
        if site[name] is None:
            raise Violation(f"needs {name}, since its function has {attributes.SHARED_BYTES}")


@_BUFFERED.on(ops.in_role, ops.take_turn, ops.pass_turn, ops.copy_out, ops.copy_wait, ops.fence)
def _needs_hardware(site: Site) -> None:
    target = site.kernel.target
    if ops.in_role.matches(site.op):
        has, what = "load" in target.roles, "roles"
    elif site.op.name in (ops.take_turn.name, ops.pass_turn.name):
        has, what = Sync.NAMED_BARRIER in target.sync, "named barriers for ping-pong"
    else:
        has, what = target.bulk_copy is not None, "bulk copies"
    if not has:
        raise Violation(f"{target.name} has no {what}")


@_BUFFERED.on(ops.phase, ops.skew, ops.interleave)
def _needs_issue_order(site: Site) -> None:
    if Sync.PHASE not in site.kernel.target.sync:
        raise Violation(f"{site.kernel.target.name} orders its own instructions, and has no phases")


@_FROM_PLACED.on(ops.load, ops.ring)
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


@_BUFFERED.on(ops.set_registers)
def _set_registers(site: Site) -> None:
    if site["count"] > (most := site.kernel.target.thread_registers):
        raise Violation(f"a thread has up to {most} registers, not {site['count']}")
