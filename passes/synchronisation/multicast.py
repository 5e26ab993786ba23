"""Lets the two blocks of a cluster share the TMA loads that they have in common."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import memory
from tilewright.dialect.expr import Expr
from tilewright.dialect.ops.definition import Effect, Level
from tilewright.dialect.targets import MBARRIER_BYTES
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import occupancy

_LEAST_BYTES = 4096  # of a tile that repays an invitation


@dataclass(frozen=True)
class Multicast(Pass):
    """Make the load role compute its partner's offsets too, and share each copy where they agree.

    Requires split roles and allocated rings, and leaves the math role as it is. Two blocks are in
    lockstep until one takes a branch or an iteration that the other does not. Up to then their
    rings have the same sequence numbers, and afterwards each copies for itself. So no grid, and
    no order of programs, is a special case.

        %n = f(worker); copy_in %n   ->   %n = f(worker); %m = f(partner)
                                          multicast (in_lockstep & %n == %m); copy_in %n
    """

    name = "multicast"
    accepts = (Level.BUFFERED,)

    wanted: bool = True

    def run(self, function: ir.Operation) -> None:
        role, is_split = _load_role(function), attributes.CLUSTER in function.attributes
        wanted = self.wanted or any(
            attributes.COMMON in x.attributes for x in inspect.walk(function)
        )
        if role is None or is_split or not (wanted and inspect.target_of(function).clusters):
            return
        if any(map(memory.orders, inspect.walk(function))):  # a program may wait for another
            return
        copies = [x for x in inspect.walk(role) if ops.copy_in.matches(x) and _may_gain(x)]
        while (mirror := _Mirror(function, role, copies)).feasible() != copies:
            copies = mirror.feasible()
        if copies and _allocate(function, [x.operands[0].owner for x in copies]):
            attributes.put(function, attributes.CLUSTER, 2)
            mirror.build()
            rewrite.remove_dead_code(function)


def _load_role(function: ir.Operation) -> ir.Operation | None:
    """The branch whose first block it is."""
    tests = filter(ops.in_role.matches, inspect.children(inspect.body(function)))
    loads = (x for x in tests if attributes.get(x, "role") == "load")
    return next((user for x in loads for user in inspect.users(x.result)), None)


def _may_gain(copy: ir.Operation) -> bool:
    is_tma = attributes.get(copy.operands[0].owner, "route") == "tma"
    tile = attributes.get(copy.operands[0].owner, "tile")
    is_large = types.bytes_of(tile) >= _LEAST_BYTES
    return (
        is_tma and is_large and inspect.repeats(copy) and not attributes.get(copy, attributes.ONCE)
    )


def _allocate(function: ir.Operation, rings: list[ir.Operation]) -> bool:
    depths = {inspect.Op(x): attributes.get(x, "depth") for x in rings}
    end = attributes.get(function, attributes.SHARED_BYTES)
    if end + MBARRIER_BYTES * sum(depths.values()) > occupancy.free_bytes(function, end):
        return False
    for ring, depth in depths.items():
        attributes.put(ring, "invitations", end)
        end += MBARRIER_BYTES * depth
    attributes.put(function, attributes.SHARED_BYTES, end)
    return True


@dataclass
class _Twins:
    """The partner's values. Out of lockstep they are the block's own, which are safe to use."""

    in_lockstep: Expr
    outer: "_Twins | None" = None
    known: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def of(self, value: ir.Value) -> ir.Value:
        if value in self.known or self.outer is None:
            return self.known.get(value, value)
        twin = self.outer.of(value)
        return value if twin == value else self.in_lockstep.select(twin, value).value

    def agree(self, values: Iterable[ir.Value]) -> Expr:
        tests = (Expr(x).equals(twin) for x in values if (twin := self.of(x)) != x)
        return functools.reduce(operator.and_, tests, self.in_lockstep)


class _Mirror:
    """Follows the partner through the `path`: the loops and branches around the shared rings."""

    def __init__(self, function: ir.Operation, role: ir.Operation, copies: list[ir.Operation]):
        self.role, self.copies = role, copies
        fills = (x for copy in copies for x in inspect.users(copy.operands[0]))
        self.path = {x for op in filter(ops.copy_in.matches, fills) for x in inspect.ancestors(op)}
        blocks = [inspect.body(role), *(x for op in self.path - {role} for x in inspect.blocks(op))]
        self.contents = {x: inspect.children(x) for x in blocks}
        plain = [op for x in self.contents.values() for op in x if op not in self.path]
        self.stops = list(filter(ops.stop.matches, plain))
        written = memory.written_regions(function)
        opaque = [x for op in plain if not _can_repeat(op, written) for x in op.results]
        self.unknown = self._dependents(opaque)
        self.varying = self._dependents(x.results[0] for x in plain if ops.worker.matches(x))

    def _dependents(self, values: Iterable[ir.Value]) -> set[ir.Value]:
        found, work = set[ir.Value](), list(values)
        while work:
            if (value := work.pop()) in found:
                continue
            found.add(value)
            for use in value.uses:
                user = inspect.Op(use.owner)
                holder = next(
                    x for x in (user, *inspect.ancestors(user)) if x.block in self.contents
                )
                is_passed = holder in self.path or ops.yield_.matches(holder)
                work += rewrite.passed_to(use) if is_passed else holder.results
                if is_passed and ops.is_loop(user) and use.operand_number == 0:
                    work.append(inspect.body(user).arguments[0])
        return found

    def feasible(self) -> list[ir.Operation]:
        """The copies for which the partner's offsets and path can be computed."""
        steering = [
            x
            for op in (*self.path, *self.stops)
            for x in (ops.Loop(op).bounds if ops.is_loop(op) else op.operands)
        ]
        if not self.unknown.isdisjoint(steering):
            return []
        return [x for x in self.copies if self.unknown.isdisjoint(ops.operand(x, "offsets"))]

    def build(self) -> None:
        block = inspect.body(self.role)
        with ir.InsertionPoint.at_block_begin(block), self.role.location:
            size = Expr(ops.cluster()[1])
            self.partner, is_paired = (size - 1 ^ ops.worker()[0]).value, size > 1
        self._follow(block, _Twins(is_paired))

    def _follow(self, block: ir.Block, twins: _Twins) -> _Twins:
        for op in self.contents.get(block, ()):
            if op in self.path:
                twins = (self._loop if ops.is_loop(op) else self._branch)(op, twins)
                continue
            with rewrite.before(op):
                if op in self.stops:
                    twins = _Twins(twins.agree(op.operands), twins)
                elif op in self.copies:
                    is_same = twins.agree(ops.operand(op, "offsets"))
                    ops.multicast(op.operands[0], op.operands[1], is_same.value)
                elif ops.worker.matches(op):
                    twins.known[op.results[0]] = self.partner
                elif any(map(self._has_twin, op.results)):
                    twins.known.update(zip(op.results, rewrite.clone(op, twins.of).results))
        return twins

    def _has_twin(self, value: ir.Value) -> bool:
        return value in self.varying and value not in self.unknown

    def _loop(self, loop: ir.Operation, twins: _Twins) -> _Twins:
        """It also carries the next iteration's distance from the start, which is unsigned."""
        lower, upper, step, *initial = loop.operands
        counter, *arguments = inspect.body(loop).arguments
        carried = [i for i, x in enumerate(arguments) if self._has_twin(x)]
        with rewrite.before(loop):
            start, stop = Expr(twins.of(lower)), Expr(twins.of(upper))
            span = (
                None if (start.value, stop.value) == (lower, upper) else stop.maximum(start) - start
            )
            entry = [twins.agree([step]).value, start.like(0).value]
            entry += [twins.of(initial[i]) for i in carried]

        def advance(block: ir.Block, entry: list[ir.Value]) -> list[ir.Value]:
            in_lockstep, distance = map(Expr, entry[:2])
            twins.known.update(zip([arguments[i] for i in carried], entry[2:]))
            with ir.InsertionPoint.at_block_begin(block):
                if self._has_twin(counter):
                    twins.known[counter] = (start + distance).value
                if span:
                    in_lockstep &= distance.below(span)
            last, end = self._follow(block, _Twins(in_lockstep, twins)), inspect.terminator(block)
            with ir.InsertionPoint(end):
                theirs = [last.of(end.operands[i]) for i in carried]
                return [last.in_lockstep.value, (distance + step).value, *theirs]

        loop = rewrite.add_results(loop, entry, advance)
        added = list(loop.results)[len(initial) :]
        in_lockstep, distance = map(Expr, added[:2])
        twins.known.update(zip([loop.results[i] for i in carried], added[2:]))
        with rewrite.after(loop):
            return _Twins(in_lockstep & (distance.below(span) ^ 1) if span else in_lockstep, twins)

    def _branch(self, branch: ir.Operation, twins: _Twins) -> _Twins:
        with rewrite.before(branch):
            count, inside = len(branch.results), twins.agree(branch.operands)
        given = [i for i, x in enumerate(branch.results) if self._has_twin(x)]

        def advance(block: ir.Block, _: list[ir.Value]) -> list[ir.Value]:
            last, end = self._follow(block, _Twins(inside, twins)), inspect.terminator(block)
            with ir.InsertionPoint(end):
                return [last.in_lockstep.value, *(last.of(end.operands[i]) for i in given)]

        branch = rewrite.add_results(
            branch, [inside.value, *(branch.results[i] for i in given)], advance
        )
        in_lockstep, *theirs = list(branch.results)[count:]
        twins.known.update(zip([branch.results[i] for i in given], theirs))
        return _Twins(Expr(in_lockstep), twins)


def _can_repeat(op: ir.Operation, written: set) -> bool:
    """Whether a copy of it is cheap, and gives what it gives in the partner."""
    return not any(
        ops.effect_of(x) in (Effect.WRITE, Effect.ORDERED)
        or memory.region_of(x) in written
        or any(types.is_tile(y.type) for y in x.results)
        for x in (op, *inspect.walk(op))
    )
