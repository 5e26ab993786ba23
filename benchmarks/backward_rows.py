"""Attention's backward pass beside cuDNN's. It counts as 2.5 times the forward's operations."""

from functools import partial

import torch
from attention_rows import TOKENS, WIDTH
from rows import Row, Rows, normal, relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw


def backward_row(size: int, length: int, causal: bool) -> Row:
    q, k, v, dout = (normal(TOKENS // length, length, WIDTH // size, size) for _ in range(4))
    out, lse = tw.ops.attention(q, k, v, causal=causal, return_lse=True)
    leaves = [x.detach().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        theirs = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal)

    def ours() -> tuple[torch.Tensor, ...]:
        return tw.ops.attention_backward(dout, q, k, v, out, lse, causal=causal)[:3]

    def cudnn() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(theirs, leaves, dout.transpose(1, 2), retain_graph=True)

    def check(results: tuple[torch.Tensor, ...]) -> float:
        return relative_error(torch.stack(results), torch.stack(cudnn()).transpose(2, 3))

    operations = 2.5 * 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    return Row(operations, ours, "cuDNN", cudnn, check)


def rows() -> Rows:
    table: Rows = {}
    for size, length in ((128, 4096), (128, 16384), (64, 4096)):
        for causal in (False, True):
            name = f"backward d={size}, {length // 1024}k" + (", causal" if causal else "")
            table[name] = partial(backward_row, size, length, causal)
    return table
