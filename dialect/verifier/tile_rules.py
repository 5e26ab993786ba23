"""What the ops that make, rearrange and reduce tiles require of their shapes and layouts."""

import math

from tilewright.dialect import ops, types
from tilewright.dialect.analysis import memory, takes
from tilewright.dialect.layout import Axis, Space, layout_tables, standard_layouts
from tilewright.dialect.ops.definition import FROM_PLACED
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.verifier.forms import MAX_ELEMENTS, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rules,
    Site,
    check_allocated,
    check_axis,
    check_dims,
    expect,
    expect_layout,
    expect_like,
    expect_registers,
    expect_shared,
)

RULES = Rules()


@RULES.on(ops.iota)
def _iota(site: Site) -> None:
    expect(site.result, "the result", Sort.TILE, elements=["i32"])
    check_axis(site["axis"], len(site.result.shape))


@RULES.on(ops.broadcast)
def _broadcast(site: Site) -> None:
    source, result, dims = site.operands[0], site.result, site["dims"]
    expect(result, "the result", Sort.TILE)
    check_dims(dims, len(source.shape), len(result.shape))
    if list(dims) != sorted(dims):
        raise Violation(f"dims must increase, unlike {list(dims)}; transpose first")
    expect_like(source, "the source", [result.shape[dim] for dim in dims], result.element)


@RULES.on(ops.transpose)
def _transpose(site: Site) -> None:
    expect(source := site.operands[0], "the source", Sort.TILE)
    check_dims(site["dims"], len(source.shape), len(source.shape))


@RULES.on(ops.reshape)
def _reshape(site: Site) -> None:
    expect(source := site.operands[0], "the source", Sort.TILE)
    expect(site.result, "the result", Sort.TILE, elements=[source.element])
    before, after = math.prod(source.shape), math.prod(site.result.shape)
    if before != after:
        raise Violation(f"the source has {before} elements, but the result has {after}")


@RULES.on(ops.reflow)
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


@RULES.on(ops.reinterpret)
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


@RULES.on(ops.slice_)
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


@RULES.on(ops.take)
def _take(site: Site) -> None:
    (source, *indices), result, axis = site.operands, site.result, site["axis"]
    expect(source, "the source", Sort.TILE)
    expect(result, "the result", Sort.TILE)
    check_axis(axis, min(len(source.shape), len(result.shape)))
    shape = *source.shape[:axis], result.shape[axis], *source.shape[axis + 1 :]
    expect_like(result, "the result", shape, source.element)
    pattern = takes.Pattern.of(site.values)
    if len(indices) > 1 or (indices and pattern != takes.Pattern()):
        raise Violation("takes one tile of indices, or else start, step, repeat and flips")
    for tile in indices:
        expect_like(tile, "the indices", shape, "i32")
    reach = abs(pattern.start) + abs(pattern.step) * result.shape[axis]
    if pattern.repeat < 1 or pattern.flips < 0 or max(reach, *pattern) > 4 * MAX_ELEMENTS:
        raise Violation(f"{pattern} must repeat at least once, and stay near the tile")


@RULES.on(ops.reduce)
def _reduce(site: Site) -> None:
    source, axis = site.operands[0], site["axis"]
    expect(source, "the source", Sort.TILE, elements=["f32", "i32", "i64"])
    check_axis(axis, len(source.shape))


@RULES.on(ops.online_softmax)
def _online_softmax(site: Site) -> None:
    scores = site.operands[0]
    expect(scores, "scores", Sort.TILE, elements=["f32"])
    if len(scores.shape) != 2:
        raise Violation(f"scores must have two axes, unlike {scores}")
    for role, form in zip(ops.online_softmax.operands[1:], site.operands[1:]):
        expect_like(form, role, () if role == "scale" else scores.shape[:1], "f32")


@RULES.on(ops.shifted_exp2, ops.exponent)
def _shifted_exp2(site: Site) -> None:
    source, shift, scale = site.operands
    expect(source, "the source", Sort.TILE, elements=["f32"])
    expect_like(shift, "the shift", source.shape, "f32")
    expect_like(scale, "the scale", (), "f32")


