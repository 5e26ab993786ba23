"""What each op requires of its shapes, types and position, at whatever level."""

import math
from collections.abc import Sequence

from mlir import ir

from tilewright.dialect import attributes, formats, inspect, ops, printing, types
from tilewright.dialect.analysis import exits
from tilewright.dialect.analysis.takes import Pattern
from tilewright.dialect.ops.definition import Effect
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.verifier import dot_rules
from tilewright.dialect.verifier.forms import MAX_ELEMENTS, MAX_INDEX, Form, Sort, Violation
from tilewright.dialect.verifier.site import Rules, Site, expect, expect_index, expect_like

_RULES = Rules()
_ROUND_TO_NEAREST_EVEN = 0


def check(site: Site) -> None:
    for result in site.results:
        if result.sort == Sort.VIEW:
            raise Violation("a view is a kernel's argument, and is never selected or carried")
        if result.sort == Sort.RING and site.name != ops.ring.name:
            raise Violation("a ring comes from tile.ring, and is never selected or carried")
    _RULES.apply(site)
    dot_rules.RULES.apply(site)
    _check_results(site)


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


# Upstream ops, whose types MLIR has already matched.


@_RULES.on("builtin.module", "func.func")
def _container(site: Site) -> None:
    raise Violation("may not be nested in a kernel")


@_RULES.on("arith.constant")
def _constant(site: Site) -> None:
    value = site.op.attributes["value"]
    if site.result.sort == Sort.TILE:
        if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
            raise Violation("a constant tile has one value throughout; load others from a view")
    elif not isinstance(value, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr):
        raise Violation(f"a constant scalar is a number, not {value}")


@_RULES.on(*ops.names_with(Trait.ELEMENTWISE))
def _elementwise(site: Site) -> None:
    result = site.result
    for number, operand in enumerate(site.operands):
        chooses_whole = site.name == "arith.select" and number == 0 and operand.sort == Sort.SCALAR
        if not chooses_whole and (operand.sort, operand.shape) != (result.sort, result.shape):
            raise Violation(f"operand {number} is {operand}, but the result is {result}")


@_RULES.on(*ops.names_with(Trait.ELEMENTWISE) - {"arith.select", "arith.bitcast", "arith.extf"})
def _no_fp8_arithmetic(site: Site) -> None:
    narrows = site.name == "arith.truncf" and site.operands[0].element == "f32"
    for form in site.operands + site.results:
        if form.element in formats.FP8 and not narrows:
            raise Violation(
                f"{form.element} is only for storage and dots; widen it with arith.extf,"
                " and make it with arith.truncf from f32"
            )


@_RULES.on("arith.truncf")
def _rounding(site: Site) -> None:
    entries = site.op.attributes
    if "roundingmode" in entries and entries["roundingmode"].value != _ROUND_TO_NEAREST_EVEN:
        raise Violation("the only rounding mode is to_nearest_even")


@_RULES.on(ops.for_)
def _loop(site: Site) -> None:
    expect_index(site.operands[0], "a loop's counter")
    if "unsignedCmp" in site.op.attributes:
        raise Violation("a loop's counter is signed; remove 'unsigned'")
    step = inspect.constant_of(site.op.operands[2])
    if step is not None and step <= 0:
        raise Violation(f"the step must be positive, not {step}; count upwards and subtract")


# The grid.


@_RULES.on(ops.cluster, ops.cluster_sum, ops.stand_by)
def _cluster(site: Site) -> None:
    if attributes.CLUSTER not in inspect.function_of(site.op).attributes:
        raise Violation(f"the function needs the attribute {attributes.CLUSTER}")
    for result in () if site.operands else site.results:
        expect_index(result, "each result")


@_RULES.on(ops.cluster_sum)
def _cluster_sum(site: Site) -> None:
    if site.result.sort != Sort.TILE or site.result.element not in ("f32", "i32"):
        raise Violation(f"the result must be a tile of f32 or i32, not {site.result}")
    expect_like(site.operands[0], "the part", site.result.shape, site.result.element)


