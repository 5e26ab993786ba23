"""`tilewright.tune`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.driver import targets, user_code
from tilewright.errors import Error
from tilewright.jit import choices, compiler, spaces
from tilewright.jit.kernel import INTERCEPTOR, Kernel
from tilewright.jit.specialiser import Specialiser
from tilewright.runtime import simulation
from tilewright.runtime.arguments import device_of
from tilewright.runtime.arrays import HOST
from tilewright.runtime.replay import replays
from tilewright.runtime.variables import setting
from tilewright.tools.tune.report import Report
from tilewright.tools.tune.search import INTERPRETER, Reference, Search


def tune(
    program: Callable[..., Any],
    target: str | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    space: spaces.Space | None = None,
    reference: Reference = None,
) -> list[Report]:
    """Call a kernel, or a function that calls kernels, and first tune each kernel that it launches.

    Later calls like these use what is found. `arguments` are by name, and a kernel's default to its
    example. `space` adds to a kernel's own. `reference` is a function that writes the outputs as
    the kernel should, or "interpreter". With a GPU `target`, host arrays are timed on that GPU.
    """
    if not callable(program):
        raise Error(f"tune takes a kernel or a function, not a {type(program).__name__}")
    arguments = compiler.named_arguments(program, arguments)
    if not (reference is None or callable(reference) or str(reference) == INTERPRETER):
        raise Error(f"reference is {reference!r}; it must be a function or '{INTERPRETER}'")
    if callable(reference) and not isinstance(program, Kernel):
        raise Error("a reference function stands for one kernel; tune that kernel, or give none")
    asked = None if target is None else targets.known(target)
    added = spaces.checked({} if space is None else space)
    reports: dict[choices.Key, Report] = {}

    def tune_and_launch(
        kernel: Specialiser, positional: Sequence[Any], named: Mapping[str, Any]
    ) -> None:
        if simulator := simulation.ACTIVE.get():
            raise Error(
                f"a simulated {simulator.target} cannot be timed; tune outside tilewright.simulate"
            )
        call, fixed = kernel.flatten(positional, named)
        device = device_of(call.names, call.values)
        chosen = asked or targets.target_on(device)
        if chosen == "cpu" and device != HOST:
            raise Error(f"the cpu target takes host arrays, and these are on {device}")
        with setting(INTERCEPTOR, None):  # a reference may call kernels too
            search = Search(kernel, positional, named, chosen)
            if search.key not in reports:
                whole = spaces.checked({**kernel.family.space, **added})
                reports[search.key] = search.run(whole, reference or kernel.family.reference)
        kernel.variant_for(call, fixed, chosen).artifact(*call.values)

    name = getattr(program, "__name__", "the function")
    replays.forget()  # a replayed call would reach no kernel
    with setting(INTERCEPTOR, tune_and_launch), user_code.blaming_for_exceptions(f"tuning {name}"):
        program(**arguments)
    if not reports:
        raise Error(f"{name} called no kernel to tune")
    return list(reports.values())
