"""Triton's kernels are tested on real chips, so the emulator must give NumPy's answers for them."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
from support import triton_kernels as kernels
from support.emulations import ptx_launches
from support.triton_kernels import Tiled, launch, peers

from tilewright.errors import SimulationError

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E8M0 = ml_dtypes.float8_e8m0fnu
SMALL_FLOATS = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": E4M3, "e5m2": E5M2}
CHIPS = [80, 90, 100]
PRODUCTS = {80: "mma.sync", 90: "wgmma", 100: "tcgen05.mma", 120: "mma.sync"}


def normal(seed, *shape, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def whole(seed, *shape, dtype=np.int32, most=4):
    """Numbers whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-most, most, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@functools.cache
def checked_matmul(chip):
    (m, n, k), tile = (100, 48, 176), {"BM": 64, "BN": 64, "BK": 32}
    a, b, out = normal(0, m, k), normal(1, k, n), np.full((m, n), np.nan, BF16)
    values = a, b, out, m, n, k, k, n, n
    with ptx_launches() as launches:
        launch(peers.matmul, chip, 2, *values, stages=3, EVEN=False, TRANSPOSED=False, **tile)
    np.testing.assert_allclose(out.astype(np.float64), product(a, b), rtol=2**-8, atol=1e-4)
    return launches[0]


@pytest.mark.parametrize("chip", CHIPS)
def test_matmul(chip):
    assert checked_matmul(chip).lines(PRODUCTS[chip]) and checked_matmul(chip).lines("cp.async.cg")


@pytest.mark.costly("100")
@pytest.mark.parametrize("chip", CHIPS)
def test_attention(chip):
    q, k, v = normal(0, 50, 2, 64), normal(1, 139, 2, 64), normal(2, 139, 2, 64)
    out = np.full_like(q, np.nan)
    values = q, k, v, out, 0.125, 50, 139, 128, 64
    text = launch(peers.attention, chip, (1, 2), *values, BM=64, BN=32, EVEN=False, D=64)
    assert PRODUCTS[chip] in text

    q, k, v, out = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v, out))
    weights = np.exp(0.125 * q @ k.swapaxes(1, 2))
    weights /= weights.sum(2, keepdims=True)
    # The weights and the result are each rounded to bf16 once.
    bound = 2**-8 * (weights @ np.abs(v) + np.abs(weights @ v))
    assert (np.abs(out - weights @ v) <= bound).all()


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("mbarrier.try_wait", "race"),
        ("tcgen05.commit", "deadlock"),
        ("tcgen05.wait::st", "missing wait: this tensor"),
        ("tcgen05.wait::ld", "missing wait: this tensor"),
        ("tcgen05.dealloc", "not freed"),
    ],
)
def test_removing_synchronisation_of_tensor_memory_is_reported(removed, message):
    matmul = checked_matmul(100)
    with pytest.raises(SimulationError, match=message):
        matmul.run_without(matmul.lines(removed))


TILED = {
    "swizzle_128": (90, BF16, np.float32, (64, 128, 64), {}),
    "swizzle_64_transposed": (90, np.float16, np.float16, (64, 32, 32), {"TRANSPOSED": 1}),
    "more_swizzle_32": (90, BF16, np.float32, (64, 16, 16), {"ADDS": True}),
    "int8": (90, np.int8, np.int32, (64, 32, 64), {"TRANSPOSED": 2}),
    "more_fp8": (90, E4M3, np.float32, (64, 32, 128), {"TRANSPOSED": 2}),
    "more_tf32": (90, np.float32, np.float32, (64, 32, 32), {"TRANSPOSED": 2}),
    "more_transposed": (90, BF16, np.float32, (128, 64, 32), {"TRANSPOSED": 3}),
    "more_roles": (90, BF16, np.float32, (64, 128, 64), {"ROLES": True}),
    "more_sm_120": (120, BF16, np.float32, (64, 64, 64), {}),
    "more_sm_100_roles": (100, BF16, np.float32, (128, 128, 64), {"ROLES": True}),
    "more_sm_100_transposed": (100, np.float16, np.float32, (64, 32, 32), {"TRANSPOSED": 1}),
    "more_sm_100_fp8": (100, E5M2, np.float32, (128, 64, 128), {"TRANSPOSED": 1}),
    "more_sm_100_int8": (100, np.int8, np.int32, (128, 32, 64), {"TRANSPOSED": 2}),
    "more_sm_100_tf32": (100, np.float32, np.float32, (128, 32, 32), {"TRANSPOSED": 2}),
}


