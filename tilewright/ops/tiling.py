"""What the library's kernels share in covering their results with tiles."""

from typing import Any

_BAND = 16  # tile rows that are walked together, so that they share operands in L2


def banded(tile: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """The row and the column of a numbered tile, in a kernel."""
    band, within = divmod(tile, _BAND * columns)
    band_rows = min(_BAND, rows - band * _BAND)
    return band * _BAND + within % band_rows, within // band_rows


def with_load_role(kernel: Any) -> Any:
    """For a kernel whose tiles and splits are chosen for one block on each multiprocessor."""
    return kernel.with_options(roles=True)
