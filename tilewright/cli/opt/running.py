"""How `tile-opt` runs its passes on one module, and its two passes that leave tile IR."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from tilewright.dialect import inspect
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.parse import parse
from tilewright.dialect.verifier import verify
from tilewright.driver import lowered, stages, upstream
from tilewright.driver.extensions import Action, Runner, if_unprepared, takes_tile_ir
from tilewright.errors import Error
from tilewright.passes import pipeline
from tilewright.passes.base import Pass


@dataclass(frozen=True)
class Lower(lowered.Lower):
    """Final buffered IR to the NVVM or ROCDL dialect, or portable IR to the CPU's loops."""

    def __call__(self, module: ir.Module) -> None:
        level = inspect.level_of(inspect.functions(module)[0])
        before = {Level.PORTABLE: pipeline.portable_passes, Level.BUFFERED: pipeline.decisions}
        for each in before.get(level, list)():
            each(module)
        verify(module)
        super().__call__(module)


@dataclass(frozen=True)
class MakeBinary:
    """Lowered IR, or final buffered IR, to a gpu.binary with its launch contract."""

    name = "make-binary"

    def __call__(self, module: ir.Module) -> None:
        program = stages.Program.from_text(upstream.with_locations(module), "<module>")
        if program.level == Level.PORTABLE:
            problem = "make-binary takes GPU code; run --pipeline=target=NAME first"
            raise Error(problem, program.place)
        text = program.emit("gpu", program.target(None), pipeline.Options())
        upstream.overwrite(module, ir.Module.parse(text, module.context))


def transformed(
    text: str, filename: str, context: ir.Context, passes: Sequence[Action]
) -> ir.Module:
    """The input has to be tile IR only if one of Tilewright's passes comes first."""
    if passes and takes_tile_ir(passes[0]) and not lowered.may_be_lowered(text):
        runner = Runner(parse(text, filename, context))
    else:
        module = ir.Module.parse(upstream.checked_text(text, filename), context)
        runner = Runner(module, "reading the input")
    is_stock = all(isinstance(each, Pass | Lower | MakeBinary) for each in passes)
    if not is_stock:
        context.load_all_available_dialects()  # a plugin may build the ops of any
    for each in passes:
        with contextlib.nullcontext() if is_stock else if_unprepared(f"the pass '{each.name}'"):
            runner.run(each)
        if isinstance(each, Pass) and not each.imports:
            try:
                verify(runner.module)
            except Error as error:
                raise Error(f"after --{each.name}: {error.message}", error.place) from None
    return runner.module
