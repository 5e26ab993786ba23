"""`tilewright.explain`, and the report that it gives."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.driver.variant import Variant
from tilewright.jit import compiler
from tilewright.passes.buffering.bufferize import Bufferize
from tilewright.passes.buffering.expand import Expand
from tilewright.passes.placement.assign_layouts import AssignLayouts
from tilewright.runtime.artifact import Artifact
from tilewright.tools.explain import (
    conflicts,
    cycles,
    instructions,
    page,
    steps,
    tables,
    tile_layouts,
)
from tilewright.tools.explain.facts import VERSION, Facts, Loop, Role
from tilewright.tools.explain.names import keep_names, line_of


class Report(Facts):
    """What the compiler decided about a kernel. Its attributes are the keys of its JSON."""

    def __str__(self) -> str:
        return tables.as_text(self)

    def __repr__(self) -> str:
        return f"<report on {self.kernel} for {self.target}>"

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=2)

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.as_html(self)


def explain(
    program: Any,
    target: str | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    kernel: str | None = None,
    **options: Any,
) -> Report:
    """Compile as `tilewright.compile` does, and report what was decided. It needs no GPU."""
    return report_on(compiler.variant_of(program, target, arguments, options, kernel))


def report_on(variant: Variant) -> Report:
    """The passes run once more, on a copy, because some facts last only until a later one."""
    if (kernel := variant.program.only_kernel()) is not variant.program:
        variant = Variant(kernel, variant.target, variant.options)
    artifact, module = variant.unlinked, variant.program.module()
    (function,) = inspect.functions(module)
    loops: list[Loop] = []
    dots = None
    with module.context:
        conflicts.number_ops(function)  # for IR that is expanded already
    for each in variant.program.passes(variant.target, variant.options, buffered=True):
        with module.context:
            if isinstance(each, AssignLayouts):
                tile_layouts.mark_as_written(function)
            elif isinstance(each, Bufferize):
                loops = [
                    dataclasses.replace(loop, model=cycles.model_of(op, artifact))
                    for op, loop in steps.mark_loops(function).items()
                ]
            elif isinstance(each, Expand):
                keep_names(function)
                steps.mark_ops(function)
                conflicts.number_ops(function)
                dots = tile_layouts.dots(function)
        each(module)
        if isinstance(each, AssignLayouts):
            with module.context:
                tile_layouts.mark_transposed(function)

    common = artifact.name, artifact.target, line_of(function), artifact.remarks
    with module.context:
        if artifact.target == "cpu":
            return Report(*common, tile_layouts.dots(function), artifact.code.scratch_bytes)
        return Report(
            *common,
            tile_layouts.dots(function) if dots is None else dots,
            shared_bytes=artifact.shared_bytes,
            shared_limit=inspect.target_of(function).shared_bytes,
            spill_bytes=artifact.spill_bytes,
            scalar_spills=artifact.code.scalar_spills,
            roles=_roles(function, artifact),
            loops=steps.with_pipelines(loops, function),
            other_waits=steps.other_waits(function),
            shared_tiles=tile_layouts.shared_tiles(function),
            accesses=conflicts.accesses(function),
            mix=instructions.mix(artifact),
            orders=instructions.orders(artifact),
        )


def _roles(function: ir.Operation, artifact: Artifact) -> tuple[Role, ...]:
    """A role has the registers that it asks for, or else those that the assembler gave to all."""
    asking = filter(ops.set_registers.matches, inspect.walk(function))
    asked = {steps.role_of(op): attributes.get(op, "count") for op in asking}
    group = inspect.target_of(function).group_warps
    return tuple(
        Role(name, warps, warps // group, asked.get(name, artifact.registers))
        for name, key in (("load", attributes.LOAD_WARPS), ("math", attributes.WARPS))
        if (warps := attributes.get(function, key))
    )
