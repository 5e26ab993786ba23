"""One thread's atomic operation on one element, for every back end. It orders nothing."""

from mlir import ir
from mlir.dialects import llvm, scf

from tilewright.dialect import types
from tilewright.dialect.expr import Expr

_RELAXED = llvm.AtomicOrdering.monotonic
_ON_INTEGERS = {"exchange": "xchg"}


def update(
    kind: str, pointer: ir.Value, value: ir.Value, compared: ir.Value, scope: str | None = None
) -> ir.Value:
    """Gives the old value."""

    def plain(name: str, operand: ir.Value) -> ir.Value:
        return llvm.atomicrmw(llvm.AtomicBinOp[name], pointer, operand, _RELAXED, syncscope=scope)

    if kind == "add":
        return plain("fadd" if types.is_float(value.type) else "add", value)
    word = types.integer(value.type.width)
    bits = Expr(llvm.bitcast(word, value))
    if kind == "cas":
        old = compare_and_swap(pointer, llvm.bitcast(word, compared), bits.value, scope)
    elif kind == "exchange" or not types.is_float(value.type):
        old = plain(_ON_INTEGERS.get(kind, kind), bits.value)
    else:
        # A float's bits rise with it as a signed integer if it is positive, and fall as an
        # unsigned one if not. That needs no loop.
        bits = Expr(value).differs(value).select(2**31 - 1 if kind == "max" else -1, bits)
        branch = scf.IfOp((bits >= 0).value, [word], has_else=True)
        opposite = "umin" if kind == "max" else "umax"
        for block, name in ((branch.then_block, kind), (branch.else_block, opposite)):
            with ir.InsertionPoint(block):
                scf.yield_([plain(name, bits.value)])
        old = branch.result
    return llvm.bitcast(value.type, old)


def compare_and_swap(
    pointer: ir.Value, compared: ir.Value, new: ir.Value, scope: str | None = None
) -> ir.Value:
    both = llvm.AtomicCmpXchgOp(pointer, compared, new, _RELAXED, _RELAXED, syncscope=scope)
    return llvm.extractvalue(new.type, both.result, [0])


def fence(releases: bool, scope: str | None = None) -> None:
    orderings = llvm.AtomicOrdering
    llvm.fence(orderings.release if releases else orderings.acquire, syncscope=scope)
