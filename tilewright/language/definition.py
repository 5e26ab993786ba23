"""A Python function as a kernel: its parameters, and the portable tile IR that it builds."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError, Place
from tilewright.language import active
from tilewright.language.evaluator import calls, source
from tilewright.language.evaluator.frame import Build
from tilewright.language.guards.changes import Changes
from tilewright.language.guards.reads import Reads
from tilewright.language.values import dtypes
from tilewright.language.values.tile import RunTimeValue, Tile, describe
from tilewright.language.values.view import View
from tilewright.runtime.signature import Parameter

if TYPE_CHECKING:
    from mlir import ir

    from tilewright.language.values.builder import Handle


class KernelDefinition:
    """Positional parameters are arrays and scalars; keyword-only ones are compile-time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"a kernel must be a Python function, not {describe(function)}")
        self._function = function
        self._code, self._file = function.__code__, source.file_of(function)
        self.place = Place(self._file.name, function.__code__.co_firstlineno)
        self.name: str = function.__name__
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise CompileError("a kernel cannot be `async`; use a plain `def`", self.place)
        for p in parameters:
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                raise CompileError(f"a kernel cannot take `{p}`; name each parameter", self.place)
        self.runtime_names = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        self.constants = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def build(
        self,
        parameters: Sequence[Parameter],
        constants: Mapping[str, object],
        context: "ir.Context",
        arrange: Callable[[list[RunTimeValue]], Sequence[Any]] | None = None,
        reads: Reads | None = None,
    ) -> "ir.Module":
        """Portable tile IR for these parameter types and compile-time values.

        `arrange` makes the positional arguments from the parameters' values, where they differ.
        What the kernel reads outside itself is recorded in `reads`.
        """
        from tilewright.language.values.builder import Builder  # importing MLIR takes a second

        if arrange is None:
            self._check_count(parameters)
        self._check_elements(parameters)
        variables = self._complete(constants)
        reads = reads or Reads()
        for outside in (self._function, *variables.values()):
            reads.mark(outside)
        with context:
            builder = Builder(self.name, parameters, self.place)
            values = list(map(_argument, parameters, builder.body.arguments))
            try:
                with active.building(build := Build(builder, reads, Changes(reads))):
                    variables.update(zip(self.runtime_names, (arrange or list)(values)))
                    self._run(build, variables)
                builder.emit("func.return", [])
            finally:
                builder.close()
        return builder.module

    def _run(self, build: Build, variables: dict[str, Any]) -> None:
        code = self._function.__code__
        if not source.is_ours(self._function.__module__):
            build.reads.read(getattr, self._function, "__code__")  # a notebook may reload it
        file = self._file if code is self._code else source.file_of(self._function)
        if (node := file.find(code)) is None:
            raise CompileError(
                f"cannot find the source of the kernel `{self.name}` in {self._file.name}; "
                + source.REMEDY,
                self.place,
            )
        calls.Closure(build, file, node, self._function, (), {}).run(variables, ())

    def _check_count(self, parameters: Sequence[Parameter]) -> None:
        if len(parameters) != len(self.runtime_names):
            raise CompileError(
                f"`{self.name}` takes {len(self.runtime_names)} arrays and scalars "
                f"({', '.join(self.runtime_names)}), not {len(parameters)}",
                self.place,
            )

    def _check_elements(self, parameters: Sequence[Parameter]) -> None:
        for parameter in parameters:
            if parameter.element not in dtypes.BY_NAME:
                raise CompileError(
                    f"`{parameter.name}` holds {parameter.element}, which kernels cannot take; "
                    f"convert it to one of {', '.join(map(str, dtypes.BY_NAME.values()))}",
                    self.place,
                )

    def _complete(self, constants: Mapping[str, object]) -> dict[str, Any]:
        """Every compile-time parameter's value."""
        values = {**self.constants, **constants}
        for name, value in values.items():
            if name not in self.constants:
                raise CompileError(
                    f"`{self.name}` has no compile-time parameter `{name}`; "
                    f"it has {', '.join(self.constants) or 'none'}",
                    self.place,
                )
            if value is inspect.Parameter.empty:
                raise CompileError(
                    f"`{self.name}` needs a value for its compile-time parameter `{name}`",
                    self.place,
                )
        return values


def _argument(parameter: Parameter, handle: "Handle") -> RunTimeValue:
    dtype = dtypes.BY_NAME[parameter.element]
    if parameter.shape is None:
        return Tile(handle, dtype)
    return View(handle, parameter.name, dtype, parameter.shape)
