"""Arguments as the command line gives them: numbers, shapes and .npy files."""

import contextlib
import io
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.cli.sources import Source
from tilewright.errors import Error
from tilewright.runtime.arrays import describe
from tilewright.runtime.elements import DTYPES, FLOATS, FP8, narrowed
from tilewright.runtime.storage.files import write_atomically

Pairs = Sequence[tuple[str, str]]

_WORDS = {"true": True, "false": False, "none": None}
_SHAPE = re.compile(rf"(\d{{1,10}}(?:x\d{{1,10}})*)(?:x({'|'.join(DTYPES)}))?", re.ASCII)
_RAW_BF16 = np.dtype("V2")  # what np.save makes of ml_dtypes.bfloat16
_RAW_FP8 = np.dtype("V1")
_NOT_IN_NPY = ("bf16", *FP8)


def literal(text: str) -> Any:
    """A number, a truth value or None, or else the text itself."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.lower(), text)


def check_names(pairs: Pairs, names: Collection[str], kind: str) -> None:
    seen = set()
    for name, _ in pairs:
        if name not in names:
            raise Error(f"the kernel has no {kind} '{name}'; it has {', '.join(names) or 'none'}")
        if name in seen:
            raise Error(f"'{name}' is given twice")
        seen.add(name)


def given_arguments(source: Source, inputs: Pairs, zeros: Pairs) -> dict[str, Any]:
    """What `--input` and `--zeros` say."""
    check_names([*inputs, *zeros], source.names, "parameter")
    given = {name: _zeros(name, text, source.element(name)) for name, text in zeros}
    for name, text in inputs:
        value, element = literal(text), source.element(name)
        if name not in source.constants and not isinstance(value, int | float):
            value = _read_array(text, element)
        elif type(value) is int and element in FLOATS:
            value = float(text)
        given[name] = value
    return given


def _zeros(name: str, text: str, element: str | None) -> Any:
    if not (match := _SHAPE.fullmatch(text)):
        raise Error(f"--zeros {name} takes a shape such as 4x8 or 4x8xf32, not '{text}'")
    if not (element := match[2] or element):
        raise Error(f"'{name}' has no example to take its type from; write {name}={text}xf32")
    try:
        return np.zeros([int(size) for size in match[1].split("x")], DTYPES[element])
    except (MemoryError, ValueError) as error:
        raise Error(f"cannot allocate {name}={text}: {error}") from error


def _read_array(path: str, element: str | None) -> Any:
    try:
        # Mapping checks the header against the file's size before anything is allocated.
        stored = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # NumPy's header parser raises many kinds
        raise Error(f"{path} is not a whole .npy file of numbers: {error}") from error
    array = np.array(stored, stored.dtype.newbyteorder("="))
    if array.dtype == _RAW_BF16:
        array = array.view(DTYPES["bf16"])
    if element in FP8 and array.dtype in (_RAW_FP8, np.uint8):
        array = array.view(DTYPES[element])
    if element in _NOT_IN_NPY and array.dtype == np.float32:
        array = narrowed(array, element)
    return array if array.ndim else array[()]


def write_array(path: str, array: np.ndarray) -> None:
    """The format has no bf16 or fp8, so those are written as f32, which holds them exactly."""
    dtype = np.float32 if array.dtype in map(DTYPES.get, _NOT_IN_NPY) else array.dtype
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array, dtype), allow_pickle=False)
    write_atomically(path, buffer.getvalue())


def resized_outputs(
    example: Mapping[str, Any], given: Mapping[str, Any], written: Collection[str]
) -> dict[str, np.ndarray]:
    """Zeros in place of the example's outputs, where the given arrays have outgrown them.

    An output's axis follows the axes that were as long as it in the example, if those still agree.
    """
    became: dict[int, set[int]] = {}
    for name, old in example.items():
        if name in given or name not in written:
            for before, after in zip(_shape(old), _shape(given.get(name, old))):
                became.setdefault(before, set()).add(after)

    resized = {}
    for name in written:
        if name in given or name not in example:
            continue
        choices = [became.get(size, {size}) for size in _shape(example[name])]
        if any(len(sizes) > 1 for sizes in choices):
            shape = " x ".join("/".join(map(str, sorted(sizes))) for sizes in choices)
            raise Error(
                f"the inputs differ from the example's, and leave the shape of '{name}' open "
                f"({shape}); state it with --zeros {name}=SHAPE"
            )
        new = tuple(min(sizes) for sizes in choices)
        if new != _shape(example[name]):
            resized[name] = np.zeros(new, DTYPES[describe(example[name]).element])
    return resized


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
