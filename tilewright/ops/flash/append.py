"""Writes new keys and values into a paged cache."""

from typing import Any

import tilewright as tw
from tilewright.dialect.formats import FP8
from tilewright.errors import LaunchError
from tilewright.ops.flash import indices
from tilewright.ops.flash.options import scale_of
from tilewright.ops.flash.variant import scale_at
from tilewright.ops.operands import array_of, check_fp8_flavour, target_of
from tilewright.ops.results import apart_from
from tilewright.ops.views import permuted
from tilewright.runtime.elements import FLOATS


@tw.kernel
def scatter_rows(copies: Any, slots: Any, *, ROWS: int = 16, WIDTH: int = 64) -> None:
    """Each copy is new rows (total, heads, size), their pages, and any scales."""
    total, heads, _ = copies[0][0].shape
    h, block = tw.grid(heads, tw.cdiv(total, ROWS))
    rows = block * ROWS + tw.arange(ROWS)
    page, slot = divmod(tw.where(rows < total, slots[rows], -1), copies[0][1].shape[1])
    for new, pages, scales in copies:
        for d in range(0, new.shape[2], WIDTH):
            tile = new[rows, h, d : d + WIDTH]
            if scales is not None:
                tile = float(tile) / scale_at(scales, rows[:, None], h)
            pages[page, slot, h, d : d + WIDTH] = tile


def append_to_pages(
    k: Any,
    v: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    *,
    layout: str = "NHD",
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Write row `t` of `k / k_scale` and `v / v_scale` to slot `slots[t]` of the pages.

    Rows are (total, heads, head size). A slot is `page * page size + place`, and -1 is skipped.
    `v` and `v_pages` may both be None.
    """
    axes, spelled = indices.page_axes(layout)
    slots = indices.index_array(slots, "slots", elements=("i32", "i64"))
    given = {"k": (k, k_pages, k_scale)}
    if any(x is not None for x in (v, v_pages, v_scale)):
        given["v"] = v, v_pages, v_scale

    copies = []
    for name, (new, pages, scales) in given.items():
        pool = f"{name}_pages"
        new, pages = array_of(new, name, (*FLOATS, *FP8)), array_of(pages, pool, (*FLOATS, *FP8))
        target = target_of(slots=slots, **{name: new, pool: pages})
        check_fp8_flavour(target, **{name: new.element, pool: pages.element})
        if len(pages.shape) != 4 or not pages.shape[axes[1]]:
            raise LaunchError(f"{pool} has shape {pages.shape}; it must be {spelled}, with slots")
        pages = permuted(pages, *axes)
        if new.shape != (wanted := (*slots.shape, *pages.shape[2:])):
            raise LaunchError(
                f"{name} has shape {new.shape}; for these slots and {pool} it must be {wanted}"
            )
        scales = scale_of(scales, f"{name}_scale", total=new.shape[0], Hk=new.shape[1])
        copies.append((new, pages, scales))
    if len({pages.shape[:3] for _, pages, _ in copies}) > 1:
        raise LaunchError("k_pages and v_pages must agree in pages, page size and heads")

    count, size, heads, _ = copies[0][1].shape
    indices.check_range(slots, "slots", -1, count * size - 1, f"there are {count} pages of {size}")
    if slots.shape[0] and heads:
        pools = [pages for _, pages, _ in copies]
        scatter_rows(tuple((apart_from(pools, new), *rest) for new, *rest in copies), slots)
