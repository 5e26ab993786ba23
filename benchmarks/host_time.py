"""Times the host's share of a launch, and a new process's first result. It needs an NVIDIA GPU."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import triton

import tilewright as tw
from tilewright import ops

_CALLS = 200  # in a batch: too few to fill the driver's queue and wait for the GPU
_BATCHES = 25
_PROCESSES = 3
_NEW_PROCESS = """
import time
started = time.perf_counter()
import torch
imported = time.perf_counter()
q = torch.zeros(1, 128, 4, 64, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
ready = time.perf_counter()
from tilewright import ops
ops.attention(q, q, q, causal=True)
torch.cuda.synchronize()
print(time.perf_counter() - ready, imported - started, ready - imported)
"""


@tw.kernel
def product(a: Any, b: Any, out: Any) -> None:
    """It takes tensor maps, as a real kernel on Hopper does."""
    out[:64, :64] = tw.dot(a[:64, :64], b[:64, :64])


@triton.jit
def triton_empty(a, b, out):
    pass


def microseconds(call: Callable[[], object]) -> float:
    """The median over batches, the first of which compiles and records."""
    times = []
    for _ in range(_BATCHES):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(_CALLS):
            call()
        times.append((time.perf_counter() - started) / _CALLS * 1e6)
    return statistics.median(times)


def contestants() -> dict[str, Callable[[], object]]:
    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")

    a, b, out = zeros(3, 64, 64)
    bound, others = product.bind(a, b, out), tuple(zeros(3, 64, 64))
    q, k, v = zeros(3, 1, 128, 4, 64)
    by_heads = [x.transpose(1, 2) for x in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    documents = torch.arange(128, dtype=torch.int32, device="cuda") // 50
    token, cache = q[:, :1], zeros(1, 2048 + _CALLS * _BATCHES, 4, 64)
    prefixes = iter([cache[:, :length] for length in range(2048, cache.shape[1])])

    def same_document(b: Any, h: Any, i: Any, j: Any) -> Any:
        return documents[i] == documents[j]

    def decode() -> object:
        keys = next(prefixes)
        return ops.attention(token, keys, keys)

    table = cache.view(-1, 256)
    heights, weight = iter([table[: 1 + n] for n in range(_CALLS * _BATCHES)]), zeros(256, 256).T
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]

    def training(attend: Callable[..., torch.Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(attend(*leaves), leaves, q)

    return {
        "bound kernel (limit 8)": bound,
        "bound kernel, given arrays": lambda: bound(*others),
        "kernel call": lambda: product(a, b, out),
        "Triton, empty kernel": lambda: triton_empty[(1,)](a, b, out),
        "ops.attention (limit 25)": lambda: ops.attention(q, k, v, causal=True),
        "scaled_dot_product_attention": lambda: sdpa(*by_heads, is_causal=True),
        "ops.attention with a mask_mod": lambda: ops.attention(q, k, v, mask_mod=same_document),
        "ops.attention at a new length": decode,
        "ops.matmul at a new height": lambda: ops.matmul(next(heights), weight),
        "ops.attention, requiring grad": lambda: ops.attention(*leaves),
        "the same of PyTorch's": lambda: sdpa(*leaves),
        "ops.attention and its gradients": training(ops.attention),
        "PyTorch's and its gradients": training(sdpa),
    }


def first_result_seconds() -> list[float]:
    """Medians, after one more process that warms the cache."""
    command = [sys.executable, "-c", _NEW_PROCESS]
    runs = [subprocess.check_output(command).split() for _ in range(1 + _PROCESSES)]
    return [statistics.median(map(float, column)) for column in zip(*runs[1:])]


def main() -> None:
    print(torch.cuda.get_device_name())
    for name, call in contestants().items():
        print(f"{name:40}{microseconds(call):8.1f} us")
    names = "first result (limit 1.5)", "  before it, importing PyTorch", "  and starting CUDA"
    for name, seconds in zip(names, first_result_seconds()):
        print(f"{name:40}{seconds:8.2f} s")


if __name__ == "__main__":
    main()
