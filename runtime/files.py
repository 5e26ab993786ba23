"""Writing a file so that nobody ever sees part of it."""

import contextlib
import os
import secrets
from pathlib import Path

from tilewright.errors import Error


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside `path`, then rename. Of several writers, one wins whole."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # a device or a pipe must not be replaced
            return
        destination = Path(os.path.realpath(path))
        temporary = destination.with_name(f".tilewright-{secrets.token_hex(8)}.tmp")
        try:
            temporary.write_bytes(data)
            temporary.replace(destination)
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)}: {error.strerror}") from error
