"""Tuples, lists and dicts as trees, so that control flow can carry the values at their leaves."""

from collections.abc import Iterable, Iterator
from typing import Any


def _children(value: Any) -> Iterable[Any] | None:
    if type(value) is dict:
        return value.values()
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    return value if type(value) in (tuple, list) or is_named_tuple else None


def leaves(value: Any) -> list[Any]:
    children = _children(value)
    return [value] if children is None else [x for child in children for x in leaves(child)]


def structure(value: Any) -> object:
    """Equal for two values that differ only in their leaves."""
    children = _children(value)
    if children is None:
        return None
    keys = tuple(value) if isinstance(value, dict) else ()
    return type(value), keys, tuple(map(structure, children))


def rebuild(value: Any, new_leaves: Iterator[Any]) -> Any:
    """`value` with its leaves replaced in order. Parts that stay the same keep their identity."""
    children = _children(value)
    if children is None:
        return next(new_leaves)
    rebuilt = [rebuild(child, new_leaves) for child in children]
    if all(new is old for new, old in zip(rebuilt, children)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, rebuilt))
    return getattr(value, "_make", type(value))(rebuilt)


class Snapshot:
    """What the lists, dicts and sets in a value hold now, to notice changes made in place."""

    def __init__(self, value: Any) -> None:
        self._contents: dict[int, tuple[Any, list[Any]]] = {}
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, tuple | list | dict | set) and id(item) not in self._contents:
                contents = _contents(item)
                self._contents[id(item)] = item, contents
                pending += contents

    def changed(self) -> bool:
        return any(
            list(map(id, _contents(container))) != list(map(id, before))
            for container, before in self._contents.values()
        )

    def restore(self) -> None:
        for container, before in self._contents.values():
            if isinstance(container, list):
                container[:] = before
            elif isinstance(container, dict | set):
                half = len(before) // 2
                container.clear()
                container.update(
                    before if isinstance(container, set) else zip(before[:half], before[half:])
                )


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
