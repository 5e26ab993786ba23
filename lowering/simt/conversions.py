"""Rules for ops that change an element's type or scale, two or four elements at a time."""

import functools
import operator

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, formats, ops, types
from tilewright.dialect.expr import Expr, constant
from tilewright.lowering.simt import register_tiles
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
    either,
    register_type,
    run_type,
    split,
)


def _in_fours(values: Registers) -> list[Registers]:
    """The last is padded, since fp8 instructions take a whole word."""
    padded = values + values[-1:] * (-len(values) % 4)
    return [padded[i : i + 4] for i in range(0, len(padded), 4)]


def _truncate(emitter: Emitter, op: ir.Operation) -> Registers:
    values, element = emitter.values[op.operands[0]], types.element_of(op.result.type)
    if types.is_fp8(element):
        words = [x for four in _in_fours(values) for x in emitter.narrow_fp8(str(element), four)]
        return emitter.unpack(words, register_type(element))[: len(values)]
    if len(values) % 2:
        return register_tiles.elementwise(emitter, op)
    pairs = [emitter.narrow_pair(op, values[i : i + 2]) for i in range(0, len(values), 2)]
    return emitter.unpack(pairs, element)


def _extend(emitter: Emitter, op: ir.Operation) -> Registers:
    source, element = op.operands[0], types.element_of(op.result.type)
    if not types.is_fp8(source.type):
        return register_tiles.elementwise(emitter, op)
    name, values, results = str(types.element_of(source.type)), emitter.values[source], []
    for word in (emitter.pack(four)[0] for four in _in_fours(values)):
        for pair in map(Expr, emitter.widen_fp8_to(element, name, word)):
            if pair.type.element_type not in (element, types.f32()):
                pair = pair.apply("arith.extf", to=ir.VectorType.get([2], types.f32()))
            if pair.type.element_type != element:
                pair = pair.apply("arith.truncf", to=ir.VectorType.get([2], element))
            if element == types.f32():
                results += split(pair.value)
            else:
                results += emitter.unpack([llvm.bitcast(types.i32(), pair.value)], element)
    return results[: len(values)]


def _reinterpret(emitter: Emitter, op: ir.Operation) -> Registers:
    """Also for `arith.bitcast`, whose ratio is one."""
    source, element = op.operands[0], register_type(op.result.type)
    values, ratio = emitter.values[source], element.width / types.element_of(source.type).width
    if ratio == 1:
        return [x if x.type == element else llvm.bitcast(element, x) for x in values]
    if ratio > 1:
        runs = (values[i : i + int(ratio)] for i in range(0, len(values), int(ratio)))
        return [llvm.bitcast(element, emitter.fuse(run)) for run in runs]
    run = run_type(element, round(1 / ratio))
    return [x for value in values for x in emitter.scatter(llvm.bitcast(run, value), element)]


def _apply_scales(emitter: Emitter, op: ir.Operation) -> Registers:
    """One multiplication, since scales below 128 have room for the exponent. Others take two."""
    values, scales = (emitter.values[x] for x in op.operands)
    exponent = attributes.get(op, "exponent")
    by_place = dict(zip(register_tiles.held(op.result.type), scales))  # as memory had them in words
    distinct, bf16 = list(dict.fromkeys(by_place[x] for x in sorted(by_place))), values[0].type
    words = [Expr(emitter.pack(four)[0]) for four in _in_fours(distinct)]
    # Each word's bytes 0 and 2, then 1 and 3, in the exponents of two bf16 values.
    fields = [(word >> shift & 0x00FF_00FF) * (1 << 7) for word in words for shift in (0, 8)]

    def in_two_steps() -> Registers:
        raised = register_tiles.in_pairs(
            emitter, "arith.mulf", [values, [constant(2.0**exponent, bf16)] * len(values)]
        )
        factors = emitter.unpack([x.value for x in fields], bf16)
        # Scale 0 is a denormal number, and 255 is an infinity until it is multiplied by 0.
        clamped = (Expr(x).maximum(2.0**-formats.SCALE_BIAS) for x in factors)
        factors = [x.apply("math.fma", 0.0, x).value for x in clamped]
        return emitter.pack(raised + raised[: len(raised) % 2] + factors)

    is_large = (functools.reduce(operator.or_, words) & 0x8080_8080 - (1 << 32)).differs(0)
    usual = emitter.pack(values + values[: len(values) % 2])
    usual += [(x + (exponent << 7) * 0x0001_0001).value for x in fields]
    halves = emitter.unpack(either(emitter.rarely(is_large), in_two_steps, usual), bf16)
    factors = halves[-2 * len(fields) :]
    factor_of = {x: factors[i // 4 * 4 + (0, 2, 1, 3)[i % 4]] for i, x in enumerate(distinct)}
    return register_tiles.in_pairs(
        emitter, "arith.mulf", [halves[: len(values)], [factor_of[x] for x in scales]]
    )


def _bit_field(emitter: Emitter, op: ir.Operation) -> Registers:
    """Words are shifted only within their bytes, so fields share the shift. A permute does the
    rest, and brings two fields together for one mask.

        bytes 1 of w and of w >> 4   ->   [ .. | w >> 12 | .. | w >> 8 ] & 0x000F000F ^ 0x43004300
    """
    mask, base = (attributes.get(op, name) for name in ("mask", "base"))
    element, fields = op.result.type.element_type, list(zip(*map(emitter.values.get, op.operands)))

    @functools.cache
    def located(value: ir.Value, shift: ir.Value) -> tuple[Expr, Expr]:
        source, start = emitter.place_of(value)
        word = Expr(source)
        word = word if word.type.width == 32 else word.apply("arith.extui", to=types.i32())
        return word, Expr(shift) + start

    def in_byte(field: tuple) -> tuple[Expr, Expr]:
        word, start = located(*field)
        return word >> (start & 7), start >> 3

    @functools.cache
    def single(field: tuple) -> ir.Value:
        if mask < 0xFF:
            word, start = located(*field)
            return llvm.bitcast(element, emitter.masked(word >> start, mask, base).value)
        word, byte = in_byte(field)
        flipped = word ^ (base & 0xFF) * 0x0101_0101
        return llvm.bitcast(element, emitter.pick_bytes(flipped, Expr(base), (byte, 5, 6, 7)).value)

    @functools.cache
    def pair(first: tuple, second: tuple) -> Registers:
        if first[0] == second[0] and emitter.place_of(first[0])[0].type.width == 8:
            (byte, i), (_, j) = located(*first), located(*second)
            both = (byte >> i) + (byte << 16 - j)  # one multiplication, if `i` is 0
        else:
            (low, i), (high, j) = in_byte(first), in_byte(second)
            both = emitter.pick_bytes(low, high, (i, 0, j + 4, 0))
        return emitter.unpack(
            [emitter.masked(both, mask * 0x1_0001, base * 0x1_0001).value], element
        )

    if element.width == 32:
        return list(map(single, fields))
    pairs = map(pair, fields[::2], [*fields[1::2], fields[-1]])
    return [x for each in pairs for x in each][: len(fields)]


RULES: dict[str, Rule] = {
    "arith.truncf": _truncate,
    "arith.extf": _extend,
    ops.apply_scales.name: _apply_scales,
    ops.bit_field.name: _bit_field,
    "arith.bitcast": _reinterpret,
    ops.reinterpret.name: _reinterpret,
}
