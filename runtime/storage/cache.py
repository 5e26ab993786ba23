"""Artifacts kept on disk between processes.

An entry appears by atomic rename and carries a checksum, so there are no locks to go stale. Two
processes that miss at once both compile, and one of the two equal results stays. An entry's
modification time is that of its last use, and the oldest make way for new ones.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.artifact import FORMAT_VERSION, Artifact, decoded
from tilewright.runtime.storage import saved
from tilewright.runtime.storage.files import remove_abandoned

_DEFAULT_MEGABYTES = 1024
_ENTRY = re.compile(r"[0-9a-f]{64}\.tw")  # the folder may hold files of the user's too
_PARTS = "", ".dialect", ".passes", ".lowering", ".runtime"  # each may lie in a place of its own

# By folder, the bytes that this process may add before it lists the folder again, which is slow.
_room: collections.Counter[Path] = collections.Counter()


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


def limit() -> int:
    """In bytes."""
    given = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,12}", given):
        raise Error(f"TILEWRIGHT_CACHE_MB is {given!r}; it must be a whole number of megabytes")
    return int(given) << 20


@functools.cache
def compiler_digest() -> str:
    """Covers the package's own sources, so that an edited compiler never reuses stale code."""
    sources = {}
    for part in _PARTS:
        package = importlib.util.find_spec(f"tilewright{part}")
        assert package and package.origin
        root = os.path.dirname(package.origin)
        for parent, _, names in os.walk(root):
            for name in names:
                if name.endswith(".py") and not name.startswith("."):
                    path = os.path.join(parent, name)
                    sources[part.replace(".", os.sep) + path.removeprefix(root)] = path
    digest = hashlib.sha256()
    for name, path in sorted(sources.items()):
        with open(path, "rb") as file:
            digest.update(os.fsencode(name) + file.read())
    return digest.hexdigest()


def cached(key: Sequence[str], build: Callable[[], Artifact]) -> Artifact:
    """The artifact stored under `key`, built first if it is absent or damaged."""
    digest = hashlib.sha256(json.dumps([compiler_digest(), *key]).encode()).hexdigest()
    path, most = folder() / f"{digest}.tw", limit()
    with contextlib.suppress(Error):
        artifact = saved.read(path, {FORMAT_VERSION: decoded})
        with contextlib.suppress(OSError):
            os.utime(path)
        return artifact
    artifact = build()
    # A folder that is full or read-only costs only the next compile.
    with contextlib.suppress(Error, OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        artifact.save(path)
        _room[path.parent] -= path.stat().st_size
        if _room[path.parent] < 0:
            _room[path.parent] = room = most // 16
            _trim(path.parent, most - room)
    return artifact


def _trim(folder: Path, size: int) -> None:
    """Keep the most recently used entries that fit in `size` bytes."""
    remove_abandoned(folder)
    entries = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, status.st_size, name))
    for _, length, name in sorted(entries, reverse=True):
        if (size := size - length) < 0:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
