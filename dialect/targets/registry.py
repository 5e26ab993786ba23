"""Finds a target by its name."""

from tilewright.dialect.targets.amd import GFX942, GFX950
from tilewright.dialect.targets.nvidia import (
    SM_70,
    SM_75,
    SM_80,
    SM_86,
    SM_90A,
    SM_100A,
    SM_100F,
    SM_120A,
    SM_120F,
)
from tilewright.dialect.targets.target import Target
from tilewright.errors import CompileError

_NVIDIA = SM_90A, SM_100F, SM_100A, SM_120F, SM_120A, SM_80, SM_86, SM_75, SM_70
GPU_TARGETS = {target.name: target for target in (*_NVIDIA, GFX942, GFX950)}


def table_for(name: str) -> Target | None:
    """None for the CPU, which needs no table."""
    return None if name == "cpu" else gpu_target(name)


def lineage(name: str) -> list[str]:
    """The targets whose defaults it takes, then itself."""
    table = table_for(name)
    return [*(lineage(table.defaults_from) if table and table.defaults_from else ()), name]


def back_end_of(name: str) -> str:
    return "cpu" if name == "cpu" else gpu_target(name).back_end


def gpu_target(name: str) -> Target:
    if name not in GPU_TARGETS:
        raise CompileError(f"unknown GPU target '{name}'; choose from {', '.join(GPU_TARGETS)}")
    return GPU_TARGETS[name]
