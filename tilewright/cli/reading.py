"""Reading the source that a command is given."""

from tilewright.errors import Error

STANDARD_INPUT = "-"
_MAX_BYTES = 16 << 20


def name_of(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


def read_bytes(path: str) -> bytes:
    is_named = path != STANDARD_INPUT
    try:
        with open(path if is_named else 0, "rb", closefd=is_named) as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read {name_of(path)}: {error.strerror}") from error
    if len(data) > _MAX_BYTES:
        raise Error(f"{name_of(path)} is over the limit of {_MAX_BYTES} bytes for a source")
    return data


def read_text(path: str) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Error(f"{name_of(path)}:{line}: the file is not UTF-8; save it as that") from error
