"""Python's operations on compile-time objects, with what they read and change put on record.

The evaluator and plain helpers both go through here, so nothing reaches an object unseen.
"""

import collections
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Set
from types import MethodType, ModuleType
from typing import Any

from tilewright.errors import CompileError
from tilewright.language import trees
from tilewright.language.evaluator import calls, introspection, operators, source
from tilewright.language.evaluator.frame import Build
from tilewright.language.functions import printing
from tilewright.language.guards import contents, objects, purity, varying
from tilewright.language.guards.opaque import apply
from tilewright.language.guards.purity import Kind
from tilewright.language.guards.reads import MISSING
from tilewright.language.values import conversion
from tilewright.language.values.dtypes import DType
from tilewright.language.values.tile import RunTimeValue, Tile
from tilewright.language.values.view import View


def attribute(build: Build, owner: Any, name: str) -> Any:
    if isinstance(owner, RunTimeValue | DType):
        return introspection.attribute(owner, name)
    varying.refuse_any([owner])
    reads, kind = build.reads, type(owner)
    if kind is super or name == "__dict__":
        reads.objects.use([owner.__self__ if kind is super else owner])
    elif owner in reads.objects:
        return _opened_attribute(build, owner, name)
    if isinstance(owner, ModuleType) and source.is_fixed(owner.__name__):
        value = getattr(owner, name, None)
        is_pure = owner.__name__.partition(".")[0] in ("math", "numpy", "tilewright")
        if is_pure or callable(value) or isinstance(value, ModuleType):
            reads.mark(purity.receiver_of(value))  # such as the generator of `random.random`
            return getattr(owner, name)
    member = _member(kind, name)
    if isinstance(member, property) and source.is_followed(member.fget):
        _class_attribute(build, kind, name)
        return calls.call(build, member.fget, [owner], {})
    if reads.is_outside(owner.__self__ if kind is super else owner):
        return reads.read(getattr, owner, name)
    if source.is_fixed(kind.__module__):
        return getattr(owner, name)
    if _runs_users_code(owner, member, name):
        return apply(build, getattr, [owner, name], kind=Kind.INSPECTS)
    if member is not MISSING and name not in getattr(owner, "__dict__", ()):
        _class_attribute(build, kind, name)
    return getattr(owner, name)


def _opened_attribute(build: Build, owner: Any, name: str) -> Any:
    form, value = build.reads.objects.attribute(owner, name)
    if form == objects.ABSENT:
        raise AttributeError(f"'{type(owner).__name__}' object has no attribute '{name}'")
    if form == objects.PROPERTY:
        return calls.call(build, value, [owner], {})
    return MethodType(value, owner) if form == objects.METHOD else value


def _member(kind: type, name: str) -> Any:
    return objects.member_of(kind, name, MISSING)


def _class_attribute(build: Build, kind: type, name: str) -> Any:
    is_outside = build.reads.is_outside(kind)
    return build.reads.read(getattr, kind, name, None) if is_outside else getattr(kind, name, None)


def _runs_users_code(owner: Any, member: Any, name: str) -> bool:
    """Whether taking an attribute may, other than through a property."""
    if isinstance(member, functools.cached_property) or source.is_users(
        _member(type(member), "__get__")
    ):
        return True
    is_absent = inspect.getattr_static(owner, name, MISSING) is MISSING
    return is_absent or source.is_users(type(owner).__getattribute__)


def special_method(build: Build, owner: Any, name: str) -> Any:
    """Such as `__getitem__`, if its source is followed. Otherwise None."""
    if not source.is_followed(_member(type(owner), name)):
        return None
    if name == "__call__" and owner in build.reads.objects:
        form, function = build.reads.objects.attribute(owner, name)
        if form == objects.METHOD:
            return function
    return _class_attribute(build, type(owner), name)


