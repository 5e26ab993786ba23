"""What decides where a loop stops, and which way an iteration goes if it does not."""

from collections.abc import Container, Hashable, Iterable

from mlir import ir

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.graphs import reachable

Guards = dict[ir.Operation, ir.Block]  # each branch, and its side that goes on


def stop_of(loop: ir.Operation) -> ir.Operation | None:
    return next(filter(ops.stop.matches, reversed(inspect.children(inspect.body(loop)))), None)


def controls(op: ir.Operation) -> list[ir.Value]:
    """The values that decide how often the blocks of a loop or a branch run."""
    if not ops.is_loop(op):
        return list(op.operands)
    return [*ops.Loop(op).bounds, *(stop.operands if (stop := stop_of(op)) else ())]


def may_stop_around(op: ir.Operation) -> bool:
    return any(map(stop_of, inspect.loops_around(op)))


def guards_of(stop: ir.Operation) -> Guards:
    """The branches of the loop's body that have one side which surely stops it."""
    found: Guards = {}
    pending = [(stop.operands[0], stop.block)]  # what is false unless the loop stops, and where
    while pending:
        value, block = pending.pop()
        branch = inspect.producer(value)
        if branch is None or not ops.if_.matches(branch) or branch.block != block:
            continue
        yielded = [
            inspect.terminator(x).operands[value.result_number] for x in inspect.blocks(branch)
        ]
        stops = [bool(inspect.constant_of(x)) for x in yielded]
        if stops.count(True) == 1:
            side = stops.index(False)
            found[branch] = inspect.blocks(branch)[side]
            pending.append((yielded[side], found[branch]))
            pending += [(branch.operands[0], block)] * side
    return found


def going_on(value: ir.Value, guards: Guards) -> ir.Value:
    """What a guard's result is if the loop goes on."""
    while (guard := inspect.producer(value)) in guards:
        value = inspect.terminator(guards[guard]).operands[value.result_number]
    return value


def is_decided_by_scalars(stop: ir.Operation, written: Container[Hashable]) -> bool:
    """Whether the loop computes its condition with no tile and no memory that is written."""
    loop = inspect.Op(stop.parent)
    inside = {loop, *inspect.walk(loop)}

    def sources(value: ir.Value) -> list[ir.Value]:
        owner = _owner(value)
        if not owner.regions:
            return within(owner.operands)
        index = value.result_number if inspect.producer(value) else value.arg_number - 1
        return within([*controls(owner), *(rewrite.carried(owner, index) if index >= 0 else ())])

    def within(values: Iterable[ir.Value]) -> list[ir.Value]:
        return [x for x in values if _owner(x) in inside]

    behind = reachable(within(stop.operands), sources)
    return not any(types.is_tile(x.type) or memory.region_of(_owner(x)) in written for x in behind)


def _owner(value: ir.Value) -> ir.Operation:
    return inspect.producer(value) or inspect.Op(value.owner.owner)
