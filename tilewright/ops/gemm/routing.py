"""Sorts a mixture of experts' assignments into tiles, on the device.

Assignment `t * k + j` is token `t`'s `j`th choice. This is a stable counting sort, with a program
for each segment of the assignments and each group of experts, so it needs no atomics and always
gives the same order. Ids that name no expert go to an extra, last one.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.errors import LaunchError
from tilewright.ops.views import as_rows, with_unit_axis, without_axis
from tilewright.runtime.arrays import MAX_SIZE, Array, describe, empty

_CHUNK = 128  # assignments or tiles at a time
_GROUP = 128  # experts
_PADS = 32  # rows of padding at a time
_SEGMENTS = 64  # at most
_RECOUNTED = 2  # up to so many segments, counting them in every program is quicker than a launch


class Routes(NamedTuple):
    order: Array  # the assignments by expert, each expert's padded with -1 to whole tiles
    tile_experts: Array  # both are uninitialised past the last tile
    tile_ends: Array  # where each expert's tiles end, the extra one's included


class _Work(NamedTuple):
    ids: Any  # (T, k), or flat if strides allow, which spares a division for each
    assignments: Any
    experts: Any
    counts: Any  # by segment and expert, in whole groups

    def grid(self) -> tuple[Any, Any]:
        return tw.grid(self.counts.shape[0], self.counts.shape[1] // _GROUP)

    def chunks_of(self, segment: Any) -> tuple[Any, Any]:
        chunks, segments = tw.cdiv(self.assignments, _CHUNK), self.counts.shape[0]
        return chunks * segment // segments, chunks * (segment + 1) // segments

    def chosen(self, chunk: Any, group: Any) -> Any:
        """A chunk's experts, counted from the group's first. Past the end they are negative."""
        numbers = chunk * _CHUNK + tw.arange(_CHUNK)
        ids = self.ids[numbers if self.ids.ndim == 1 else divmod(numbers, self.ids.shape[1])]
        ids = tw.where(0 <= ids < self.experts, ids, self.experts).astype(tw.i32)
        return tw.where(numbers < self.assignments, ids - group * _GROUP, -1)

    def counted(self, segment: Any, group: Any) -> Any:
        found = tw.zeros(_GROUP, tw.i32)
        for chunk in range(*self.chunks_of(segment)):
            found += _histogram(self.chosen(chunk, group))
        return found

    def totals(self, segment: Any, group: Any) -> tuple[Any, Any]:
        """For each of a group's experts, its assignments, and those in earlier segments."""
        total = earlier = tw.zeros(_GROUP, tw.i32)
        if self.counts.shape[0] > _RECOUNTED:
            each = self.counts[:_SEGMENTS, group * _GROUP : (group + 1) * _GROUP]
            total = tw.sum(each, axis=0)
            earlier = tw.sum(tw.where(tw.arange(_SEGMENTS)[:, None] < segment, each, 0), axis=0)
        else:
            for other in range(self.counts.shape[0]):
                found = self.counted(other, group)
                total, earlier = total + found, earlier + tw.where(other < segment, found, 0)
        return total, earlier


def _histogram(chosen: Any) -> Any:
    return tw.sum(chosen[None, :] == tw.arange(_GROUP)[:, None], axis=1)


@tw.kernel
def count_assignments(work: _Work) -> None:
    segment, group = work.grid()
    work.counts[segment, group * _GROUP : (group + 1) * _GROUP] = work.counted(segment, group)


@tw.kernel
def place_assignments(work: _Work, routes: Any, height: Any) -> None:
    (segment, group), segments, lanes = work.grid(), work.counts.shape[0], tw.arange(_CHUNK)
    order, tile_experts, tile_ends = routes
    first_tile = end_tile = 0
    total = earlier = tiles = tw.zeros(_GROUP, tw.i32)
    for other in range(group + 1):
        total, earlier = work.totals(segment, other)
        tiles = (total + height - 1) // height
        first_tile, end_tile = end_tile, end_tile + tw.sum(tiles)
    ends = first_tile + tw.cumsum(tiles)
    starts = (ends - tiles) * height

    places = starts + earlier
    for chunk in range(*work.chunks_of(segment)):
        chosen = work.chosen(chunk, group)
        rank = tw.sum((chosen[:, None] == chosen) & (lanes < lanes[:, None]), axis=1)
        order[tw.where(0 <= chosen < _GROUP, places[chosen] + rank, -1)] = chunk * _CHUNK + lanes
        places += _histogram(chosen)

    # The segments share out the rest.
    for row in range(segment * _PADS, height, segments * _PADS):
        padding = (starts + total + row)[:, None] + tw.arange(_PADS)
        order[tw.where(padding < (ends * height)[:, None], padding, -1)] = -1
    for tile in range(first_tile + segment * _CHUNK, end_tile, segments * _CHUNK):
        owners = group * _GROUP + tw.sum(ends <= (tile + lanes)[:, None], axis=1)
        tile_experts[tw.where(tile + lanes < end_tile, tile + lanes, -1)] = owners
    if segment == 0:
        tile_ends[group * _GROUP : (group + 1) * _GROUP] = ends


def route(ids: Array, experts: int, height: int) -> Routes:
    """Sort (T, k) ids into tiles of so many rows. Sizes follow from shapes alone."""
    assignments = ids.shape[0] * ids.shape[1]
    # Each expert that has an assignment may waste all but one row of a tile.
    most_tiles = (assignments + min(experts + 1, assignments) * (height - 1)) // height
    if (most_tiles + 2) * height + _SEGMENTS * _CHUNK > MAX_SIZE:
        raise LaunchError(
            f"topk_ids has shape {ids.shape}, too many assignments to number in 32 bits; "
            "pass fewer tokens at a time"
        )
    segments = min(_SEGMENTS, tw.cdiv(assignments, _CHUNK) or 1)
    width = tw.cdiv(experts + 1, _GROUP) * _GROUP
    # In words of 16 bytes, so that its alignment, and so the kernels, suit every number of tokens.
    padded_tiles = tw.cdiv(most_tiles, 4) * 4
    shapes = (segments, width), (most_tiles * height,), (padded_tiles,), (experts + 1,)
    counts, *arrays = (describe(empty(ids, shape, "i32")) for shape in shapes)
    (flat,) = as_rows(with_unit_axis(ids, 2))
    work = _Work(without_axis(flat, -1), assignments, experts, counts)
    if segments > _RECOUNTED:
        count_assignments(work)
    place_assignments(work, routes := Routes(*arrays), height)
    return routes
