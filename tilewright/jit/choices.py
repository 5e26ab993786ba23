"""The file of choices that tuning writes and kernel calls read.

It is JSON: a `version`, and a list of `choices`. Each choice has the fields of `Key`, its `values`,
and a checksum of both, so entries may be deleted or merged but a changed digit is noticed.
"""

import contextlib
import fcntl
import functools
import json
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error, LaunchError
from tilewright.runtime import host
from tilewright.runtime.arrays import Array, Device
from tilewright.runtime.devices import gpus
from tilewright.runtime.replay import replays
from tilewright.runtime.storage import cache
from tilewright.runtime.storage.files import write_atomically

FORMAT_VERSION = 1
_NAME = "tuning.json"

Values = dict[str, Any]  # of constants and options, by name


class Key(NamedTuple):
    kernel: str
    target: str
    device: str
    digest: str  # of the source, the parameters' types, and the constants and options given
    sizes: str  # of each array, rounded up to powers of two; or after "=", exact and with integers


def size_classes(values: Sequence[Any]) -> str:
    return " ".join(_size_class(x.shape) for x in values if type(x) is Array)


def exact_sizes(values: Sequence[Any]) -> str:
    """For a choice that was seen to be right only on arguments like these."""
    kept = (x for x in values if not isinstance(x, float | np.floating))
    return "=" + " ".join("x".join(map(str, x.shape)) if type(x) is Array else str(x) for x in kept)


@functools.lru_cache(maxsize=1024)
def _size_class(shape: tuple[int, ...]) -> str:
    return "x".join(str(size and 1 << (size - 1).bit_length()) for size in shape)


def device_name(target: str, device: Device) -> str:
    """Of the processor that would run `target` for arrays on `device`. Empty if there is none."""
    if target == "cpu":
        return host.processor_name()
    try:
        return gpus.running(target, device).name
    except LaunchError:
        return ""


def spelled(values: Values) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or "defaults"


def path() -> Path:
    """Apart from the cache, which anyone may delete."""
    if chosen := os.environ.get("TILEWRIGHT_TUNING"):
        return Path(chosen)
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(data, "tilewright", _NAME)


@functools.cache
def saved() -> Mapping[tuple[str, str], dict[Key, Values]]:
    """By kernel and target, as the file stood when this process first looked or last wrote."""
    by_kernel: dict[tuple[str, str], dict[Key, Values]] = {}
    for key, values in _with_those_in_the_cache(read(path())).items():
        by_kernel.setdefault((key.kernel, key.target), {})[key] = values
    return by_kernel


def _with_those_in_the_cache(choices: dict[Key, Values]) -> dict[Key, Values]:
    """Copy choices out of the cache's folder, which was their place once.

    That file stays, since the folder may be shared, or be all that a container keeps.
    """
    former = {} if os.environ.get("TILEWRIGHT_TUNING") else read(cache.folder() / _NAME)
    if former.keys() - choices.keys():
        with contextlib.suppress(Error):  # they serve from where they are
            _update(lambda stored: former | stored)
    return former | choices


def give_up(key: Key, values: Values, problem: str) -> None:
    """Leave a choice unused for the rest of this process, and say so."""
    saved().get((key.kernel, key.target), {}).pop(key, None)
    warnings.warn(
        f"{key.kernel} runs untuned, because {spelled(values)} from {path()} {problem}; "
        "tune it again",
        stacklevel=2,
    )


def reload() -> None:
    saved.cache_clear()
    replays.forget()


def save(key: Key, values: Values, replacing: Key | None = None) -> None:
    """Add or replace one choice, keeping those that other processes have saved meanwhile."""
    _update(lambda stored: {k: x for k, x in stored.items() if k != replacing} | {key: values})
    reload()


def _update(change: Callable[[dict[Key, Values]], dict[Key, Values]]) -> None:
    file = path()
    with _locked(file):
        choices = sorted(change(read(file)).items())
        entries = [{**k._asdict(), "values": v, "checksum": _checksum(k, v)} for k, v in choices]
        text = json.dumps({"version": FORMAT_VERSION, "choices": entries}, indent=1)
        write_atomically(file, f"{text}\n".encode())


def check_writable() -> None:
    """Fail before a search rather than after it."""
    read(path())
    with _locked(path()):
        pass


def read(file: Path) -> dict[Key, Values]:
    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise Error(f"cannot read the tuning file {file}: {error.strerror}") from error
    try:
        document = json.loads(data)
        if (version := document["version"]) > FORMAT_VERSION:
            raise Error(
                f"the tuning file {file} has format version {version}, but this Tilewright reads "
                f"up to {FORMAT_VERSION}; upgrade Tilewright, or delete the file and tune again"
            )
        if version != FORMAT_VERSION:
            raise ValueError(f"its version is {version}")
        return dict(map(_decoded, document["choices"]))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Error(
            f"the tuning file {file} is damaged ({problem}); delete it and tune again"
        ) from error


def _decoded(entry: Mapping[str, Any]) -> tuple[Key, Values]:
    key, values = Key(*(entry[name] for name in Key._fields)), entry["values"]
    if entry["checksum"] != _checksum(key, values):
        raise ValueError(f"a choice for {key.kernel} does not match its checksum")
    return key, values


def _checksum(key: Key, values: Values) -> str:
    return f"{zlib.crc32(json.dumps([key, values], sort_keys=True).encode()):08x}"


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The lock is on a file of its own, since each write replaces the other. It cannot go stale."""
    name = f"{os.path.realpath(file)}.lock"
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            with open(name, "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_named(lock.fileno(), name):
                    continue  # its last holder has removed it
                try:
                    yield
                    return
                finally:
                    os.unlink(name)
                    fcntl.flock(lock, fcntl.LOCK_UN)  # a fork may share the open file
    except OSError as error:
        raise Error(
            f"cannot write the tuning file {file}: {error.strerror}; set TILEWRIGHT_TUNING to "
            "another path"
        ) from error


def _is_named(descriptor: int, name: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(name))
    except FileNotFoundError:
        return False
