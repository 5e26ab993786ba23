"""Dots, and the ops that decode their operands."""

from mlir import ir

from tilewright.dialect import attributes
from tilewright.dialect.ops.definition import PORTABLE, define, has
from tilewright.dialect.ops.results import like
from tilewright.dialect.ops.traits import Trait

dot = define(
    "dot",
    "a b accumulator",
    "result",
    """`accumulator + a @ b`, for (M, K) and (K, N) tiles of one float type and an f32 accumulator,
    or of i8 and an i32 one, which wraps. The two 8-bit floats
    of one flavour may be mixed. Products and sums are at least f32, except that
    one dot's own sums of 8-bit products may keep as few as 13 bits. For f32 operands a `precision`
    may allow less: `tf32` cuts them to 10 bits of mantissa, and `tf32x3` adds two more such
    dots for the rest. Once placed it names its `instruction`.""",
    optional={"instruction": str, "precision": str},
    traits=Trait.DOT | Trait.KEEPS_ZERO,
    infer=like(2),
)
scaled_dot = define(
    "scaled_dot",
    "a b accumulator scales more_scales...",
    "result",
    """`accumulator + A @ transpose(B)` for (M, K) and (N, K) matrices. An operand with a format is
    the `data` of a `dequantize`, and has its tile of `scales`, a's first. At most one has no
    format, and is f16 or bf16. A target may first round the dequantized values to bf16, which
    changes only those below 2^-126. The format may also be `nvfp4`: the codes of `mxfp4`, with the
    byte of an e4m3 scale, not negative, for each 16.""",
    optional={"a_format": str, "b_format": str, "instruction": str},
    traits=Trait.DOT | Trait.PACKED,
    infer=like(2),
)
dequantize = define(
    "dequantize",
    "data scales",
    "tile",
    """An (M, K) tile of f32 or bf16 from an MX `format`. Each row of the i8 `data` packs K codes,
    low bits first. Each of the (M, K / 32) i8 `scales` multiplies 32 neighbours by 2 to the power
    of its unsigned value less 127; 255 makes them NaN.""",
    required={"format": str},
    levels=PORTABLE,
    traits=Trait.PACKED,
)
apply_scales = define(
    "apply_scales",
    "source scales",
    "tile",
    """A bf16 tile times 2 to the power of `exponent`, from 1 to 126, and then times the scales of
    `dequantize`, one for each element. For targets that multiply bf16 values.""",
    required={"exponent": int},
    traits=Trait.SAME_LAYOUT,
    infer=like(0),
)
decode_pairs = define(
    "decode_pairs",
    "codes scales",
    "tile",
    """Two bf16 values in an i32 for each two codes of `dequantize`: an i8 in `mxfp4`, or an i16 in
    an 8-bit format. Each pair has its own scale. A zero may lose its sign. For AMD.""",
    required={"format": str},
    traits=Trait.SAME_LAYOUT,
)
bit_field = define(
    "bit_field",
    "words shifts",
    "tile",
    """The f16, bf16 or f32 tile whose bits are `(words >> shifts & mask) ^ base`, for GPUs. The
    words are i8, i16 or i32, and the shifts i32. `mask` is below 256, and no shift brings it bits
    from beyond a word.""",
    required={"mask": int, "base": int},
    traits=Trait.SAME_LAYOUT | Trait.THREAD_LOCAL,
)


def is_dot(op: ir.Operation | None) -> bool:
    return has(op, Trait.DOT)


def formats_of(dot: ir.Operation) -> list[str | None]:
    return [attributes.get(dot, name) for name in ("a_format", "b_format")]
