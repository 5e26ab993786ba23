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
        arrange: Callable[[list[RunTimeValue]], Sequence[Any]] = list,
        reads: Reads | None = None,
    ) -> "ir.Module":
        """Portable tile IR for these parameter types and compile-time values.

        `arrange` makes the positional arguments from the parameters' values, where they differ.
        What the kernel reads outside itself is recorded in `reads`.
        """
        from tilewright.language.values.builder import Builder  # importing MLIR takes a second

        variables = {**self.constants, **constants}
        reads = reads or Reads()
        for outside in (self._function, *variables.values()):
            reads.mark(outside)
        with context:
            builder = Builder(self.name, parameters, self.place)
            values = list(map(_argument, parameters, builder.body.arguments))
            try:
                with active.building(build := Build(builder, reads, Changes(reads))):
                    variables.update(zip(self.runtime_names, arrange(values)))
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


def _argument(parameter: Parameter, handle: "Handle") -> RunTimeValue:
    dtype = dtypes.BY_NAME[parameter.element]
    if parameter.shape is None:
        return Tile(handle, dtype)
    return View(handle, parameter.name, dtype, parameter.shape)
