"""`u32`, fp4, `mulhi`, `random`, `**` and the newer functions against NumPy, on every target."""

import ml_dtypes
import numpy as np
import pytest
import torch
from language.harness import run

import tilewright as tw

FP4 = ml_dtypes.float4_e2m1fn
SIZE, TILE = 1003, 250
OTHER_TARGETS = "interpreter", "sm_80", "gfx942", "gfx950"


@tw.kernel
def apply(inputs, outputs, *, function):
    start = tw.grid(tw.cdiv(inputs[0].shape[0], TILE)) * TILE
    results = function(*[x[start : start + TILE] for x in inputs])
    for out, result in zip(outputs, results, strict=True):
        assert result.dtype == out.dtype
        out[start : start + TILE] = result


def computed(device, function, inputs, like):
    outputs = [torch.from_numpy(np.zeros_like(x)).to(device) for x in like]
    apply([torch.from_numpy(x).to(device) for x in inputs], outputs, function=function)
    return [x.cpu().numpy() for x in outputs]


def agree(device, function, *inputs, reference=None, **tolerances):
    """The function has NumPy's spelling, so that it is its own reference."""
    with np.errstate(all="ignore"):
        expected = (reference or function)(*inputs)
    for number, (ours, theirs) in enumerate(
        zip(computed(device, function, inputs, expected), expected)
    ):
        if tolerances:
            np.testing.assert_allclose(ours, theirs, **tolerances, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(ours, theirs, f"result {number}")
        if ours.dtype.kind == "f":
            assert np.array_equal(*(np.signbit(x[~np.isnan(theirs)]) for x in (ours, theirs)))


def integers(seed, dtype=np.uint32):
    """Of every length in bits, starting with the ends of the range in an order for each seed."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    x = random.integers(limits.min, limits.max, SIZE, dtype, endpoint=True)
    x[::2] >>= random.integers(0, limits.bits, len(x[::2]), dtype)
    ends = [0, 1, limits.min, limits.max, limits.max // 2, limits.max // 2 + 1]
    x[:100] = random.choice(np.array(ends, dtype), 100)
    return x


def floats(seed, *special, least=-30, most=6):
    random = np.random.default_rng(seed)
    x = random.choice([-1, 1], SIZE) * 2 ** random.uniform(least, most, SIZE)
    x[::2] = random.uniform(-2, 2, len(x[::2]))
    x[:400] = random.choice([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, *special], 400)
    return x.astype(np.float32)


def unsigned_arithmetic(device):
    def function(a, b, signed):
        count, divisor = b % 32, np.maximum(b, 1)
        sums = a + b, a - b, a * b, -a, ~a, abs(a), a ^ b, a & 0xF0F0F0F0, 4_000_000_000 - a
        rest = a << count, a >> count, a // divisor, a % divisor, a // 10, a % 3_000_000_000
        tests = a < b, a <= b, a > b, a >= 2**31, a == b, a != 2**32 - 1, np.minimum(a, b)
        return *sums, *rest, *tests, a + signed, a < signed, a + (a > b), a**3, a**b, np.sign(a)

    agree(device, function, integers(0), integers(1), integers(2, np.int32))


def unsigned_conversions(device):
    def function(a, wide, x):
        kinds = np.int8, np.int32, np.int64, np.float32, np.float16, np.bool_
        narrow = wide.astype(np.int8).astype(np.uint32)
        return *[a.astype(each) for each in kinds], wide.astype(np.uint32), narrow

    x = floats(3, 2**31, 2**31 - 128, 2**32 - 256, 2**32, least=-2, most=34)
    agree(device, function, integers(0), integers(1, np.int64), x)
    saturated = np.clip(np.nan_to_num(x.astype(np.float64)), 0, 2**32 - 1).astype(np.uint32)
    agree(device, lambda x: [x.astype(tw.u32)], x, reference=lambda x: [saturated])


def high_halves(device):
    inputs = [
        integers(seed, x) for x in (np.uint32, np.int32, np.int64, np.int8) for seed in (4, 5)
    ]

    def reference(*xs):
        pairs = zip(xs[::2], xs[1::2])
        return [
            (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
            for a, b in pairs
        ]

    agree(device, lambda *xs: list(map(tw.mulhi, xs[::2], xs[1::2])), *inputs, reference=reference)


# Random123's known answers for Philox4x32-10: the counter, the key and the result.
KNOWN = """
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""
WORDS = np.uint32([int(x, 16) for x in KNOWN.split()]).reshape(3, 10)


def known_answers(device):
    def function(seed, low, c2, c3):
        return *tw.random(seed, (low, c2, c3), tw.u32, count=4), tw.random(seed, (low, c2, c3))

    seed, low = (WORDS[:, i : i + 2].copy().view(np.int64)[:, 0] for i in (4, 0))
    expected = *WORDS[:, 6:].T, ((WORDS[:, 6] >> 8) / 2**24).astype(np.float32)
    agree(device, function, seed, low, *WORDS[:, 2:4].T.copy(), reference=lambda *_: expected)


def rounding(device):
    x = floats(6, 0.5, -0.5, 1.5, 2.5, -3.5, 0.49999997, 2**23 - 0.5, 2**23 + 1, 3e38, most=25)
    half = np.clip(x, -3000, 3000).astype(np.float16)
    agree(device, lambda x, half: [np.round(x), np.rint(half)], x, half)


def in_f64(function):
    return lambda *xs: [y.astype(np.float32) for y in function(*(x.astype(float) for x in xs))]


def near_zero(device):
    def function(x):
        return np.log1p(x), np.expm1(np.minimum(x, 4))

    x = floats(7, -0.5, -0.99999994, 3e38, -3e38, 1e-37, most=40)
    agree(device, function, x, reference=in_f64(function), rtol=6e-7)


def powers(device):
    def function(x, y, near_one):
        return x**y, x**1.5, x**-77, (-2) ** y, 0**y, near_one ** (y * 4096)

    x, y = floats(8, 2, -2, 0.5, 1e-40, 3e38), floats(9, 2, 3, -3, 0.5, 2**24 + 2, 3e30, least=-4)
    near_one = 1 + floats(10, most=-6) / 100
    # GPUs flush the results that would be subnormal.
    agree(device, function, x, y, near_one, reference=in_f64(function), rtol=1e-6, atol=2.0**-126)


def fp4_values(device):
    steps = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7])
    ties = [
        sign * np.nextafter(steps, towards * steps) for sign in (1, -1) for towards in (0, 1, 2)
    ]
    x = floats(11, *np.concatenate(ties), least=-4, most=4)

    def reference(x):
        rounded = np.nan_to_num(x).astype(FP4).astype(np.float32)
        return rounded, np.where(x > 1, rounded, 3) + 1

    def function(x):
        rounded = x.astype(tw.f4e2m1)
        return rounded.astype(tw.f32), tw.where(x > 1, rounded, 2.9) + 1

    agree(device, function, x, reference=reference)


