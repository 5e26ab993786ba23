"""Running a user's Python file, with whatever it raises as one message."""

import contextlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from tilewright.cli import reading
from tilewright.driver import user_code
from tilewright.errors import Error, Place, by_default_at


def executed(path: str, name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    module.__file__ = path
    sys.modules[name] = module
    source = reading.read_python(path)
    sys.path.insert(0, str(Path(path).resolve().parent))  # as Python does for a script
    with located(path):
        exec(_compiled(source, path), module.__dict__)
    return module


def _compiled(source: str, path: str) -> types.CodeType:
    try:
        return compile(source, path, "exec")
    except (MemoryError, RecursionError):  # either may mean that the parser's stack is full
        raise Error("an expression is nested too deeply for Python", Place(path, 1)) from None


@contextlib.contextmanager
def located(path: str) -> Iterator[None]:
    """Report what a user's file raises as one message, with its line."""
    try:
        yield
    except Error as error:
        with by_default_at(user_code.last_line(error)):
            raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            place = Place(error.filename, error.lineno, error.offset or 1)
            raise Error(f"{type(error).__name__}: {error.msg}", place) from error
        place = user_code.last_line(error) or Place(path, 1)
        raise Error(f"{type(error).__name__}: {error}", place) from error
