"""What `is_invariant` proves, and what it must not."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.language.autodiff.invariance import is_invariant


def under_a_branch(table, i, j):
    chosen = i - j
    if table[0] > 0:
        chosen = i + 0 * (i - j)
    return chosen


def that_writes(table, i, j):
    table[0] = 1.0
    return i - j


CASES = [
    (lambda table, i, j: table[abs(i + 3 - j) // 2] * (j <= i), True),
    (lambda table, i, j: i.astype(tw.i64) - j, True),
    (lambda table, i, j: table[i + j], False),
    (lambda table, i, j: i // 2 - j // 2, False),
    (lambda table, i, j: (i < 5) + (i - j), False),
    (lambda table, i, j: table[j].detach(), False),
    (under_a_branch, False),
    (that_writes, False),
]


@pytest.mark.parametrize(("function", "expected"), CASES)
def test_only_functions_of_the_difference_are(function, expected):
    @tw.kernel
    def trial(table, t):
        i, j = t + tw.arange(2)[:, None], t + tw.arange(2)
        assert is_invariant(lambda: [function(table, i, j)], t) == expected

    with tw.simulate("interpreter"):
        trial(np.zeros(8, np.float32), 3)
