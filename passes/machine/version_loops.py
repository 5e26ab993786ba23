"""Picks the loops whose first iterations run in a copy with no masks and no column checks."""

from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import affine, exits, memory
from tilewright.passes.machine.decision import Decision, Marks


@dataclass(frozen=True)
class VersionLoops(Decision):
    """Give a steady loop a fast version, which runs while its scalar checks are known to pass.

    Requires selected accesses. Only where the compiler orders the instructions, since it can do
    so only in straight code. The fast version takes each likely branch, and its copies and wide
    loads do not check their columns, so it loads unaligned bytes as words. A load whose column
    grows evenly needs one test for all iterations.

        for { if {tile.likely} }   ->   for { if {tile.likely, tile.assumed} } {tile.versioned}
    """

    name = "version-loops"
    writes = attributes.VERSIONED, attributes.ASSUMED, attributes.SLOPE

    def decide(self, function: ir.Operation, everything: list[ir.Operation]) -> Marks:
        for loop in everything if inspect.target_of(function).issue_costs else ():
            if attributes.STEADY not in loop.attributes or attributes.PROGRAMS in loop.attributes:
                continue
            if exits.stop_of(loop):
                continue
            body = inspect.body(loop)
            checks = {op: x for op in inspect.children(body) if (x := _checked(op)) is not None}
            # A copy's check costs less than a second version does.
            gains = not all(map(ops.copy_in.matches, checks))
            if gains and all(map(_is_scalar, rewrite.needed_by(checks.values(), body))):
                yield loop, attributes.VERSIONED, True
                for op, value in checks.items():
                    yield op, attributes.ASSUMED, True
                    if not op.regions:
                        yield op, attributes.SLOPE, _slope(value, body)


def _checked(op: ir.Operation) -> ir.Value | None:
    """A likely branch's condition, or a load's first column if its loop computes that."""
    if attributes.get(op, attributes.LIKELY):
        return op.operands[0]
    is_wide = attributes.get(op, attributes.ACCESS) in ("buffer", "words")
    is_wide = is_wide and len(attributes.get(op, "dims")) == 2  # a line needs no check
    if ops.copy_in.matches(op) or (ops.load.matches(op) and is_wide):
        column = memory.scalar_column(op)
        return column if column is not None and rewrite.block_of(column) == op.block else None
    return None


def _is_scalar(op: ir.Operation) -> bool:
    return op.name.startswith(("arith.", ops.dim.name)) and not types.is_tile(op.result.type)


def _slope(column: ir.Value, body: ir.Block) -> int | None:
    slope = affine.slope(column, body)
    return slope if slope and 0 < slope < 2**31 else None
