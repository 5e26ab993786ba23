"""The ops that make, rearrange and reduce tiles."""

from tilewright.dialect.ops.definition import FROM_PLACED, PORTABLE, define
from tilewright.dialect.ops.results import like, reduced, scalars, transposed
from tilewright.dialect.ops.traits import Trait

_SELECTS = Trait.REARRANGES | Trait.KEEPS_ZERO | Trait.NONNEGATIVE_IF_ALL
_PERMUTES = _SELECTS | Trait.PERMUTES | Trait.KEEPS_INFINITY


iota = define(
    "iota",
    "",
    "tile",
    "Each element's i32 index along `axis`.",
    required={"axis": int},
    traits=Trait.SAME_LAYOUT | Trait.THREAD_LOCAL | Trait.REPEATS | Trait.NONNEGATIVE,
)
broadcast = define(
    "broadcast",
    "source",
    "tile",
    """Repeats a scalar or a tile. Axis `k` of the source becomes axis `dims[k]` of the result, of
    the same length; `dims` increases.""",
    required={"dims": tuple},
    traits=Trait.THREAD_LOCAL | Trait.REPEATS | Trait.NONNEGATIVE_IF_ALL,
)
transpose = define(
    "transpose",
    "source",
    "tile",
    "Axis `k` of the result is axis `dims[k]` of the source.",
    required={"dims": tuple},
    traits=_PERMUTES,
    infer=transposed,
)
reshape = define(
    "reshape", "source", "tile", "The same elements, in row-major order.", traits=_PERMUTES
)
reflow = define(
    "reflow",
    "source",
    "tile",
    """A `reshape` of padded tiles: the source's first elements along each axis, of the shape
    `before`, become the result's, of the shape `after`. The rest of the result may hold
    anything. Once placed, the source is in shared memory, in rows, and the result in registers.""",
    required={"before": tuple, "after": tuple},
    traits=Trait.REARRANGES,
)
reinterpret = define(
    "reinterpret",
    "source",
    "tile",
    """The same bytes, little-endian, as elements of another width. The last axis grows or shrinks
    to match. Once placed, both tiles are in registers.""",
    traits=Trait.REARRANGES | Trait.PACKED | Trait.KEEPS_ZERO,
)
slice_ = define(
    "slice",
    "source",
    "tile",
    """The part of a tile that begins at the constant `offsets` and has the result's shape. Once
    placed, the source may be in shared memory, and the result too if it names whole panels of a
    ring's tile, or rows of one panel.""",
    required={"offsets": tuple},
    traits=_SELECTS,
)
take = define(
    "take",
    "source indices...",
    "tile",
    """Each element is the source's at the same place, but for its index along `axis`. That comes
    from one i32 tile of the result's shape, or else at position `i` it is
    `(start + step * i) // repeat ^ flips`, by default `i`. An index out of range may give any
    value. Scans, sorts and reductions by any combiner are rounds of this op and elementwise
    ones.""",
    required={"axis": int},
    optional={"start": int, "step": int, "repeat": int, "flips": int},
    traits=Trait.REARRANGES,
)
join = define(
    "join",
    "first second",
    "tile",
    "The tile whose halves along `axis`, as `slice` gives them, are these.",
    required={"axis": int},
    levels=FROM_PLACED,
)
reduce = define(
    "reduce",
    "source",
    "result",
    """Removes `axis` by `kind`: `sum`, `max` or `min`, in any order. `max` and `min` skip NaN. A
    tile with one axis gives a scalar. For f32, i32 and i64. Once placed, `axis` is not spread over
    warps.""",
    required={"axis": int, "kind": str},
    traits=Trait.KEEPS_ZERO,
    infer=reduced,
)
online_softmax = define(
    "online_softmax",
    "scores max sum scale",
    "probabilities new_max new_sum rescale",
    """One step of the softmax of `scale * scores` along the rows of an f32 (M, N) tile; `scale` is
    a positive f32 scalar, and `max` and `sum` have M elements and start at -inf and 0. `new_max` is
    the larger of `max` and the row's largest score, unscaled; `probabilities` is
    `exp(scale * (scores - new_max))`; `rescale` is `exp(scale * (max - new_max))`; `new_sum` is
    `sum * rescale` plus the row's probabilities. While a row has seen only -inf, its
    probabilities and rescale are 0.""",
    levels=PORTABLE,
    traits=Trait.COMPOSITE,
    infer=like(0, 1, 1, 1),
)
shifted_exp2 = define(
    "shifted_exp2",
    "source shift scale",
    "tile",
    """`exp2((source - shift) * scale + bias)` for two f32 tiles of one shape and a scalar. A target
    may use one fused multiply-add, but only where `shift * scale` is too small to leave a
    residue.""",
    optional={"bias": int},
    traits=Trait.SAME_LAYOUT | Trait.NONNEGATIVE,
    infer=like(0),
)
exponent = define(
    "exponent",
    "source shift scale",
    "tile",
    "What `shifted_exp2` raises 2 to, for GPU schedules that place the two apart.",
    optional={"bias": int},
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
move = define(
    "move",
    "source",
    "tile",
    """The same tile in another layout: into shared memory, out of it, or between two register
    layouts that give each thread the same elements. Once allocated, a move into shared memory has
    a byte `offset`; each warp writes the elements that it holds, or with `by_leader` only those of
    the first warpgroup do. Tensor memory is reached from registers with the same digits, and a move
    into it has a `column`.""",
    optional={"offset": int, "column": int, "by_leader": bool},
    levels=FROM_PLACED,
    traits=_PERMUTES,
)
is_leader = define(
    "is_leader",
    "",
    "condition",
    """Whether this thread is in the first warpgroup. An `scf.if` on it only computes tiles, and
    only that warpgroup's copies of them count.""",
    levels=FROM_PLACED,
    infer=scalars(1),
)
