"""The flags that show a compile's steps, on standard error."""

import argparse
import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilewright.dialect import tracing

if TYPE_CHECKING:
    from mlir import ir

FLAGS = {
    "--print-ir-after-all": "print the IR after each pass, on standard error",
    "--timing": "print the time that each step takes, on standard error",
}


@contextlib.contextmanager
def following(request: argparse.Namespace, locations: bool = False) -> Iterator[None]:
    """Show the steps that run in this block, as the flags ask."""
    times: dict[str, float] = defaultdict(float)

    def observe(name: str, seconds: float, module: "ir.Module | None") -> None:
        times[name] += seconds
        if request.print_ir_after_all and module is not None:
            text = module.operation.get_asm(enable_debug_info=locations)
            print(f"// ----- IR after {name}", text, sep="\n", file=sys.stderr)

    token = tracing.OBSERVER.set(observe if request.print_ir_after_all or request.timing else None)
    try:
        yield
    finally:
        tracing.OBSERVER.reset(token)
        if request.timing and times:
            print(*_table(times), sep="\n", file=sys.stderr)


def _table(times: dict[str, float]) -> Iterator[str]:
    total = sum(times.values())
    for name, seconds in [*times.items(), ("total", total)]:
        yield f"{1000 * seconds:9.1f} ms {seconds / total:7.1%}  {name}"
