"""Joins the results of attention over disjoint sets of keys."""

import dataclasses
import functools
import math
from typing import Any

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops.operands import array_of
from tilewright.ops.results import result_for
from tilewright.ops.views import reshaped, with_unit_axis
from tilewright.runtime.arrays import Array, describe, empty
from tilewright.runtime.elements import FLOATS, WIDTHS

_MANY_ROWS = 8, 128  # the rows and columns that a program merges at a time
_ONE_ROW = 1, 64
_PARTS = 8  # of one row, which are read side by side


def merge_tile(elements: int, most: int) -> tuple[int, int]:
    """A row at a time is quickest for many parts, but takes more instructions in all."""
    return _ONE_ROW if elements <= most else _MANY_ROWS


def merged(runs: Any, rows: int, width: int) -> tuple[Any, Any]:
    """In a kernel: some rows' output and LSE, from those of their parts.

    A run is a count of parts, and a function from a part's number to its output, LSE and mass. A
    mass differs from 1 only where the LSE is huge. For one row, that gets a tile of numbers.
    """
    height, step = (_PARTS, _PARTS) if rows == 1 else (rows, 1)
    top = tw.full((height,), -math.inf, tw.f32)
    total, acc = tw.zeros((height,), tw.f32), tw.zeros((height, width), tw.f32)
    for count, part in runs:
        for first in range(0, count, step):
            n = first + tw.arange(height) if rows == 1 else first
            values, log_sum, mass = part(tw.where(n >= count, -1, n) if rows == 1 else n)
            log_sum = tw.where(n < count, log_sum, -math.inf)
            new_top = max(top, log_sum)
            rescale, weight = _weights(top, new_top), _weights(log_sum, new_top) * mass
            # A part that saw no key counts for nothing, whatever its output holds.
            values = tw.where(weight[:, None] == 0, 0.0, values * weight[:, None])
            top, total, acc = new_top, total * rescale + weight, acc * rescale[:, None] + values
    if rows == 1:
        weight, top = _weights(top, tw.max(top)), tw.max(top)
        total, acc = tw.sum(total * weight), tw.sum(acc * weight[:, None], axis=0)
    factor = tw.where(total == 0, 0.0, 1 / total)
    return acc * (factor if rows == 1 else factor[:, None]), top + tw.log(total)


def _weights(log_sums: Any, top: Any) -> Any:
    return tw.exp(log_sums - tw.where(top == -math.inf, 0.0, top))


def numbers(first: Any, rows: int) -> Any:
    """Of the rows that are merged together. A lone one is a scalar."""
    return first if rows == 1 else first + tw.arange(rows)


@tw.kernel
def merge_parts(stacks: Any, out: Any, lse: Any, *, TILE: tuple[int, int] = _MANY_ROWS) -> None:
    """Each stack is a pair: outputs (parts, B, S, H, D), and their LSEs (parts, B, H, S).

    The LSEs may have one more axis, along which each is followed by its mass.
    """
    (batch, queries, heads, size), (ROWS, WIDTH) = out.shape, TILE
    panel, block, b = tw.grid(max(tw.cdiv(size, WIDTH), 1), tw.cdiv(queries * heads, ROWS), batch)
    i, h = divmod(numbers(block * ROWS, ROWS), heads)
    d = panel * WIDTH

    def part(outputs: Any, lses: Any, n: Any) -> tuple[Any, ...]:
        terms = (lses[n, b, h, i], 1.0) if lses.ndim == 4 else (lses[n, b, h, i, x] for x in (0, 1))
        return outputs[n, b, i, h, d : d + WIDTH], *terms

    values, log_sum = merged(
        [(x.shape[0], functools.partial(part, x, y)) for x, y in stacks], *TILE
    )
    out[b, i, h, d : d + WIDTH] = values
    if lse is not None and panel == 0:
        lse[b, h, i] = log_sum


