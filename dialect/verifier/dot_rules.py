"""What dots, and matrices in MX formats, require of their shapes and types."""

from collections.abc import Sequence

from tilewright.dialect import formats, ops
from tilewright.dialect.verifier.forms import Form, Sort, Violation
from tilewright.dialect.verifier.site import Rules, Site, expect, expect_like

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
