"""Finding a Python function's syntax tree."""

import ast
import functools
import linecache
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tilewright.errors import Place

FunctionNode = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True, eq=False)
class SourceFile:
    """The text of a file or a notebook's cell, as it was when first read."""

    name: str
    lines: list[str]

    def place(self, node: ast.expr | ast.stmt) -> Place:
        # The parser counts bytes, and people count characters.
        before = self.lines[node.lineno - 1].encode()[: node.col_offset].decode()
        return Place(self.name, node.lineno, len(before) + 1)

    def find(self, code: CodeType) -> FunctionNode | None:
        """The definition that was compiled to `code`, unless the text does not hold it."""
        candidates = self._definitions.get((code.co_name, code.co_firstlineno), [])
        if len(candidates) > 1:
            # Of lambdas on one line, the innermost whose body covers every instruction.
            candidates = [node for node in candidates if _covers(node, code)]
        return candidates[-1] if candidates else None

    @functools.cached_property
    def _definitions(self) -> dict[tuple[str, int], list[FunctionNode]]:
        """Each definition by its name and first line, outer ones first."""
        try:
            tree = ast.parse("".join(self.lines))
        except SyntaxError:
            return {}
        found: dict[tuple[str, int], list[FunctionNode]] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Lambda):
                found.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef):
                line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                found.setdefault((node.name, line), []).append(node)
        return found


def file_of(function: FunctionType) -> SourceFile:
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    return _read(code.co_filename, code, id(code))


@functools.lru_cache(maxsize=1024)
def _read(name: str, code: CodeType, identity: int) -> SourceFile:
    """Read once for each code object, so that later edits of the file go unseen, as in Python."""
    linecache.checkcache(name)
    return _shared(name, tuple(linecache.getlines(name)))


@functools.lru_cache(maxsize=64)
def _shared(name: str, lines: tuple[str, ...]) -> SourceFile:
    """So that a file is held and parsed once, however many functions it has."""
    return SourceFile(name, [line.rstrip("\r\n") + "\n" for line in lines])


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Whether a module is Python's, NumPy's, PyTorch's or the compiler's: no tile program's."""
    parts = str(module).split(".")
    if parts[0] == "tilewright":
        return parts[1:2] != ["ops"]
    return parts[0] in sys.stdlib_module_names or parts[0] in ("numpy", "torch")


def _covers(node: FunctionNode, code: CodeType) -> bool:
    body: Any = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if last_column  # instructions that the compiler added have no extent
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)
