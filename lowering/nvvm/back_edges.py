"""What `guard-back-edges` asks for, to keep clear of faults of ptxas before 13.3."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import nvvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.nvvm import ptxas
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.simt.emitter import assembly


def guard(emitter: NvvmEmitter, op: ir.Operation) -> None:
    """For the loop that has just been lowered: a wait at the end of each iteration, and a use after
    the loop that keeps its dots' invariant operands alive."""
    if (pending := attributes.get(op, attributes.PENDING)) is not None:
        siblings = inspect.children(ir.InsertionPoint.current.block)
        lowered = next(filter(ops.is_loop, reversed(siblings)))
        with ir.InsertionPoint(inspect.terminator(inspect.body(lowered))):
            nvvm.wgmma_wait_group_sync_aligned(pending)
    if (kept := attributes.get(op, attributes.KEEPS)) and not ptxas.is_at_least(13, 3):
        dots, never = list(filter(ops.dot_issue.matches, inspect.walk(op))), _opaque_zero() > 0
        for operand in dict.fromkeys(dots[number].operands[0] for number in kept):
            for word in emitter.pack(emitter.values[operand]):
                predicated(never, "st.volatile.shared.b32 [$1], $1;", ["r"], [word])


@contextmanager
def unhoistable_operand(emitter: NvvmEmitter, dot: ir.Operation) -> Iterator[None]:
    """A first operand that LLVM could hoist out of the loop looks new in each iteration."""
    operand = dot.operands[0]
    if attributes.HOISTABLE not in dot.attributes or ptxas.is_at_least(13, 3):
        yield
        return
    (clock,) = assembly("mov.u32 $0, %clock;", ["=r"], [], [types.i32()])
    zero, values = _opaque_zero() & Expr(clock), emitter.values[operand]
    words = [(Expr(word) ^ zero).value for word in emitter.pack(values)]
    emitter.values[operand] = emitter.unpack(words, values[0].type)
    yield
    emitter.values[operand] = values


def _opaque_zero() -> Expr:
    """ptxas cannot know that a chip has fewer than 2^16 multiprocessors."""
    return Expr(assembly("mov.u32 $0, %nsmid;", ["=r"], [], [types.i32()])[0]) >> 16
