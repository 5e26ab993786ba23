"""The files that hold compiled code.

A file is `_MAGIC`, the format version (4 bytes, little-endian), the SHA-256 of the rest, then the
length of a JSON description (8 bytes), that description, and the binary. Version 2 is an artifact,
and version 3 a chain.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.storage.files import PathName, checked_path, write_atomically

_MAGIC = b"TILEWRIGHT\r\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sI32s")
_LENGTH = struct.Struct("<Q")


def write(path: PathName, version: int, description: Mapping[str, Any], binary: bytes) -> None:
    text = json.dumps(description).encode()
    body = _LENGTH.pack(len(text)) + text + binary
    write_atomically(path, _HEADER.pack(_MAGIC, version, hashlib.sha256(body).digest()) + body)


def read(path: PathName, decoders: Mapping[int, Callable[[dict[str, Any], bytes], Any]]) -> Any:
    """What the decoder for the file's version makes of its description and its binary."""
    path = checked_path(path)
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if not header.startswith(_MAGIC):
                raise Error(f"{path} is not a Tilewright artifact")
            body = file.read()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error

    damaged = f"{path} is truncated or damaged; compile it again"
    if len(header) < _HEADER.size:
        raise Error(damaged)
    _, version, checksum = _HEADER.unpack(header)
    if version > max(decoders):
        raise Error(
            f"{path} has format version {version}, but this Tilewright reads up to "
            f"{max(decoders)}; upgrade Tilewright, or compile it again"
        )
    if version not in decoders or checksum != hashlib.sha256(body).digest():
        raise Error(damaged)
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        described = json.loads(body[_LENGTH.size : end], object_hook=_with_tuples)
        return decoders[version](described, body[end:])
    except (AttributeError, KeyError, TypeError, ValueError, struct.error) as error:
        raise Error(damaged) from error


def _with_tuples(described: dict[str, Any]) -> dict[str, Any]:
    return {key: _tupled(x) for key, x in described.items()}


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value
