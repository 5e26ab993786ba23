"""Elementwise ops, on scalars and on tiles, against Python's own numbers."""

import math
import operator

import numpy as np
import pytest

from tilewright.dialect import interpreter
from tilewright.dialect.context import new_context
from tilewright.dialect.interpreter import arithmetic
from tilewright.dialect.ops import names_with
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.parse import parse
from tilewright.dialect.types import DTYPES

pytestmark = pytest.mark.filterwarnings("error")

INF, NAN = math.inf, math.nan


def evaluate(op, element, rows, result=None):
    """Apply an op to each row of operands, once as tiles and once as scalars."""
    result, count = result or element, len(rows)
    operands = np.array(rows).astype(DTYPES[element]).T
    lines = []
    for form, (source, target, dims) in enumerate(
        [(f"tensor<{count}x{element}>", f"tensor<{count}x{result}>", [1]), (element, result, [])]
    ):
        start = "%i" if form else "%c0"
        names = [f"%x{form}{k}" for k in range(len(operands))]
        lines += [
            f'{name} = "tile.load"(%in, %c{k}, {start}) {{dims = {dims}}}'
            f" : (!in, i32, i32) -> {source}"
            for k, name in enumerate(names)
        ]
        cast = f"to {target}" if result != element and "cmp" not in op else ""
        lines += [
            f"%y{form} = {op} {', '.join(names)} : {source} {cast}",
            f'"tile.store"(%y{form}, %out, %c{form}, {start}) {{dims = {dims}}}'
            f" : ({target}, !out, i32, i32) -> ()",
        ]
    text = f"""
    !in = memref<?x?x{element}, strided<[?, ?]>>
    !out = memref<?x?x{result}, strided<[?, ?]>>
    func.func @f(%in: !in, %out: !out, %n: i32) {{
      %c0 = arith.constant 0 : i32  %c1 = arith.constant 1 : i32  %c2 = arith.constant 2 : i32
      scf.for %i = %c0 to %n step %c1 : i32 {{ {" ".join(lines)} }}
      return
    }}"""
    out = np.zeros((2, count), DTYPES[result])
    interpreter.run(parse(text, "op.mlir", new_context()), [operands, out, count])
    assert out[0].tobytes() == out[1].tobytes()
    return (out[0] if result[0] == "i" else out[0].astype(float)).tolist()


def wrap(x, bits):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


SIGNED = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": quotient,
    "remsi": lambda a, b: a - b * quotient(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "maxsi": max,
    "minsi": min,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
}
UNSIGNED = {"divui": operator.floordiv, "remui": operator.mod, "shrui": operator.rshift}


def test_every_op_has_a_rule():
    assert names_with(Trait.ELEMENTWISE).issubset(arithmetic.RULES)


@pytest.mark.parametrize("bits", [8, 64])
@pytest.mark.parametrize("name", SIGNED | UNSIGNED)
def test_integers_wrap(name, bits):
    edges = [-(2 ** (bits - 1)), -7, -1, 2, 7, 2 ** (bits - 1) - 1]
    rows = [(a, b) for a in edges for b in ([0, 1, bits - 1] if name[:2] == "sh" else edges)]
    expected = [
        SIGNED[name](a, b) if name in SIGNED else UNSIGNED[name](a % 2**bits, b % 2**bits)
        for a, b in rows
    ]
    assert evaluate(f"arith.{name}", f"i{bits}", rows) == [wrap(x, bits) for x in expected]


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons(name):
    compare = getattr(operator, name)
    rows = [(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1)]
    for prefix in [""] if name in ("eq", "ne") else "su":
        read = (lambda x: x % 2**32) if prefix == "u" else int
        expected = [compare(read(a), read(b)) for a, b in rows]
        assert evaluate(f"arith.cmpi {prefix}{name},", "i32", rows, "i1") == expected
    for prefix in "ou":
        expected = [compare(a, b) for a, b in rows] + [prefix == "u"]
        assert evaluate(f"arith.cmpf {prefix}{name},", "bf16", [*rows, (NAN, 0)], "i1") == expected


