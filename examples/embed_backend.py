"""Another system's front end, with Tilewright as its back end. Try it with `python`.

Its language is formulas over matrices, such as `A @ B * 2 + C`. It builds tile IR in an MLIR
context of its own, adds a pass of its own to the pipeline, and reads the diagnostics as data.
"""

import ast
import math

import numpy as np
from mlir import ir
from mlir.dialects import arith, func, scf

from tilewright import backend
from tilewright.backend import ops

TILE = 64
OPERATORS = {ast.Add: arith.addf, ast.Sub: arith.subf, ast.Mult: arith.mulf, ast.Div: arith.divf}


def translate(formula, names, context):
    """A kernel that takes the f16 matrices in `names` and writes the formula's value to `out`."""
    with context, ir.Location.file("formula", 1, 1):
        module = ir.Module.create()
        inputs = [*(matrix(ir.F16Type.get()) for _ in names), matrix(ir.F32Type.get())]
        kernel = func.FuncOp("formula", (inputs, []), ip=ir.InsertionPoint(module.body))
        kernel.arg_attrs = [
            ir.DictAttr.get({"tile.name": ir.StringAttr.get(name)}) for name in [*names, "out"]
        ]
        with ir.InsertionPoint(kernel.add_entry_block()):
            *views, out = kernel.arguments
            tiles = [arith.ceildivsi(length(out, axis), index(TILE)) for axis in (0, 1)]
            place = ops.program_id(*tiles, to=[x.type for x in tiles])
            corner = [arith.muli(x, index(TILE)) for x in place]
            tree = ast.parse(formula, mode="eval").body
            ops.store(evaluate(tree, dict(zip(names, views)), *corner), out, *corner, dims=[0, 1])
            func.return_([])
    return module


def evaluate(node, views, row, column):
    """The f32 tile of an expression's value that starts at this row and column."""
    with ir.Location.file("formula", node.lineno, node.col_offset + 1):
        match node:
            case ast.Constant(number):
                return splat(number)
            case ast.Name(name):
                return arith.extf(tile(ir.F32Type.get()), load(views[name], row, column))
            case ast.BinOp(ast.Name(left), ast.MatMult(), ast.Name(right)):
                return product(views[left], views[right], row, column)
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                sides = [evaluate(side, views, row, column) for side in (left, right)]
                return OPERATORS[type(operator)](*sides)
    raise SyntaxError(f"formulas have no `{ast.unparse(node)}`")


def product(a, b, row, column):
    loop = scf.ForOp(index(0), length(a, 1), index(TILE), [splat(0)])
    with ir.InsertionPoint(loop.body):
        k, total = loop.body.arguments
        scf.yield_([ops.dot(load(a, row, k), load(b, k, column), total, to=total.type)])
    return loop.result


def matrix(element):
    unknown = ir.ShapedType.get_dynamic_size()
    rows = ir.StridedLayoutAttr.get(0, [ir.ShapedType.get_dynamic_stride_or_offset(), 1])
    return ir.MemRefType.get([unknown, unknown], element, rows)


def tile(element):
    return ir.RankedTensorType.get([TILE, TILE], element)


def index(number):
    return arith.constant(ir.IntegerType.get_signless(32), number)


def length(view, axis):
    return ops.dim(view, to=ir.IntegerType.get_signless(32), axis=axis)


def splat(number):
    scalar = arith.constant(ir.F32Type.get(), float(number))
    return ops.broadcast(scalar, to=tile(scalar.type), dims=[])


def load(view, row, column):
    return ops.load(view, row, column, to=tile(view.type.element_type), dims=[0, 1])


def multiply_for_divide(module):
    """A pass: dividing by a power of two is multiplying by its reciprocal, exactly."""
    for op in backend.walk(module):
        if op.name != "arith.divf" or (source := op.operands[1].owner).name != "tile.broadcast":
            continue
        divisor = source.operands[0].owner.attributes["value"].value
        if math.frexp(divisor)[0] == 0.5:
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(arith.mulf(op.operands[0], splat(1 / divisor)))
            backend.remark(op, f"multiplying by {1 / divisor} in place of dividing")
            op.erase()


def main():
    context = ir.Context()
    backend.register(context)
    formula = "C + (A @ B - C * C) / 4"
    module = translate(formula, "ABC", context)

    pipeline = backend.Pipeline().insert(multiply_for_divide, after="simplify")
    artifact = pipeline.compile(module)
    print(f"{formula}, compiled for {artifact.target}")
    for each in artifact.diagnostics:
        print(f"  {each.severity} at column {each.column}: {each.message}")

    random = np.random.default_rng(0)
    shapes = (100, 150), (150, 70), (100, 70)
    a, b, c = (random.standard_normal(shape).astype(np.float16) for shape in shapes)
    out = np.zeros((100, 70), np.float32)
    artifact(A=a, B=b, C=c, out=out)
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    np.testing.assert_allclose(out, c + (a @ b - c * c) / 4, atol=1e-4)
    print("  the result is NumPy's")


if __name__ == "__main__":
    main()
