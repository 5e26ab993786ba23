"""What a Python function reaches outside itself, and copies of it that reach other values."""

import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from tilewright.language.evaluator import source


class FixedGlobals(dict[str, Any]):
    """The globals of a copied function. Neither they nor its closure ever change."""


def is_copy(function: FunctionType) -> bool:
    return isinstance(function.__globals__, FixedGlobals)


def of(function: FunctionType) -> dict[str, Any]:
    """Its defaults, its closure, the globals that it names and its attributes, by name."""
    code, namespace = function.__code__, function.__globals__
    found = {name: namespace[name] for name in names_in(code)[0] if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:  # noqa: SIM105 (this runs on every launch, and `suppress` is slow)
            found[name] = cell.cell_contents
        except ValueError:
            pass  # the variable has no value yet
    if function.__defaults__:
        found.update(zip(_with_defaults(function), function.__defaults__))
    if function.__kwdefaults__:
        found.update(function.__kwdefaults__)
    if function.__dict__:
        found["__dict__"] = function.__dict__
    return found


def blank_copy(function: FunctionType) -> FunctionType:
    """A copy that reaches nothing until `fill`, so that functions can refer to each other."""
    module = function.__globals__.get("__name__", "")
    # The loader finds the source of a module that is not a file.
    loader = getattr(sys.modules.get(module), "__loader__", None)
    namespace = FixedGlobals(__name__=module, __loader__=loader)
    cells = tuple(CellType() for _ in function.__closure__ or ())
    return FunctionType(function.__code__, namespace, function.__name__, None, cells)


def fill(copy: FunctionType, function: FunctionType, values: Mapping[str, Any]) -> None:
    """Give a blank copy `values` in place of `of(function)`."""
    code = function.__code__
    copy.__globals__.update({name: values[name] for name in names_in(code)[0] if name in values})
    for name, cell in zip(code.co_freevars, copy.__closure__ or ()):
        if name in values:
            cell.cell_contents = values[name]
    copy.__defaults__ = tuple(values[name] for name in _with_defaults(function))
    copy.__kwdefaults__ = {name: values[name] for name in function.__kwdefaults__ or ()}
    copy.__dict__.update(values.get("__dict__", {}))


def _with_defaults(function: FunctionType) -> tuple[str, ...]:
    count = function.__code__.co_argcount
    return function.__code__.co_varnames[count - len(function.__defaults__ or ()) : count]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals, in order, and the attributes that a function or one nested in it reads."""
    instructions = list(_instructions(code))
    return (
        tuple(dict.fromkeys(x.argval for x in instructions if x.opname == "LOAD_GLOBAL")),
        frozenset(x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD")),
    )


@functools.lru_cache(maxsize=1024)
def identity_tests(code: CodeType) -> list[tuple[str, Any]]:
    """Each `is True`, `isinstance` or the like, and the variable that it starts from, if any."""
    steps = [x for x in _instructions(code) if x.opname != "PUSH_NULL"]
    tests: list[tuple[str, Any]] = []
    for k, step in enumerate(steps):
        if step.opname == "IS_OP" and isinstance(steps[k - 1].argval, int | float):
            tests.append(("is", steps[k - 2].argval))
        elif step.opname == "LOAD_GLOBAL" and step.argval in ("isinstance", "type"):
            tests.append((step.argval, steps[k + 1].argval))
    return tests


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in source.nested(code):
        yield from _instructions(inner)
