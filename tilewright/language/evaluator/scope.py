"""Variables, and where names that are not local come from."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.errors import CompileError
from tilewright.language.guards.reads import Reads

_NEW_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Unusable:
    """What a variable holds when run-time control flow left it with no single type or value.

    It is an error only to read one, so names can be reused freely for temporaries.
    """

    reason: str  # completes a sentence that starts with the variable's name


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those inside, but not the insides of nested functions and comprehensions."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, (ast.FunctionDef, *_NEW_SCOPES)):
            pending += list(ast.iter_child_nodes(node))[::-1]


def assigned_names(nodes: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in _assigned_in(node)))


@functools.lru_cache(maxsize=4096)
def _assigned_in(outer: ast.AST) -> list[str]:
    return [
        node.name if isinstance(node, ast.FunctionDef) else node.id
        for node in own_nodes([outer])
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    ]


class Scope:
    """The variables of one call or comprehension. The outermost parent is a Python function."""

    def __init__(self, parent: "Scope | FunctionType", local_names: Iterable[str] = ()) -> None:
        self.parent = parent
        self.variables: dict[str, Any] = {}
        self._local_names = frozenset(local_names)

    def read(self, name: str, reads: Reads) -> Any:
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unusable):
                raise CompileError(f"`{name}` {value.reason}")
            return value
        if name in self._local_names:
            raise CompileError(f"`{name}` is used before it is assigned")
        if isinstance(self.parent, Scope):
            return self.parent.read(name, reads)
        return reads.variable(self.parent, name)

    def chain(self) -> list["Scope"]:
        """This scope and those around it."""
        return [self, *(self.parent.chain() if isinstance(self.parent, Scope) else ())]

    @property
    def held(self) -> list[Any]:
        return [self.parent, *self.variables.values()]
