"""A .py or .mlir file as a kernel with example arguments."""

import math
import types
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mlir import ir

from tilewright.cli import python_files, reading
from tilewright.dialect import attributes, inspect
from tilewright.driver import imports
from tilewright.driver.stages import options_from
from tilewright.driver.variant import Variant
from tilewright.errors import Error, Place, by_default_at
from tilewright.jit.kernel import Kernel
from tilewright.runtime import arguments
from tilewright.runtime.arrays import Array, describe
from tilewright.runtime.elements import DTYPES, FLOATS, FP8, WIDTHS
from tilewright.runtime.signature import Parameter
from tilewright.runtime.specialise import ALIGNMENT

MAX_EXAMPLE_ELEMENTS = 1 << 28


class PythonSource:
    """A kernel from a Python file. Its example gives the arguments that the user does not."""

    def __init__(self, path: str, name: str | None, options: Mapping[str, Any]) -> None:
        module = python_files.executed(path, "__tilewright_main__")
        with python_files.located(path):
            self.kernel = _chosen_kernel(path, module, name).with_options(**options)
            self._specialiser = specialiser = self.kernel.specialiser
            self._example = specialiser.example_arguments() if specialiser.family.example else {}
        self.constants = tuple(specialiser.constants)
        self.names = (*specialiser.names, *self.constants)

    def element(self, name: str) -> str | None:
        """The element type that the example gives a parameter, if it does."""
        value = self._example.get(name)
        if hasattr(value, "__dlpack__") or isinstance(value, Array):
            return describe(value, name).element
        return "f32" if isinstance(value, float) else None

    def example(self, given: Collection[str]) -> dict[str, Any]:
        """Arguments by name, covering those that are not `given`."""
        return dict(self._example)

    def bind(self, named: Mapping[str, Any], target: str | None) -> tuple[Variant, list[Any]]:
        """The kernel for these arguments, and the described run-time ones."""
        with by_default_at(self._specialiser.place):
            call, _ = self._specialiser.flatten((), named)
            return self._specialiser.variant_on((), named, target), call.values


def _chosen_kernel(path: str, module: types.ModuleType, name: str | None) -> Kernel:
    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    if not kernels:
        problem = "the file has no kernel; put @tilewright.kernel on a top-level function"
        raise Error(problem, Place(path, 1))
    if name in kernels:
        return kernels[name]
    if name is None and len(set(kernels.values())) == 1:
        return next(iter(kernels.values()))
    problem = "has several kernels" if name is None else f"has no kernel '{name}'"
    raise Error(f"{path} {problem}; choose with --kernel from {', '.join(kernels)}")


class MlirSource:
    """A kernel from MLIR text. `tile.example` or a static shape gives seeded random arguments."""

    constants: tuple[str, ...] = ()

    def __init__(
        self, path: str, name: str | None, options: Mapping[str, Any], target: str | None
    ) -> None:
        self._program = imports.read(reading.read_mlir(path), path, target, name)
        self._options = options_from(options)
        self._parameters = {parameter.name: parameter for parameter in self._program.parameters}
        self.names = tuple(self._parameters)

    def element(self, name: str) -> str | None:
        return self._parameters[name].element

    def example(self, given: Collection[str]) -> dict[str, Any]:
        module = self._program.module()
        function = inspect.Op(ir.SymbolTable(module.operation)[self._program.name])
        example = {}
        for seed, (name, argument) in enumerate(zip(self.names, inspect.body(function).arguments)):
            parameter = self._parameters[name]
            stated = attributes.of_argument(argument, attributes.EXAMPLE, parameter.shape)
            if parameter.shape is not None and not _is_shape(stated):
                # The verifier checks a kernel's arguments, but not a host function's.
                raise inspect.error_at(
                    function, f"the tile.example of '{name}' is no list of sizes"
                )
            if stated is None or (parameter.shape is not None and None in stated):
                if name in given:
                    continue
                flags = "--input" if parameter.shape is None else "--input or --zeros"
                raise inspect.error_at(
                    function, f"'{name}' has no tile.example; add one, or give it with {flags}"
                )
            if parameter.shape is not None:
                read = inspect.is_read(argument) or (
                    inspect.is_host(function) and not name.startswith("result")
                )
                with by_default_at(self._program.place):
                    stated = _example_array(parameter, stated, seed if read else None)
            example[name] = stated
        return example

    def variant(self, target: str | None) -> Variant:
        return Variant(self._program, self._program.target(target), self._options)

    def bind(self, named: Mapping[str, Any], target: str | None) -> tuple[Variant, list[Any]]:
        with by_default_at(self._program.place):
            values = [_laid_out(named[name], each) for name, each in self._parameters.items()]
            return self.variant(target), arguments.described(self.names, values)