@RULES.on(ops.move, ops.dot_wait)
def _same_tile(site: Site) -> None:
    expect(source := site.operands[0], "the operand", Sort.TILE)
    expect_like(site.result, "the result", source.shape, source.element)


# Layouts and hardware.


@RULES.at(FROM_PLACED, *ops.names_with(Trait.SAME_LAYOUT))
def _one_register_layout(site: Site) -> None:
    tiles = [form for form in site.operands + site.results if form.sort == Sort.TILE]
    for tile in tiles:
        expect_registers(tile, "each tile")
        expect_layout(tile, "each tile", tiles[0].layout)


@RULES.at(FROM_PLACED, ops.broadcast)
def _placed_broadcast(site: Site) -> None:
    expect_registers(site.operands[0], "the source")
    expect_registers(site.result, "the result")
    expect_layout(site.operands[0], "the source", site.result.placement.select(site["dims"]))


@RULES.at(FROM_PLACED, ops.reduce)
def _placed_reduce(site: Site) -> None:
    source, axis = site.operands[0], site["axis"]
    expect_registers(source, "the source")
    if any(digit.axis == Axis.WARP for digit in source.placement.dims[axis]):
        raise Violation(
            f'axis {axis} of "{source.layout}" is spread over warps; tile.move it first'
        )
    rest = [dim for dim in range(len(source.shape)) if dim != axis]
    expect_layout(site.result, "the result", source.placement.select(rest))


@RULES.at(FROM_PLACED, ops.transpose)
def _placed_transpose(site: Site) -> None:
    expect_layout(site.result, "the result", site.operands[0].placement.select(site["dims"]))


@RULES.at(FROM_PLACED, ops.reshape)
def _placed_reshape(site: Site) -> None:
    expect_layout(site.result, "the result", site.operands[0].placement.reshape(site.result.shape))


@RULES.at(FROM_PLACED, ops.reflow)
def _placed_reflow(site: Site) -> None:
    source = site.operands[0]
    expect_layout(source, "the source", standard_layouts.row_major(source.shape))
    expect_registers(site.result, "the result")


@RULES.at(FROM_PLACED, ops.take)
def _placed_take(site: Site) -> None:
    (source, *indices), result = site.operands, site.result
    expect_registers(result, "the result")
    for tile in indices:
        expect_layout(tile, "the indices", result.layout)
    rest = site["axis"], takes.pattern_of(site.op), site.kernel.threads
    if not source.shared and takes.origins(source.placement, result.placement, *rest) is None:
        raise Violation(
            f'may need elements from other warps of "{source.layout}"; tile.move it first'
        )


@RULES.at(FROM_PLACED, ops.reinterpret)
def _placed_reinterpret(site: Site) -> None:
    expect_registers(source := site.operands[0], "the source")
    expect_layout(site.result, "the result", source.placement.reinterpreted(site.result.shape))


@RULES.at(FROM_PLACED, ops.slice_)
def _placed_slice(site: Site) -> None:
    source, result = site.operands[0], site.result
    if source.shared and result.shared:
        if memory.is_scratch(memory.origin(site.op.operands[0])):
            raise Violation("only a ring's tile has parts in shared memory")
        window = site["offsets"], result.shape, types.bits_of(result.type)
        expect_layout(result, "the result", standard_layouts.part_of(source.placement, *window))
    elif not source.shared:
        expect_layout(result, "the result", source.placement.slice(site["offsets"], result.shape))


@RULES.at(FROM_PLACED, ops.join)
def _join(site: Site) -> None:
    result, axis = site.result, site["axis"]
    expect_registers(result, "the result")
    if not 0 <= axis < len(result.shape) or result.shape[axis] % 2:
        raise Violation(f"{result} has no halves along axis {axis}")
    shape = [size // 2 if dim == axis else size for dim, size in enumerate(result.shape)]
    for half in site.operands:
        expect_like(half, "each half", shape, result.element)
        expect_layout(half, "each half", result.placement.slice([0] * len(shape), shape))


@RULES.at(FROM_PLACED, ops.move)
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
        expect_shared(site.result, "a result with an offset")
        check_allocated(site, site["offset"] + types.bytes_of(site.result.type))
