"""Counter-based random numbers, and the high half of a product, on which they rest."""

from typing import Any

from tilewright.errors import CompileError
from tilewright.language.values import arithmetic, conversion, dtypes
from tilewright.language.values.dtypes import i64, u32
from tilewright.language.values.tile import Tile, constant_int, describe

_ROUNDS = 10
_WORDS = 4
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 2**32 - 1


def mulhi(a: Any, b: Any) -> Tile:
    """The high half of the product of two integers, both signed or both `u32`."""
    x, y = arithmetic.integers("tw.mulhi", [a, b])
    if x.dtype != u32 and any(isinstance(each, Tile) and each.dtype == u32 for each in (a, b)):
        raise CompileError("tw.mulhi cannot mix u32 with a signed type; convert one with .astype")
    if x.dtype != i64:
        wide = i64 if x.dtype.bits == 32 else dtypes.i32
        return (x.astype(wide) * y.astype(wide) >> x.dtype.bits).astype(x.dtype)
    (x_low, x_high), (y_low, y_high) = ((each & _LOW, each >> 32) for each in (x, y))
    first = x_high * y_low + (x_low * y_low >> 32 & _LOW)
    second = x_low * y_high + (first & _LOW)
    return x_high * y_high + (first >> 32) + (second >> 32)


def random(seed: Any, counter: Any, dtype: Any = dtypes.f32, *, count: Any = None) -> Any:
    """Philox4x32-10: for each counter an f32 that is uniform in [0, 1), or the bits of a `u32`.

    `counter` is an integer or a tuple of them, of 128 bits in all. With `count` from 1 to 4, the
    result is a tuple of that many, for the cost of one.
    """
    if (dtype := dtypes.as_dtype(dtype)) not in (dtypes.f32, u32):
        raise CompileError(f"tw.random gives f32 or u32, not {dtype}; convert one with .astype")
    if count is not None and not 1 <= constant_int(count, "`count`") <= _WORDS:
        raise CompileError(f"tw.random's `count` is from 1 to {_WORDS}, not {count}")
    parts = counter if isinstance(counter, tuple | list) else [counter]
    words = [word for part in parts for word in _words_of(part, "counter")]
    if not 1 <= len(words) <= _WORDS:
        raise CompileError(
            f"tw.random's counter has 1 to {_WORDS} words of 32 bits, not {len(words)}; "
            "an i64 takes two"
        )
    words += [conversion.constant(0, u32)] * (_WORDS - len(words))
    results = _philox(words, _words_of(seed, "seed", is_wide=True))[: count or 1]
    if dtype == dtypes.f32:
        results = [(word >> 8).astype(dtype) * 2.0**-24 for word in results]
    return results[0] if count is None else tuple(results)


def _words_of(value: Any, what: str, is_wide: bool = False) -> list[Tile]:
    """One, or two for 64 bits, the low one first."""
    if not conversion.is_integer(value):
        raise CompileError(f"tw.random's {what} must be an integer, not {describe(value)}")
    if isinstance(value, Tile):
        is_wide = is_wide or value.dtype == i64
        halves = [value, value.astype(i64) >> 32] if is_wide else [value]
        return [half.astype(u32) for half in halves]
    if not -(2**63) <= (number := int(value)) < 2**64:
        raise CompileError(f"tw.random's {what} has at most 64 bits, but is {number}")
    shifts = (0, 32) if is_wide or not -(2**31) <= number <= _LOW else (0,)
    return [conversion.constant(number >> shift & _LOW, u32) for shift in shifts]


def _philox(words: list[Tile], key: list[Tile]) -> list[Tile]:
    for _ in range(_ROUNDS):
        # One wide product gives both halves.
        first, second = (x.astype(i64) * factor for x, factor in zip(words[::2], _MULTIPLIERS))
        words = [
            (second >> 32).astype(u32) ^ words[1] ^ key[0],
            second.astype(u32),
            (first >> 32).astype(u32) ^ words[3] ^ key[1],
            first.astype(u32),
        ]
        key = [half + step for half, step in zip(key, _KEY_STEPS)]
    return words
