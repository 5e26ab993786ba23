"""Builds the scalars and tiles of one kernel, whose axes are named by variables."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import arith, scf

from tilewright.dialect import expr, ops, types
from tilewright.dialect.expr import Expr
from tilewright.passes.importing.indices import Atom, Computed, Index, Quotient, Symbol, Variable
from tilewright.passes.importing.terms import Term
from tilewright.passes.importing.tiling import Plan
from tilewright.passes.importing.windows import Window

Axes = tuple[Variable, ...]
Parameter = Window | Symbol | int  # the last is the position of a scalar argument
Step = Callable[[list[ir.Value]], list[ir.Value]]


class Value(NamedTuple):
    """It is the same all along the tiled variables that are not among its axes."""

    ssa: ir.Value
    axes: Axes = ()
    is_dot: bool = False  # others are transposed to meet it


class Values:
    def __init__(self, plan: Plan, block: ir.Block) -> None:
        self.plan, self._block = plan, block
        self.parameters: list[Parameter] = []
        self._arguments: dict[Any, ir.Value] = {}
        self.starts: collections.ChainMap[Variable, ir.Value] = collections.ChainMap()
        self.known: collections.ChainMap[Term, Any] = collections.ChainMap()

    def argument(self, parameter: Parameter, type_: ir.Type) -> ir.Value:
        key = parameter.identity if isinstance(parameter, Window) else parameter
        if key not in self._arguments:
            self.parameters.append(parameter)
            self._arguments[key] = self._block.add_argument(type_, ir.Location.current)
        return self._arguments[key]

    def tiled(self, variables: Any) -> Axes:
        return tuple(x for x in self.plan.sizes if x in variables)

    def type_of(self, element: str, axes: Axes) -> ir.Type:
        return types.tile([self.plan.sizes[x] for x in axes], ir.Type.parse(element))

    def constant(self, number: Any, element: str, axes: Axes = ()) -> Value:
        return Value(expr.constant(number, self.type_of(element, axes)), axes)

    def arranged(self, value: Value, axes: Axes) -> ir.Value:
        ssa, own = value.ssa, tuple(x for x in axes if x in value.axes)
        if own != value.axes:
            ssa = ops.transpose(ssa, dims=[value.axes.index(x) for x in own])
        if own != axes:
            to = self.type_of(str(types.element_of(ssa.type)), axes)
            ssa = ops.broadcast(ssa, to=to, dims=[axes.index(x) for x in own])
        return ssa

    def apply(
        self, name: str, *args: Value, to: str | None = None, predicate: str | None = None
    ) -> Value:
        leader = max(args, key=lambda x: (len(x.axes), x.is_dot))
        axes = self.tiled({axis for x in args for axis in x.axes})
        axes = leader.axes if len(leader.axes) == len(axes) else axes
        named = {}
        if predicate:
            kinds = arith.CmpFPredicate if name == "arith.cmpf" else arith.CmpIPredicate
            number = next(x.value for x in kinds if x.name.lower() == predicate)
            named, to = {"predicate": ir.IntegerAttr.get(types.integer(64), number)}, "i1"
        result = self.type_of(to or str(types.element_of(args[-1].ssa.type)), axes)
        op = ir.Operation.create(name, [result], [self.arranged(x, axes) for x in args], named)
        return Value(op.result, axes, any(x.is_dot for x in args))

    def resized(self, value: Value, to: str, signed: bool = True) -> Value:
        before, after = types.element_of(value.ssa.type).width, int(to[1:])
        name = "trunci" if after < before else "extsi" if signed else "extui"
        return value if before == after else self.apply(f"arith.{name}", value, to=to)

    def index(self, value: Index, to: str = "i32", at_start: bool = False) -> Value:
        """It wraps round if it does not fit. `at_start` gives a tile's first element alone."""
        for window in self.parameters if value.number is None else ():
            if isinstance(window, Window) and value in window.sizes:
                size = ops.dim(self._arguments[window.identity], axis=window.sizes.index(value))
                return self.resized(Value(size), to)
        parts = []
        for factor, atoms in value.products():
            factors = [self.resized(self._atom(x, at_start), to) for x in atoms]
            if factor != 1 or not factors:
                half = 2 ** (int(to[1:]) - 1)
                factors.append(self.constant((factor + half) % (2 * half) - half, to))
            parts.append(self._folded("arith.muli", factors))
        return self._folded("arith.addi", parts or [self.constant(0, to)])

    def _folded(self, name: str, values: list[Value]) -> Value:
        result, *rest = sorted(values, key=lambda x: len(x.axes))
        for value in rest:
            result = self.apply(name, result, value)
        return result

    def _atom(self, atom: Atom, at_start: bool) -> Value:
        if isinstance(atom, Computed):
            return self.known[atom.term]
        if isinstance(atom, Symbol):
            return Value(self.argument(atom, types.integer(64 if atom.kind == "stride" else 32)))
        if isinstance(atom, Quotient):
            sides = atom.dividend, atom.divisor
            to = "i32" if all(x.fits_i32 for x in sides) else "i64"
            return self.apply("arith.divui", *(self.index(x, to, at_start) for x in sides))
        start = Value(self.start(atom))
        if at_start or atom not in self.plan.sizes:
            return start
        offsets = Value(ops.iota(axis=0, to=self.type_of("i32", (atom,))), (atom,))
        return offsets if self.plan.is_whole(atom) else self.apply("arith.addi", start, offsets)

    def start(self, variable: Variable | None) -> ir.Value:
        if variable is None or self.plan.is_whole(variable):
            return expr.value_of(0)
        return self.starts[variable]

    def is_bound(self, variable: Variable) -> bool:
        return variable in self.starts or self.plan.is_whole(variable)

    def compared(self, predicate: str, difference: Index) -> Value:
        """`0 predicate difference`, with what is subtracted moved to the left."""
        right = Index(x for x in difference.parts.items() if x[1] > 0)
        sides = right - difference, right
        to = "i32" if all(x.fits_i32 for x in sides) else "i64"
        return self.apply("arith.cmpi", *(self.index(x, to) for x in sides), predicate=predicate)

    def in_range(self, variable: Variable) -> Value | None:
        """None if its tiles end where it does."""
        length = variable.extent.number
        if length is not None and length % self.plan.sizes[variable] == 0:
            return None
        sides = self._atom(variable, False), self.index(variable.extent)
        return self.apply("arith.cmpi", *sides, predicate="slt")

    def masked(self, value: Value, variable: Variable, otherwise: Any) -> Value:
        if (inside := self.in_range(variable)) is None:
            return value
        filler = self.constant(otherwise, str(types.element_of(value.ssa.type)))
        return self.apply("arith.select", inside, value, filler)

    def loop(
        self,
        variables: Sequence[Variable],
        initial: list[ir.Value],
        step: Step,
        ranges: dict[Variable, tuple[Expr, Expr, int]] | None = None,
    ) -> list[ir.Value]:
        """Nested loops, by default over all the tiles of each variable."""
        if not variables:
            return step(initial)
        variable, *rest = variables
        if self.plan.is_whole(variable):
            return self.loop(rest, initial, step, ranges)
        bounds = (ranges or {}).get(variable) or (
            0,
            self.index(variable.extent).ssa,
            self.plan.sizes.get(variable, 1),
        )
        loop = scf.ForOp(*map(expr.value_of, bounds), initial)
        with ir.InsertionPoint(loop.body), self._scope(variable, loop.induction_variable):
            scf.yield_(self.loop(rest, list(loop.inner_iter_args), step, ranges))
        return list(loop.results)

    @contextlib.contextmanager
    def _scope(self, variable: Variable, start: ir.Value) -> Iterator[None]:
        outer = self.starts, self.known
        self.starts, self.known = self.starts.new_child({variable: start}), self.known.new_child()
        yield
        self.starts, self.known = outer
