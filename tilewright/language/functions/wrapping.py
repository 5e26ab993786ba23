"""`tw.wrapping`, under which a negative index counts from the end of an array."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tilewright.dialect.sign import Sign
from tilewright.language import active
from tilewright.language.values.tile import Tile


class Wrapping(contextlib.ExitStack):
    def __init__(self, nonnegative: Sequence[Any]) -> None:
        super().__init__()
        self._handles = [x.handle for x in nonnegative if isinstance(x, Tile)]

    def __enter__(self) -> "Wrapping":
        self._set(active.builder(), "wraps_indices", True)
        for handle in self._handles:
            self._set(handle, "sign", Sign.NONNEGATIVE)
        return self

    def _set(self, owner: Any, flag: str, value: Any) -> None:
        self.callback(setattr, owner, flag, getattr(owner, flag))
        setattr(owner, flag, value)


def wrapping(*nonnegative: Any) -> Wrapping:
    """In a `with` statement, make negative indices into arrays count from the end, as in NumPy.

    That costs a comparison for each index, but for those among `nonnegative` and their sums.
    """
    return Wrapping(nonnegative)
