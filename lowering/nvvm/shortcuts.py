"""Rules for `tile.shortcut`: few instructions for the usual values, and a branch for others."""

import functools
import operator

from mlir import ir

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis
from tilewright.lowering.simt import register_tiles
from tilewright.lowering.simt.emitter import Emitter, Registers, Rule, assembly, either

_INFINITY = 0x7F80_0000


def _any(conditions: list[Expr]) -> Expr:
    return functools.reduce(operator.or_, conditions)


def _reduce(emitter: Emitter, op: ir.Operation) -> Registers:
    rows = register_tiles.terms_of(emitter, op)
    lanes = types.layout_of(op.operands[0].type).count(Axis.LANE)
    is_index = op.result.type == types.i32() and lanes == emitter.threads.lanes
    if is_index and emitter.target.reduces_integers:
        kind = attributes.get(op, "kind")
        own = register_tiles.in_chains(register_tiles.COMBINE[kind], rows[0])
        text = f"redux.sync.{'add' if kind == 'sum' else kind}.s32 $0, $1, -1;"
        return assembly(text, ["=r", "r"], [own.value], [own.type])
    if attributes.SHORTCUT not in op.attributes:
        return register_tiles.reduce(emitter, op, rows)
    return register_tiles.reduce(emitter, op, [[Expr(x)] for x in _maxima(rows)])


def _maxima(rows: list[list[Expr]]) -> Registers:
    """One instruction compares three integers, but only two floats.

    The greatest float has the greatest bits, unless all are negative: then the least, unsigned.
    Only a positive NaN, which has to be skipped, needs floats.
    """
    bits = [[x.apply("arith.bitcast", to=types.i32()) for x in row] for row in rows]
    greatest = [register_tiles.in_chains(Expr.maximum, row) for row in bits]

    def as_floats(words: list[Expr]) -> Registers:
        return [x.apply("arith.bitcast", to=types.f32()).value for x in words]

    def with_nan() -> Registers:
        return [register_tiles.in_chains(Expr.maximum, row).value for row in rows]

    def of_either_sign() -> Registers:
        least = [
            register_tiles.in_chains(lambda a, b: a.apply("arith.minui", b), row) for row in bits
        ]
        chosen = [(x < 0).select(other, x) for x, other in zip(greatest, least)]
        return either(_any([x > _INFINITY for x in greatest]), with_nan, as_floats(chosen))

    is_unusual = _any([x.like(_INFINITY).below(x) for x in greatest])
    return either(is_unusual, of_either_sign, as_floats(greatest))


def _multiply(emitter: Emitter, op: ir.Operation) -> Registers:
    if attributes.SHORTCUT not in op.attributes:
        return register_tiles.elementwise(emitter, op)
    return register_tiles.multiply_unless_by_one(emitter, op)


RULES: dict[str, Rule] = {ops.reduce.name: _reduce, "arith.mulf": _multiply}
