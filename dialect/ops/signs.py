"""Which results cannot be negative, given the same of their operands."""

from collections.abc import Iterable

from tilewright.dialect.ops.definition import names_with
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.sign import Sign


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
