"""NumPy's and PyTorch's functions and tensor methods on run-time values, matched by name."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tilewright.errors import CompileError
from tilewright.language import active, remedies
from tilewright.language.autodiff import slopes
from tilewright.language.functions import constructors, elementwise, numpy_torch_axes
from tilewright.language.values import arithmetic, conversion, dtypes, float_division, rows
from tilewright.language.values.dtypes import Kind
from tilewright.language.values.tile import RunTimeValue, Tile

# A NumPy scalar on the left of an operator arrives as one of these too.
_OPERATORS = {
    "+": "add",
    "-": "subtract sub",
    "*": "multiply mul",
    "/": "true_divide",
    "//": "floor_divide",
    "%": "remainder",
    "**": "power pow",
    "&": "bitwise_and",
    "|": "bitwise_or",
    "^": "bitwise_xor",
    "<<": "left_shift bitwise_left_shift",
    ">>": "right_shift bitwise_right_shift",
    "<": "less lt",
    "<=": "less_equal le",
    ">": "greater gt",
    ">=": "greater_equal ge",
    "==": "equal eq",
    "!=": "not_equal ne",
}
_CASTS = {"bool": "i1", "short": "i16", "int": "i32", "long": "i64"}
_CASTS |= {"half": "f16", "bfloat16": "bf16", "float": "f32"}
_OPERATOR_LIBRARIES = "aten", "approx"  # any other may mean something else by a name


class Device:
    """A run-time value's `.device`. It only says that a new tensor is the kernel's own too."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise CompileError(
            "in a kernel, `.device` can only be passed on, as in `device=x.device`; "
            "ask a tensor outside"
        )

    __eq__ = __str__ = _refuse
    type = index = property(_refuse)


def call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = function.__name__
    if name == "__getitem__":
        conversion.refuse_array(arguments[0])
    library = getattr(function, "_qualified_op_name", "aten").partition("::")[0]
    if library not in _OPERATOR_LIBRARIES:
        name = f"{library}::{name}"
    elif isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        name = f"{ufunc.__name__}.{name}"  # as in `np.add.outer`
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    ours = numpy_torch_axes.functions().get(f"{package}.{name}") or meaning_of(name)
    return _call(name, ours, *arguments, **keywords)


def method(owner: RunTimeValue, name: str) -> Any:
    """A tensor's attribute, or None if it has no meaning here."""
    if name == "device":
        return Device()
    ours = _methods().get(name) or _functions().get(name)
    return ours and functools.partial(_call, name, ours, owner)


def meaning_of(name: str) -> Callable[..., Any]:
    if (ours := _functions().get(name)) is None:
        raise CompileError(
            f"NumPy's or PyTorch's `{name}` does not take run-time values"
            + remedies.for_function(name)
        )
    return ours


def _call(name: str, ours: Callable[..., Any], /, *arguments: Any, **given: Any) -> Any:
    active.builder()  # a helper being tried as plain Python is inlined instead
    keywords = numpy_torch_axes.in_numpys_words(name, given)
    try:
        inspect.signature(ours).bind(*arguments, **keywords)
    except TypeError as error:
        raise CompileError(f"on run-time values, `{name}` cannot be called so: {error}") from None
    if ours in numpy_torch_axes.functions().values():
        return ours(*arguments, **keywords)
    return rows.mapped(ours, *arguments, **keywords)


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    table = {name: getattr(elementwise, name) for name in elementwise.__all__}
    for symbol, names in _OPERATORS.items():
        table |= dict.fromkeys(names.split(), functools.partial(arithmetic.binary, symbol))
    where, maximum = elementwise.where, elementwise.maximum
    table |= numpy_torch_axes.functions()
    synonyms: dict[str, Callable[..., Any]] = {
        "absolute": elementwise.abs,
        "rint": elementwise.round,
        "neg negative": arithmetic.negate,
        "bitwise_not invert": arithmetic.invert,
        "div divide": _divide,
        "divmod": lambda a, b: (arithmetic.binary("//", a, b), arithmetic.binary("%", a, b)),
        "fmod": lambda a, b: slopes.with_slopes(
            _signed_like(a, abs(a) % abs(b)), [a, b], float_division.slopes_of_remainder
        ),
        "trunc": lambda x: _signed_like(x, elementwise.floor(abs(x))),
        "sign": _sign,
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "log10": lambda x: elementwise.log2(x) * math.log10(2),
        "isnan": lambda x: x != x,
        "isinf": lambda x: abs(x) == math.inf,
        "isfinite": lambda x: abs(x) < math.inf,
        "clamp clip": lambda x, a_min=None, a_max=None, *, min=None, max=None: _clamp(
            x, a_min if min is None else min, a_max if max is None else max
        ),
        "clamp_min": lambda x, min: _clamp(x, min=min),
        "clamp_max": lambda x, max: _clamp(x, max=max),
        "masked_fill": lambda x, mask, value: where(mask, conversion.convert(value, x.dtype), x),
        "logical_and": lambda a, b: _truth(a) & _truth(b),
        "logical_or": lambda a, b: _truth(a) | _truth(b),
        "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
        "logical_not": lambda x: ~_truth(x),
        "relu": lambda x, inplace=False: slopes.with_slopes(
            maximum(x, 0), [x], lambda y, x: [x > 0]
        ),
        "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(
            x > 0, x, x * negative_slope
        ),
        "elu": lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * elementwise.expm1(x)),
        "silu": lambda x, inplace=False: x * elementwise.sigmoid(x),
        "softsign": lambda x: x / (1 + abs(x)),
        "softplus": _softplus,
        "log_sigmoid": lambda x: -_softplus(-x),
        "gelu": _gelu,
        "zeros_like": lambda x, dtype=None, device=None: _full(x, x.shape, 0, dtype),
        "ones_like": lambda x, dtype=None, device=None: _full(x, x.shape, 1, dtype),
        "full_like": lambda x, fill_value, dtype=None, device=None: _full(
            x, x.shape, fill_value, dtype
        ),
        "tensor": lambda x, dtype=None, device=None: slopes.detached(_to(x, dtype)),
        "as_tensor": lambda x, dtype=None, device=None: _to(x, dtype),
        "clone copy": conversion.as_tile,
        "detach": slopes.detached,
    }
    return table | {name: ours for names, ours in synonyms.items() for name in names.split()}


