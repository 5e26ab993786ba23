"""Fetches into registers, an iteration early, what no ring brings."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import fetches, liveness, memory, scalars
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.targets import Sync
from tilewright.passes.base import Pass
from tilewright.passes.scheduling import budget, stalls
from tilewright.passes.scheduling.timetable import Position, is_by_hand, position_of, set_position


@dataclass(frozen=True)
class PrefetchLoads(Pass):
    """Let each innermost loop carry the next iteration's loads, and report those that it cannot.

    Requires a schedule. Takes loads from memory that is only read, whose addresses and conditions
    each thread can compute alone, while the registers last. The last iteration fetches its own
    tiles again, so the body is not copied, and no tile is read that the program would not read.

        for i { %t = load i; use %t }
        ->   %first = load 0; for i (%t = %first) { %next = load i+1; use %t; yield %next }
    """

    name = "prefetch-loads"
    accepts = (Level.PLACED,)

    stages: int | None = None

    def run(self, function: ir.Operation) -> None:
        refused: dict[ir.Operation, str | None] = {}
        if Sync.LOAD_COUNTER in inspect.target_of(function).sync:
            _hoist_invariants(function)
        # A load's indices are fetched early in the round after it, so they end up earlier still.
        while groups := self._choose(function, refused):
            assumed = scalars.assumed_divisors(function)
            for loop, loads in groups.items():
                _carry(function, loop, loads, assumed)
            rewrite.remove_dead_code(function)
        stalls.report(function, refused)

    def _choose(self, function: ir.Operation, refused: dict) -> dict:
        """For each loop, the loads to move next. Those that stay get a reason, if it is of use."""
        written = memory.written_regions(function)
        behind: dict[ir.Operation, dict] = defaultdict(dict)
        for load in stalls.waiting_loads(function):
            if load in refused or memory.is_ring_load(load) or not (loop := fetches.loop_of(load)):
                continue
            sources = _sources(load, loop, written)
            if memory.region_of(load) in written:
                refused[load] = stalls.WRITTEN.format(inspect.name_of(ops.view_of(load)))
            elif load in (fetches.ops_behind(fetches.address_of(load), loop, written) or ()):
                refused[load] = None  # a search, which nothing can make faster
            elif sources is None:
                has_address = _sources_of(load.operands, load, loop, written) is not None
                refused[load] = stalls.CONDITION if has_address else stalls.COMPUTED
            elif fetches.is_invariant(load, loop):
                refused[load] = None  # the nearest cache has it
            elif attributes.get(load, attributes.DEPTH, self.stages) == 1:
                refused[load] = stalls.ASKED
            elif _is_hidden(function, load):
                refused[load] = None
            else:
                behind[loop][load] = sources
        groups = {}
        for loop, candidates in behind.items():
            free, chosen = budget.free_registers(function, loop), []
            has_dots = any(map(ops.is_dot, inspect.walk(loop)))  # whose spills cost more
            for load in sorted(candidates, key=_registers):
                is_scalar = not types.is_tile(load.result.type)
                if _registers(load) <= free or (is_scalar and not has_dots):
                    free -= _registers(load)
                    chosen.append(load)
                else:  # smaller tiles would cost more than the wait for one scalar does
                    refused[load] = None if is_scalar else stalls.NO_REGISTERS
            if last := [x for x in chosen if all(x not in candidates[y] for y in chosen)]:
                groups[loop] = [x for x in candidates if x in last]
        return groups


def _hoist_invariants(function: ir.Operation) -> None:
    """The nearest cache has them, but each wait for one would drain the loop's prefetches."""
    written = memory.written_regions(function)
    for load in list(filter(ops.load.matches, inspect.walk(function))):
        loop = fetches.loop_of(load)
        if load.parent != loop or is_by_hand(loop):
            continue
        if memory.is_ring_load(load) or memory.region_of(load) in written:
            continue
        is_free = fetches.ops_behind(load.operands, loop, written) is not None
        if (
            is_free
            and fetches.is_invariant(load, loop)
            and _registers(load) <= budget.FEW_REGISTERS
        ):
            rewrite.replace(load, _fetch_first(loop, [load], scalars.assumed_divisors(function)))
    rewrite.remove_dead_code(function)


