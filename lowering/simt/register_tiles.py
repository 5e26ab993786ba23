"""Rules for ops on register tiles."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import arith, llvm

from tilewright.dialect import attributes, exponents, inspect, ops, types
from tilewright.dialect.analysis import indices
from tilewright.dialect.expr import Expr
from tilewright.dialect.layout import Axis, Layout
from tilewright.dialect.ops.traits import Trait
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    either,
    join,
    register_type,
    run_type,
    split,
)

# Up to here, rounding shift * scale moves the exponent by under 2^-16.
_FUSED_EXPONENT_LIMIT = 256.0
_REDUCTION_CHAINS = 2  # independent chains for each result, to cover the latency of one step
_PAIRED = {"arith.addf", "arith.subf", "arith.mulf", "math.fma"}
_DIVISIONS = {"arith.divsi", "arith.divui", "arith.remsi", "arith.remui"}
COMBINE = {"sum": operator.add, "max": Expr.maximum, "min": Expr.minimum}


def held(type_: ir.Type) -> list[tuple[int, ...]]:
    """For each register, its element's distance from the thread's first."""
    return _held(types.layout_of(type_))


@functools.lru_cache(maxsize=256)
def _held(layout: Layout) -> list[tuple[int, ...]]:
    return [tuple(layout.coordinates(0, 0, register)) for register in range(layout.registers)]


def pick(emitter: Emitter, op: ir.Operation, source_of: Callable[[tuple], Sequence]) -> Registers:
    """For an op that only chooses among a thread's registers."""
    by_element = dict(zip(held(op.operands[0].type), emitter.values[op.operands[0]]))
    return [by_element[tuple(source_of(element))] for element in held(op.result.type)]


def _constant(emitter: Emitter, op: ir.Operation) -> Registers:
    value = op.attributes["value"]
    scalar = value.get_splat_value() if types.is_tile(op.result.type) else value
    if types.is_fp8(scalar.type):
        code = np.array(scalar.value, types.dtype_of(scalar.type)).view(np.int8)
        scalar = ir.IntegerAttr.get(types.integer(8), int(code))
    return [arith.ConstantOp(scalar.type, scalar).result] * len(held(op.result.type))


def elementwise(emitter: Emitter, op: ir.Operation) -> Registers:
    element, count = register_type(op.result.type), len(held(op.result.type))
    columns = [emitter.values[x] * (1 if types.is_tile(x.type) else count) for x in op.operands]
    if op.name in _PAIRED and str(element) in emitter.paired:
        return in_pairs(emitter, op.name, columns)
    if op.name in _DIVISIONS and _may_hold_zeros(op.operands[1]):
        # LLVM takes a divisor to be no zero, and would drop the mask of a load that pads with it.
        safe = {x: Expr(x).equals(0).select(1, Expr(x)).value for x in dict.fromkeys(columns[1])}
        columns[1] = [safe[x] for x in columns[1]]
    named = {"predicate": op.attributes["predicate"]} if "predicate" in op.attributes else {}

    @functools.cache  # a broadcast operand repeats its values
    def one(*operands: ir.Value) -> ir.Value:
        special = emitter.arithmetic(op, list(operands))
        return special or ir.Operation.create(op.name, [element], list(operands), named).result

    return [one(*operands) for operands in zip(*columns)]


def _may_hold_zeros(divisor: ir.Value) -> bool:
    """A tile may, as padding. One that only repeats arguments and sizes counts as a scalar."""
    pending, seen = [divisor] * types.is_tile(divisor.type), set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if (op := inspect.producer(value)) is None:
            if types.is_tile(value.type):
                return True
        elif ops.has(op, Trait.ELEMENTWISE) or ops.broadcast.matches(op):
            pending += op.operands
        elif op.name != "arith.constant" and not ops.dim.matches(op):
            return True
    return False


def multiply_unless_by_one(emitter: Emitter, op: ir.Operation) -> Registers:
    """An accumulator's factors are 1 once its rows' maxima have settled."""
    tile, factors = sorted((emitter.values[x] for x in op.operands), key=lambda x: -len(set(x)))
    differs = functools.reduce(operator.or_, [Expr(x).differs(1.0) for x in dict.fromkeys(factors)])
    return either(emitter.rarely(differs), lambda: elementwise(emitter, op), tile)


def in_pairs(emitter: Emitter, name: str, columns: Sequence[Registers]) -> Registers:
    """An op on each register, two at a time where the chip can."""
    count, element = len(columns[0]), columns[0][0].type
    if count % 2 or str(element) not in emitter.paired:
        return [Expr(first).apply(name, *rest).value for first, *rest in zip(*columns)]
    pair, fused = ir.VectorType.get([2], element), run_type(element, 2)
    results = []
    for i in range(0, count, 2):
        first, *rest = (llvm.bitcast(pair, emitter.fuse(x[i : i + 2])) for x in columns)
        both = Expr(first).apply(name, *rest).value
        results += emitter.scatter(llvm.bitcast(fused, both), element)
    return results


def _iota(emitter: Emitter, op: ir.Operation) -> Registers:
    layout, axis = types.layout_of(op.result.type), attributes.get(op, "axis")
    return [x[axis].value for x in emitter.coordinates(layout, range(layout.registers))]


def _broadcast(emitter: Emitter, op: ir.Operation) -> Registers:
    dims = attributes.get(op, "dims")
    return pick(emitter, op, lambda element: [element[dim] for dim in dims])


def _join(emitter: Emitter, op: ir.Operation) -> Registers:
    axis, half = attributes.get(op, "axis"), op.operands[0].type
    halves = [dict(zip(held(half), emitter.values[x])) for x in op.operands]

    def find(element: tuple[int, ...]) -> ir.Value:
        side, within = divmod(element[axis], half.shape[axis])
        return halves[side][*element[:axis], within, *element[axis + 1 :]]

    return list(map(find, held(op.result.type)))


