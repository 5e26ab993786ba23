"""Chooses the lengths to which `pad-tiles` rounds up each class of axes."""

import math
from collections.abc import Iterable, Iterator, Sequence

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, types
from tilewright.dialect.analysis import axes, liveness, memory
from tilewright.dialect.analysis.dot_flow import dots_in
from tilewright.dialect.layout.shared_access import WIDEST
from tilewright.dialect.ops.traits import Trait
from tilewright.dialect.targets import Target
from tilewright.passes.placement import warps

_MANY_REGISTERS = {2: 128, 4: 64, 8: 32}  # by how many threads would hold each element
_LONGEST_STEP = 128
_RUN = 4  # elements of a thread that are worth padding for
_MOST_PADDING = 1 / 3, 1 / 8  # for that, of single elements and of pairs
_SHARED_ROWS = 1.3  # weighs a dot whose warps lack rows of their own, and so trade or copy work
_GROUPS = 2  # that share a large tile
_EXACT = attributes.ROLE, attributes.DEPTH, attributes.WAIT, "clipped", "fold"

Shape = tuple[int, ...]
Shapes = dict[ir.Value, Shape]
_Sizes = dict[int, int]  # by class of axes


def is_awkward(shape: Sequence[int], target: Target) -> bool:
    """Whether only some threads would hold it, and many elements each."""
    threads = target.group_warps * target.lanes  # the fewest that a block has
    holders = math.gcd(math.prod(shape), threads)
    many = _MANY_REGISTERS.get(threads // holders, _MANY_REGISTERS[8])
    return holders < threads and math.prod(shape) // holders >= many


def has_narrow_rows(function: ir.Operation, target: Target) -> bool:
    """A quick test of whether longer rows may make an access wider."""
    threads = target.group_warps * target.lanes * 2
    everything = list(inspect.walk(function))
    sizes = (
        math.prod(x.type.shape)
        for op in everything
        if ops.view_of(op) is not None
        for x in axes.tiles_of(op)
    )
    is_uneven = any(x > threads and x % (threads * _RUN) for x in sizes)
    return is_uneven and not any(map(ops.is_dot, everything))


def needs_padding(dot: ir.Operation, target: Target) -> bool:
    sizes = inspect.signature_of(dot)[1:]
    return next(iter(_fits(dot, sizes, target)), sizes) != sizes


def runs(written: Shape, padded: Sequence[int]) -> list[tuple[int, int]]:
    """Where a tile's elements lie, in row-major order: each run's length without its padding and
    with it, from the innermost."""
    found = [(1, 1)]
    for size, whole in zip(written[::-1], padded[::-1]):
        if found[-1][0] == found[-1][1]:
            found[-1] = found[-1][0] * size, found[-1][1] * whole
        elif whole > 1:
            found.append((size, whole))
    return found


def padded_shapes(function: ir.Operation, target: Target, dots: list[ir.Operation]) -> Shapes:
    """For every tile, such that threads divide it and these dots are whole fragments."""
    choice = _Choice(function, target, dots)
    reshapes = list(filter(ops.reshape.matches, inspect.walk(function)))
    while True:
        choice.grow()
        if not (costly := next(filter(choice.is_costly, reshapes), None)):
            return {tile: choice.shape(tile) for tile in choice.classes}
        choice.fixed |= {x for tile in axes.tiles_of(costly) for x in choice.classes[tile]}


class _Choice:
    def __init__(self, function: ir.Operation, target: Target, dots: list[ir.Operation]) -> None:
        everything = list(inspect.walk(function))
        self.target, self.classes = target, axes.classes(function)
        self.written = {x: n for t, xs in self.classes.items() for x, n in zip(xs, t.type.shape)}
        self.sizes = self.written
        self.fixed = {x for op in everything for x in self._fixed_by(op)}
        self.rows = _free_rows(everything, self.classes)
        self.dots = sorted(dots, key=lambda dot: -math.prod(inspect.signature_of(dot)[1:]))
        cuts = (
            cut
            for op in filter(ops.slice_.matches, everything)
            for cut in zip(
                self.classes[op.operands[0]], self.classes[op.result], attributes.get(op, "offsets")
            )
        )
        self.cuts = sorted(cuts, key=lambda cut: self.written[cut[0]])

    def shape(self, tile: ir.Value, sizes: _Sizes | None = None) -> Shape:
        return tuple((sizes or self.sizes)[x] for x in self.classes[tile])

    def grow(self) -> None:
        """A tile also grows to hold its padded slices, and if it cannot, they stay as they are."""
        for whole, part, _ in reversed(self.cuts):
            if whole in self.fixed:
                self.fixed.add(part)
        self.sizes = sizes = dict(self.written)
        self._fit_dots()
        for x in set().union(*self._awkward()):
            sizes[x] = _rounded(sizes[x])
        while True:
            self._hold_slices(sizes)
            self._fit_dots()
            if not (free := next(filter(None, self._awkward()), None)):
                return self._widen()
            # One more factor of two, for the size that this lengthens least.
            x = max(free, key=lambda x: (sizes[x] // (sizes[x] & -sizes[x]), self.written[x], x))
            sizes[x] += sizes[x] & -sizes[x]

    def _widen(self) -> None:
        """Lengthen the rows that threads would access a few bytes at a time."""
        shapes = (self.shape(tile) for tile in self.classes)
        threads = self.target.lanes * warps.for_size(
            max(map(math.prod, shapes), default=0), self.target
        )
        for tile, minor in self.rows:
            x, size = self.classes[tile][minor], math.prod(self.shape(tile))
            if x not in self.fixed:
                self.sizes[x] = _widened(self.sizes[x], size, types.bits_of(tile.type), threads)

    def is_costly(self, reshape: ir.Operation) -> bool:
        """Whether it would become a `reflow` that takes more shared memory than it is worth."""
        before, after = (tuple(x.type.shape) for x in axes.tiles_of(reshape))
        source, result = map(self.shape, axes.tiles_of(reshape))
        room = self.target.shared_bytes
        needed = math.prod(source) * max(types.bits_of(reshape.result.type) // 8, 1)
        is_large = needed > (room if is_awkward(before, self.target) else room // 8)
        return is_large and runs(before, source) != runs(after, result)

    def _awkward(self) -> Iterator[set[int]]:
        """For each tile that threads cannot divide, the classes that may grow."""
        for each in dict.fromkeys(self.classes.values()):
            if is_awkward([self.sizes[x] for x in each], self.target):
                yield {x for x in each if self.written[x] > 1} - self.fixed

    def _hold_slices(self, sizes: _Sizes) -> _Sizes:
        for whole, part, offset in self.cuts:
            if (reach := offset + sizes[part]) > sizes[whole]:
                sizes[whole] = _rounded(reach)
        return sizes

    def _fit_dots(self) -> None:
        while better := next(filter(None, map(self._fitted, self.dots)), None):
            self.sizes.update(better)

    def _fitted(self, dot: ir.Operation) -> _Sizes | None:
        """The best sizes that make it whole fragments and are allowed, if those are new ones."""
        sides = self.classes[dot.result]
        sides += self.classes[dot.operands[0]][1:] if ops.dot.matches(dot) else ()
        now = (*(self.sizes[x] for x in sides), inspect.signature_of(dot)[3])[:3]
        for fit in _fits(dot, now, self.target):
            grown = {x: n for n, x in sorted(zip(fit, sides)) if n > self.sizes[x]}
            if not grown:
                break
            sizes = self._hold_slices(self.sizes | grown)
            if self.fixed.isdisjoint(grown) and self._has_room(sizes):
                return sizes
        return None

    def _has_room(self, sizes: _Sizes) -> bool:
        """Whether registers hold each tile that grows, and all the accumulators of its block."""
        threads = _GROUPS * self.target.group_warps * self.target.lanes
        room = 32 * threads * self.target.accumulator_registers
        for tile in self.classes:
            op = inspect.producer(tile)
            if op is None or self.shape(tile, sizes) == self.shape(tile):
                continue
            if ops.has(op, Trait.REPEATS) or memory.loaded_by(tile):
                continue
            held = liveness.accumulators(dots_in(op.block)) if ops.is_dot(op) else [tile]
            if sum(math.prod(self.shape(x, sizes)) * types.bits_of(x.type) for x in held) > room:
                return False
        return True

    def _fixed_by(self, op: ir.Operation) -> Iterable[int]:
        """The classes on whose sizes the op's meaning or its schedule depends."""
        tiles = axes.tiles_of(op)
        is_fixed = any(attributes.get(op, x) is not None for x in _EXACT)
        if ops.has(op, Trait.PACKED) and not is_fixed:  # packing runs along the last axis
            sums = [op.result, op.operands[2]] if ops.scaled_dot.matches(op) else []
            return (self.classes[x][-1] for x in tiles if x not in sums)
        if op.name in (ops.load.name, ops.store.name):
            is_fixed |= ops.gathered_axis(op) is not None
        is_fixed |= ops.reflow.matches(op)
        return (x for tile in tiles for x in self.classes[tile] if is_fixed)


def _free_rows(everything: list[ir.Operation], classes: Shapes) -> list[tuple[ir.Value, int]]:
    """With no dots, the tiles that threads access along an aligned axis that nothing rearranges."""
    if any(map(ops.is_dot, everything)):
        return []
    tied = set[int]()
    for op in everything:
        sides = [set(classes[x]) for x in axes.tiles_of(op)]
        if ops.take.matches(op) or ops.slice_.matches(op):
            tied.update(*sides)
        elif ops.reshape.matches(op):
            tied |= sides[0] ^ sides[-1]
    return [
        (tile, minor)
        for op in everything
        if op.name in (ops.load.name, ops.store.name)
        and attributes.of_argument(ops.operand(op, "view"), attributes.ALIGNED)
        and (minor := memory.contiguous_axis(op)) is not None
        and classes[tile := axes.tiles_of(op)[0 if memory.writes(op) else -1]][minor] not in tied
    ]


def _widened(length: int, size: int, bits: int, threads: int) -> int:
    """The length of a tile's rows that gives each thread whole runs."""
    run = min(_RUN, WIDEST // 2 // bits)
    now = 1 if size % threads else math.gcd(size // threads, run)
    if now == run or size * bits < threads * WIDEST // 2 or length * bits % WIDEST:
        return length
    step = math.lcm(run, threads * run // math.gcd(size // length, threads * run))
    longer = length + -length % step
    return longer if longer - length <= length * _MOST_PADDING[now > 1] else length


def _fits(dot: ir.Operation, sizes: Shape, target: Target) -> list[Shape]:
    """M, N and K as whole fragments of each instruction that may take the dot, best first."""
    element, is_scaled = inspect.signature_of(dot)[0], ops.scaled_dot.matches(dot)
    # `fit-products` falls back on this type.
    wider = "bf16" if is_scaled else "f16" if types.is_fp8(dot.operands[0].type) else element
    wider = "f32" if element == "tf32" else wider

    def whole(*steps: int) -> Shape:
        return tuple(size + -size % step for size, step in zip(sizes, steps))

    options: list[tuple[float, Shape]] = []
    for each in target.matrix:
        if {element, wider}.isdisjoint(each.elements) or (is_scaled and sizes[2] % each.k):
            continue
        if element in each.elements and not each.takes_formats(ops.formats_of(dot)):
            continue
        rows, columns = each.fragment.shape
        if whole(rows, columns, each.k) == sizes:
            return [sizes]
        options += [
            (1, whole(rows * target.group_warps // each.warps, columns, each.k)),
            (_SHARED_ROWS, whole(rows, columns, each.k)),
            (_SHARED_ROWS, whole(columns, rows, each.k)),
        ]
    return [fit for _, fit in sorted(options, key=lambda x: x[0] * math.prod(x[1]))]


def _rounded(size: int) -> int:
    step = min(1 << max(size.bit_length() - 3, 0), _LONGEST_STEP)
    return -(-size // step) * step
