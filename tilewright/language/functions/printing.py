"""Python's `print` and f-strings, on run-time values."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from tilewright.dialect.printing import STYLE_RULE, is_style
from tilewright.errors import CompileError
from tilewright.language import active, trees
from tilewright.language.values import dtypes, shapes
from tilewright.language.values.tile import Tile, describe

_SHOWN_AS = {dtypes.u32: dtypes.i64, dtypes.f4e2m1: dtypes.f32}  # tile IR lacks these


class _Field(NamedTuple):
    tile: Tile
    style: str = ""


class _Text(str):
    """An f-string that holds run-time values. In messages it shows their types."""

    parts: Sequence[str | _Field]

    def __new__(cls, text: str, parts: Sequence[str | _Field] = ()) -> "_Text":
        self = super().__new__(cls, text)
        self.parts = parts
        return self

    def _refuse(self, *_: Any) -> NoReturn:
        raise text_refusal()

    __eq__ = __ne__ = __hash__ = __contains__ = __getitem__ = __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


def text_refusal() -> CompileError:
    return CompileError(
        "text that shows a run-time value can only be printed; build it with an f-string, and "
        "compare the value itself"
    )


def shows_run_time_values(values: Sequence[Any]) -> bool:
    return any(isinstance(leaf, Tile | _Text) for leaf in trees.leaves(list(values)))


def formatted(value: Any, style: str) -> str:
    """One field of an f-string."""
    if isinstance(value, _Text | tuple | list) and not style:
        return joined(_parts(value))
    if not isinstance(value, Tile):
        return format(value, style)
    if not is_style(style, value.dtype.kind is dtypes.Kind.FLOAT):
        raise CompileError(f"cannot show {value!r} as `{style}`; use {STYLE_RULE}")
    return joined([_Field(value, style)])


def joined(pieces: Iterable[str | _Field]) -> str:
    parts = [part for x in pieces for part in (x.parts if isinstance(x, _Text) else [x])]
    text = "".join(x if isinstance(x, str) else repr(x.tile) for x in parts)
    return _Text(text, parts) if any(isinstance(x, _Field) for x in parts) else text


def print(
    *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: Any = False
) -> None:
    """Print at run time, or at compile time if there is a `file`."""
    if file is not None:
        return builtins.print(*values, sep=sep, end=end, file=file, flush=flush)
    for name, value in (("sep", sep), ("end", end)):
        if not isinstance(value, str | None):
            raise CompileError(f"`{name}` must be None or a string, not {describe(value)}")
    text = ""
    for part in [*_separated(values, " " if sep is None else sep), "\n" if end is None else end]:
        if isinstance(part, str):
            text += part
        else:
            tile = part.tile.astype(_SHOWN_AS.get(part.tile.dtype, part.tile.dtype))
            _emit(text, [shapes.materialize(tile, range(tile.ndim))], part.style or None)
            text = ""
    _emit(text, [])


def _emit(text: str, operands: list, style: str | None = None) -> None:
    active.builder().emit("tile.print", operands, text=text, style=style)


def _separated(values: Iterable[Any], separator: str) -> Iterator[str | _Field]:
    for number, value in enumerate(values):
        yield separator if number else ""
        yield from _parts(value)


def _parts(value: Any) -> Sequence[str | _Field]:
    if isinstance(value, Tile):
        return [_Field(value)]
    if isinstance(value, _Text):
        return value.parts
    if isinstance(value, tuple | list):
        inner = list(_separated(value, ", "))
        if any(isinstance(x, _Field) for x in inner):
            if isinstance(value, list):
                return ["[", *inner, "]"]
            return ["(", *inner, ",)" if len(value) == 1 else ")"]
    return [str(value)]
