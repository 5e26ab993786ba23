"""The rule for MX codes that become pairs of bf16 values."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import llvm

from tilewright.dialect import attributes, ops, types
from tilewright.dialect.expr import Expr, constant, value_of
from tilewright.lowering.rocdl.emitter import RocdlEmitter
from tilewright.lowering.simt.emitter import Registers, Rule, intrinsic, split
from tilewright.lowering.simt.register_tiles import in_pairs

_KINDS = {"mxfp4": "fp4", "mxfp8_e4m3": "fp8", "mxfp8_e5m2": "bf8"}
_ONE_EXPONENT = 1 << 23  # of an f32
_FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_EACH_BYTE = 0x0101_0101


def _decode_pairs(emitter: RocdlEmitter, op: ir.Operation) -> Registers:
    codes, scales = (emitter.values[x] for x in op.operands)
    blocks: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for code, scale in zip(codes, scales):
        blocks[scale].append(code)
    pairs: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
    count = 32 // codes[0].type.width
    for scale, block in blocks.items():
        # A multiply picks its byte of a word for nothing. LLVM would give a shift a mask.
        byte = Expr(scale).apply("arith.extui", to=types.i32()).value
        exponent = Expr(intrinsic("llvm.amdgcn.mul.u24", byte.type, byte, value_of(_ONE_EXPONENT)))
        if emitter.target.converts_mx:
            decode = functools.partial(_converted, _KINDS[attributes.get(op, "format")], count)
        else:
            decode = functools.partial(_looked_up, emitter)
        for run in (block[i : i + count] for i in range(0, len(block), count)):
            (word,) = emitter.pack(run + run[-1:] * (count - len(run)))
            pairs.update(zip([(x, scale) for x in run], decode(Expr(word), exponent)))
    return [pairs[x] for x in zip(codes, scales)]


def _converted(kind: str, count: int, word: Expr, exponent: Expr) -> Registers:
    """The instruction reads only the exponent of its f32 scale, as an E8M0 code."""
    name, pair = (
        f"llvm.amdgcn.cvt.scalef32.pk.bf16.{kind}",
        ir.VectorType.get([2], ir.BF16Type.get()),
    )
    scale = llvm.bitcast(types.f32(), exponent.value)
    parts = (value_of(i) if kind == "fp4" else constant(i, types.integer(1)) for i in range(count))
    return [llvm.bitcast(types.i32(), intrinsic(name, pair, word.value, scale, x)) for x in parts]


def _looked_up(emitter: RocdlEmitter, word: Expr, exponent: Expr) -> Registers:
    """A byte permute takes four fp4 codes to fp8, which the chip widens. Each product with the
    scale is exact in bf16, so its upper half is all of it."""
    name = emitter.target.fp8[0]
    # Negative, but for zero, so that masking with a code's sign never makes FNUZ's NaN.
    table = (0.0 - np.array(_FP4_MAGNITUDES)).astype(types.DTYPES[name]).view(np.int32)
    # Scale 0 is a denormal number, and 255 is an infinity until it is multiplied by 0.
    factor = exponent.maximum(_ONE_EXPONENT // 2).apply("arith.bitcast", to=types.f32())
    factor = factor.apply("math.fma", 0.0, factor)

    def products(magnitudes: Expr, signs: Expr) -> Sequence[Expr]:
        picks = (magnitudes & 7 * _EACH_BYTE).value
        codes = intrinsic(
            "llvm.amdgcn.perm", word.type, *map(value_of, table.tolist()[::-1]), picks
        )
        halves = emitter.widen_fp8(name, (Expr(codes) & (signs | 0x7F * _EACH_BYTE)).value)
        codes = [x for half in halves for x in split(half)]
        values = in_pairs(emitter, "arith.mulf", [codes, [factor.value] * len(codes)])
        return [Expr(x).apply("arith.bitcast", to=word.type) for x in values]

    both = zip(products(word, word << 4), products(word >> 4, word))
    return [emitter.pick_bytes(low, high, (2, 3, 6, 7)).value for low, high in both]


RULES: dict[str, Rule] = {ops.decode_pairs.name: _decode_pairs}
