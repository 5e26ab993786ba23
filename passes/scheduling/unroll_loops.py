"""Unrolls light loops, so that the loads of several iterations are in flight at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, fetches, liveness, memory
from tilewright.dialect.expr import Expr, value_of
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget

_MOST_COPIES = 8
_FETCHED_REGISTERS = 32  # of all copies together
_ENOUGH_WORK = 1024  # registers computed, which take about as long as memory does to answer


@dataclass(frozen=True)
class UnrollLoops(Pass):
    """Repeat the body of a loop with no dot, ring or barrier, if its loads are small and known
    early. A recurrence along time would otherwise wait for memory at every step.

    Requires routed operands. `prefetch-loads` then fetches a whole group of iterations ahead.
    A kernel with dots is left alone, since its load role may run the loop with few registers.

        for i { body i }   ->   for g { body 4g; ...; body 4g+3 }; for r { body r }
    """

    name = "unroll-loops"
    accepts = (Level.PLACED,)

    stages: int | None = None

    def run(self, function: ir.Operation) -> None:
        if self.stages is None and not any(map(ops.is_dot, inspect.walk(function))):
            for loop in inspect.loops_in(function):
                if (copies := _copies(function, loop)) > 1:
                    _unroll(loop, copies)


def _copies(function: ir.Operation, loop: ir.Operation) -> int:
    body, written = list(inspect.walk(loop)), memory.written_regions(function)
    loads = list(filter(fetches.is_fetch, body))
    if not any(types.is_tile(x.result.type) and fetches.loop_of(x) == loop for x in loads):
        return 1
    if fetches.is_scheduled(loop) or exits.stop_of(loop) or any(map(_is_heavy, body)):
        return 1
    values = [x for load in loads for x in (load.result, *fetches.address_of(load))]
    behind = fetches.ops_behind(values, loop, written)
    if behind is None or any(attributes.DEPTH in x.attributes for x in loads):
        return 1
    fetched, work = (sum(map(_registers, each)) for each in (loads, body))
    room = min(_FETCHED_REGISTERS, budget.free_registers(function, loop) // 2)
    lower, upper, step = map(inspect.constant_of, ops.Loop(loop).bounds)
    known = [] if None in (lower, upper, step) else [len(range(lower, upper, step))]  # type: ignore[arg-type]
    most = min(_MOST_COPIES, room // fetched, _ENOUGH_WORK // work, *known)
    return 1 << max(most.bit_length() - 1, 0)


def _is_heavy(op: ir.Operation) -> bool:
    is_shared = any(types.is_shared(x.type) for x in (*op.operands, *op.results))
    return is_shared or ops.is_dot(op) or memory.orders(op)


def _registers(op: ir.Operation) -> int:
    if ops.broadcast.matches(op) or ops.constant.matches(op):
        return 0
    return max(liveness.registers(x for x in op.results if types.is_tile(x.type)), 1)


def _unroll(loop: ir.Operation, copies: int) -> None:
    """Iterations are counted unsigned and from 0, so that no bound overflows."""
    lower, upper, step = map(Expr, ops.Loop(loop).bounds)
    with rewrite.before(loop):
        count = (lower < upper).select((upper - lower - 1) // step + 1, 0)
        values, done = ops.Loop(loop).initial, Expr(0)
        for size, times in (copies, count // copies), (1, count % copies):
            new = scf.ForOp(value_of(0), times.value, value_of(1), values)
            with ir.InsertionPoint(new.body):
                first = lower + (done + Expr(new.induction_variable) * size) * step
                values = list(new.inner_iter_args)
                for copy in range(size):
                    values = _iteration(loop, [(first + step * copy).value, *values])
                scf.yield_(values)
            values, done = list(new.results), times * size
    rewrite.replace(loop, values)


def _iteration(loop: ir.Operation, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    *body, end = inspect.children(inspect.body(loop))
    known = dict(zip(inspect.body(loop).arguments, arguments))
    for op in body:
        known.update(zip(op.results, rewrite.clone(op, lambda x: known.get(x, x)).results))
    return [known.get(x, x) for x in end.operands]
