"""How the matrix products cover their results with tiles."""

from typing import Any

MULTIPROCESSORS = {"sm_90a": 132, "gfx942": 304, "gfx950": 256}
_BAND = 16  # tile rows that are walked together, so that they share operands in L2


def banded(tile: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The row and the column of a numbered tile, in a kernel."""
    band, within = divmod(tile, _BAND * columns)
    band_rows = min(_BAND, rows - band * _BAND)
    return band * _BAND + within % band_rows, within // band_rows
