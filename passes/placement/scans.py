"""Finds the tiles of a matrix's scans, which may do better in a layout of their own."""

from collections.abc import Container, Iterator, Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.ops.traits import Trait


def may_stand_apart(function: ir.Operation) -> bool:
    """A hand schedule may rest on the shared memory that their results would cross."""
    everything, names = list(inspect.walk(function)), (attributes.STAGE, attributes.DEPTH)
    is_by_hand = any(name in op.attributes for op in everything for name in names)
    return any(map(_halves_a_matrix, everything)) and not is_by_hand


def _halves_a_matrix(op: ir.Operation) -> bool:
    """Whether it is a round of a scan: a `take` of every other line."""
    if not ops.take.matches(op) or attributes.get(op, "step") != 2:
        return False
    return sum(size > 1 for size in op.operands[0].type.shape) > 1


def tiles(everything: Sequence[ir.Operation], ignored: Container[ir.Value]) -> list[ir.Value]:
    """What the scans read and their rounds make, up to the first whole tile with several users."""
    found: dict[ir.Value, bool] = {}  # whether its elementwise users belong too
    whole = set()
    for op in everything:
        if not (ops.take.matches(op) or ops.has(op, Trait.ELEMENTWISE)):
            continue
        sources = [x for x in op.operands if types.is_tile(x.type) and x not in ignored]
        if sources and _halves_a_matrix(op) and sources[0] not in found:
            found |= dict.fromkeys(_leading_to(sources[0]), False)
            whole.add(types.shape_of(sources[0].type))
        is_round = _halves_a_matrix(op) or any(map(found.get, sources))
        if is_round and sources and all(x in found for x in sources):
            is_part = types.shape_of(op.result.type) not in whole
            found[op.result] = is_part or len(inspect.users(op.result)) == 1
    return list(found)


def _leading_to(tile: ir.Value) -> Iterator[ir.Value]:
    """The tile, and those that only it is converted from."""
    yield tile
    while (op := inspect.producer(tile)) is not None and ops.has(op, Trait.ELEMENTWISE):
        if len(op.operands) > 1 or len(inspect.users(op.operands[0])) > 1:
            return
        yield (tile := op.operands[0])
