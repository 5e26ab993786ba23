"""The texts that IPython compiles without telling `linecache`: `%%time`'s and `%autoreload`'s."""

import ast
import contextlib
import linecache
import re
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tilewright.errors import notebook


def files_for(code: CodeType, tree: ast.Module) -> Iterator[str]:
    """Names in `linecache` of texts that `code` may come from. `tree` is that of its own file."""
    if not (shell := notebook()):
        return
    is_timed = code.co_filename == "<timed exec>"
    for name, text in _timed(shell) if is_timed else _reloaded(code, tree):
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        yield name


def _timed(shell: Any) -> Iterator[tuple[str, str]]:
    for number, cell in reversed(list(enumerate(shell.history_manager.input_hist_raw))):
        magic, _, body = cell.lstrip().partition("\n")
        if magic.startswith("%%time"):
            with contextlib.suppress(SyntaxError):
                yield f"<body of In[{number}]>", shell.transform_cell(body)


def _reloaded(code: CodeType, tree: ast.Module) -> Iterator[tuple[str, str]]:
    """An edited function is compiled by itself, from its tree, with and without decorators."""
    path = code.co_qualname.split(".")
    is_method = path[0] == "__autoreload_class__"
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == path[is_method]:
            text = ast.unparse(node)
            text = f"class {path[0]}:\n{textwrap.indent(text, '    ')}" if is_method else text
            name = f"<`{node.name}` of {code.co_filename}:{node.lineno}, reloaded>"
            yield name, text
            yield name, re.sub(r"(?m)\A((?:class .*\n)?)((?: *@.*\n)+)", _blank_lines, text)


def _blank_lines(found: re.Match[str]) -> str:
    return found[1] + "\n" * found[2].count("\n")
