"""Runs a function once for each of its programs, workers or clusters."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tilewright.dialect import attributes, inspect, ops
from tilewright.dialect.interpreter import views
from tilewright.dialect.interpreter.atomics import ProgramOrder
from tilewright.dialect.interpreter.evaluator import Evaluator
from tilewright.dialect.interpreter.program import Block, CompiledSteps, Step
from tilewright.dialect.interpreter.warpgroup import run_cluster
from tilewright.dialect.interpreter.worker import Launch
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.targets import Sync
from tilewright.errors import SimulationError


def run(module: ir.Module, arguments: Sequence[Any], *, workers: int = 2, seed: int = 0) -> None:
    """Run a verified module's one function on NumPy arrays, in place, and Python scalars.

    A function with `tile.worker` runs `workers` times, in its clusters if their size divides
    that. `seed` chooses the order of programs, and how a buffered function's warpgroups
    interleave. Raises SimulationError on undefined behaviour.
    """
    run_loaded(load(module), arguments, workers, seed)


def load(module: ir.Module) -> CompiledSteps:
    """The module's one function as it is now, for any number of runs."""
    functions = inspect.functions(module)
    if len(functions) != 1:
        raise SimulationError(f"the module must have one function to run, not {len(functions)}")
    is_buffered = inspect.level_of(functions[0]) == Level.BUFFERED
    if is_buffered and Sync.LOAD_COUNTER in (target := inspect.target_of(functions[0])).sync:
        raise SimulationError(f"buffered {target.name} IR runs as assembly, in the emulator")
    with module.context:
        return CompiledSteps.decode(functions[0])


def run_loaded(program: CompiledSteps, arguments: Sequence[Any], workers: int, seed: int) -> None:
    if workers < 1:
        raise SimulationError(f"workers must be at least 1, not {workers}")
    with np.errstate(all="ignore"):
        values = views.bind(program, arguments)
        positions = _positions(program, values, workers, backwards=seed % 2 == 1)
        if program.level == Level.BUFFERED:
            launch, chance = Launch(program, values), random.Random(seed)
            size = program.function.attributes.get(attributes.CLUSTER, 1)
            for cluster in zip(*[positions] * (1 if workers % size else size)):
                run_cluster(launch, cluster, chance)
        else:
            order = ProgramOrder.of(program, values)
            for position in positions:
                Evaluator(position, order).finish(program.body, values)


def _positions(
    program: CompiledSteps, values: Sequence[Any], workers: int, backwards: bool
) -> Iterator[Sequence[Any]]:
    """What `program_id` or `worker` gives in each run of the function."""
    direction = -1 if backwards else 1
    if grids := program.find(ops.program_id.name):
        extents = _extents(program, grids[0], values)
        for number in range(math.prod(extents))[::direction]:
            yield np.unravel_index(number, extents, order="F")
    elif program.find(ops.worker.name) or attributes.CLUSTER in program.function.attributes:
        for index in range(workers)[::direction]:
            yield index, workers
    else:
        yield ()


def _extents(program: CompiledSteps, grid: Step, values: Sequence[Any]) -> list[int]:
    """Runs only the steps that the extents need: an empty grid must have no effects."""
    steps, needed = [grid], set(grid.operands)
    for step in reversed(program.body.steps):
        if needed.intersection(step.results):
            steps.insert(0, step)
            needed.update(number for inner in step.walk() for number in inner.operands)
    results = Evaluator().finish(Block(program.body.arguments, tuple(steps)), values)
    extents = [max(int(extent), 0) for extent in results]
    if math.prod(extents) >= 2**31:
        raise grid.error(
            f"the grid {extents} has {math.prod(extents)} programs, and must have under 2^31; "
            "give each program more work"
        )
    return extents
