"""Puts optimised LLVM IR in the order that instruction groups ask for, and fences each group.

`sched_group_barrier` is not used. LLVM drops its order where registers are short or an asm
statement holds loads in place, and its solver takes minutes over a long stretch.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.dialect.instruction_groups import KINDS, Group
from tilewright.dialect.targets import IssueCosts
from tilewright.lowering.rocdl import list_scheduler, statements
from tilewright.lowering.rocdl.statements import Statement

_FENCE = "  call void @llvm.amdgcn.sched.barrier(i32 0)"
_MARK = "  call void @llvm.amdgcn.sched.group.barrier(i32 0, i32 0, i32 {})"
_WAIT = "  call void @llvm.amdgcn.s.waitcnt(i32 {})"
_ANY_BUT_LDS, _MOST_PENDING = 0xC07F, 14
_READ_CYCLES = 96
_END = re.compile(r"call void @llvm\.amdgcn\.sched\.group\.barrier\(i32 0, i32 0, i32 (\d+)\)")
_START = re.compile(r"^define |\.sched\.(group\.barrier|barrier\(i32 0\))")
# Values and blocks that have only numbers: where each is defined, and wherever it is named.
_NUMBERED = re.compile(r"^(?:  %)?(\d+)(?: = |:)", re.MULTILINE)
_NAME = re.compile(r"(?<=%)\d+\b(?![.$-])|^\d+(?=:)", re.MULTILINE)


class Request(NamedTuple):
    """The sizes in a stated order are exact. In a derived one they are proportions."""

    groups: Sequence[Group]
    is_stated: bool
    lead: int  # how many matrix instructions go before the barrier that starts it
    hides: int  # the cycles of arithmetic for each matrix instruction, unless the groups place it


class Piece(NamedTuple):
    """The part of a request that falls in one block, and the order that its dependences allow."""

    request: int
    asked: list[Group]
    planned: list[Group]


def reordered(text: str, requests: Sequence[Request], costs: IssueCosts) -> tuple[str, list[Piece]]:
    """A mark with a request's number ends its stretch. In the result, marks `2n` and `2n + 1`
    enclose piece `n`."""
    lines, pieces, moved = statements.join_detours(statements.read(text)), list[Piece](), set()
    ends = [(n, int(found[1])) for n, x in enumerate(lines) if (found := _END.search(x.text))]
    for end, number in reversed(ends):
        del lines[end]
        end = _with_the_latch(lines, end)
        groups, is_stated, lead, hides = requests[number]
        gaps = _gaps_of(groups)
        for span in _runs_before(lines, end):
            run = lines[span]
            follows_barrier = "@llvm.amdgcn.s.barrier" in lines[span.start - 2].text
            early = _leading(run, lead * follows_barrier)
            run = [x for x in run if x not in early]
            count = sum(x.kind == "matrix" for x in run)
            if count:
                statements.link(run)
                asked = _fitted(gaps[-count - 1 :], run, is_stated)
                order = list_scheduler.ordered(run, asked, hides, costs)
                if 0 < hides <= costs.matrix:  # short ones leave few slots
                    _share_waits(order, hides + costs.matrix)
                fence = Statement(_FENCE)
                first, last = (Statement(_MARK.format(2 * len(pieces) + n)) for n in range(2))
                fenced = [each for x in order for each in (*x, fence)]
                lines[span] = [fence, first, fence, *fenced, last, fence]
                _put_before_barrier(lines, span.start, early)
                planned = [Group(x.kind, 1) for x in itertools.chain(*order) if x.kind in KINDS]
                pieces.append(Piece(number, _joined(asked) if is_stated else planned, planned))
                moved |= {name for x in (*early, *run) for name in _NUMBERED.findall(x.text)}
                gaps = gaps[:-count]
            if len(gaps) < 2:
                break
    # Numbered values have to stay in sequence.
    text = "\n".join(x.text for x in statements.held_before_detours(lines))
    return _NAME.sub(lambda x: f"n{x[0]}" if x[0] in moved else x[0], text), pieces


def _share_waits(order: list[list[Statement]], cycles: int) -> None:
    """One wait serves two matrix instructions, if the second's operands have had time to arrive.
    LLVM would give each its own, which takes a slot. It adds any that this count falls short of."""
    issued: list[Statement] = []  # accesses to LDS, which finish in order
    gaps: dict[Statement, int] = {}
    matrix, gap, done = [x for group in order for x in group if x.kind == "matrix"], 0, 0
    for group in order:
        for each in list(group):
            if each.kind in ("shared_read", "shared_write", "shuffle"):
                issued.append(each)
                gaps[each] = gap
            elif each.kind == "matrix":
                gap += 1
                own = _count_needed(issued, [each])
                both = _count_needed(issued, matrix[gap - 1 : gap + 1])
                if done < own < both and (gap - gaps[issued[both - 1]]) * cycles >= _READ_CYCLES:
                    own, pending = both, min(len(issued) - both, _MOST_PENDING)
                    wait = Statement(_WAIT.format(_ANY_BUT_LDS | pending << 8))
                    group.insert(group.index(each), wait)
                done = max(done, own)


def _count_needed(issued: list[Statement], users: list[Statement]) -> int:
    """How many of these accesses must have finished before the users have their operands."""
    wanted = frozenset().union(*(x.reads for x in users))
    return next((n for n in range(len(issued), 0, -1) if issued[n - 1].result in wanted), 0)


def _leading(run: list[Statement], count: int) -> list[Statement]:
    """The first matrix instructions, if they need nothing else of the run but names."""
    defined, found = {x.result: x for x in run}, set[Statement]()
    for matrix in [x for x in run if x.kind == "matrix"][:count]:
        needed, pending = {matrix}, [matrix]
        while pending:
            sources = {defined[x] for x in pending.pop().operands if x in defined} - found - needed
            needed |= sources
            pending += sources
        if any(x.kind != "free" or " asm " in x.text for x in needed - {matrix}):
            break
        found |= needed
    return [x for x in run if x in found]


def _put_before_barrier(lines: list[Statement], start: int, early: list[Statement]) -> None:
    """And before its wait, which they then hide."""
    while lines[start - 1].kind == "fence" and not _END.search(lines[start - 1].text):
        start -= 1
    lines[start:start] = [*early, Statement(_FENCE)] if early else []


def _with_the_latch(lines: list[Statement], end: int) -> int:
    """If only scalars follow a stretch in its block, they join it. Gives its new end."""
    stop = next(n for n in itertools.count(end + 1) if lines[n].kind not in ("scalar", "free"))
    is_latch = not lines[stop].kind and _START.search(lines[end].text)
    if not is_latch or any(" asm " in x.text for x in lines[end:stop]):
        return end
    lines.insert(stop - 1, lines.pop(end))  # the fence that follows each mark
    return stop - 1


def _runs_before(lines: list[Statement], end: int) -> Iterator[slice]:
    """Backwards, the straight code of each block since the last fence. Lowering adds branches."""
    for at in reversed(range(end)):
        line = lines[at]
        is_start = _START.search(line.text)
        if is_start or line.kind in ("", "phi"):
            yield slice(at + 1, end)
            end = at
        if is_start:
            return


def _gaps_of(groups: Sequence[Group]) -> list[list[Group]]:
    """Gap `g` has the groups that come after `g` matrix instructions."""
    gaps: list[list[Group]] = [[]]
    for group in groups:
        if group.kind == "matrix":
            gaps += [[] for _ in range(group.size)]
        else:
            gaps[-1].append(group)
    return gaps


def _joined(gaps: list[list[Group]]) -> list[Group]:
    return [group for gap in gaps for group in (Group("matrix", 1), *gap)][1:]


def _fitted(gaps: list[list[Group]], run: list[Statement], is_exact: bool) -> list[list[Group]]:
    """The gaps, with sizes that add up to no more than there is, or to just that."""
    counts, asked = Counter(x.kind for x in run), Counter[str]()
    gaps = gaps + [[] for _ in range(counts["matrix"] + 1 - len(gaps))]
    for kind, size in itertools.chain(*gaps):
        asked[kind] += size
    seen, given = Counter[str](), Counter[str]()

    def fitted(kind: str, size: int) -> Group:
        seen[kind] += size
        scaled = -(-seen[kind] * counts[kind] // asked[kind])
        size = (min(seen[kind], counts[kind]) if is_exact else scaled) - given[kind]
        given[kind] += size
        return Group(kind, size)

    return [[fitted(*group) for group in gap] for gap in gaps]
