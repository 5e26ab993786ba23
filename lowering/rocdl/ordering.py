"""Rules for waits, barriers, phases and the order of instructions."""

import itertools

from mlir import ir
from mlir.dialects import llvm, rocdl

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.rocdl.buffers import slot_start
from tilewright.lowering.rocdl.emitter import ANY_LOADS, RocdlEmitter, wait
from tilewright.lowering.simt.emitter import Registers, Rule, assembly, when


def _await(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    emitter.pin_gathers()
    block, pending = inspect.children(op.block), attributes.get(op, "pending", 0)
    following = block[block.index(op) + 1]
    if not ops.await_.matches(following) or attributes.get(following, "pending", 0) > pending:
        wait(loads=pending)
    # LLVM may have moved the count to a vector register, and would then abort at the constraint.
    start = rocdl.readfirstlane(types.i32(), slot_start(emitter, op).value)
    # Opaque, or LLVM would add a ring's offset to each address in an instruction of its own.
    return assembly("", ["=s", "0"], [start], [types.i32()])


def _release(emitter: RocdlEmitter, op: ir.Operation) -> None:
    if attributes.FENCED in op.attributes:
        wait(shared=0)


def _barrier(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """The wait is explicit, because LLVM can drop the one that a fence implies at a loop's head."""
    if attributes.get(op, "scope") == "warp":  # a wave's accesses keep their order
        llvm.fence(llvm.AtomicOrdering.acq_rel, syncscope="wavefront")
        return
    # A wider fence would wait for the async copies. A block's waves share a cache, so the wait
    # below is all that it adds.
    has_copies = any(map(ops.ring.matches, inspect.children(inspect.body(emitter.function))))
    llvm.fence(llvm.AtomicOrdering.release, syncscope="wavefront" if has_copies else "workgroup")
    wait(loads=0 if attributes.FENCED in op.attributes else ANY_LOADS, shared=0)
    rocdl.sched_barrier(0)
    rocdl.s_barrier()
    rocdl.sched_barrier(0)
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope="workgroup")


def _phase(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """A schedule's phase waits and changes priority on the side that has no MFMAs to delay."""
    block, priority = inspect.children(op.block), attributes.get(op, "priority")
    earlier = reversed(block[: block.index(op)])
    ending = list(itertools.takewhile(lambda x: not ops.phase.matches(x), earlier))
    is_free = priority is not None and not any(map(ops.is_dot, ending))
    reads = (x for x in ending if x.name in (ops.move.name, ops.slice_.name))
    emitter.anchor(op)
    assembly("", ["~{memory}"], [], [])  # or LLVM could sink a read past the barrier, to a branch
    rocdl.sched_barrier(0)
    if attributes.FENCED in op.attributes or (is_free and any(True for _ in reads)):
        wait(shared=0)
    if is_free:
        rocdl.s_setprio(priority)
    rocdl.s_barrier()
    if priority is not None and not is_free:
        rocdl.s_setprio(priority)
    rocdl.sched_barrier(0)


def _skew(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """The second warpgroup falls behind by meeting once more, and the first lets it catch up."""
    is_first = emitter.warp < emitter.target.group_warps
    with when(is_first ^ 1 if attributes.get(op, "phases") else is_first):
        rocdl.s_barrier()
    rocdl.s_setprio(0)


def _interleave(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """Only a mark: the order is made once LLVM's optimiser has shown what there is to order."""
    emitter.pin_gathers()
    rocdl.sched_group_barrier(0, 0, len(emitter.interleaves))
    emitter.interleaves.append(op)
    rocdl.sched_barrier(0)
    if attributes.FENCED in op.attributes:
        wait(loads=0)
        rocdl.sched_barrier(0)


def _worker(emitter: RocdlEmitter, op: ir.Operation) -> list[Registers]:
    """Blocks go to the dies in rotation; renumbered, neighbouring programs share a die's cache."""
    block, count, dies = (
        Expr(rocdl.workgroup_id_x(types.i32())),
        emitter.blocks,
        emitter.target.dies,
    )
    die = block % dies
    earlier = die * (count // dies) + die.minimum(count % dies)
    return [[(earlier + block // dies).value], [count.value]]


def _assume(emitter: RocdlEmitter, op: ir.Operation) -> None:
    if attributes.get(op, "enforced"):
        with when(emitter.scalar(op.operands[0]) ^ 1):
            llvm.intr_trap()


def _nothing(emitter: RocdlEmitter, op: ir.Operation) -> None:
    """Barriers do this op's work."""


RULES: dict[str, Rule] = {
    ops.worker.name: _worker,
    ops.assume.name: _assume,
    ops.ring.name: _nothing,
    ops.acquire.name: _nothing,
    ops.publish.name: _nothing,
    ops.await_.name: _await,
    ops.release.name: _release,
    ops.barrier.name: _barrier,
    ops.phase.name: _phase,
    ops.skew.name: _skew,
    ops.interleave.name: _interleave,
}
