"""Reporting what a caller's own code raises when Tilewright runs it."""

import contextlib
import os
import traceback
from collections.abc import Iterator

from tilewright.errors import CompileError, Error, Place

_PACKAGE = os.path.join(os.path.dirname(__file__), "")


def last_line(error: BaseException) -> Place | None:
    """Where an exception left the first file that Tilewright called into."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    lines = [x.lineno for x in theirs if x.filename == theirs[0].filename and x.lineno]
    return Place(theirs[0].filename, lines[-1]) if lines else None


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Raise any failure as an error that names `subject`, and has the failure as its cause."""
    try:
        yield
    except Error as error:
        raise CompileError(f"{subject} failed: {error.message}", error.place) from error
    except Exception as error:
        problem = f"{subject} raised {type(error).__name__}: {error}"
        raise CompileError(problem, last_line(error)) from error
