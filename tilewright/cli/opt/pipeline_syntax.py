"""MLIR's syntax for pipelines, as in `builtin.module(a,func.func(b{key=value}))`."""

import itertools
import re
from collections.abc import Iterator

from tilewright.errors import Error

_NAME = re.compile(r"\s*([\w.-]+)\s*")
_MAX_NESTING = 32


def leaves(text: str) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """For each pass: the ops that it is nested in below the module, its name and its options."""
    anchors, at = list[str](), 0

    def expected(what: str) -> Error:
        return Error(f"--pass-pipeline: expected {what} at character {at + 1} of '{text[:200]}'")

    while True:
        if name := _NAME.match(text, at):
            start = at = name.end()
            if text.startswith("(", at):
                if len(anchors) == _MAX_NESTING:
                    raise expected("less nesting")
                anchors.append(name[1])
                at += 1
                continue
            if text.startswith("{", at):
                depths = list(itertools.accumulate((x == "{") - (x == "}") for x in text[at:]))
                if 0 not in depths:
                    raise expected("a '}' for the '{'")
                at += depths.index(0) + 1
            below = anchors[1:] if anchors[:1] == ["builtin.module"] else anchors
            yield tuple(below), name[1], text[start:at][1:-1]
        elif not (text[:at].endswith("(") and text[at:].lstrip().startswith(")")):
            raise expected("a pass")
        while at < len(text) and (text[at].isspace() or (text[at] == ")" and anchors)):
            anchors = anchors[:-1] if text[at] == ")" else anchors
            at += 1
        if at == len(text) and not anchors:
            return
        if not text.startswith(",", at):
            raise expected("',' or ')'" if anchors else "','")
        at += 1
