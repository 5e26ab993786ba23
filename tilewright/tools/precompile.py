"""`tilewright.precompile`: finds the kernels that calls of many sizes need, and compiles them.

The calls are made on arrays with no memory, and each launch is only noted.
"""

import contextlib
import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from tilewright.dialect.targets import back_end_of, table_for
from tilewright.driver import targets, user_code
from tilewright.driver.variant import Variant
from tilewright.errors import CompileError, Error, LaunchError
from tilewright.jit import choices
from tilewright.jit.kernel import INTERCEPTOR
from tilewright.jit.specialiser import Specialiser
from tilewright.ops.operands import float_element
from tilewright.runtime import arrays
from tilewright.runtime.arrays import ABSENT, Device
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import gpus
from tilewright.runtime.elements import DTYPES
from tilewright.runtime.replay import tape
from tilewright.runtime.variables import setting
from tilewright.tools.tune.workers import compile_all

_DEVICE: ContextVar[Device | None] = ContextVar("tilewright_precompiling", default=None)
_ROUND = 16  # elements, that align an axis of any type


def placeholder(shape: Sequence[int], dtype: Any) -> Any:
    """Within `precompile`, a row-major array with no memory. It has a `shape` and a `T`."""
    if (device := _DEVICE.get()) is None:
        raise Error("a placeholder has no memory, so make it in the function that precompile calls")
    is_shape = isinstance(shape, Sequence) and all(isinstance(x, numbers.Integral) for x in shape)
    if not is_shape or not shape or min(shape) < 0:
        raise Error(f"a placeholder's shape is one or more sizes, not {shape!r}")
    element = float_element(dtype, "dtype", tuple(DTYPES))
    return arrays.without_memory(tuple(map(int, shape)), element, device)


def precompile(
    function: Callable[..., Any],
    sizes: Mapping[str, Sequence[Any]] | None = None,
    target: str | None = None,
    *,
    calls: int = 20_000,
    multiprocessors: int | None = None,
) -> list[Artifact]:
    """Compile, in parallel, every kernel that a function launches over ranges of its arguments.

    The function calls ops or kernels on placeholders, and nothing runs. It gets every combination
    of `sizes` by name, or a sample of `calls` of them if there are more. With no GPU for `target`,
    tiles are chosen for `multiprocessors`, by default those of the target's usual chip.
    """
    sizes = _checked(function, sizes, calls, multiprocessors)
    target = targets.chosen(target)
    device, found = _device_for(target, multiprocessors), dict[Variant, None]()

    def note(kernel: Specialiser, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        call, fixed = kernel.flatten(positional, named)
        call.formulas = {}  # as in a launch, captured numbers may become parameters
        # For AMD, `variant_for` would compile here, and one at a time.
        waits = back_end_of(target) == "rocdl" and (kernel.name, target) not in choices.saved()
        found[(kernel.exact_variant if waits else kernel.variant_for)(call, fixed, target)] = None

    count = min(calls, math.prod(map(len, sizes.values())))
    with (
        setting(_DEVICE, device),
        setting(gpus.CHOSEN_TARGET, target),
        setting(INTERCEPTOR, note),
        _progress("finding kernels", count) as progress,
    ):
        for chosen in _combinations(sizes, calls):
            # While a tape runs, no call is replayed or recorded.
            with (
                setting(tape.RUNNING, tape.Tape()),
                _naming(chosen),
                user_code.blaming_for_exceptions("the function"),
            ):
                function(**chosen)
            progress.update()
    artifacts = _compiled(list(found))
    if device.kind != ABSENT:
        for artifact in artifacts:
            artifact.gpu_kernel(device)
    return artifacts


def _checked(function: Any, sizes: Any, calls: Any, multiprocessors: Any) -> dict[str, Any]:
    if not callable(function):
        raise Error(f"precompile takes a function, not a {type(function).__name__}")
    sizes = {} if sizes is None else sizes
    if not isinstance(sizes, Mapping):
        raise Error(f"sizes must be a dict of ranges, not a {type(sizes).__name__}")
    for name, values in sizes.items():
        if not isinstance(values, range | list | tuple) or not values:
            raise Error(f"sizes['{name}'] is {values!r}; it must be a range or a list, not empty")
    counts = {"calls": calls, "multiprocessors": 1 if multiprocessors is None else multiprocessors}
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise Error(f"{name} is {count!r}; it must be a positive integer")
    return dict(sizes)


def _device_for(target: str, multiprocessors: int | None) -> Device:
    """The GPU that is present if possible, so that real arrays may stand beside placeholders."""
    table = table_for(target)
    if table and multiprocessors is None:
        with contextlib.suppress(LaunchError):
            return gpus.running(target, arrays.HOST).device
    return Device(ABSENT, multiprocessors or (table.multiprocessors if table else 1))


def _combinations(sizes: Mapping[str, Sequence[Any]], most: int) -> Iterator[dict[str, Any]]:
    if math.prod(map(len, sizes.values())) <= most:
        yield from (dict(zip(sizes, x)) for x in itertools.product(*sizes.values()))
        return
    draw = random.Random(0)
    for _ in range(most):
        yield {name: _drawn(values, draw) for name, values in sizes.items()}


def _drawn(values: Sequence[Any], draw: random.Random) -> Any:
    """Kernels change at the ends of a range, at ratios of sizes, and with alignment."""
    if not isinstance(values, range):
        return draw.choice(values)
    kind = draw.random()
    if kind < 0.2:
        return values[0 if kind < 0.1 else -1]
    rising = values if values.step > 0 else values[::-1]
    value = draw.choice(values) if kind < 0.4 else rising[int(len(values) ** draw.random()) - 1]
    rounded = value - value % _ROUND
    return rounded if draw.random() < 0.25 and rounded in values else value


@contextlib.contextmanager
def _naming(chosen: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        given = ", ".join(f"{name}={value}" for name, value in chosen.items()) or "no sizes"
        place = error.place or user_code.last_line(error)
        raise type(error)(f"precompiling for {given}: {error.message}", place) from error


def _compiled(variants: Sequence[Variant]) -> list[Artifact]:
    needed = [each for each in variants if "artifact" not in vars(each)]
    with _progress("compiling", len(needed)) as progress:
        results = compile_all(needed, progress.update)
    for variant, result in zip(needed, results):
        if isinstance(result, str):
            raise CompileError(f"{variant.program.name}: {result}", variant.program.place)
        variant.artifact = variant.unlinked = result
    return [each.artifact for each in variants]


def _progress(doing: str, total: int) -> tqdm:
    return tqdm(desc=doing, total=total, disable=None, leave=False)
