"""Runs work on which MLIR or LLVM may abort in a forked child, so that the caller gets an error."""

import contextlib
import faulthandler
import fcntl
import gc
import os
import pickle
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, NoReturn, TypeVar

from tilewright.driver.user_code import PACKAGE
from tilewright.errors import CompileError, Error, Place

T = TypeVar("T")

_COMPLAINT = re.compile(r"(?:Assertion|LLVM ERROR|UNREACHABLE|what\(\)).*")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_READING_SECONDS, _READING_BYTES = 30, 2 << 30


def isolated(subject: str, work: Callable[[], T]) -> T:
    """What `work` returns or raises, which is pickled. Whatever else it changes is lost."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        _flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()  # `runtime.forks` makes that safe beside other threads
        if not child:
            _serve(work, answer, log)
        try:
            with contextlib.suppress(ChildProcessError):  # if the caller ignores SIGCHLD
                os.waitpid(child, 0)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        answer.seek(0)
        log.seek(0)
        pickled, said = answer.read(), log.read().decode(errors="replace")
    if not pickled:
        complaint = _COMPLAINT.search(said)
        reason = f": {complaint[0][:300]}" if complaint else ""
        raise CompileError(f"{subject} crashed{reason}", _callers_line(said))
    result, error = pickle.loads(pickled)
    if error:
        message = f"{error.message} {said.strip()}" if said.startswith(": for the") else None
        raise CompileError(message, error.place) if message else error
    if sys.stderr:
        sys.stderr.write(said)
    return result


def _serve(work: Callable[[], object], answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    try:
        gc.freeze()  # a collection would copy every page of the parent's objects
        # Where the parent has closed its standard streams, `answer` may have taken their place.
        answer = open(fcntl.fcntl(answer, fcntl.F_DUPFD, 3), "wb")  # noqa: SIM115
        os.dup2(log.fileno(), 2)
        sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(2, all_threads=False)
        outcome: tuple[object, Error | None]
        try:
            outcome = work(), None
        except Error as error:
            outcome = None, error
        except (Exception, SystemExit) as error:
            outcome = None, CompileError(f"{type(error).__name__}: {error}")
        answer.write(pickle.dumps(outcome))
        answer.flush()
        _flush()
    finally:
        os._exit(0)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is None, or closed
            stream.flush()


def _callers_line(traceback: str) -> Place | None:
    """Where the crash was, if in a caller's code that the child ran."""
    for file, line in _FRAME.findall(traceback):
        if file.startswith(PACKAGE):
            break
        if "mlir" not in Path(file).parts[-4:-1]:
            return Place(file, int(line))
    return None


def limit_reading() -> None:
    """In a child: damaged bytecode can ask for any amount of memory or time."""
    with contextlib.suppress(OSError, ValueError):  # lower limits stay
        resource.setrlimit(resource.RLIMIT_CPU, (_READING_SECONDS,) * 2)
    with contextlib.suppress(OSError, ValueError):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + _READING_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