@tw.kernel
def part_gradients(
    dpart: Any, dpart_lse: Any, given: Any, dlse: Any, *, ROWS: int = 8, WIDTH: int = 128
) -> None:
    """Outputs are (B, S, H, D), and LSEs (B, H, S)."""
    part, part_lse, out, lse, dout = given
    batch, queries, heads, size = out.shape
    block, b = tw.grid(tw.cdiv(queries * heads, ROWS), batch)
    i, h = divmod(block * ROWS + tw.arange(ROWS), heads)

    log_sum = part_lse[b, h, i]
    weight = tw.where(log_sum == -math.inf, 0.0, tw.exp(log_sum - lse[b, h, i]))
    slope = tw.zeros((ROWS,), tw.f32) if dlse is None else dlse[b, h, i]
    for d in range(0, size, WIDTH):
        arriving = float(dout[b, i, h, d : d + WIDTH])
        excess = float(part[b, i, h, d : d + WIDTH]) - float(out[b, i, h, d : d + WIDTH])
        slope += tw.sum(arriving * excess, axis=1)
        dpart[b, i, h, d : d + WIDTH] = arriving * weight[:, None]
    dpart_lse[b, h, i] = tw.where(weight == 0, 0.0, weight * slope)


def merge_attention(outputs: Any, lses: Any, *, out: Any = None) -> tuple[Any, Any]:
    """The output and LSE of attention over all keys, from those over disjoint parts of them.

    Each argument is a sequence of arrays, or one array with the parts along its first axis. A part
    is (B, S, H, D) with an LSE of (B, H, S), or (total, H, D) with one of (H, total).
    """
    values, sums = _stacks(outputs, "outputs", FLOATS), _stacks(lses, "lses", ["f32"])
    counts = [sum(x.shape[0] for x in stacks) for stacks in (values, sums)]
    if counts[0] != counts[1] or not counts[0]:
        raise LaunchError(
            f"merge_attention got {counts[0]} outputs and {counts[1]} lses; "
            "it needs as many of each, and at least one"
        )
    shape, lse_shape = values[0].shape[1:], sums[0].shape[1:]
    if len(shape) not in (3, 4) or lse_shape != (*shape[:-3], shape[-2], shape[-3]):
        raise LaunchError(
            f"merge_attention got outputs of {shape} and lses of {lse_shape}, but they must be "
            "(B, S, H, D) and (B, H, S), or (total, H, D) and (H, total)"
        )
    if len(values) != len(sums):
        values, sums = _unstacked(values), _unstacked(sums)

    result = result_for(out, values[0], shape, values[0].element, (*values, *sums))
    out = result.written
    lse = empty(values[0], lse_shape, "f32")
    if 0 not in lse_shape:
        if len(shape) == 3:
            values, sums = ([with_unit_axis(x, 1) for x in each] for each in (values, sums))
        batched = with_unit_axis(describe(out), 0) if len(shape) == 3 else out
        merge_parts(tuple(zip(values, sums)), batched, reshaped(lse, *sums[0].shape[1:]))
    return result.delivered(), lse


def merge_attention_backward(
    part: Any, part_lse: Any, out: Any, lse: Any, dout: Any, dlse: Any = None
) -> tuple[Any, Any]:
    """The gradients of one part's output and LSE, from those of the merged ones."""
    fresh = empty(part, part.shape, describe(part).element), empty(part, part_lse.shape, "f32")

    def batched(x: Any) -> Array | None:
        array = None if x is None else describe(x)
        return with_unit_axis(array, 0) if array and len(part.shape) == 3 else array

    if 0 not in part_lse.shape:
        given = tuple(map(batched, (part, part_lse, out, lse, dout)))
        part_gradients(*map(batched, fresh), given, batched(dlse))
    return fresh


def _stacks(given: Any, name: str, elements: Any) -> list[Array]:
    """Arrays that have parts along their first axis."""
    if not isinstance(given, list | tuple):
        return [array_of(given, name, elements)]
    parts = [array_of(x, f"{name}[{i}]", elements) for i, x in enumerate(given)]
    for i, part in enumerate(parts):
        if (part.shape, part.element) != (parts[0].shape, parts[0].element):
            raise LaunchError(
                f"{name}[{i}] is {part.element} {part.shape}, but {name}[0] is "
                f"{parts[0].element} {parts[0].shape}; all parts must have one type and shape"
            )
    return [with_unit_axis(x, 0) for x in parts]


def _unstacked(stacks: list[Array]) -> list[Array]:
    return [
        dataclasses.replace(
            x, address=x.address + i * x.strides[0] * WIDTHS[x.element], shape=(1, *x.shape[1:])
        )
        for x in stacks
        for i in range(x.shape[0])
    ]
