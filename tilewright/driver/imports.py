"""Programs from any MLIR that converts to tile IR: linalg, several functions, and upstream ops."""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, parse
from tilewright.dialect.context import new_context
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.verifier import verify
from tilewright.driver import targets, upstream
from tilewright.driver.isolation import isolated
from tilewright.driver.stages import Program
from tilewright.errors import CompileError, Place, by_default_at
from tilewright.lowering import host_function
from tilewright.lowering.signature import parameters_of
from tilewright.passes import pipeline
from tilewright.passes.importing.inline_calls import callee_of
from tilewright.runtime.arguments import Signature
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.chain import Chain, HostFunction
from tilewright.runtime.signature import Parameter

_FOREIGN = re.compile(
    r"\b(?:linalg|memref|tensor)\.[a-z]|\bcall\b|(?:: |x|to )index\b|memref<[a-z]"
    r"|func\.func[^\n]*(?:tensor<|-> \(?memref)|\.host\b|\breturn(?: +|\"\()%"
)


class ChainProgram:
    """A host function and its kernels. It answers what the commands ask of a `Program`."""

    level = Level.PORTABLE

    def __init__(
        self, function: HostFunction, kernels: Sequence[Program], outline: str, place: Place | None
    ) -> None:
        self.function, self.kernels, self.place = function, kernels, place
        self.name, self.parameters = function.name, function.parameters
        self.text = outline  # the whole module

    def module(self) -> ir.Module:
        return ir.Module.parse(self.text, new_context())

    def target(self, asked: str | None) -> str:
        return targets.chosen(asked)

    def compile(self, target: str, options: pipeline.Options, link: bool = True) -> Chain:
        return self.compiled_by(target, lambda x: x.compile(target, options, link))

    def compiled_by(self, target: str, compile_: Callable[[Program], Artifact]) -> Chain:
        return Chain(target, self.function, tuple(map(compile_, self.kernels)))

    def emit(self, stage: str, target: str, options: pipeline.Options) -> str:
        if stage == "tile":
            return str(self.module())
        return "\n// -----\n".join(x.emit(stage, target, options) for x in self._usual())

    def launches(self, values: Sequence[Any]) -> list[tuple[Program, list[Any]]]:
        signatures = [Signature(x.parameters) for x in self.kernels]
        found = self.function.launches(values, signatures.__getitem__)
        return [(self.kernels[number], accepted) for number, accepted in found]

    def _usual(self) -> list[Program]:
        return list(
            dict.fromkeys(
                self.kernels[x.detail[0]] for x in self.function.steps if x.name == "launch"
            )
        )

    def only_kernel(self) -> Program:
        if len(found := self._usual()) != 1:
            names = ", ".join(x.name for x in found)
            raise CompileError(
                f"{self.name} is {len(found)} kernels; choose one from {names}", self.place
            )
        return found[0]


def may_be_foreign(text: str) -> bool:
    return bool(_FOREIGN.search(text)) or text.count("func.func") > 1


def read(
    source: object, filename: str | None, target: str | None, kernel: str | None
) -> Program | ChainProgram:
    """From text, bytecode or a module. `kernel` chooses among its functions."""
    filename = filename or ("<text>" if isinstance(source, str) else "<module>")
    text = text_of(source, filename)
    program: Program | ChainProgram | None = None
    try:
        program = Program.from_text(text, filename)
    except CompileError:
        if not may_be_foreign(text):
            raise
    if program is None:
        parse.screen_any(text, filename)
        importlib.import_module("tilewright.passes.importing.host")  # or each child would, anew
        convert = functools.partial(_converted, text, filename, targets.chosen(target), kernel)
        with by_default_at(Place(filename, 1)):
            program = isolated(f"converting {filename}", convert)
    choices = [program, *(program.kernels if isinstance(program, ChainProgram) else ())]
    for choice in choices:
        if kernel in (None, choice.name):
            return choice
    names = ", ".join(dict.fromkeys(x.name for x in choices))
    raise CompileError(f"{filename} has no kernel '{kernel}', only {names}")


def is_tile_ir(source: object) -> bool:
    try:
        Program.from_text(text_of(source, "<module>"))
    except CompileError:
        return False
    return True


