"""Runs one case, and prints a line for each kernel that it launches.

It has a process of its own, since a kernel that hangs or faults takes its context with it.
"""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.driver.variant import Variant
from tilewright.emulators.simulator import simulate, simulator_for
from tilewright.errors import Error
from tilewright.jit.kernel import INTERCEPTOR
from tilewright.jit.specialiser import Specialiser
from tilewright.runtime import simulation
from tilewright.runtime.arrays import HOST
from tilewright.runtime.devices import gpus, outputs, staging
from tilewright.runtime.variables import setting
from tilewright.tools import check
from tilewright.tools.selftest.cases import CASES
from tilewright.tools.tune.timing import median_seconds


def run_case(name: str, target: str, emulate: bool) -> None:
    """Raises Error at the first kernel that fails."""

    def launch(kernel: Specialiser, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        call, fixed = kernel.flatten(positional, named)
        print(f"{kernel.name}: ", end="", flush=True)
        variant = kernel.variant_for(call, fixed, target)
        with setting(simulation.ACTIVE, None):
            print(_checked(variant, variant.signature.accept(call.values), emulate), flush=True)

    # Nothing is simulated, but the library then chooses the target's tiles for host arrays.
    with simulate(target), setting(INTERCEPTOR, launch):
        CASES[name]()


def _checked(variant: Variant, accepted: list[Any], emulate: bool) -> str:
    program, target = variant.program, variant.target
    expected, tolerance = check.expected_outputs(program, accepted), check.tolerance_of(program)
    if emulate:
        variant.simulate(simulator_for(target, emulate), accepted)
    else:
        variant.artifact(*accepted)
    written = outputs.among(program.parameters, accepted)
    actual = outputs.read(written)
    error = max((check.compare(x, actual[x], expected[x], tolerance) for x in actual), default=0)
    if emulate:
        return f"within {error:.2g}"
    with outputs.preserved(written), _placed(variant, accepted) as placed:
        launches = [lambda: variant.artifact(*placed)]
        (seconds,) = median_seconds(launches, placed, lambda: None, lambda: None)
    return f"within {error:.2g}, {seconds * 1e6:.1f} us"


def _placed(variant: Variant, accepted: list[Any]) -> contextlib.AbstractContextManager[list[Any]]:
    if variant.target == "cpu":
        return contextlib.nullcontext(accepted)
    return staging.staged(gpus.running(variant.target, HOST), variant.program.parameters, accepted)


if __name__ == "__main__":
    try:
        run_case(sys.argv[1], sys.argv[2], "--emulate" in sys.argv[3:])
    except Error as failure:
        sys.exit(str(failure))