def _relabel(emitter: Emitter, op: ir.Operation) -> Registers:
    """A transpose or a reshape changes the layout and leaves the storage alone."""
    return emitter.values[op.operands[0]]


def terms_of(emitter: Emitter, op: ir.Operation) -> list[list[Expr]]:
    """What a thread holds towards each register of a reduction's result."""
    source, axis = op.operands[0], attributes.get(op, "axis")
    groups = defaultdict(list)
    for element, value in zip(held(source.type), emitter.values[source]):
        groups[element[:axis] + element[axis + 1 :]].append(Expr(value))
    return [groups[element] for element in held(op.result.type)]


def reduce(emitter: Emitter, op: ir.Operation, rows: list[list[Expr]]) -> Registers:
    source, combine = op.operands[0].type, COMBINE[attributes.get(op, "kind")]
    digits = types.layout_of(source).dims[attributes.get(op, "axis")]
    lanes = [digit for digit in digits if digit.axis == Axis.LANE]
    masks = [digit.stride << bit for digit in lanes for bit in range(digit.size.bit_length() - 1)]
    is_paired = combine is operator.add and str(source.element_type) in emitter.paired
    results = []
    for terms in rows:
        total = in_chains(combine, _sum_in_pairs(terms) if is_paired else terms)
        for mask in masks:
            total = combine(*_pair(emitter, total, mask))
        results.append(total.value)
    is_index = op.result.type == types.i32() and emitter.has_dots
    return [emitter.uniform(results[0])] if is_index else results


def _sum_in_pairs(terms: list[Expr]) -> list[Expr]:
    if len(terms) % 2:
        return terms
    pairs = [Expr(join([a.value, b.value])) for a, b in zip(terms[::2], terms[1::2])]
    return list(map(Expr, split(in_chains(operator.add, pairs).value)))


def in_chains(combine: Callable[[Expr, Expr], Expr], terms: list[Expr]) -> Expr:
    chains = filter(None, (terms[i::_REDUCTION_CHAINS] for i in range(_REDUCTION_CHAINS)))
    return functools.reduce(combine, (functools.reduce(combine, chain) for chain in chains))


def _pair(emitter: Emitter, x: Expr, mask: int) -> list[Expr]:
    words = ir.VectorType.get([types.bits_of(x.type) // 32], types.i32())
    pairs = [emitter.pair(word, mask) for word in split(llvm.bitcast(words, x.value))]
    return [Expr(llvm.bitcast(x.type, join(side))) for side in zip(*pairs)]


def _exponent(emitter: Emitter, op: ir.Operation) -> Registers:
    """One multiply-add for each element, after a subtraction that only huge shifts take.

    A scalar factor of the source joins the scale, unless the shift has to cancel its rounding,
    or their product is out of range.
    """
    emitter.anchor(op)
    sources, shifts = (emitter.values[x] for x in list(op.operands)[:2])
    scale, bias = emitter.scalar(op.operands[2]), float(attributes.get(op, "bias", 0))
    distinct, count = list(dict.fromkeys(shifts)), len(sources)
    if 2 * len(distinct) >= count and not bias:  # testing the shifts would cost what it saves
        differences = in_pairs(emitter, "arith.subf", [sources, shifts])
        return in_pairs(emitter, "arith.mulf", [differences, [scale.value] * count])
    offsets = [(Expr(shift) * scale).apply("arith.negf") for shift in distinct]
    largest = functools.reduce(Expr.maximum, (x.apply("math.absf") for x in offsets))
    tile, factor = indices.split_scalar(op.operands[0], "arith.mulf")
    gain = scale if factor is None else scale * emitter.scalar(factor)

    def subtract_first() -> Registers:
        differences = in_pairs(emitter, "arith.subf", [sources, shifts])
        return [*differences, *[scale.like(0.0).value] * len(distinct), scale.value]

    limit = scale.like(_FUSED_EXPONENT_LIMIT)
    if factor is not None:
        limit = exponents.is_normal(gain).select(limit, -1.0)
    is_huge = emitter.rarely(largest > limit)
    usual = [*emitter.values[tile], *(x.value for x in offsets), gain.value]
    *values, multiplier = either(is_huge, subtract_first, usual)
    offset_for = dict(zip(distinct, values[count:]))
    if bias:
        offset_for = {shift: (Expr(x) + bias).value for shift, x in offset_for.items()}
    columns = values[:count], [multiplier] * count, [offset_for[x] for x in shifts]
    return in_pairs(emitter, "math.fma", columns)


def _shifted_exp2(emitter: Emitter, op: ir.Operation) -> Registers:
    return [emitter.exp2(Expr(x)).value for x in _exponent(emitter, op)]


_PRIMITIVE = ops.names_with(Trait.ELEMENTWISE) - ops.names_with(Trait.COMPOSITE)
RULES: dict[str, Rule] = dict.fromkeys(_PRIMITIVE, elementwise) | {
    "arith.constant": _constant,
    ops.assume.name: lambda emitter, op: None,
    ops.stop.name: lambda emitter, op: None,  # its loop reads the condition
    ops.iota.name: _iota,
    ops.broadcast.name: _broadcast,
    ops.transpose.name: _relabel,
    ops.reshape.name: _relabel,
    ops.join.name: _join,
    ops.reduce.name: lambda emitter, op: reduce(emitter, op, terms_of(emitter, op)),
    ops.exponent.name: _exponent,
    ops.shifted_exp2.name: _shifted_exp2,
}
