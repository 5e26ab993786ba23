"""What evaluating one call of a function needs: its variables, and its place for ops and errors."""

import ast
import contextlib
import linecache
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from tilewright.errors import CompileError, Error, Place
from tilewright.language import limits
from tilewright.language.evaluator import source
from tilewright.language.evaluator.scope import Scope
from tilewright.language.evaluator.source import SourceFile
from tilewright.language.guards.changes import Changes
from tilewright.language.guards.reads import Reads

if TYPE_CHECKING:
    from tilewright.language.values.builder import Builder

# Keywords for the constructs whose node is not named after them.
_CONSTRUCTS = {
    "AsyncFor": "async for",
    "AsyncFunctionDef": "async def",
    "AsyncWith": "async with",
    "ClassDef": "class",
    "Delete": "del",
    "ImportFrom": "import",
    "NamedExpr": ":=",
    "TryStar": "try",
    "TypeAlias": "type",
    "YieldFrom": "yield from",
}
_REMEDIES = {
    "raise": "use `assert condition, message`",
    "import": "import at the top of the file",
    "global": "return the value instead",
    "nonlocal": "return the value instead",
    "try": "test for the case with `if`, or catch it in a helper that takes no run-time value",
    "del": "leave it out, since a value takes no registers after its last use",
    "yield": "return a list",
    "yield from": "return a list",
    "match": "use `if`",
    ":=": "assign on a line of its own",
}


@dataclass
class Build:
    """What all the frames of one build share."""

    builder: "Builder"
    reads: Reads
    changes: Changes
    steps: int = 0
    scopes: list[Scope] = field(default_factory=list)  # of the calls that have not returned


@dataclass
class Frame:
    """One call of a kernel or a helper."""

    build: Build
    file: SourceFile
    scope: Scope
    callers: tuple[Place, ...]  # innermost first

    @contextlib.contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Attribute the ops built and the errors raised inside to `node`."""
        builder = self.build.builder
        outer, builder.places = builder.places, (self.file.place(node), *self.callers)
        try:
            self.build.steps += 1
            if self.build.steps > limits.EVALUATION_STEPS:
                raise CompileError(
                    f"the kernel takes more than {limits.EVALUATION_STEPS} steps to evaluate; "
                    "unroll and nest less"
                )
            yield
        except Exception as error:
            if isinstance(error, CompileError) and error.place is not None:
                raise
            raise _located(error, builder.places) from _cause(error)
        finally:
            builder.places = outer


def refuse(node: ast.AST) -> NoReturn:
    kind = type(node).__name__
    construct = _CONSTRUCTS.get(kind, kind.lower())
    remedy = _REMEDIES.get(construct, "move it outside the kernel")
    raise CompileError(f"`{construct}` is not supported in a kernel; {remedy}")


def _located(error: Exception, places: tuple[Place, ...]) -> CompileError:
    # A helper that ran as plain Python has the more exact line.
    for frame, line in traceback.walk_tb(error.__traceback__):
        name, module = frame.f_code.co_filename, frame.f_globals.get("__name__")
        if not source.is_library(module) and linecache.getline(name, line):
            places = (Place(name, line), *places)
    called = f" (in a helper called from {places[-1]})" if len(places) > 1 else ""
    return CompileError(_message(error) + called, places[0])


def _message(error: Exception) -> str:
    if isinstance(error, Error):
        return error.message
    if type(error) is NameError and error.name:
        return f"`{error.name}` is not defined"
    if isinstance(error, RecursionError):
        return "calls or expressions are nested too deeply; split the expression or recurse less"
    kind = "assertion failed" if isinstance(error, AssertionError) else type(error).__name__
    return f"{kind}: {error}" if str(error) else kind


def _cause(error: Exception) -> Exception | None:
    """The user's own exceptions are worth chaining; ours would only be shown twice."""
    return None if isinstance(error, Error | RecursionError) else error
