"""Searches of the dataflow. They do not recurse, since a chain of ops may be very long."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from mlir import ir

from tilewright.dialect import inspect

_Node = TypeVar("_Node", bound=Hashable)


def reachable(
    starts: Iterable[_Node], following: Callable[[_Node], Iterable[_Node]]
) -> Iterator[_Node]:
    """Each node once, the starts included. A node is given before its successors are asked for,
    so a caller that stops there need not define them."""
    seen, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += following(node)


def final_uses(
    value: ir.Value, passes_on: Callable[[ir.Operation], bool]
) -> Iterator[ir.OpOperand]:
    """The uses of a value, where an op that `passes_on` stands for the uses of its results."""

    def following(value: ir.Value) -> Iterator[ir.Value]:
        return (x for user in filter(passes_on, inspect.users(value)) for x in user.results)

    uses = (use for each in reachable([value], following) for use in each.uses)
    return (use for use in uses if not passes_on(inspect.Op(use.owner)))
