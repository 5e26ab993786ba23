"""`tw.online_softmax`."""

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active
from tilewright.language.functions.constructors import state, transpose
from tilewright.language.values import conversion, dtypes, shapes
from tilewright.language.values.tile import Tile, describe


def online_softmax(
    scores: Any, max: Any, sum: Any, scale: Any = 1.0, *, axis: Any = -1
) -> tuple[Tile, ...]:
    """One step of the softmax of `scale * scores` along one `axis` of a matrix or a vector.

    `max` and `sum` lack that axis, and start at -inf and 0. Returns the unnormalised probabilities,
    the new `max`, the new `sum`, and the factor by which to rescale earlier results, all in f32.
    """
    scores = conversion.convert(scores, dtypes.f32)
    if scores.ndim not in (1, 2):
        raise CompileError(
            f"tw.online_softmax takes (M, N) or (N,) scores, not {scores}; use .reshape"
        )
    [axis] = shapes.as_axes([axis], scores)
    if scores.ndim == 1:
        running = state(max, (), "the running max"), state(sum, (), "the running sum")
        weights, *rest = online_softmax(scores[None], *running, scale)
        return weights.reshape(scores.shape), *(x.reshape(()) for x in rest)
    if axis == 0:
        weights, *rest = online_softmax(transpose(scores), max, sum, scale)
        return transpose(weights), *rest
    scale = conversion.as_operand(scale)
    if scale.shape if isinstance(scale, Tile) else not 0 < scale < math.inf:
        raise CompileError(
            f"tw.online_softmax takes a positive scalar scale, not {describe(scale)}"
        )
    max = state(max, scores.shape[:1], "the running max")
    sum = state(sum, scores.shape[:1], "the running sum")
    operands = [shapes.whole(x) for x in (scores, max, sum, conversion.convert(scale, dtypes.f32))]
    handles = active.builder().emit("tile.online_softmax", operands)
    return tuple(
        shapes.from_whole(x, *like.type) for x, like in zip(handles, (scores, max, sum, max))
    )
