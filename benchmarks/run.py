"""Times the public ops, with default settings, beside their peers on an NVIDIA Hopper GPU.

Several processes compile and check the rows at once, and then take turns to time them. A whole run
rewrites the data, the tables and the chart in docs/reference/, without the rows that failed.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flashinfer
import report
import torch
import triton
from tables import SECTIONS
from timing import median_seconds

from tilewright.lowering.nvvm import ptxas

_ROWS = {name: make for rows in SECTIONS.values() for name, make in rows.items()}
_BYTES_FOR_A_PROCESS = 9 << 30
_ROW_SECONDS = 600  # some peers compile for minutes
_start_pool = multiprocessing.get_context("spawn").Pool


def check(name: str) -> bool:
    row = _ROWS[name]()
    if not (error := row.error()) < row.tolerance:
        raise ValueError(f"its relative error is {error:.2g}")
    for peer in row.peers.values():
        peer()
    return True


def measure(name: str) -> dict[str, Any]:
    """Each contestant's TFLOP/s, and the row's note."""
    row = _ROWS[name]()
    seconds = median_seconds({"": row.ours} | row.peers)
    speeds = {who: float(f"{row.operations / time / 1e12:.4g}") for who, time in seconds.items()}
    note = row.note(seconds[""]) if row.note else ""
    return {"ours": speeds.pop(""), "peers": speeds, "note": note}


def _seeded(step: Callable[[str], Any], name: str) -> Any:
    torch.manual_seed(0)
    try:
        return step(name)
    finally:
        torch.cuda.empty_cache()


class Process:
    def __init__(self) -> None:
        self._pool = _start_pool(1)

    def attempt(self, step: Callable[[str], Any], name: str) -> Any:
        """The step's result, or None if it failed."""
        try:
            return self._pool.apply_async(_seeded, (step, name)).get(_ROW_SECONDS)
        except Exception as error:
            print(f"{name} failed: {error!r:.400}", flush=True)
            self._pool.terminate()  # a fault or a hang has cost it its CUDA context
            self._pool = _start_pool(1)
            return None


def checked(names: list[str], processes: int) -> dict[str, Process]:
    """For each row that is right, the process that has compiled its contestants."""
    waiting, owners = iter(names), {}

    def work(process: Process) -> None:
        owners.update({name: process for name in waiting if process.attempt(check, name)})

    with ThreadPoolExecutor(processes) as threads:
        list(threads.map(work, [Process() for _ in names[:processes]]))
    return {name: owners[name] for name in names if name in owners}


def machine() -> tuple[str, int]:
    """Its description, and how many processes it has room for."""
    versions = {
        "PyTorch": torch.__version__,
        "cuDNN": torch.backends.cudnn.version(),
        "FlashInfer": flashinfer.__version__,
        "Triton": triton.__version__,
        "ptxas": ptxas.version().split("_")[1].partition(".r")[0],
    }
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    gpu = torch.cuda.get_device_properties()
    room = min(gpu.total_memory // _BYTES_FOR_A_PROCESS, len(os.sched_getaffinity(0)))
    return f"{gpu.name}, with {listed}", room


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="just print the rows whose name has this text")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need an NVIDIA Hopper GPU and a CUDA build of PyTorch")
    (description, room), names = machine(), [name for name in _ROWS if only in name]
    figures = {}
    for name, process in checked(names, room).items():
        if result := process.attempt(measure, name):
            figures[name] = result
            print(report.line(name, result), flush=True)
    if not only:
        sections = {
            title: {name: figures[name] for name in rows if name in figures}
            for title, rows in SECTIONS.items()
        }
        data = {"machine": description, "sections": sections}
        report.DATA.write_text(json.dumps(data, indent=1) + "\n")
        report.main()
    sys.exit(len(figures) < len(names))


if __name__ == "__main__":
    main()
