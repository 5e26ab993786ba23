"""Folds log2(e) into the scalars of an exponent, where that keeps its value."""

import math

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import inspect, ops, rewrite, types
from tilewright.dialect.analysis import indices
from tilewright.dialect.expr import Expr, constant

LOG2_E = math.log2(math.e)
LARGEST_F32 = (2 - 2.0**-23) * 2.0**127
_LEAST_NORMAL = 2.0**-126
# Up to here, an addend that cancels the product leaves a residue of about 2^-20, which is the
# error of any exponent of that size.
_LARGEST_ADDEND = 16.0


def as_shifted_exp2(exponent: ir.Value) -> ir.Value | None:
    """For `tile * scalar - line`, whose product is already rounded as coarsely as fusing would."""
    op = inspect.producer(exponent)
    if op is None or op.name != "arith.subf" or types.element_of(exponent.type) != types.f32():
        return None
    scaled, shifts = op.operands
    is_line = ops.broadcast.matches(inspect.producer(shifts)) and indices.scalar_in(shifts) is None
    if not is_line or indices.split_scalar(scaled, "arith.mulf")[1] is None:
        return None
    return ops.shifted_exp2(scaled, shifts, constant(LOG2_E, types.f32()))


def is_normal(x: Expr) -> Expr:
    """Whether a product of scalars has neither overflowed nor lost bits."""
    size = x.apply("math.absf")
    return (size >= _LEAST_NORMAL) & (size <= LARGEST_F32)


def in_base_two(x: Expr) -> Expr:
    """`x * log2(e)`. If `x` is `t * a`, `t * a + b` or the negative, it takes one op on tiles.

    That needs an `a` and a `b` of moderate size. In a loop, run-time ones are tested by a branch:

        u = if moderate { t } else { t * a + b }
        fma(u, moderate ? a * c : c, moderate ? b * c : 0)
    """
    factor = LOG2_E
    while (op := inspect.producer(x.value)) is not None and op.name == "arith.negf":
        x, factor = Expr(op.operands[0]), -factor
    if op is None or len(inspect.users(x.value)) > 1:
        return x * factor
    term, addend = indices.split_scalar(x.value, "arith.addf")
    if op.name == "arith.subf" and (addend := indices.scalar_in(op.operands[1])) is not None:
        term = op.operands[0]
    tile, multiplier = indices.split_scalar(term, "arith.mulf")
    # A computed addend may be there to cancel the rounded product, as a maximum is in a softmax.
    if multiplier is None or (addend is not None and not _is_given(addend)):
        return x * factor
    a, b = inspect.constant_of(multiplier), 0 if addend is None else inspect.constant_of(addend)
    if a is not None and not _LEAST_NORMAL <= abs(a) <= LARGEST_F32 / 2:
        return x * factor
    if b is not None and not abs(b * factor) <= _LARGEST_ADDEND:
        return x * factor
    is_known = a is not None and b is not None
    if not is_known and not inspect.loops_around(op):
        return x * factor

    def spread(scalar: Expr | ir.Value) -> Expr:
        return Expr(ops.broadcast(Expr(scalar).value, to=x.type, dims=()))

    def as_written() -> Expr:
        product = Expr(tile) * spread(multiplier)
        return product if addend is None else product.apply(op.name, spread(addend))

    source, gain = Expr(tile), Expr(multiplier) * factor
    offset = addend and Expr(addend) * (-factor if op.name == "arith.subf" else factor)
    if not is_known:
        moderate = is_normal(gain)
        if offset:
            moderate &= offset.apply("math.absf") <= _LARGEST_ADDEND
            offset = moderate.select(offset, 0.0)
        branch = scf.IfOp(moderate.value, [x.type], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([tile])
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([as_written().value])
        source, gain = Expr(branch.result), moderate.select(gain, factor)
    return (
        source.apply("math.fma", spread(gain), spread(offset)) if offset else source * spread(gain)
    )


def _is_given(scalar: ir.Value) -> bool:
    """Whether a scalar is a constant or one of the kernel's arguments."""
    if inspect.producer(scalar) is None:
        return rewrite.block_of(scalar).owner.operation.name == "func.func"
    return inspect.constant_of(scalar) is not None
