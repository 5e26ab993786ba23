"""Checks attention's keyword options, and turns them into a variant."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.dialect.formats import check_precision
from tilewright.errors import LaunchError
from tilewright.ops.flash.batches import Batch
from tilewright.ops.flash.dropout import dropout_of
from tilewright.ops.flash.indices import longest
from tilewright.ops.flash.variant import (
    SMALLEST_FUSED_SCALE,
    Items,
    Mask,
    Scoring,
    Softcap,
    Variant,
)
from tilewright.ops.operands import with_an_axis
from tilewright.ops.views import broadcast
from tilewright.runtime.arrays import Array
from tilewright.runtime.elements import FLOATS

_LARGEST_F32 = float(np.finfo(np.float32).max)
_LARGEST_LOGISTIC_CAP = 256  # up to here, that form's error is below the rounding of 16-bit inputs
_FAR = 2**29  # a position, a diagonal and a window's side add up within i32
_MOST_SPLITS = 1024
_POSITIONS = "i32", "i16", "i64", "i8", "u8"


@dataclasses.dataclass(slots=True)
class Options:
    """The options of every entry point, as the caller gave them."""

    scale: Any = None
    diagonal: Any = None
    causal: Any = False
    window: Any = None
    softcap: Any = None
    softcap_kind: Any = "tanh"
    bias: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    dropout_p: Any = 0.0
    seed: Any = None
    score_mod: Any = None
    mask_mod: Any = None
    prefix_len: Any = None
    token_pos_in_items: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    origin: Any = None
    precision: Any = "exact"
    splits: Any = None
    deterministic: Any = False
    return_lse: Any = False


_NAMES = [field.name for field in dataclasses.fields(Options)]


def options_of(op: str, given: Mapping[str, Any]) -> Options:
    for name in given:
        if name not in _NAMES:
            raise LaunchError(f"{op} has no option '{name}'; it has {', '.join(_NAMES)}")
    options = Options(**given)
    for name in ("causal", "deterministic", "return_lse"):
        if not isinstance(flag := getattr(options, name), int | np.integer | np.bool_ | None):
            raise LaunchError(f"{name} is a {type(flag).__name__}; it must be True or False")
    for name in ("score_mod", "mask_mod"):
        if (function := getattr(options, name)) is not None and not callable(function):
            raise LaunchError(f"{name} is a {type(function).__name__}; it must be a function")
    check_precision(options.precision)
    if options.splits is not None:
        options.splits = _integer(options.splits, "splits", 1, _MOST_SPLITS)
    return options


def variant_of(options: Options, q: Array, k: Array, batch: Batch) -> Variant:
    dropout = None
    if options.seed is not None or not isinstance(options.dropout_p, float) or options.dropout_p:
        dropout = dropout_of(options.dropout_p, options.seed)
    scoring, mask = _scoring(options, q, k, batch), _mask(options, batch)
    if (origin := _origin(options.origin)) is not None:
        if options.score_mod is not None:
            scoring = scoring._replace(origin=origin)
        if options.mask_mod is not None:
            mask = mask._replace(origin=origin)
        dropout = dropout and dropout._replace(origin=origin)
    return Variant(mask, scoring, dropout if options.dropout_p else None)


def _origin(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise LaunchError(f"origin is {given!r}; it must be a pair, (sequence, head)")
    return tuple(_integer(x, "a part of origin", 0, _FAR) for x in given)


def _mask(options: Options, batch: Batch) -> Mask:
    diagonal, window = options.diagonal, options.window
    if diagonal is not None:
        diagonal = _integer(diagonal, "diagonal", -_FAR, _FAR)
    left = right = None
    if window is not None:
        if not isinstance(window, tuple | list) or len(window) != 2:
            raise LaunchError(f"window is {window!r}; it must be a pair, (left, right)")
        left, right = _side(window[0], "left"), _side(window[1], "right")
    items = _items(options.prefix_len, options.token_pos_in_items, batch.size())
    if options.causal or items is not None:
        right = 0
    return Mask(diagonal, left, right, items, options.mask_mod)


def _side(side: Any, name: str) -> int | None:
    if side is None:
        return None
    reach = _integer(side, f"the {name} side of window", -1, 2**63 - 1)
    return None if reach == -1 else min(reach, 2 * _FAR)


def _items(prefix_len: Any, token_pos: Any, sequences: int) -> Items | None:
    if prefix_len is None and token_pos is None:
        return None
    if prefix_len is None or token_pos is None:
        missing = "prefix_len" if prefix_len is None else "token_pos_in_items"
        raise LaunchError(f"prefix_len and token_pos_in_items go together; pass {missing} too")
    if isinstance(prefix_len, numbers.Number):
        prefix_len = _integer(prefix_len, "prefix_len", 0, 2 * _FAR)
    else:
        prefix_len = _array(prefix_len, "prefix_len", _POSITIONS, (sequences,), "(B,)")
    name = "token_pos_in_items"
    token_pos = with_an_axis(token_pos, name, _POSITIONS)
    return Items(prefix_len, broadcast(token_pos, name, (sequences, token_pos.shape[-1]), "(B, L)"))


def _scoring(options: Options, q: Array, k: Array, batch: Batch) -> Scoring:
    heads, kv_heads = q.shape[2], k.shape[2]
    scale = max(q.shape[3], 1) ** -0.5 if options.scale is None else _finite(options.scale, "scale")
    q_scale = scale_of(options.q_scale, "q_scale", B=batch.size(), H=heads)
    k_scale = scale_of(options.k_scale, "k_scale", B=batch.size(), Hk=kv_heads)
    if isinstance(q_scale, float):
        scale, q_scale = _finite(scale * q_scale, "scale * q_scale"), None
    if isinstance(k_scale, float):
        scale, k_scale = _finite(scale * k_scale, "scale * k_scale"), None
    softcap = _softcap(options.softcap, options.softcap_kind, q.element)

    # The softmax step can apply a factor for free, but only a positive one keeps the maximum.
    last = scale if softcap is None else 2 * softcap.limit
    is_known = softcap is not None or (q_scale is None and k_scale is None)
    is_last = options.bias is None and options.score_mod is None
    return Scoring(
        scale,
        last if is_known and is_last and last > SMALLEST_FUSED_SCALE else None,
        q_scale,
        k_scale,
        scale_of(options.v_scale, "v_scale", B=batch.size(), Hk=kv_heads),
        softcap,
        None if options.bias is None else _bias(options.bias, heads, batch),
        _array(options.alibi_slopes, "alibi_slopes", FLOATS, (batch.size(), heads), "(B, H)"),
        options.score_mod,
        _array(options.sinks, "sinks", FLOATS, (heads,), "(H,)"),
    )


def _softcap(limit: Any, kind: Any, element: str) -> Softcap | None:
    if not isinstance(kind, str) or kind not in ("tanh", "softsign"):
        raise LaunchError(f"softcap_kind is {kind!r}; it must be 'tanh' or 'softsign'")
    if limit is None:
        return None
    limit = _finite(limit, "softcap")
    if not SMALLEST_FUSED_SCALE < limit < _LARGEST_F32 / 2:
        raise LaunchError(f"softcap is {limit}; it must be a positive f32, or None for no cap")
    is_cheap = kind == "tanh" and element != "f32" and limit <= _LARGEST_LOGISTIC_CAP
    return Softcap(limit, "logistic" if is_cheap else kind)


def _bias(value: Any, heads: int, batch: Batch) -> Array:
    bias = with_an_axis(value, "bias", FLOATS)
    lengths = [batch.queries, batch.keys]
    if not batch.is_dense():  # it may be any size that holds the longest sequence
        needed = longest(batch)
        for axis, size in enumerate((1, *bias.shape)[-2:]):
            if size != 1:
                lengths[axis] = max(size, needed[axis])
    bias = broadcast(bias, "bias", (batch.size(), heads, *lengths), "(B, H, Sq, Sk)")
    # An array with a stride of zero is not aligned, and would be read an element at a time.
    axes = [(size if step else min(size, 1), step) for size, step in zip(bias.shape, bias.strides)]
    axes[2:] = [*(axes[2:3] if bias.strides[2] else ()), (bias.shape[3], bias.strides[3])]
    return bias.with_axes(*zip(*axes))


def scale_of(value: Any, name: str, **axes: int) -> Array | float | None:
    """A number, or an array with both of these axes or only the last."""
    if value is None or isinstance(value, numbers.Number):
        return None if value is None else _finite(value, name)
    if set((scale := with_an_axis(value, name, ["f32"])).shape) == {1}:
        scale = scale.with_axes((1,), (1,))
    names, sizes = zip(*list(axes.items())[-len(scale.shape) :])
    return broadcast(scale, name, sizes, str(names).replace("'", ""))


def _array(value: Any, name: str, elements: Any, shape: tuple[int, ...], axes: str) -> Array | None:
    if value is None:
        return None
    return broadcast(with_an_axis(value, name, elements), name, shape, axes)


def _finite(value: Any, name: str) -> float:
    is_real: bool = isinstance(value, numbers.Real)
    if not is_real or not abs(value if isinstance(value, int) else float(value)) <= _LARGEST_F32:
        raise LaunchError(f"{name} is {value!r}; it must be a finite number")
    return float(value)


def _integer(value: Any, name: str, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise LaunchError(f"{name} is {value!r}; it must be an integer from {least} to {most}")
    return int(value)
