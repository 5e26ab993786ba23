"""Times the CPU target beside NumPy and PyTorch, on one processor and then on all. For Linux."""

import argparse
import functools
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from rows import Call, Row, Rows
from torch.nn.functional import scaled_dot_product_attention

from tilewright import ops

_ROUNDS = 7
_RUNS = 3  # in a round
_REST_SECONDS = 0.2  # the peers' threads spin for a while after a call
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def matmul(m: int, n: int, k: int, dtype: torch.dtype = torch.float32) -> Row:
    a, b = torch.randn(m, k, dtype=dtype), torch.randn(k, n, dtype=dtype)
    if dtype == torch.float32:
        name, peer = "NumPy", lambda: torch.from_numpy(a.numpy() @ b.numpy())
    else:
        name, peer = "PyTorch", lambda: a @ b
    return Row(2 * m * n * k, lambda: ops.matmul(a, b), {name: peer}, tolerance=_TOLERANCES[dtype])


def attention(
    tokens: int, size: int, causal: bool = False, dtype: torch.dtype = torch.float32, heads: int = 8
) -> Row:
    """Each contestant has the same numbers in its own order of axes."""
    ours = [torch.randn(1, tokens, heads, size, dtype=dtype) for _ in range(3)]
    theirs = [x.transpose(1, 2).contiguous() for x in ours]
    return Row(
        (2 if causal else 4) * heads * tokens**2 * size,
        lambda: ops.attention(*ours, causal=causal),
        {
            "PyTorch": lambda: scaled_dot_product_attention(*theirs, is_causal=causal).transpose(
                1, 2
            )
        },
        tolerance=_TOLERANCES[dtype],
    )


ROWS: Rows = {
    "matmul 1024 x 1024 x 1024": functools.partial(matmul, 1024, 1024, 1024),
    "matmul 1024 x 1024 x 1024, bf16": functools.partial(matmul, 1024, 1024, 1024, torch.bfloat16),
    "matmul 777 x 1500 x 2100": functools.partial(matmul, 777, 1500, 2100),
    "matmul 1 x 4096 x 4096": functools.partial(matmul, 1, 4096, 4096),
    "attention d=64, 2k": functools.partial(attention, 2048, 64),
    "attention d=64, 2k, causal": functools.partial(attention, 2048, 64, causal=True),
    "attention d=64, 2k, bf16": functools.partial(attention, 2048, 64, dtype=torch.bfloat16),
    "attention d=96, 1300": functools.partial(attention, 1300, 96),
}


def median_seconds(*contestants: Call) -> list[float]:
    samples: list[list[float]] = [[] for _ in contestants]
    for _ in range(_ROUNDS):
        for run, times in zip(contestants, samples):
            time.sleep(_REST_SECONDS)
            for _ in range(_RUNS):
                started = time.perf_counter()
                run()
                times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in samples]


def print_rows(names: list[str], threads: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    for name in names:
        row = ROWS[name]()
        if not (error := row.error()) <= row.tolerance:
            raise SystemExit(f"{name}: the relative error is {error:.1e}, over {row.tolerance}")
        ((peer_name, call),) = row.peers.items()
        ours, peer = (row.operations / x / 1e9 for x in median_seconds(row.ours, call))
        cells = name, threads, f"{ours:.0f}", peer_name, f"{peer:.0f}", f"{ours / peer:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    options = parser.parse_args()
    names = [name for name in ROWS if options.only in name]

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(*models[:1], f"NumPy {np.__version__}", f"PyTorch {torch.__version__}", sep=", ")
    print("\n| Op, in f32 unless named | Threads | GFLOP/s | Peer | Its GFLOP/s | Ratio |")
    print("| --- " * 6 + "|", flush=True)
    processors = sorted(os.sched_getaffinity(0))
    for threads in sorted({1, len(processors)}):
        # NumPy counts its threads as it is imported, so each count takes a new process.
        os.sched_setaffinity(0, processors[-threads:])
        child = multiprocessing.get_context("spawn").Process(
            target=print_rows, args=(names, threads)
        )
        child.start()
        child.join()
        if child.exitcode:
            raise SystemExit(child.exitcode)


if __name__ == "__main__":
    main()
