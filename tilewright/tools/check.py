"""Comparing a run's results with a reference's, for `--check` and for tuning."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dialect import formats, inspect, ops, types
from tilewright.dialect.ops.traits import Trait
from tilewright.driver.stages import Program
from tilewright.emulators.simulator import interpret
from tilewright.errors import Error
from tilewright.runtime.devices import outputs

# Two or more roundings of the type. That of f32 also allows for sums taken in another order.
TOLERANCES = {"bf16": 2.0**-6, "f16": 2.0**-9, "f32": 2.0**-13}
TOLERANCES |= {name: 2.0**-each.mantissa_bits for name, each in formats.FP8.items()}


def expected_outputs(program: Program, values: Sequence[Any]) -> outputs.Contents:
    """What the interpreter writes for the untransformed program. `values` end as they began."""
    written = outputs.among(program.parameters, values)
    with outputs.preserved(written):
        for launch in program.launches(values):
            interpret(*launch)
        return outputs.read(written)


def tolerance_of(program: Program) -> float:
    """That of the coarsest float type that the program rounds to."""
    module = program.module()
    elements = {
        str(types.element_of(op.result.type))
        for op in inspect.walk(module.operation)
        if ops.has(op, Trait.ELEMENTWISE) or ops.constant.matches(op)
    }
    elements.update(parameter.element for parameter in program.parameters if parameter.written)
    return max(TOLERANCES.get(element, 0.0) for element in {"f32", *elements})


def compare(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: float,
    source: str = "the interpreter's",
) -> float:
    """The largest difference. Raises Error if any is too large."""
    if actual.dtype.kind in "biu":
        wrong, difference = actual != expected, np.zeros(actual.shape)
    else:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        with np.errstate(invalid="ignore"):
            difference = np.where(same, 0.0, abs(actual - expected))
        wrong = ~(difference <= tolerance * _scale(expected))
    if wrong.any():
        first = tuple(int(x) for x in np.unravel_index(wrong.argmax(), wrong.shape))
        raise Error(
            f"check failed: {wrong.sum()} of {wrong.size} elements of '{name}' differ from "
            f"{source}; at {list(first)} it is {actual[first]}, not {expected[first]}"
        )
    return float(difference.max(initial=0))


def _scale(expected: np.ndarray) -> np.ndarray:
    """Rounding errors follow the size of a sum's terms, which its neighbours show better than a
    result that happens to cancel."""
    sizes = np.where(np.isfinite(expected), abs(expected), 0.0)
    mean = sizes.sum() / max(sizes.size, 1)
    return np.maximum(sizes.max(axis=-1, keepdims=True, initial=0), mean)
