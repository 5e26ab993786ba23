"""Rings as mbarriers: one that says a slot is full, and one that says it is empty."""

from mlir import ir
from mlir.dialects import llvm, nvvm, scf

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.analysis.memory import barriers_of
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.targets import BARRIER_BYTES, MBARRIER_BYTES
from tilewright.lowering.nvvm import async_copy, clusters, moves, tma
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.simt import shared_memory
from tilewright.lowering.simt.emitter import Registers, Rule, when
from tilewright.lowering.simt.shared_memory import SharedTile

_SUSPEND_NANOSECONDS = 10_000_000  # a hint; the wait repeats until the phase completes


class _Slot:
    def __init__(self, emitter: NvvmEmitter, ring: ir.Operation, sequence: Expr) -> None:
        depth, self.type = attributes.get(ring, "depth"), attributes.get(ring, "tile")
        self.index, self.parity = sequence % depth, sequence // depth & 1
        self.route = attributes.get(ring, "route")
        self.by_tma = self.route == "tma"
        self.start = self.index * attributes.get(ring, "pitch") + attributes.get(ring, "offset")
        barriers = self.index * BARRIER_BYTES + barriers_of(ring)
        self.full = emitter.shared(barriers)
        self.empty = emitter.shared(barriers + MBARRIER_BYTES)

    @staticmethod
    def of(emitter: NvvmEmitter, op: ir.Operation) -> "_Slot":
        return _Slot(emitter, op.operands[0].owner, emitter.scalar(op.operands[1]))


def initialize(emitter: NvvmEmitter, rings: list[ir.Operation]) -> None:
    shared = [x for x in rings if "invitations" in x.attributes]
    for ring in shared:
        variable = llvm.alloca(llvm.PointerType.get(), value_of(1), types.i32())
        llvm.store(value_of(0), emitter.invitations.setdefault(ring.result, variable))
    with when(emitter.thread().equals(0)):
        for ring in {barriers_of(x): x for x in rings}.values():
            routes = [
                attributes.get(x, "route") for x in rings if barriers_of(x) == barriers_of(ring)
            ]
            writers = routes.count("tma") + emitter.group_threads * (set(routes) != {"tma"})
            writers = emitter.threads.warps if routes == ["registers"] else writers
            lanes = emitter.threads.lanes if attributes.get(ring, "route") == "threads" else 1
            readers = emitter.threads.warps * lanes
            for index in range(attributes.get(ring, "depth")):
                slot = _Slot(emitter, ring, Expr(index))
                nvvm.mbarrier_init(slot.full, value_of(writers))
                nvvm.mbarrier_init(slot.empty, value_of(readers))
        for ring in shared:
            for index in range(attributes.get(ring, "depth")):
                slot = _Slot(emitter, ring, Expr(index))
                nvvm.mbarrier_init(_invitation(emitter, ring, slot), value_of(1))
        nvvm.fence_mbarrier_init()
    if shared:
        nvvm.cluster_arrive_relaxed()
    nvvm.barrier0()
    if shared:
        nvvm.cluster_wait()


def _invitation(emitter: NvvmEmitter, ring: ir.Operation, slot: _Slot) -> ir.Value:
    return emitter.shared(slot.index * MBARRIER_BYTES + attributes.get(ring, "invitations"))


def _multicast(emitter: NvvmEmitter, op: ir.Operation) -> None:
    emitter.is_same = emitter.scalar(op.operands[2])


def _copy_for_both(emitter: NvvmEmitter, op: ir.Operation, slot: _Slot, tile: SharedTile) -> None:
    """The first block multicasts, once the second has invited it: an arrival that says that the
    second's slot is empty too. So the math warps of both release their slots as usual.

    Copies that are not shared skip the invitation, so a slot's parity does not follow from its
    sequence number. A variable has one bit for each slot instead.
    """
    barrier = _invitation(emitter, op.operands[0].owner, slot)
    is_reused = emitter.scalar(op.operands[1]) >= attributes.get(op.operands[0].owner, "depth")
    branch = scf.IfOp(clusters.rank().equals(0).value, has_else=True)
    with ir.InsertionPoint(branch.then_block):
        with when(is_reused):
            variable = emitter.invitations[op.operands[0]]
            parities = Expr(llvm.load(types.i32(), variable))
            wait(barrier, parities >> slot.index & 1)
            llvm.store((parities ^ Expr(1) << slot.index).value, variable)
        tma.copy_in(emitter, op, tile, slot.full, multicast=True)
        scf.yield_([])
    with ir.InsertionPoint(branch.else_block):
        with when(is_reused):
            arrive_in_first_block(emitter.elected(), barrier)
        scf.yield_([])


