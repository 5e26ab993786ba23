"""How the matrix products cover their results with tiles."""

from typing import Any

MULTIPROCESSORS = {
    "sm_90a": 132,
    "sm_80": 108,
    "sm_86": 82,
    "sm_75": 40,
    "gfx942": 304,
    "gfx950": 256,
}
BEFORE_HOPPER = "sm_80", "sm_86", "sm_75"
_BAND = 16  # tile rows that are walked together, so that they share operands in L2


def banded(tile: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The row and the column of a numbered tile, in a kernel."""
    band, within = divmod(tile, _BAND * columns)
    band_rows = min(_BAND, rows - band * _BAND)
    return band * _BAND + within % band_rows, within // band_rows