@_RULES.on(ops.program_id, ops.worker)
def _grid(site: Site) -> None:
    seen = site.kernel.grid_ops
    if ops.program_id.name in seen or (seen and site.name == ops.program_id.name):
        raise Violation(f"the kernel already has a {seen[0]}; use that op's results")
    seen.append(site.name)
    for result in site.results:
        expect_index(result, "each result")


@_RULES.on(ops.program_id)
def _program_id(site: Site) -> None:
    if not site.top_level:
        raise Violation("must be outside any loop or branch")
    if not site.operands or len(site.operands) != len(site.results):
        raise Violation(
            "takes one or more extents and gives a coordinate for each, not"
            f" {len(site.results)} for {len(site.operands)}"
        )
    for extent in site.operands:
        expect_index(extent, "each extent")
    known = [inspect.constant_of(extent) for extent in site.op.operands]
    if (count := math.prod(max(x, 0) for x in known if x is not None)) > MAX_INDEX:
        raise Violation(
            f"a grid has under 2^31 programs, but its constant extents make {count};"
            " give each program more work"
        )


@_RULES.on(ops.program_id)
def _extents(site: Site) -> None:
    """What they come from runs once more than the programs do, so it may have no effect."""
    pending, visited = list(site.op.operands), set()
    while pending:
        op = inspect.producer(pending.pop())
        if op is None or op in visited:
            continue
        for part in (op, *inspect.walk(op)):
            visited.add(part)
            if any(types.is_tile(value.type) for value in (*part.operands, *part.results)):
                raise Violation(f"extents come from scalars alone, but {part.name} uses a tile")
            if ops.effect_of(part) is Effect.WRITE:
                raise Violation(
                    f"extents come from a loop or branch that has a {part.name};"
                    " give the store a branch of its own"
                )
            pending.extend(part.operands)


@_RULES.on(ops.dim)
def _dim(site: Site) -> None:
    expect(view := site.operands[0], "the operand", Sort.VIEW)
    _check_axis(site["axis"], len(view.sizes))


@_RULES.on(ops.assume)
def _assume(site: Site) -> None:
    expect_like(site.operands[0], "the condition", (), "i1")


@_RULES.on(ops.stop)
def _stop(site: Site) -> None:
    expect_like(site.operands[0], "the condition", (), "i1")
    loop = inspect.Op(site.op.parent)
    if not ops.is_loop(loop) or exits.stop_of(loop) != site.op:
        raise Violation(
            "a loop has at most one, directly in its body; yield the condition to there"
        )


@_RULES.on(ops.print_)
def _print(site: Site) -> None:
    if len(site.operands) > 1:
        raise Violation(f"takes at most one value, not {len(site.operands)}; use an op for each")
    for value in site.operands:
        expect(value, "the value", Sort.SCALAR, Sort.TILE)
        if not printing.is_style(site["style"] or "", types.is_float(value.type)):
            raise Violation(f'the style "{site["style"]}" must be {printing.STYLE_RULE}')


# Memory.


@_RULES.on(ops.load)
def _load(site: Site) -> None:
    _check_window(site.result, site.operands, site)


@_RULES.on(ops.store, ops.copy_out)
def _store(site: Site) -> None:
    if site["adds"] is not None:
        _atomic(site)
        if not site.operands[0].shared:
            raise Violation("only a tile in shared memory is stored with adds; use atomic_add")
    _check_window(site.operands[0], site.operands[1:], site)


@_RULES.on(ops.gather)
def _gather(site: Site) -> None:
    _check_indexed(site.result, site.operands)


@_RULES.on(*ops.names_with(Trait.INDEXED) & ops.names_with(Trait.WRITES))
def _scatter(site: Site) -> None:
    _check_indexed(site.operands[0], site.operands[ops.TABLE[site.name].operands.index("view") :])


@_RULES.on(*ops.names_with(Trait.ATOMIC))
def _atomic(site: Site) -> None:
    tile, kind = site.operands[0], site["kind"] or "add"
    floats = {"add": ["f32", "f16", "bf16"], "umax": [], "umin": []}.get(kind, ["f32"])
    expect(tile, "the tile", Sort.TILE, elements=["i32", "i64", *floats])
    if site.results:
        expect_like(site.operands[1], "what is compared", tile.shape, tile.element)


