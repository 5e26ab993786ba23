"""What both commands do with their output streams, and with whatever goes wrong."""

import io
import os
import sys
import traceback
from collections.abc import Callable

from tilewright.errors import Error


def exit_status(command: Callable[[], int], prefix: str = "") -> int:
    """Run a command. A failure becomes one message on standard error, and the status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a name's letters
    try:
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
