"""What dots, and the ops that decode their operands, require of shapes, types and layouts."""

from collections.abc import Sequence

from tilewright.dialect import attributes, formats, inspect, ops, types
from tilewright.dialect.layout import standard_layouts
from tilewright.dialect.ops.definition import FROM_PLACED, Level
from tilewright.dialect.targets import matrix
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import (
    Rules,
    Site,
    expect,
    expect_layout,
    expect_like,
    expect_registers,
    expect_shared,
)

RULES = Rules()
_FACTORS = ("f16", "bf16", "f32", *formats.FP8, "i8")


@RULES.on(ops.dot, ops.dot_issue)
def _dot(site: Site) -> None:
    a, b, _ = site.operands
    (m, k), (_, n) = _matrix(a, "a", _FACTORS), _matrix(b, "b", _FACTORS)
    both_fp8 = a.element in formats.FP8 and b.element in formats.FP8
    if both_fp8 and (a.element in formats.OCP) != (b.element in formats.OCP):
        raise Violation(f"{a.element} and {b.element} are of different flavours, OCP and FNUZ")
    if site["precision"] is not None and a.element != "f32":
        raise Violation(f"only a dot of f32 operands has a precision, not one of {a.element}")
    expect_like(b, "b", (k, n), b.element if both_fp8 else a.element)
    expect_like(site.operands[2], "the accumulator", (m, n), "i32" if a.element == "i8" else "f32")


@RULES.on(ops.scaled_dot, ops.scaled_dot_issue)
def _scaled_dot(site: Site) -> None:
    a, b, _, *scales = site.operands
    count = sum(site[name] is not None for name in ("a_format", "b_format"))
    if not count:
        raise Violation("needs a_format, b_format or both; tile.dot multiplies plain tiles")
    if len(scales) != count:
        raise Violation(f"takes a tile of scales for each format: {count}, not {len(scales)}")
    (m, k), (n, other_k) = (
        _scaled(data, scales.pop(0), name, role)
        if (name := site[f"{role}_format"])
        else _matrix(data, f"{role}, which has no format,", ["f16", "bf16"])
        for role, data in (("a", a), ("b", b))
    )
    if k != other_k:
        raise Violation(f"a has {k} values in a row, but b has {other_k}")
    expect_like(site.operands[2], "the accumulator", (m, n), "f32")


@RULES.on(ops.dequantize)
def _dequantize(site: Site) -> None:
    data, scales = site.operands
    shape = _scaled(data, scales, site["format"], "the data")
    expect(site.result, "the result", Sort.TILE, elements=["f32", "bf16"])
    expect_like(site.result, "the result", shape, site.result.element)


def _matrix(tile: Form, role: str, elements: Sequence[str]) -> tuple[int, ...]:
    expect(tile, role, Sort.TILE, elements=elements)
    if len(tile.shape) != 2:
        raise Violation(f"{role} must have two axes, unlike {tile}")
    return tile.shape


def _scaled(data: Form, scales: Form, format: str, role: str) -> tuple[int, ...]:
    """The shape of the values that bytes and scales stand for."""
    rows, row_bytes = _matrix(data, role, ["i8"])
    block_bytes = formats.BLOCK * formats.SCALED[format].bits // 8
    blocks, rest = divmod(row_bytes, block_bytes)
    if rest:
        raise Violation(
            f"K must be a multiple of {formats.BLOCK}, which is {block_bytes} bytes of {format},"
            f" but {role} has rows of {row_bytes} bytes"
        )
    k = blocks * formats.BLOCK
    expect_like(scales, f"the scales of {role}", (rows, k // formats.block_of(format)), "i8")
    return rows, k


@RULES.on(ops.apply_scales)
def _apply_scales(site: Site) -> None:
    source, scales = site.operands
    expect(source, "the source", Sort.TILE, elements=["bf16"])
    expect_like(scales, "the scales", source.shape, "i8")
    if not 1 <= site["exponent"] <= 126:
        raise Violation(f"exponent must be from 1 to 126, not {site['exponent']}")


@RULES.on(ops.decode_pairs)
def _decode_pairs(site: Site) -> None:
    (codes, scales), form = site.operands, formats.MX.get(site["format"])
    if form is None or form.bits == 6:
        raise Violation(f"format must be an MX format of 4 or 8 bits, not {site['format']}")
    expect(codes, "the codes", Sort.TILE, elements=[f"i{2 * form.bits}"])
    expect_like(scales, "the scales", codes.shape, "i8")
    expect_like(site.result, "the result", codes.shape, "i32")


@RULES.on(ops.bit_field)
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


# Layouts and hardware.


@RULES.at([Level.BUFFERED], ops.dot_issue, ops.scaled_dot_issue)
def _in_tensor_memory(site: Site) -> None:
    if attributes.TENSOR_COLUMNS not in site.kernel.values:
        return
    for index, tile in enumerate((*site.operands, site.result)):
        is_zero = index == 2 and inspect.constant_of(site.op.operands[2]) == 0
        if not (tile.shared or tile.in_tensor_memory or is_zero):
            raise Violation(f"cannot use registers, unlike {tile}; tile.move it to tensor memory")


@RULES.at([Level.BUFFERED], ops.dot, ops.dot_issue, ops.scaled_dot, ops.scaled_dot_issue)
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


@RULES.at(FROM_PLACED, ops.dot, ops.dot_issue, ops.scaled_dot, ops.scaled_dot_issue)
def _placed_dot(site: Site) -> None:
    a, b, accumulator, *scales = (x.as_loaded for x in site.operands)
    expect_registers(accumulator, "the accumulator")
    expect_layout(site.result.as_loaded, "the result", accumulator.layout)
    instruction = _instruction(site)
    if instruction is None or instruction.asynchronous:
        expect_shared(b, "b")
    if instruction is None:
        expect_shared(a, "a")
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
    holds_a = instruction.asynchronous and types.is_in_registers(site.op.operands[0].type)
    if holds_a and matrix.has_paired_rows(accumulator.placement):
        instruction = instruction.with_paired_rows()
    expect_layout(accumulator, "the accumulator", instruction.accumulator(m, n, warps, split))
    if scales:
        layouts = instruction.scaled_operands(m, n, k, warps, split, names)
        roles = "a", "b", "a's scales", "b's scales"
        for operand, role, layout in zip((a, b, *scales), roles, layouts):
            expect_layout(operand, role, layout or standard_layouts.swizzled(operand.shape, 1, 8))
        return
    if not instruction.asynchronous:
        pairs = [instruction.operands(m, n, k, warps, split, run) for run in instruction.runs(k)]
        pair = next((x for x in pairs if x[0] == a.placement), pairs[0])
        expect_layout(a, "a", pair[0])
        expect_layout(b, "b", pair[1])
        return
    for role, operand, along_k in (("a", a, 1), ("b", b, 0)):
        panels = standard_layouts.panels_of(operand.placement, instruction.bits)
        if not operand.shared:
            expect_layout(operand, role, instruction.in_registers(m, k, warps // split))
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
