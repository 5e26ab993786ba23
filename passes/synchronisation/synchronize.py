"""Derives barriers, fences and waits for stores from byte ranges."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from mlir import ir

from tilewright.dialect import attributes, inspect, ops, rewrite
from tilewright.dialect.analysis import memory
from tilewright.dialect.analysis.accesses import Access, Accesses, Scope
from tilewright.dialect.analysis.dataflow import Forward, State
from tilewright.dialect.ops.definition import Level
from tilewright.passes.base import Pass
from tilewright.passes.synchronisation import ring_barriers, shared_fences

_READ = 8  # the age of a copy that has finished reading, and of every other access
_BY_THREADS = "threads", "registers"  # routes


@dataclass(frozen=True)
class Synchronize(Pass):
    """Order each pair of conflicting accesses, on every path, by a barrier of their warps.

    Requires allocated tiles. Covers scratch tiles, rings that have no mbarriers, and global memory
    that one thread writes and another may touch. A TMA store's wait goes with its barrier.

        %t = move; copy_out %t   ->   copy_wait; barrier; %t = move; fence; barrier; copy_out %t
    """

    name = "synchronize"
    accepts = (Level.BUFFERED,)

    def run(self, function: ir.Operation) -> None:
        body = inspect.body(function)
        everything = list(inspect.walk(function))
        hazards = _Hazards(Accesses(function))
        hazards.flow(body, {})
        for before, op in itertools.pairwise([function, *everything]):
            if ops.publish.matches(op) and memory.needs_proxy_fence(op.operands[0], *_BY_THREADS):
                hazards.remedies[op].fence = True
            if op in hazards.remedies:
                starts_turn = ops.take_turn.matches(before) and inspect.has_leader(op.block)
                with rewrite.before(before if starts_turn else op):
                    hazards.remedies[op].build()
        # Shared memory must outlast the copies that read it.
        if copies := list(filter(ops.copy_out.matches, everything)):
            outermost = rewrite.ancestor_in(body, copies[-1])
            has_roles = attributes.get(function, attributes.LOAD_WARPS)
            math = inspect.blocks(outermost)[1] if has_roles else body
            with rewrite.before(inspect.terminator(math), copies[-1]):
                ops.copy_wait(pending=0)
        shared_fences.delay_arrivals(everything)
        _check_staggers(function)
        ring_barriers.add_missing(function)


@dataclass
class _Remedy:
    """What goes in front of an op."""

    pending: int = _READ
    fence: bool = False
    scope: Scope = Scope.NONE

    def build(self) -> None:
        if self.pending < _READ:
            ops.copy_wait(pending=self.pending)
        if self.fence:
            ops.fence()
        if self.scope:
            ops.barrier(scope=self.scope.name.lower())


class _Since(NamedTuple):
    """What has happened since an access."""

    scope: int = Scope.NONE  # the widest barrier
    fenced: int = Scope.NONE  # the widest barrier after a fence
    age: int = _READ  # the `copy_out`s after one that is still reading


class _Hazards(Forward):
    """Maps each earlier access to what has happened since."""

    def __init__(self, accesses: Accesses) -> None:
        self.accesses = accesses
        self.remedies: dict[ir.Operation, _Remedy] = defaultdict(_Remedy)
        self._fences_matter = any(x.asynchronous for each in accesses.of.values() for x in each)

    def visit(self, op: ir.Operation, state: State) -> None:
        if accesses := self.accesses.of[op]:
            self._order(op, accesses, state, lambda earlier: True)
            age = 0 if ops.copy_out.matches(op) else _READ
            state.update({access: _Since(age=age) for access in accesses})

    def _branch(self, op: ir.Operation, state: State) -> State:
        """The other warpgroups would miss a barrier in the leader's branch, so it goes in front."""
        if not inspect.is_leaders(op):
            return super()._branch(op, state)
        accesses = [x for each in inspect.walk(op) for x in self.accesses.of[each]]
        self._order(op, accesses, state, lambda earlier: True)
        return state | dict.fromkeys(accesses, _Since())

    def enter(self, loop: ir.Operation, state: State) -> None:
        """Wait for earlier stores before the loop: a wait inside repeats, and catches its own.

        A loop with a leader has no time for any barrier that only its first iteration needs.
        """
        inside, has_leader = set(inspect.walk(loop)), inspect.has_leader(inspect.body(loop))

        def counts(earlier: Access) -> bool:
            return earlier.op not in inside and (has_leader or ops.copy_out.matches(earlier.op))

        if not attributes.get(loop, attributes.PROGRAMS):
            self._order(loop, [x for op in inside for x in self.accesses.of[op]], state, counts)

    def _order(
        self, op: ir.Operation, accesses: list[Access], state: State, counts: Callable
    ) -> None:
        """Put in front of `op` what orders these accesses after the earlier ones that count."""
        remedy = self.remedies[op]
        history = {cast(Access, key): _Since(*since) for key, since in state.items()}
        for access in accesses:
            for earlier, since in history.items():
                if counts(earlier) and (scope := self.accesses.scope(earlier, access)):
                    needs_fence = access.asynchronous and earlier.writes and since.fenced < scope
                    remedy.fence |= needs_fence
                    remedy.pending = min(remedy.pending, since.age)
                    if since.scope < scope or needs_fence:
                        remedy.scope = max(remedy.scope, scope)
        sends = ops.copy_out.matches(op)
        for earlier, since in history.items():
            if since.age < remedy.pending:
                state[earlier] = since._replace(age=min(since.age + sends, _READ - 1))
            else:
                fenced = max(since.fenced, remedy.scope if remedy.fence else Scope.NONE)
                state[earlier] = since = _Since(max(since.scope, remedy.scope), fenced)
                is_fenced = fenced == Scope.ROLE or not (earlier.writes and self._fences_matter)
                if since.scope == Scope.ROLE and is_fenced:
                    del state[earlier]  # nothing later can need more, and the state stays small

    def cross(
        self, op: ir.Operation, state: State, values: Sequence[ir.Value], names: Sequence[ir.Value]
    ) -> State:
        if attributes.get(op, attributes.PROGRAMS):  # programs owe each other no order in memory
            return {key: x for key, x in state.items() if cast(Access, key).region is None}
        return dict(state)


def _check_staggers(function: ir.Operation) -> None:
    """Staggered warpgroups cannot all meet: ping-pong would hang, and a skew would race."""
    in_turn = skewed = False
    for op in inspect.walk(function):
        if op.name in (ops.take_turn.name, ops.pass_turn.name):
            in_turn = ops.take_turn.matches(op)
        elif ops.skew.matches(op):
            skewed = bool(attributes.get(op, "phases"))
        elif in_turn and attributes.get(op, "scope") == "role":
            problem = "this op needs all the warps to meet, between the dots of a warpgroup's turn"
            raise inspect.error_at(op, f"{problem}; move it, or take no turns")
        elif skewed and attributes.get(op, "scope", "warp") != "warp":
            problem = "this op needs warps to meet while one warpgroup runs a phase behind"
            raise inspect.error_at(op, f"{problem}; move it, or use no skew")
