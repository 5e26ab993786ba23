"""What an error advises, where that depends on the values that caused it.

Each remedy starts with "; ", or is empty if none is known to help.
"""

from typing import Any

from tilewright import language
from tilewright.language import trees
from tilewright.language.values import dtypes
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import RunTimeValue, Tile

# What others call our functions, or how to write theirs.
_SPELLINGS = {
    "mm bmm einsum": "write `a @ b`",
    "view": "use .reshape, or tw.bitcast for another type",
    "expand repeat tile": "use tw.broadcast_to",
    "gather": "use tw.take_along_axis",
    "roll": "use tw.concatenate",
    "var std norm": "write it with tw.sum or tw.mean",
    "softmax log_softmax logsumexp logaddexp": "write it with tw.max, tw.exp and tw.sum",
    "tan": "write `tw.sin(x) / tw.cos(x)`",
    "isnan": "write `x != x`",
    "isinf": "write `abs(x) == math.inf`",
    "pow": "write `x ** y`",
    "fabs": "use `abs`",
    "ones empty": "use tw.full",
    "float16 float32 int8 int16 int32 uint32 int64": "use .astype",
}
_BY_NAME = {name: advice for names, advice in _SPELLINGS.items() for name in names.split()}
# Python's functions that would go through a tile's elements.
OF_BUILTIN = {
    "sum": "tw.sum adds up a tile",
    "any": "write `t.any()`",
    "all": "write `t.all()`",
    "sorted": "tw.sort sorts a tile",
}


def for_function(name: Any) -> str:
    """For another library's function or method, which has no meaning at run time."""
    if name in language.__all__:
        return f"; use tw.{name}"
    return f"; {_BY_NAME[name]}" if name in _BY_NAME else "; write it with tw's functions"


def for_attribute(owner: Any, name: str) -> str:
    if isinstance(owner, RunTimeValue) and not isinstance(owner, Tile):
        return "; index it to load a tile" * (hasattr(Tile, name) or name in language.__all__)
    return for_function(name) * (name in language.__all__ or name in _BY_NAME)


def for_operand(value: Any) -> str:
    """For what is no number, scalar or tile."""
    if isinstance(value, RunTimeValue):
        return "; index it to load a tile, with a slice such as `:N` for each axis that is left"
    return "; make a tile of it with tw.stack" * isinstance(value, tuple | list)


def for_index(value: Any) -> str:
    """For what is no integer."""
    if isinstance(value, tuple | list):
        return "; unpack it with `*`, or make a tile of it with tw.stack"
    if isinstance(value, Tile) and value.dtype.kind is Kind.BOOLEAN and value.shape:
        return "; to mask an access, index with `tw.where(mask, indices, -1)`"
    if isinstance(value, Tile | float):
        return "; divide with `//` or tw.cdiv, or convert with `int`"
    return ""


def for_condition(value: RunTimeValue) -> str:
    if isinstance(value, Tile):
        return "; for tiles, use tw.where and the operators &, | and ~, or reduce with `.any()`"
    return "; index it, or ask whether it `is None`"


def for_mismatch(first: Any, second: Any) -> str:
    """For a variable's two values, which no run-time value can stand for."""
    if first is None or second is None:
        return _for_leaves(first, second)
    if trees.structure(first) != trees.structure(second):
        return (
            "; a tuple, list or dict keeps its length and keys at run time, so fill it first, "
            "or unroll the loop with tw.unroll"
        )
    for a, b in zip(trees.leaves(first), trees.leaves(second)):
        if a is not b and (remedy := _for_leaves(a, b)):
            return remedy
    return ""


def _for_leaves(a: Any, b: Any) -> str:
    from tilewright.language.values import (
        chosen_views,  # which imports this module, by way of tiles
    )

    if a is None or b is None:
        return (
            "; None is compile-time, so start from a value such as 0, and keep a boolean beside it"
        )
    if isinstance(a, Tile) and isinstance(b, Tile):
        wrong = [f"shape with tw.broadcast_to or tw.full({b.shape}, ...)"] * (a.shape != b.shape)
        wrong += [f"type with .astype(tw.{dtypes.promote(a.dtype, b.dtype)})"] * (
            a.dtype != b.dtype
        )
        return f"; give both one {' and '.join(wrong)}" * bool(wrong)
    if all(isinstance(x, Tile) or dtypes.as_number(x) is not None for x in (a, b)):
        return ""
    if any(isinstance(x, RunTimeValue) and not isinstance(x, Tile) for x in (a, b)):
        if chosen_views.Choice.between(a, b):
            return ""
        return (
            "; only whole arrays of one type and rank are chosen at run time, so index each and "
            "choose between the tiles, or use another variable"
        )
    if type(a) is type(b) is str and a == b:
        return ""
    return (
        "; only numbers, tiles and arrays are chosen at run time, so use it inside each side, "
        "or choose with a keyword-only parameter"
    )
