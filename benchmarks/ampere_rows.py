"""Code for older GPUs beside peers with the same instructions, and two products in one kernel."""

import runpy
from functools import partial

import torch
from attention_rows import Shape, both_masks, pytorch, table
from rows import EXAMPLES, Call, Row, Rows, normal

import tilewright as tw


def _on(target: str, op: Call) -> Call:
    def run() -> torch.Tensor:
        with tw.target(target):
            return op()

    return run


def attention_row(shape: Shape) -> Row:
    qkv, peer = shape.inputs(), "FlashAttention 2"
    ours = _on("sm_80", partial(tw.ops.attention, *qkv, causal=shape.causal))
    return Row(shape.operations(qkv[0]), ours, {peer: partial(pytorch, peer, shape, *qkv)})


def matmul_row(target: str, side: int) -> Row:
    a, b = (normal(side, side).half() for _ in range(2))
    ours = _on(target, lambda: tw.ops.matmul(a, b))
    return Row(2 * side**3, ours, {"cuBLAS, with wgmma": lambda: a @ b})


def mlp_row(target: str, rows: int, width: int, hidden: int) -> Row:
    kernel = runpy.run_path(str(EXAMPLES / "back_to_back.py"))["mlp"]
    x, out = normal(rows, width), normal(rows, width)
    w1, w2 = normal(width, hidden), normal(hidden, width)

    def fused() -> torch.Tensor:
        kernel(x, w1, w2, out, WIDTH=width)
        return out

    unfused = lambda: (x @ w1).relu_() @ w2  # noqa: E731
    return Row(4 * rows * width * hidden, _on(target, fused), {"cuBLAS, ReLU, cuBLAS": unfused})


def rows() -> Rows:
    found = table("sm_80 attention", attention_row, both_masks((128, 4096), (64, 4096)))
    for target in ("sm_80", "sm_75"):
        found[f"{target} matmul f16, 4096"] = partial(matmul_row, target, 4096)
    for target in ("sm_80", "sm_90a"):
        found[f"{target} MLP 128-256-128, 512k rows"] = partial(mlp_row, target, 2**19, 128, 256)
    return found
