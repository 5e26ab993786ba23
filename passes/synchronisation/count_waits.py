"""Derives how much work each wait may leave in flight."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import indices, memory, scalars
from tilewright.dialect.analysis.dataflow import Forward, State
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.targets import Sync
from tilewright.passes.base import Pass
from tilewright.passes.synchronisation.ring_barriers import counted_rings, no_slot

_MAX_DOTS = 7
_MAX_LOADS = 63
_FLYING = "the most dots in flight, negated since paths meet at the lesser"


@dataclass(frozen=True)
class CountWaits(Pass):
    """Give each wait for a dot or an async copy the least work issued since, over all paths.

    Requires expanded loops. Sets `pending` on each `dot_wait`, and on each `await` of a ring that
    has no mbarriers.

        %s = dot_issue; %o = dot_issue; dot_wait %s   ->   ... dot_wait %s {pending = 1}
    """

    name = "count-waits"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        _Dots().flow(inspect.body(function), {_FLYING: (0,)})
        if rings := counted_rings(function):
            _Copies(function).flow(inspect.body(function), {ring.result: () for ring in rings})


class _Dots(Forward):
    """Maps each result of a `dot_issue`, under its present name, to the dots issued since."""

    def visit(self, op: ir.Operation, state: State) -> None:
        flying = -state[_FLYING][0]
        if ops.is_issue(op):
            _add(state, 1, _MAX_DOTS)
            state[op.result] = (0,)
            state[_FLYING] = (-min(flying + 1, _MAX_DOTS),)
        elif ops.dot_wait.matches(op):
            # ptxas would take a looser wait than the last to put finished dots back in flight.
            age = min(flying, *state.get(op.operands[0], (0,)))
            attributes.put(op, "pending", age)
            state[_FLYING] = (-age,)

    def cross(
        self, op: ir.Operation, state: State, values: Sequence[ir.Value], names: Sequence[ir.Value]
    ) -> State:
        kept = {x: age for x, age in state.items() if x not in set(names)}
        return kept | {name: state[x] for x, name in zip(values, names) if x in state}


class _Copies(Forward):
    """Maps each ring to the loads issued since each of its unawaited copies, oldest first.

    With commit groups the unit is a tile. Otherwise it is an instruction, and copies share their
    counter with all loads. Only row gathers are sure to be issued where they stand, so only they
    are counted; any other load just makes a wait stricter.
    """

    def __init__(self, function: ir.Operation) -> None:
        threads, target = inspect.threads_of(function), inspect.target_of(function)
        self.bytes_at_once = threads.warps * threads.lanes * (target.async_copy_bytes or 1)
        self.threads, self.divisors = threads, scalars.divisors(function)
        self.counts_tiles = Sync.COMMIT_GROUP in target.sync

    def visit(self, op: ir.Operation, state: State) -> None:
        if ops.copy_in.matches(op):
            size = types.bytes_of(attributes.get(op.operands[0].owner, "tile"))
            _add(state, 1 if self.counts_tiles else size // self.bytes_at_once, _MAX_LOADS)
            state[op.operands[0]] += (0,)
        elif indices.is_gathered(op):
            width = memory.access_width(op, op.result.type, self.threads, self.divisors)
            _add(state, types.layout_of(op.result.type).registers // width, _MAX_LOADS)
        elif ops.await_.matches(op):
            if not (copies := state[op.operands[0]]):
                raise no_slot(op)
            attributes.put(op, "pending", copies[0])
            state[op.operands[0]] = copies[1:]


def _add(state: State, amount: int, most: int) -> None:
    state.update({key: tuple(min(x + amount, most) for x in ages) for key, ages in state.items()})
