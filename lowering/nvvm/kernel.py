"""Builds the NVVM module around a kernel's body: its parameters and its shared memory."""

from contextlib import nullcontext
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm, nvvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.targets import Sync
from tilewright.lowering.llvm import new_module
from tilewright.lowering.nvvm import (
    clusters,
    commit_groups,
    control,
    limits,
    mma_sync,
    moves,
    rings,
    roles,
    shortcuts,
    tcgen05,
    tma,
    wgmma,
    wide_stores,
)
from tilewright.lowering.nvvm.emitter import NvvmEmitter, predicated
from tilewright.lowering.nvvm.tensor_memory import TensorMemory
from tilewright.lowering.simt import (
    conversions,
    entry,
    global_memory,
    register_tiles,
    shared_memory,
    takes,
)
from tilewright.lowering.simt.emitter import Registers, assembly, when
from tilewright.runtime.signature import TensorMap

_TENSOR_MAP_BYTES = 128


def _load(emitter: NvvmEmitter, op: ir.Operation) -> Registers:
    """A shuffle tells ptxas that a loaded index is uniform, and so is all that follows from it."""
    values = global_memory.load(emitter, op)
    is_uniform = attributes.get(op, attributes.ACCESS) == "uniform"
    return [emitter.uniform(values[0])] if is_uniform else values


def _assume(emitter: NvvmEmitter, op: ir.Operation) -> None:
    """A bare trap, since the call behind a message would make ptxas serialise every dot."""
    if attributes.get(op, "enforced"):
        predicated(emitter.scalar(op.operands[0]) ^ 1, "trap;", [], [])


RULES = (
    register_tiles.RULES
    | conversions.RULES
    | global_memory.RULES
    | {ops.load.name: _load, ops.store.name: wide_stores.store, ops.assume.name: _assume}
    | shared_memory.RULES
    | takes.RULES
    | shortcuts.RULES
    | control.RULES
    | moves.RULES
    | mma_sync.RULES
    | wgmma.RULES
    | tma.RULES
    | rings.RULES
    | roles.RULES
    | clusters.RULES
)


@dataclass(frozen=True)
class Lowered:
    module: ir.Module
    entry: str
    threads: int
    tensor_maps: tuple[TensorMap, ...]


def lower(function: ir.Operation) -> Lowered:
    """Lower a buffered function to a new module. Call it within the function's context."""
    rules, target = dict(RULES), inspect.target_of(function)
    if Sync.MBARRIER not in target.sync:
        rules |= commit_groups.RULES
    if has_tensor_memory := attributes.TENSOR_COLUMNS in function.attributes:
        rules |= tcgen05.RULES
    entry.check_ready(function, rules)
    roles.check_groups(function)
    everything = list(inspect.walk(function))
    transfers = (tma.Transfer(function, op) for op in filter(tma.uses_tma, everything))
    maps = tuple(dict.fromkeys(transfer.map for transfer in transfers))
    load_warps = attributes.get(function, attributes.LOAD_WARPS, 0)
    threads = (inspect.threads_of(function).warps + load_warps) * target.lanes
    limits.check(function, threads, len(maps) * _TENSOR_MAP_BYTES)

    module = new_module("nvvm")
    with ir.InsertionPoint(module.body):
        entry.declare_shared(function, 0)
        block = _declare(function, threads, len(maps))
    with ir.InsertionPoint(block):
        emitter = NvvmEmitter(function, rules)
        parameters = iter(block.arguments)
        emitter.tensor_maps = dict(zip(maps, parameters))
        for argument in inspect.body(function).arguments:
            emitter.values[argument] = entry.read_argument(argument.type, parameters)
        with when(emitter.thread().equals(0)):
            for descriptor in emitter.tensor_maps.values():
                nvvm.prefetch(descriptor, tensormap=True)
        if emitter.has_mbarriers and (all_rings := list(filter(ops.ring.matches, everything))):
            rings.initialize(emitter, all_rings)
        if target.dependent_launch:
            _follow_previous_kernel()
        if has_tensor_memory:
            emitter.tensor_memory = TensorMemory(emitter)
        with nullcontext() if load_warps else roles.math_role(emitter):
            emitter.emit(inspect.body(function))
        llvm.return_()
    return Lowered(module, entry.name_of(function), threads, maps)


def _follow_previous_kernel() -> None:
    """Every thread waits, with work or not, so a kernel's end implies that of all earlier ones.

    Only its exit lets the next kernel start. An earlier `launch_dependents` costs most chains a
    microsecond, and a dependent's blocks would crowd into whichever multiprocessors were free.
    """
    assembly("griddepcontrol.wait;", ["~{memory}"], [], [])


def _declare(function: ir.Operation, threads: int, maps: int) -> ir.Block:
    words = entry.words_of(inspect.body(function).arguments)
    kernel = entry.declare(function, [llvm.PointerType.get()] * maps + words)
    by_value = {
        "llvm.byval": entry.byte_array(_TENSOR_MAP_BYTES),
        "llvm.align": 64,
        "nvvm.grid_constant": True,
    }
    passing = ir.DictAttr.get({name: attributes.encode(x) for name, x in by_value.items()})
    attributes.put(kernel, "arg_attrs", [passing] * maps + [ir.DictAttr.get()] * len(words))
    attributes.put(kernel, "nvvm.kernel", True)
    blocks = attributes.get(function, attributes.BLOCKS, 1)
    # Without both bounds ptxas ignores `setmaxnreg`.
    attributes.put(kernel, "nvvm.reqntid", ir.DenseI32ArrayAttr.get([threads]))
    attributes.put(kernel, "nvvm.minctasm", ir.IntegerAttr.get(types.i32(), blocks))
    return inspect.body(kernel)