@pytest.mark.costly("more")
@pytest.mark.parametrize("case", TILED)
def test_matmul_by_tma(case):
    chip, dtype, result, (bm, bn, bk), flags = TILED[case]
    m, n, k = bm + 16, bn + 16, 4 * bk + 16
    flags = {"TRANSPOSED": 0, "ROLES": False, "ADDS": False} | flags
    a, b, out = whole(0, m, k, dtype=dtype), whole(1, k, n, dtype=dtype), np.ones((m, n), result)
    left = Tiled(a.T.copy(), (bk, bm)) if flags["TRANSPOSED"] % 2 else Tiled(a, (bm, bk))
    right = Tiled(b.T.copy(), (bn, bk)) if flags["TRANSPOSED"] // 2 else Tiled(b, (bk, bn))
    values = left, right, Tiled(out, (bm, bn)), k
    text = launch(kernels.tiled_matmul, chip, (2, 2), *values, stages=3, **flags)
    assert PRODUCTS[chip] in text and ("setmaxnreg" in text) == flags["ROLES"]
    np.testing.assert_array_equal(out, product(a, b) + flags["ADDS"])


@pytest.mark.costly("float")
@pytest.mark.parametrize(
    ("chip", "dtype", "result"),
    [
        (80, "int8", "int32"),
        (80, "float32", "float32"),
        (80, "float16", "float16"),
        (89, "float8_e5m2", "float32"),
        (90, "float16", "float16"),
    ],
)
def test_products_of_other_types(chip, dtype, result):
    a, b = whole(0, 2, 64, 64, dtype=dtype)
    out = np.zeros((64, 64), result)
    assert "mma" in launch(kernels.one_product, chip, 1, a, b, out, N=64)
    np.testing.assert_array_equal(out, product(a, b))


