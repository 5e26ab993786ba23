"""Checks and times one row. `small` names a target to check it on at a small size, with no GPU."""

import time
from contextlib import nullcontext, suppress

import torch
import triton
from rows import Call
from timing import median_seconds

import tilewright as tw
from first_attempts.catalogue import ROWS
from first_attempts.row import Arrays


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def start(small: str | None) -> str:
    """Starts the libraries while the first kernels compile, and names the machine."""
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    if small:
        return f"Small sizes on {small}, {versions}. The times mean nothing."
    torch.backends.cudnn.benchmark = True
    x = Arrays("cuda").normal(64, 64)
    x @ x
    with suppress(Exception):  # its rows will say what is wrong
        triton.runtime.driver.active.get_current_target()
    return f"{torch.cuda.get_device_name()}, {versions}. Times are in microseconds."


def host_seconds(call: Call) -> float:
    begin = time.perf_counter()
    call()
    return time.perf_counter() - begin


def compare(name: str, small: str | None) -> str:
    torch.manual_seed(0)
    # Triton's interpreter has no bf16 arithmetic.
    row = ROWS[name](Arrays("cpu", True, torch.float16) if small else Arrays("cuda"))
    expected = row.reference()
    calls, errors, failures = {}, {}, []
    for who, call in ({"ours": row.ours} | row.peers | row.bounds).items():
        try:
            result = call()
            if who not in row.bounds:
                errors[who] = row.error(result, expected)
            calls[who] = call
        except Exception as error:
            failures.append(f"{who} FAILED ({describe(error)})")
    if "ours" not in calls:
        return "; ".join(failures)
    if small:
        seconds = {who: host_seconds(call) for who, call in calls.items()}
    else:
        seconds = median_seconds(calls)

    right = {who for who, error in errors.items() if error <= row.tolerance}
    peers = [seconds[who] for who in right - {"ours"}]
    ratio = f"{min(peers) / seconds['ours']:5.2f}" if peers and "ours" in right else "    -"
    times = []
    for who, taken in seconds.items():
        verdict = "error" if who in right else "WRONG, error"
        note = f"{verdict} {errors[who]:.0e}" if who in errors else "a bound"
        times.append(f"{who} {taken * 1e6:.1f} ({note})")
    return f"{ratio} | {'; '.join(times + failures)}"


def measure(name: str, small: str | None) -> str:
    """Raises only if the GPU's context is lost."""
    try:
        with tw.simulate(small) if small not in (None, "cpu") else nullcontext():
            line = compare(name, small)
    except Exception as error:
        line = f"FAILED ({describe(error)})"
    if not small:
        try:
            torch.cuda.synchronize()
        except Exception:
            raise RuntimeError(line) from None
    return line
