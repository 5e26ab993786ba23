"""Rules for loops and branches."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import value_of
from tilewright.lowering.nvvm import back_edges, roles
from tilewright.lowering.nvvm.emitter import NvvmEmitter, pin
from tilewright.lowering.simt.emitter import Registers, Rule, lower_branch, lower_loop


def _loop(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    is_anchored = attributes.get(op, attributes.ANCHOR) == "carried"
    with _thread_index(emitter, op):
        state = [value_of(0)]
        for tile in ops.Loop(op).initial:
            flat, source = emitter.flatten([tile]), inspect.producer(tile)
            is_held = types.is_in_registers(tile.type)
            can_pin = is_held and flat[0].type.width == 32 and not ops.dot_issue.matches(source)
            state += pin(flat) if is_anchored and can_pin else flat
        results = lower_loop(emitter, op, state)
    back_edges.guard(emitter, op)
    return results


def _branch(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    is_by_role = ops.in_role.matches(inspect.producer(op.operands[0]))
    with _thread_index(emitter, op):
        return (roles.branch if is_by_role else lower_branch)(emitter, op)


@contextmanager
def _thread_index(emitter: NvvmEmitter, op: ir.Operation) -> Iterator[None]:
    """A loop that hoists its addresses reads the index once, before it starts. Its branches, such
    as masks, read it afresh, since their addresses do not repay the registers."""
    outer, hoists = emitter.loop_thread, attributes.HOISTS_ADDRESSES in op.attributes
    emitter.loop_thread = emitter.thread() if hoists else None
    yield
    emitter.loop_thread = outer


RULES: dict[str, Rule] = {ops.for_.name: _loop, ops.if_.name: _branch}
