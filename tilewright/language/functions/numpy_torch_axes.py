"""NumPy's and PyTorch's functions that work along a tile's axes, by name.

A call that means one thing to NumPy and another to PyTorch is refused.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.functions import (
    along_axis,
    constructors,
    dots,
    elementwise,
    reductions,
    scans,
    sorting,
)
from tilewright.language.values import arithmetic, conversion, dtypes, rows, shapes
from tilewright.language.values.tile import RunTimeValue, Tile, describe

_NUMPYS_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}


@functools.cache
def functions() -> dict[str, Callable[..., Any]]:
    """A name that starts with a package is that package's function only, and no method."""
    synonyms: dict[str, Callable[..., Any]] = {
        "sum": functools.partial(_reduced, "sum"),
        "amax numpy.max": functools.partial(_reduced, "max"),
        "amin numpy.min": functools.partial(_reduced, "min"),
        "max": functools.partial(_extreme, "max"),
        "min": functools.partial(_extreme, "min"),
        "any": functools.partial(_of_truths, "max"),
        "all": functools.partial(_of_truths, "min"),
        "mean": lambda x, axis=None, keepdims=False: reductions.mean(x, axis, _flag(keepdims)),
        "prod": lambda x, axis=None, keepdims=False: scans.reduce(
            conversion.widen(conversion.as_tile(x)), operator.mul, axis, _flag(keepdims)
        ),
        "argmax": lambda x, axis=None, keepdims=False: sorting.argmax(x, axis, _flag(keepdims)),
        "argmin": lambda x, axis=None, keepdims=False: sorting.argmin(x, axis, _flag(keepdims)),
        "cumsum": lambda x, axis=None: scans.cumsum(x, axis),
        "cumprod": lambda x, axis=None: scans.cumprod(x, axis),
        "numpy.sort": lambda x, axis=-1: sorting.sort(x, axis),
        "argsort": lambda x, axis=-1, descending=False, *, kind=None, stable=None: sorting.argsort(
            x, axis, _flag(descending)
        ),
        "dot": _dot,
        "matmul": lambda a, b: dots.dot(a, b),
        "outer": lambda a, b: (
            conversion.as_tile(a).reshape(-1, 1) * conversion.as_tile(b).reshape(-1)
        ),
        "concatenate cat": along_axis.concatenate,
        "stack": along_axis.stack,
        "take_along_axis": along_axis.take_along_axis,
        "broadcast_to": constructors.broadcast_to,
        "numpy.reshape torch.reshape": lambda x, shape: conversion.as_tile(x).reshape(shape),
        "flatten ravel": lambda x: conversion.as_tile(x).reshape(-1),
        "squeeze": _squeezed,
        "unsqueeze expand_dims": _unsqueezed,
        "numpy.transpose": constructors.transpose,
        "swapaxes torch.transpose": _swapped,
        "permute": _permuted,
        "transpose": _transposed,
        "flip": _flipped,
        "tril": lambda x, k=0: _triangle(operator.le, conversion.as_tile(x), k),
        "triu": lambda x, k=0: _triangle(operator.ge, conversion.as_tile(x), k),
    }
    return {name: ours for names, ours in synonyms.items() for name in names.split()}


def in_numpys_words(name: str, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """PyTorch's `max(dim=1)` gives indices too, so there `dim` is no other word for `axis`."""
    if name in ("max", "min"):
        return keywords
    return {_NUMPYS_KEYWORDS.get(key, key): x for key, x in keywords.items()}


def _flag(value: Any) -> bool:
    """Where PyTorch takes one, NumPy takes a `dtype` or an `out`."""
    if not isinstance(value, int | None):
        raise CompileError(f"expected True or False, not {describe(value)}; convert with .astype")
    return bool(value)


def _reduced(kind: str, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    if (row := rows.as_row(x)) is not None:
        return row.reduced(kind, axis, _flag(keepdims))
    result = getattr(reductions, kind)(x, axis, _flag(keepdims))
    if kind == "sum" or result.dtype.kind is not dtypes.Kind.FLOAT:
        return result
    # `tw.max` and `tw.min` skip NaN, and these libraries' do not.
    return elementwise.where(reductions.max(x != x, axis, keepdims), math.nan, result)


def _of_truths(kind: str, x: Any, axis: Any = None, keepdims: Any = False) -> Any:
    return _reduced(kind, rows.mapped(conversion.convert, x, dtypes.boolean), axis, keepdims)


def _extreme(
    kind: str, x: Any, dim: Any = None, *, axis: Any = None, keepdims: Any = False, keepdim: Any = 0
) -> Any:
    if isinstance(dim, RunTimeValue | float):
        return rows.mapped(getattr(elementwise, f"{kind}imum"), x, dim)
    if dim is not None:
        raise CompileError(
            f"PyTorch's `{kind}` gives indices too, and NumPy's does not; write `axis={dim}` for "
            f"the values, and tw.arg{kind} for the indices"
        )
    return _reduced(kind, x, axis, keepdims or keepdim)


def _dot(a: Any, b: Any) -> Any:
    """To a mod's author, a piece is a scalar and a row is a vector."""
    ranks = [x.ndim if isinstance(x, Tile) else int(isinstance(x, RunTimeValue)) for x in (a, b)]
    if 0 in ranks:
        return arithmetic.binary("*", a, b)
    if ranks == [1, 1] or any(map(rows.is_piece, (a, b))):
        return _reduced("sum", arithmetic.binary("*", a, b), -1)
    if max(ranks) > 2:
        raise CompileError("`dot` takes vectors and matrices; for batches write `a @ b`")
    return dots.dot(a, b)


def _squeezed(x: Any, axis: Any = None) -> Tile:
    tile = conversion.as_tile(x)
    axes = range(tile.ndim) if axis is None else shapes.as_axes(axis, tile)
    return tile.reshape([n for k, n in enumerate(tile.shape) if n > 1 or k not in axes])


def _unsqueezed(x: Any, axis: Any) -> Any:
    tile = conversion.as_tile(x)
    return rows.Row(lambda _: tile) if rows.is_piece(tile) else along_axis.stack([tile], axis)


def _swapped(x: Any, first: Any, second: Any) -> Tile:
    tile = conversion.as_tile(x)
    [a], [b] = (shapes.as_axes([axis], tile) for axis in (first, second))
    return shapes.transpose(tile, [{a: b, b: a}.get(k, k) for k in range(tile.ndim)])


def _permuted(x: Any, *axes: Any) -> Tile:
    return constructors.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def _transposed(x: Any, *axes: Any) -> Tile:
    """PyTorch's method swaps two axes, and NumPy's lists them all."""
    tile = conversion.as_tile(x)
    if len(axes) == tile.ndim == 2 and shapes.as_axes(axes, tile) == (0, 1):
        raise CompileError(f"`transpose{axes}` swaps in PyTorch but not in NumPy; write `.T`")
    return _swapped(tile, *axes) if len(axes) == 2 else _permuted(tile, *axes)


def _flipped(x: Any, axis: Any = None) -> Tile:
    tile = conversion.as_tile(x)
    axes = range(tile.ndim) if axis is None else shapes.as_axes(axis, tile)
    return tile[tuple(slice(None, None, -1 if k in axes else None) for k in range(tile.ndim))]


def _triangle(is_kept: Callable[[Any, Any], Any], tile: Tile, diagonal: Any) -> Tile:
    [row, column] = shapes.as_axes([-2, -1], tile)
    offset = along_axis.positions(tile.shape, column) - along_axis.positions(tile.shape, row)
    return elementwise.where(is_kept(offset, diagonal), tile, tile.new_zeros(()))
