"""Reading the source that a command is given."""

from tilewright.errors import Error

STANDARD_INPUT = "-"
MAX_MLIR_BYTES = 4 << 20
MAX_PYTHON_BYTES = 1 << 20  # Python's parser takes hundreds of bytes for each


def name_of(path: str) -> str:
    return "<stdin>" if path == STANDARD_INPUT else path


def read_bytes(path: str, limit: int) -> bytes:
    is_named = path != STANDARD_INPUT
    try:
        with open(path if is_named else 0, "rb", closefd=is_named) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise Error(f"cannot read {name_of(path)}: {error.strerror}") from error
    if len(data) > limit:
        raise Error(f"{name_of(path)} is over the limit of {limit >> 20} MiB for such a source")
    return data


def read_mlir(path: str) -> str:
    try:
        return read_bytes(path, MAX_MLIR_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Error(f"{name_of(path)}:{line}: the file is not UTF-8; save it as that") from error
