"""Runs command lines in forks of one warm process, each under a cap on memory and CPU time.

That process is a fresh interpreter, since pytest's own has threads, which a fork would lose.
"""

import contextlib
import gc
import importlib
import io
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_SPARE_BYTES = 1 << 30  # of address space, beyond what the warm process has
_STALL_SECONDS = 120  # for a command that waits without using the CPU
_COMMANDS = {"tilewright": "tilewright.cli.main", "tile-opt": "tilewright.cli.opt"}
_IMPORTED_ON_USE = (
    "cli.opt",
    "dialect.interpreter",
    "tools.explain.report",
    "language.values.builder",
    "runtime.devices.cpu",
    "emulators.amdgcn",
)


class Outcome(NamedTuple):
    status: int  # or minus the signal that ended it
    output: str
    errors: str
    seconds: float  # of CPU time
    peak_bytes: int


class Forks:
    """Runs lines such as `tilewright run k.py` and `tile-opt k.mlir`, each in a given folder.

    That folder's `cache` and `tmp` are the command's cache and its place for temporary files.
    """

    def __init__(self, server: subprocess.Popen) -> None:
        self._server = server

    def run(self, folder: Path, line: str, fault: Sequence = (), seconds: int = 20) -> Outcome:
        """`fault` is the name of a function in faults.py and its arguments, to call first."""
        return self.together(folder, [line], fault, seconds)[0]

    def together(
        self, folder: Path, lines: Sequence[str], fault: Sequence = (), seconds: int = 20
    ) -> list[Outcome]:
        (folder / "tmp").mkdir(exist_ok=True)
        request = [[str(folder), shlex.split(line), fault, seconds] for line in lines]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return [Outcome(*each) for each in json.loads(self._server.stdout.readline())]


@contextlib.contextmanager
def started() -> Iterator[Forks]:
    with subprocess.Popen(
        [sys.executable, __file__],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield Forks(server)


def _serve() -> None:
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    _warm_up()
    gc.freeze()  # or each fork would copy every page that the collector visits
    for request in sys.stdin:
        waits = [_fork(*each) for each in json.loads(request)]
        print(json.dumps([wait() for wait in waits]), flush=True)


def _warm_up() -> None:
    """Pay once for the imports, and for LLVM's start."""
    from tilewright.driver import stages

    program = stages.Program.from_text("func.func @empty() { return }")
    for target in ("cpu", "sm_90a", "gfx950"):
        program.emit("asm", target, stages.Options())
    for name in _IMPORTED_ON_USE:
        importlib.import_module(f"tilewright.{name}")
    stages.cache.compiler_digest()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        importlib.import_module(_COMMANDS["tilewright"]).main(["--version"])


def _fork(folder: str, line: list[str], fault: list, seconds: int) -> Callable[[], Outcome]:
    """Start a command, and give a function that waits for it."""
    streams = [tempfile.TemporaryFile() for _ in range(3)]  # noqa: SIM115
    if not (child := os.fork()):
        for number, file in enumerate(streams):
            os.dup2(file.fileno(), number)
        _enter(folder)
        _cap(seconds)
        os._exit(_status_of(line, fault))

    def wait() -> Outcome:
        _, status, usage = os.wait4(child, 0)
        _, output, errors = map(_drained, streams)
        seconds, peak_bytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10
        return Outcome(os.waitstatus_to_exitcode(status), output, errors, seconds, peak_bytes)

    return wait


def _enter(folder: str) -> None:
    os.chdir(folder)
    os.environ["TILEWRIGHT_CACHE"] = f"{folder}/cache"
    os.environ["TILEWRIGHT_TUNING"] = f"{folder}/tuning.json"
    os.environ["TMPDIR"] = tempfile.tempdir = f"{folder}/tmp"


def _cap(seconds: int) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(_STALL_SECONDS + seconds)


def _status_of(line: list[str], fault: list) -> int:
    """What the interpreter would do around the command's `main`."""
    try:
        if fault:
            getattr(importlib.import_module("faults"), fault[0])(*fault[1:])
        return importlib.import_module(_COMMANDS[line[0]]).main(line[1:])
    except SystemExit as exit:
        return exit.code
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _drained(file) -> str:
    with file:
        file.seek(0)
        return file.read().decode(errors="replace")


if __name__ == "__main__":
    _serve()
