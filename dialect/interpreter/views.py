"""Binds arguments to parameters, and finds the elements of a view that an op touches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.dialect import ops
from tilewright.dialect.interpreter.arithmetic import rounded
from tilewright.dialect.interpreter.program import CompiledSteps, Parameter, Step
from tilewright.dialect.ops.traits import Trait


@dataclass(frozen=True, eq=False)
class View:
    parameter: Parameter
    array: np.ndarray


@dataclass(frozen=True)
class Selection:
    """Pairs some positions of a tile with elements of a view."""

    view: View
    chosen: np.ndarray  # a mask of the tile's shape
    indices: Sequence[np.ndarray]  # for each axis of the view; they broadcast to the tile's shape

    @staticmethod
    def at(view: View, indices: Sequence[Any], shape: tuple[int, ...]) -> "Selection":
        """The positions whose indices are in range."""
        chosen = np.ones(shape, np.bool_)
        for index, size in zip(indices, view.array.shape):
            chosen &= (index >= 0) & (index < size)
        return Selection(view, chosen, indices)

    @staticmethod
    def box(step: Step, view: View, offsets: Sequence[Any], shape: tuple[int, ...]) -> "Selection":
        """What an op with `dims` and `offsets` touches."""
        indices = [np.asarray(offset, np.int64) for offset in offsets[: view.array.ndim]]
        dims, fold = step.attributes["dims"], step.attributes.get("fold")
        steps = ops.steps_to(np.indices(shape, sparse=True), dims, fold)
        if (rows := steps.pop(ops.GATHERED, None)) is not None:
            indices = [x[rows] for x in indices]
        for axis, along in steps.items():
            indices[axis] = indices[axis] + along
        selection = Selection.at(view, indices, shape)
        if (axis := step.attributes.get("clipped")) is None:
            return selection
        start, count = offsets[step.attributes["dims"][axis]], offsets[-1]
        if start < 0 or not 0 <= count <= shape[axis]:
            raise step.error(f"a bounded access cannot take {count} lines from line {start}")
        return selection.only(np.indices(shape, sparse=True)[axis] < count)

    def only(self, mask: np.ndarray) -> "Selection":
        return Selection(self.view, self.chosen & mask, self.indices)

    def elements(self) -> tuple[np.ndarray, ...]:
        """An index into the view, in the row-major order of the chosen positions."""
        return tuple(np.broadcast_to(x, self.chosen.shape)[self.chosen] for x in self.indices)

    def read(self) -> Any:
        tile = np.zeros(self.chosen.shape, self.view.array.dtype)
        tile[self.chosen] = self.view.array[self.elements()]
        return tile[()]

    def check_writable(self, step: Step) -> None:
        if self.chosen.any() and not self.view.array.flags.writeable:
            name = self.view.parameter.name
            raise step.error(f"'{name}' is written here, but its array is read-only; pass a copy")

    def write(self, step: Step, tile: Any) -> None:
        if not self.chosen.any():
            return
        self.check_writable(step)
        array, values = self.view.array, np.asarray(tile)[self.chosen]
        if adds(step):
            np.add.at(array, self.elements(), values)
        else:
            array[self.elements()] = values


def adds(step: Step) -> bool:
    """Whether an op that writes a view combines its tile with what is there."""
    return ops.has(step, Trait.ATOMIC) or "adds" in step.attributes


def bind(program: CompiledSteps, arguments: Sequence[Any]) -> list[Any]:
    """The values of the function's arguments."""
    function, parameters = program.function, program.parameters
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise function.error(
            f"the kernel takes {len(parameters)} arguments ({names}), not {len(arguments)}"
        )
    return [
        (_scalar if parameter.sizes is None else _view)(function, parameter, argument)
        for parameter, argument in zip(parameters, arguments)
    ]


def _scalar(function: Step, parameter: Parameter, argument: Any) -> Any:
    dtype = parameter.dtype
    value = argument.item() if isinstance(argument, np.generic) else argument
    if isinstance(value, int | float):
        if dtype.kind not in "bi":
            return rounded(np.float64(value), dtype)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if isinstance(value, int) and low <= value <= high:
            return dtype.type(value)
    raise function.error(f"'{parameter.name}' takes a scalar that fits {dtype}, not {argument!r}")


def _view(function: Step, parameter: Parameter, argument: Any) -> View:
    sizes = parameter.sizes or ()
    given = type(argument).__name__
    if isinstance(argument, np.ndarray):
        given = f"{argument.dtype} of shape {list(argument.shape)}"
        if (argument.dtype, argument.ndim) == (parameter.dtype, len(sizes)) and all(
            size in (None, actual) and actual < 2**31 for size, actual in zip(sizes, argument.shape)
        ):
            return View(parameter, argument)
    shape = ", ".join("under 2^31" if size is None else str(size) for size in sizes)
    raise function.error(
        f"'{parameter.name}' takes a NumPy array of {parameter.dtype} and shape [{shape}], "
        f"not {given}"
    )
