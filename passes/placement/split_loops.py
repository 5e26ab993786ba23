"""Divides a loop that only sums among the blocks of a cluster, as split-K does."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, memory
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass

# The operands that an op only adds to.
_ADDENDS = {"arith.addf": (0, 1), "arith.addi": (0, 1), "math.fma": (2,)}
_ADDENDS |= {"arith.subf": (0,), "arith.subi": (0,), ops.dot.name: (2,), ops.scaled_dot.name: (2,)}


@dataclass(frozen=True)
class SplitLoops(Pass):
    """Give each block of a cluster a run of the iterations, and the first the rest of the program.

    All the blocks repeat what comes before the loop. With no clusters, the loop stays whole.

        %s = for 0..n {tile.split = 2}; store %s
        ->   %s = for its half of 0..n; %t = cluster_sum %s; if rank == 0 { store %t }
    """

    name = "split-loops"
    accepts = (Level.PORTABLE,)

    has_clusters: bool = True

    def run(self, function: ir.Operation) -> None:
        for loop in inspect.loops_in(function):
            blocks = attributes.get(loop, attributes.SPLIT)
            attributes.put(loop, attributes.SPLIT, None)
            if blocks and self.has_clusters:
                if problem := next(_obstacles(function, loop), None):
                    raise inspect.error_at(loop, f"this loop cannot be split: {problem}")
                attributes.put(function, attributes.CLUSTER, blocks)
                _split(loop, blocks)


def _rest(loop: ir.Operation) -> list[ir.Operation]:
    block = inspect.children(loop.block)
    return block[block.index(loop) + 1 : -1]


def _obstacles(function: ir.Operation, loop: ir.Operation) -> Iterator[str]:
    everything = list(inspect.walk(function))
    if attributes.CLUSTER in function.attributes or any(map(ops.worker.matches, everything)):
        yield "a kernel can split only one loop, and must take its programs from a grid"
    if any(ops.is_loop(x) or x.results for x in inspect.ancestors(loop)):
        yield "it lies in another loop, or in a branch whose values are used later"
    if exits.stop_of(loop):
        yield "it may stop early"
    later = {x for op in _rest(loop) for x in (op, *inspect.walk(op))}
    if not later.issuperset(filter(memory.writes, everything)):
        yield "the kernel may write only after it, and within the same branch"
    for index, result in enumerate(loop.results):
        if not types.is_tile(result.type) or types.bits_of(result.type) != 32:
            yield "it may carry only tiles of f32 or i32"
        if not _only_grows(loop, index):
            yield "it does more with a value that it carries than add to it"


def _only_grows(loop: ir.Operation, index: int) -> bool:
    """Whether additions lead from a carried value to its next one on every path, and nothing else
    uses any of their sums."""
    end = inspect.terminator(inspect.body(loop))
    sums = set(reachable([ops.Loop(loop).carried[index]], _sums_from))
    for use in (use for value in sums for use in value.uses):
        user, number = inspect.Op(use.owner), use.operand_number
        if user == end:
            is_sum = number == index
        elif _is_branch_end(user):
            is_sum = sums.issuperset(rewrite.carried(user.parent, number))
        else:
            is_alone = sum(x in sums for x in user.operands) == 1
            is_sum = is_alone and number in _ADDENDS.get(user.name, ())
        if not is_sum:
            return False
    return end.operands[index] in sums


def _sums_from(value: ir.Value) -> Iterator[ir.Value]:
    for use in value.uses:
        if _is_branch_end(user := inspect.Op(use.owner)):
            yield user.parent.results[use.operand_number]
        elif user.name in _ADDENDS:
            yield user.result


def _is_branch_end(op: ir.Operation) -> bool:
    return ops.yield_.matches(op) and ops.if_.matches(op.parent)


def _split(loop: ir.Operation, blocks: int) -> None:
    for grid in filter(ops.program_id.matches, _rest(loop)):  # which may not end up in a branch
        later = set(_rest(loop))
        for op in filter(later.__contains__, rewrite.needed_by(grid.results, loop.block)):
            op.move_before(loop)
    rest, (lower, upper, step) = _rest(loop), map(Expr, ops.Loop(loop).bounds)
    with rewrite.before(loop):
        rank, size, *_ = map(Expr, ops.cluster())
        count = (lower < upper).select((upper - lower - 1) // step + 1, 0)
        share = (size > 1).select((count + (blocks - 1)) // blocks, count)
        first, is_first = rank * share, rank.equals(0)
        start = lower + first.below(count).select(first, 0) * step
        end = (first + share).below(count).select(start + share * step, upper)
        loop.operands[0], loop.operands[1] = (
            start.value,
            first.below(count).select(end, start).value,
        )
        for index, initial in enumerate(ops.Loop(loop).initial):
            if inspect.constant_of(initial) != 0:
                flags = ir.RankedTensorType.get(initial.type.shape, is_first.type)
                kept = Expr(ops.broadcast(is_first.value, to=flags, dims=())).select(initial, 0)
                loop.operands[ops.Loop.operand_number(index)] = kept.value
    with rewrite.after(loop):
        for result in loop.results:
            total = ops.cluster_sum(result)
            result.replace_all_uses_except(total, total.owner.operation)
        with ir.InsertionPoint(scf.IfOp(is_first.value).then_block):
            last = scf.yield_([])
    for op in rest:
        op.move_before(last)
