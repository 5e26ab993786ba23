"""The Python front end. `definition` is the way in.

The `evaluator` walks a kernel's syntax tree. Run-time `values` and the `functions` on them emit ops
through the builder, the only module that imports MLIR. Whatever is known at compile time runs as
Python, and `guards` records what it reads.
"""

from tilewright.language.autodiff.pullbacks import vjp
from tilewright.language.functions import atomics, elementwise
from tilewright.language.functions.along_axis import concatenate, stack, take_along_axis
from tilewright.language.functions.atomics import *  # noqa: F403
from tilewright.language.functions.bitcasts import bitcast
from tilewright.language.functions.constructors import arange, broadcast_to, full, transpose, zeros
from tilewright.language.functions.dots import dequantize, dot, scaled_dot
from tilewright.language.functions.elementwise import *  # noqa: F403
from tilewright.language.functions.philox import mulhi, random
from tilewright.language.functions.programs import assume, cdiv, grid
from tilewright.language.functions.ranges import range, unroll
from tilewright.language.functions.reductions import max, mean, min, sum
from tilewright.language.functions.scans import cumprod, cumsum, reduce, scan
from tilewright.language.functions.schedules import schedule
from tilewright.language.functions.softmax import online_softmax
from tilewright.language.functions.sorting import argmax, argmin, argsort, sort, topk
from tilewright.language.functions.wrapping import wrapping
from tilewright.language.values.dtypes import (
    bf16,
    boolean,
    f4e2m1,
    f8e4m3,
    f8e4m3fnuz,
    f8e5m2,
    f8e5m2fnuz,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    u8,
    u32,
)

__all__ = [
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "assume",
    "bf16",
    "bitcast",
    "boolean",
    "broadcast_to",
    "cdiv",
    "concatenate",
    "cumprod",
    "cumsum",
    "dequantize",
    "dot",
    "f4e2m1",
    "f8e4m3",
    "f8e4m3fnuz",
    "f8e5m2",
    "f8e5m2fnuz",
    "f16",
    "f32",
    "full",
    "grid",
    "i8",
    "i16",
    "i32",
    "i64",
    "max",
    "mean",
    "min",
    "mulhi",
    "online_softmax",
    "random",
    "range",
    "reduce",
    "scaled_dot",
    "scan",
    "schedule",
    "sort",
    "stack",
    "sum",
    "take_along_axis",
    "topk",
    "transpose",
    "u8",
    "u32",
    "unroll",
    "vjp",
    "wrapping",
    "zeros",
]
__all__ += elementwise.__all__ + atomics.__all__
