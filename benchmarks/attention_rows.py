"""Attention beside cuDNN, and a kernel that the library does not have beside one that it has."""

import math
import runpy
from functools import partial
from pathlib import Path

import torch
from rows import Row, Rows, normal, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw

TOKENS, WIDTH = 16384, 2048  # in a batch; heads times head size
EXAMPLES = Path(__file__).parent.parent / "examples"


def attention_row(size: int, length: int, causal: bool) -> Row:
    q, k, v = (normal(TOKENS // length, length, WIDTH // size, size) for _ in range(3))

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
        return out.transpose(1, 2)

    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    return Row(operations, lambda: tw.ops.attention(q, k, v, causal=causal), "cuDNN", cudnn)


def sigmoid_row(length: int, causal: bool) -> Row:
    kernel = runpy.run_path(str(EXAMPLES / "sigmoid_attention.py"))["sigmoid_attention"]
    q, k, v, out = (normal(TOKENS // length, length, WIDTH // 128, 128) for _ in range(4))
    scale, bias = 128**-0.5, -math.log(length)

    def ours() -> torch.Tensor:
        kernel(q, k, v, out, scale, bias, causal=causal)
        return out

    def check(result: torch.Tensor) -> float:
        query, key, value = (x[-1, :, -1].float() for x in (q, k, v))
        weights = torch.sigmoid(query @ key.T * scale + bias)
        return relative_error(result[-1, :, -1], (weights.tril() if causal else weights) @ value)

    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    softmax = lambda: tw.ops.attention(q, k, v, causal=causal)  # noqa: E731
    return Row(operations, ours, "ops.attention", softmax, check)


def rows() -> Rows:
    table: Rows = {}
    for size, length in ((128, 1024), (128, 4096), (128, 16384), (64, 4096), (256, 4096)):
        for causal in (False, True):
            table[_name(size, length, causal)] = partial(attention_row, size, length, causal)
    for length in (4096, 16384):
        for causal in (False, True):
            table[f"sigmoid {_name(128, length, causal)}"] = partial(sigmoid_row, length, causal)
    return table


def _name(size: int, length: int, causal: bool) -> str:
    return f"attention d={size}, {length // 1024}k" + (", causal" if causal else "")
