"""Builds the NVVM module around a kernel's body: its parameters and its shared memory."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, llvm, nvvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.llvm import symbol
from tilewright.lowering.nvvm import rings, roles, tma, wgmma
from tilewright.lowering.nvvm.emitter import SHARED_SYMBOL, NvvmEmitter
from tilewright.lowering.simt import global_memory, shared_memory, tiles
from tilewright.lowering.simt.emitter import Registers, View, lower_loop, when
from tilewright.runtime.signature import TensorMap

_TENSOR_MAP_BYTES = 128
_RULES = (
    {"scf.for": lower_loop}
    | tiles.RULES
    | global_memory.RULES
    | shared_memory.RULES
    | wgmma.RULES
    | tma.RULES
    | rings.RULES
    | roles.RULES
)


@dataclass(frozen=True)
class Lowered:
    module: ir.Module
    entry: str
    threads: int
    tensor_maps: tuple[TensorMap, ...]


def lower(function: ir.Operation) -> Lowered:
    """Lower a buffered function to a new module. Call it within the function's context."""
    everything = list(inspect.walk(function))
    _check_ready(function, everything)
    transfers = (tma.Transfer(function, op) for op in filter(tma.uses_tma, everything))
    maps = tuple(dict.fromkeys(transfer.map for transfer in transfers))
    target, load_warps = (
        inspect.target_of(function),
        attributes.get(function, attributes.LOAD_WARPS, 0),
    )
    threads = (inspect.threads_of(function).warps + load_warps) * target.lanes
    entry, arguments = (
        symbol(attributes.get(function, "sym_name")),
        list(inspect.body(function).arguments),
    )
    words = sum(1 + 2 * x.type.rank if types.is_view(x.type) else 1 for x in arguments)

    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        llvm.mlir_global(
            _bytes(0),
            SHARED_SYMBOL,
            ir.Attribute.parse("#llvm.linkage<external>"),
            addr_space=3,
            alignment=target.shared_alignment,
        )
        block = _declare(entry, threads, len(maps), words)
    with ir.InsertionPoint(block):
        emitter = NvvmEmitter(function, _RULES)
        parameters = iter(block.arguments)
        emitter.tensor_maps = dict(zip(maps, parameters))
        emitter.values.update({x: _argument(x.type, parameters) for x in arguments})
        with when(emitter.thread().equals(0)):
            for descriptor in emitter.tensor_maps.values():
                nvvm.prefetch(descriptor, tensormap=True)
        if all_rings := list(filter(ops.ring.matches, everything)):
            rings.initialize(emitter, all_rings)
        with nullcontext() if load_warps else roles.turns(emitter):
            emitter.emit(inspect.body(function))
        llvm.return_()
    return Lowered(module, entry, threads, maps)


def _check_ready(function: ir.Operation, everything: list[ir.Operation]) -> None:
    if attributes.get(function, attributes.SHARED_BYTES) is None:
        raise inspect.error_at(function, "only buffered IR that has been allocated can be lowered")
    for op in everything:
        if op.name not in _RULES and op.name not in ("scf.yield", "func.return"):
            raise inspect.error_at(
                op, f"{op.name} cannot be lowered; run decompose and persist first"
            )


def _bytes(count: int) -> ir.Type:
    return ir.Type.parse(f"!llvm.array<{count} x i8>")


def _declare(entry: str, threads: int, maps: int, words: int) -> ir.Block:
    parameters = [llvm.PointerType.get()] * maps + [types.integer(64)] * words
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, parameters))})>")
    by_value = {
        "llvm.byval": _bytes(_TENSOR_MAP_BYTES),
        "llvm.align": 64,
        "nvvm.grid_constant": True,
    }
    passing = ir.DictAttr.get({name: attributes.encode(x) for name, x in by_value.items()})
    passed = ir.ArrayAttr.get([passing] * maps + [ir.DictAttr.get()] * words)
    kernel = llvm.LLVMFuncOp(entry, ir.TypeAttr.get(signature), arg_attrs=passed)
    kernel.attributes["nvvm.kernel"] = ir.UnitAttr.get()
    # Without both bounds ptxas ignores `setmaxnreg`.
    kernel.attributes["nvvm.reqntid"] = ir.DenseI32ArrayAttr.get([threads])
    kernel.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(types.i32(), 1)
    return kernel.regions[0].blocks.append(*parameters)


def _argument(type_: ir.Type, words: Iterator[ir.Value]) -> View | Registers:
    """Read one argument from the words that `runtime.signature` lays out."""
    if not types.is_view(type_):
        word, narrow = next(words), types.integer(type_.width)
        return [llvm.bitcast(type_, word if type_.width == 64 else arith.trunci(narrow, word))]
    base = llvm.inttoptr(llvm.PointerType.get(1), next(words))
    sizes = [Expr(next(words)).apply("arith.trunci", to=types.i32()) for _ in type_.shape]
    strides = [Expr(next(words)) for _ in type_.shape]
    return View(
        base,
        [
            given if known is None else Expr(known)
            for given, known in zip(sizes, types.sizes_of(type_))
        ],
        [
            given if known is None else known
            for given, known in zip(strides, types.strides_of(type_))
        ],
    )