def _registers(load: ir.Operation) -> int:
    return max(liveness.registers(x for x in load.results if types.is_tile(x.type)), 1)


def _is_hidden(function: ir.Operation, load: ir.Operation) -> bool:
    """By a dot. Where one counter covers all loads, its wait would still drain the prefetches."""
    if Sync.LOAD_COUNTER in inspect.target_of(function).sync:
        return False
    return _registers(load) > budget.FEW_REGISTERS and stalls.runs_under_a_dot(load)


def _position(op: ir.Operation, loop: ir.Operation) -> Position | None:
    return position_of(rewrite.ancestor_in(inspect.body(loop), op))


def _sources(load: ir.Operation, loop: ir.Operation, written: set) -> set[ir.Operation] | None:
    """The ops that say where a load reads and whether; None if they cannot run early.

    A scalar whose address is known before its branches is read whichever way they go.
    """
    if (branches := fetches.branches(load)) and not types.is_tile(load.result.type):
        outermost = branches[0][0]
        is_free = set(inspect.walk(outermost)).isdisjoint(map(inspect.producer, load.operands))
        if is_free and memory.region_of(load) not in written:
            load.move_before(outermost)
            set_position(load, position_of(outermost))
    return _sources_of(fetches.address_of(load), load, loop, written)


def _sources_of(
    values: Sequence[ir.Value], load: ir.Operation, loop: ir.Operation, written: set
) -> set[ir.Operation] | None:
    """The carried values among them must step with no load, and in time for this one."""
    if (sources := fetches.ops_behind(values, loop, written)) is None:
        return None
    read = {*values, *(x for op in sources for x in rewrite.inputs(op))}
    steps = fetches.ops_behind(read.intersection(ops.Loop(loop).carried), loop, ()) or ()
    if any(fetches.is_fetch(x) for op in steps for x in (op, *inspect.walk(op))):
        return None
    start = _position(load, loop)
    is_late = start and any((_position(x, loop) or start).stage > start.stage for x in steps)
    return None if is_late else sources


class _Iteration:
    """Computes a loop's values anew, at the insertion point, for one chosen iteration."""

    def __init__(
        self, loop: ir.Operation, argument: Callable[[ir.Value], ir.Value], assumed: dict
    ) -> None:
        self.inside, self.argument, self.assumed = set(inspect.walk(loop)), argument, assumed
        self.arguments = set(inspect.body(loop).arguments)
        self.known: dict[ir.Value, ir.Value] = {}

    def value(self, value: ir.Value) -> ir.Value:
        if value in self.known:
            return self.known[value]
        if value in self.arguments:
            self.known[value] = self.argument(value)
        elif (op := inspect.producer(value)) is not None and op in self.inside:
            copy = rewrite.clone(op, self.value)
            set_position(copy, None)
            self.known.update(zip(op.results, copy.results))
        else:
            return value
        if (divisor := self.assumed[value]) > 1:
            ops.assume((Expr(self.known[value]) % divisor).equals(0).value)
        return self.known[value]

    def fetch(self, load: ir.Operation, branches: Sequence[tuple[ir.Operation, bool]]) -> ir.Value:
        """Zeros if the iteration does not get to the load."""
        if not branches:
            return self.value(load.result)
        (branch, taken), *inner = branches
        condition, outside = Expr(self.value(branch.operands[0])), dict(self.known)
        (result,) = _only_if(
            condition if taken else condition ^ 1, [load], partial(self.fetch, branches=inner)
        )
        self.known = outside
        return result


