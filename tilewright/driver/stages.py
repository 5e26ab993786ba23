"""From tile IR to code, stopping at any stage. This is where the compiler is imported."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, tracing
from tilewright.dialect.context import new_context
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.parse import parse
from tilewright.dialect.targets import back_end_of
from tilewright.dialect.verifier import from_diagnostics, verify
from tilewright.driver import lowered, targets, upstream
from tilewright.driver.isolation import isolated
from tilewright.driver.lowered import back_end
from tilewright.driver.upstream import with_locations
from tilewright.errors import CompileError
from tilewright.lowering import llvm, llvm_amdgpu
from tilewright.lowering.signature import grid_of, parameters_of
from tilewright.passes import pipeline
from tilewright.passes.base import Pass
from tilewright.passes.pipeline import Options
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.devices import libllvm
from tilewright.runtime.host import this_host
from tilewright.runtime.signature import Formula
from tilewright.runtime.storage import cache

LOWERED = ("target", "llvm", "asm", "gpu")  # the stages of text that come after tile IR


def options_from(values: Mapping[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    for name in values:
        if name not in names:
            raise CompileError(f"unknown option '{name}'; choose from {', '.join(names)}")
    return Options(**values)


class Program:
    """One verified kernel. It is kept as text, so that each use transforms a copy of its own."""

    def __init__(self, module: ir.Module) -> None:
        function = only_function(module)
        self.text = with_locations(module)
        self.name: str = attributes.get(function, "sym_name")
        self.parameters = parameters_of(function)
        self.grid = grid_of(function)
        self.level = inspect.level_of(function)
        self.prints = any(map(ops.print_.matches, inspect.walk(function)))
        self.place = inspect.place_of(function)
        self._placed_for = attributes.get(function, attributes.TARGET)
        self._allocated = attributes.get(function, attributes.SHARED_BYTES) is not None

    @classmethod
    def from_text(cls, text: str, filename: str = "<text>") -> "Program":
        if lowered.may_be_lowered(text):
            return LoweredProgram(upstream.checked_text(text, filename))
        return cls(parse(text, filename, new_context()))

    def module(self) -> ir.Module:
        return ir.Module.parse(self.text, new_context())

    def launches(self, accepted: Sequence[Any]) -> list[tuple["Program", Sequence[Any]]]:
        """The kernels that a call runs, with their arguments: a chain's are several."""
        return [(self, accepted)]

    def only_kernel(self) -> "Program":
        return self

    def target(self, asked: str | None) -> str:
        """Placed IR names its own target."""
        return targets.chosen(self._placed_for if asked is None else asked)

    def final_ir(self, target: str, options: Options) -> str:
        """The tile IR that a back end takes, with locations. A GPU's is lowered too, since that is
        the last step that can refuse a program."""
        module = self._transformed(target, options)
        text = with_locations(module)
        if target != "cpu":
            back_end(target).generate(module, "target")
        return text

    def emit(self, stage: str, target: str, options: Options) -> str:
        """The text of any stage but `binary`."""
        if stage == "gpu":
            return str(gpu_module(self.compile(target, options)))
        if stage == "target":
            lowered.Lower()(module := self._transformed(target, options))
            return str(module)
        if stage in LOWERED:
            return back_end(target).generate(self._transformed(target, options), stage)
        if stage == "tile":
            return str(self.module())
        if target == "cpu":
            raise CompileError(f"only GPU code has a {stage} stage; choose a GPU target")
        if stage == "scheduled" and self.level is Level.BUFFERED:
            raise CompileError("buffered IR is past the scheduled stage", self.place)
        return str(self._transformed(target, options, buffered=stage == "buffered"))

    def compile(self, target: str, options: Options, link: bool = True) -> Artifact:
        key = self.text, repr(options)
        return stored_artifact(key, target, link, lambda: self._compile(target, options))

    def _compile(self, target: str, options: Options) -> Artifact:
        return lower(self._transformed(target, options), target, options, self.grid)

    def _transformed(self, target: str, options: Options, buffered: bool = True) -> ir.Module:
        module = self.module()
        for each in self.passes(target, options, buffered):
            each(module)
        verify(module)
        return module

    def passes(self, target: str, options: Options, buffered: bool) -> Iterable[Pass]:
        """Those that remain, from the program's level."""
        if self.level is Level.PORTABLE:
            yield from pipeline.portable_passes(target, options)
            if target == "cpu":
                return
            yield from pipeline.scheduling_passes(target, options)
        else:
            self._check_resumable(target, options)
        if self.level is Level.BUFFERED:
            yield from pipeline.decisions()
        elif buffered:
            yield from pipeline.buffering_passes(options)

    def _check_resumable(self, target: str, options: Options) -> None:
        if target != self._placed_for:
            problem = f"is for {self._placed_for}, not {target}"
        elif options != Options():
            problem = "has its schedule already, so it takes no options"
        elif self.level is Level.BUFFERED and not self._allocated:
            problem = "has not been through all the buffering passes"
        else:
            return
        raise CompileError(f"this {self.level} IR {problem}; start from portable IR", self.place)


