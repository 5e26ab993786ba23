"""Narrow floats: those of up to 8 bits, the OCP Microscaling formats made of them, and tf32."""

from dataclasses import dataclass

from tilewright.errors import CompileError

BLOCK = 32  # neighbours that share a scale
SCALE_BIAS = 127
NAN_SCALE = 255


@dataclass(frozen=True)
class Minifloat:
    dtype: str  # its name in ml_dtypes
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits


# By their MLIR names. FNUZ types have no infinity, and their one NaN has the code of -0.
FP8 = {
    "f8E4M3FN": Minifloat("float8_e4m3fn", 4, 3, 7, 448.0),
    "f8E5M2": Minifloat("float8_e5m2", 5, 2, 15, 57344.0),
    "f8E4M3FNUZ": Minifloat("float8_e4m3fnuz", 4, 3, 8, 240.0),
    "f8E5M2FNUZ": Minifloat("float8_e5m2fnuz", 5, 2, 16, 57344.0),
}
OCP = ("f8E4M3FN", "f8E5M2")
FNUZ = ("f8E4M3FNUZ", "f8E5M2FNUZ")

# Of an f32 dot. tf32 keeps 10 bits of each mantissa, and three passes with it keep about 21.
PRECISIONS = ("exact", "tf32x3", "tf32")

MX = {
    "mxfp8_e4m3": FP8["f8E4M3FN"],
    "mxfp8_e5m2": FP8["f8E5M2"],
    "mxfp6_e2m3": Minifloat("float6_e2m3fn", 2, 3, 1, 7.5),
    "mxfp6_e3m2": Minifloat("float6_e3m2fn", 3, 2, 3, 28.0),
    "mxfp4": Minifloat("float4_e2m1fn", 2, 1, 1, 6.0),
}
# A scaled dot also takes this: fp4 codes in shorter blocks, whose scales are e4m3 with no sign.
NVFP4, NVFP4_BLOCK = "nvfp4", 16
SCALED = MX | {NVFP4: MX["mxfp4"]}


def block_of(format: str | None) -> int:
    """The elements that share a scale."""
    return NVFP4_BLOCK if format == NVFP4 else BLOCK


def check_precision(precision: object) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise CompileError(f"precision is {precision!r}; choose from {', '.join(PRECISIONS)}")
