"""Shapes one kernel: which variables are tiled and how, and which of them make the grid.

A kernel is a matrix product, a loop with an online softmax, reductions that share their rows, or
an elementwise map, each with any elementwise work before and after.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dialect.targets import Target
from tilewright.passes.importing import dots, scalars, softmax, stores, structured, terms
from tilewright.passes.importing.indices import Variable, flattened, index, row_major
from tilewright.passes.importing.stores import Store
from tilewright.passes.importing.tensors import Role, Tensor
from tilewright.passes.importing.terms import Buffer, Location, Loop, Term

_TILE = 4096  # elements, where memory sets the pace
_LONGEST_ROW = 16384  # that stays in registers between its reductions
_MOST_DOTS = 2  # that share a loop, since each has an accumulator
_STEP_BYTES = 128  # of a dot's operands, along K
_CPU_WORKERS = 16
_LEAST_STEPS = 8  # of a loop, for each program that shares it
# A dot's tiles, with the share of the matrix units' peak that each can reach.
_DOT_TILES = {(128, 256): 1.0, (128, 128): 0.8, (64, 128): 0.5, (64, 64): 0.3}


class Misfit(Exception):
    """These tensors cannot be computed in the kernel that reads them."""

    def __init__(self, loops: Sequence[Term]) -> None:
        self.tensors: list[Tensor] = [_owner(x) for x in loops]


@dataclass(frozen=True)
class Plan:
    store: Store
    sizes: dict[Variable, int]  # of tiles, outer axes first. Other variables are scalars
    grid: tuple[Variable, ...]  # the fastest first
    inner: tuple[Variable, ...] = ()  # that each program loops over, around the store
    is_banded: bool = False  # the first two of the grid are walked in bands, to share operands

    def is_whole(self, variable: Variable) -> bool:
        length = variable.extent.number
        return length is not None and length <= self.sizes.get(variable, 0)

    def steps(self, variable: Variable) -> int:
        return -(-variable.extent.typical // self.sizes.get(variable, 1))


def _owner(loop: Term) -> Tensor:
    return loop.detail.variables[0].owner


def _loops(term: Term) -> list[Term]:
    found = [x for x in terms.walk([term]) if isinstance(x.detail, Loop)]
    return sorted(found, key=lambda x: _owner(x).order)


def _fitted(variable: Variable, most: int, least: int = 2) -> int:
    """A power of two that is no longer than the variable needs."""
    length = variable.extent.number or most
    return max(min(1 << (length - 1).bit_length(), most), least)


@dataclass(frozen=True)
class Tiler:
    target: Target | None

    @property
    def _workers(self) -> int:
        return self.target.multiprocessors if self.target else _CPU_WORKERS

    def plans(self, store: Store, root: Tensor) -> list[Plan]:
        """The kernel that stores `root`, or two if a long reduction is shared among programs."""
        store = stores.without_divisions(store)
        plan = self._plan(store, root)
        for variable in filter(plan.sizes.__contains__, store.variables):
            length = variable.extent.number
            is_wasteful = length is None or (length % 128 and length < 1024)
            # With the last axis, a whole array would be one, which may be too long.
            may_grow = variable is not store.variables[0] or (plan.is_banded and length)
            if is_wasteful and may_grow and (joined := stores.merged(store, variable)):
                return self.plans(joined, root)
        return self._spread(plan, root)

    def _plan(self, store: Store, root: Tensor) -> Plan:
        if not (loops := _loops(store.value)):
            return self._map(store)
        last = loops[-1]
        for loop in reversed(loops):
            is_whole = _owner(loop).role is Role.CONTRACTION and loop.free == set(store.variables)
            if is_whole and (value := softmax.fused(store.value, loop)):
                return self._attention(Store(store.location, value))
        products = [x for x in loops if _owner(x).role is Role.CONTRACTION]
        axes = {x: dots.axes_for(x, store.variables) for x in products}
        products = [x for x in products if (pair := axes[x]) and dots.as_dot(x, *pair)]
        if not products:
            return self._rows(store, loops, root)
        main = products[-1]
        is_reduced_again = _owner(last) is root and _owner(main) is not root
        if main.free != set(store.variables) or is_reduced_again:
            raise Misfit(products)
        return self._products(store, loops, main, *axes[main])  # type: ignore[misc]

    def _map(self, store: Store) -> Plan:
        variables, positions = store.variables, [x.position for x in store.loads()]
        sizes: dict[Variable, int] = {}
        if variables:
            first, *others = variables
            # An input that runs the other way is read in runs too.
            across = [x for x in others if stores.stride(x, positions) == 1]
            sizes[first] = _fitted(first, 64 if across else _TILE // 2 if others else _TILE)
            for second in (across or others)[:1]:
                sizes = {second: _fitted(second, _TILE // sizes[first]), **sizes}
        return Plan(store, sizes, variables)

    def _rows(self, store: Store, loops: list[Term], root: Tensor) -> Plan:
        kept = loops[-1].free
        if strays := [x for x in loops if x.free != kept]:
            raise Misfit(strays)
        rows = tuple(x for x in store.variables if x in kept)
        inner = tuple(x for x in store.variables if x not in kept)
        count = math.prod(x.extent.typical for x in rows)
        if count < self._workers and math.prod(x.extent.typical for x in inner) > _LONGEST_ROW:
            raise Misfit(loops[-1:])  # the rows are too few to fill the chip

        def reordered(x: Term) -> Term:
            if x.op != "reduce":
                return x
            loop = dataclasses.replace(x.detail, variables=dots.tiled_last(x))
            return terms.make(x.op, x.type, *x.args, detail=loop)

        store = Store(store.location, terms.rewritten(store.value, reordered))
        along = [*(x.detail.variables[-1] for x in _loops(store.value)), *inner[:1]]
        positions = [x.position for x in store.loads()]
        row = min(rows, key=lambda x: stores.stride(x, positions), default=None)
        if row and stores.stride(row, positions) < stores.stride(along[0], positions):
            width = _fitted(row, 64)
            sizes = {x: _fitted(x, _TILE // width) for x in along}
            sizes[row] = _fitted(row, max(_TILE // 4 // max(sizes.values()), width))
        else:
            fits = all((x.extent.number or math.inf) <= _LONGEST_ROW for x in along)
            sizes = {x: _fitted(x, _LONGEST_ROW if fits else _TILE // 2) for x in along}
            height = min(_TILE // max(sizes.values()), count // self._workers)
            if row and height > 1:
                sizes = {row: _fitted(row, 1 << (height.bit_length() - 1)), **sizes}
        return Plan(store, sizes, rows, inner[::-1])

    def _products(
        self, store: Store, loops: list[Term], main: Term, rows: Variable, columns: Variable
    ) -> Plan:
        """Dots of one shape share a loop, and so the operands that they have in common."""
        shared, found = main.detail.variables, dict[Term, Term]()
        for loop in reversed(loops):
            own = loop.detail.variables
            has_same_depth = [x.extent for x in own] == [x.extent for x in shared]
            is_alike = loop.free == main.free and has_same_depth
            if is_alike and len(found) < _MOST_DOTS and len(_loops(loop)) == 1:
                renamed = terms.rewritten(loop, changes=dict(zip(own, map(index, shared))))
                if dot := dots.as_dot(renamed, rows, columns):
                    found[loop] = dot
        if strays := _loops(main)[:-1] or [x for x in loops if x not in found]:
            raise Misfit(strays)
        store = Store(store.location, terms.substituted(store.value, found))
        made = _loops(store.value)
        element = max((x.args[0].type for x in made), key=scalars.width)
        others = tuple(x for x in store.variables if x not in (rows, columns))
        height, width, depth = self._dot_tile(element, len(made), rows, columns, others)
        sizes = {rows: _fitted(rows, height, 16), columns: _fitted(columns, width, 16)}
        sizes |= {x.detail.variables[-1]: _fitted(x.detail.variables[-1], depth, 32) for x in made}
        return Plan(store, sizes, (rows, columns, *others), is_banded=True)

    def _dot_tile(
        self,
        element: str,
        count: int,
        rows: Variable,
        columns: Variable,
        others: Sequence[Variable],
    ) -> tuple[int, int, int]:
        target = self.target
        if target is None:
            return 128, 256 // count, 64
        if not target.multiplies(element):
            return 128, 128 // count, 32
        batch = math.prod(x.extent.typical for x in others)

        def time(tile: tuple[int, int]) -> float:
            across = -(-columns.extent.typical * count // tile[1])
            programs = batch * -(-rows.extent.typical // tile[0]) * across
            return -(-programs // self._workers) * math.prod(tile) / _DOT_TILES[tile]

        # fp8 sums are promoted through a second accumulator.
        tiles = [x for x in _DOT_TILES if x[1] <= 128 or not element.startswith("f8")]
        height, width = min(tiles, key=time)
        depth = _STEP_BYTES * 8 // scalars.width(element)
        waits_in_registers = not (target.bulk_copy or target.async_copy)
        return height, width // count, depth // 2 if waits_in_registers else depth

    def _attention(self, store: Store) -> Plan:
        loops = _loops(store.value)
        (attend,) = (x for x in loops if x.op == "attend")
        if strays := [x for x in loops if x.op == "reduce"]:
            raise Misfit(strays)
        rows, columns, (key,) = attend.detail.rows, attend.detail.columns, attend.detail.variables
        depths = {x.detail.variables[-1]: x.args[0].type for x in loops if x.op == "dot"}
        sizes = {x: _fitted(x, 256 if x.extent.number else 128, 16) for x in (*depths, columns)}
        height, length = 128, 128 if sizes[columns] <= 128 else 64
        if target := self.target:
            # Each of eight warps takes half as many rows as it has lanes, and 64 scores a lane.
            height, length = 4 * target.lanes, length * 32 // target.lanes
            height = min(height, 128 * target.block_registers // 512 // sizes[columns] * 2)
            queries = sum(sizes[x] * scalars.width(element) for x, element in depths.items()) // 8
            line = queries + sizes[columns] * scalars.width(attend.args[3].type) // 8
            while height * queries + 2 * length * line > target.shared_bytes and length > 16:
                if height > 2 * length and target.lanes == 32:
                    height //= 2
                else:
                    length //= 2
        height = 1 if rows.extent == 1 else _fitted(rows, height, 16)
        sizes = {rows: height, key: _fitted(key, length, 16), **sizes}
        first = [x for x in (columns, rows) if x in store.variables]
        return Plan(store, sizes, (*first, *(x for x in store.variables if x not in first)))

    def _spread(self, plan: Plan, root: Tensor) -> list[Plan]:
        """Few programs with a long loop become many, and a second kernel combines their results."""
        store, loops = plan.store, _loops(plan.store.value)
        if len(loops) != 1 or plan.inner or _owner(loops[0]).role is Role.VIEW:
            return [plan]
        (loop,), programs = loops, math.prod(map(plan.steps, plan.grid))
        along = max(loop.detail.variables, key=plan.steps)
        steps = math.prod(map(plan.steps, loop.detail.variables))
        if along.extent.number is None and not plan.grid:
            steps = self._workers * _LEAST_STEPS * 4
        wanted = self._workers * (1 if plan.is_banded else 4) // max(programs, 1)
        count = min(wanted, steps // _LEAST_STEPS, along.extent.number or wanted)
        if count < 4:
            return [plan]
        with loop.location:
            share = Variable(index(count), Tensor((), loop.type, Role.VIEW))
            order = (share, *store.variables[::-1])
            shape = tuple(x.extent for x in order)
            partial = Buffer(loop.type, shape, row_major(shape))
            position = flattened(tuple(map(index, order)), partial.strides)
            part = terms.make(
                loop.op, loop.type, *loop.args, detail=dataclasses.replace(loop.detail, share=share)
            )
            whole = structured.reduced(
                loop.detail.combiner, terms.load(partial, position), [index(share)]
            )
        first = dataclasses.replace(
            plan, store=Store(Location(partial, position), part), grid=(*plan.grid, share)
        )
        rest = Store(store.location, terms.substituted(store.value, {loop: whole}))
        return [first, self._plan(rest, root)]
