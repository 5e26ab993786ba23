"""Scans, sorts and parts of tiles against NumPy, at drawn sizes, with ties and NaN."""

import functools
import operator
import random

import numpy as np
import pytest
import torch

import tilewright as tw

LENGTHS = 1, 2, 3, 5, 8, 12, 16, 31, 32, 48, 64, 100, 128, 257
SEEDS = [0, 1, *(pytest.param(x, marks=pytest.mark.costly) for x in range(2, 12))]


@tw.kernel
def applied(inputs, outputs, number, *, function, shapes):
    tiles = [x[tuple(map(slice, shape))] for x, shape in zip(inputs, shapes)]
    results = function(*tiles, number)
    for out, result in zip(outputs, results, strict=True):
        out[(0, *map(slice, result.shape))] = result


def check(device, function, arrays, expected, number=0):
    inputs = [torch.tensor(np.ascontiguousarray(x), device=device) for x in arrays]
    outputs = [
        torch.tensor(np.full_like(x, 77)[None], device=device) for x in map(np.asarray, expected)
    ]
    applied(inputs, outputs, number, function=function, shapes=tuple(x.shape for x in arrays))
    for place, (out, wanted) in enumerate(zip(outputs, expected)):
        np.testing.assert_array_equal(out[0].cpu().numpy(), wanted, f"result {place}")


def drawn(seed, most=4096):
    """A shape, one of its axes, and a source of numbers."""
    chance = random.Random(seed)
    while np.prod(shape := [chance.choice(LENGTHS) for _ in range(1 + (seed + 1) % 3)]) > most:
        pass
    axis = max(range(len(shape)), key=lambda k: (shape[k] > 4, chance.random()))
    return tuple(shape), axis, np.random.default_rng(seed)


