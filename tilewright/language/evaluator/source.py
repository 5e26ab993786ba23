"""Finding a Python function's syntax tree."""

import ast
import contextlib
import dis
import functools
import linecache
import os
import sys
import weakref
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tilewright.errors import Place
from tilewright.language.evaluator import notebooks

FunctionNode = ast.FunctionDef | ast.Lambda

REMEDY = "define it in a UTF-8 file or a notebook, and reload the file if it has changed"
_FIXED_PACKAGES = "tilewright", "numpy", "ml_dtypes", "torch"

_FOLLOWED = "torch.nn.modules.", "torch.nn.attention.", "torch.utils._contextlib"

_adopted: weakref.WeakKeyDictionary[CodeType, "SourceFile"] = weakref.WeakKeyDictionary()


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
        return candidates[-1] if candidates and _is_unedited(self, code) else None

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse("".join(self.lines), self.name)
        except SyntaxError:
            return ast.Module([], [])

    @functools.cached_property
    def compiled(self) -> dict[tuple[str, int], list[CodeType]]:
        """The code that the text gives now, by name and first line."""
        found: dict[tuple[str, int], list[CodeType]] = {}
        with contextlib.suppress(SyntaxError):
            pending = [compile("".join(self.lines), self.name, "exec", dont_inherit=True)]
            for code in pending:
                found.setdefault((code.co_name, code.co_firstlineno), []).append(code)
                pending += nested(code)
        return found

    @functools.cached_property
    def assertion_lines(self) -> set[int]:
        assertions = (x for x in ast.walk(self.tree) if isinstance(x, ast.Assert))
        return {line for x in assertions for line in range(x.lineno, (x.end_lineno or 0) + 1)}

    @functools.cached_property
    def _definitions(self) -> dict[tuple[str, int], list[FunctionNode]]:
        """Each definition by its name and first line, outer ones first."""
        found: dict[tuple[str, int], list[FunctionNode]] = {}
        classes = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Lambda):
                found.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef):
                line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                found.setdefault((node.name, line), []).append(node)
            elif isinstance(node, ast.ClassDef):
                classes.append(node)
        for each in reversed(classes):
            _spell_out_private_attributes(each)
        return found


def _spell_out_private_attributes(kind: ast.ClassDef) -> None:
    """As Python does: in a class `Mask`, `self.__width` is `self._Mask__width`."""
    for node in ast.walk(kind):
        if isinstance(node, ast.Attribute) and node.attr[:2] == "__" != node.attr[-2:]:
            node.attr = f"_{kind.name.lstrip('_')}{node.attr}"


def nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType)]


@functools.lru_cache(maxsize=1024)
def _is_unedited(file: SourceFile, code: CodeType) -> bool:
    """A file may have been edited since its import. A notebook's cell gets a new name instead."""
    if code in _adopted or not os.path.isfile(file.name):
        return True
    candidates = file.compiled.get((code.co_name, code.co_firstlineno), [])
    if code in candidates:
        return True
    # pytest rewrites assertions as it imports.
    own = _steps(code, file.assertion_lines)
    return any(own == _steps(each, file.assertion_lines) for each in candidates)


def _steps(code: CodeType, skipped: set[int]) -> set[Any]:
    """What each instruction does and where it stands, but for jumps and the `skipped` lines."""
    steps = {
        (x.positions, x.opname, repr(x.argval))
        for x in dis.get_instructions(code)
        if x.positions
        and x.positions.lineno not in {None, *skipped}
        and x.opcode not in dis.hasjrel
        and x.opname not in ("EXTENDED_ARG", "NOP")
        and not isinstance(x.argval, CodeType)
    }
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return steps.union([names], *(_steps(each, skipped) for each in nested(code)))


def adopt(code: CodeType, file: SourceFile) -> None:
    """Say which text some code was made from, where compiling that text would not give it."""
    _adopted[code] = file


def is_adopted(code: CodeType) -> bool:
    return code in _adopted


def file_of(function: FunctionType) -> SourceFile:
    code = function.__code__
    if (file := _adopted.get(code)) and file.name == code.co_filename:
        return file
    linecache.lazycache(code.co_filename, function.__globals__)
    return _read(code.co_filename, code, id(code))


@functools.lru_cache(maxsize=1024)
def _read(name: str, code: CodeType, identity: int) -> SourceFile:
    """Read once for each code object, so that later edits of the file go unseen, as in Python."""
    linecache.checkcache(name)
    file = _shared(name, tuple(linecache.getlines(name)))
    for other in () if file.find(code) else notebooks.files_for(code, file.tree):
        candidate = _shared(other, tuple(linecache.getlines(other)))
        if code in candidate.compiled.get((code.co_name, code.co_firstlineno), []):
            return candidate
    return file


@functools.lru_cache(maxsize=64)
def _shared(name: str, lines: tuple[str, ...]) -> SourceFile:
    """So that a file is held and parsed once, however many functions it has."""
    return SourceFile(name, [line.rstrip("\r\n") + "\n" for line in lines])


@functools.lru_cache(maxsize=1024)
def is_fixed(module: str | None) -> bool:
    """Whether a module is Python's, NumPy's, PyTorch's or ours, whose definitions never change."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in _FIXED_PACKAGES


def is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "tilewright"


def is_library(module: str | None) -> bool:
    """Whether a module is fixed, and holds no tile programs."""
    return is_fixed(module) and str(module).split(".")[:2] != ["tilewright", "ops"]


def is_users(function: Any) -> bool:
    """Whether it is a Python function of a tile program, or of what that calls."""
    return isinstance(function, FunctionType) and not is_library(
        function.__globals__.get("__name__")
    )


def is_followed(function: Any) -> bool:
    """Whether it is the user's, or one of PyTorch's that mostly calls the user's."""
    is_python = isinstance(function, FunctionType)
    module = str(function.__globals__.get("__name__")) if is_python else ""
    return is_users(function) or module.startswith(_FOLLOWED)


def _covers(node: FunctionNode, code: CodeType) -> bool:
    body: Any = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if last_column  # instructions that the compiler added have no extent
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)
