"""Runs one program of a portable or placed function. Layouts change no value at these levels."""

from collections.abc import Callable, Generator, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from tilewright.dialect import attributes, ops
from tilewright.dialect.interpreter import arithmetic, atomics, scaled, tile_ops
from tilewright.dialect.interpreter.atomics import ProgramOrder
from tilewright.dialect.interpreter.program import Block, Step
from tilewright.dialect.interpreter.views import Selection, View
from tilewright.dialect.ops.traits import Trait

# Evaluation is a coroutine, so that warpgroups can wait for one another.
Running = Generator[Any, None, Any]
# Takes the evaluator, the step and its operands. Returns the one result, a tuple of results, or a
# coroutine that returns either.
Rule = Callable[..., Any]


class Evaluator:
    def __init__(self, position: Sequence[int] = (), order: ProgramOrder | None = None) -> None:
        """`position` is what `program_id` or `worker` gives."""
        self.order = order
        self.values: dict[int, Any] = {}
        self.programs_begun = 0  # iterations of loops marked `tile.programs`
        self.position = tuple(map(np.int32, position))
        self.rules = RULES

    def finish(self, block: Block, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Run a block that never waits."""
        for _ in self.run(block, arguments):
            pass
        return self._operands(block.steps[-1])

    def run(self, block: Block, arguments: Sequence[Any]) -> Running:
        """Returns the operands of the block's terminator."""
        self.values.update(zip(block.arguments, arguments))
        for step in block.steps[:-1]:
            results = self.apply(step, self._operands(step))
            if isinstance(results, GeneratorType):
                results = yield from results
            self.values.update(zip(step.results, results if type(results) is tuple else (results,)))
        return self._operands(block.steps[-1])

    def apply(self, step: Step, operands: tuple[Any, ...]) -> Any:
        if step.name not in self.rules:
            raise step.error(f"{step.name} has no meaning at this function's level")
        return self.rules[step.name](self, step, *operands)

    def read(self, step: Step, selection: Selection) -> Any:
        self.among_programs(step, selection)
        return selection.read()

    def write(self, step: Step, selection: Selection, tile: Any) -> None:
        self.among_programs(step, selection)
        selection.write(step, tile)

    def update(self, step: Step, selection: Selection, tile: Any, compared: Any) -> Any:
        self.among_programs(step, selection)
        return atomics.update(step, selection, tile, compared)

    def among_programs(self, step: Step, selection: Selection) -> None:
        if self.order:
            self.order.touch((self.position, self.programs_begun), step, selection)

    def _operands(self, step: Step) -> tuple[Any, ...]:
        return tuple([self.values[number] for number in step.operands])

    def _for(self, step: Step, start: Any, stop: Any, stride: Any, *carried: Any) -> Running:
        if stride <= 0:
            raise step.error(f"this loop's step is {stride}, and must be positive; count upwards")
        ends = [x.operands[0] for x in step.blocks[0].steps if x.name == ops.stop.name]
        for index in range(start, stop, stride):
            self.programs_begun += attributes.PROGRAMS in step.attributes
            carried = yield from self.run(step.blocks[0], (start.dtype.type(index), *carried))
            if any(self.values[x] for x in ends):
                break
        return carried

    def _if(self, step: Step, condition: np.bool_) -> Running:
        branch = 0 if condition else 1
        if branch < len(step.blocks):
            return (yield from self.run(step.blocks[branch], ()))

    def _alone(self, step: Step) -> tuple[Any, ...]:
        """At these levels a launch has no clusters. Only a persistent kernel asks which it is."""
        alone = np.int32(0), np.int32(1)
        return (*alone, *self.position, *alone)[:4]

    def _load(self, step: Step, view: View, *offsets: Any) -> Any:
        return self.read(step, Selection.box(step, view, offsets, step.type.shape))

    def _store(self, step: Step, tile: Any, view: View, *offsets: Any) -> None:
        self.write(step, Selection.box(step, view, offsets, tile.shape), tile)

    def _gather(self, step: Step, view: View, *indices: Any) -> Any:
        return self.read(step, Selection.at(view, indices, step.type.shape))

    def _scatter(self, step: Step, tile: Any, view: View, *indices: Any) -> None:
        self.write(step, Selection.at(view, indices, tile.shape), tile)

    def _atomic(self, step: Step, tile: Any, compared: Any, view: View, *indices: Any) -> Any:
        return self.update(step, Selection.at(view, indices, tile.shape), tile, compared)


def _stateless(rule: arithmetic.Rule) -> Rule:
    return lambda _, *arguments: rule(*arguments)


# The registry of interpretation. `warpgroup.RULES` extends it to buffered IR.
RULES: dict[str, Rule] = {
    **{
        name: _stateless(x)
        for name, x in (arithmetic.RULES | tile_ops.RULES | scaled.RULES).items()
    },
    ops.for_.name: Evaluator._for,
    ops.stop.name: lambda *_: None,
    ops.if_.name: Evaluator._if,
    ops.program_id.name: lambda self, step, *extents: self.position,
    ops.worker.name: lambda self, step: self.position,
    ops.cluster.name: Evaluator._alone,
    ops.cluster_sum.name: lambda self, step, part: part,
    ops.is_leader.name: lambda self, step: np.True_,
    ops.dim.name: lambda self, step, view: np.int32(view.array.shape[step.attributes["axis"]]),
    ops.load.name: Evaluator._load,
    ops.store.name: Evaluator._store,
    **dict.fromkeys(ops.names_with(Trait.INDEXED), Evaluator._scatter),
    ops.gather.name: Evaluator._gather,
    ops.atomic.name: Evaluator._atomic,
}
