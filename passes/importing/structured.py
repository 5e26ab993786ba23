"""linalg's structured ops as tensors. Named ones have indexing maps and a body, as generics do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import linalg

from tilewright.dialect import attributes, inspect, rewrite, types
from tilewright.passes.importing import scalars, tensors, terms
from tilewright.passes.importing.indices import Computed, Index, Indices, in_order, index, running
from tilewright.passes.importing.tensors import Read, Role, Tensor
from tilewright.passes.importing.terms import Loop, Term

Known = Mapping[ir.Value, Tensor | Term]
_READS = "tensor.extract", "memref.load"
_IN_A_BODY = (
    *_READS,
    *("arith.constant", "linalg.index", "affine.apply", "tensor.dim", "memref.dim", "cf.assert"),
)
_SIGNED = {"arith.maxui": "arith.maxsi", "arith.minui": "arith.minsi"}
_AFFINE: dict[type, Callable[[Index, Index], Index]] = {
    ir.AffineAddExpr: Index.__add__,
    ir.AffineMulExpr: Index.__mul__,
    ir.AffineModExpr: Index.__mod__,
    ir.AffineFloorDivExpr: Index.__floordiv__,
    ir.AffineCeilDivExpr: lambda x, y: (x + y - 1) // y,
}


def is_structured(op: ir.Operation) -> bool:
    return op.name.startswith("linalg.") and linalg.get_indexing_maps(op.operation) is not None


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


class Structured:
    def __init__(
        self,
        op: ir.Operation,
        operands: Sequence[Tensor],
        known: Known,
        equate: Callable[[Index, Index], None],
    ) -> None:
        self._name, self._operands, self._body = op.name, operands, Body(op, known)
        maps = [x.value for x in linalg.get_indexing_maps(op.operation)]
        self._maps = [list(each.results) for each in maps]
        self._inputs = len(operands) - len(self._body.yielded)
        extents: dict[int, Index] = {}
        for tensor, expressions in zip(operands, self._maps):
            for size, x in zip(tensor.shape, expressions):
                if isinstance(x, ir.AffineDimExpr):
                    equate(extents.setdefault(x.position, size), size)
        if not maps or len(extents) < maps[0].n_dims or not self._body.yielded:
            raise terms.refusal(f"{op.name} has no output, or a loop whose length no operand gives")
        self._body.extents = self._extents = [extents[loop] for loop in range(len(extents))]

    def results(self) -> list[Tensor]:
        return [self._result(x) for x in range(self._inputs, len(self._operands))]

    def _loops_of(self, operand: int) -> list[int]:
        return [x.position for x in self._maps[operand] if isinstance(x, ir.AffineDimExpr)]

    def _result(self, output: int) -> Tensor:
        initial, kept = self._operands[output], self._loops_of(output)
        for x, size in zip(self._maps[output], initial.shape):
            is_loop = isinstance(x, ir.AffineDimExpr)
            if kept.count(x.position) > 1 if is_loop else (str(x), size) != ("0", 1):
                raise terms.refusal(
                    f"{self._name} writes only part of its output, at {x}; "
                    "index each axis of an output by a loop of its own"
                )
        value = self._body.yielded[output - self._inputs]
        used = self._arguments_of(value)
        reduces = len(kept) < len(self._extents)
        role = Role.VIEW if value in list(self._body.block.arguments) else Role.MAP
        if reduces:
            role = Role.CONTRACTION if self._multiplies(value, kept) else Role.REDUCTION
        operands = [*(self._operands[x] for x in used), *self._body.captured]
        result = Tensor(initial.shape, initial.element, role, operands, gathers=self._body.gathers)
        inner = {n: running(x, result) for n, x in enumerate(self._extents) if n not in kept}

        def define(read: Read, at: Indices) -> Term:
            pairs = zip(self._maps[output], at)
            outer = {x.position: y for x, y in pairs if isinstance(x, ir.AffineDimExpr)}
            loops = tuple((outer | inner)[n] for n in range(len(self._extents)))

            def argument(number: int) -> Term:
                tensor = self._operands[number]
                term = read(tensor, tuple(evaluated(x, loops) for x in self._maps[number]))
                return tensors.rounded(tensor, term) if role is Role.CONTRACTION else term

            def term(x: ir.Value) -> Term:
                return self._body.term(x, read, argument, loops)

            return self._reduction(output, term, list(inner.values())) if reduces else term(value)

        result.define = define
        return result

    def _arguments_of(self, value: ir.Value) -> list[int]:
        checks = [x for x in inspect.children(self._body.block) if x.name == "cf.assert"]
        wanted = [value, *(x.operands[0] for x in checks)]
        needed = rewrite.needed_by(wanted, self._body.block)
        used = {*wanted, *(x for op in needed for x in op.operands)}
        return [n for n, x in enumerate(self._body.block.arguments) if x in used]

    def _multiplies(self, value: ir.Value, kept: list[int]) -> bool:
        """Whether it sums products, of inputs that each have an output loop of their own."""
        names = {op.name for op in rewrite.needed_by([value], self._body.block)}
        own = [
            {n for n in kept if any(f"d{n}" in str(x).split() for x in self._maps[operand])}
            for operand in range(self._inputs)
        ]
        is_sum = names >= {"arith.addf", "arith.mulf"} or names >= {"arith.addi", "arith.muli"}
        return is_sum and any(a - b and b - a for a in own for b in own)

    def _reduction(self, output: int, term: Callable[[ir.Value], Term], inner: list[Index]) -> Term:
        carried = list(self._body.block.arguments)[self._inputs :]
        own = carried[output - self._inputs]
        op = inspect.producer(self._body.yielded[output - self._inputs])

        def is_fresh(x: ir.Value) -> bool:
            return max(self._arguments_of(x), default=-1) < self._inputs

        if op is not None and own in list(op.operands):
            others = [x for x in op.operands if x != own]
            if len(others) == 1 and is_fresh(others[0]):
                if op.name in scalars.COMBINERS:
                    return combined(op.name, term(own), reduced(op.name, term(others[0]), inner))
                if signed := _SIGNED.get(op.name):
                    extreme = reduced(signed, _sign_flipped(term(others[0])), inner)
                    return _sign_flipped(combined(signed, _sign_flipped(term(own)), extreme))
            test = inspect.producer(op.operands[0]) if op.name == "arith.select" else None
            if test is not None and test.name in ("arith.cmpf", "arith.cmpi") and len(others) == 2:
                fresh = [x for x in test.operands if is_fresh(x)]
                best = [x for x in test.operands if x in carried]
                if len(fresh) == len(best) == 1 and is_fresh(others[1]):
                    return self._at_best(op, test, own, term, inner)
        raise terms.refusal(
            f"{self._name} reduces by a rule that is not known to be associative; "
            "use a sum, product, minimum, maximum, bitwise op or the place of an extreme"
        )

    def _at_best(
        self,
        select: ir.Operation,
        test: ir.Operation,
        own: ir.Value,
        term: Callable[[ir.Value], Term],
        inner: list[Index],
    ) -> Term:
        """`select(key > best, value, own)`: the value at the first largest key, or the like."""
        key, best = test.operands
        keeps_if_true, is_swapped = (
            select.operands[1] == own,
            key in list(self._body.block.arguments)[self._inputs :],
        )
        key, best = (best, key) if is_swapped else (key, best)
        value = select.operands[2 if keeps_if_true else 1]
        with test.location:
            probe = terms.make("argument", scalars.element_of(key.type), detail=-1)
            predicate = scalars.term_of(test, [probe, probe]).detail
        keys = scalars.widened(scalars.converted(term(key), probe.type))
        is_float = scalars.is_float(probe.type)
        if predicate[1:] not in ("gt", "ge", "lt", "le") or (predicate[0] == "u" and not is_float):
            raise terms.refusal(f"{self._name} reduces by the comparison {predicate}; use < or >")
        is_max = (predicate[1] == "g") ^ is_swapped ^ keeps_if_true
        takes_ties = (predicate[2] == "e") ^ keeps_if_true
        kind = "max" if is_max else "min"
        combiner = f"arith.{kind}numf" if is_float else f"arith.{kind}si"
        extreme = reduced(combiner, keys, inner)
        if not self._follows(best, key, select, kind):
            raise terms.refusal(
                f"{self._name} compares with an output that does not keep the {kind}imum so far"
            )
        if value == key and own == best:
            return combined(combiner, term(own), extreme)
        if scalars.is_float(scalars.element_of(value.type)):
            raise terms.refusal(
                f"{self._name} keeps a float from the place of an extreme; keep its index"
            )
        choice = "arith.maxsi" if takes_ties else "arith.minsi"
        is_extreme = scalars.compared("oeq" if is_float else "eq", keys, extreme)
        places = scalars.select(is_extreme, term(value), scalars.identity(choice, term(value).type))
        # The two reductions are nested, so the outer needs variables of its own.
        fresh = {x: running(x.extent, x.owner) for each in inner for x in each.variables}
        places = terms.rewritten(places, changes=fresh, enter=lambda x: x is not extreme)
        beats = ("o" if is_float else "s") + ("g" if is_max else "l") + ("e" if takes_ties else "t")
        improves = scalars.compared(beats, extreme, scalars.widened(term(best)))
        return scalars.select(improves, reduced(choice, places, list(fresh.values())), term(own))

    def _follows(self, best: ir.Value, key: ir.Value, select: ir.Operation, kind: str) -> bool:
        """Whether the output `best` takes each `key` that `select` finds better."""
        position = list(self._body.block.arguments).index(best) - self._inputs
        if (update := inspect.producer(self._body.yielded[position])) is None:
            return False
        if update.name.startswith(f"arith.{kind}") and update.name in scalars.COMBINERS:
            return set(update.operands) == {key, best}
        carried = list(self._body.block.arguments)[self._inputs :]
        sides = [best if x in carried else key for x in list(select.operands)[1:]]
        if update.name != select.name or list(update.operands)[1:] != sides:
            return False
        tests = (inspect.producer(x.operands[0]) for x in (select, update))
        forms = {x and (x.name, *x.operands, attributes.get(x, "predicate")) for x in tests}
        return len(forms) == 1


def _sign_flipped(x: Term) -> Term:
    """Which makes the order of unsigned integers that of signed ones."""
    return scalars.apply("arith.xori", x, scalars.identity("arith.maxsi", x.type))


def reduced(combiner: str, body: Term, over: Sequence[Index]) -> Term:
    body, variables = scalars.widened(body), in_order(x for each in over for x in each.variables)
    if any(x.extent == 0 for x in variables):
        return scalars.identity(combiner, body.type)
    return (
        terms.make("reduce", body.type, body, detail=Loop(combiner, variables))
        if variables
        else body
    )


def combined(combiner: str, initial: Term, rest: Term) -> Term:
    initial = scalars.widened(initial)
    is_identity = initial.number == scalars.identity(combiner, rest.type).number
    return rest if is_identity else scalars.apply(combiner, initial, rest)


def softmax(x: Tensor, axis: int) -> Tensor:
    def along(of: Tensor, combiner: str) -> Tensor:
        result = Tensor((*x.shape[:axis], *x.shape[axis + 1 :]), "f32", Role.REDUCTION, [of])
        k = running(x.shape[axis], result)
        result.define = lambda read, at: reduced(
            combiner, read(of, (*at[:axis], k, *at[axis:])), [k]
        )
        return result

    def with_rows(name: str, of: Tensor, rows: Tensor, then: Callable[[Term], Term]) -> Tensor:
        def define(read: Read, at: Indices) -> Term:
            row = read(rows, (*at[:axis], *at[axis + 1 :]))
            return then(scalars.apply(name, scalars.widened(read(of, at)), row))

        return Tensor(x.shape, "f32", Role.MAP, [of, rows], define)

    top = along(x, "arith.maxnumf")
    weights = with_rows("arith.subf", x, top, lambda y: scalars.apply("math.exp", y))
    result = with_rows("arith.divf", weights, along(weights, "arith.addf"), lambda y: y)
    result.element = x.element
    return result
