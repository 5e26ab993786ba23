"""Buffered IR to the ROCDL dialect, AMDGCN assembly and a code object."""

import itertools
import re
from typing import Any

from mlir import ir
from mlir.dialects import llvm as llvm_dialect

from tilewright.dialect import attributes, inspect, instruction_groups, tracing, types
from tilewright.dialect.expr import Expr
from tilewright.lowering import llvm
from tilewright.lowering.llvm_amdgpu import Machine
from tilewright.lowering.rocdl import (
    buffers,
    decode,
    followed,
    insertion,
    linker,
    loops,
    mfma,
    ordering,
    reorder,
    repairs,
)
from tilewright.lowering.rocdl.emitter import RocdlEmitter, declare_zeros
from tilewright.lowering.simt import (
    conversions,
    entry,
    global_memory,
    register_tiles,
    shared_memory,
    takes,
)
from tilewright.runtime.signature import Code

_TRIPLE = "amdgcn-amd-amdhsa"
# Version 5. LLVM's default is 6, which ROCm loads only from 6.3.
_CODE_OBJECT = '#llvm.mlir.module_flag<error, "amdhsa_code_object_version", 500 : i32>'
# A kernel that is compiled again gets LLVM attributes. Its assembly ends with them, for `link`.
_NOTE, _NOTED = "; compiled with {}={}\n", re.compile(r"^; compiled with (.+)=(.+)$", re.MULTILINE)
# gfx950 can lose the low half's addend in this form (ROCm/rocMLIR 2459).
_MISEXECUTED = {"gfx950": re.compile(r"v_pk_fma_f32 .* op_sel:\[.,1,")}
_NO_PACKING = {"target-features": "-packed-fp32-ops"}
_SLACKS = {2: 24, 3: 16}  # by blocks: the registers that LLVM may be able to do without
RULES = (
    register_tiles.RULES
    | conversions.RULES
    | global_memory.RULES
    | shared_memory.RULES
    | takes.RULES
    | buffers.RULES
    | decode.RULES
    | loops.RULES
    | mfma.RULES
    | ordering.RULES
)


def identity() -> str:
    """What, beyond the compiler and LLVM, decides the code: nothing."""
    return ""


def generate(module: ir.Module, stage: str, edit: llvm.Edit = llvm.unedited) -> Any:
    """The module of the stage `target`, the text of `llvm` or `asm`, or `Code` for `unlinked`."""
    (function,) = inspect.functions(module)
    lowered, emitter = _lower(function, edit, {})
    if stage == "target":
        return lowered
    if stage == "llvm":
        return str(_optimized(emitter, lowered)[0])
    assembly, misses = _assembled(lowered, emitter, {})
    faulty = _MISEXECUTED.get(emitter.target.architecture)
    settings = _NO_PACKING if faulty and faulty.search(assembly) else {}
    if settings:
        assembly, misses = _assembled(*_lower(function, edit, settings), settings)
    if blocks := _blocks_just_missed(emitter, assembly):
        settings = settings | {"amdgpu-waves-per-eu": str(blocks)}
        tight, others = _assembled(*_lower(function, edit, settings), settings)
        if not (_metadata(tight, "vgpr_spill_count") or (faulty and faulty.search(tight))):
            assembly, misses = tight, others
    if stage == "asm":
        return assembly

    spills = 4 * _metadata(assembly, "vgpr_spill_count")
    remarks = (*attributes.get(function, attributes.REMARKS, ()), *misses)
    if spills:
        remarks += (f"{spills} bytes of registers spill; smaller tiles would avoid that",)
    return Code(
        entry=entry.name_of(function),
        binary=b"",
        threads=emitter.threads.warps * emitter.threads.lanes,
        scratch_bytes=_metadata(assembly, "group_segment_fixed_size"),
        registers=_metadata(assembly, "vgpr_count"),
        spill_bytes=spills,
        scalar_spills=_metadata(assembly, "sgpr_spill_count"),
        remarks=remarks,
        assembly=assembly,
        stride_limits=tuple(
            (*axis, limit) for axis, limit in sorted(emitter.stride_limits.items())
        ),
    )


def link(module: ir.Module, assembly: str, edit: llvm.Edit = llvm.unedited) -> bytes:
    """The code object of a module, for which `generate` gave this assembly."""
    (function,) = inspect.functions(module)
    lowered, emitter = _lower(function, edit, dict(_NOTED.findall(assembly)))
    code, machine, _ = _optimized(emitter, lowered)
    return linker.link(insertion.with_added(llvm.to_object(code, machine), assembly))