@pytest.mark.costly("e4m3", "mxfp4-120", "nvfp4-100")
@pytest.mark.parametrize("chip", [100, 120])
@pytest.mark.parametrize(
    ("formats", "block"),
    [
        (("e2m1", "e2m1"), 32),
        (("e2m1", "e2m1"), 16),
        (("e4m3", "e5m2"), 32),
        (("e4m3", "e2m1"), 32),
    ],
    ids=["mxfp4", "nvfp4", "e4m3_e5m2", "e4m3_e2m1"],
)
def test_scaled_products(chip, formats, block):
    values, numbers = [], []
    for seed, name in enumerate(formats):
        elements = whole(seed, 128, 256, dtype=np.float32).astype(SMALL_FLOATS[name])
        scales = (2.0 ** whole(seed, 128, 256 // block, most=2)).astype(
            E4M3 if block == 16 else E8M0
        )
        codes = elements.view(np.uint8)
        values += [codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes]
        values += [scales if block == 16 else scales.view(np.uint8)]
        numbers += [elements.astype(np.float64) * scales.astype(np.float64).repeat(block, 1)]
    out = np.zeros((128, 128), np.float32)
    constants = {"A": formats[0], "B": formats[1], "BLOCK": block}
    text = launch(kernels.scaled_product, chip, 1, *values, out, **constants)
    assert (
        "cvt.rn.bf16x2.e2m1x2" if (chip, *formats) == (120, "e4m3", "e2m1") else "block_scale"
    ) in text
    np.testing.assert_array_equal(out, numbers[0] @ numbers[1].T)


@pytest.mark.costly
def test_scales_that_go_from_shared_to_tensor_memory():
    (a, b), out = whole(0, 2, 128, 256, dtype=E4M3), np.zeros((128, 128), np.float32)
    codes = (127 + whole(1, 2, 128, 8, most=2)).astype(np.uint8)
    chunks = codes.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(2, 1, 1, 2, 2, 256)
    tiles = [Tiled(x, (128, 128)) for x in (a, b, out)]
    scales = [Tiled(x, (1, 1, 1, 2, 256)) for x in chunks]
    assert "tcgen05.cp" in launch(kernels.tiled_scaled_product, 100, 1, *tiles, *scales, 2)
    left, right = np.float64([a, b]) * codes.view(E8M0).astype(np.float64).repeat(32, 2)
    np.testing.assert_array_equal(out, left @ right.T)


@pytest.mark.costly("True")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_pair_of_blocks(transposed):
    a, b = whole(0, 256, 192, dtype=BF16), whole(1, 192, 128, dtype=BF16)
    out = np.zeros((256, 128), np.float32)
    right = Tiled(b.T.copy(), (128, 64), 0) if transposed else Tiled(b, (64, 128), 1)
    values = Tiled(a, (256, 64), 0), right, out, 3, 0, 0
    with ptx_launches() as launches:
        launch(kernels.paired_matmul, 100, 2, *values, cluster=2, TRANSPOSED=transposed, FP4=False)
    assert launches[0].lines("mma.cta_group::2")
    np.testing.assert_array_equal(out, product(a, b))
    with pytest.raises(SimulationError, match="tensor"):  # the columns are freed too soon
        launches[0].run_without(launches[0].lines("barrier.cluster")[-2:])


@pytest.mark.costly
def test_scales_in_a_pair_of_blocks():
    elements = whole(0, 384, 256, dtype=np.float32).astype(SMALL_FLOATS["e2m1"])
    scales, codes = (whole(1, 384, 16) + 5).astype(E4M3), elements.view(np.uint8)
    data, out = codes[:, ::2] | codes[:, 1::2] << 4, np.zeros((256, 128), np.float32)
    tiles = (Tiled(x, x.shape, 0) for x in (data[:256], data[256:]))
    values = *tiles, out, 1, scales[:256], scales[256:]
    text = launch(kernels.paired_matmul, 100, 2, *values, cluster=2, TRANSPOSED=True, FP4=True)
    assert "cta_group::2.kind::mxf4nvf4" in text
    numbers = elements.astype(np.float64) * scales.astype(np.float64).repeat(16, 1)
    np.testing.assert_array_equal(out, numbers[:256] @ numbers[256:].T)


def test_scans_sorts_and_gathers():
    x, picks, out = whole(0, 256, most=1000), whole(1, 256, most=128) + 128, whole(2, 5, 256)
    launch(kernels.across_lanes, 80, 1, x, picks, out, N=256)
    summary = np.full(256, x.argmax() + x.min() + np.bitwise_xor.reduce(x))
    expected = x.cumsum(), np.sort(x), x[picks], np.bincount(picks, minlength=256), summary
    np.testing.assert_array_equal(out, expected)


@pytest.mark.costly("int8", "int64", "uint32")
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_integer_functions(dtype):
    x, y = whole(0, 2, 128, dtype=dtype, most=np.iinfo(dtype).max)
    y, out = y >> np.arange(128).astype(dtype) % (8 * y.itemsize) | 1, np.zeros((13, 128), dtype)
    launch(kernels.integer_functions, 90, 1, x, y, out, N=128)
    expected = (
        x * y + x, (x - np.fmod(x, y)) // y, np.fmod(x, y), (x - np.fmod(x, 7)) // 7,
        np.fmod(x, 10), x >> (y & 7), x << (y & 7), (x >> 3) & 15, abs(x), np.maximum(x, y),
        np.where(x < y, ~x, x ^ y), x.astype(np.int8), x.astype(np.uint16),
    )  # fmt: skip
    np.testing.assert_array_equal(out, [row.astype(dtype) for row in expected])


@pytest.mark.costly
def test_float_functions():
    (x, y), out = 3 * normal(0, 2, 128, dtype=np.float32), np.zeros((12, 128), np.float32)
    launch(kernels.float_functions, 90, 1, x, y, out, N=128)
    expected = (
        np.exp(x), np.log(abs(x)), 1 / (1 + np.exp(-x)), np.vectorize(math.erf)(x),
        np.sqrt(abs(x)), x / y, np.floor(x), np.trunc(x), x.astype(np.float16),
        (x.view("u4") & 0xFFFF0000).view("f4"), x.astype(BF16) * y.astype(BF16), np.minimum(x, y),
    )  # fmt: skip
    np.testing.assert_allclose(out, [row.astype(np.float32) for row in expected], rtol=2e-6)


@pytest.mark.costly("80", "rows")
@pytest.mark.parametrize(
    ("chip", "kind", "dtype"),
    [
        (90, "add", "bfloat16"),
        (90, "max", "float32"),
        (90, "rows", "float16"),
        (90, "rows", "float32"),
        (80, "add", "bfloat16"),
        (80, "add", "float16"),
        (80, "max", "int64"),
    ],
)
def test_atomics(chip, kind, dtype):
    values, places = whole(0, 1024, dtype=dtype), whole(1, 1024, most=20) + 20
    out, expected = np.zeros(512, dtype), np.zeros(512)
    launch(kernels.scatter, chip, 2, values, places, out, N=512, KIND=kind)
    places = np.arange(1024) % 512 if kind == "rows" else places
    (np.maximum if kind == "max" else np.add).at(expected, places, values.astype(np.float64))
    np.testing.assert_array_equal(out.astype(np.float64), expected)


def test_a_lock_orders_blocks_unless_it_is_relaxed():
    values, lock, out = whole(0, 3, 128), np.zeros(1, np.int32), np.zeros(128, np.int32)
    launch(kernels.locked_sum, 90, 3, values, lock, out, N=128, SEMANTICS="acq_rel")
    np.testing.assert_array_equal(out, values.sum(0))
    with pytest.raises(SimulationError, match="global-memory race"):
        launch(kernels.locked_sum, 90, 3, values, lock, out, N=128, SEMANTICS="relaxed")