def _check_window(tile: Form, address: Sequence[Form], site: Site) -> None:
    (view, *offsets), dims = address, site["dims"]
    if site["clipped"] is not None:
        is_vector_store = len(dims) == 1 and ops.store.matches(site.op)
        if not (len(dims) == 2 or is_vector_store) or ops.GATHERED in dims or not offsets:
            raise Violation("clipped needs a matrix, a last operand, and no row gather")
        _check_axis(site["clipped"], len(dims))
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
    _check_dims(along, len(tile.shape) - len(gathered), len(view.sizes))
    if (fold := site["fold"]) is not None:
        if len(dims) != 2 or gathered or site["clipped"] is not None or len(fold) != 3:
            raise Violation("fold is [lines, axis, step], for a matrix with no other special rows")
        lines, axis, step = fold
        _check_axis(axis, len(view.sizes))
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


def _check_axis(axis: int, rank: int) -> None:
    if not 0 <= axis < rank:
        raise Violation(f"axis must be from 0 to {rank - 1}, not {axis}")


def _check_dims(dims: Sequence[int], count: int, rank: int) -> None:
    if len(dims) != count or len(set(dims)) != count or not all(0 <= dim < rank for dim in dims):
        raise Violation(
            f"dims must name {count} different axes from 0 to {rank - 1}, not {list(dims)}"
        )


# Tiles.


@_RULES.on(ops.iota)
def _iota(site: Site) -> None:
    expect(site.result, "the result", Sort.TILE, elements=["i32"])
    _check_axis(site["axis"], len(site.result.shape))


@_RULES.on(ops.broadcast)
def _broadcast(site: Site) -> None:
    source, result, dims = site.operands[0], site.result, site["dims"]
    expect(result, "the result", Sort.TILE)
    _check_dims(dims, len(source.shape), len(result.shape))
    if list(dims) != sorted(dims):
        raise Violation(f"dims must increase, unlike {list(dims)}; transpose first")
    expect_like(source, "the source", [result.shape[dim] for dim in dims], result.element)


@_RULES.on(ops.transpose)
def _transpose(site: Site) -> None:
    expect(source := site.operands[0], "the source", Sort.TILE)
    _check_dims(site["dims"], len(source.shape), len(source.shape))


@_RULES.on(ops.reshape)
def _reshape(site: Site) -> None:
    expect(source := site.operands[0], "the source", Sort.TILE)
    expect(site.result, "the result", Sort.TILE, elements=[source.element])
    before, after = math.prod(source.shape), math.prod(site.result.shape)
    if before != after:
        raise Violation(f"the source has {before} elements, but the result has {after}")


@_RULES.on(ops.reflow)
def _reflow(site: Site) -> None:
    expect(source := site.operands[0], "the source", Sort.TILE)
    expect(site.result, "the result", Sort.TILE, elements=[source.element])
    for name, tile in (("before", source), ("after", site.result)):
        sizes = site[name]
        if len(sizes) != len(tile.shape) or not all(0 < a <= b for a, b in zip(sizes, tile.shape)):
            raise Violation(f"{name} is {list(sizes)}, which is no part of {tile}")
    before, after = math.prod(site["before"]), math.prod(site["after"])
    if before != after:
        raise Violation(f"before has {before} elements, but after has {after}")


@_RULES.on(ops.reinterpret)
def _reinterpret(site: Site) -> None:
    source, result = site.operands[0], site.result
    for role, tile in (("the source", source), ("the result", result)):
        expect(tile, role, Sort.TILE, elements=[name for name in types.DTYPES if name != "i1"])
    if types.bits_of(source.type) == types.bits_of(result.type):
        raise Violation(f"{source.element} is as wide as {result.element}; use arith.bitcast")
    before, after = types.bytes_of(source.type), types.bytes_of(result.type)
    if source.shape[:-1] != result.shape[:-1] or before != after:
        raise Violation(
            f"only the last axis changes, and it keeps its bytes; {source} cannot become {result}"
        )


