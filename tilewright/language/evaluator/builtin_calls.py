"""Calls of what the user did not write: Python's builtins, libraries and `tw`'s own functions."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import active, remedies, trees
from tilewright.language.evaluator import calls, introspection, operators, source, tracked
from tilewright.language.evaluator.frame import Build
from tilewright.language.functions import elementwise, numpy_torch, printing, ranges
from tilewright.language.guards import opaque, purity, varying
from tilewright.language.values import conversion, dtypes
from tilewright.language.values.dtypes import DType
from tilewright.language.values.tile import RunTimeValue
from tilewright.language.values.view import View
from tilewright.runtime import chain

# Modules whose functions reach a value only through its operators, which work or refuse.
_TAKE_RUN_TIME_VALUES = frozenset(
    "builtins collections copy dataclasses functools itertools operator tilewright "  # noqa: SIM905
    "typing".split()
)
_NEED_A_FRAME = globals, locals, vars, dir, eval, exec, super
_CALL_FIRST_ARGUMENT = map, filter, functools.reduce, itertools.starmap


def call(
    build: Build, callee: Any, arguments: list[Any], keywords: dict[str, Any], is_used: bool
) -> Any:
    if callee is chain.load and _is_run_time(arguments):
        raise CompileError("tw.load opens a saved artifact; `x[m : m + M]` loads a tile")
    if _among(callee, _NEED_A_FRAME) and (not arguments or _among(callee, (eval, exec))):
        raise CompileError(f"`{callee.__name__}` is not supported here; name the values instead")
    if not keywords and (result := varying.computed(callee, arguments)) is not None:
        return result
    if (own := _OWN.get(id(callee))) and arguments and not keywords:
        varying.refuse_any(arguments[:1])
        return own(build, *arguments)
    if callee is print and not active.is_paused():
        return printing.print(*tracked.inspected(build, arguments), **keywords)
    if callee is reversed and arguments and isinstance(arguments[0], range):
        return arguments[0][::-1]  # still a range, so that a loop over it is not unrolled
    if _among(callee, (min, max)) and len(arguments) == 1 and not _is_run_time(arguments):
        arguments = [list(tracked.looked_into(build, arguments[0]))]
    if not keywords and id(callee) in _AT_RUN_TIME and _meets_run_time(callee, arguments):
        return _AT_RUN_TIME[id(callee)](*arguments)

    receiver = purity.receiver_of(callee)
    operands = [*arguments, *keywords.values()]
    if isinstance(callee, functools._lru_cache_wrapper) and _is_run_time(operands):
        return calls.call(build, callee.__wrapped__, arguments, keywords, is_used)
    if hasattr(callee, "registry") and hasattr(callee, "dispatch") and arguments:
        chosen = callee.dispatch(_type(build, arguments[0]))  # of `functools.singledispatch`
        build.reads.mark(chosen)
        return calls.call(build, chosen, arguments, keywords, is_used)
    if (forward := _forward_of(build, callee)) and _is_run_time(operands):
        return calls.call(build, forward, arguments, keywords, is_used)
    if (package := _package_of(callee)) in ("numpy", "torch") and receiver is None:
        is_function = hasattr(callee, "__name__") and not isinstance(callee, type)
        if is_function and any(isinstance(x, RunTimeValue) for x in operands):
            return numpy_torch.call(callee, arguments, keywords)
    if package == "torch":
        arguments = list(map(_for_torch, arguments))
        keywords = {name: _for_torch(x) for name, x in keywords.items()}
    if purity.kind_of(callee) is not purity.Kind.REPORTS:
        if isinstance(receiver, str) and printing.shows_run_time_values([receiver, *operands]):
            raise printing.text_refusal()
        if any(isinstance(x, RunTimeValue) for x in operands):
            _check_takes_run_time_values(callee, receiver, operands[0])
    if getattr(callee, "__name__", None) == "get" and arguments:
        arguments = [tracked.as_key_of(build, receiver, arguments[0]), *arguments[1:]]
    if _among(callee, _CALL_FIRST_ARGUMENT) and arguments and callable(arguments[0]):
        arguments = [_Callback(build, arguments[0]), *arguments[1:]]
    if _among(callee, (sorted, min, max)) and callable(keywords.get("key")):
        keywords = keywords | {"key": _Callback(build, keywords["key"])}
    return opaque.apply(build, callee, arguments, keywords, is_used=is_used)


class _Callback:
    """A function that a builtin calls, which is inlined and watched like any other."""

    def __init__(self, build: Build, function: Any) -> None:
        self._build, self._function = build, function

    def __call__(self, *arguments: Any) -> Any:
        return calls.call(self._build, self._function, list(arguments), {})


def _package_of(callee: Any) -> str:
    if hasattr(callee, "_qualified_op_name"):  # one of `torch.ops`
        return "torch"
    return purity.module_of(callee).partition(".")[0].lstrip("_")


def _for_torch(value: Any) -> Any:
    if isinstance(value, numpy_torch.Device):
        return "cpu"
    return dtypes.as_torch(value) if isinstance(value, DType) else value


def _forward_of(build: Build, callee: Any) -> Any:
    """For the `apply` of an autograd function whose `forward` takes no context."""
    kind, torch = getattr(callee, "__self__", None), sys.modules.get("torch")
    if not (torch and isinstance(kind, type) and issubclass(kind, torch.autograd.Function)):
        return None
    takes_context = _getattr(build, kind, "setup_context") is torch.autograd.Function.setup_context
    return None if takes_context else tracked.attribute(build, kind, "forward")


def _among(callee: Any, functions: tuple[Any, ...]) -> bool:
    return any(callee is each for each in functions)


def _is_run_time(values: Any) -> bool:
    return any(isinstance(leaf, RunTimeValue) for leaf in trees.leaves(values))


def _meets_run_time(callee: Any, arguments: list[Any]) -> bool:
    if callee is range and not active.is_paused() and varying.Varying in map(type, arguments):
        return True
    if callee is min or callee is max:
        return _is_run_time(arguments)
    return any(isinstance(x, RunTimeValue) for x in arguments)


def _check_takes_run_time_values(callee: Any, receiver: Any, first: Any) -> None:
    module = purity.module_of(callee)
    package, name = _package_of(callee), getattr(callee, "__name__", None)
    if package in ("numpy", "torch"):
        if name and receiver is None:
            numpy_torch.meaning_of(name)
    elif _among(callee, (sum, any, all, sorted)) and isinstance(first, RunTimeValue):
        raise CompileError(
            f"Python's `{name}` takes a list; {remedies.OF_BUILTIN[callee.__name__]}"
        )
    elif _among(callee, (id, hash, dir)) or (
        source.is_library(module)
        and package not in _TAKE_RUN_TIME_VALUES
        and callee is not math.prod
    ):
        remedy = remedies.for_function(name)
        raise CompileError(f"`{name or callee}` does not take run-time values{remedy}")


def _getattr(build: Build, owner: Any, name: str, *default: Any) -> Any:
    if default and isinstance(owner, RunTimeValue | DType):
        return getattr(owner, name) if introspection.has_attribute(owner, name) else default[0]
    try:
        return tracked.attribute(build, owner, name)
    except AttributeError:
        if default:
            return default[0]
        raise


def _hasattr(build: Build, owner: Any, name: str) -> bool:
    return _getattr(build, owner, name, _hasattr) is not _hasattr


def _changing_attribute(change: Callable[..., None]) -> Callable[..., None]:
    def call(build: Build, owner: Any, *rest: Any) -> None:
        tracked.announce_attributes(build, owner)
        change(owner, *rest)

    return call


def _isinstance(build: Build, value: Any, classes: Any) -> bool:
    is_run_time = isinstance(value, RunTimeValue)
    return introspection.is_instance(value, classes) if is_run_time else isinstance(value, classes)


def _type(build: Build, value: Any, *rest: Any) -> type:
    if isinstance(value, RunTimeValue):
        raise introspection.type_refusal(value)
    return type(value, *rest)


def _showing(show: Callable[..., str]) -> Callable[..., str]:
    def call(build: Build, value: Any, *rest: Any) -> str:
        if printing.shows_run_time_values([value]):
            return printing.formatted(value, *rest or [""])
        if isinstance(value, DType):
            return introspection.Spelling(show(value, *rest), value)
        return show(tracked.inspected(build, value), *rest)

    return call


# Builtins that see through an object without asking it.
_OWN: dict[int, Callable[..., Any]] = {
    id(getattr): _getattr,
    id(hasattr): _hasattr,
    id(setattr): _changing_attribute(setattr),
    id(delattr): _changing_attribute(delattr),
    id(object.__setattr__): _changing_attribute(object.__setattr__),
    id(vars): lambda build, owner: tracked.attribute(build, owner, "__dict__"),
    id(isinstance): _isinstance,
    id(type): _type,
    id(operator.is_): lambda build, a, b: operators.compare(build, "Is", a, b),
    id(operator.is_not): lambda build, a, b: operators.compare(build, "IsNot", a, b),
    **{id(show): _showing(show) for show in (str, repr, ascii, format)},
}


def _fold(pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(*values: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], RunTimeValue):
            raise CompileError(
                "Python's min and max compare values; tw.min and tw.max reduce a tile"
            )
        return functools.reduce(pairwise, values[0] if len(values) == 1 else values)

    return fold


def _to_int(value: Any) -> Any:
    return value if conversion.is_integer(value) else conversion.convert(value, dtypes.i32)


def _round(value: Any, *digits: Any) -> Any:
    if digits:
        raise CompileError("`round` takes no digits at run time; write tw.round(x * 100) / 100")
    return _to_int(elementwise.round(value))


def _length(value: Any) -> Any:
    return value.size(0) if isinstance(value, View) else len(value)


# What Python's builtins mean when an argument is known only at run time.
_AT_RUN_TIME: dict[int, Callable[..., Any]] = {
    id(range): ranges.range,
    id(min): _fold(elementwise.minimum),
    id(max): _fold(elementwise.maximum),
    id(len): _length,
    id(int): _to_int,
    id(round): _round,
    id(float): lambda value: conversion.convert(value, dtypes.f32),
    id(bool): lambda value: conversion.convert(value, dtypes.boolean),
}
