"""Specialising on arguments, and checking them against parameters."""

import struct

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import specialise
from tilewright.runtime.arguments import Signature, described
from tilewright.runtime.arrays import describe
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.signature import Code, Parameter


def zeros(*shape):
    return np.zeros(shape, np.float32)


def parameter(array):
    return specialise.parameter_for("x", describe(array), None, True)


@pytest.mark.parametrize(
    "array, strides, aligned",
    [
        (zeros(3, 8), (None, 1), True),
        (zeros(3, 8).T, (1, None), True),
        (zeros(1, 8).T, (1, None), True),
        (zeros(3, 1), (None, 1), False),
        (zeros(3, 7), (None, 1), False),
        (zeros(3, 9)[:, :8], (None, 1), False),
        (zeros(3, 9)[:1, :8], (None, 1), True),
        (zeros(3, 12)[:, 1:9], (None, 1), False),
        (zeros(3, 8)[::-1], (None, 1), False),
        (zeros(3, 8)[:, ::2], (None, None), False),
        (np.broadcast_to(zeros(8), (3, 8)), (None, 1), False),
        (zeros(0, 8), (None, 1), False),
    ],
)
def test_one_unit_stride_is_static_and_no_size_is(array, strides, aligned):
    assert parameter(array) == Parameter("x", "f32", (None, None), strides, aligned)


def test_lengths_of_one_specialise_like_longer_ones():
    found = {parameter(zeros(b, 2, s, 8).transpose(0, 2, 1, 3)) for b in (1, 3) for s in (1, 5)}
    assert len(found) == 1


def test_a_stride_too_long_for_a_tensor_map_is_not_aligned():
    far = describe(zeros(2, 8)).with_axes((2, 8), (2**38, 1))
    assert not parameter(far).aligned


@pytest.mark.parametrize(
    "value, element",
    [(1, "i32"), (True, "i1"), (1.0, "f32"), (np.sqrt(2), "f32"), (np.int64(1), "i64")],
)
def test_numbers_have_a_type(value, element):
    assert specialise.parameter_for("n", value, None, True) == Parameter("n", element)


def test_only_overlaps_with_a_written_view_make_aliases():
    a, b = zeros(8), zeros(8)
    values = [describe(x) for x in (a, a, b[:3], b[2:6], b[5:], b[3:3])]
    views = [Parameter(str(i), "f32", (None,), (1,), written=i == 3) for i in range(6)]
    pairs = specialise.overlaps(specialise.hazards(views), values)
    assert [p.alias for p in specialise.with_aliases(views, pairs)] == [None, None, 2, 2, 2, None]


@pytest.mark.parametrize(
    "element, value, low_bytes",
    [
        ("i1", True, b"\x01"),
        ("i64", -(2**63), struct.pack("q", -(2**63))),
        ("f16", 1.5, struct.pack("e", 1.5)),
        ("bf16", -2, b"\x00\xc0"),
        ("f32", float("-inf"), struct.pack("f", float("-inf"))),
    ],
)
def test_a_scalar_fills_the_low_bytes_of_a_word(element, value, low_bytes):
    signature = Signature([Parameter("n", element)])
    assert signature.pack(signature.accept(described(["n"], [value]))) == low_bytes.ljust(8, b"\0")


CHECKED = Artifact(
    "k",
    "cpu",
    (
        Parameter("x", "f32", (None, 8), (None, 1), aligned=True),
        Parameter("y", "f32", (None,), (None,), written=True),
        Parameter("n", "i32"),
        Parameter("s", "f32"),
    ),
    Code("k", b""),
    "",
)
SHARED = zeros(2, 8)
GOOD = {"x": SHARED, "y": zeros(4), "n": 1, "s": 1.0}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"z": 1}, "'z' is not one of them"),
        ({"x": 1.0}, "'x' takes an array, not a number"),
        ({"n": zeros(1)}, "'n' takes a number, not an array"),
        ({"n": None}, "'n' is a NoneType"),
        ({"n": 1.5}, "'n' takes an integer"),
        ({"n": 2**31}, "2147483648, which does not fit in i32"),
        ({"s": 1e39}, "does not fit in f32"),
        ({"s": 10**5000}, "does not fit in f32"),
        ({"s": np.complex64(1)}, "'s' has type complex64"),
        ({"x": np.zeros((2, 8), np.float16)}, "'x' holds f16, but the kernel takes f32"),
        ({"x": zeros(8)}, r"shape \(8,\), but the kernel takes \(\?, 8\)"),
        ({"x": zeros(2, 4)}, r"shape \(2, 4\), but the kernel takes \(\?, 8\)"),
        ({"x": zeros(8, 2).T}, r"strides \(1, 2\), but the kernel takes \(\?, 1\)"),
        ({"x": zeros(2, 12)[:, 1:9]}, "aligned.*starts 4 bytes past"),
        ({"x": zeros(2, 9)[:, :8]}, "aligned.*axis 0 has a stride of 36 bytes"),
        ({"x": zeros(0, 8)}, "aligned.*empty"),
        ({"y": np.broadcast_to(zeros(4), (4,))}, "'y' is read-only"),
        ({"y": describe(zeros(1)).with_axes((4,), (0,))}, "'y' .* overlaps itself"),
        ({"y": SHARED[1, :3]}, "'y' is written and overlaps 'x' over 12 bytes"),
    ],
)
def test_a_bad_argument_is_refused_before_launch(change, message):
    with pytest.raises(tw.Error, match=message):
        CHECKED(**GOOD | change)


def test_a_bad_count_is_refused():
    with pytest.raises(tw.Error, match="missing: n, s"):
        CHECKED(GOOD["x"], GOOD["y"])
    with pytest.raises(tw.Error, match=r"takes 4 run-time arguments \(x, y, n, s\), but got 5"):
        CHECKED(*GOOD.values(), 1)
    with pytest.raises(tw.Error, match="'x' was given twice"):
        CHECKED(GOOD["x"], **GOOD)