def _assembled(
    lowered: ir.Module, emitter: RocdlEmitter, settings: dict[str, str]
) -> tuple[str, list[str]]:
    """With remarks on the instruction groups that it does not keep."""
    code, machine, pieces = _optimized(emitter, lowered)
    text, misses = followed.checked(llvm.to_assembly(code, machine), pieces, emitter.interleaves)
    notes = "".join(itertools.starmap(_NOTE.format, settings.items()))
    return repairs.repaired(text, emitter.target.architecture) + notes, misses


def _blocks_just_missed(emitter: RocdlEmitter, assembly: str) -> int | None:
    """LLVM spends a few more registers where it has them, and only it knows how many it needs."""
    target, lds = emitter.target, _metadata(assembly, "group_segment_fixed_size")
    lds += -lds % target.shared_granule
    for blocks, slack in _SLACKS.items() if emitter.threads.warps <= target.group_warps else ():
        over = _metadata(assembly, "vgpr_count") - target.thread_registers // blocks // 8 * 8
        if 0 < over <= slack and blocks * lds <= target.shared_bytes:
            return blocks
    return None


def _optimized(emitter: RocdlEmitter, lowered: ir.Module) -> tuple[Any, Any, list[reorder.Piece]]:
    """LLVM's module, its machine, and the pieces that were put in order."""
    function, machine = emitter.function, Machine(_TRIPLE, emitter.target.architecture, "")
    text = llvm.to_llvm_ir(lowered, lines=attributes.get(function, attributes.LINE_INFO, False))
    code = llvm.optimize(text, machine)
    if not (emitter.interleaves and emitter.target.issue_costs):
        return code, machine, []
    requests = [
        reorder.Request(
            instruction_groups.parse(attributes.get(op, "groups")),
            "stated" in op.attributes,
            attributes.get(op, "lead", 0),
            attributes.get(op, "hides", 0),
        )
        for op in emitter.interleaves
    ]
    with tracing.step("instruction groups"):
        text, pieces = reorder.reordered(str(code), requests, emitter.target.issue_costs)
        return machine.parse(text), machine, pieces


def _metadata(assembly: str, name: str) -> int:
    return int(re.findall(rf"^[ -]+\.{name}: +(\d+)$", assembly, re.MULTILINE)[0])


def _lower(
    function: ir.Operation, edit: llvm.Edit, settings: dict[str, str]
) -> tuple[ir.Module, RocdlEmitter]:
    with tracing.step("lowering"), function.context, function.location:
        built, emitter = _build(function)
        module = edit(built)
        if settings:
            kernel = ir.SymbolTable(module.operation)[entry.name_of(function)]
            passed = attributes.get(kernel, "passthrough", ())
            attributes.put(kernel, "passthrough", [*passed, *map(list, settings.items())])
        return module, emitter


def _build(function: ir.Operation) -> tuple[ir.Module, RocdlEmitter]:
    entry.check_ready(function, RULES)
    threads, module = inspect.threads_of(function), llvm.new_module("rocdl")
    size = threads.warps * threads.lanes
    with ir.InsertionPoint(module.body):
        entry.declare_shared(function, max(attributes.get(function, attributes.SHARED_BYTES), 1))
        declare_zeros()
        llvm_dialect.module_flags(ir.ArrayAttr.get([ir.Attribute.parse(_CODE_OBJECT)]))
        kernel = entry.declare(
            function, [*entry.words_of(inspect.body(function).arguments), types.integer(64)]
        )
    attributes.put(kernel, "rocdl.kernel", True)
    attributes.put(kernel, "rocdl.flat_work_group_size", f"{size},{size}")
    # IEEE mode differs only for signalling NaNs, and costs an instruction before each maximum.
    passed = [["amdgpu-ieee", "false"]]
    if threads.warps > inspect.target_of(function).group_warps:
        passed.append(["amdgpu-agpr-alloc", "0"])  # all 256 registers that it can have are plain
    attributes.put(kernel, "passthrough", passed)
    *words, blocks = inspect.body(kernel).arguments
    with ir.InsertionPoint(inspect.body(kernel)):
        emitter = RocdlEmitter(function, RULES, Expr(blocks).apply("arith.trunci", to=types.i32()))
        remaining = iter(words)
        for argument in inspect.body(function).arguments:
            emitter.values[argument] = entry.read_argument(argument.type, remaining)
        emitter.emit(inspect.body(function))
        llvm_dialect.return_()
    return module, emitter
