"""Makes loops that stop early fit for pipelining."""

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.dialect import attributes, inspect, ops, rewrite, types
from tilewright.dialect.analysis import exits, fetches, memory, scalars
from tilewright.dialect.analysis.exits import Guards
from tilewright.dialect.analysis.graphs import reachable
from tilewright.dialect.expr import Expr, constant
from tilewright.dialect.ops.definition import Level
from tilewright.dialect.ops.traits import Trait
from tilewright.passes.base import Pass

_DIVISIONS = {f"arith.{x}" for x in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi")}
_MOST_GUESSED = 200  # ops behind one address, which are copied by recursion


@dataclass(frozen=True)
class ForeseeExits(Pass):
    """If scalars alone decide where a loop stops, count its iterations first. It is then a plain
    loop, with any schedule and a load role.

        for i { if f(i) { A } else { B }; stop }
        ->   %n = for i { stop f(i) }; for i < %n { B }; if stopped { A }

    Otherwise an innermost loop fetches as if it would go on, and idles once it has stopped. A
    pipeline may then finish the iterations that it has begun, which drains its rings.

        for { load; B; stop }   ->   for (%done) { load; if not %done { B }; stop {idle} }
    """

    name = "foresee-exits"
    accepts = (Level.PORTABLE,)

    def run(self, function: ir.Operation) -> None:
        if not any(map(ops.stop.matches, inspect.walk(function))):
            return
        rewrite.remove_dead_code(function)
        stops = list(filter(ops.stop.matches, inspect.walk(function)))
        written, assumed = memory.written_regions(function), scalars.assumed_divisors(function)
        for stop in sorted(stops, key=lambda x: -len(inspect.loops_around(x))):
            loop = inspect.Op(stop.parent)
            if not _has_work(loop) or attributes.get(stop, "idle"):
                continue
            if exits.is_decided_by_scalars(stop, written):
                _count_first(loop, stop)
            elif fetches.is_scheduled(loop):
                problem = "a loop that stops on tiles or on written memory has no schedule by hand"
                raise inspect.error_at(stop, f"{problem}; remove the schedule")
            elif not inspect.loops_in(loop):
                _fetch_regardless(loop, stop, written, assumed)
        rewrite.remove_dead_code(function)


def _is_tile_fetch(op: ir.Operation) -> bool:
    return fetches.is_fetch(op) and types.is_tile(op.result.type)


def _has_work(op: ir.Operation) -> bool:
    return any(_is_tile_fetch(x) or ops.is_dot(x) for x in inspect.walk(op))


def _count_first(loop: ir.Operation, stop: ir.Operation) -> None:
    upper = Expr(ops.Loop(loop).bounds[1])
    with rewrite.before(loop):
        never = constant(0, types.integer(1))
        counting = inspect.Op(loop.clone())
    for name in list(counting.attributes):  # its schedule is for the loop that does the work
        attributes.put(counting, name, None)
    for op in list(inspect.walk(counting)):
        rewrite.disarm(op)
    [its_stop] = filter(ops.stop.matches, inspect.children(inspect.body(counting)))

    def reach(body: ir.Block, _: ir.Value) -> ir.Value:
        with rewrite.before(inspect.terminator(body)):
            return Expr(its_stop.operands[0]).select(Expr(body.arguments[0]) + 1, upper).value

    def is_whole(body: ir.Block, _: ir.Value) -> ir.Value:
        return _passes(body, _working_guards(its_stop), never)

    counting = rewrite.add_result(rewrite.add_result(counting, upper.value, reach), never, is_whole)
    end, ends_whole = map(Expr, list(counting.results)[-2:])
    guards, body = _working_guards(stop), inspect.body(loop)
    stop.erase()
    with rewrite.before(loop):
        is_cut = (Expr(loop.operands[0]) < upper) & (ends_whole ^ 1)
        loop.operands[1] = last = (is_cut.select(end - 1, end) if guards else end).value
    if guards:
        _add_cut_iteration(loop, is_cut, last, guards)
    for guard in sorted(guards, key=list(inspect.walk(body.owner)).index, reverse=True):
        rewrite.inline(guard, guards[guard])


def _working_guards(stop: ir.Operation) -> Guards:
    return {x: side for x, side in exits.guards_of(stop).items() if _has_work(x)}


def _passes(block: ir.Block, guards: Guards, never: ir.Value) -> ir.Value:
    """At the block's end, whether it has gone on at each of its guards."""
    with rewrite.before(inspect.terminator(block)):
        passed = Expr(never) ^ 1
    for guard in [x for x in guards if x in inspect.children(block)]:
        side = guards[guard]
        guard = rewrite.add_result(
            guard,
            never,
            lambda x, _, side=side: _passes(x, guards, never) if x == side else never,  # type: ignore[misc]
        )
        with rewrite.before(inspect.terminator(block)):
            passed &= list(guard.results)[-1]
    return passed.value


def _add_cut_iteration(loop: ir.Operation, runs: Expr, counter: ir.Value, guards: Guards) -> None:
    """Copy the iteration in which a guard stops the loop to after it. If that copy reaches the last
    guard, it must stop there."""
    inside = list(inspect.walk(loop))
    place = max(map(inside.index, guards))
    side = inspect.blocks(inside[place]).index(guards[inside[place]])
    uses = [[(x.owner, x.operand_number) for x in result.uses] for result in loop.results]
    with rewrite.after(loop):
        branch = scf.IfOp(runs.value, [x.type for x in loop.results], has_else=True)
        with ir.InsertionPoint(branch.else_block):
            scf.yield_(list(loop.results))
        with ir.InsertionPoint(branch.then_block):
            copy = inspect.Op(loop.clone())
            scf.yield_(list(copy.results))
    for result, each in zip(branch.results, uses):
        for user, number in each:
            user.operands[number] = result
    last = list(inspect.walk(copy))[place]
    rewrite.inline(last, inspect.blocks(last)[1 - side])
    for op in inspect.walk(copy):
        if len(inspect.loops_around(op)) == len(inspect.loops_around(copy)) + 1:
            for name in (attributes.STAGE, attributes.ORDER, attributes.WAIT):
                attributes.put(op, name, None)
    rewrite.inline(copy, inspect.body(copy), [counter, *loop.results])


def _fetch_regardless(loop: ir.Operation, stop: ir.Operation, written: set, assumed: dict) -> None:
    guards, body = exits.guards_of(stop), inspect.body(loop)
    on_the_way = [op for block in (body, *guards.values()) for op in inspect.children(block)]
    guess = _Guess(loop, guards, assumed)
    loads = [x for x in on_the_way if _is_tile_fetch(x) and guess.can_make(x, written)]
    if not loads:
        return
    work = inspect.children(body)[:-1]
    with rewrite.before(work[0], loop):
        for load in loads:
            load.result.replace_all_uses_with(guess.value(load.result))
    _idle_once_stopped(guess.finish(work[0]), len(guess.following), work, stop)


def _is_plain(op: ir.Operation, written: set) -> bool:
    is_local = ops.has(op, Trait.THREAD_LOCAL | Trait.REPEATS) or ops.dim.matches(op)
    return is_local and memory.region_of(op) not in written


class _Guess:
    """Computes an iteration's addresses as if no iteration had stopped, in variables of its own."""

    def __init__(self, loop: ir.Operation, guards: Guards, assumed: dict) -> None:
        self.loop, self.guards, self.assumed = loop, guards, assumed
        self.inside, end = set(inspect.walk(loop)), inspect.terminator(inspect.body(loop))
        self.following = dict(zip(ops.Loop(loop).carried, end.operands))
        self.known: dict[ir.Value, ir.Value] = {}
        self.copied: list[ir.Value] = []  # the carried values that got a variable of their own

    def can_make(self, load: ir.Operation, written: set) -> bool:
        """A load that follows a guard in its block runs even if the loop stops there."""
        if not self.guards.keys().isdisjoint(rewrite.needed_by(load.operands, load.block)):
            return False
        makers = map(inspect.producer, reachable([load.result], self._sources))
        behind = [op for op in makers if op in self.inside]
        return len(behind) <= _MOST_GUESSED and all(_is_plain(op, written) for op in behind)

    def _sources(self, value: ir.Value) -> list[ir.Value]:
        sources = [self.following[value]] if value in self.following else []
        if (op := inspect.producer(value)) is not None and op in self.inside:
            sources += op.operands
        return [exits.going_on(x, self.guards) for x in sources]

    def value(self, wanted: ir.Value) -> ir.Value:
        value = exits.going_on(wanted, self.guards)
        if value not in self.known:
            self.known[value] = self._made(value)
            if (divisor := self.assumed[value]) > 1:  # past the end, the promise may not hold
                self.known[value] = (Expr(self.known[value]) & -divisor).value
        return self.known[value]

    def _made(self, value: ir.Value) -> ir.Value:
        if value in self.following:
            self.copied.append(value)
            first = ops.Loop(self.loop).initial[value.arg_number - 1]
            self.loop = rewrite.add_result(self.loop, first, lambda _, same: same)
            return ops.Loop(self.loop).carried[-1]
        if (op := inspect.producer(value)) is None or op not in self.inside:
            return value
        operands = list(map(self.value, op.operands))
        if op.name in _DIVISIONS and not inspect.constant_of(operands[1]):
            operands[1] = Expr(operands[1]).equals(0).select(1, operands[1]).value
        copy = op.clone()
        for number, operand in enumerate(operands):
            copy.operands[number] = operand
        return copy.result

    def finish(self, work: ir.Operation) -> ir.Operation:
        """Advance the new variables, in front of the iteration's work. Gives the loop."""
        with rewrite.before(work):
            for number, value in enumerate(self.copied, len(self.following)):  # which may grow
                following = self.value(self.following[value])
                inspect.terminator(inspect.body(self.loop)).operands[number] = following
        return self.loop


def _idle_once_stopped(
    loop: ir.Operation, variables: int, work: list[ir.Operation], stop: ir.Operation
) -> None:
    """The work, and the first `variables` that the loop carries, stand still after the stop."""
    with rewrite.before(loop):
        never = constant(0, types.integer(1))
    loop = rewrite.add_result(loop, never, lambda *_: stop.operands[0])
    end, carried = inspect.terminator(inspect.body(loop)), ops.Loop(loop).carried
    own = [*range(variables), len(carried) - 1]
    with rewrite.before(end, loop):
        branch = scf.IfOp(carried[-1], [carried[k].type for k in own], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([carried[k] for k in own])
        with ir.InsertionPoint(branch.else_block):
            results = scf.yield_([end.operands[k] for k in own])
    for op in work:
        op.move_before(results)
    stop.move_before(end)
    for k, result in zip(own, branch.results):
        end.operands[k] = result
    stop.operands[0] = end.operands[own[-1]]
    attributes.put(stop, "idle", True)