def item(build: Build, owner: Any, key: Any) -> Any:
    if isinstance(owner, Tile | View):
        return owner[looked_into(build, key)]
    if method := special_method(build, owner, "__getitem__"):
        return calls.call(build, method, [owner, key], {})
    _check_array(build, owner, [key])
    if isinstance(owner, collections.defaultdict) and key not in owner:
        build.changes.announce(owner)
    if type(owner) in (tuple, list) and not build.reads.is_outside(owner):
        return owner[key]
    return apply(build, operator.getitem, [owner, as_key_of(build, owner, key)])


def _check_array(build: Build, owner: Any, others: list[Any]) -> None:
    """A compile-time array cannot be indexed by run-time values, or hold them."""
    if contents.is_array(owner):
        kinds = set(map(type, trees.leaves(others)))
        if varying.Varying in kinds:
            build.reads.objects.demand(owner)
        if Tile in kinds:
            conversion.refuse_array(owner)


def as_key_of(build: Build, container: Any, key: Any) -> Any:
    """An element type equals NumPy's and PyTorch's, but cannot have the hashes of both."""
    has_dtypes = any(
        isinstance(x, DType | introspection.Spelling)
        for x in (key if type(key) is tuple else [key])
    )
    if has_dtypes and isinstance(container, Mapping | Set):
        return next((x for x in looked_into(build, container) if key == x), key)
    return key


def store_item(build: Build, owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Tile | View):
        owner[looked_into(build, key)] = value
    elif method := special_method(build, owner, "__setitem__"):
        calls.call(build, method, [owner, key, value], {})
    else:
        _check_array(build, owner, [key, value])
        build.reads.objects.use([owner])
        build.changes.announce(owner)
        owner[key] = looked_into(build, value) if contents.is_array(owner) else value


def announce_attributes(build: Build, owner: Any) -> None:
    build.reads.objects.use([owner])
    build.changes.announce(owner)
    build.changes.announce(getattr(owner, "__dict__", owner))


def operate(build: Build, function: Callable[..., Any], *operands: Any) -> Any:
    """An operator, from the module `operator`."""
    if isinstance(operands[0], View) and function in operators.IN_PLACE:
        raise CompileError(
            f"{operands[0]} is changed only through a subscript with a slice or an index for each "
            "axis, as in `out[i, :N] += tile`"
        )
    if isinstance(operands[0], str) and printing.shows_run_time_values(operands):
        if function in (operator.add, operator.iadd) and isinstance(operands[1], str):
            return printing.joined(operands)
        raise printing.text_refusal()
    if all(map(contents.is_constant, operands)) or varying.is_arithmetic(operands, RunTimeValue):
        return function(*operands)
    if all(isinstance(x, Set) for x in operands):
        first = {as_key_of(build, operands[-1], x) for x in looked_into(build, operands[0])}
        operands = (first, *operands[1:]) if first != operands[0] else operands
    name = f"__{function.__name__.strip('_')}__"
    if method := special_method(build, operands[0], name):
        result = calls.call(build, method, list(operands), {})
        if result is not NotImplemented:
            return result
    if all(type(x) in (tuple, list) for x in operands) and function is operator.iadd:
        if type(operands[0]) is list:
            build.changes.announce(operands[0])
        return function(operands[0], looked_into(build, operands[1]))
    return apply(build, function, operands, kind=Kind.INSPECTS)


def truth(build: Build, value: Any) -> bool:
    if type(value) is varying.Varying:
        return bool(value)
    can_be_false = hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
    return apply(build, bool, [value]) if can_be_false else True


def looked_into(build: Build, value: Any) -> Any:
    """The value, about to be iterated or unpacked."""
    if contents.is_constant(value):
        return value
    if method := special_method(build, value, "__iter__"):
        return calls.call(build, method, [value], {})
    apply(build, lambda _: True, [value], kind=Kind.OURS)
    return value


def inspected(build: Build, value: Any) -> Any:
    """The value, about to be used in a way that may depend on all that it holds."""
    apply(build, lambda _: True, [value], kind=Kind.INSPECTS)
    return value