def with_ties(generator, shape, dtype):
    if np.dtype(dtype).kind != "f":
        limits = np.iinfo(dtype)
        return generator.choice(
            [limits.min, limits.min // 2, 0, 2, limits.max // 3, limits.max], shape
        ).astype(dtype)
    values = [-np.inf, -2.5, -1e-6, -0.0, 0.0, 1e-6, 1, 3, np.inf, np.nan, -np.nan]
    return generator.choice(values, shape, p=[0.11] * 9 + [0.005] * 2).astype(dtype)


def then(first, second):
    """Composes x -> a * x + b, which does not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def one_by_one(a, b, axis):
    a, b = (np.moveaxis(x, axis, 0).copy() for x in (a, b))
    for k in range(1, len(a)):
        a[k], b[k] = a[k - 1] * a[k], b[k - 1] * a[k] + b[k]
    return [np.moveaxis(x, 0, axis) for x in (a, b)]


@pytest.mark.parametrize("seed", SEEDS)
def test_scans(device, seed):
    shape, axis, generator = drawn(seed)
    a = generator.choice([-1, 1], shape).astype(np.int32)
    b = generator.integers(-4, 5, shape).astype(np.float32)
    reverse = seed % 2 == 1
    flip = functools.partial(np.flip, axis=axis) if reverse else np.asarray

    def function(a, b, _):
        pair = tw.scan((a, b), then, axis, reverse)
        whole = tw.reduce((a, b), then, axis, keepdims=True)[1]
        return tw.cumsum(b, axis, reverse), tw.cumprod(a, axis), pair[1], whole

    last = np.take(one_by_one(a, b, axis)[1], [-1], axis)
    scanned = flip(one_by_one(flip(a), flip(b), axis)[1])
    sums = flip(np.cumsum(flip(b), axis))
    check(device, function, [a, b], [sums, np.cumprod(a, axis, np.int32), scanned, last])


def test_with_no_axis_all_elements_count_in_order(device):
    x = np.random.default_rng(0).integers(-9, 9, (3, 10)).astype(np.int8)

    def function(x, _):
        return tw.cumsum(x), tw.reduce(x, operator.xor), tw.argmin(x), tw.sort(x, None)

    first = np.int32(x.argmin())
    expected = x.cumsum(dtype=np.int32), np.bitwise_xor.reduce(x, None), first, np.sort(x, None)
    check(device, function, [x], expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.costly("cpu-1", "simulator-0")
def test_order(device, seed):
    shape, axis, generator = drawn(seed + 20, most=1024)
    dtype = [np.float32, np.float16, np.int64, np.uint32, np.int8][seed % 5]
    x = with_ties(generator, shape, dtype)
    k = int(generator.integers(1, min(shape[axis], 9) + 1))
    distinct = np.where(x == 0, 0, x).astype(dtype)  # top-k tells the zeros apart

    def function(x, distinct, _):
        extremes = tw.argmax(x, axis), tw.argmin(x, axis)
        return *extremes, tw.sort(x, axis), tw.argsort(x, axis), *tw.topk(distinct, k, axis)

    best = torch.tensor(distinct.astype(np.result_type(dtype, np.int8))).sort(
        dim=axis, descending=True, stable=True
    )
    values, indices = (each.narrow(axis, 0, k).numpy() for each in best)
    places = x.argmax(axis), x.argmin(axis), x.argsort(axis, kind="stable"), indices
    highest, lowest, order, indices = (each.astype(np.int32) for each in places)
    check(
        device, function, [x, distinct], [highest, lowest, np.sort(x, axis), order, values, indices]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_parts(device, seed):
    shape, axis, generator = drawn(seed + 40, most=2048)
    length, dtype = shape[axis], [np.float16, np.int32, np.bool_, np.int64][seed % 4]
    x, y = generator.integers(0, 2 if dtype is np.bool_ else 99, (2, *shape)).astype(dtype)
    indices = generator.integers(-length, length, (*shape[:axis], 7, *shape[axis + 1 :]), np.int32)
    before, step = (slice(None),) * axis, int(generator.choice([-3, -2, -1, 2, 3, 4]))
    strided = (*before, slice(int(generator.integers(length)), None, step))
    count = max(length // 3, 1)
    row = int(generator.integers(length - count + 1))

    def function(x, y, indices, row, np=tw, put=lambda x, key, value: x.at[key].set(value)):
        window = (*before, slice(row, row + count))
        return (
            np.take_along_axis(x, indices, axis),
            np.concatenate([x, y[strided], y], axis),
            np.stack([x, y], axis - x.ndim),
            x[(*before, row - length)],
            x[window],
            put(x, strided, y[strided]),
            put(x, window, y[(*before, slice(count))]),
            put(x, (*before, row), y[(*before, 0)]),
        )

    check(device, function, [x, y, indices], function(x, y, indices, row, np, put_in_a_copy), row)


def put_in_a_copy(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def test_tiles_of_indices_read_and_update_a_tile(device):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 99, (6, 5, 8), np.int32)
    i, j = generator.integers(-6, 6, 4, np.int32), generator.integers(-8, 8, (3, 4), np.int32)

    def function(x, i, j, _):
        counts = tw.zeros(8, tw.i32).at[j].add(1)
        return x[i], x[i, :, j], x[:, 2, j], counts, x[0].at[:, i].max(50), x.at[x > 9].multiply(2)

    clamped = x[0].copy()
    clamped[:, i] = np.maximum(clamped[:, i], 50)
    counts = np.bincount(j.ravel() % 8, minlength=8).astype(np.int32)
    expected = x[i], x[i, :, j], x[:, 2, j], counts, clamped, np.where(x > 9, x * 2, x)
    check(device, function, [x, i, j], expected)


def test_an_index_out_of_range_reads_zero_and_writes_nothing(device):
    x = np.arange(1, 25, dtype=np.float32).reshape(4, 6)

    def function(x, n):
        return x[n], x[:, n : n + 4], x.at[n].set(0), x.at[:, n : n + 4].set(0)

    window = np.pad(x[:, 4:], [(0, 0), (0, 2)])
    check(device, function, [x], [0 * x[0], window, x, x * (np.arange(6) < 4)], 4)


@tw.kernel
def stepping(x, out, first):
    out[0, :16, :8] = x[first : first + 32 : 2, 1:17:2]
    out[1, :16, :8] = x[first + 15 : first - 1 : -1, 23::-3]
    out[2, :16, 7::-1] = x[:16, 15::-2]
    out[3, :16:5, :8:4] = x[:4, :2]


def test_slices_of_arrays_take_steps(device):
    x, out = (
        np.arange(40 * 24, dtype=np.float32).reshape(40, 24),
        torch.zeros(4, 16, 8, device=device),
    )
    stepping(torch.tensor(x, device=device), out, 3)
    expected = np.zeros((4, 16, 8), np.float32)
    expected[:3] = x[3:35:2, 1:17:2], x[18:2:-1, 23::-3], x[:16, 1:16:2]
    expected[3, ::5, ::4] = x[:4, :2]
    np.testing.assert_array_equal(out.cpu(), expected)


def test_a_dot_is_scanned_in_its_own_layout(device):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 64)).astype(np.float16)
    product = a.astype(np.float32) @ b.astype(np.float32)

    def function(a, b, _):
        return tw.cumsum(a @ b, 1), tw.cumsum(a @ b, 0, reverse=True)

    check(device, function, [a, b], [product.cumsum(1), product[::-1].cumsum(0)[::-1]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: tw.scan(x > 0, operator.add),
            "a combiner must give what it takes, here boolean",
        ),
        (
            lambda x: tw.scan(x, lambda a, b: a + tw.sum(b)),
            "a combiner must work element by element",
        ),
        (lambda x: tw.scan((x, x), lambda a, b: a[0]), "a combiner must give what it takes"),
        (lambda x: tw.topk(x, 9), "k is 9, but must be from 1 to 8"),
        (lambda x: tw.concatenate([x, x[:2]], 1), "differ only in axis 1: .4, 8., .2, 8."),
        (lambda x: tw.stack([x, x[0]]), "needs equal shapes"),
        (lambda x: tw.take_along_axis(x, tw.arange(4)), "as many axes in its indices"),
        (lambda x: x[::0], "step cannot be 0"),
        (lambda x: (x > 0).at[0].set(2.5), "would lose information"),
    ],
)
def test_mistakes_are_named(function, message):
    x = np.zeros((4, 8), np.float32)
    with pytest.raises(tw.Error, match=message):
        applied([x], [x], 0, function=lambda x, _: [function(x)], shapes=((4, 8),))
