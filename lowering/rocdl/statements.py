"""The statements of optimised LLVM IR: what each becomes, and which others it has to follow."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

VALUE = re.compile(r"%[\w.$-]+")
# The first match decides. Beside the classes of instruction groups, a `fence` holds all accesses in
# place, a `pin` holds those to global memory, and what is `free` only names registers.
_KINDS = {
    "phi": r"phi ",
    "matrix": r".*@llvm\.amdgcn\.mfma",
    "shuffle": r".*@llvm\.amdgcn\.ds\.bpermute",
    "shared_read": r"load .*addrspace\(3\) [%@g]|.*@llvm\.amdgcn\.ds\.",
    "shared_write": r"store .*addrspace\(3\) [%@g]",
    "scalar": r"load .*!invariant\.load",
    "memory_read": r"load |.*@llvm\.amdgcn\.[\w.]*\.load",
    "memory_write": r"store |.*@llvm\.amdgcn\.[\w.]*\.store",
    "pin": r'.* asm .*~\{memory\}"',
    "free": r"bitcast|(extract|insert)(element|value)|shufflevector|freeze|inttoptr|ptrtoint"
    r"|trunc .*i64|fneg|.*@llvm\.fabs|.* asm |getelementptr .* i\d+ \d+(,|$)",
    "fence": r"fence|atomicrmw|cmpxchg|.*call void |.*\.atomic\.",
    "transcendental": r".*@llvm\.amdgcn\.(exp2|log|rcp|sqrt)",
    "vector": r"",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()))
_CONTROL = re.compile(r"  (br |switch |ret |unreachable|[] ])")
_LABEL, _TARGET = re.compile(r"([\w.$-]+): +; preds = (.*)"), re.compile(r"label %([\w.$-]+)")
_COMPUTING = "phi", "free", "scalar", "vector", "transcendental", "shuffle"
_NO_SINKING = '  call void asm sideeffect "", "~{memory}"()'  # of loads, past a branch
_USE = '  call void asm sideeffect "", "v"({} {})'
_TYPE = r"(float|i32|<2 x (?:float|bfloat|half)>)"
_WORD = re.compile(rf" to {_TYPE}(?:,|$)|= (?!.*cmp |.* to )[a-z ]+? {_TYPE} [%@\d-]")
_PACKED = re.compile(r"= (fadd|fsub|fmul) <2 x float> |@llvm\.fma\.v2f32\(")
_PAIR = re.compile(r"%[\w.$-]+|<float [^>]+>|splat \([^)]+\)|zeroinitializer|undef|poison")
_VARYING = re.compile(r'workitem\.id|mbcnt|"=v|\.mfma\.|\.ds\.|\.buffer\.load|float|atomic')
_UNIFORM = re.compile(r'readfirstlane|readlane|ballot|"=s')
# The kinds whose order a statement keeps with one of each kind.
_GLOBAL = "memory_read", "memory_write", "pin"
_CONFLICTS = {
    "fence": ("fence", "shuffle", "shared_read", "shared_write", *_GLOBAL),
    "shuffle": ("fence",),
    "shared_read": ("fence", "shared_write"),
    "shared_write": ("fence", "shared_read"),  # a tile is read before another takes its place
    "detour": ("detour",),  # each names the block in which the one before ends
} | dict.fromkeys(_GLOBAL, ("fence", *_GLOBAL))


@dataclass(eq=False)
class Statement:
    text: str
    result: str = ""
    operands: Sequence[str] = ()
    kind: str = ""  # none for a line that is no statement, or that ends a block
    reads: frozenset[str] = frozenset()  # its operands, seen through free statements
    replaces: tuple[str, ...] = ()  # the phis whose next value it makes
    follows: list["Statement"] = field(default_factory=list, repr=False)

    @property
    def is_packed(self) -> bool:
        """Whether it is f32 arithmetic on pairs, which cannot run under a matrix instruction."""
        return self.kind == "vector" and bool(_PACKED.search(self.text))

    def unpack(self) -> None:
        """Compute the two halves of a packed statement one after the other."""
        found, name = _PACKED.search(self.text), f"%half{self.result[1:]}"
        assert found
        code, marker, notes = self.text[found.end() :].partition(", !")
        lines: list[str] = []
        pair = "poison"
        for half, result in enumerate((f"{name}.low", self.result)):
            names = []
            for operand in _PAIR.findall(code):
                names.append(f"{name}.{len(lines)}")
                lines.append(f"{names[-1]} = extractelement <2 x float> {operand}, i64 {half}")
            fma = f"call float @llvm.fma.f32(float {', float '.join(names)})"
            scalar = f"{found[1]} float {', '.join(names)}" if found[1] else fma
            lines.append(f"{name}.is{half} = {scalar}{marker}{notes}")
            lines.append(
                f"{result} = insertelement <2 x float> {pair}, float {name}.is{half}, i64 {half}"
            )
            pair = result
        self.text = "\n".join(f"  {line}" for line in lines)


def read(text: str) -> list[Statement]:
    """One for each line."""
    lines = list(map(_statement, text.split("\n")))
    _find_scalars(lines)
    _find_triples(lines)
    defined = {x.result: x for x in lines}
    for line in sorted(lines, key=lambda x: x.kind == "phi"):
        sources = (defined[x] for x in line.operands if x in defined)
        line.reads = frozenset().union(
            *(x.reads if x.kind == "free" else [x.result] for x in sources)
        )
        for name in line.reads if line.kind == "phi" else ():
            defined[name].replaces += (line.result,)
    return lines


def _find_scalars(lines: list[Statement]) -> None:
    """The arithmetic on integers that all lanes share."""
    users = defaultdict(list)
    for line in lines:
        for operand in line.operands:
            users[operand].append(line)
    pending = [x for x in lines if x.result and _VARYING.search(x.text)]
    varying = set()
    while pending:
        if (line := pending.pop()) not in varying and not _UNIFORM.search(line.text):
            varying.add(line)
            pending += users[line.result]
    for line in lines:
        if line.kind == "vector" and line not in varying and not _UNIFORM.search(line.text):
            line.kind = "scalar"


def _find_triples(lines: list[Statement]) -> None:
    """One instruction takes the maximum of three, so every other one of a chain is free."""
    uses, single = Counter(x for line in lines for x in line.operands), dict[str, Statement]()
    for line in (x for x in lines if x.kind == "vector" and "@llvm.maxnum.f32" in x.text):
        if inner := next((single[x] for x in line.operands if x in single), None):
            inner.kind = "free"
        elif uses[line.result] == 1:
            single[line.result] = line


def _statement(text: str) -> Statement:
    if not text.startswith("  ") or _CONTROL.match(text):
        return Statement(text)
    result, _, body = text[2:].partition(" = ") if text[2] == "%" else ("", "", text[2:])
    found = _KIND.match(body)
    assert found and found.lastgroup
    return Statement(text, result, VALUE.findall(body), found.lastgroup)


def join_detours(lines: list[Statement]) -> list[Statement]:
    """Make one statement of each branch that only computes, with the phis that end it.

    Those stay behind it with no text, to name its results.
    """
    joined, at = [], 0
    while at < len(lines):
        end = _end_of_detour(lines, at) if lines[at].text.startswith("  br i1") else None
        if end is None:
            joined.append(lines[at])
            at += 1
            continue
        inside, name = lines[at:end], f"detour {at}"
        phis = list(itertools.takewhile(lambda x: x.kind == "phi", reversed(inside)))
        text = "\n".join([_NO_SINKING, *(x.text for x in inside)])
        reads = frozenset(VALUE.findall(lines[at].text)).union(*(x.reads for x in inside))
        replaces = tuple(name for x in phis for name in x.replaces)
        operands = sorted(set(VALUE.findall(text)).difference(x.result for x in phis))
        joined.append(Statement(text, name, operands, "detour", reads, replaces))
        joined += [Statement("", x.result, [name], "free") for x in phis]
        at = end
    return joined


def _end_of_detour(lines: list[Statement], start: int) -> int | None:
    """Just past the phis of the block in which all the ways from a branch meet, if they run through
    the blocks that follow it and nothing else enters those."""
    ahead = Counter(_TARGET.findall(lines[start].text))
    for at in range(start + 1, len(lines)):
        line = lines[at]
        if label := _LABEL.match(line.text):
            if ahead.pop(label[1], 0) != label[2].count("%"):
                return None
            if not ahead:
                return next(n for n in itertools.count(at + 1) if lines[n].kind != "phi")
        elif line.text.startswith("  br "):
            ahead.update(_TARGET.findall(line.text))
        elif line.text and line.kind not in _COMPUTING:
            return None
    return None


def held_before_detours(lines: list[Statement]) -> Iterator[Statement]:
    """With an empty use of each result that would otherwise be first used behind a detour. LLVM
    would sink its work there, from under the matrix instructions that hide it."""
    defined, unused = {x.result: x for x in lines}, dict[str, str]()
    for line in lines:
        for name in line.operands if line.kind != "free" or " asm " in line.text else ():
            for source in _seen_through(name, defined):
                unused.pop(source, None)
        if line.kind == "detour":
            yield from (Statement(_USE.format(kind, name)) for name, kind in unused.items())
        if line.kind in ("detour", "phi") or _LABEL.match(line.text):
            unused.clear()
        elif line.kind in ("vector", "transcendental") and (found := _WORD.search(line.text)):
            unused[line.result] = found[1] or found[2]
        yield line


def _seen_through(name: str, defined: dict[str, Statement]) -> Iterable[str]:
    line = defined.get(name)
    return line.reads if line and line.kind == "free" else [name]


def link(run: list[Statement]) -> None:
    """Give each statement of straight code those that it `follows`.

    A carried value's successor follows its uses, or it would need registers of its own. So
    arithmetic that needs nothing else of the run moves to its front.
    """
    late: set[str] = set()
    for each in run:
        is_pure = each.kind in ("free", "vector") and " asm " not in each.text
        if not is_pure or each.replaces or not late.isdisjoint(each.operands):
            late.add(each.result)
    run.sort(key=lambda x: x.result in late)
    place = {each: n for n, each in enumerate(run)}
    defined = {x.result: x for x in run if x.result}
    since: dict[str, list[Statement]] = defaultdict(list)  # what the next of each kind must follow
    users: dict[str, list[Statement]] = defaultdict(list)
    for each in run:
        sources = {defined[x] for x in each.operands if x in defined}
        sources.update(since[each.kind], *(users[x] for x in each.replaces))
        each.follows = sorted(sources, key=place.__getitem__)
        if each.kind in _CONFLICTS.get(each.kind, ()):
            since[each.kind] = []
        for kind in _CONFLICTS.get(each.kind, ()):
            since[kind].append(each)
        for name in each.reads if each.kind != "free" else ():
            users[name].append(each)