@functools.cache
def _methods() -> dict[str, Callable[..., Any]]:
    """Those that are not the function of their name."""
    casts = {name: functools.partial(_to, dtype=dtypes.BY_NAME[x]) for name, x in _CASTS.items()}
    return casts | {
        "to": _to,
        "type": _to,
        "type_as": _to,
        "item": slopes.detached,
        "contiguous": conversion.as_tile,
        "where": lambda x, condition, other: elementwise.where(condition, x, other),
        "new_zeros": lambda x, size, dtype=None, device=None: _full(x, size, 0, dtype),
        "new_ones": lambda x, size, dtype=None, device=None: _full(x, size, 1, dtype),
        "new_full": _full,
        "new_tensor": lambda x, data, dtype=None, device=None: _full(x, (), data, dtype),
    }


def _to(x: Any, *either: Any, dtype: Any = None, device: Any = None) -> Tile:
    """Each of `either` is a type, a device, or a value that has both."""
    for given in either:
        if isinstance(given, RunTimeValue):
            dtype = given.dtype  # type: ignore[attr-defined]
        elif given is not None and not _is_device(given):
            dtype = given
    return conversion.as_tile(x) if dtype is None else conversion.convert(x, dtypes.as_dtype(dtype))


def _is_device(value: Any) -> bool:
    return isinstance(value, Device | str) or type(value).__name__ == "device"


def _full(like: Any, size: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Tile:
    return constructors.full(size, fill_value, dtype or like.dtype)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise CompileError(f'rounding_mode is {rounding_mode!r}; it must be "floor" or "trunc"')
    if rounding_mode != "trunc":
        return arithmetic.binary("//" if rounding_mode else "/", a, b)
    if conversion.common_dtype([a, b]).kind is Kind.FLOAT:
        return meaning_of("trunc")(a / b)
    return _signed_like(b, _signed_like(a, abs(a) // abs(b)))


def _sign(x: Any) -> Tile:
    rest = x if arithmetic.is_unsigned(x) else elementwise.where(x < 0, -1, slopes.detached(x))
    return elementwise.where(x > 0, 1, rest)


def _signed_like(model: Any, size: Any) -> Tile:
    return elementwise.where(model < 0, -size, size)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    for bound, extreme in (min, elementwise.maximum), (max, elementwise.minimum):
        if bound is not None:  # on a bound, all the gradient is x's
            x = slopes.with_slopes(extreme(x, bound), [x, bound], lambda y, x, _: [y == x, y != x])
    return x


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Tile:
    wide = conversion.widen(x) * beta
    result = elementwise.log1p(elementwise.exp(wide)) / beta
    return elementwise.where(wide > threshold, x, result.astype(x.dtype))


def _gelu(x: Any, approximate: str = "none") -> Tile:
    if approximate not in ("none", "tanh"):
        raise CompileError(f'approximate is {approximate!r}; it must be "none" or "tanh"')
    wide = conversion.widen(x)
    if approximate == "tanh":
        curve = elementwise.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        curve = elementwise.erf(wide * math.sqrt(0.5))
    return (0.5 * wide * (1 + curve)).astype(x.dtype)


def _truth(x: Any) -> Tile:
    return conversion.convert(x, dtypes.boolean)
