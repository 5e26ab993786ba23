"""Integer divisions that arrive as f64 ones, as torch-mlir writes `a // b`.

Kernels compute f64 as f32, which would round any integer above 2^24.

    fptosi(floor(divf(sitofp %a, sitofp %b))) : f64   ->   floordivsi(%a, %b) : i64
"""

from mlir import ir
from mlir.dialects import arith

from tilewright.dialect import inspect, rewrite, types

_EXTENSIONS = {"arith.sitofp": arith.extsi, "arith.uitofp": arith.extui}


def restore(function: ir.Operation) -> None:
    for op in list(inspect.walk(function)):
        if op.name == "arith.fptosi" and str(op.operands[0].type) == "f64":
            _restore(op)


def _restore(conversion: ir.Operation) -> None:
    floor = _made_by(conversion.operands[0], "math.floor")
    quotient = _made_by((floor or conversion).operands[0], "arith.divf")
    if quotient is None or not all(map(_is_integer, quotient.operands)):
        return
    sides = [_made_by(x, *_EXTENSIONS) for x in quotient.operands]
    with rewrite.before(conversion):
        result = (arith.floordivsi if floor else arith.divsi)(*map(_integer, quotient.operands))
        if conversion.result.type != result.type:
            result = arith.trunci(conversion.result.type, result)
    rewrite.replace(conversion, [result])
    for op in dict.fromkeys([floor, quotient, *sides]):
        if op is not None and not inspect.users(op.result):
            op.erase()


def _made_by(value: ir.Value, *names: str) -> ir.Operation | None:
    op = inspect.producer(value)
    return op if op is not None and op.name in names else None


def _is_integer(value: ir.Value) -> bool:
    if (number := inspect.constant_of(value)) is not None:
        return abs(number) < 2**63 and number == int(number)
    op = _made_by(value, *_EXTENSIONS)
    return op is not None and (op.name == "arith.sitofp" or op.operands[0].type.width < 64)


def _integer(value: ir.Value) -> ir.Value:
    i64 = types.integer(64)
    if (op := _made_by(value, *_EXTENSIONS)) is None:
        return arith.constant(i64, int(inspect.constant_of(value) or 0))
    (source,) = op.operands
    return source if source.type == i64 else _EXTENSIONS[op.name](i64, source)
