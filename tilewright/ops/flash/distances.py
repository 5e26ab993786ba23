"""The logits' gradients, summed for each head and distance `i - j`.

That is all that a relative bias needs, so no program has to compute the scores again for it.
"""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.language.autodiff.invariance import is_invariant
from tilewright.ops.flash.batches import Batch
from tilewright.ops.flash.variant import Keys, Rows, Scoring

_AT_ONCE = 64  # distances


class Distances(NamedTuple):
    """Whole tiles are added up side by side, so a distance runs down a diagonal of `sums`."""

    into: Any  # an f32 array for each learned one, by its path
    sums: Any  # (heads, keys of a tile, `width`); None if no program adds to it

    @staticmethod
    def width(batch: Batch, keys: int) -> Any:
        return _origin(batch, keys) + tw.cdiv(batch.queries, keys) * keys

    def suffice(self, scoring: Scoring) -> bool:
        """Whether each score's part in the learned arrays follows from `h` and `i - j` alone."""
        if self.sums is None:
            return False
        t, steps = self.sums.shape[2], tw.arange(2)
        rows, keys = (
            Rows(t * t, self.sums.shape[0], t + steps[:, None], t * t, t * t),
            Keys(t, steps),
        )

        def scattered() -> list[Any]:
            found = scoring.pullback_at(float(rows.i * keys.positions()), rows, keys).scatters(
                0.0, self.into
            )
            return [x for each in found for x in (*each.indices, each.values)]

        return is_invariant(scattered, t)

    def add(self, batch: Batch, h: Any, distance: Any, dlogits: Any) -> None:
        """For a tile with its keys first, whose corner lies at this distance."""
        keys, queries = dlogits.shape
        start = _origin(batch, keys) + distance
        tw.atomic_add(self.sums, (h, slice(0, keys), slice(start, start + queries)), dlogits)

    def pull_back(
        self, batch: Batch, scoring: Scoring, h: Any, part: Any, parts: Any, keys: int
    ) -> None:
        """Add to the learned arrays' gradients, for one in `parts` of a head's distances."""
        row = tw.arange(keys)[:, None]
        for start in range(part * _AT_ONCE, self.sums.shape[2], parts * _AT_ONCE):
            column = start + tw.arange(_AT_ONCE)[None, :]
            total = tw.sum(self.sums[h, row, column + row], axis=0, keepdims=True)
            distance = column - _origin(batch, keys)
            i, j = tw.maximum(distance, 0), tw.maximum(-distance, 0)
            pullback = scoring.pullback_at(tw.zeros(total.shape), Rows(0, h, i, i, 0), Keys(0, j))
            pullback(total, self.into)


def _origin(batch: Batch, keys: int) -> Any:
    return tw.cdiv(batch.keys, keys) * keys
