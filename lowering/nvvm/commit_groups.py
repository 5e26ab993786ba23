"""Rings with no mbarriers: each copy is a commit group, and block barriers order the slots."""

from mlir import ir
from mlir.dialects import nvvm

from tilewright.dialect import attributes, ops
from tilewright.dialect.expr import Expr
from tilewright.lowering.nvvm import async_copy
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt.emitter import Registers, Rule
from tilewright.lowering.simt.shared_memory import SharedTile


def _slot_start(emitter: NvvmEmitter, op: ir.Operation) -> Expr:
    ring = op.operands[0].owner
    index = emitter.scalar(op.operands[1]) % attributes.get(ring, "depth")
    return index * attributes.get(ring, "pitch") + attributes.get(ring, "offset")


def _copy_in(emitter: NvvmEmitter, op: ir.Operation) -> None:
    tile = attributes.get(op.operands[0].owner, "tile")
    async_copy.copy_in(emitter, op, SharedTile(emitter, tile, _slot_start(emitter, op)))
    nvvm.cp_async_commit_group()


def _await(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    nvvm.cp_async_wait_group(attributes.get(op, "pending", 0))
    return [_slot_start(emitter, op).value]


def _nothing(emitter: NvvmEmitter, op: ir.Operation) -> None:
    """Barriers do this op's work."""


RULES: dict[str, Rule] = {ops.copy_in.name: _copy_in, ops.await_.name: _await}
RULES |= dict.fromkeys((x.name for x in (ops.acquire, ops.publish, ops.release)), _nothing)
