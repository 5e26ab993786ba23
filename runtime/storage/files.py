"""Paths that callers give, and writing files so that nobody ever sees part of one."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from tilewright.errors import Error

PathName = str | os.PathLike[str]

_TEMPORARY = ".tilewright-{}.tmp"
_ABANDONED_SECONDS = 600


def checked_path(path: PathName) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error(f"a path is a string or a Path, not a {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise Error(f"{name!r} is not a path")
    return name


def write_atomically(path: PathName, data: bytes) -> None:
    write_together({checked_path(path): data})


def write_together(files: Mapping[str, bytes]) -> None:
    """Write beside each path, then rename them all. Of several writers, one wins a file whole."""
    temporaries: dict[str, Path] = {}
    try:
        for path, data in files.items():
            if _is_replaceable(path):
                folder = Path(os.path.realpath(path)).parent
                temporaries[path] = folder / _TEMPORARY.format(secrets.token_hex(8))
            with open(temporaries.get(path, path), "wb") as file:
                if os.path.isfile(path):
                    with contextlib.suppress(OSError):  # some file systems have no modes
                        shutil.copymode(path, file.name)  # a private file stays private
                file.write(data)
        for path, temporary in temporaries.items():
            temporary.replace(os.path.realpath(path))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
    finally:
        for temporary in temporaries.values():
            with contextlib.suppress(OSError):
                temporary.unlink()


def remove_abandoned(folder: Path) -> None:
    """Remove what writers that were killed have left in a folder."""
    for temporary in folder.glob(_TEMPORARY.format("*")):
        with contextlib.suppress(OSError):  # it may have been renamed meanwhile
            if time.time() - temporary.stat().st_mtime > _ABANDONED_SECONDS:
                temporary.unlink()


def _is_replaceable(path: str) -> bool:
    """A device, a pipe or a folder is not, and a name that ends in a slash means a folder."""
    return os.path.isfile(path) or not (os.path.exists(path) or path.endswith(os.sep))
