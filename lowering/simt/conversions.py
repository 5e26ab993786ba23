"""Rules for ops that change an element's type. Chips convert narrow floats two at a time."""

from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import ops, types
from tilewright.dialect.expr import Expr
from tilewright.lowering.simt import tiles
from tilewright.lowering.simt.emitter import (
    Emitter,
    Registers,
    Rule,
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
        words = [emitter.narrow_fp8(str(element), four) for four in _in_fours(values)]
        return emitter.unpack(words, register_type(element))[: len(values)]
    if len(values) % 2:
        return tiles.elementwise(emitter, op)
    pairs = [emitter.narrow_pair(op, values[i : i + 2]) for i in range(0, len(values), 2)]
    return emitter.unpack(pairs, element)


def _extend(emitter: Emitter, op: ir.Operation) -> Registers:
    source, element = op.operands[0], types.element_of(op.result.type)
    if not types.is_fp8(source.type):
        return tiles.elementwise(emitter, op)
    name, values, results = str(types.element_of(source.type)), emitter.values[source], []
    for word in (emitter.pack(four)[0] for four in _in_fours(values)):
        for pair in map(Expr, emitter.widen_fp8(name, word)):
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


RULES: dict[str, Rule] = {
    "arith.truncf": _truncate,
    "arith.extf": _extend,
    "arith.bitcast": _reinterpret,
    ops.reinterpret.name: _reinterpret,
}