def arrive_in_first_block(elected: Expr, barrier: ir.Value) -> None:
    text = "mbarrier.arrive.shared::cluster.b64 _, [$1];"
    predicated(elected, text, ["r"], [clusters.in_block(barrier, 0)])


def wait(barrier: ir.Value, parity: Expr) -> None:
    nvvm.mbarrier_try_wait_parity(barrier, parity.value, value_of(_SUSPEND_NANOSECONDS))


def _acquire(emitter: NvvmEmitter, op: ir.Operation) -> None:
    slot = _Slot.of(emitter, op)
    # A new barrier counts as past the phase before its first.
    wait(slot.empty, slot.parity ^ 1)


def _copy_in(emitter: NvvmEmitter, op: ir.Operation) -> None:
    slot = _Slot.of(emitter, op)
    tile = SharedTile(emitter, slot.type, slot.start)
    is_same, emitter.is_same = emitter.is_same, None
    if is_same is not None:
        branch = scf.IfOp(is_same.value, has_else=True)
        with ir.InsertionPoint(branch.then_block):
            _copy_for_both(emitter, op, slot, tile)
            scf.yield_([])
        with ir.InsertionPoint(branch.else_block):
            tma.copy_in(emitter, op, tile, slot.full)
            scf.yield_([])
    elif slot.by_tma:
        tma.copy_in(emitter, op, tile, slot.full)
    elif slot.route == "direct":
        async_copy.copy_in(emitter, op, tile)
    else:
        thread = emitter.thread() % emitter.group_threads
        shared_memory.copy_in(emitter, op, tile, thread, emitter.group_threads)


def _fill(emitter: NvvmEmitter, op: ir.Operation) -> None:
    slot = _Slot.of(emitter, op)
    moves.write_tile(emitter, op, op.operands[2], SharedTile(emitter, slot.type, slot.start))


def _arrive_as_a_warp(emitter: NvvmEmitter, barrier: ir.Value) -> None:
    emitter.join_warp()  # one lane speaks for all
    predicated(emitter.elected(), "mbarrier.arrive.shared::cta.b64 _, [$1];", ["r"], [barrier])


def _publish(emitter: NvvmEmitter, op: ir.Operation) -> None:
    slot = _Slot.of(emitter, op)
    if slot.by_tma:
        blocks = 2 if "halves" in op.operands[0].owner.attributes else 1  # that divide the tile
        size = types.bytes_of(slot.type) // blocks
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {size};"
        predicated(emitter.elected(), text, ["r"], [slot.full])
    elif slot.route == "direct":
        nvvm.cp_async_mbarrier_arrive(slot.full, noinc=True)
    elif slot.route == "registers":
        _arrive_as_a_warp(emitter, slot.full)
    else:
        nvvm.mbarrier_arrive(None, slot.full)


def _await(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    slot = _Slot.of(emitter, op)
    if attributes.IMPLIED not in op.attributes:
        wait(slot.full, slot.parity)
    if attributes.FENCED in op.attributes:
        tma.fence(emitter, op)
    return [slot.start.value]


def _release(emitter: NvvmEmitter, op: ir.Operation) -> None:
    slot = _Slot.of(emitter, op)
    if slot.route == "threads":  # a race checker cannot follow the order through another lane
        nvvm.mbarrier_arrive(None, slot.empty)
        return
    if attributes.FENCED in op.attributes:
        tma.fence(emitter, op)
    _arrive_as_a_warp(emitter, slot.empty)


def _unless_implied(rule: Rule) -> Rule:
    return lambda emitter, op: None if attributes.IMPLIED in op.attributes else rule(emitter, op)


RULES: dict[str, Rule] = {
    ops.ring.name: lambda emitter, op: None,
    ops.acquire.name: _unless_implied(_acquire),
    ops.copy_in.name: _copy_in,
    ops.multicast.name: _multicast,
    ops.fill.name: _fill,
    ops.publish.name: _unless_implied(_publish),
    ops.await_.name: _await,
    ops.release.name: _unless_implied(_release),
}