@_RULES.on(ops.slice_)
def _slice(site: Site) -> None:
    source, result, offsets = site.operands[0], site.result, site["offsets"]
    expect(source, "the source", Sort.TILE)
    expect(result, "the result", Sort.TILE, elements=[source.element])
    if not len(offsets) == len(result.shape) == len(source.shape):
        raise Violation(
            f"the offsets and the result need {len(source.shape)} axes, as {source} has"
        )
    for axis, (start, size, whole) in enumerate(zip(offsets, result.shape, source.shape)):
        if start < 0 or start + size > whole:
            raise Violation(f"[{start}, {start + size}) leaves axis {axis}, of length {whole}")


@_RULES.on(ops.take)
def _take(site: Site) -> None:
    (source, *indices), result, axis = site.operands, site.result, site["axis"]
    expect(source, "the source", Sort.TILE)
    expect(result, "the result", Sort.TILE)
    _check_axis(axis, min(len(source.shape), len(result.shape)))
    shape = *source.shape[:axis], result.shape[axis], *source.shape[axis + 1 :]
    expect_like(result, "the result", shape, source.element)
    pattern = Pattern.of(site.values)
    if len(indices) > 1 or (indices and pattern != Pattern()):
        raise Violation("takes one tile of indices, or else start, step, repeat and flips")
    for tile in indices:
        expect_like(tile, "the indices", shape, "i32")
    reach = abs(pattern.start) + abs(pattern.step) * result.shape[axis]
    if pattern.repeat < 1 or pattern.flips < 0 or max(reach, *pattern) > 4 * MAX_ELEMENTS:
        raise Violation(f"{pattern} must repeat at least once, and stay near the tile")


@_RULES.on(ops.reduce)
def _reduce(site: Site) -> None:
    source, axis = site.operands[0], site["axis"]
    expect(source, "the source", Sort.TILE, elements=["f32", "i32", "i64"])
    _check_axis(axis, len(source.shape))


@_RULES.on(ops.online_softmax)
def _online_softmax(site: Site) -> None:
    scores = site.operands[0]
    expect(scores, "scores", Sort.TILE, elements=["f32"])
    if len(scores.shape) != 2:
        raise Violation(f"scores must have two axes, unlike {scores}")
    for role, form in zip(ops.online_softmax.operands[1:], site.operands[1:]):
        expect_like(form, role, () if role == "scale" else scores.shape[:1], "f32")


@_RULES.on(ops.shifted_exp2, ops.exponent)
def _shifted_exp2(site: Site) -> None:
    source, shift, scale = site.operands
    expect(source, "the source", Sort.TILE, elements=["f32"])
    expect_like(shift, "the shift", source.shape, "f32")
    expect_like(scale, "the scale", (), "f32")


@_RULES.on(ops.apply_scales)
def _apply_scales(site: Site) -> None:
    source, scales = site.operands
    expect(source, "the source", Sort.TILE, elements=["bf16"])
    expect_like(scales, "the scales", source.shape, "i8")
    if not 1 <= site["exponent"] <= 126:
        raise Violation(f"exponent must be from 1 to 126, not {site['exponent']}")


@_RULES.on(ops.decode_pairs)
def _decode_pairs(site: Site) -> None:
    (codes, scales), form = site.operands, formats.MX.get(site["format"])
    if form is None or form.bits == 6:
        raise Violation(f"format must be an MX format of 4 or 8 bits, not {site['format']}")
    expect(codes, "the codes", Sort.TILE, elements=[f"i{2 * form.bits}"])
    expect_like(scales, "the scales", codes.shape, "i8")
    expect_like(site.result, "the result", codes.shape, "i32")


@_RULES.on(ops.bit_field)
def _bit_field(site: Site) -> None:
    words, shifts = site.operands
    expect(words, "the words", Sort.TILE, elements=["i8", "i16", "i32"])
    expect_like(shifts, "the shifts", words.shape, "i32")
    expect(site.result, "the result", Sort.TILE, elements=["f16", "bf16", "f32"])
    expect_like(site.result, "the result", words.shape, site.result.element)
    if not 0 < site["mask"] < 256:
        raise Violation(f"mask must be from 1 to 255, not {site['mask']}")
    if not 0 <= site["base"] < (limit := 1 << (31 if site.result.element == "f32" else 15)):
        raise Violation(f"base must be from 0 to {limit - 1}, not {site['base']}")