class LoweredProgram(Program):
    """What the pass `lower` left, and others may have edited. `text` is still its tile IR."""

    def __init__(self, text: str) -> None:
        source = lowered.source_of(ir.Module.parse(text, new_context()))
        super().__init__(source)
        self.lowered_text, self._placed_for = text, lowered.target_of(source)

    def passes(self, target: str, options: Options, buffered: bool) -> Iterable[Pass]:
        self._check_resumable(target, options)
        return ()

    def emit(self, stage: str, target: str, options: Options) -> str:
        if stage not in LOWERED:
            raise CompileError(f"lowered IR is past the {stage} stage", self.place)
        if stage == "gpu":
            return super().emit(stage, target, options)
        module, edit = self._transformed(target, options), lowered.edit_to(self.lowered_text)
        if stage == "target":
            return str(ir.Module.parse(self.lowered_text, new_context()))
        return _from_edited(lambda: back_end(target).generate(module, stage, edit))

    def compile(self, target: str, options: Options, link: bool = True) -> Artifact:
        module, edit = self._transformed(target, options), lowered.edit_to(self.lowered_text)

        def build() -> Artifact:
            return _from_edited(lambda: lower(module, target, options, self.grid, edit))

        return stored_artifact((self.lowered_text, repr(self.grid)), target, link, build, edit)


def _from_edited(generate: Callable[[], Any]) -> Any:
    """LLVM aborts on what it cannot select."""

    def checked() -> Any:
        try:
            return generate()
        except ir.MLIRError as failure:
            error = from_diagnostics(failure)
            raise CompileError(f"cannot generate code: {error.message}", error.place) from None

    return isolated("generating code from the edited module", checked)


def gpu_module(artifact: Artifact) -> ir.Module:
    from tilewright.lowering import gpu_binary  # its dialect is slow to import

    return gpu_binary.module_of(artifact, new_context())


def only_function(module: ir.Module) -> ir.Operation:
    functions = inspect.functions(module)
    if len(functions) != 1:
        raise CompileError(
            f"a program is one func.func, but this module has {len(functions)}",
            inspect.place_of(functions[1] if functions else module.operation),
        )
    return functions[0]


def stored_artifact(
    source: Sequence[str],
    target: str,
    link: bool,
    build: Callable[[], Artifact],
    edit: llvm.Edit = llvm.unedited,
) -> Artifact:
    """What `build` gives, which `source` and the tools must decide, by way of the cache.

    The emulator reads only AMD code's assembly, so its binary is a step of its own.
    """
    amd = llvm_amdgpu.version() if back_end_of(target) == "rocdl" else ""
    key = *source, target, libllvm.version(), amd, back_end(target).identity()
    artifact = _cached(key, build)
    if link and amd:
        return _cached((*key, "linked"), lambda: _linked(artifact, edit))
    return artifact


def _cached(key: Sequence[str], build: Callable[[], Artifact]) -> Artifact:
    """Whoever follows a compile's steps wants them to happen."""
    return build() if tracing.OBSERVER.get() else cache.cached(key, build)


def lower(
    module: ir.Module, target: str, options: Options, grid: Formula, edit: llvm.Edit = llvm.unedited
) -> Artifact:
    """From final tile IR to an artifact, which for AMD is not yet linked."""
    function, final = only_function(module), with_locations(module)
    remarks = attributes.get(function, attributes.REMARKS, ())
    if target == "cpu" and options not in (Options(), Options(roles=True)):
        remarks += ("options steer GPU schedules, and the cpu target has none",)
    stage = "unlinked" if back_end_of(target) == "rocdl" else "binary"
    code = back_end(target).generate(module, stage, edit)
    code = dataclasses.replace(
        code,
        remarks=tuple(dict.fromkeys(remarks + code.remarks)),
        remark_places=attributes.get(function, attributes.REMARK_PLACES, ()),
        grid=grid,
    )
    name, host = attributes.get(function, "sym_name"), this_host() if target == "cpu" else None
    return Artifact(name, target, parameters_of(function), code, final, host)


def _linked(artifact: Artifact, edit: llvm.Edit) -> Artifact:
    module = ir.Module.parse(artifact.ir, new_context())
    binary = back_end(artifact.target).link(module, artifact.code.assembly, edit)
    return dataclasses.replace(artifact, code=dataclasses.replace(artifact.code, binary=binary))
