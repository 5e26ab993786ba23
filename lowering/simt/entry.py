"""A kernel's entry point: its declaration, its shared memory and its arguments."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from mlir import ir
from mlir.dialects import arith, llvm

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import liveness
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.traits import Trait
from tilewright.lowering.llvm import symbol
from tilewright.lowering.simt.emitter import SHARED_SYMBOL, Registers, View, register_type

# Past this, LLVM could take minutes over the spills. The library reaches about 300.
MAX_LIVE_REGISTERS = 768


def check_ready(function: ir.Operation, rules: Mapping[str, object]) -> None:
    if attributes.get(function, attributes.SHARED_BYTES) is None:
        raise inspect.error_at(function, "only buffered IR that has been allocated can be lowered")
    for op in inspect.walk(function):
        if op.name not in rules and not ops.has(op, Trait.TERMINATOR):
            problem = f"{op.name} cannot be lowered; run decompose and persist first"
            raise inspect.error_at(op, problem)
    for op, count in liveness.after_each_op(inspect.body(function)):
        if count > MAX_LIVE_REGISTERS:
            raise inspect.error_at(
                op,
                f"the tiles that are live here take {count} registers a thread, over the limit of "
                f"{MAX_LIVE_REGISTERS}; use smaller tiles, fewer at once, or more warps",
            )


def name_of(function: ir.Operation) -> str:
    return symbol(attributes.get(function, "sym_name"))


def byte_array(count: int) -> ir.Type:
    return ir.Type.parse(f"!llvm.array<{count} x i8>")


def declare_shared(function: ir.Operation, size: int) -> None:
    """`size` is 0 if the launch gives it."""
    linkage = ir.Attribute.parse(f"#llvm.linkage<{'internal' if size else 'external'}>")
    alignment = inspect.target_of(function).shared_alignment
    llvm.mlir_global(byte_array(size), SHARED_SYMBOL, linkage, addr_space=3, alignment=alignment)


def words_of(arguments: Iterable[ir.Value]) -> list[ir.Type]:
    count = sum(1 + 2 * x.type.rank if types.is_view(x.type) else 1 for x in arguments)
    return [types.integer(64)] * count


def declare(function: ir.Operation, parameters: Sequence[ir.Type]) -> ir.Operation:
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, parameters))})>")
    kernel = llvm.LLVMFuncOp(name_of(function), ir.TypeAttr.get(signature))
    kernel.regions[0].blocks.append(*parameters)
    return kernel


def read_argument(type_: ir.Type, words: Iterator[ir.Value]) -> View | Registers:
    """One argument, from the words that `runtime.signature` lays out."""
    if not types.is_view(type_):
        word, narrow = next(words), types.integer(type_.width)
        bits = word if type_.width == 64 else arith.trunci(narrow, word)
        return [llvm.bitcast(register_type(type_), bits)]
    base = llvm.inttoptr(llvm.PointerType.get(1), next(words))
    sizes = [Expr(next(words)).apply("arith.trunci", to=types.i32()) for _ in type_.shape]
    strides = [Expr(next(words)) for _ in type_.shape]
    return View(
        base,
        [x if known is None else Expr(known) for x, known in zip(sizes, types.sizes_of(type_))],
        [x if known is None else known for x, known in zip(strides, types.strides_of(type_))],
    )
