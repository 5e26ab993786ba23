"""Buffered IR to the NVVM dialect, PTX and a cubin."""

from typing import Any

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, tracing
from tilewright.lowering import llvm
from tilewright.lowering.nvvm import kernel, ptxas
from tilewright.runtime.signature import Code

_TRIPLE = "nvptx64-nvidia-cuda"
_NEWEST_RUN = "sm_90a"
_PTX_VERSIONS = {"sm_90": "+ptx86", "sm_100": "+ptx88", "sm_120": "+ptx88"}
_PORTABLE_PTX_VERSION = "+ptx78"  # for code that drivers may have to compile, old ones too


def identity() -> str:
    """What, beyond the compiler itself, decides the binary."""
    return ptxas.version()


def generate(module: ir.Module, stage: str, edit: llvm.Edit = llvm.unedited) -> Any:
    """The module of the stage `target`, the text of `llvm` or `asm`, or the `Code` for `binary`."""
    (function,) = inspect.functions(module)
    with tracing.step("lowering"), module.context, function.location:
        lowered = kernel.lower(function)
    if stage == "target":
        return lowered.module

    architecture = inspect.target_of(function).architecture
    version = _PTX_VERSIONS.get(architecture.rstrip("af"), _PORTABLE_PTX_VERSION)
    # For later chips LLVM would pick new arithmetic instructions, which nothing here has run.
    selected_for = architecture if version == _PORTABLE_PTX_VERSION else _NEWEST_RUN
    machine = llvm.target_machine(_TRIPLE, selected_for, version)
    lines = attributes.get(function, attributes.LINE_INFO, False)
    text = llvm.to_llvm_ir(edit(lowered.module), ["convert-nvvm-to-llvm"], lines)
    code = llvm.optimize(text, machine)
    if stage == "llvm":
        return str(code)
    ptx = ptxas.with_plain_file_names(llvm.to_assembly(code, machine))
    ptx = ptx.replace(f"\n.target {selected_for}", f"\n.target {architecture}", 1)
    if stage == "asm":
        return ptx

    assembled = ptxas.assemble(ptx, architecture, lines)
    if assembled.spill_bytes and (blocks := attributes.get(function, attributes.BLOCKS)):
        ptx = ptx.replace(f".minnctapersm {blocks}", ".minnctapersm 1")  # a spill costs more
        assembled = ptxas.assemble(ptx, architecture, lines)
    shares = filter(ops.set_registers.matches, inspect.walk(function))
    return Code(
        entry=lowered.entry,
        binary=assembled.cubin,
        assembly=ptx,
        threads=lowered.threads,
        scratch_bytes=attributes.get(function, attributes.SHARED_BYTES),
        tensor_maps=lowered.tensor_maps,
        registers=max([assembled.registers, *(attributes.get(op, "count") for op in shares)]),
        spill_bytes=assembled.spill_bytes,
        remarks=(*attributes.get(function, attributes.REMARKS, ()), *assembled.remarks),
        dependent_launch=inspect.target_of(function).dependent_launch,
        cluster=attributes.get(function, attributes.CLUSTER, 1),
        is_split=any(
            ops.cluster_sum.matches(x) or attributes.COMMON in x.attributes
            for x in inspect.walk(function)
        ),
        has_dots=any(ops.is_dot(x) or ops.is_issue(x) for x in inspect.walk(function)),
    )
