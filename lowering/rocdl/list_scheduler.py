"""Orders the statements of straight code. Gap `g` comes after `g` matrix instructions."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping

from tilewright.dialect.instruction_groups import KINDS, Group
from tilewright.dialect.targets import IssueCosts
from tilewright.lowering.rocdl.statements import Statement

_RESULT_GAPS = 2  # matrix instructions that cover the wait for an earlier one's result
_LATENCIES = {"shuffle": 96, "shared_read": 96, "memory_read": 512}  # cycles
_SCALARS_IN_A_GAP = 2
_ARITHMETIC, _DUE = "arithmetic", "accesses"  # queues, once the accesses have their gaps


def ordered(
    run: list[Statement], gaps: list[list[Group]], hides: int, costs: IssueCosts
) -> list[list[Statement]]:
    """The statements in groups. With cycles that each matrix instruction `hides`, arithmetic then
    fills the gaps, between the reads that it needs and the accesses that need it.

    Packed arithmetic is unpacked where it is hidden. What the gaps have no room for stays packed,
    and so takes half as long.
    """
    order = _Order(run, costs)
    order.follow(gaps)
    if hides:
        accesses = {x: gap for x, gap in order.placed.items() if x.kind.endswith(("read", "write"))}
        order = _Order(run, costs, hides, accesses)
        order.follow(gaps)
        for each in order.hidden:
            each.unpack()
    return [group for group in order.groups if group]


class _Order:
    """A group takes the statements that are needed first, with what they need."""

    def __init__(
        self,
        run: list[Statement],
        costs: IssueCosts,
        hides: int = 0,
        accesses: Mapping[Statement, int] = {},
    ) -> None:
        self.run, self.matrix = run, [x for x in run if x.kind == "matrix"]
        self.groups: list[list[Statement]] = []
        self.placed: dict[Statement, int] = {}  # in which gap
        self.owed: Counter[str] = Counter()
        self.ready: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self.released: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by first gap
        self.prices = {"vector": costs.vector, "transcendental": costs.transcendental}
        self.prices |= {"detour": 2 * costs.vector, "shuffle": costs.vector}
        # A short matrix instruction hides too little to gain by unpacking.
        self.packed = {x for x in run if x.is_packed and hides > costs.matrix}
        self.hidden: list[Statement] = []  # packed, but placed under a matrix instruction
        plain = sum(self.prices.get(x.kind, 0) for x in run if x not in self.packed)
        self.hides, self.room = hides, hides and max(hides, -(-plain // len(self.matrix)))
        self.left = plain + 2 * costs.vector * len(self.packed)  # cycles, if all is unpacked
        self.gap, self.spare, self.others, self.slot = 0, 0, 0, costs.vector

        waits = {x: _LATENCIES.get(x.kind, 0) // (hides + costs.matrix) for x in run}
        self.waits = waits = waits if hides else {}
        self.arrivals: dict[str, int] = {}  # the gap by which each shuffle has its result
        latest = self._deadlines(accesses, waits)
        done: dict[Statement, int] = {}  # the first gap in which a result should be used
        by_lanes = set(self.matrix)
        for place, each in enumerate(run):
            first = max((done[x] - _head_start(x, each) for x in each.follows), default=0)
            if each.kind not in ("scalar", "free") or not by_lanes.isdisjoint(each.follows):
                by_lanes.add(each)
            if each.kind == "matrix":
                done[each] = latest[each] + 1 + _RESULT_GAPS
            elif each in accesses:
                first = latest[each]
                done[each] = first + waits[each]
            else:
                done[each] = first + (each.kind == "shuffle") * waits.get(each, 0)
            # A scalar that needs vector work would bring all of that along.
            if each.kind != "matrix" and not (each.kind == "scalar" and each in by_lanes):
                self.released[min(first, latest[each])].append((latest[each], place))

    def _deadlines(
        self, accesses: Mapping[Statement, int], waits: Mapping[Statement, int]
    ) -> dict[Statement, int]:
        """The last gap of each. A read of LDS comes early enough for its use, if it can."""
        numbers, earliest = {x: n for n, x in enumerate(self.matrix)}, dict[Statement, int]()
        for each in self.run:
            after = max((earliest[x] for x in each.follows), default=0)
            earliest[each] = numbers[each] + 1 if each in numbers else after
        latest = dict.fromkeys(self.run, len(self.matrix)) | numbers | dict(accesses)
        for each in reversed(self.run):
            for source in (x for x in each.follows if x not in numbers):
                is_read = (
                    source.kind in ("shared_read", "shuffle") and source.result in each.operands
                )
                wanted = latest[each] - is_read * waits.get(source, 0)
                latest[source] = min(latest[source], max(wanted, earliest[source]))
        return latest

    def follow(self, gaps: list[list[Group]]) -> None:
        """What a group cannot have yet, it gets in a later gap."""
        has_scalars = any(kind == "scalar" for gap in gaps for kind, _ in gap)
        for self.gap, groups in enumerate(gaps):
            for entry in self.released[self.gap]:
                kind = self.run[entry[1]].kind
                if self.room and kind != "scalar":
                    kind = _ARITHMETIC if kind in self.prices else _DUE if kind in KINDS else kind
                heapq.heappush(self.ready[kind], entry)
            self.spare, self.others = self.room * bool(self.gap), 0
            self._take(_DUE, len(self.run))
            late = [Group(kind, 0) for kind in KINDS if kind not in dict(groups)]
            for kind, size in (*groups, *late):
                if kind == "scalar" and self.gap and not has_scalars:
                    self.owed[kind], size = 0, _SCALARS_IN_A_GAP
                self._take(kind, size)
            self._fill()
            if self.gap < len(self.matrix):
                self._add([self.matrix[self.gap]])
        self._add(self.run)

    def _take(self, kind: str, size: int) -> None:
        self.owed[kind] += size
        self.groups.append([])
        while self.owed[kind] > 0 and self.ready[kind]:
            self._place(self.run[heapq.heappop(self.ready[kind])[1]])

    def _fill(self) -> None:
        """One other instruction can issue while the matrix instruction holds the vector unit."""
        self.groups.append([])
        self.spare -= self.slot * max(self.others - 1, 0)
        ready = self.ready[_ARITHMETIC]
        later = self.room * (len(self.matrix) - self.gap - 1)  # the last one hides a barrier
        while ready:
            due, first = ready[0][0], self.run[ready[0][1]]
            overflows = first in self.packed and self.gap and self.left > later
            if not (self.spare > 0 or overflows or first in self.placed):
                break
            if due > self.gap and any(self.arrivals.get(x, 0) > self.gap for x in first.reads):
                break
            self._place(self.run[heapq.heappop(ready)[1]])
        self._take("scalar", max(self.spare, 0) // (2 * self.slot))  # many take two instructions

    def _add(self, group: list[Statement]) -> None:
        self.groups.append([])
        for each in group:
            self._place(each)

    def _place(self, statement: Statement) -> None:
        pending = [statement]
        while pending:
            if missing := [x for x in pending[-1].follows if x not in self.placed]:
                pending += reversed(missing)
            elif (each := pending.pop()) not in self.placed:
                self.placed[each] = self.gap
                self.groups[-1].append(each)
                if each.kind == "shuffle":
                    self.arrivals[each.result] = self.gap + self.waits.get(each, 0)
                self.owed[each.kind] -= 1
                price = self.prices.get(each.kind, 0)
                self.left -= price * (1 + (each in self.packed))
                if each in self.packed and self.room - self.spare < self.hides:
                    self.hidden.append(each)
                    price *= 2
                self.spare -= price
                self.others += each.kind in KINDS and each.kind not in self.prices


def _head_start(source: Statement, each: Statement) -> int:
    """What follows a matrix instruction only to take over its registers need not wait for it."""
    return _RESULT_GAPS * (source.kind == "matrix" and source.result not in each.operands)
