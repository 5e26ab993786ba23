"""MLIR beyond the tile dialect: any module as text or bytecode, and upstream passes.

MLIR trusts its input and asserts, so all of this runs in a child process, which hands back text.
"""

import re
from dataclasses import dataclass

from mlir import ir
from mlir.passmanager import PassManager

from tilewright.dialect import inspect, parse, tracing
from tilewright.dialect.context import new_context
from tilewright.dialect.verifier import from_diagnostics
from tilewright.driver.isolation import isolated, limit_reading
from tilewright.errors import CompileError

_NEEDED_ANCHOR = re.compile(r"restricted to '([\w.]+)'")


def with_locations(module: ir.Module) -> str:
    text = module.operation.get_asm(enable_debug_info=True)
    if "  nvvm.barrier " in text:  # its parser takes a location for an attribute
        return module.operation.get_asm(enable_debug_info=True, print_generic_op_form=True)
    return text


def checked_text(source: str | bytes, filename: str, unregistered: bool = False) -> str:
    """A module of any dialects, from text or bytecode, as text that is safe to parse."""

    def read() -> str:
        limit_reading()
        (context := new_context()).allow_unregistered_dialects = unregistered
        return _readable(parse.unchecked(source, filename, context))

    try:
        return isolated(f"reading {filename}", read)
    except CompileError as error:
        if isinstance(source, str):
            raise
        raise CompileError(f"cannot read the bytecode of {filename}: {error.message}") from None


def _readable(module: ir.Module) -> str:
    text = with_locations(module)
    if len(text) > parse.MAX_WITH_CONSTANTS:
        raise CompileError(f"the module takes {len(text)} characters as text, which is too many")
    context = new_context()
    context.allow_unregistered_dialects = module.context.allow_unregistered_dialects
    with_locations(parse.unchecked(text, "<module>", context))
    return text


def verify(module: ir.Module) -> None:
    """By MLIR's rules alone."""
    try:
        module.operation.verify()
    except ir.MLIRError as failure:
        raise from_diagnostics(failure) from None


def overwrite(module: ir.Module, other: ir.Module) -> None:
    """Move the contents of another module of the same context into this one."""
    for op in reversed(inspect.children(module.body)):
        op.erase()
    for op in inspect.children(other.body):
        module.body.append(op)
    own = module.operation.attributes
    for name in list(own.keys()):
        del own[name]
    for name, value in other.operation.attributes.items():
        own[name] = value


@dataclass(frozen=True)
class UpstreamPass:
    """MLIR's own passes, as a pipeline such as `cse,func.func(canonicalize{top-down=false})`."""

    name: str
    pipeline: str

    def check(self) -> None:
        def build() -> None:
            _manager(self.pipeline, new_context())

        isolated(f"the pipeline '{self.pipeline}'", build)

    def __call__(self, module: ir.Module) -> None:
        def run() -> str:
            _run(self.pipeline, module)
            return _readable(module)

        with tracing.step(self.name, module):
            text = isolated(f"the pass '{self.name}'", run)
            overwrite(module, ir.Module.parse(text, module.context))


def _manager(pipeline: str, context: ir.Context) -> PassManager:
    """A lone pass for functions, or for other ops, is nested as `mlir-opt` would do it."""
    try:
        return PassManager.parse(f"builtin.module({pipeline})", context)
    except ValueError as error:
        if (anchor := _NEEDED_ANCHOR.search(str(error))) and _is_one_pass(pipeline):
            return _manager(f"{anchor[1]}({pipeline})", context)
        reason = re.sub(r"^.*?(error|Parser>): ", "", str(error).strip()).partition("\n")[0]
        raise CompileError(f"cannot read the pipeline '{pipeline}': {reason}") from None


def _run(pipeline: str, module: ir.Module) -> None:
    try:
        _manager(pipeline, module.context).run(module.operation)
    except ir.MLIRError as failure:
        error = from_diagnostics(failure)
        if "unable to schedule pass" in error.message and _is_one_pass(pipeline):
            return _run(f"any({pipeline})", module)
        raise CompileError(f"the pass '{pipeline}' failed: {error.message}", error.place) from None


def _is_one_pass(pipeline: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+(\{[^{}]*\})?", pipeline))
