"""Compares errors with a file's `expected-error` comments, for `tile-opt --verify-diagnostics`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.errors import Error, Place

_COMMENT = re.compile(r"expected-error *(?:@([+-][0-9]{1,9}|above|below))? *\{\{(.*)\}\}")


@dataclass(frozen=True)
class _Expectation:
    comment: Place
    line: int
    substring: str

    def is_met_by(self, error: Error) -> bool:
        place = error.place
        here = place is not None and (place.file, place.line) == (self.comment.file, self.line)
        return here and self.substring in error.message


def mismatches(text: str, filename: str, errors: Sequence[Error]) -> list[Error]:
    """An error for each one that was not expected, and for each expectation that was not met."""
    unmet = list(_expectations(text, filename))
    unexpected = []
    for error in errors:
        if met := next((each for each in unmet if each.is_met_by(error)), None):
            unmet.remove(met)
        else:
            unexpected.append(Error(f"unexpected error: {error.message}", error.place))
    return unexpected + [
        Error(f'expected error "{each.substring}" was not produced', each.comment) for each in unmet
    ]


def _expectations(text: str, filename: str) -> Iterator[_Expectation]:
    numbered = enumerate(text.split("\n"), 1)
    comments = {number: found for number, line in numbered if (found := _COMMENT.search(line))}
    for number, found in comments.items():
        where, substring = found.groups()
        line = number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        elif where:
            line += int(where)
        yield _Expectation(Place(filename, number, found.start() + 1), line, substring)
