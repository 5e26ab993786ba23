"""Portable tile IR to an object file for the host.

Tiles live in each worker's scratch, and ops become rolled loops over vectors of the host's width.
"""

from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, tracing
from tilewright.lowering import llvm
from tilewright.lowering.cpu import host
from tilewright.lowering.cpu.entry import build_entry
from tilewright.runtime.devices import libllvm, object_files
from tilewright.runtime.signature import Code

__all__ = ["generate", "identity"]

# For each loop, LLVM's loop passes search all those before it.
_MOST_OPTIMISED_LOOPS = 400


def identity() -> str:
    """What, beside the module, decides the code."""
    return str(host.detect())


def generate(module: ir.Module, stage: str, edit: llvm.Edit = llvm.unedited) -> Any:
    """Lower a module that `portable_passes` has run on, and leave it as it is.

    The stage `target` gives a module, `llvm` and `asm` text, and `binary` gives a `Code`.
    """
    (function,) = inspect.functions(module)
    entry = llvm.symbol(attributes.get(function, "sym_name"))
    processor = host.detect()
    with tracing.step("lowering"), module.context, function.location:
        lowered = llvm.new_module()
        with ir.InsertionPoint(lowered.body):
            scratch_bytes = build_entry(function, entry, processor)
    if stage == "target":
        return lowered

    lowered = edit(lowered)
    machine = llvm.target_machine(processor.triple, processor.name, processor.features)
    loops = len(inspect.loops_in(lowered.operation))
    text = llvm.to_llvm_ir(lowered)
    if loops > _MOST_OPTIMISED_LOOPS:
        code = llvm.tidy(text, machine)
    else:
        # The loops are already vectorised and blocked, so LLVM's own attempts would only take time.
        code = llvm.optimize(text, machine, level=2, unroll=False)
    if stage == "llvm":
        return str(code)
    if stage == "asm":
        return llvm.to_assembly(code, machine)
    remarks = attributes.get(function, attributes.REMARKS, ())
    binary = llvm.to_object(code, machine)
    if not libllvm.names_library_calls() and _calls_a_library(binary):
        raise inspect.error_at(
            function,
            "this kernel calls the C library, and LLVM would call the wrong function, because "
            "another LLVM, such as torch-mlir's, was loaded first; import tilewright.backend "
            "before that package",
        )
    return Code(entry, binary, scratch_bytes=scratch_bytes, remarks=remarks)


def _calls_a_library(binary: bytes) -> bool:
    """As `floor` and `fma` do on a processor that lacks those instructions."""
    return any(x.name and not x.section for x in object_files.read(binary)[1])
