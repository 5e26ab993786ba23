"""Variables, and where names that are not local come from."""

import ast
import builtins
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import trees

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
    names = (
        node.name if isinstance(node, ast.FunctionDef) else node.id
        for node in own_nodes(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
    return list(dict.fromkeys(names))


class Scope:
    """The variables of one call or comprehension. The outermost parent is a Python function."""

    def __init__(self, parent: "Scope | FunctionType", local_names: Iterable[str] = ()) -> None:
        self.parent = parent
        self.variables: dict[str, Any] = {}
        self._local_names = frozenset(local_names)

    def read(self, name: str) -> Any:
        if name in self.variables:
            value = self.variables[name]
            if isinstance(value, Unusable):
                raise CompileError(f"`{name}` {value.reason}")
            return value
        if name in self._local_names:
            raise CompileError(f"`{name}` is used before it is assigned")
        if isinstance(self.parent, Scope):
            return self.parent.read(name)
        return _read_outside(self.parent, name)

    @contextlib.contextmanager
    def containers_frozen(self) -> Iterator[None]:
        """Refuse changes in place, which would happen once however often the code runs."""
        snapshots = [(name, trees.Snapshot(value)) for name, value in self._visible()]
        yield
        for name, snapshot in snapshots:
            if snapshot.changed():
                raise CompileError(
                    f"`{name}` is changed in place inside this run-time loop or branch; "
                    f"assign a new list, tuple or dict to `{name}`, or use tw.unroll"
                )

    def _visible(self) -> Iterator[tuple[str, Any]]:
        yield from self.variables.items()
        if isinstance(self.parent, Scope):
            yield from self.parent._visible()


def _read_outside(function: FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if name in cells:
        with contextlib.suppress(ValueError):  # an empty cell
            return cells[name].cell_contents
    else:
        for namespace in (function.__globals__, vars(builtins)):
            if name in namespace:
                return namespace[name]
    raise CompileError(f"`{name}` is not defined")
