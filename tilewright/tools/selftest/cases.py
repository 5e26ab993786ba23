"""Calls that between them take each of the library's main routes. Sizes end inside a tile."""

from collections.abc import Callable

import numpy as np

from tilewright import ops


def _normal(*shape: int, dtype: type = np.float16) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def _heads(queries: int, keys: int, size: int) -> list[np.ndarray]:
    return [_normal(1, queries, 4, size), *_normal(2, 1, keys, 2, size)]


def matmul() -> None:
    ops.matmul(_normal(520, 712), _normal(712, 392))


def large_matmul() -> None:
    ops.matmul(_normal(2040, 264), _normal(264, 2296))


def unaligned_matmul() -> None:
    ops.matmul(_normal(133, 517), _normal(517, 201))


def f32_matmul() -> None:
    ops.matmul(_normal(200, 264, dtype=np.float32), _normal(264, 136, dtype=np.float32))


def scaled_matmul() -> None:
    weights = ops.quantize_mx(_normal(264, 768), "mxfp4")
    ops.scaled_matmul(_normal(200, 768), weights)


def nvfp4_matmul() -> None:
    ops.scaled_matmul(*(ops.quantize_mx(_normal(rows, 768), "nvfp4") for rows in (200, 264)))


def attention() -> None:
    ops.attention(*_heads(300, 700, 128), causal=True)


def attention_backward() -> None:
    q, k, v = _heads(300, 420, 64)
    ops.attention_backward(q[:, ::-1].copy(), q, k, v, *ops.attention(q, k, v, return_lse=True))


def paged_attention() -> None:
    """Three sequences, which add 1, 1 and 38 queries."""
    tables = [0, 1, 2, 40], [0, 3, 30, 50], np.arange(50) * 7 % 50, [5, 16, 9]
    indices = (np.array(x, np.int32) for x in tables)
    ops.paged_attention(_normal(40, 8, 128), *_normal(2, 50, 16, 2, 128), *indices, causal=True)


CASES: dict[str, Callable[[], None]] = {
    case.__name__: case
    for case in (
        matmul,
        large_matmul,
        unaligned_matmul,
        f32_matmul,
        scaled_matmul,
        nvfp4_matmul,
        attention,
        attention_backward,
        paged_attention,
    )
}
