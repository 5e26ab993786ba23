"""The meaning of the ops on MX formats. ml_dtypes says what each code stands for."""

import ml_dtypes
import numpy as np

from tilewright.dialect import formats, ops
from tilewright.dialect.interpreter import tile_ops
from tilewright.dialect.interpreter.arithmetic import Rule, rounded
from tilewright.dialect.interpreter.program import Step


def _values(data: np.ndarray, scales: np.ndarray, format: str, block: int = 0) -> np.ndarray:
    """In f64, which holds every one exactly."""
    element = formats.SCALED[format]
    bits = np.unpackbits(data.view(np.uint8), axis=1, bitorder="little")
    codes = np.packbits(bits.reshape(len(data), -1, element.bits), axis=2, bitorder="little")
    numbers = codes[..., 0].view(getattr(ml_dtypes, element.dtype)).astype(np.float64)
    kind = ml_dtypes.float8_e4m3fn if format == formats.NVFP4 else ml_dtypes.float8_e8m0fnu
    factors = scales.view(kind).astype(np.float64)
    return numbers * factors.repeat(block or formats.block_of(format), axis=1)


def _dequantize(step: Step, data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return rounded(_values(data, scales, step.attributes["format"]), step.type.dtype)


def _decode_pairs(step: Step, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    data, factors = (np.ascontiguousarray(x).reshape(1, -1) for x in (codes, scales))
    values = _values(data, factors, step.attributes["format"], block=2)
    return rounded(values, np.dtype(ml_dtypes.bfloat16)).view(np.int32).reshape(codes.shape)


def scaled_dot(
    step: Step, a: np.ndarray, b: np.ndarray, accumulator: np.ndarray, *scales: np.ndarray
) -> np.ndarray:
    if format := step.attributes.get("a_format"):
        a = _values(a, scales[0], format)
    if format := step.attributes.get("b_format"):
        b = _values(b, scales[-1], format)
    return tile_ops.dot(step, a, b.T, accumulator)


RULES: dict[str, Rule] = {
    ops.dequantize.name: _dequantize,
    ops.decode_pairs.name: _decode_pairs,
    ops.scaled_dot.name: scaled_dot,
}
