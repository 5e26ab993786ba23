"""Functions and other structures as arguments of custom ops, which take neither.

A value is split into its leaves, which the graph sees, and a template of all the rest, which an op
is given by name. A function's leaves are the tensors that it captures. A mod also gives up its
numbers, and the attributes that it reads, so that a backward pass sees them as they were.

Dynamo traces `split`, and so guards every captured value that it reads. That is why this is not
the walk of `tilewright.jit.structures`, which reads tensors' addresses. Both give the same paths.
"""

import dataclasses
import functools
import re
import zlib
from collections.abc import Hashable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilewright.errors import LaunchError
from tilewright.jit import constants
from tilewright.jit.structures import captured_by, context_of, token_of
from tilewright.language import limits
from tilewright.language.evaluator import source
from tilewright.language.guards import captures, objects
from tilewright.runtime import forks
from tilewright.runtime.arrays import is_array_type

Template = tuple[str, Any, tuple[Any, ...]]  # a kind, what it is besides its parts, and those
Leaves = dict[str, Any]  # by their paths, such as "mask_mod.table"

NUMBERS = bool, int, float, torch.SymInt, torch.SymFloat

_handles: dict[Hashable, str] = {}
_templates: dict[str, tuple[Template, tuple[str, ...]]] = {}  # with the paths of their leaves
_registering = forks.lock()


def as_tensor(value: Any, name: str, may_be_written: bool = False) -> Any:
    """An op's arrays are tensors, even those that the caller gave in another kind.

    A NumPy array that is only read is copied, since autograd could not tell if it changed.
    """
    if isinstance(value, torch.Tensor):
        return value
    if not is_array_type(type(value)):
        raise LaunchError(f"'{name}' is a {type(value).__name__}, not an array")
    if isinstance(value, np.ndarray) and not may_be_written:
        value = value.copy()
    elif isinstance(value, np.ndarray) and not _is_compiling():  # noqa: SIM102
        if not value.flags.writeable or min(value.strides, default=0) < 0:
            raise LaunchError(
                f"PyTorch cannot write '{name}', which is read-only or has a negative stride; "
                "pass it as a tensor"
            )
    try:
        return torch.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise LaunchError(f"PyTorch cannot take '{name}': {error}; pass it as a tensor") from error


class Extras:
    """What a mod has besides its leaves."""

    def __init__(self) -> None:
        self.integers: list[Any] = []
        self.floats: list[float] = []
        self.untraceable: list[str] = []


