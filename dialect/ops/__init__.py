"""The `tile` ops. Their rows of the op table yield the IRDL, the builders and the reference."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mlir import ir

from tilewright.dialect import attributes, types
from tilewright.dialect.ops.definition import TABLE, Definition, Effect, Level, has, names_with
from tilewright.dialect.ops.loop import Loop as Loop
from tilewright.dialect.ops.results import like, reduced, scalars, transposed
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.ops.upstream import constant as constant
from tilewright.dialect.ops.upstream import for_ as for_
from tilewright.dialect.ops.upstream import if_ as if_
from tilewright.dialect.ops.upstream import yield_ as yield_

TILE_OPS: dict[str, Definition] = {}  # `TABLE` also has the upstream ops

GATHERED = -1  # in the `dims` of a load or a store
_PORTABLE = (Level.PORTABLE,)
_FROM_PLACED = (Level.PLACED, Level.BUFFERED)
_BUFFERED = (Level.BUFFERED,)
_ACCESSES = Trait.READS | Trait.WRITES
_SCATTERS = Trait.WRITES | Trait.INDEXED | Trait.SAME_LAYOUT
_SELECTS = Trait.REARRANGES | Trait.KEEPS_ZERO | Trait.NONNEGATIVE_IF_ALL
_PERMUTES = _SELECTS | Trait.PERMUTES | Trait.KEEPS_INFINITY


def _define(name: str, operands: str, results: str, doc: str, **rest: Any) -> Definition:
    names = tuple(operands.split()), tuple(results.split())
    definition = Definition(f"tile.{name}", " ".join(doc.split()), *names, **rest)
    TABLE[definition.name] = TILE_OPS[definition.name] = definition
    return definition


def _protocol(name: str, operands: str, results: str, doc: str, **rest: Any) -> Definition:
    return _define(name, operands, results, doc, effect=Effect.ORDERED, levels=_BUFFERED, **rest)


program_id = _define(
    "program_id",
    "extents...",
    "coordinates...",
    """Declares the grid and gives this program's place in it, as i32. The function runs once for
    each point, in any order and perhaps at once; neighbours along the first axis tend to run
    together. At most one, outside any loop or branch, with extents computed from scalars alone,
    by ops that write nothing. An extent below 1 makes the grid empty, and the product of the
    extents is below 2^31. Without this op there is one program.""",
    effect=Effect.ORDERED,
    traits=Trait.NONNEGATIVE,
    infer=lambda extents, _: list(extents),
)
worker = _define(
    "worker",
    "",
    "index count",
    """Which of the launch's workers (blocks or threads) this is, and how many there are, as i32. A
    function with this op runs once for each worker, and has no `program_id`.""",
    infer=scalars(32, 2),
)
cluster = _define(
    "cluster",
    "",
    "rank size index count",
    """This worker's place in its cluster and how many that has, and which of how many clusters it
    is, as i32. Clusters are runs of neighbouring workers. Their size is the function's
    `tile.cluster_size`, or 1 if the launch has none.""",
    traits=Trait.NONNEGATIVE,
    infer=scalars(32, 4),
)
cluster_sum = _define(
    "cluster_sum",
    "part",
    "total",
    """All workers of a cluster meet, and the first gets the sum of their f32 or i32 tiles, in the
    order of their ranks. The others may get anything. Once allocated, the parts pass through shared
    memory at `offset`, where only idle rings may lie.""",
    optional={"offset": int},
    effect=Effect.ORDERED,
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
dim = _define(
    "dim",
    "view",
    "size",
    "The length of one axis, as i32.",
    required={"axis": int},
    traits=Trait.NONNEGATIVE,
    infer=scalars(32),
)
assume = _define(
    "assume",
    "condition",
    "",
    """Promises that a scalar condition holds; the interpreter checks it. `x % c == 0` lets
    accesses at offset `x` be wide. If it is `enforced` and false, a kernel on a GPU traps.""",
    optional={"enforced": bool},
    effect=Effect.ORDERED,
)
stop = _define(
    "stop",
    "condition",
    "",
    """If the scalar condition holds, this iteration of the loop is its last; the rest of it still
    runs. A loop has at most one, directly in its body. `idle` promises that later iterations would
    change nothing, so a pipeline may begin some.""",
    optional={"idle": bool},
)
print_ = _define(
    "print",
    "value...",
    "",
    """Writes `text` to standard output, and then at most one scalar or tile, as NumPy shows it.
    `style` is a Python format for each element, such as `.3f`. The interpreter carries it out, and
    compiled code leaves it out.""",
    required={"text": str},
    optional={"style": str},
    effect=Effect.ORDERED,
    levels=_PORTABLE,
)
load = _define(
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
store = _define(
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
gather = _define(
    "gather",
    "view indices...",
    "tile",
    """Reads one element for each position of the i32 index tiles, one for each axis of the view
    and all of the result's shape. Elements out of range are zero.""",
    effect=Effect.READ,
    traits=Trait.READS | Trait.INDEXED | Trait.SAME_LAYOUT | Trait.THREAD_LOCAL,
)
scatter = _define(
    "scatter",
    "tile view indices...",
    "",
    """Writes where `gather` would read. Elements out of range are dropped. Of several writes to
    one element, any one stays.""",
    effect=Effect.WRITE,
    traits=_SCATTERS,
)
atomic_add = _define(
    "atomic_add",
    "tile view indices...",
    "",
    "An `atomic` addition that gives no values, and so may leave by TMA.",
    effect=Effect.WRITE,
    traits=_SCATTERS | Trait.ATOMIC,
)
atomic = _define(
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
dot = _define(
    "dot",
    "a b accumulator",
    "result",
    """`accumulator + a @ b`, for (M, K) and (K, N) tiles of one float type and an f32 accumulator,
    or of i8 and an i32 one, which wraps. The two 8-bit floats
    of one flavour may be mixed. Products and sums are at least f32, except that
    one dot's own sums of 8-bit products may keep as few as 13 bits. For f32 operands a `precision`
    may allow less: `tf32` cuts them to 10 bits of mantissa, and `tf32x3` adds two more such
    dots for the rest. Once placed it names its `instruction`.""",
    optional={"instruction": str, "precision": str},
    traits=Trait.DOT | Trait.KEEPS_ZERO,
    infer=like(2),
)
scaled_dot = _define(
    "scaled_dot",
    "a b accumulator scales more_scales...",
    "result",
    """`accumulator + A @ transpose(B)` for (M, K) and (N, K) matrices. An operand with a format is
    the `data` of a `dequantize`, and has its tile of `scales`, a's first. At most one has no
    format, and is f16 or bf16. A target may first round the dequantized values to bf16, which
    changes only those below 2^-126. The format may also be `nvfp4`: the codes of `mxfp4`, with the
    byte of an e4m3 scale, not negative, for each 16.""",
    optional={"a_format": str, "b_format": str, "instruction": str},
    traits=Trait.DOT | Trait.PACKED,
    infer=like(2),
)
dequantize = _define(
    "dequantize",
    "data scales",
    "tile",
    """An (M, K) tile of f32 or bf16 from an MX `format`. Each row of the i8 `data` packs K codes,
    low bits first. Each of the (M, K / 32) i8 `scales` multiplies 32 neighbours by 2 to the power
    of its unsigned value less 127; 255 makes them NaN.""",
    required={"format": str},
    levels=_PORTABLE,
    traits=Trait.PACKED,
)
iota = _define(
    "iota",
    "",
    "tile",
    "Each element's i32 index along `axis`.",
    required={"axis": int},
    traits=Trait.SAME_LAYOUT | Trait.THREAD_LOCAL | Trait.REPEATS | Trait.NONNEGATIVE,
)
broadcast = _define(
    "broadcast",
    "source",
    "tile",
    """Repeats a scalar or a tile. Axis `k` of the source becomes axis `dims[k]` of the result, of
    the same length; `dims` increases.""",
    required={"dims": tuple},
    traits=Trait.THREAD_LOCAL | Trait.REPEATS | Trait.NONNEGATIVE_IF_ALL,
)
transpose = _define(
    "transpose",
    "source",
    "tile",
    "Axis `k` of the result is axis `dims[k]` of the source.",
    required={"dims": tuple},
    traits=_PERMUTES,
    infer=transposed,
)
reshape = _define(
    "reshape", "source", "tile", "The same elements, in row-major order.", traits=_PERMUTES
)
reflow = _define(
    "reflow",
    "source",
    "tile",
    """A `reshape` of padded tiles: the source's first elements along each axis, of the shape
    `before`, become the result's, of the shape `after`. The rest of the result may hold
    anything. Once placed, the source is in shared memory, in rows, and the result in registers.""",
    required={"before": tuple, "after": tuple},
    traits=Trait.REARRANGES,
)
reinterpret = _define(
    "reinterpret",
    "source",
    "tile",
    """The same bytes, little-endian, as elements of another width. The last axis grows or shrinks
    to match. Once placed, both tiles are in registers.""",
    traits=Trait.REARRANGES | Trait.PACKED | Trait.KEEPS_ZERO,
)
slice_ = _define(
    "slice",
    "source",
    "tile",
    """The part of a tile that begins at the constant `offsets` and has the result's shape. Once
    placed, the source may be in shared memory, and the result too if it names whole panels of a
    ring's tile, or rows of one panel.""",
    required={"offsets": tuple},
    traits=_SELECTS,
)
take = _define(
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
join = _define(
    "join",
    "first second",
    "tile",
    "The tile whose halves along `axis`, as `slice` gives them, are these.",
    required={"axis": int},
    levels=_FROM_PLACED,
)
reduce = _define(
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
online_softmax = _define(
    "online_softmax",
    "scores max sum scale",
    "probabilities new_max new_sum rescale",
    """One step of the softmax of `scale * scores` along the rows of an f32 (M, N) tile; `scale` is
    a positive f32 scalar, and `max` and `sum` have M elements and start at -inf and 0. `new_max` is
    the larger of `max` and the row's largest score, unscaled; `probabilities` is
    `exp(scale * (scores - new_max))`; `rescale` is `exp(scale * (max - new_max))`; `new_sum` is
    `sum * rescale` plus the row's probabilities. While a row has seen only -inf, its
    probabilities and rescale are 0.""",
    levels=_PORTABLE,
    traits=Trait.COMPOSITE,
    infer=like(0, 1, 1, 1),
)
shifted_exp2 = _define(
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
exponent = _define(
    "exponent",
    "source shift scale",
    "tile",
    "What `shifted_exp2` raises 2 to, for GPU schedules that place the two apart.",
    optional={"bias": int},
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
apply_scales = _define(
    "apply_scales",
    "source scales",
    "tile",
    """A bf16 tile times 2 to the power of `exponent`, from 1 to 126, and then times the scales of
    `dequantize`, one for each element. For targets that multiply bf16 values.""",
    required={"exponent": int},
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
decode_pairs = _define(
    "decode_pairs",
    "codes scales",
    "tile",
    """Two bf16 values in an i32 for each two codes of `dequantize`: an i8 in `mxfp4`, or an i16 in
    an 8-bit format. Each pair has its own scale. A zero may lose its sign. For AMD.""",
    required={"format": str},
    traits=Trait.SAME_LAYOUT,
)
bit_field = _define(
    "bit_field",
    "words shifts",
    "tile",
    """The f16, bf16 or f32 tile whose bits are `(words >> shifts & mask) ^ base`, for GPUs. The
    words are i8, i16 or i32, and the shifts i32. `mask` is below 256, and no shift brings it bits
    from beyond a word.""",
    required={"mask": int, "base": int},
    traits=Trait.SAME_LAYOUT | Trait.THREAD_LOCAL,
)
move = _define(
    "move",
    "source",
    "tile",
    """The same tile in another layout: into shared memory, out of it, or between two register
    layouts that give each thread the same elements. Once allocated, a move into shared memory has
    a byte `offset`; each warp writes the elements that it holds, or with `by_leader` only those of
    the first warpgroup do. Tensor memory is reached from registers with the same digits, and a move
    into it has a `column`.""",
    optional={"offset": int, "column": int, "by_leader": bool},
    levels=_FROM_PLACED,
    traits=_PERMUTES,
)
is_leader = _define(
    "is_leader",
    "",
    "condition",
    """Whether this thread is in the first warpgroup. An `scf.if` on it only computes tiles, and
    only that warpgroup's copies of them count.""",
    levels=_FROM_PLACED,
    infer=scalars(1),
)

ring = _protocol(
    "ring",
    "",
    "ring",
    """`depth` slots of shared memory, each holding one `tile`, with a full and an empty barrier
    each. Its users count sequence numbers from 0; number `n` lives in slot `n % depth`. Once
    allocated, slots start at byte `offset`, `pitch` bytes apart, and barriers at `barriers`. One
    that takes a `multicast` has a third barrier for each slot, at `invitations`. With
    `halves = [axis, lines]`, every dot of the kernel spans both blocks of a cluster, and each block
    copies only its half of each run of `lines` along that axis.""",
    required={"tile": ir.Type, "depth": int, "route": str},
    optional={"offset": int, "pitch": int, "barriers": int, "invitations": int, "halves": tuple},
    infer=lambda *_: [types.slots()],
)
acquire = _protocol(
    "acquire",
    "ring sequence",
    "",
    """Waits until every math warp has released number `sequence - depth`. This op, `copy_in` and
    `publish` are run by the first warpgroup of their role alone; on the `registers` route, by all
    math warps.""",
)
copy_in = _protocol(
    "copy_in",
    "ring sequence view offsets...",
    "",
    """Fills the slot as `load` would. By the `tma` route it is asynchronous; by `threads` it is
    ordinary writes. By `direct` each thread starts a share; on a target without roles every warp
    does, and barriers order the slots.""",
    required={"dims": tuple},
    optional={"clipped": int, "fold": tuple},
    traits=Trait.READS,
)
multicast = _protocol(
    "multicast",
    "ring sequence is_same",
    "",
    """Stands just before a `copy_in` by TMA. If `is_same`, the other block of a cluster of two
    makes that very copy too, and says so. One of them then only invites the other to fill its slot,
    and the other waits for that and copies for both.""",
)
fill = _protocol(
    "fill",
    "ring sequence tile",
    "",
    """Each math warp writes its part of a register tile to the slot, as `move` would. The ring has
    the route `registers`, and the slot is full once every math warp has published it.""",
)
publish = _protocol(
    "publish", "ring sequence", "", "Makes the slot full as soon as its copy has landed."
)
await_ = _protocol(
    "await",
    "ring sequence",
    "tile",
    """Waits until the slot is full and gives its tile, which may be read until its release. On
    the `direct` route a warp waits until at most `pending` of its copy instructions are left.""",
    optional={"pending": int},
)
release = _protocol(
    "release",
    "ring sequence",
    "",
    "This warp has finished with the slot. Its threads' reads end before a copy overwrites it.",
)
dot_issue = _protocol(
    "dot_issue",
    "a b accumulator",
    "in_flight",
    """Starts a `dot`, which reads its operands at any time until a wait covers it. The result may
    only be waited for, carried, or be the accumulator of another `dot_issue`. A warpgroup reads
    all of `b` and its own rows of `a`. Once tensor memory is allocated, the result and any operand
    that is not shared are there. It adds in place, or to a constant 0 at `column`.""",
    required={"instruction": str},
    optional={"precision": str, "column": int},
    traits=Trait.ASYNCHRONOUS,
    infer=like(2),
)
scaled_dot_issue = _protocol(
    "scaled_dot_issue",
    "a b accumulator a_scales b_scales",
    "in_flight",
    "Starts a `scaled_dot`, as `dot_issue` does a `dot`.",
    required={"instruction": str, "a_format": str, "b_format": str},
    optional={"column": int},
    traits=Trait.ASYNCHRONOUS,
    infer=like(2),
)
ISSUES = dot_issue.name, scaled_dot_issue.name
dot_wait = _protocol(
    "dot_wait",
    "in_flight",
    "result",
    """Waits for a dot, or passes on a tile that is not in flight. Once `pending` is derived, it
    waits only until at most that many of the warpgroup's newest dots are unfinished.""",
    optional={"pending": int},
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
hold = _protocol(
    "hold", "tile", "", "Keeps a tile's storage until here, because a dot in flight reads it."
)
copy_out = _protocol(
    "copy_out",
    "tile view offsets...",
    "",
    """Starts a `store` from shared memory. The tile's first axis is cut into one slab for each math
    warp, which that warp sends, and which is read at any time until a `copy_wait` covers it.""",
    required={"dims": tuple},
    optional={"clipped": int, "fold": tuple, "adds": bool},
    traits=Trait.WRITES | Trait.ASYNCHRONOUS,
)
copy_wait = _protocol(
    "copy_wait",
    "",
    "",
    """One lane of each warp waits until at most `pending` of the warp's newest `copy_out`s are
    still reading shared memory. Other lanes learn of it through a barrier.""",
    required={"pending": int},
)
fence = _protocol(
    "fence",
    "",
    "",
    """Makes this thread's ordinary writes to shared memory visible to `dot_issue` and `copy_out`.
    It comes between the write and the barrier or `publish` that hands it over.""",
)
barrier = _protocol(
    "barrier",
    "",
    "",
    "Joins the math threads of each `warp`, of each `group` or of the whole `role`, by `scope`.",
    required={"scope": str},
)
stand_by = _protocol(
    "stand_by", "", "", "The load role's part in a `cluster_sum`, which it only waits out."
)
take_turn = _protocol(
    "take_turn",
    "",
    "",
    "Waits for the ping-pong turn, which starts at math warpgroup 0 and goes round in order.",
)
pass_turn = _protocol("pass_turn", "", "", "Hands the turn to the next warpgroup, without waiting.")
phase = _protocol(
    "phase",
    "",
    "",
    """Begins a phase: all warps meet, waiting for nothing else, and no instruction crosses. Warps
    with a higher `priority` are served first.""",
    optional={"priority": int},
)
skew = _protocol(
    "skew",
    "",
    "",
    """From here the second warpgroup runs `phases` phases behind the first: 1, or 0 to catch up.
    The two alternate, starting with 1.""",
    required={"phases": int},
)
interleave = _protocol(
    "interleave",
    "",
    "",
    """Asks for the instructions since the last phase, barrier or `interleave` in the order of
    `groups`, such as `matrix:1 vector:4 matrix:1`, as far as dependences allow. It changes no
    result. The sizes are proportions, unless the program `stated` them. Each matrix instruction
    `hides` so many cycles of arithmetic, and the first `lead` of them may precede that barrier.""",
    required={"groups": str},
    optional={"stated": bool, "hides": int, "lead": int},
)
in_role = _define(
    "in_role",
    "",
    "condition",
    "Whether this thread belongs to `role`. A top-level `scf.if` on it holds the two roles.",
    required={"role": str},
    levels=_BUFFERED,
    infer=scalars(1),
)
set_registers = _protocol(
    "set_registers",
    "",
    "",
    "Gives each thread of this role `count` registers.",
    required={"count": int},
)


def effect_of(op: ir.Operation) -> Effect:
    """The op's own effect, leaving aside its regions."""
    definition = TILE_OPS.get(op.name)
    return definition.effect if definition else Effect.NONE


def operand(op: ir.Operation, name: str) -> Any:
    """An operand by its name in the table; a list for a variadic one."""
    names = TABLE[op.name].operands
    if name in names:
        return op.operands[names.index(name)]
    return list(op.operands)[names.index(f"{name}...") :]


def is_dot(op: ir.Operation | None) -> bool:
    return has(op, Trait.DOT)


def is_issue(op: ir.Operation | None) -> bool:
    return op is not None and op.name in ISSUES


def is_loop(op: Any) -> bool:
    return has(op, Trait.LOOP)


def is_nonnegative(name: str, operands: Iterable[bool]) -> bool:
    """Whether an op's results are known not to be negative, given the same of its operands."""
    if name == "arith.select":
        return all(list(operands)[1:])
    if name in names_with(Trait.NONNEGATIVE_IF_ALL):
        return all(operands)
    if name in names_with(Trait.NONNEGATIVE_IF_ANY):
        return any(operands)
    return name in names_with(Trait.NONNEGATIVE)


def formats_of(dot: ir.Operation) -> list[str | None]:
    return [attributes.get(dot, name) for name in ("a_format", "b_format")]


def offsets_of(access: ir.Operation) -> list[ir.Value]:
    """One for each axis of the view."""
    return operand(access, "offsets")[: operand(access, "view").type.rank]


def line_count(access: ir.Operation) -> ir.Value | None:
    """How many lines of a bounded access are in range."""
    return None if attributes.get(access, "clipped") is None else operand(access, "offsets")[-1]


class Fold(NamedTuple):
    """Of an access whose rows come in runs."""

    lines: int
    axis: int
    step: int


def fold_of(access: ir.Operation) -> Fold | None:
    return Fold(*fold) if (fold := attributes.get(access, "fold")) else None


def steps_to(element: Sequence[Any], dims: Sequence[int], fold: Sequence[int] | None) -> dict:
    """How far an element of an access lies from its offsets, by axis of the view. Takes numbers,
    arrays or symbolic integers."""
    steps = dict(zip(dims, element))
    if fold:
        lines, axis, step = fold
        steps[dims[0]] = element[0] % lines
        steps[axis] = element[0] // lines * step + steps.get(axis, 0)
    return steps


def window_of(access: ir.Operation) -> dict[str, Any]:
    """The attributes that another op needs to touch the same elements in the same way."""
    return {name: attributes.get(access, name) for name in ("dims", "clipped", "fold", "adds")}


def gathered_axis(access: ir.Operation) -> int | None:
    """The axis of a loaded or stored tile along which a row gather lists its offsets."""
    dims = attributes.get(access, "dims")
    return dims.index(GATHERED) if GATHERED in dims else None


def view_of(op: ir.Operation) -> ir.Value | None:
    """The view whose elements the op reads or writes."""
    return operand(op, "view") if has(op, _ACCESSES) else None
