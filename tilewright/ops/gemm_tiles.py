"""Chooses a plain product's tile, and how to split K, by a model of its time."""

import functools
import math

import tilewright as tw
from tilewright.dialect.formats import FP8
from tilewright.ops.tiling import BEFORE_HOPPER, LEAST_SPLIT, MULTIPROCESSORS
from tilewright.runtime.elements import WIDTHS
from tilewright.runtime.host import worker_count

# Tiles, with the share of a multiprocessor's peak that they can reach.
_USUAL = {(128, 256): 1.0, (128, 128): 0.8, (64, 128): 0.5}
# Timed on a large product. Widths that are not a multiple of 64 reach under 0.8.
_HOPPER_HALVES = _USUAL | {(128, 192): 0.96, (192, 192): 0.97, (64, 64): 0.3}
# A transposed product's tile may have any height that the registers hold.
_TURNED = {(rows, 256): 0.97 * min(1, rows / 116) for rows in range(72, 209, 8) if rows != 128}
# These follow the instructions that each product needs beside it; they are not timings.
_AMD = {
    "gfx942": {(160, 256): 1.0, (128, 256): 0.9, (64, 128): 0.5},
    "gfx950": {(192, 256): 1.0, (128, 256): 0.9, (64, 128): 0.5},
}
# Measured on one core with 1 MiB of L2, which holds the largest with its operands.
_CPU = {(256, 512): 1.0, (128, 256): 0.93, (16, 256): 0.4}
_STEP_BYTES = 128  # along K
# Times are counted in one multiprocessor's multiply-adds, of which an H100 does 3e6 a microsecond.
_EPILOGUE = 256  # for each element of a tile
_LAUNCH = 1e7  # of the kernel that adds the splits
_BYTE = 1.15  # moved to or from memory by the whole chip
_PARTIAL_SUM = 8 * _BYTE  # an f32 is written and read again


@functools.lru_cache(maxsize=1024)
def choose_tiles(
    target: str,
    element: str,
    shape: tuple[int, ...],
    k: int,
    may_split: bool,
    may_turn: bool = False,
) -> tuple[dict[str, int], int]:
    """The constants of the kernel for a result of this shape, and the number of splits."""
    if target == "cpu":
        rows, columns = min(_CPU, key=lambda tile: _cpu_time(tile, shape))
        return {"BM": rows, "BN": columns, "BK": 64}, 1
    if element == "f32" or (element, target) == ("bf16", "sm_75"):
        return {"BM": 128, "BN": 128, "BK": 32}, 1
    if element in FP8 and target in BEFORE_HOPPER:  # widened operands take twice the registers
        return {"BM": 128, "BN": 128, "BK": 32}, 1

    has_wgmma = target == "sm_90a"
    shares = _HOPPER_HALVES if has_wgmma and element not in FP8 else _AMD.get(target, _USUAL)
    if may_turn and shares is _HOPPER_HALVES:
        shares = shares | _TURNED
    (*batches, m, n), workers = shape, MULTIPROCESSORS[target]

    reading = (m + n) * k * WIDTHS[element] * _BYTE

    def count(tile: tuple[int, int]) -> int:
        return math.prod(batches) * tw.cdiv(m, tile[0]) * tw.cdiv(n, tile[1])

    def time(choice: tuple[tuple[int, int], int]) -> float:
        tile, splits = choice
        each = math.prod(tile) * (k / splits / shares[tile] + _EPILOGUE)
        adding = _LAUNCH + splits * m * n * _PARTIAL_SUM if splits > 1 else 0
        working = tw.cdiv(count(tile) * splits, workers) * each
        return (working**4 + reading**4) ** 0.25 + adding  # the two overlap, but not perfectly

    most = min(k // LEAST_SPLIT, workers) if may_split else 1
    choices = [(tile, splits) for tile in shares for splits in range(1, max(most, 1) + 1)]
    (rows, columns), splits = min(choices, key=time)
    tiles = {"BM": rows, "BN": columns, "BK": _STEP_BYTES // WIDTHS[element]}
    if target == "sm_75":  # the next tiles wait in registers
        tiles["BK"] //= 2
    elif columns == 64:  # it waits for memory, so it keeps more bytes in flight
        tiles["BK"] *= 2
    if has_wgmma and (rows, columns) in _TURNED:
        tiles["turned"] = True
    if element in FP8 and has_wgmma:
        # Each fp8 dot is summed apart first, and registers leave room for 128 columns of that.
        tiles["parts"] = columns // 128
    return tiles, splits


def _cpu_time(tile: tuple[int, int], shape: tuple[int, ...]) -> float:
    count = math.prod(shape[:-2]) * math.prod(map(tw.cdiv, shape[-2:], tile))
    return tw.cdiv(count, worker_count()) * math.prod(tile) / _CPU[tile]
