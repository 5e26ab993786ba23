"""The rows of the op table for the `arith`, `math`, `scf` and `func` ops that tile IR accepts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dialect.ops.definition import TABLE, Definition
from tilewright.dialect.ops.results import Inference, compared, like
from tilewright.dialect.ops.traits import Trait

_ELEMENTWISE = Trait.ELEMENTWISE | Trait.SAME_LAYOUT | Trait.THREAD_LOCAL
_ZERO, _INFINITY, _SIGN = Trait.KEEPS_ZERO, Trait.KEEPS_INFINITY, Trait.NONNEGATIVE_IF_ALL
_LIKE_OPERANDS = like(0)


def _structure(name: str, traits: Trait = Trait.NONE) -> Definition:
    TABLE[name] = Definition(name, results=("results...",), traits=traits)
    return TABLE[name]


def _elementwise(
    names: str,
    traits: Trait = Trait.NONE,
    infer: Inference | None = _LIKE_OPERANDS,
    function: Callable[..., Any] | None = None,
) -> None:
    rest: dict[str, Any] = {"traits": traits | _ELEMENTWISE, "infer": infer, "function": function}
    for name in names.split():
        TABLE[name] = Definition(name, results=("result",), **rest)


# A constant is a scalar, or a tile with one value throughout.
constant = _structure("arith.constant", Trait.SAME_LAYOUT | Trait.REPEATS)
for_ = _structure("scf.for", Trait.LOOP)
if_ = _structure("scf.if")
yield_ = _structure("scf.yield", Trait.TERMINATOR)
_structure("func.return", Trait.TERMINATOR)

_elementwise("arith.select", _INFINITY, like(1))
_elementwise("arith.cmpi arith.cmpf", infer=compared)

# Integers.
_elementwise("arith.addi", _ZERO | _SIGN | Trait.OVERFLOWS)
_elementwise("arith.subi", _ZERO)
_elementwise("arith.muli arith.shli", _SIGN | Trait.OVERFLOWS)
_elementwise("arith.minsi", _SIGN)
_elementwise("arith.remsi arith.divsi arith.shrsi arith.ori arith.xori", _SIGN | Trait.SHRINKS)
_elementwise("arith.divui arith.remui arith.shrui")
_elementwise("arith.floordivsi arith.ceildivsi", Trait.COMPOSITE | _SIGN | Trait.SHRINKS)
_elementwise("arith.andi", Trait.NONNEGATIVE_IF_ANY)
_elementwise("arith.maxsi", Trait.NONNEGATIVE_IF_ANY | Trait.SHRINKS)
_elementwise("math.absi", Trait.NONNEGATIVE | Trait.OVERFLOWS)

# Floats.
_elementwise("arith.addf", _ZERO | _INFINITY | _SIGN)
_elementwise("arith.subf", _ZERO | _INFINITY)
_elementwise("arith.mulf arith.minimumf", _INFINITY | _SIGN)
_elementwise("arith.divf", Trait.TRANSCENDENTAL | _INFINITY)
_elementwise("arith.negf", _ZERO)
_elementwise("arith.maximumf", _INFINITY | Trait.NONNEGATIVE_IF_ANY)
_elementwise("arith.minnumf", _SIGN)
_elementwise("arith.maxnumf math.floor math.ceil math.roundeven")
_elementwise("math.absf", _ZERO | Trait.NONNEGATIVE)
_elementwise("math.fma", _INFINITY)

# Conversions, whose result type is given.
_elementwise("arith.extf arith.truncf", _ZERO | _INFINITY | _SIGN, None)
_elementwise("arith.extsi", _ZERO | _SIGN, None)
_elementwise("arith.extui", _ZERO | Trait.NONNEGATIVE, None)
_elementwise("arith.trunci arith.sitofp arith.bitcast", _ZERO, None)
_elementwise("arith.uitofp", Trait.NONNEGATIVE, None)
_elementwise("arith.fptosi", infer=None)

# Functions of real numbers.
_elementwise("math.sqrt", Trait.TRANSCENDENTAL | Trait.NONNEGATIVE, function=np.sqrt)
_elementwise("math.exp2", Trait.TRANSCENDENTAL | Trait.NONNEGATIVE, function=np.exp2)
_elementwise("math.log2", Trait.TRANSCENDENTAL, function=np.log2)
_elementwise("math.rsqrt", Trait.COMPOSITE, function=lambda x: 1 / np.sqrt(x))
_elementwise("math.exp", Trait.COMPOSITE, function=np.exp)
_elementwise("math.log", Trait.COMPOSITE, function=np.log)
_elementwise("math.tanh", Trait.COMPOSITE, function=np.tanh)
_elementwise("math.erf", Trait.COMPOSITE, function=np.vectorize(math.erf, otypes=[np.float64]))
_elementwise("math.sin", Trait.COMPOSITE | _ZERO, function=np.sin)
_elementwise("math.cos", Trait.COMPOSITE, function=np.cos)
_elementwise("math.log1p", Trait.COMPOSITE | _ZERO, function=np.log1p)
_elementwise("math.expm1", Trait.COMPOSITE | _ZERO, function=np.expm1)
_elementwise("math.powf", Trait.COMPOSITE, function=np.float_power)
