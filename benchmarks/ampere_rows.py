"""Code for older GPUs beside peers with the same instructions, and two products in one kernel."""

import runpy
from collections.abc import Callable
from functools import partial

import torch
from attention_rows import EXAMPLES, TOKENS, WIDTH
from rows import Row, Rows, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw


def _on(target: str, op: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    def run() -> torch.Tensor:
        with tw.target(target):
            return op()

    return run


def attention_row(size: int, length: int, causal: bool) -> Row:
    q, k, v = (normal(TOKENS // length, length, WIDTH // size, size) for _ in range(3))

    def flash_attention_2() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
        return out.transpose(1, 2)

    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    ours = _on("sm_80", lambda: tw.ops.attention(q, k, v, causal=causal))
    return Row(operations, ours, "FlashAttention 2", flash_attention_2)


def matmul_row(target: str, side: int) -> Row:
    a, b = (normal(side, side).half() for _ in range(2))
    ours = _on(target, lambda: tw.ops.matmul(a, b))
    return Row(2 * side**3, ours, "cuBLAS, with wgmma", lambda: a @ b)


def mlp_row(target: str, rows: int, width: int, hidden: int) -> Row:
    kernel = runpy.run_path(str(EXAMPLES / "back_to_back.py"))["mlp"]
    x, out = normal(rows, width), normal(rows, width)
    w1, w2 = normal(width, hidden), normal(hidden, width)

    def fused() -> torch.Tensor:
        kernel(x, w1, w2, out, WIDTH=width)
        return out

    unfused = lambda: (x @ w1).relu_() @ w2  # noqa: E731
    return Row(4 * rows * width * hidden, _on(target, fused), "cuBLAS, ReLU, cuBLAS", unfused)


def rows() -> Rows:
    table: Rows = {}
    for size in (128, 64):
        for causal in (False, True):
            name = f"sm_80 attention d={size}, 4k" + (", causal" if causal else "")
            table[name] = partial(attention_row, size, 4096, causal)
    for target in ("sm_80", "sm_75"):
        table[f"{target} matmul f16, 4096"] = partial(matmul_row, target, 4096)
    for target in ("sm_80", "sm_90a"):
        table[f"{target} MLP 128-256-128, 512k rows"] = partial(mlp_row, target, 2**19, 128, 256)
    return table
