"""DeepSeek's scaling: a scale for each 128 of a row of `a`, and for each 128 x 128 of `b`."""

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.dialect.targets import Target
from tilewright.errors import LaunchError
from tilewright.ops.operands import array_of
from tilewright.runtime.arrays import Array, describe
from tilewright.runtime.elements import WIDTHS, is_number
from tilewright.runtime.specialise import parameter_for

SIDE = 128
_STEP_TIMES = {256: 1.75, 128: 1.0, 64: 0.7}  # with `wgmma`, by a tile's width


def _shapes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the scales for (..., M, K) and (..., K, N) arrays."""
    blocks = [tw.cdiv(x, SIDE) for x in b[-2:]]
    return (*a[:-1], blocks[0]), (*b[:-2], *blocks)


def are_given(a_scale: Any, b_scale: Any, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether either has a shape that only this scaling explains."""
    first, second = (
        () if x is None or is_number(x) else describe(x, name, lift_scalar=True).shape
        for x, name in ((a_scale, "a_scale"), (b_scale, "b_scale"))
    )
    rows, blocks = (x[-2:] for x in _shapes(a, b))
    is_by_column = blocks in ((1, 1), (1, b[-1]))
    return (first[-2:] == rows and rows[1] != 1) or (second[-2:] == blocks and not is_by_column)


def checked(
    a_scale: Any, b_scale: Any, a: tuple[int, ...], b: tuple[int, ...]
) -> tuple[Array, ...]:
    names, wanted = ("a_scale", "b_scale"), _shapes(a, b)
    scales = [
        None if x is None or is_number(x) else array_of(x, name, ["f32"])
        for x, name in zip((a_scale, b_scale), names)
    ]
    for name, scale, shape in zip(names, scales, wanted):
        if scale is None or scale.shape != shape:
            found = f"has shape {scale.shape}" if scale else "is no array"
            raise LaunchError(
                f"scales for blocks of {SIDE} are a_scale {wanted[0]} and b_scale {wanted[1]}, "
                f"with K before N, but {name} {found}"
            )
    return tuple(x for x in scales if x)


def multiply_add(
    a: Any, parts: Any, row_scales: Any, block_scales: Any, accs: Any, precision: str = "exact"
) -> list[Any]:
    """In a kernel: one step along K, for each part of `b` with its scale and its accumulator."""
    return [
        tw.fma(tw.dot(a, b, precision=precision).astype(tw.f32), (row_scales * scale)[:, None], acc)
        for b, scale, acc in zip(parts, block_scales, accs)
    ]


def tiles_for(
    target: Target | None,
    operands: Sequence[Array],
    rows: int,
    columns: int,
    count: int,
    gathers: bool = False,
) -> dict[str, int]:
    """For `count` results of this size. A step's product has an accumulator of its own, so a wide
    tile is in parts that use it in turn. That leaves no registers for threads to load operands."""
    height, width = min(max(1 << max(rows - 1, 0).bit_length(), 16), SIDE), SIDE
    are_copied = all(
        WIDTHS[x.element] == 1 and parameter_for("x", x, None, True).aligned for x in operands
    )
    if target and target.asynchronous_mma and not target.tensor_columns and are_copied:

        def time(width: int) -> float:
            tiles = count * tw.cdiv(rows, height) * tw.cdiv(columns, width)
            return tw.cdiv(tiles, target.multiprocessors) * _STEP_TIMES[width]

        width = min((x for x in _STEP_TIMES if x <= SIDE or height == SIDE), key=time)
    elif target and not target.converts_fp8:  # each warp decodes a whole step in its registers
        width = SIDE // (2 if target.ldmatrix and not gathers else 4)
        height = min(height, width)
    elif target and target.ldmatrix and not target.asynchronous_mma:  # it has only four warps
        height = min(height, SIDE // 2)
    return {"BM": height, "BN": width, "BK": SIDE, "parts": tw.cdiv(width, SIDE)}
