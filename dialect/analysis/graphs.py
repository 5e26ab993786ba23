"""The one search that the analyses share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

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
