"""Artifacts kept on disk between processes.

An entry appears by atomic rename and carries a checksum, so there are no locks to go stale. Two
processes that miss at once both compile, and one of the two equal results stays.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tilewright import errors
from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact, load
from tilewright.runtime.files import remove_abandoned

_tidy_once = functools.cache(remove_abandoned)  # it lists the folder, which may be large


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")


@functools.cache
def compiler_digest() -> str:
    """Covers the package's own sources, so that an edited compiler never reuses stale code."""
    root = os.path.dirname(errors.__file__)
    sources = sorted(
        os.path.join(parent, name)
        for parent, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.endswith(".py") and not name.startswith(".")
    )
    digest = hashlib.sha256()
    for source in sources:
        with open(source, "rb") as file:
            digest.update(os.fsencode(source.removeprefix(root)) + file.read())
    return digest.hexdigest()


def cached(key: Sequence[str], build: Callable[[], Artifact]) -> Artifact:
    """The artifact stored under `key`, built first if it is absent or damaged."""
    digest = hashlib.sha256(json.dumps([compiler_digest(), *key]).encode()).hexdigest()
    path = folder() / f"{digest}.tw"
    with contextlib.suppress(Error):
        return load(path)
    artifact = build()
    # A folder that is full or read-only costs only the next compile.
    with contextlib.suppress(Error, OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _tidy_once(path.parent)
        artifact.save(path)
    return artifact
