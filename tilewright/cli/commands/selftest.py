"""Check and time the library's kernels on this GPU, and write a report to attach to a bug."""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import textwrap
from typing import Any

import tilewright
from tilewright.driver import targets
from tilewright.errors import Error
from tilewright.runtime.arrays import HOST
from tilewright.runtime.devices import gpus
from tilewright.runtime.storage.files import write_atomically

TAKES_FILE = False
_PACKAGES = "numpy", "llvmlite", "cuda-bindings", "nvidia-cuda-nvcc"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", metavar="CASE", nargs="*", help="by default all of them")
    parser.add_argument(
        "--target", choices=targets.names(), help="by default the GPU that is present, else cpu"
    )
    parser.add_argument("--emulate", action="store_true", help="use the emulator, and time nothing")
    parser.add_argument("--seconds", type=int, default=300, help="the time limit of each case")
    parser.add_argument("-o", dest="report", default="tilewright-selftest.txt", help="the report")


def main(request: argparse.Namespace) -> None:
    from tilewright.tools.selftest.cases import CASES

    if unknown := [name for name in request.cases if name not in CASES]:
        raise Error(f"there is no case '{unknown[0]}'; choose from {', '.join(CASES)}")
    target, names, failures = targets.chosen(request.target), request.cases or list(CASES), 0
    if request.emulate and target == "cpu":
        raise Error("--emulate needs a GPU target; name one with --target")
    lines = []

    def note(text: str) -> None:
        """The report is kept up to date, in case a kernel takes the machine down."""
        lines.append(text + "\n")
        write_atomically(request.report, "".join(lines).encode())
        print(text, flush=True)

    note(_setting(target, request.emulate))
    for name in names:
        verdict, output = _outcome(name, target, request)
        failures += verdict != "passed"
        note(f"{name} {verdict}\n{textwrap.indent(output, '  ')}".rstrip())
    if failures:
        raise Error(f"{failures} of {len(names)} cases failed; {request.report} has the report")
    print(f"all passed; {request.report} has the report")


def _setting(target: str, emulate: bool) -> str:
    device = "the emulator" if emulate else platform.machine()
    if not emulate and target != "cpu":
        gpu = gpus.running(target, HOST)
        device = f"{gpu.name}, with {gpu.multiprocessors} multiprocessors"
    found = (x for name in _PACKAGES for x in importlib.metadata.distributions(name=name))
    versions = [f"Python {platform.python_version()}", *(f"{x.name} {x.version}" for x in found)]
    return (
        f"Tilewright {tilewright.__version__}: {target} on {device}\n"
        f"{platform.platform()}\n{', '.join(versions)}\n"
    )


def _outcome(name: str, target: str, request: argparse.Namespace) -> tuple[str, str]:
    # With -P, a file of the user's such as random.py does not stand in for a module.
    command = [sys.executable, "-P", "-m", "tilewright.tools.selftest.worker", name, target]
    command += ["--emulate"] * request.emulate
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, env=environment, timeout=request.seconds, **streams)
    except subprocess.TimeoutExpired as late:
        output = (late.output or b"").decode(errors="replace")
        return f"FAILED: still running after {request.seconds} s", output
    verdict = f"FAILED with status {done.returncode}" if done.returncode else "passed"
    return verdict, done.stdout.decode(errors="replace")
