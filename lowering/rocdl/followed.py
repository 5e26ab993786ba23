"""Compares the order of instructions in the assembly with the one that was asked for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mlir import ir

from tilewright.dialect import inspect, instruction_groups
from tilewright.dialect.instruction_groups import Group
from tilewright.lowering.rocdl.reorder import Piece

_MARK = re.compile(r"\t; sched_group_barrier .*SyncID\((\d+)\)\n")
_COMMENT = re.compile(r"^\s*;.*\n", re.MULTILINE)
_DETOUR = re.compile(r"s_cbranch\w+ (\.\w+)\n(?:(?!v_mfma).)*?\n\1:", re.DOTALL)
_BRANCH = re.compile(r"s_c?branch\w* (\.\w+)\n")
_NOTE = re.compile(r"; (?:line (\d+): )?requested: (.*)\n.*emitted: (.*)")
# The first match decides.
_CLASSES = {
    "matrix": r"v_mfma",
    "transcendental": r"v_(?:exp|log|rcp|rsq|sqrt)_",
    "vector": r"v_",
    "shuffle": r"ds_bpermute",
    "shared_write": r"ds_write",
    "shared_read": r"ds_",
    "memory_read": r"(?:buffer|global)_load",
    "memory_write": r"buffer_|global_",
    "scalar": r"s_(?!nop|waitcnt)",
}
_CLASS = re.compile("|".join(f"\t(?P<{kind}>{pattern})" for kind, pattern in _CLASSES.items()))
_LEAST_SLACK = 4  # matrix instructions
_SLACK = 8  # on average, a class may be one part in so many of its stretch from where it was wanted


def checked(
    assembly: str, pieces: Sequence[Piece], asks: Sequence[ir.Operation]
) -> tuple[str, list[str]]:
    """The assembly with both orders in a comment before each piece, and remarks on the misses.

    A stated order is kept as far as dependences allow. It is an error if LLVM undoes that.
    """
    parts = _MARK.split(assembly)
    marks, code = [-1, *map(int, parts[1::2]), -1], parts[::2]  # each mark is before its code
    texts, remarks = [], []
    for at, (mark, text) in enumerate(zip(marks, code)):
        is_rotated = marks[at - 1] == mark + 1 != marks[at + 1]
        if mark % 2 == 0 and (is_rotated or marks[at + 1] == mark + 1):
            whole = _round_the_back_edge(text, code[at - 2]) if is_rotated else text
            piece, emitted = pieces[mark // 2], _order_of(whole)
            ask = asks[piece.request]
            line = f"line {place.line}: " if (place := inspect.place_of(ask)) else ""
            remarks += [f"{line}the groups are not kept: {x}" for x in _judge(ask, piece, emitted)]
            for name, groups in (("requested", piece.asked), ("emitted", emitted)):
                texts.append(f"\t; {line}{name}: {instruction_groups.spell(groups)}\n")
        texts.append(_COMMENT.sub("", text))
    return "".join(texts), remarks


def _round_the_back_edge(start: str, end: str) -> str:
    """The code of a piece whose end LLVM has laid out in front of its loop's head."""
    for branch in _BRANCH.finditer(start):
        _, label, rest = end.partition(f"\n{branch[1]}:")
        if label:
            return start[: branch.end()] + rest
    return start


def orders(assembly: str) -> Iterator[tuple[int | None, str, str]]:
    """For each piece of checked assembly: its loop's line, and the requested and emitted orders."""
    for line, requested, emitted in _NOTE.findall(assembly):
        yield int(line) if line else None, requested, emitted


def _order_of(text: str) -> list[Group]:
    return [Group(str(found.lastgroup), 1) for found in _CLASS.finditer(_DETOUR.sub("", text))]


def _judge(ask: ir.Operation, piece: Piece, emitted: list[Group]) -> list[str]:
    """The first miss, if there is one."""
    orders = piece.asked, piece.planned, emitted
    if "stated" in ask.attributes:
        asked, planned, found = map(_gaps, orders)
        alike = {kind: gaps for kind, gaps in planned.items() if len(gaps) == len(found[kind])}
        if problem := next(_misses(alike, found), None):
            raise inspect.error_at(ask, f"LLVM does not keep the stated groups: {problem}")
    else:  # it has done its work if the vector unit is busy, whatever with
        asked, _, found = (_gaps(x, transcendental="vector") for x in orders)
    return list(_misses(asked, found))[:1]


def _gaps(groups: Sequence[Group], **renamed: str) -> dict[str, list[int]]:
    """For each instruction of each class, how many matrix instructions come before it."""
    gaps: dict[str, list[int]] = defaultdict(list)
    for kind, size in groups:
        gaps[renamed.get(kind, kind)] += [len(gaps["matrix"])] * size
    return gaps


def _misses(wanted: dict[str, list[int]], found: dict[str, list[int]]) -> Iterator[str]:
    """Statements and instructions differ in number, so like parts of each class are compared.

    Addresses and copies add arithmetic that nothing asks for, so it counts only where it is much.
    """
    matrix = len(found["matrix"])
    for kind, ours in wanted.items():
        theirs = found[kind]
        is_noise = kind in ("vector", "scalar") and len(ours) < max(matrix, len(theirs) / 2)
        if kind == "matrix" or is_noise or not ours or not theirs:
            continue
        pairs = ((gap, theirs[n * len(theirs) // len(ours)]) for n, gap in enumerate(ours))
        distance = sum(abs(a - b) for a, b in pairs) / len(ours)
        if distance > max(_LEAST_SLACK, matrix / _SLACK):
            yield f"on average, {kind} instructions are {distance:.0f} of {matrix} MFMAs astray"
