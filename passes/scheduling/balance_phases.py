"""Shares a skewed loop's arithmetic evenly between the phases that have dots."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import work
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import phases
from tilewright.passes.scheduling.timetable import Position, Timetable, position_of, set_position


@dataclass(frozen=True)
class BalancePhases(Pass):
    """Cut an elementwise op in two, and compute one half under the dot before, if its operand is
    ready there and the busier of the two phases then has less to do.

    Requires a schedule, and leaves one by hand alone. Halves of a register tile cost nothing.

        dot; %x = ... | | dot; exp2 %x   ->   dot; %x = ...; exp2 (half %x) | | dot; exp2 (half %x)
    """

    name = "balance-phases"
    accepts = (Level.PLACED,)

    def run(self, function: ir.Operation) -> None:
        for loop in inspect.loops_in(function):
            recipes = dict(attributes.get(loop, attributes.RECIPES, ()))
            if "skew" in recipes and (found := _best_cut(Timetable(loop, function))):
                _cut(*found)


def _best_cut(table: Timetable) -> tuple[ir.Operation, Position] | None:
    model, at, count = work.Model(table.function), table.positions, len(table.phases)
    numbers = {op: phases.number(table, at[op]) for op in table.ops}
    costs = {op: sum(model.of(op)[1:3]) for op in table.ops}
    loads = {numbers[op] % count: 0.0 for op in filter(ops.is_dot, table.ops)}
    for op in (x for x in table.ops if numbers[x] % count in loads):
        loads[numbers[op] % count] += costs[op]
    gains = {}
    for op in filter(_can_be_halved, table.ops):
        source = inspect.producer(op.operands[0])
        if source in at and 0 < numbers[op] - numbers[source] < count:
            early, late = (loads.get(numbers[x] % count) for x in (source, op))
            if early is not None and late is not None:
                gains[op, at[source]] = min(costs[op] / 2, late - early - costs[op] / 2)
    return max((x for x in gains if gains[x] > 0), key=gains.__getitem__, default=None)


def _half_of(op: ir.Operation) -> ir.Type | None:
    *rows, columns = op.result.type.shape
    half = types.layout_of(op.result.type).slice((0,) * (len(rows) + 1), [*rows, columns // 2])
    return half and types.with_layout(op.result.type, half)


def _can_be_halved(op: ir.Operation) -> bool:
    """Its result takes its operand's registers."""
    if not ops.has(op, Trait.ELEMENTWISE) or [x.type for x in op.operands] != [op.result.type]:
        return False
    shape = types.shape_of(op.result.type)
    return bool(shape) and shape[-1] % 2 == 0 and _half_of(op) is not None


def _cut(op: ir.Operation, early: Position) -> None:
    half, late, halves = _half_of(op), position_of(op), []
    assert half is not None
    with rewrite.before(op):
        for start, at in ((0, early), (half.shape[-1], late)):
            part = ops.slice_(op.operands[0], to=half, offsets=(*[0] * (half.rank - 1), start))
            halves.append(ir.Operation.create(op.name, [half], [part]).result)
            set_position(part.owner, early)
            set_position(halves[-1].owner, at)
        whole = ops.join(*halves, to=op.result.type, axis=half.rank - 1)
        set_position(whole.owner, late)
    rewrite.replace(op, [whole])
