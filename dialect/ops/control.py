"""The ops that give a program its place in the grid, end loops, promise and print."""

from tilewright.dialect.ops.definition import PORTABLE, Effect, define
from tilewright.dialect.ops.results import like, scalars
from tilewright.dialect.ops.traits import Trait

program_id = define(
    "program_id",
    "extents...",
    "coordinates...",
    """Declares the grid and gives this program's place in it, as i32. The function runs once for
    each point, in any order and perhaps at once; neighbours along the first axis tend to run
    together. At most one, outside any loop or branch, with extents computed from scalars alone,
    by ops that write nothing and read no view that the function has written by then.
    An extent below 1 makes the grid empty, and the product of the
    extents is below 2^31. Without this op there is one program.""",
    effect=Effect.ORDERED,
    traits=Trait.NONNEGATIVE,
    infer=lambda extents, _: list(extents),
)
worker = define(
    "worker",
    "",
    "index count",
    """Which of the launch's workers (blocks or threads) this is, and how many there are, as i32. A
    function with this op runs once for each worker, and has no `program_id`.""",
    infer=scalars(32, 2),
)
cluster = define(
    "cluster",
    "",
    "rank size index count",
    """This worker's place in its cluster and how many that has, and which of how many clusters it
    is, as i32. Clusters are runs of neighbouring workers. Their size is the function's
    `tile.cluster_size`, or 1 if the launch has none.""",
    traits=Trait.NONNEGATIVE,
    infer=scalars(32, 4),
)
cluster_sum = define(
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
dim = define(
    "dim",
    "view",
    "size",
    "The length of one axis, as i32.",
    required={"axis": int},
    traits=Trait.NONNEGATIVE,
    infer=scalars(32),
)
assume = define(
    "assume",
    "condition",
    "",
    """Promises that a scalar condition holds; the interpreter checks it. `x % c == 0` lets
    accesses at offset `x` be wide. If it is `enforced` and false, a kernel on a GPU traps.""",
    optional={"enforced": bool},
    effect=Effect.ORDERED,
)
stop = define(
    "stop",
    "condition",
    "",
    """If the scalar condition holds, this iteration of the loop is its last; the rest of it still
    runs. A loop has at most one, directly in its body. `idle` promises that later iterations would
    change nothing, so a pipeline may begin some.""",
    optional={"idle": bool},
)
print_ = define(
    "print",
    "value...",
    "",
    """Writes `text` to standard output, and then at most one scalar or tile, as NumPy shows it.
    `style` is a Python format for each element, such as `.3f`. The interpreter carries it out, and
    compiled code leaves it out.""",
    required={"text": str},
    optional={"style": str},
    effect=Effect.ORDERED,
    levels=PORTABLE,
)
