"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops.operands import float_arrays, float_element
from tilewright.runtime.arrays import Array, empty

_BAND = 16  # tile rows that are walked together, so that they share operands in L2
# For each target: its multiprocessors, and tiles with the share of its peak that they can reach.
# AMD's shares follow the instructions that each product needs beside it; they are not timings.
_MATRIX_TILES = {
    "sm_90a": (132, {(128, 256): 1.0, (128, 128): 0.8, (64, 128): 0.5}),
    "gfx942": (304, {(160, 256): 1.0, (128, 256): 0.9, (64, 128): 0.5}),
    "gfx950": (256, {(192, 256): 1.0, (128, 256): 0.9, (64, 128): 0.5}),
}


@tw.kernel
def gemm(a: Any, b: Any, out: Any, *, BM: int, BN: int, BK: int, epilogue: Any) -> None:
    *batches, height, width = out.shape
    rows, columns = tw.cdiv(height, BM), tw.cdiv(width, BN)
    tile, *batch = tw.grid(rows * columns, *batches, 1)[:-1]
    band, within = divmod(tile, _BAND * columns)
    band_rows = min(_BAND, rows - band * _BAND)
    m, n = (band * _BAND + within % band_rows) * BM, within // band_rows * BN
    # A batch axis of length 1 is shared.
    of_a, of_b = ([min(i, size - 1) for i, size in zip(batch, x.shape)] for x in (a, b))

    acc = tw.zeros((BM, BN), tw.f32)
    for k in range(0, a.shape[-1], BK):
        acc = tw.dot(a[*of_a, m : m + BM, k : k + BK], b[*of_b, k : k + BK, n : n + BN], acc)
    out[*batch, m : m + BM, n : n + BN] = acc if epilogue is None else epilogue(acc)


def matmul(a: Any, b: Any, *, out_dtype: Any = None, epilogue: Callable | None = None) -> Any:
    """`a @ b` for (..., M, K) and (..., K, N) arrays, whose leading axes broadcast. Sums are f32.

    `epilogue` is a function in the kernel language. It takes a tile of f32 sums and returns the
    tile to store, as in `lambda x: tw.maximum(x, 0)`.
    """
    (a, b), target = float_arrays("matmul", a=a, b=b)
    batches = _batches(a, b)
    element = a.element if out_dtype is None else float_element(out_dtype, "out_dtype")
    if epilogue is not None and not callable(epilogue):
        raise LaunchError(f"epilogue is a {type(epilogue).__name__}; it must be a function")
    shape = (*batches, a.shape[-2], b.shape[-1])
    out = empty(a, shape, element)
    if 0 not in shape:
        tiles = _tiles(target, a.element, shape)
        gemm(_with_rank(a, len(shape)), _with_rank(b, len(shape)), out, **tiles, epilogue=epilogue)
    return out


def _batches(a: Array, b: Array) -> tuple[int, ...]:
    problem = "they must be (..., M, K) and (..., K, N)"
    if len(a.shape) >= 2 and len(b.shape) >= 2 and a.shape[-1] == b.shape[-2]:
        if a.shape[:-2] == b.shape[:-2]:
            return a.shape[:-2]
        try:
            return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            problem = "their leading axes do not broadcast"
    raise LaunchError(f"matmul got a {a.shape} and b {b.shape}, but {problem}")


def _with_rank(x: Array, rank: int) -> Array:
    """Give every shared batch axis length 1, whether it is missing or has stride 0."""
    if rank == 2:
        return x
    missing = rank - len(x.shape)
    batches = [size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides)]
    return x.with_axes([1] * missing + batches + [*x.shape[-2:]], [0] * missing + [*x.strides])


def _tiles(target: str, element: str, shape: tuple[int, ...]) -> dict[str, int]:
    *batches, m, n = shape
    if target == "cpu":
        return {"BM": 128, "BN": 256, "BK": 64}
    if element == "f32":
        return {"BM": 128, "BN": 128, "BK": 32}

    workers, shares = _MATRIX_TILES[target]

    def time(tile: tuple[int, int]) -> float:
        count = math.prod(batches) * -(-m // tile[0]) * -(-n // tile[1])
        return -(-count // workers) * tile[0] * tile[1] / shares[tile]

    rows, columns = min(shares, key=time)
    return {"BM": rows, "BN": columns, "BK": 64}