@_RULES.on(ops.move, ops.dot_wait)
def _same_tile(site: Site) -> None:
    expect(source := site.operands[0], "the operand", Sort.TILE)
    expect_like(site.result, "the result", source.shape, source.element)


# Rings, dots in flight and roles.


@_RULES.on(ops.ring)
def _ring(site: Site) -> None:
    if not site.top_level:
        raise Violation("must be outside any loop or branch")
    if site.result.sort != Sort.RING:
        raise Violation(f"the result must be !tile.slots, not {site.result}")
    if not (tile := site.kernel.forms[site["tile"]]).shared:
        raise Violation(f"a slot holds a tile with a shared layout, not {tile}")


@_RULES.on(ops.acquire, ops.copy_in, ops.multicast, ops.fill, ops.publish, ops.await_, ops.release)
def _slot(site: Site) -> None:
    expect(site.operands[0], "the first operand", Sort.RING)
    expect_index(site.operands[1], "the sequence number")


@_RULES.on(ops.copy_in)
def _copy_in(site: Site) -> None:
    _check_window(_slot_tile(site), site.operands[2:], site)


@_RULES.on(ops.multicast)
def _multicast(site: Site) -> None:
    ring, block = site.op.operands[0].owner, inspect.children(site.op.block)
    if str(site.op.operands[2].type) != "i1":
        raise Violation(f"is_same must be i1, not {site.operands[2]}")
    if attributes.get(inspect.function_of(site.op), attributes.CLUSTER) != 2:
        raise Violation(f"the function needs {attributes.CLUSTER} = 2")
    if attributes.get(ring, "route") != "tma" or "invitations" not in ring.attributes:
        raise Violation("the ring needs the route tma, and invitations")
    if attributes.get(ring, "depth") > 32:
        raise Violation("the ring may have at most 32 slots")
    copy = block[block.index(site.op) + 1]
    if not ops.copy_in.matches(copy) or list(copy.operands)[:2] != list(site.op.operands)[:2]:
        raise Violation("a copy_in of the same ring and sequence number must follow at once")


@_RULES.on(ops.copy_in, ops.fill)
def _filled_by_its_route(site: Site) -> None:
    route = site.op.operands[0].owner.attributes["route"].value
    if ops.fill.matches(site.op) != (route == "registers"):
        raise Violation(f'cannot fill a ring whose route is "{route}"')


@_RULES.on(ops.fill)
def _fill(site: Site) -> None:
    tile = _slot_tile(site)
    expect_like(site.operands[2], "the tile", tile.shape, tile.element)


@_RULES.on(ops.await_)
def _await(site: Site) -> None:
    if site.result != (tile := _slot_tile(site)):
        raise Violation(f"the ring holds {tile}, not {site.result}")


def _slot_tile(site: Site) -> Form:
    # Only `tile.ring` makes a value of the ring's type, and it has been verified by now.
    return site.kernel.forms[site.op.operands[0].owner.attributes["tile"].value]


@_RULES.on(ops.dot_issue, ops.scaled_dot_issue)
def _dot_issue(site: Site) -> None:
    for use in site.op.result.uses:
        user = use.owner.operation.name
        chained = user in ops.ISSUES and use.operand_number == 2
        if not chained and user not in (ops.dot_wait.name, ops.for_.name, ops.yield_.name):
            raise Violation(f"{user} uses the result while it is in flight; tile.dot_wait first")


@_RULES.on(ops.hold)
def _hold(site: Site) -> None:
    expect(site.operands[0], "the operand", Sort.TILE)


@_RULES.on(ops.in_role)
def _in_role(site: Site) -> None:
    for user in inspect.users(site.op.result):
        if user.name != "scf.if" or any(inspect.ancestors(user)):
            raise Violation("may only be the condition of an scf.if outside any loop or branch")
