"""The ops that read and write views, and which elements they touch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlir import ir

from tilewright.dialect import attributes
from tilewright.dialect.ops.definition import Effect, define, has, operand
from tilewright.dialect.ops.results import like
from tilewright.dialect.ops.traits import Trait

GATHERED = -1  # in the `dims` of a row gather or scatter, for the axis whose lines have offsets
_ACCESSES = Trait.READS | Trait.WRITES
_SCATTERS = Trait.WRITES | Trait.INDEXED | Trait.SAME_LAYOUT


load = define(
    "load",
    "view offsets...",
    "tile",
    """Reads the tile whose first element is at `offsets`, one i32 for each axis of the view. Axis
    `k` of the tile runs along axis `dims[k]` of the view; with no `dims` entries the result is a
    scalar. Elements out of range, on either side, are zero. Once placed, a load into shared memory
    names its `route`: `tma`, `threads` or `direct`. For GPUs, one entry of a matrix's `dims` may
    be -1, for a row gather: the offsets are then tiles, with an i32 for each line along that axis,
    and all lines start at the same place on the axis that they run along. Or a matrix may be
    bounded (`clipped`) along one of its axes, whose offset is not negative: a last i32 after the
    offsets then says how many lines are in range, at most all. Or, with bulk copies, its rows may
    come in runs: with `fold = [lines, axis, step]` each run of `lines` starts at the first row's
    offset again, and lies `step` further along that axis of the view.""",
    required={"dims": tuple},
    optional={"route": str, "clipped": int, "fold": tuple},
    effect=Effect.READ,
    traits=Trait.READS | Trait.THREAD_LOCAL,
)
store = define(
    "store",
    "tile view offsets...",
    "",
    """Writes a tile or a scalar where `load` would read it. Elements out of range are dropped.
    A vector may be bounded too. Once placed, a tile in shared memory leaves by TMA, which with
    `adds` acts as `atomic_add`.""",
    required={"dims": tuple},
    optional={"clipped": int, "fold": tuple, "adds": bool},
    effect=Effect.WRITE,
    traits=Trait.WRITES,
)
gather = define(
    "gather",
    "view indices...",
    "tile",
    """Reads one element for each position of the i32 index tiles, one for each axis of the view
    and all of the result's shape. Elements out of range are zero.""",
    effect=Effect.READ,
    traits=Trait.READS | Trait.INDEXED | Trait.SAME_LAYOUT | Trait.THREAD_LOCAL,
)
scatter = define(
    "scatter",
    "tile view indices...",
    "",
    """Writes where `gather` would read. Elements out of range are dropped. Of several writes to
    one element, any one stays.""",
    effect=Effect.WRITE,
    traits=_SCATTERS,
)
atomic_add = define(
    "atomic_add",
    "tile view indices...",
    "",
    "An `atomic` addition that gives no values, and so may leave by TMA.",
    effect=Effect.WRITE,
    traits=_SCATTERS | Trait.ATOMIC,
)
atomic = define(
    "atomic",
    "tile compared view indices...",
    "old",
    """Like `scatter`, but combines by `kind`, atomically across programs, and gives the old values;
    zero out of range. `kind` is `add`, `max`, `min`, `umax`, `umin`, `exchange`, or `cas`, which
    alone reads `compared` and stores only where the bits equal it. For f32, i32 and i64, and `add`
    for f16 and bf16. Floats are ordered by sign and magnitude, and a NaN in `tile` wins. If `old`
    is used, the op orders memory: a program that later gets a value from such an op on the same
    element sees all that this one wrote before. Once placed, only the first thread that holds an
    element gets its old value.""",
    required={"kind": str},
    effect=Effect.WRITE,
    traits=_SCATTERS | Trait.ATOMIC,
    infer=like(0),
)


def view_of(op: ir.Operation) -> ir.Value | None:
    """The view whose elements the op reads or writes."""
    return operand(op, "view") if has(op, _ACCESSES) else None


def offsets_of(access: ir.Operation) -> list[ir.Value]:
    """One for each axis of the view."""
    return operand(access, "offsets")[: operand(access, "view").type.rank]


def line_count(access: ir.Operation) -> ir.Value | None:
    """How many lines of a bounded access are in range."""
    return None if attributes.get(access, "clipped") is None else operand(access, "offsets")[-1]


def gathered_axis(access: ir.Operation) -> int | None:
    """The axis of a loaded or stored tile along which a row gather has its offsets."""
    dims = attributes.get(access, "dims")
    return dims.index(GATHERED) if GATHERED in dims else None


class Fold(NamedTuple):
    """Of an access whose rows come in runs."""

    lines: int
    axis: int
    step: int


def fold_of(access: ir.Operation) -> Fold | None:
    return Fold(*fold) if (fold := attributes.get(access, "fold")) else None


def window_of(access: ir.Operation) -> dict[str, Any]:
    """The attributes that another op needs to touch the same elements in the same way."""
    return {name: attributes.get(access, name) for name in ("dims", "clipped", "fold", "adds")}


def steps_to(element: Sequence[Any], dims: Sequence[int], fold: Sequence[int] | None) -> dict:
    """How far an element of an access lies from its offsets, by axis of the view. Takes numbers,
    arrays or symbolic integers."""
    steps = dict(zip(dims, element))
    if fold:
        lines, axis, step = fold
        steps[dims[0]] = element[0] % lines
        steps[axis] = element[0] // lines * step + steps.get(axis, 0)
    return steps
