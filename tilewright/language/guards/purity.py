"""What the functions of Python, NumPy and PyTorch do besides giving a result."""

import bisect
import collections
import contextvars
import dataclasses
import enum
import functools
import heapq
import itertools
import operator
import random
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.language.evaluator import source
from tilewright.language.guards import contents


class Kind(enum.Enum):
    HOLDS = "keeps or ignores its operands, and never looks into them"
    CHANGES = "the same, and changes the collection that it is a method of"
    LOOKS_UP = "asks its first operand something that is cheap to ask again"
    QUERIES = "the same, for a setting of the process or a cache"
    ITERATES = "looks into collections, but not into other objects"
    OURS = "the same, at any depth, and calls nothing"
    INSPECTS = "may look at all that its operands hold, and change it"
    REPORTS = "writes a message"
    STATEFUL = "may depend on a clock, a file, a random generator or the like"


def _functions(module: Any, names: str) -> list[Any]:
    return [getattr(module, name) for name in names.split()]


_BY_FUNCTION = {
    id(function): kind
    for kind, functions in {
        Kind.HOLDS: [slice, id, callable, issubclass, functools.partial, staticmethod, property],
        Kind.LOOKS_UP: [
            len,
            bool,
            int,
            float,
            operator.getitem,
            operator.contains,
            np.shape,
            np.ndim,
            np.size,
        ],
        Kind.ITERATES: [
            *(tuple, list, dict, set, frozenset, zip, enumerate, reversed, iter, next, map, filter),
            *_functions(collections, "deque OrderedDict defaultdict"),
            *_functions(heapq, "heappush heappop heapify heapreplace heappushpop"),
            *_functions(bisect, "bisect_left bisect_right insort_left insort_right"),
            *_functions(itertools, "chain islice product repeat zip_longest"),
        ],
        Kind.REPORTS: [print],
        Kind.STATEFUL: [open, input, eval, exec, __import__],
    }.items()
    for function in functions
}
_COLLECTION_METHODS = {
    **dict.fromkeys(["append", "appendleft", "add", "insert"], Kind.CHANGES),
    "get": Kind.LOOKS_UP,
}
_PURE_MODULES = frozenset(
    "abc array ast base64 binascii bisect builtins cmath collections collections_abc contextlib "  # noqa: SIM905
    "copy ctypes dataclasses decimal enum fractions functools hashlib heapq inspect io itertools "
    "json math "
    "numbers operator pprint re statistics string struct textwrap types typing weakref zlib".split()
)
_QUERY_MODULES = "posixpath", "genericpath", "platform"
_METADATA = "item", "size", "dim", "numel", "stride", "element_size", "storage_offset", "get_device"
_TORCH_RANDOM = "rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential"
_QUERY_PREFIXES = "get_", "is_", "are_", "current_", "device_count"
_SEEDED = "Random", "RandomState", "default_rng", "Generator", "PCG64", "SeedSequence"


def receiver_of(function: Any) -> Any:
    """The object that a method is bound to, or None."""
    bound = getattr(function, "__self__", None)
    return None if isinstance(bound, type | type(sys)) else bound


def module_of(function: Any) -> str:
    """The module that defines a function, or the class of a method that is written in C."""
    if (name := getattr(function, "__module__", None)) is not None:
        return str(name)
    bound = getattr(function, "__self__", getattr(function, "__objclass__", function))
    return str((bound if isinstance(bound, type) else type(bound)).__module__)


def has_hidden_state(value: Any) -> bool:
    """Whether any use may change it, in a way that no snapshot shows."""
    if isinstance(value, Iterator | random.Random):
        return True
    kind = type(value)
    return kind.__name__ in ("Generator", "RandomState") and source.is_fixed(kind.__module__)


def depends_on_the_process(function: Any) -> bool:
    is_cache = isinstance(function, functools._lru_cache_wrapper)
    return not is_cache and kind_of(function) in (Kind.QUERIES, Kind.STATEFUL)


def kind_of(
    function: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
) -> Kind:
    if kind := _BY_FUNCTION.get(id(function)):
        return kind
    name, receiver = str(getattr(function, "__name__", "")), receiver_of(function)
    if contents.is_collection(receiver):
        is_compared = name in ("sort", "index", "count", "remove")
        return _COLLECTION_METHODS.get(name, Kind.INSPECTS if is_compared else Kind.ITERATES)
    if name in ("write", "flush") and (receiver is sys.stdout or receiver is sys.stderr):
        return Kind.REPORTS
    if name == "get" and isinstance(receiver, Mapping | contextvars.ContextVar):
        return Kind.LOOKS_UP
    if (name in _METADATA or name.startswith("is_")) and contents.is_array(receiver):
        return Kind.LOOKS_UP
    if isinstance(function, functools._lru_cache_wrapper | weakref.ref):
        return Kind.QUERIES
    module = module_of(function)
    if source.is_ours(module):
        return Kind.OURS
    if _is_record(function):
        return Kind.HOLDS
    is_seeded = any(x is not None for x in (*arguments, *(keywords or {}).values()))
    return _by_module([part.lstrip("_") for part in module.split(".")], name, receiver, is_seeded)


def _by_module(path: list[str], name: str, receiver: Any, is_seeded: bool) -> Kind:
    top = path[0]
    if top in ("logging", "warnings"):
        return Kind.REPORTS
    if "random" in path or (top == "torch" and name.startswith(_TORCH_RANDOM)):
        return Kind.INSPECTS if name in _SEEDED and is_seeded else Kind.STATEFUL
    if top in ("numpy", "torch"):
        if name.startswith(("load", "fromfile")):
            return Kind.STATEFUL
        is_query = top == "torch" and receiver is None and name.startswith(_QUERY_PREFIXES)
        return Kind.QUERIES if is_query else Kind.INSPECTS
    if top in _QUERY_MODULES or (top, name) in (
        ("os", "getenv"),
        ("os", "cpu_count"),
        ("posix", "cpu_count"),
    ):
        return Kind.QUERIES
    is_standard = top in sys.stdlib_module_names or f"_{top}" in sys.stdlib_module_names
    return Kind.STATEFUL if is_standard and top not in _PURE_MODULES else Kind.INSPECTS


def _is_record(function: Any) -> bool:
    """Whether it is a class whose constructor only stores its arguments."""
    if not isinstance(function, type):
        return False
    if dataclasses.is_dataclass(function):
        has_factory = any(
            x.default_factory is not dataclasses.MISSING for x in dataclasses.fields(function)
        )
        return not (has_factory or hasattr(function, "__post_init__"))
    return str(function.__new__.__module__).startswith("namedtuple_")
