"""fp8, bytes and MX formats: the IR that they build, and the mistakes that are refused."""

import ml_dtypes
import numpy as np
import pytest
from language.harness import build, empty, ops_named, run

import tilewright as tw
from tilewright.dialect import attributes
from tilewright.errors import CompileError

BYTES = empty(64, 64, dtype=np.uint8)


def test_ops_on_bytes_see_their_loads():
    def kernel(x):
        for _ in range(2):
            with tw.schedule(stage=1, wait=(1, 2)):
                a, b, scales = x[:8, :16], x[:32, :16].T[:8], x[:8, :1]
                tw.scaled_dot(
                    a, b, a_scales=scales, b_scales=scales, a_format="mxfp4", b_format="mxfp8_e5m2"
                )

    def history(value):
        op = value.owner
        return [op.name] if op.name == "tile.load" else [*history(op.operands[0]), op.name]

    module = build(kernel, BYTES)
    [product] = ops_named(module, "tile.scaled_dot")
    assert history(product.operands[0]) == ["tile.load"]
    assert history(product.operands[1]) == ["tile.load", "tile.transpose", "tile.slice"]
    assert attributes.get(product, attributes.WAIT) == (1, 2)


@pytest.mark.parametrize(
    "function, dtype",
    [
        (lambda t: t + t, tw.f32),
        (lambda t: -t, tw.f32),
        (lambda t: t // 2, tw.f32),
        (lambda t: t * t.astype(tw.bf16), tw.f32),
        (lambda t: t < 1, tw.boolean),
        (lambda t: t.astype(tw.i8).astype(tw.f8e4m3fnuz), tw.f8e4m3fnuz),
        (lambda t: tw.where(t, t.T, 0), tw.f8e5m2),
        (tw.abs, tw.f32),
        (tw.exp, tw.f32),
        (tw.max, tw.f32),
    ],
)
def test_arithmetic_on_fp8_gives_f32(function, dtype):
    def kernel(x):
        assert function(x[:4, :4]).dtype == dtype

    build(kernel, empty(4, 4, dtype=ml_dtypes.float8_e5m2))


def test_constants_saturate_but_elements_do_not():
    def kernel(x, out):
        out[0], out[1], out[2], out[3] = x[:2][1], float("-inf"), 1e9, float("nan")

    x = np.array([0, np.inf], ml_dtypes.float8_e5m2)
    out = run(kernel, x, empty(4, dtype=x.dtype))
    np.testing.assert_array_equal(out.astype(np.float32), [np.inf, -57344, 57344, np.nan])


def fp8(dtype):
    return tw.zeros((32, 32), dtype)


def times_mxfp4(a, x, **more):
    return tw.scaled_dot(a, x[:8, :16], b_scales=x[:8, :1], b_format="mxfp4", **more)


@pytest.mark.parametrize(
    "expression, text",
    [
        (lambda x: fp8(tw.f8e4m3) @ fp8(tw.f8e5m2fnuz), "f8e4m3 is OCP and f8e5m2fnuz is FNUZ"),
        (lambda x: tw.dequantize(x[:8, :16], x[:8, :1], "fp4"), "'fp4' is not an MX format"),
        (lambda x: tw.dequantize(x[:8, :20], x[:8, :1], "mxfp4"), "multiple of 32.*hold 40 values"),
        (lambda x: tw.dequantize(x[:8, :32], x[:8, :1], "mxfp4"), r"\(8, 1\), but.*need \(8, 2\)"),
        (lambda x: tw.dequantize(x[0, :16], x[0, :1], "mxfp4"), "must have two axes"),
        (lambda x: tw.dequantize(x[:8, :16], x[:8, :1] / 2, "mxfp4"), "`scales` must hold bytes"),
        (lambda x: tw.dequantize(x[:8, :16], x[:8, :1], "mxfp4", tw.i32), "gives floats, not i32"),
        (
            lambda x: tw.dequantize(fp8(tw.f8e4m3fnuz), x[:32, :1], "mxfp8_e4m3"),
            r"holds f8e4m3fnuz \(FNUZ\), but the elements of mxfp8_e4m3",
        ),
        (lambda x: tw.scaled_dot(x[:8, :16], x[:8, :16]), "needs `a_format`, `b_format` or both"),
        (lambda x: times_mxfp4(x[:8, :16], x, a_format="mxfp4"), "`a_scales` is missing"),
        (lambda x: times_mxfp4(x[:8, :16], x, a_scales=x[:8, :1]), "without `a_format`"),
        (lambda x: times_mxfp4(fp8(tw.f8e4m3), x), "`a` must be a matrix of f16 or bf16"),
        (lambda x: times_mxfp4(tw.zeros((4, 64), tw.f16), x), r"not \(4, 64\) by \(8, 32\)"),
        (lambda x: tw.bitcast(x[:8, :3], tw.i64), "a whole number of i64"),
        (lambda x: tw.bitcast(x[:8, :8] > 0, tw.i8), "booleans"),
        (lambda x: tw.full(4, 256, tw.u8), "256 does not fit in u8"),
    ],
)
def test_mistakes(expression, text):
    def kernel(x):
        expression(x)

    with pytest.raises(CompileError, match=text):
        build(kernel, BYTES)
