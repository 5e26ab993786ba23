"""linalg's structured ops as tensors. Named ones have indexing maps and a body, as generics do."""

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import linalg

from tilewright.dialect import attributes, inspect, rewrite
from tilewright.passes.importing import scalars, tensors, terms
from tilewright.passes.importing.bodies import Body, Known, evaluated
from tilewright.passes.importing.indices import Index, Indices, in_order, running
from tilewright.passes.importing.tensors import Read, Role, Tensor
from tilewright.passes.importing.terms import Loop, Term

_SIGNED = {"arith.maxui": "arith.maxsi", "arith.minui": "arith.minsi"}


def is_structured(op: ir.Operation) -> bool:
    return op.name.startswith("linalg.") and linalg.get_indexing_maps(op.operation) is not None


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
        self._carried = list(self._body.block.arguments)[self._inputs :]  # the outputs so far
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
        own = self._carried[output - self._inputs]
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
                best = [x for x in test.operands if x in self._carried]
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
        keeps_if_true, is_swapped = select.operands[1] == own, key in self._carried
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
        if (update := inspect.producer(self._body.yielded[self._carried.index(best)])) is None:
            return False
        if update.name.startswith(f"arith.{kind}") and update.name in scalars.COMBINERS:
            return set(update.operands) == {key, best}
        sides = [best if x in self._carried else key for x in list(select.operands)[1:]]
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
    if not variables:
        return body
    return terms.make("reduce", body.type, body, detail=Loop(combiner, variables))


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
