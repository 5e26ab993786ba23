"""Other GPUs' code beside peers with the same instructions, and two products in one kernel."""

import runpy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import attention_rows
import product_rows
import torch
from attention_rows import Shape, both_masks, pytorch, table
from rows import EXAMPLES, Call, Row, Rows, normal

import tilewright as tw
from tilewright.dialect.targets import GPU_TARGETS, SM_120F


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


def blackwell_row(make: Callable[[], Row]) -> Row:
    """The code of `sm_120f`, assembled for Hopper, beside that of `sm_80`."""
    row, table = make(), replace(SM_120F, name="sm_90a+mma", defaults_from="sm_120f")
    GPU_TARGETS[table.name] = table
    return Row(row.operations, _on(table.name, row.ours), {"sm_80": _on("sm_80", row.ours)})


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
    on_hopper = table("attention", attention_rows.forward_row, both_masks((128, 2048), (64, 2048)))
    on_hopper["matmul 4096"] = partial(product_rows.matmul_row, 4096, 4096, 4096)
    found |= {f"sm_120f {name}": partial(blackwell_row, x) for name, x in on_hopper.items()}
    for target in ("sm_80", "sm_90a"):
        found[f"{target} MLP 128-256-128, 512k rows"] = partial(mlp_row, target, 2**19, 128, 256)
    return found
