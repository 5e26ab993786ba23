"""Counts a launch's programs from the formula for its grid, and refuses too many."""

import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from tilewright.errors import LaunchError
from tilewright.runtime.signature import Formula

OPERATIONS: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "minsi": min,
    "maxsi": max,
    "extsi": int,
    "trunci": int,
}
_CODES = {8: "b7x", 16: "h6x", 32: "i4x", 64: "q"}


class Grid:
    def __init__(self, kernel: str, formula: Formula) -> None:
        self.kernel, self._formula = kernel, formula
        widths = {x[0]: bits for name, bits, x in formula if name == "word"}
        self.words = sorted(widths)  # those that the extents depend on
        count = max(widths, default=-1) + 1
        fields = (_CODES[widths[i]] if i in widths else "8x" for i in range(count))
        self._read = struct.Struct("=" + "".join(fields)).unpack_from
        self._checked = functools.lru_cache(maxsize=256)(self._check)

    def check(self, words: Any) -> int | None:
        """The number of programs, if there is a formula, for a buffer of packed arguments."""
        return self._checked(self._read(words))

    def _check(self, given: tuple[int, ...]) -> int | None:
        words, values = dict(zip(self.words, given)), list[int]()
        for name, bits, operands in self._formula:
            if name == "grid":
                return self._check_count([max(values[i], 0) for i in operands])
            elif name in ("constant", "word"):
                values.append(operands[0] if name == "constant" else words[operands[0]])
            elif name.endswith("divsi") and not values[operands[1]]:
                raise LaunchError(f"the grid of {self.kernel} divides {values[operands[0]]} by 0")
            else:
                values.append(value := OPERATIONS[name](*(values[i] for i in operands)))
                if not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
                    raise LaunchError(
                        f"the grid of {self.kernel} is computed from {value}, which does not fit "
                        f"in i{bits}; give each program more work, or launch on parts of the arrays"
                    )
        return None

    def _check_count(self, extents: list[int]) -> int:
        if (count := math.prod(extents)) >= 2**31:
            raise LaunchError(
                f"the grid {extents} of {self.kernel} has {count} programs, and must have under "
                "2^31; give each program more work, or launch on parts of the arrays"
            )
        return count
