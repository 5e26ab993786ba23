"""Each program is refused with a remedy, and compiles once that is followed."""

import math

import numpy as np
import pytest
from language.harness import build, floats

import tilewright as tw


def carried(first, step):
    def program(x, n):
        value = first(x)
        for i in range(n):
            value = step(value, x[i, :8])
        return value

    return program


def zeros(x):
    return tw.zeros(8)


CASES = {
    "index each and choose between the tiles": (
        lambda x, n: (x[0] if n else x[1])[:8],
        lambda x, n: x[0][:8] if n else x[1][:8],
    ),
    "use it inside each side": (
        lambda x, n: (tw.exp if n else tw.log)(n),
        lambda x, n: tw.exp(n) if n else tw.log(n),
    ),
    "start from a value such as 0": (
        carried(lambda x: None, lambda total, row: row),
        carried(lambda x: 0, lambda total, row: row),
    ),
    "keeps its length and keys at run time, so fill it first": (
        carried(lambda x: [], lambda rows, row: [*rows, row]),
        carried(lambda x: [zeros(x)] * 2, lambda rows, row: [*rows[1:], row]),
    ),
    "give both one shape with tw.broadcast_to or tw.full((8, 8), ...)": (
        carried(zeros, lambda total, row: total + row[:, None]),
        carried(lambda x: tw.full((8, 8), 0.0), lambda total, row: total + row[:, None]),
    ),
    "give both one type with .astype(tw.f32)": (
        carried(lambda x: tw.zeros(8, tw.f16), lambda total, row: total + row),
        carried(lambda x: tw.zeros(8, tw.f16).astype(tw.f32), lambda total, row: total + row),
    ),
    "put each in parentheses": (
        lambda x, n: x[0, :8] > 0 & x[0, :8] < 1,
        lambda x, n: (x[0, :8] > 0) & (x[0, :8] < 1),
    ),
    "index with `tw.where(mask, indices, -1)`": (
        lambda x, n: x[0, tw.arange(8) < n],
        lambda x, n: x[0, tw.where(tw.arange(8) < n, tw.arange(8), -1)],
    ),
    "index with `starts[:, None] + tw.arange(N)`": (
        lambda x, n: x[0, tw.arange(2) : tw.arange(2) + 4],
        lambda x, n: x[0, tw.arange(2)[:, None] + tw.arange(4)],
    ),
    "divide with `//`": (lambda x, n: x[n / 2, 0], lambda x, n: x[n // 2, 0]),
    "`tw.stack(items)`": (lambda x, n: (3, 5)[n], lambda x, n: tw.stack((3, 5))[n]),
    "make a tile of it with tw.stack": (
        lambda x, n: x[[0, 2], 0],
        lambda x, n: x[tw.stack([0, 2]), 0],
    ),
    "make it with tw.arange": (lambda x, n: np.arange(8) + n, lambda x, n: tw.arange(8) + n),
    "write `t.any()`": (lambda x, n: any(x[0, :8] > 0), lambda x, n: (x[0, :8] > 0).any()),
    "write `(t == value).any()`": (lambda x, n: n in x[0, :8], lambda x, n: (x[0, :8] == n).any()),
    "add `.all()`": (
        lambda x, n: tw.assume(x[0, :8] > 0),
        lambda x, n: tw.assume((x[0, :8] > 0).all()),
    ),
    "use tw.floor": (lambda x, n: math.floor(n / 2), lambda x, n: tw.floor(n / 2)),
    "use tw.topk": (lambda x, n: x[0, :8].topk(2), lambda x, n: tw.topk(x[0, :8], 2)),
    "tw.maximum": (lambda x, n: tw.max(n, n), lambda x, n: tw.maximum(n, n)),
    "index it to load a tile": (lambda x, n: x.T, lambda x, n: x[:8, :8].T),
    "use tw.i64": (lambda x, n: n + 2**40, lambda x, n: n.astype(tw.i64) + 2**40),
    "a shape is one tuple": (lambda x, n: tw.zeros(8, 8), lambda x, n: tw.zeros((8, 8))),
    "tw.grid gives": (lambda x, n: tw.program_id(0), lambda x, n: tw.grid(n)),
}


def kernel(x, n, *, program):
    program(x, n)


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_helps(remedy):
    wrong, mended = CASES[remedy]
    with pytest.raises(tw.Error) as caught:
        build(kernel, floats(8, 8), 3, program=wrong)
    assert remedy in caught.value.message.partition("; ")[2]
    build(kernel, floats(8, 8), 3, program=mended)
