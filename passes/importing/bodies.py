"""The scalar code in an op's region, and affine maps, as terms and indices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tilewright.dialect import inspect, rewrite, types
from tilewright.passes.importing import scalars, terms
from tilewright.passes.importing.indices import Computed, Index, Indices, index
from tilewright.passes.importing.tensors import Read, Tensor
from tilewright.passes.importing.terms import Term

Known = Mapping[ir.Value, Tensor | Term]
_READS = "tensor.extract", "memref.load"
_IN_A_BODY = (
    *_READS,
    *("arith.constant", "linalg.index", "affine.apply", "tensor.dim", "memref.dim", "cf.assert"),
)
_AFFINE: dict[type, Callable[[Index, Index], Index]] = {
    ir.AffineAddExpr: Index.__add__,
    ir.AffineMulExpr: Index.__mul__,
    ir.AffineModExpr: Index.__mod__,
    ir.AffineFloorDivExpr: Index.__floordiv__,
    ir.AffineCeilDivExpr: lambda x, y: (x + y - 1) // y,
}


def evaluated(
    expression: ir.AffineExpr, at: Sequence[Index], symbols: Sequence[Index] = ()
) -> Index:
    if isinstance(expression, ir.AffineSymbolExpr) and symbols:
        return symbols[expression.position]
    if isinstance(expression, ir.AffineDimExpr):
        return at[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return index(expression.value)
    if type(expression) not in _AFFINE:
        raise terms.refusal(f"{expression} is a symbol, which an indexing map cannot have here")
    sides = evaluated(expression.lhs, at, symbols), evaluated(expression.rhs, at, symbols)
    divides = not isinstance(expression, ir.AffineAddExpr | ir.AffineMulExpr)
    if divides and not (all(x.is_nonnegative for x in sides) and sides[1] != 0):
        raise terms.refusal(f"{expression} may divide a negative number, or by 0; rewrite the map")
    return _AFFINE[type(expression)](*sides)


def applied(op: ir.Operation, operands: Sequence[Index]) -> Term:
    """The result of an `affine.apply`."""
    map_ = op.attributes["map"].value
    return terms.integer(evaluated(map_.results[0], operands, operands[map_.n_dims :]))


def as_index(term: Term) -> Index:
    found = terms.index_of(term)
    return index(Computed(term)) if found is None else found


def number_of(attribute: ir.Attribute) -> Term:
    if not isinstance(attribute, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr):
        raise terms.refusal(f"{attribute} is not a number")
    element = "i1" if isinstance(attribute, ir.BoolAttr) else scalars.element_of(attribute.type)
    with np.errstate(over="ignore"):  # an f64 becomes an f32
        return terms.constant(types.DTYPES[element].type(attribute.value), element)


class Body:
    """The block of a structured op, a `tensor.generate` or a `tensor.pad`."""

    def __init__(self, op: ir.Operation, known: Known) -> None:
        self.block = inspect.body(op)
        for each in inspect.children(self.block)[:-1]:
            _check_in_body(each)
        self.yielded = list(inspect.terminator(self.block).operands)
        used = {x for each in inspect.walk(op) for x in each.operands}
        self._known = {x: known[x] for x in rewrite.inputs(op) if x in used}
        self.captured = [x for x in self._known.values() if isinstance(x, Tensor)]
        self.extents: Sequence[Index] = ()  # of the loops
        self.gathers = [
            tensor
            for each in inspect.children(self.block)
            if each.name in _READS and self._depends_on_data(list(each.operands)[1:])
            if isinstance(tensor := self._known[each.operands[0]], Tensor)
        ]

    def _depends_on_data(self, values: list[ir.Value]) -> bool:
        needed = rewrite.needed_by(values, self.block)
        used = {*values, *(x for op in needed for x in op.operands)}
        return any(op.name in _READS for op in needed) or not used.isdisjoint(self.block.arguments)

    def term(
        self, value: ir.Value, read: Read, argument: Callable[[int], Term], loops: Indices = ()
    ) -> Term:
        found: dict[ir.Value, Term] = {}

        def of(x: ir.Value) -> Term:
            if x in found:
                return found[x]
            if x not in self._known:
                return argument(list(self.block.arguments).index(x))
            return read(known, ()) if isinstance(known := self._known[x], Tensor) else known

        checks = [op for op in inspect.children(self.block) if op.name == "cf.assert"]
        for op in rewrite.needed_by([value, *(x.operands[0] for x in checks)], self.block):
            with op.location:
                found[op.results[0]] = self._step(op, read, of, loops)
        result = of(value)
        for op in checks:  # a kernel cannot raise, so the element shows the failure
            failed = terms.constant(
                float("nan") if scalars.is_float(result.type) else 0, result.type
            )
            result = scalars.select(of(op.operands[0]), result, failed)
        return result

    def _step(self, op: ir.Operation, read: Read, of: Callable[..., Term], loops: Indices) -> Term:
        if op.name == "arith.constant":
            return number_of(op.attributes["value"])
        if op.name == "linalg.index":
            return terms.integer(loops[op.attributes["dim"].value])
        if op.name == "arith.select" and self._broadcasts_nothing(op, of):
            return of(op.operands[2])
        if op.name == "affine.apply":
            return applied(op, [as_index(of(x)) for x in op.operands])
        if op.name in _READS:
            tensor: Any = self._known[op.operands[0]]
            return read(tensor, tuple(as_index(of(x)) for x in list(op.operands)[1:]))
        if op.name in ("tensor.dim", "memref.dim"):
            return size_along(self._known[op.operands[0]], of(op.operands[1]))
        return scalars.term_of(op, list(map(of, op.operands)))

    def _broadcasts_nothing(self, select: ir.Operation, of: Callable[..., Term]) -> bool:
        """Whether it is `size == 1 ? 0 : i` for a loop `i` that runs to `size`."""
        condition, then, otherwise = select.operands
        loop = inspect.producer(otherwise)
        if loop is None or loop.name != "linalg.index" or of(then).number != 0:
            return False
        return of(condition) is terms.zero(self.extents[loop.attributes["dim"].value] - 1)


def _check_in_body(op: ir.Operation) -> None:
    """Only what a body yields is computed, so even an op whose results go unused must be known."""
    if any(isinstance(x.type, ir.ShapedType) for x in op.results):
        raise inspect.error_at(op, f"{op.name} makes a {op.results[0].type} in a body of scalars")
    if op.name not in _IN_A_BODY and not scalars.is_scalar_op(op):
        raise inspect.error_at(
            op, f"{op.name} cannot be converted in a body; use arith and math ops"
        )


def size_along(tensor: Any, axis: Term) -> Term:
    if axis.number not in range(len(tensor.shape)):
        raise terms.refusal(f"an axis must be a constant from 0 to {len(tensor.shape) - 1}")
    return terms.integer(tensor.shape[axis.number])
