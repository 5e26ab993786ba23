"""Which results cannot be negative, given the same of their operands."""

import enum
from collections.abc import Iterable

from tilewright.dialect.ops.definition import names_with
from tilewright.dialect.ops.traits import Trait


class Sign(enum.IntEnum):
    """An index that overflows is far below zero, and so out of range like any large one. But a
    hash overflows on purpose, and a shift or a division then makes a small negative number."""

    UNKNOWN = 0
    NONNEGATIVE_OR_OVERFLOWED = 1
    NONNEGATIVE = 2


def sign_of(name: str, operands: Iterable[int]) -> Sign:
    """Of the results of the op with this name, from the signs of its operands."""
    if name in names_with(Trait.SHRINKS):
        operands = (x if x == Sign.NONNEGATIVE else Sign.UNKNOWN for x in operands)
    sign: int = Sign.NONNEGATIVE if name in names_with(Trait.NONNEGATIVE) else Sign.UNKNOWN
    if name == "arith.select":
        sign = min(list(operands)[1:])
    elif name in names_with(Trait.NONNEGATIVE_IF_ALL):
        sign = min(operands)
    elif name in names_with(Trait.NONNEGATIVE_IF_ANY):
        sign = max(operands)
    if name in names_with(Trait.OVERFLOWS):
        sign = min(sign, Sign.NONNEGATIVE_OR_OVERFLOWED)
    return Sign(sign)
