"""Reading tile IR: walking it, finding definitions and source lines, and asking about a kernel."""

import ctypes
import itertools
from collections.abc import Iterator

from mlir import ir

from tilewright.dialect import attributes, formats, ops, targets
from tilewright.dialect.layout.layout_tables import Threads
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.errors import CompileError, Place

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_ADVANCE = ir.WalkResult.ADVANCE


class Op(ir.OpView):
    """An op that hashes by identity, as everything in this module gives it.

    The bindings hash an op by its contents, so one that is edited would get lost in a dict.
    """

    _address: int | None = None

    def __eq__(self, other: object) -> bool:
        return other is not None and super().__eq__(other)  # the bindings refuse None

    def __hash__(self) -> int:
        if self._address is None:
            self._address = _pointer_in(self.operation._CAPIPtr, b"mlir.ir.Operation._CAPIPtr")
        return self._address

    @property
    def parent(self) -> "Op":
        return Op(self.operation.parent)

    @property
    def block(self) -> ir.Block:
        return self.operation.block


def children(block: ir.Block) -> list[ir.Operation]:
    # By count, because the bindings' iterators end in a C++ exception, which is slow.
    return list(map(Op, itertools.islice(block.operations, len(block.operations))))


def blocks(op: ir.Operation) -> list[ir.Block]:
    if not (regions := op.regions):
        return []
    lists = [regions[number].blocks for number in range(len(regions))]
    return [each[number] for each in lists for number in range(len(each))]


def body(op: ir.Operation) -> ir.Block:
    """The block of a function or a loop, or a branch's first block."""
    return op.regions[0].blocks[0]


def terminator(block: ir.Block) -> ir.Operation:
    return Op(block.operations[len(block.operations) - 1])


def walk(op: ir.Operation) -> Iterator[ir.Operation]:
    """Every op nested in `op`, in program order, parents first. Later edits do not show."""
    if not op.regions:
        return iter(())
    found = []

    def visit(each: ir.Operation) -> ir.WalkResult:
        found.append(each)
        return _ADVANCE

    try:
        op.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    except RuntimeError as error:  # the bindings keep only the text of what `visit` raises
        if KeyboardInterrupt.__name__ in str(error):
            raise KeyboardInterrupt from None
        raise
    return iter(list(map(Op, found[1:])))


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    """The loops and branches around an op, innermost first."""
    while (op := op.parent).name != "func.func":
        yield op


def loops_around(op: ir.Operation) -> list[ir.Operation]:
    return list(filter(ops.is_loop, ancestors(op)))


def loops_in(op: ir.Operation) -> list[ir.Operation]:
    return list(filter(ops.is_loop, walk(op)))


def is_leaders(op: ir.Operation) -> bool:
    """Whether it is a branch that only the first warpgroup takes."""
    return ops.if_.matches(op) and ops.is_leader.matches(producer(op.operands[0]))


def has_leader(block: ir.Block) -> bool:
    return any(map(is_leaders, children(block)))


def repeats(op: ir.Operation) -> bool:
    """Whether the op is in one of the program's own loops."""
    return not all(attributes.get(loop, attributes.PROGRAMS) for loop in loops_around(op))


def function_of(op: ir.Operation) -> ir.Operation:
    return [op, *ancestors(op)][-1].parent


def functions(module: ir.Module) -> list[ir.Operation]:
    """The kernels."""
    return [op for op in children(module.body) if op.name == "func.func" and not is_host(op)]


def is_host(op: ir.Operation) -> bool:
    """Whether an op of a module is a host function, or a constant for one."""
    return op.name == "memref.global" or attributes.HOST in op.attributes


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that defines a value; None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else Op(owner)


def users(value: ir.Value) -> list[ir.Operation]:
    return [Op(use.owner) for use in value.uses]


def is_read(view: ir.Value) -> bool:
    return any(ops.has(op, Trait.READS) for op in users(view))


def constant_of(value: ir.Value) -> int | float | None:
    """The value of a scalar constant, or of a broadcast one."""
    op = producer(value)
    if op is not None and ops.broadcast.matches(op):
        return constant_of(op.operands[0])
    if op is None or op.name != "arith.constant":
        return None
    number = op.attributes["value"]
    return (number.get_splat_value() if isinstance(number, ir.DenseElementsAttr) else number).value


def signature_of(dot: ir.Operation) -> tuple[str, int, int, int]:
    """What decides a dot's instruction: an operand's type or format, then M, N and K."""
    (m, n), a = dot.result.type.shape, dot.operands[0].type
    if not any(ops.formats_of(dot)):
        is_cut = attributes.get(dot, "precision", "exact") != "exact"
        return "tf32" if is_cut else str(a.element_type), m, n, a.shape[1]
    first, second = ops.formats_of(dot)
    k = dot.operands[3].type.shape[1] * formats.block_of(first or second)
    return first if first and second else "mixed", m, n, k


def place_of(op: ir.Operation) -> Place | None:
    return place_at(op.location)


def place_at(location: ir.Location) -> Place | None:
    if location.is_a_file():
        # A module that the text only implies is at line 0.
        return Place(location.filename, location.start_line or 1, location.start_col or 1)
    if location.is_a_name():
        return place_at(location.child_loc)
    if location.is_a_callsite():
        return place_at(location.callee) or place_at(location.caller)
    if location.is_a_fused():
        return next(filter(None, map(place_at, location.locations)), None)
    return None


def error_at(op: ir.Operation, message: str) -> CompileError:
    return CompileError(message, place_of(op))


def level_of(function: ir.Operation) -> Level:
    return Level(attributes.get(function, attributes.LEVEL, Level.PORTABLE))


def target_of(function: ir.Operation) -> targets.Target:
    return targets.gpu_target(attributes.get(function, attributes.TARGET))


def threads_of(function: ir.Operation) -> Threads:
    """The math threads of a placed function."""
    return Threads(attributes.get(function, attributes.WARPS), target_of(function).lanes)


def name_of(argument: ir.Value) -> str:
    number = ir.BlockArgument(argument).arg_number
    return attributes.of_argument(argument, attributes.NAME, f"arg{number}")