def _is_shape(sizes: Any) -> bool:
    return isinstance(sizes, tuple) and all(x is None or (type(x) is int and x >= 0) for x in sizes)


def _example_array(parameter: Parameter, shape: tuple[int, ...], seed: int | None) -> np.ndarray:
    """Random, or zeros if there is no seed."""
    if math.prod(max(size, 1) for size in shape) > MAX_EXAMPLE_ELEMENTS:
        raise Error(
            f"the example of '{parameter.name}' has shape {shape}, but examples hold at most "
            f"{MAX_EXAMPLE_ELEMENTS} elements; make it smaller"
        )
    dtype, random = DTYPES[parameter.element], np.random.default_rng(seed)
    if seed is None:
        return np.zeros(shape, dtype)
    if parameter.element in FLOATS + FP8:
        return random.standard_normal(shape, np.float32).astype(dtype)
    # Small, so that they are in range where they serve as indices or lengths.
    return random.integers(0, 2 if parameter.element == "i1" else 8, shape, np.int8).astype(dtype)


def _laid_out(value: Any, parameter: Parameter) -> Any:
    """A copy of an array with the strides that the parameter states: a file has no say in those."""
    static, width = parameter.strides, WIDTHS[parameter.element]
    if parameter.shape == (1,) and isinstance(value, np.generic):  # from a file with no axes
        value = value.reshape(1)
    if static is None or not isinstance(value, np.ndarray):
        return value
    if (value.ndim, value.dtype) != (len(static), DTYPES[parameter.element]):
        return value  # for the launch to refuse
    reaches = [max(size - 1, 0) * (stride or 0) for size, stride in zip(value.shape, static)]
    extent, quantum = 1 + sum(map(abs, reaches)), ALIGNMENT // width
    strides: list[int] = []
    for size, stride in zip(reversed(value.shape), reversed(static)):
        if stride is None:
            stride = -(-extent // quantum) * quantum if parameter.aligned else extent
            extent = stride * max(size, 1)
        strides.insert(0, stride * width)
    if extent > max(2 * value.size, MAX_EXAMPLE_ELEMENTS):
        raise Error(
            f"the strides of '{parameter.name}' spread it over {extent} elements, which is more "
            "than this command allocates; call the kernel from Python"
        )
    offset = -sum(reach for reach in reaches if reach < 0) * width
    copy = np.ndarray(value.shape, value.dtype, np.zeros(extent, value.dtype), offset, strides)
    copy[...] = value
    return copy


Source = PythonSource | MlirSource


def kind_of(path: str) -> type[Source] | None:
    kinds: dict[str, type[Source]] = {
        ".py": PythonSource,
        ".mlir": MlirSource,
        ".mlirbc": MlirSource,
    }
    return kinds.get(Path(path).suffix.lower())


def open_source(
    path: str, name: str | None, options: Mapping[str, Any], target: str | None
) -> Source:
    """Linalg is tiled as it is read, for `target`."""
    if (kind := kind_of(path)) is None:
        raise Error(f"{path} is neither a .py nor a .mlir file")
    if kind is MlirSource:
        return MlirSource(path, name, options, target)
    return PythonSource(path, name, options)