CASES = [
    # A tie goes to even; a hair above a tie must not be rounded to the tie first.
    ("arith.truncf", "f32", "bf16", [[1 + 2**-8], [1 + 3 * 2**-8]], [1.0, 1 + 2**-6]),
    ("arith.truncf", "f32", "f16", [[65519], [65520], [2**-25]], [65504.0, INF, 0.0]),
    ("arith.sitofp", "i64", "bf16", [[2**62 + 2**54 + 1], [-3]], [2.0**62 + 2**55, -3.0]),
    ("math.fma", "f32", None, [[1 + 2**-12, 1 + 2**-12, 2**-100]], [1 + 2**-11 + 2**-23]),
    ("math.fma", "bf16", None, [[1 + 2**-4, 1 + 2**-4, 2**-100]], [1 + 2**-3 + 2**-7]),
    ("math.fma", "f32", None, [[INF, 1, 1], [1e38, 1e38, 0]], [INF, INF]),
    ("arith.addf", "f16", None, [[2048, 1], [2048, 3], [6e4, 6e4]], [2048.0, 2052.0, INF]),
    ("arith.subf", "f32", None, [[1, 3], [INF, INF]], [-2.0, NAN]),
    ("arith.mulf", "bf16", None, [[3, -0.0], [1.5, 1.5]], [-0.0, 2.25]),
    ("arith.divf", "f32", None, [[1, -0.0], [0, 0], [3, 2]], [-INF, NAN, 1.5]),
    ("arith.negf", "f16", None, [[0], [-2]], [-0.0, 2.0]),
    ("arith.maxnumf", "f32", None, [[NAN, 1], [2, 1]], [1.0, 2.0]),
    ("arith.minnumf", "f32", None, [[1, NAN], [2, 1]], [1.0, 1.0]),
    ("arith.maximumf", "f32", None, [[NAN, 1], [-0.0, 0], [0, -0.0]], [NAN, 0.0, 0.0]),
    ("arith.minimumf", "f32", None, [[1, NAN], [-0.0, 0], [2, 1]], [NAN, -0.0, 1.0]),
    ("arith.cmpf uno,", "f32", "i1", [[NAN, 1], [1, 1]], [True, False]),
    ("arith.cmpf ord,", "f32", "i1", [[NAN, 1], [1, 1]], [False, True]),
    ("arith.fptosi", "f32", "i8", [[NAN], [-1.9], [300], [-INF]], [0, -1, 127, -128]),
    ("arith.fptosi", "f32", "i64", [[2.0**63], [-1e30], [NAN]], [2**63 - 1, -(2**63), 0]),
    ("arith.uitofp", "i8", "f16", [[-1]], [255.0]),
    ("arith.extf", "bf16", "f32", [[1.5]], [1.5]),
    ("arith.extsi", "i1", "i32", [[1], [0]], [-1, 0]),
    ("arith.extui", "i1", "i32", [[1], [0]], [1, 0]),
    ("arith.extui", "i8", "i32", [[-1]], [255]),
    ("arith.trunci", "i32", "i1", [[2], [3]], [False, True]),
    ("arith.addi", "i1", None, [[1, 1], [1, 0]], [False, True]),
    ("arith.bitcast", "i32", "f32", [[0x3FC00000]], [1.5]),
    ("math.absi", "i8", None, [[-128], [-3]], [-128, 3]),
    ("math.absf", "f32", None, [[-0.0], [-3]], [0.0, 3.0]),
    ("math.floor", "f32", None, [[-0.5]], [-1.0]),
    ("math.ceil", "f32", None, [[-0.5]], [-0.0]),
    ("math.log", "f32", None, [[0], [-1]], [-INF, NAN]),
    ("math.exp", "f32", None, [[-INF], [100]], [0.0, INF]),
]


@pytest.mark.parametrize(("op", "element", "result", "rows", "expected"), CASES)
def test_edge_cases(op, element, result, rows, expected):
    assert repr(evaluate(op, element, rows, result)) == repr(expected)


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh", "erf", "sqrt", "rsqrt"])
def test_functions(name):
    function, points = getattr(math, name, lambda x: x**-0.5), [0.125, 0.75, 3.0]
    expected = [float(np.float32(function(x))) for x in points]
    assert evaluate(f"math.{name}", "f32", [[x] for x in points]) == expected
