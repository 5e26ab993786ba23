"""An order of instructions by class, written as `matrix:1 transcendental:2 vector:2`."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

KINDS = (
    "matrix",
    "vector",
    "transcendental",
    "scalar",
    "shared_read",
    "shared_write",
    "memory_read",
    "memory_write",
)
FORM = f"groups such as 'matrix:1 vector:4', with a matrix among them, of {', '.join(KINDS)}"
_GROUP = re.compile(rf"({'|'.join(KINDS)}):([1-9][0-9]{{0,3}})")


class Group(NamedTuple):
    kind: str
    size: int


def is_valid(text: str) -> bool:
    return all(map(_GROUP.fullmatch, text.split())) and "matrix:" in text


def parse(text: str) -> list[Group]:
    return [Group(kind, int(count)) for kind, count in _GROUP.findall(text)]


def spell(groups: Iterable[Group]) -> str:
    """Empty groups are dropped, and neighbours of one kind joined."""
    runs = itertools.groupby((group for group in groups if group.size), lambda group: group.kind)
    return " ".join(f"{kind}:{sum(group.size for group in run)}" for kind, run in runs)
