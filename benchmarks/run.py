"""Benchmarks the public ops, with default settings, beside their fastest peers on an NVIDIA GPU.

Each result is checked before it is timed. Prints a Markdown table; `--json FILE` keeps the data.
"""

import argparse
import json
import sys
from pathlib import Path

import ampere_rows
import attention_rows
import backward_rows
import product_rows
import serving_rows
import torch
import variant_rows
from rows import Row, Unavailable, relative_error
from timing import median_seconds


def measure(name: str, row: Row) -> tuple[dict[str, float], str]:
    """Each contestant's TFLOP/s, and the row's note."""
    error = row.check(row.ours()) if row.check else relative_error(row.ours(), row.peer())
    if not error < row.tolerance:
        sys.exit(f"{name} is wrong: its relative error is {error:.2g}")
    seconds = median_seconds({"Tilewright": row.ours, row.peer_name: row.peer})
    note = row.note(seconds["Tilewright"]) if row.note else ""
    return {who: row.operations / time / 1e12 for who, time in seconds.items()}, note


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
    print(f"{machine}\n\n| Op | TFLOP/s | Peer | Its TFLOP/s | Ratio | Notes |\n|" + " --- |" * 6)
    figures, notes = {}, {}
    rows = attention_rows.rows() | serving_rows.rows() | variant_rows.rows() | product_rows.rows()
    rows |= backward_rows.rows() | ampere_rows.rows()
    for name, build in rows.items():
        if options.only in name:
            try:
                row = build()
            except Unavailable as reason:
                print(f"skipped {name}: {reason}", file=sys.stderr)
                continue
            figures[name], notes[name] = measure(name, row)
            ours, peer = figures[name].values()
            cells = name, f"{ours:.0f}", row.peer_name, f"{peer:.0f}", f"{ours / peer:.2f}"
            print("| " + " | ".join([*cells, notes[name]]) + " |", flush=True)
    if options.json:
        data = {"machine": machine, "TFLOP/s": figures, "notes": notes}
        options.json.write_text(json.dumps(data, indent=2))


if __name__ == "__main__":
    main()