def unverified(source: object) -> ir.Module:
    """A copy that a caller's pass may yet make valid. It may hold generic ops of any dialect."""
    filename = "<text>" if isinstance(source, str) else "<module>"
    if isinstance(source, ir.Module):
        source = source.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)
    text = upstream.checked_text(text_of(source, filename), filename, unregistered=True)
    (context := new_context()).allow_unregistered_dialects = True
    context.load_all_available_dialects()
    return ir.Module.parse(text, context)


def text_of(source: object, filename: str) -> str:
    if isinstance(source, bytes):
        return upstream.checked_text(source, filename)
    if isinstance(source, ir.Module):  # by way of text, since its context need not know the dialect
        return upstream.with_locations(source)
    if not isinstance(source, str):
        raise CompileError(
            "a program is a @tilewright.kernel, MLIR text or bytecode, or an mlir.ir.Module, "
            f"not a {type(source).__name__}"
        )
    return source


def _converted(text: str, filename: str, target: str, kernel: str | None) -> Program | ChainProgram:
    module = parse.unchecked(text, filename, new_context())
    upstream.verify(module)
    name = _keep_only_entry(module, kernel)
    for each in pipeline.importing_passes(target):
        each(module)
    verify(module)
    functions = _functions(module)
    if not inspect.is_host(entry := functions[name]):
        return Program(_alone(entry))
    kernels: dict[tuple[str, bool], Program] = {}

    def callee(call: ir.Operation) -> tuple[Sequence[int], Sequence[Parameter]]:
        if inspect.is_host(function := functions[callee_of(call)]):
            raise inspect.error_at(call, "a host function may call only kernels")
        is_unproven = attributes.get(call, attributes.UNPROVEN) and target != "cpu"
        keys = [(callee_of(call), x) for x in ((True, False) if is_unproven else (True,))]
        for key in keys:
            if key not in kernels:
                kernels[key] = Program(_alone(function, aligned=key[1]))
        return [list(kernels).index(key) for key in keys], parameters_of(function)

    with module.context:
        lowered = host_function.lowered(entry, callee)
    return ChainProgram(
        lowered, list(kernels.values()), upstream.with_locations(module), inspect.place_of(entry)
    )


def _functions(module: ir.Module) -> dict[str, Any]:
    found = (op for op in inspect.children(module.body) if op.name == "func.func")
    return {attributes.get(op, "sym_name"): op for op in found}


def _keep_only_entry(module: ir.Module, kernel: str | None) -> str:
    """Erases the functions that the chosen one does not reach."""
    functions = _functions(module)
    callees = {
        name: [callee_of(x) for x in inspect.walk(op) if x.name == "func.call"]
        for name, op in functions.items()
    }
    called = {x for name, each in callees.items() for x in each if x != name}
    roots = [x for x, op in functions.items() if x not in called and inspect.blocks(op)]
    public = [x for x in roots if attributes.get(functions[x], "sym_visibility") != "private"]
    choices = [kernel] if kernel in functions else public or roots or list(functions)[:1]
    if len(choices) != 1:
        problem = f"has the functions {', '.join(choices)}; choose with `kernel` or --kernel"
        place = inspect.place_of(functions[choices[1]] if choices else module.operation)
        raise CompileError(f"this module {problem if choices else 'has no func.func'}", place)
    reached = list(choices)
    for name in reached:
        reached += [x for x in dict.fromkeys(callees[name]) if x not in reached]
    for name in functions.keys() - reached:
        functions[name].erase()
    return choices[0]


def _alone(function: ir.Operation, aligned: bool = True) -> ir.Module:
    """A module of one kernel, perhaps without its promises of alignment."""
    with function.context, function.location:
        module = ir.Module.create()
        attributes.put(module.operation, attributes.VERSION, attributes.CURRENT_VERSION)
        copy = function.operation.clone(ip=ir.InsertionPoint(module.body))
        if not aligned and "arg_attrs" in copy.attributes:
            entries = [
                {x.name: x.attr for x in each if x.name != attributes.ALIGNED}
                for each in copy.attributes["arg_attrs"]
            ]
            attributes.put(copy, "arg_attrs", list(map(ir.DictAttr.get, entries)))
    return module