def split(
    value: Any,
    path: str,
    leaves: Leaves,
    captured: bool,
    extras: Extras | None = None,
    outer: tuple[Any, ...] = (),
    context: Any = None,
) -> Template:
    """The template of a value, whose leaves are added to `leaves`.

    As in a kernel's arguments, numbers are leaves too unless a function has `captured` them.
    """

    def with_parts(kind: str, rest: Any, parts: dict[str, Any], captured: bool) -> Template:
        if len(outer) > 2 * limits.ARGUMENT_DEPTH:
            raise LaunchError(f"'{path}' is nested too deep; see that it does not hold itself")
        inner = (*outer, value if kind in ("function", "object") else None)
        reader = None if _is_compiling() else context_of(value, context)
        found = [
            split(x, path + label, leaves, captured, extras, inner, reader)
            for label, x in parts.items()
        ]
        return kind, rest, tuple(found)

    if extras is not None and not _is_compiling() and _is_object(value):
        if met := [depth for depth, other in enumerate(outer) if other is value]:
            return "recursion", met[0], ()
        if opened := objects.open_(value, context):
            kept = opened.original if opened.has_identity else None
            rest = dataclasses.replace(opened, original=kept, parts=dict.fromkeys(opened.parts))
            return with_parts("object", rest, {f".{k}": x for k, x in opened.parts.items()}, True)
    if extras is not None and _is_compiling() and isinstance(value, (type, ModuleType)):
        return "namespace", value, ()
    if value is None or isinstance(value, (str, type, ModuleType)):
        return "constant", value, ()
    if isinstance(value, NUMBERS):
        if captured:
            return _captured_number(value, extras)
        leaves[path] = value
        return "leaf", None, ()
    if isinstance(value, (tuple, list)):
        labels = [f".{x}" for x in getattr(value, "_fields", ())]
        labels = labels or [f"[{i}]" for i in range(len(value))]
        return with_parts("items", type(value), dict(zip(labels, value)), captured)
    if isinstance(value, dict):
        return with_parts("dict", tuple(value), {f"[{i!r}]": x for i, x in value.items()}, captured)
    if isinstance(value, functools.partial):
        parts = {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        return with_parts("partial", None, parts, True)
    if isinstance(value, MethodType):
        parts = {".__func__": value.__func__, ".__self__": value.__self__}
        return with_parts("method", None, parts, True)
    if isinstance(value, FunctionType):
        for depth, other in enumerate(outer):
            if other is not None and other is value:
                return "recursion", depth, ()
        if not _is_whole(value, path):
            module, found = value.__globals__.get("__name__"), _captures(value)
            parts = {f".{name}": x for name, x in found.items()}
            defaults = len(value.__defaults__ or ()), tuple(value.__kwdefaults__ or ())
            own = value.__code__, module, defaults, tuple(found)
            return with_parts("function", own, parts, True)
    elif isinstance(value, torch.Tensor) or is_array_type(type(value)):
        is_read_only = not _is_compiling() and type(value) is np.ndarray and not value.flags["W"]
        leaves[path] = as_tensor(value, path, extras is None and not is_read_only)
        return "leaf", None, ()
    elif _is_compiling() and not isinstance(value, type(len)):
        problem = f"'{path}' is a {type(value).__name__}; capture the values that it holds"
        leave_graph(problem) if extras is None else extras.untraceable.append(problem)
    return "constant", value, ()


def _is_object(value: Any) -> bool:
    return not isinstance(value, (tuple, list, dict)) and objects.can_open(type(value))


def _captured_number(value: Any, extras: Extras | None) -> Template:
    if extras is not None and type(value) is float and not _is_compiling():
        extras.floats.append(value)
        return "float", None, ()
    if extras is not None and type(value) in (int, torch.SymInt) and -(2**63) <= value < 2**63:
        extras.integers.append(value)
        return "integer", None, ()
    return "constant", guard_scalar(value) if _is_compiling() else value, ()


def _is_compiling() -> bool:
    return torch.compiler.is_dynamo_compiling()


def leave_graph(problem: str) -> None:
    """An error under `fullgraph=True`. Otherwise Dynamo tries again, with real values."""
    torch._dynamo.graph_break(msg=f"Tilewright cannot put this call in a graph: {problem}")


def _is_whole(function: FunctionType, path: str) -> bool:
    """Whether a function is kept as it is, having no leaves."""
    has_closure = bool(function.__code__.co_freevars)
    if not _is_made_while_compiling(function):
        return _is_library(function.__globals__.get("__name__")) and not has_closure
    if has_closure or _captures_arrays(function):
        leave_graph(
            f"'{path}' is made inside the compiled code, and captures variables; define it "
            "outside, and give it those with functools.partial"
        )
    return True


def _is_made_while_compiling(function: FunctionType) -> bool:
    """Dynamo hides what such a function captures, and has no test for one.

    In PyTorch 2.13 it has no globals. In 2.11 it has none, or is a new object at each use.
    """
    try:
        has_globals = hasattr(function, "__globals__") and function.__globals__ is not None
    except AttributeError:
        return True
    return not (has_globals and _is_same(function, function))


@torch.compiler.assume_constant_result
def _is_same(first: Any, second: Any) -> bool:
    return first is second


@torch.compiler.assume_constant_result
def _is_library(module: str) -> bool:
    return source.is_library(module)


@torch.compiler.assume_constant_result
def _captures_arrays(function: FunctionType) -> bool:
    return bool(captured_by(function)[1])


@torch.compiler.assume_constant_result
def _global_names(code: CodeType) -> tuple[str, ...]:
    return captures.names_in(code)[0]


@torch.compiler.assume_constant_result
def _parameter_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount]


