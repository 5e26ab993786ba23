"""Lets rings that are filled and used together share their mbarriers."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import dot_flow
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.machine.decision import Decision, Marks

_MEETINGS = ops.acquire.name, ops.publish.name, ops.await_.name, ops.release.name
_ROOMY_DEPTH = 3  # from which a slot may stay taken under a later dot

Round = tuple[str, ir.Block, ir.Value]  # a kind of op, its block and its sequence number


@dataclass(frozen=True)
class ShareBarriers(Decision):
    """Give one pair of barriers to rings whose slots a load role fills, and the math role takes and
    frees, in the same iterations. The first wait and the last arrival then stand for the others.

    It serves the many small rings beside dots, such as scales, each of which would cost the math
    warps a branch and an arrival.

        await %a; await %b; release %a; release %b
        ->   await %a; await %b {tile.implied}; release %a {tile.implied}; release %b
    """

    name = "share-barriers"
    writes = attributes.SHARED_BARRIERS, attributes.IMPLIED

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        if not attributes.get(function, attributes.LOAD_WARPS):
            return
        meetings, groups = [x for x in everything if x.name in _MEETINGS], defaultdict(list)
        for ring in filter(ops.ring.matches, everything):
            rounds = Counter(_round(x) for x in meetings if _ring(x) == ring)
            if attributes.get(ring, "route") in ("tma", "direct") and set(rounds.values()) == {1}:
                groups[attributes.get(ring, "depth"), frozenset(rounds)].append(ring)
        for (depth, _), rings in groups.items():
            runs: dict[Round, list[ir.Operation]] = defaultdict(list)
            for op in (x for x in meetings if _ring(x) in rings):
                runs[_round(op)].append(op)
            blocks = {block for _, block, _ in runs}
            if len(rings) > 1 and _gains(depth, blocks) and all(map(_can_merge, runs.values())):
                address = attributes.get(rings[0], "barriers")
                yield from ((x, attributes.SHARED_BARRIERS, address) for x in rings)
                for run in runs.values():
                    yield from ((x, attributes.IMPLIED, True) for x in _implied(run))


def _ring(op: ir.Operation) -> ir.Operation:
    return inspect.Op(op.operands[0].owner)


def _round(op: ir.Operation) -> Round:
    return op.name, op.block, op.operands[1]


def _gains(depth: int, blocks: set[ir.Block]) -> bool:
    """Whether a matmul's threads have work of their own, and no ring is starved for their sake."""
    for block in (x for x in blocks if ops.is_loop(x.owner) and dot_flow.is_matmul(x.owner)):
        body = inspect.children(block)
        work = (x.result.type for x in body if ops.has(x, Trait.ELEMENTWISE))
        has_room = depth >= _ROOMY_DEPTH or sum(map(ops.is_issue, body)) == 1
        if has_room and any(map(types.is_float, work)):
            return True
    return False


def _can_merge(run: list[ir.Operation]) -> bool:
    """No role may wait sooner, or arrive later, across what another role could be waiting for."""
    block, rings = inspect.children(run[0].block), set(map(_ring, run))
    between = block[block.index(run[0]) : block.index(run[-1])]
    for op in (x for each in between for x in (each, *inspect.walk(each)) if x.name in _MEETINGS):
        is_alike = op.operands[1] == run[0].operands[1]
        is_filling = run[0].name in (ops.acquire.name, ops.publish.name)
        if not is_alike or not (is_filling or _ring(op) in rings or op.name == run[0].name):
            return False
    return True


def _implied(run: list[ir.Operation]) -> list[ir.Operation]:
    """One warp fills by TMA, and arrives for each ring's bytes. All four make async copies."""
    copied = [x for x in run if attributes.get(_ring(x), "route") != "tma"]
    if ops.acquire.matches(run[0]):
        return [x for x in run[1:] if x not in copied[:1]]
    if ops.publish.matches(run[0]):
        return copied[:-1]
    return run[1:] if ops.await_.matches(run[0]) else run[:-1]
