"""What both commands do with their output streams, and with whatever goes wrong."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.errors import Error


@contextlib.contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that arrives in a finaliser, so the next call raises it again."""

    def interrupt(frame: Any, event: str, argument: Any) -> None:
        if event in ("call", "c_call"):
            raise KeyboardInterrupt  # which also removes this profiler

    def dropped(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            sys.setprofile(interrupt)
        else:
            report(unraisable)

    report, sys.unraisablehook = sys.unraisablehook, dropped
    try:
        yield
    finally:
        sys.unraisablehook = report


def exit_status(command: Callable[[], int], prefix: str = "") -> int:
    """Run a command. A failure becomes one message on standard error, and the status 1."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  it is None once closed
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's letters
    try:
        with _keeping_interrupts():
            status = command()
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (Error, OSError) as error:
        message = str(error)
    except MemoryError as error:
        message = f"out of memory. {error}"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"internal error at {frame.filename}:{frame.lineno}: {error!r}"
    print(f"{prefix}error: {message}", file=sys.stderr)
    return 1
