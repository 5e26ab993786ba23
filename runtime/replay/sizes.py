"""Sizes that note what host code computes from them, so that it can be repeated for other sizes.

This is concolic execution: arithmetic becomes a line of straight code, and each comparison a guard.
A `Size` is no subclass of `int`, so nothing can read its value unnoticed.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/"}
_ARITHMETIC |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Hashed(BaseException):
    """A size was about to become a key, and so to outlive its trace."""

    def __init__(self, size: "Size") -> None:
        self.trace, self.sources = size.trace, size.sources


class Size:
    """A number that follows from the inputs of a trace, whose positions are its `sources`."""

    __slots__ = "name", "sources", "trace", "value"

    def __init__(self, value: Any, name: str, sources: frozenset[int], trace: "Trace") -> None:
        self.value, self.name, self.sources, self.trace = value, name, sources, trace

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` takes the branch that it takes for the number."""
        return type(self.value)

    def pinned(self) -> Any:
        """The number, which the trace then requires."""
        self.trace.guard("{} == {}", True, self, self.value)
        return self.value

    def __hash__(self) -> int:
        raise Hashed(self)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Size":
        return self.trace.step("-{}", -self.value, self)

    def __abs__(self) -> "Size":
        return self.trace.step("abs({})", abs(self.value), self)

    def __round__(self, digits: int | None = None) -> "Size":
        return self.trace.step("round({}, {})", round(self.value, digits), self, digits)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return cast(Any, self) // other, cast(Any, self) % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> "Size":
        return self.trace.step("{}.bit_length()", self.value.bit_length(), self)


def _binary(name: str, symbol: str, is_reflected: bool = False) -> Callable[[Size, Any], Any]:
    function, template = getattr(operator, f"__{name}__"), f"{{}} {symbol} {{}}"

    def method(size: Size, other: Any) -> Any:
        if other is None:
            return NotImplemented
        is_plain = type(other) in (Size, int, bool, float)
        pair = (size if is_plain else size.pinned(), other)[:: -1 if is_reflected else 1]
        value = function(*map(value_of, pair))
        if not is_plain:
            return value
        return (size.trace.guard if name in _COMPARISONS else size.trace.step)(
            template, value, *pair
        )

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *rest: function(size.pinned(), *rest)


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Size, f"__{_name}__", _binary(_name, _symbol))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Size, f"__r{_name}__", _binary(_name, _symbol, is_reflected=True))
for _function in operator.index, int, float, pow, repr, format:
    setattr(Size, f"__{_function.__name__}__", _pinning(_function))
setattr(Size, "__rpow__", _pinning(lambda exponent, base: base**exponent))  # noqa: B010


def value_of(x: Any) -> Any:
    """With numbers for sizes, in tuples too. Whatever is decided from them is not traced."""
    if type(x) is tuple:
        return tuple(map(value_of, x))
    return x.value if type(x) is Size else x


def has_size(x: Any) -> bool:
    return any(map(has_size, x)) if type(x) is tuple else type(x) is Size


class Trace:
    """The source of a function from the inputs to some results, or to None where a guard fails."""

    def __init__(self, inputs: Sequence[int], varying: Collection[int]) -> None:
        self.inputs: list[Any] = [
            Size(x, f"x{k}", frozenset([k]), self) if k in varying else x
            for k, x in enumerate(inputs)
        ]
        self._constants: dict[str, Any] = {}
        self._known: dict[str, Any] = {}  # steps and guards, by their text
        self._lines = [f"{''.join(f'x{k}, ' for k in range(len(inputs)))}= inputs"]
        fixed = [f"x{k} != {x}" for k, x in enumerate(inputs) if k not in varying]
        self._lines += [f"if {' or '.join(fixed)}: return None"] * bool(fixed)

    def step(self, template: str, value: Any, *operands: Any) -> Size:
        if (text := template.format(*map(self._spelled, operands))) not in self._known:
            sources = frozenset[int]().union(*(x.sources for x in operands if type(x) is Size))
            self._known[text] = size = Size(value, f"v{len(self._lines)}", sources, self)
            self._lines.append(f"{size.name} = {text}")
        return self._known[text]

    def guard(self, template: str, holds: bool, *operands: Any) -> bool:
        if (text := template.format(*map(self._spelled, operands))) not in self._known:
            self._known[text] = holds
            self._lines.append(f"if {'not ' * holds}{text}: return None")
        return holds

    def choose(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """A call whose inside is not traced. Other inputs must give an equal result."""
        self._constants[name := f"c{len(self._constants)}"] = result = function(*value_of(operands))
        self.guard(f"{{}}(*{{}}) == {name}", True, function, operands)
        return result

    def compiled(self, results: Any) -> Callable[[Sequence[int]], Any]:
        lines = ["def repeat(inputs):", *self._lines, f"return {self._spelled(results)}"]
        exec("\n    ".join(lines), self._constants)
        return self._constants.pop("repeat")

    def _spelled(self, x: Any) -> str:
        if type(x) is Size:
            return x.name
        if type(x) is int:
            return f"({x})"
        if type(x) is tuple:
            return f"({''.join(f'{self._spelled(each)}, ' for each in x)})"
        hash(x)  # which finds any size that it holds
        self._constants[name := f"c{len(self._constants)}"] = x
        return name


def cached(function: _Function) -> _Function:
    """An `lru_cache` that a trace goes past, into the function."""
    return _cached(function, 1024, lambda _, __, operands: function(*operands))


def cached_choice(function: _Function) -> _Function:
    """An `lru_cache` for a choice among few results, which a trace asks for again at each size."""
    return _cached(function, 8192, Trace.choose)


def _cached(function: Any, most: int, traced: Callable[..., Any]) -> Any:
    remembered = functools.lru_cache(maxsize=most)(function)

    @functools.wraps(function)
    def call(*operands: Any) -> Any:
        try:
            return remembered(*operands)
        except Hashed as hashed:
            return traced(hashed.trace, remembered, operands)

    vars(call)["cache_clear"] = remembered.cache_clear
    return call