@torch.compiler.assume_constant_result
def _attribute_names(function: FunctionType) -> tuple[str, ...]:
    return tuple(vars(function))


def _captures(function: FunctionType) -> dict[str, Any]:
    code, namespace = function.__code__, function.__globals__
    found = {name: namespace[name] for name in _global_names(code) if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:  # noqa: SIM105 (Dynamo traces this)
            found[name] = cell.cell_contents
        except ValueError:
            pass  # the variable has no value yet
    attributes = {name: getattr(function, name) for name in _attribute_names(function)}
    if defaults := function.__defaults__:
        found.update(zip(_parameter_names(code)[-len(defaults) :], defaults))
    found.update(function.__kwdefaults__ or {})
    return {**found, "__dict__": attributes} if attributes else found


@torch.compiler.assume_constant_result
def handle_of(template: Template, label: str, paths: tuple[str, ...]) -> str:
    """The name under which this process keeps a template. Equal templates have one name."""
    key = label, paths, _key(template)
    with _registering:
        if key not in _handles:
            # So a saved graph does not take another process's function for its own.
            digest = zlib.crc32(re.sub("0x[0-9a-f]+", "", ascii(template)).encode())
            _handles[key] = f"{label}_{len(_handles)}_{digest:08x}"
            _templates[_handles[key]] = template, paths
    return _handles[key]


def _key(template: Template) -> Hashable:
    kind, rest, parts = template
    own = (rest.lesson, token_of(rest)) if kind == "object" else constants.key_of_captured(rest)
    return kind, own, *map(_key, parts)


@torch.compiler.assume_constant_result
def paths_in(handle: str) -> tuple[str, ...]:
    return _kept(handle)[1]


def join(
    handle: str, leaves: Sequence[Any], integers: Sequence[int] = (), floats: Sequence[float] = ()
) -> Any:
    """A value like the one that was split, with these leaves and extras."""
    given = {"leaf": iter(leaves), "integer": iter(integers), "float": iter(floats)}
    return _joined(_kept(handle)[0], given, ())


def _kept(handle: str) -> tuple[Template, tuple[str, ...]]:
    if handle not in _templates:
        raise LaunchError(
            f"this graph calls the function '{handle}' of another process; trace it again here"
        )
    return _templates[handle]


def _joined(template: Template, given: dict[str, Iterator[Any]], outer: tuple[Any, ...]) -> Any:
    kind, rest, parts = template
    made: Any = _blank_function(*rest[:3]) if kind == "function" else None
    made = dataclasses.replace(rest, is_live=False) if kind == "object" else made
    values = [_joined(part, given, (*outer, made)) for part in parts]
    if kind == "function":
        captures.fill(made, made, dict(zip(rest[3], values)))
        return made
    match kind:
        case "leaf" | "integer" | "float":
            return next(given[kind])
        case "object":
            made.parts = dict(zip(rest.parts, values))
            return made
        case "namespace":  # Dynamo saw none of its attributes, so guards must
            return objects.closed(rest)
        case "items":
            return rest._make(values) if hasattr(rest, "_make") else rest(values)
        case "dict":
            return dict(zip(rest, values))
        case "partial":
            return functools.partial(values[0], *values[1], **values[2])
        case "method":
            return MethodType(*values)
        case "recursion":
            return outer[rest]
    return rest


def _blank_function(code: CodeType, module: str, defaults: tuple[int, Any]) -> FunctionType:
    """`defaults` counts the positional ones, and names the others."""
    cells = tuple(CellType() for _ in code.co_freevars)
    blank = captures.blank_copy(FunctionType(code, {"__name__": module}, None, None, cells))
    blank.__defaults__, blank.__kwdefaults__ = (None,) * defaults[0], dict.fromkeys(defaults[1])
    return blank
