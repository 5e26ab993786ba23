"""NumPy's and PyTorch's functions along axes. Each library gives its own expected values."""

import numpy as np
import pytest
import torch
from language.harness import build, check, floats

import tilewright as tw

X = floats(3, 1, 4)
X[1, 0, 2] = np.nan


def unpacked(x):
    first, *_, (last,) = x
    return first - last


def in_32_bits(result):
    result = np.asarray(result)
    return result.astype(np.int32) if result.dtype == np.int64 else result


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.max(x, 2) + x.min(axis=-1, keepdims=True) + np.amax(x, 2) + x[0].max(),
        lambda x: x.mean(2) + np.prod(x, axis=2) + x.sum(2),
        lambda x: x.cumsum(2) + np.cumprod(x, axis=0) + np.sort(x),
        lambda x: x.argsort(kind="stable") + x.argmax() + np.argmin(x, 0),
        lambda x: np.concatenate(
            [np.stack([x, -x], axis=1)[:, 1], np.broadcast_to(x[0], (2, 1, 4))]
        ),
        lambda x: np.take_along_axis(x, np.argsort(-x, 0), 0),
        lambda x: x.transpose(2, 0, 1) + np.transpose(x).mT + np.swapaxes(x, 0, 1).transpose(),
        lambda x: np.expand_dims(x.squeeze(), -1) + x.flatten()[:2] + np.reshape(x, (3, 4, 1)),
        lambda x: np.flip(x) + np.flip(x, 2) * 2 + np.tril(x[:, 0], -1) + np.triu(x[:, 0], k=1),
        lambda x: np.dot(x[0, 0], np.outer(x[0], x[2])) + np.dot(x[0, 0, 0], x[2, 0]),
        lambda x: np.clip(x.copy(), a_min=0, a_max=1).astype("float16"),
        unpacked,
    ],
)
def test_numpy(function):
    check(function, in_32_bits(function(X)), X, rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.amax(dim=2, keepdim=True) + x.mean(0, True) + x.max(x[0]) + torch.min(x[0]),
        lambda x: torch.cat([x, x.flip(dims=[0])], dim=1) + torch.stack([x[0]] * 3).cumsum(dim=2),
        lambda x: x.transpose(0, 2) + x.permute(2, 1, 0) + torch.transpose(x[:, 0], 0, 1)[:, None],
        lambda x: x.argsort(-1, True).squeeze(0).unsqueeze(1),
    ],
)
def test_pytorch(function):
    check(function, in_32_bits(function(torch.from_numpy(X))), X, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.max(1), "write `axis=1` for the values"),
        (lambda x: torch.min(x, dim=0), "write `axis=0` for the values"),
        (lambda x: x.transpose(0, 1), "swaps in PyTorch but not in NumPy"),
        (lambda x: x.sort(), "use tw.sort"),
        (lambda x: torch.sort(x), "use tw.sort"),
        (lambda x: np.sum(x, 1, np.float32), "convert with .astype"),
        (lambda x: np.add.outer(x, x), "`add.outer` does not take"),
    ],
)
def test_what_has_two_meanings_is_refused(function, message):
    with pytest.raises(tw.Error, match=message):
        build(lambda x: function(x[:4, :4]), floats(4, 4))