def _only_if(
    condition: Expr, loads: list[ir.Operation], fetch: Callable[[ir.Operation], ir.Value]
) -> list[ir.Value]:
    branch = scf.IfOp(condition.value, [x.result.type for x in loads], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([fetch(x) for x in loads])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([constant(0, x.result.type) for x in loads])
    return list(branch.results)


def _fetch_first(loop: ir.Operation, loads: list[ir.Operation], assumed: dict) -> list[ir.Value]:
    lower, upper, _ = ops.Loop(loop).bounds
    arguments = inspect.body(loop).arguments
    initial = dict(zip(arguments, [lower, *ops.Loop(loop).initial]))
    with rewrite.before(loop):
        first, runs = _Iteration(loop, initial.__getitem__, assumed), Expr(lower) < upper
        firsts = _only_if(runs, loads, lambda x: first.fetch(x, fetches.branches(x)))
    for built in runs.value, firsts[0]:  # the loop may be in another that has a schedule
        set_position(built.owner, position_of(loop))
    return firsts


def _carry(
    function: ir.Operation, loop: ir.Operation, loads: list[ir.Operation], assumed: dict
) -> None:
    firsts = _fetch_first(loop, loads, assumed)
    nexts: dict[ir.Operation, ir.Value] = {}
    places = {x: _place(function, x, loop) for x in loads}
    for place in dict.fromkeys(places.values()):
        nexts |= _fetch_next(loop, [x for x in loads if places[x] == place], *place, assumed)
    for load, value in zip(loads, firsts):
        loop = rewrite.add_result(loop, value, lambda _, __, load=load: nexts[load])  # type: ignore[misc]
        rewrite.replace(load, ops.Loop(loop).carried[-1:])


def _place(
    function: ir.Operation, load: ir.Operation, loop: ir.Operation
) -> tuple[ir.Operation | None, Position | None]:
    """The op that the next fetch goes before, and its position. By default that is the top of the
    body, so that a whole iteration hides it.

    Where nothing reorders the instructions, a dot after the tile's last use can hide it instead.
    It then takes over the tile's registers.
    """
    body, position = inspect.children(inspect.body(loop)), _position(load, loop)
    if types.is_tile(load.result.type) and inspect.target_of(function).issue_costs:
        users = inspect.users(load.result)
        users += [y for x in users if ops.broadcast.matches(x) for y in inspect.users(x.result)]
        local = [rewrite.ancestor_in(inspect.body(loop), x) for x in users]
        dot = next(filter(ops.is_dot, body[max(map(body.index, local)) + 1 :]), None)
        places = [position_of(x) or Position(0, 0) for x in (*local, dot or load)]
        places.insert(0, position or Position(0, 0))
        if dot and max(places) == places[-1] and len({at.stage for at in places}) == 1:
            return dot, position_of(dot)
    return None, position


def _fetch_next(
    loop: ir.Operation,
    loads: list[ir.Operation],
    before: ir.Operation | None,
    position: Position | None,
    assumed: dict,
) -> dict[ir.Operation, ir.Value]:
    body, (_, upper, step) = inspect.body(loop), ops.Loop(loop).bounds
    old, counter = inspect.children(body), Expr(body.arguments[0])
    yielded = dict(zip(ops.Loop(loop).carried, old[-1].operands))
    with rewrite.before(before or old[0], loads[0]):
        goes_on = Expr(step).below(Expr(upper) - counter)  # unsigned, so nothing overflows
        present = _Iteration(loop, lambda x: x, assumed)

        def advance(argument: ir.Value) -> ir.Value:
            after = present.value(yielded[argument]) if argument in yielded else counter + step
            return _select(goes_on, Expr(after).value, argument)

        following = _Iteration(loop, advance, assumed)
        fetched = {x: following.fetch(x, fetches.branches(x)) for x in loads}
    for op in set(inspect.children(body)).difference(old):
        set_position(op, position)
    return fetched


def _select(condition: Expr, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    if types.is_tile(then.type):
        mask = types.with_element(then.type, condition.type)
        condition = Expr(ops.broadcast(condition.value, to=mask, dims=()))
    return condition.select(then, otherwise).value