@tw.kernel
def pack(x, data, back):
    data[:7, :21] = tw.bitcast(x[:7, :42].astype(tw.f4e2m1), tw.u8)
    back[:7, :42] = tw.bitcast(data[:7, :21], tw.f4e2m1)


def fp4_bytes(device):
    x = np.random.default_rng(12).uniform(-7, 7, (7, 42)).astype(np.float32)
    data = torch.zeros((7, 21), dtype=torch.uint8, device=device)
    pack(torch.from_numpy(x).to(device), data, back := torch.zeros((7, 42), device=device))
    codes = x.astype(FP4).view(np.uint8)
    assert np.array_equal(data.cpu(), codes[:, ::2] | codes[:, 1::2] << 4)
    assert np.array_equal(back.cpu(), x.astype(FP4).astype(np.float32))


@tw.kernel
def summarise(x, out, start: tw.u32):
    tile, total = x[:37], start
    for i in range(x.shape[0]):
        total = total * 31 + x[i]
    with tw.wrapping():
        results = tw.max(tile), tw.min(tile), tw.sum(tile), total, x[start], tw.cdiv(start, 7)
    for i, result in enumerate(results):
        out[i] = result


def unsigned_scalars(device):
    x, start = integers(13)[101:175:2].copy(), 2**32 - 2
    out = torch.zeros(6, dtype=torch.uint32, device=device)
    summarise(torch.from_numpy(x).to(device), out, start)
    total = sum(int(each) * 31**i for i, each in enumerate([*x[::-1], start])) % 2**32
    assert out.tolist() == [x.max(), x.min(), x.sum() % 2**32, total, 0, -(-start // 7)]


CHECKS = [unsigned_arithmetic, unsigned_conversions, unsigned_scalars, high_halves, known_answers]
CHECKS += [rounding, near_zero, powers, fp4_values, fp4_bytes]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.costly("simulator")
def test_numbers(device, check):
    check(device)


@pytest.mark.parametrize("target", OTHER_TARGETS)
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.costly(*OTHER_TARGETS[1:])
def test_numbers_on_other_targets(target, check):
    with tw.simulate(target):
        check("cpu")


@pytest.mark.parametrize("target", ["sm_90a", "gfx950"])
def test_dividing_by_zeros_and_padding_spoils_nothing_else(target):
    @tw.kernel
    def divide(a, b, out):
        x, y = a[:32], b[:32]
        out[:32] = tw.where(y != 0, x // y + x % y, 5)

    a, b = np.int32([7, -7, 100, 3]), np.int32([2, 3, 0, -2])
    with tw.simulate(target, emulate=True):
        divide(a, b, out := np.zeros(4, np.int32))
    assert out.tolist() == [sum(divmod(x, y)) if y else 5 for x, y in zip(a, b)]


def test_random_takes_any_integers_as_their_bits():
    def kernel(out, zero):
        out[0] = tw.random(0, 0, tw.u32)
        out[1] = tw.random(zero - 1, (2**64 - 1, -1, zero - 1), tw.u32)
        out[2] = tw.random(0x299F31D0_A4093822, [int(x) for x in WORDS[2, :4]], tw.u32)

    actual = np.zeros(3, np.uint32)
    with tw.simulate("interpreter"):
        tw.kernel(kernel)(actual, 0)
    assert np.array_equal(actual, WORDS[:, 6])


def test_powers_of_integers_are_pytorchs():
    def kernel(x, y, out):
        out[:7, :9] = x[:7, None] ** y[:9]

    x, y = np.int32([-3, -2, -1, 0, 1, 2, 7]), np.int32([-3, -2, -1, 0, 1, 2, 5, 31, 1000])
    expected = torch.pow(torch.from_numpy(x)[:, None], torch.from_numpy(y))
    assert np.array_equal(run(kernel, x, y, np.zeros((7, 9), np.int32)), expected)


def test_pythons_round_gives_an_integer():
    def kernel(x, out):
        out[:4] = round(x[:4])

    assert run(kernel, np.float32([0.5, 1.5, -2.5, 2.6]), np.zeros(4, np.int32)).tolist() == [
        0,
        2,
        -2,
        3,
    ]
