"""Benchmarks the public ops, with default settings, beside cuDNN and cuBLAS on an NVIDIA GPU.

Each result is checked before it is timed. Prints a Markdown table; `--json FILE` keeps the data.
"""

import argparse
import json
import math
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from timing import median_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw

TOKENS, WIDTH = 16384, 2048  # in a batch; heads times head size
EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Row:
    name: str
    operations: float
    ours: Callable[[], torch.Tensor]
    peer_name: str
    peer: Callable[[], torch.Tensor]
    check: Callable[[torch.Tensor], float] | None = None  # relative error; default: to the peer


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def attention_row(size: int, length: int, causal: bool) -> Row:
    q, k, v = (normal(TOKENS // length, length, WIDTH // size, size) for _ in range(3))

    def cudnn() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal)
        return out.transpose(1, 2)

    name = f"attention d={size}, {length // 1024}k" + (", causal" if causal else "")
    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    return Row(name, operations, lambda: tw.ops.attention(q, k, v, causal=causal), "cuDNN", cudnn)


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

    name = f"sigmoid attention d=128, {length // 1024}k" + (", causal" if causal else "")
    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    softmax = lambda: tw.ops.attention(q, k, v, causal=causal)  # noqa: E731
    return Row(name, operations, ours, "ops.attention", softmax, check)


def matmul_row(m: int, n: int, k: int) -> Row:
    a, b = normal(m, k), normal(k, n)
    name = f"matmul {m} x {n} x {k}"
    return Row(name, 2 * m * n * k, lambda: tw.ops.matmul(a, b), "cuBLAS", lambda: a @ b)


def rows() -> Iterator[Row]:
    for size, length in ((128, 1024), (128, 4096), (128, 16384), (64, 4096), (256, 4096)):
        yield from (attention_row(size, length, causal) for causal in (False, True))
    for length in (4096, 16384):
        yield from (sigmoid_row(length, causal) for causal in (False, True))
    yield from (matmul_row(size, size, size) for size in (2048, 4096, 8192))
    yield matmul_row(4096, 14336, 4096)


def measure(row: Row) -> dict[str, float]:
    error = row.check(row.ours()) if row.check else relative_error(row.ours(), row.peer())
    if not error < 1e-2:
        sys.exit(f"{row.name} is wrong: its relative error is {error:.2g}")
    seconds = median_seconds({"Tilewright": row.ours, row.peer_name: row.peer})
    return {name: row.operations / time / 1e12 for name, time in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--json", type=Path, help="write the TFLOP/s figures here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need an NVIDIA Hopper GPU and a CUDA build of PyTorch")
    torch.manual_seed(0)
    machine = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}"
    )
    print(f"{machine}\n\n| bf16 | TFLOP/s | Peer | Its TFLOP/s | Ratio |\n|" + " --- |" * 5)
    figures = {}
    for row in rows():
        if options.only in row.name:
            figures[row.name] = measure(row)
            ours, peer = figures[row.name].values()
            cells = row.name, f"{ours:.0f}", row.peer_name, f"{peer:.0f}", f"{ours / peer:.2f}"
            print("| " + " | ".join(cells) + " |", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "TFLOP/s": figures}, indent=2))


if __name__ == "__main__":
    main()
