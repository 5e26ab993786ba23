"""An epilogue or a mod sees one tile at a time, so it is elementwise or it is refused."""

import math

import numpy as np
import pytest
import torch

import tilewright as tw

A, B = np.ones((200, 1), np.float32), np.arange(600, dtype=np.float32)[None] / 100

ACROSS_ELEMENTS = {
    "row maximum": lambda t: t - tw.max(t, axis=1, keepdims=True),
    "column sum": lambda t: t / tw.sum(t, axis=0),
    "mean": lambda t: t - tw.mean(t),
    "sum of a repeated number": lambda t: t * tw.sum(tw.full(t.shape, 1.0)),
    "width": lambda t: t / t.shape[1],
    "inverse width": lambda t: t * (1.0 / t.shape[1]),
    "root of the width": lambda t: t / math.sqrt(t.shape[-1]),
    "width in a test": lambda t: t if t.shape[1] == 600 else -t,
    "width in a bound": lambda t: t if t.shape[1] > 500 else -t,
    "length": lambda t: t * len(t),
    "row numbers as columns": lambda t: t + tw.arange(t.shape[0]),
    "fixed column numbers": lambda t: t + tw.arange(64),
    "only column numbers": lambda t: tw.arange(64),
    "first column": lambda t: t - t[:, :1],
    "last row": lambda t: t - t[-1],
    "transpose": lambda t: t.T,
    "sum with the transpose": lambda t: t + t.T,
    "reshape": lambda t: t.reshape((-1, 2)).reshape(t.shape),
    "product": lambda t: t @ t.T @ t,
    "softmax": lambda t: tw.online_softmax(t, -math.inf, 0.0)[0],
}


@pytest.mark.parametrize("name", ACROSS_ELEMENTS)
def test_an_epilogue_that_depends_on_the_tiling_is_refused(name):
    with pytest.raises(tw.Error, match="epilogue must work element by element"):
        tw.ops.matmul(A, B, epilogue=ACROSS_ELEMENTS[name])


def test_the_refusal_names_the_line():
    def centred(t):
        return t - tw.mean(t, axis=1, keepdims=True)

    with pytest.raises(tw.Error, match=rf"py:{centred.__code__.co_firstlineno + 1}:.*reduces"):
        tw.ops.matmul(A, B, epilogue=centred)


def test_an_epilogue_may_loop_and_make_tiles_like_its_own():
    def series(t):
        total, term = tw.zeros(t.shape), t.new_ones(t.shape)
        for n in range(1, 4):
            total, term = total + term, term * t / n
        return total + tw.sum(tw.arange(4)) + t.T.T[None][0]

    expected = 1 + B + B**2 / 2 + 6 + B
    np.testing.assert_allclose(tw.ops.matmul(A, B, epilogue=series), A * expected, rtol=1e-6)


def test_an_epilogue_numbers_the_rows_and_columns_of_the_whole_result(device):
    def placed(t):
        return t + 1000 * tw.arange(t.shape[0])[:, None] + tw.arange(t.shape[1])

    a, b = (torch.ones(x, dtype=torch.float16, device=device) for x in ((300, 8), (8, 304)))
    expected = 8.0 + 1000 * torch.arange(300)[:, None] + torch.arange(304)
    assert torch.equal(tw.ops.matmul(a, b, out_dtype=tw.f32, epilogue=placed).cpu(), expected)


def test_an_experts_epilogue_cannot_number_the_sorted_rows():
    def placed(t):
        return t + tw.arange(t.shape[0])[:, None]

    with pytest.raises(tw.Error, match="epilogue must work element by element"):
        tw.ops.moe_matmul(A, B.T[None], np.zeros((len(A), 1), np.int32), epilogue=placed)


@pytest.mark.parametrize(
    "mod",
    [
        {"score_mod": lambda s, b, h, i, j: s - tw.max(s, axis=1, keepdims=True)},
        {"score_mod": lambda s, b, h, i, j: s + j / s.shape[1]},
        {"score_mod": lambda s, b, h, i, j: s + (j - j[0, 0])},
        {"score_mod": lambda s, b, h, i, j: s + tw.arange(s.shape[1])},
        {"mask_mod": lambda b, h, i, j: j <= tw.max(i)},
        {"mask_mod": lambda b, h, i, j: j > i.T},
    ],
)
def test_a_mod_that_depends_on_the_tiling_is_refused(mod):
    q = np.ones((1, 200, 1, 16), np.float32)
    with pytest.raises(tw.Error, match=f"{next(iter(mod))} must work element by element"):
        tw.ops.attention(q, q, q, **mod)


def test_a_mod_may_sum_along_an_axis_of_its_own():
    random = torch.Generator().manual_seed(0)
    (q, k, v), factors = (torch.randn(x, generator=random) for x in ((3, 1, 90, 1, 16), (90, 4)))

    def low_rank(score, b, h, i, j):
        return score + tw.sum(factors[i, :4] * factors[j[..., None], tw.arange(4)], axis=-1)

    scores = q[0, :, 0] @ k[0, :, 0].T / 4 + factors @ factors.T
    out = tw.ops.attention(q, k, v, score_mod=low_rank)
    torch.testing.assert_close(out[0, :, 0], scores.softmax(1) @ v[0, :, 0])
