"""What `tile.print` writes for a value."""

import re
from typing import Any

import numpy as np

STYLE_RULE = "a format such as 8d, 04x or +.3f, which has a point or e, f or g only for floats"
_STYLES = {
    False: re.compile(r"[+ ]?#?[0-9]{0,3}[bdx]?"),
    True: re.compile(r"[+ ]?[0-9]{0,3}(\.[0-9]{1,2})?[efg]?"),
}


def is_style(style: str, is_float: bool) -> bool:
    """Whether a format specification of Python's is among those that suit the element type."""
    return bool(_STYLES[is_float].fullmatch(style))


def shown(value: Any, style: str | None) -> str:
    """As NumPy prints it, so `np.set_printoptions` says how much of a large tile appears."""
    array = np.asarray(value)
    if array.dtype.kind not in "bi":
        array = array.astype(np.float32)  # exactly; NumPy cannot align narrower floats
    if style is None:
        return str(array)
    styled: Any = {"all": lambda x: format(x.item(), style)}  # NumPy's type for this is private
    return np.array2string(array, formatter=styled)
