"""Rules for a block's place in its cluster, and for sums over the cluster."""

import math

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.nvvm import roles, tma
from tilewright.lowering.nvvm.emitter import NvvmEmitter
from tilewright.lowering.simt.emitter import Registers, Rule, advance, assembly, either, join, when

_WORD = 4


def rank() -> Expr:
    return Expr(nvvm.read_ptx_sreg_cluster_ctarank(types.i32()))


def _size() -> Expr:
    return Expr(nvvm.read_ptx_sreg_cluster_nctarank(types.i32()))


def in_block(pointer: ir.Value, rank: int) -> ir.Value:
    """The address of the same place in another block's shared memory."""
    text = f"mapa.shared::cluster.u32 $0, $1, {rank};"
    return assembly(text, ["=r", "r"], [pointer], [types.i32()])[0]


def _cluster(emitter: NvvmEmitter, op: ir.Operation) -> list[Registers]:
    among = nvvm.read_ptx_sreg_clusterid_x, nvvm.read_ptx_sreg_nclusterid_x
    return [[rank().value], [_size().value], *([read(types.i32())] for read in among)]


def _meet(hands_over: bool = True) -> None:
    """A barrier for all threads of the cluster that have not ended. Its fence covers only the
    block's shared memory, since a full release would wait for stores to reach L2."""
    if hands_over:
        assembly("fence.release.sync_restrict::shared::cta.cluster;", ["~{memory}"], [], [])
    nvvm.cluster_arrive_relaxed()
    nvvm.cluster_wait()


def _sum(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    """The blocks hold their tiles alike, so each thread reads what its counterparts wrote."""
    own, element = emitter.values[op.operands[0]], types.element_of(op.result.type)
    width = math.gcd(len(own), 4)
    pitch = emitter.threads.warps * emitter.threads.lanes * _WORD
    first = emitter.shared(emitter.thread() * (width * _WORD) + attributes.get(op, "offset"))
    runs = range(0, len(own), width)

    def added() -> Registers:
        totals = list(map(Expr, own))
        names = ", ".join(f"${i}" for i in range(width))
        form = f".v{width}.b32 {{{names}}}" if width > 1 else ".b32 $0"
        for other in range(1, attributes.get(emitter.function, attributes.CLUSTER)):
            address = in_block(first, other)
            for at in runs:
                text = f"ld.shared::cluster{form}, [${width}+{at * pitch}];"
                kinds = [*["=r"] * width, "r", "~{memory}"]
                for i, x in enumerate(assembly(text, kinds, [address], [types.i32()] * width), at):
                    totals[i] += llvm.bitcast(element, x)
        return [x.value for x in totals]

    def exchanged() -> Registers:
        with when(rank() > 0):
            roles.meet(emitter, "role")  # other warps may still read these bytes as a ring's slot
            for at in runs:
                place = advance(first, at * pitch, types.integer(8))
                emitter.write_shared(join(own[at : at + width]), place, width * _WORD)
        _meet()
        totals = either(rank().equals(0), added, own)
        tma.fence(emitter, op)
        _meet()
        return totals

    return either(_size() > 1, exchanged, own)


def _stand_by(emitter: NvvmEmitter, op: ir.Operation) -> None:
    """The load role joins the two barriers of a sum."""
    with when(_size() > 1):
        _meet(hands_over=False)
        _meet(hands_over=False)


RULES: dict[str, Rule] = {
    ops.cluster.name: _cluster,
    ops.cluster_sum.name: _sum,
    ops.stand_by.name: _stand_by,
}
