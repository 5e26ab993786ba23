"""The ops of buffered IR: rings, dots and copies in flight, barriers and roles."""

from typing import Any

from mlir import ir

from tilewright.dialect import types
from tilewright.dialect.ops.definition import Definition, Effect, Level, define
from tilewright.dialect.ops.results import like, scalars
from tilewright.dialect.ops.traits import Trait

_BUFFERED = (Level.BUFFERED,)


def _protocol(name: str, operands: str, results: str, doc: str, **rest: Any) -> Definition:
    return define(name, operands, results, doc, effect=Effect.ORDERED, levels=_BUFFERED, **rest)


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
in_role = define(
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


def is_issue(op: ir.Operation | None) -> bool:
    return op is not None and op.name in ISSUES
