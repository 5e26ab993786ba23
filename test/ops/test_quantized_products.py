"""Biases, epilogues, block-scaled fp8, int4 and NVFP4, and the gradients of those products."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import FLOOR, assert_accurate, errors, normal

import tilewright as tw
from tilewright import ops

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def costly(*values):
    return pytest.param(*values, marks=pytest.mark.costly)


def integers(limit, *shape, seed=0):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def codes_of(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2).long().cpu()


def values_of(x):
    """In f64, by the formats' definitions."""
    if isinstance(x, torch.Tensor):
        return x.double().cpu()
    codes = codes_of(x.data)
    if isinstance(x, ops.Int4Tensor):
        group = codes.shape[-1] // x.scales.shape[-2]
        scales, zeros = (values_of(y).mT.repeat_interleave(group, -1) for y in (x.scales, x.zeros))
        return (codes - zeros) * scales
    if x.format == "mxfp4":
        return FP4[codes] * 2 ** (values_of(x.scales) - 127).repeat_interleave(32, -1)
    scales = values_of(x.scales.view(FP8)).repeat_interleave(16, -1)
    return FP4[codes] * scales * float(x.tensor_scale)


def random_operand(kind, *shape, device, dtype=BF16, seed=0):
    """`kind` is a float type, a format, or the length of an int4 group."""
    if isinstance(kind, torch.dtype):
        return normal(*shape, dtype=kind, device=device, seed=seed)
    *leading, n, k = shape
    data = integers(256, *leading, n, k // 2, seed=seed).to(device, torch.uint8)
    if kind == "mxfp4":
        scales = 123 + integers(4, *leading, n, k // 32)
        return ops.MXTensor(data, scales.to(device, torch.uint8), kind)
    if kind == "nvfp4":
        scales = integers(80, *leading, n, k // 16).to(device, torch.uint8).view(FP8)
        return ops.MXTensor(data, scales, kind, torch.tensor(0.3, device=device) if seed else 0.3)
    scales = normal(*leading, k // kind, n, dtype=dtype, device=device) / 8
    return ops.Int4Tensor(data, scales, integers(16, *scales.shape).to(device, dtype))


def check(result, function, *operands, working=BF16):
    """`function` of f64 values, against itself on values that were rounded to the working type."""
    exact = [values_of(x) for x in operands]
    plain = function(*(x.to(working).float() for x in exact)).to(result.dtype)
    assert_accurate(result.cpu(), function(*exact), plain)


def squashed(x):
    return x * (x > 0) + 1


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((70, 40), (40, 136), (136,)),
        costly((8, 4104), (4104, 72), (72,)),
        costly((2, 70, 40), (40, 136), (2, 1, 136)),
        costly((70, 40), (40, 136), (70, 136)),
        costly((70, 40), (40, 136), (70, 1)),
        costly((70, 0), (0, 136), ()),
    ],
)
def test_a_bias_comes_before_the_epilogue(device, a, b, bias):
    a, b, bias = (normal(*shape, dtype=BF16, device=device) for shape in (a, b, bias))
    result = ops.matmul(a, b, bias=bias, epilogue=squashed)
    check(result, lambda a, b, bias: squashed(a @ b + bias), a, b, bias)


@pytest.mark.parametrize(
    ("left", "right", "m", "k"),
    [
        (BF16, 128, 5, 384),
        (F16, "nvfp4", 70, 208),
        costly(BF16, 32, 150, 160),
        costly(F16, 256, 40, 512),
        costly(BF16, 200, 300, 200),
        costly(F32, 64, 20, 192),
        costly(BF16, 128, 3, 4224),
        costly("nvfp4", "nvfp4", 130, 272),
        costly(64, BF16, 130, 128),
        costly(200, 200, 5, 200),
        costly("mxfp4", 64, 30, 192),
        costly(BF16, "mxfp4", 3, 4128),
    ],
)
def test_four_bit_operands(device, left, right, m, k):
    a, b = (
        random_operand(left, m, k, device=device),
        random_operand(right, 136, k, device=device, seed=1),
    )
    bias, working = normal(136, dtype=BF16, device=device), left if left in (F16, F32) else BF16
    result = ops.scaled_matmul(a, b, bias=bias, epilogue=squashed)
    assert result.dtype == working
    check(result, lambda a, b, bias: squashed(a @ b.T + bias), a, b, bias, working=working)


@pytest.mark.parametrize("dtype", [BF16, costly(F16)])
def test_int4_zeros_may_be_any_number(device, dtype):
    a = random_operand(dtype, 5, 384, device=device)
    b = random_operand(128, 136, 384, device=device, dtype=dtype)
    sizes = 10.0 ** integers(4, 136).to(device, dtype) / 20
    b.zeros.copy_(normal(3, 136, dtype=dtype, device=device) * sizes)
    result = ops.scaled_matmul(a, b, bias=b.scales[0], epilogue=squashed)
    check(result, lambda a, b, bias: squashed(a @ b.T + bias), a, b, b.scales[0], working=dtype)


def test_int4_rows_of_one_group_add_nothing_past_their_end(hardware):
    a, b = (random_operand(40, n, 40, device=hardware, seed=n) for n in (5, 7))
    check(ops.scaled_matmul(a, b), lambda a, b: a @ b.T, a, b)


@pytest.mark.parametrize("group", [32, costly(1024)])
@pytest.mark.costly("simulator")
def test_int4_rounds_to_the_nearest_step(device, group):
    x = normal(2, 9, 2048, dtype=F16, device=device)
    x[0, 0], x[0, 1], x[0, 2, 5] = 0, x[0, 1].abs(), torch.inf
    rounded = ops.quantize_int4(x, group)
    groups = values_of(x).unflatten(-1, (-1, group))
    steps = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / 15
    values, finite = values_of(rounded).unflatten(-1, (-1, group)), steps.isfinite()
    assert ((values - groups).abs().amax(-1) <= 0.51 * steps)[finite].all()
    assert values[~finite].isnan().all()
    torch.testing.assert_close(
        rounded.dequantize().cpu(), values.flatten(-2).float(), equal_nan=True
    )


@pytest.mark.costly("simulator")
def test_nvfp4_rounds_as_its_definition_says(device):
    x = normal(3, 20, 272, dtype=F32, device=device).transpose(0, 1)
    x[0, 0, :16], x[1, 1, 20] = 0, torch.nan
    rounded = ops.quantize_mx(x, "nvfp4")
    outer = values_of(x).nan_to_num().abs().max().item() / (6 * 448)
    blocks = values_of(x).unflatten(-1, (-1, 16)) / outer
    scales = values_of((blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=448).to(FP8))
    codes = (blocks / scales).nan_to_num().numpy().astype(ml_dtypes.float4_e2m1fn)
    expected = (torch.from_numpy(codes.astype(np.float64)) * scales * outer).flatten(-2)
    for found in values_of(rounded), rounded.dequantize().cpu():
        torch.testing.assert_close(found.float(), expected.float(), equal_nan=True)


@pytest.mark.costly("simulator")
@pytest.mark.parametrize("outer", [1.0, 1.7, 41 * 2.0**-90])
def test_nvfp4_rounds_exactly_at_ties_and_beside_them(device, outer):
    units = np.arange(1, 127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x = np.float32(units[:, None] * np.r_[ties, -ties] * outer)
    x = np.stack([x, np.nextafter(x, 0), np.nextafter(x, 2 * x)])
    rounded = ops.quantize_mx(torch.from_numpy(x).to(device), "nvfp4")
    outer = x.max() / np.float32(6 * 448)
    assert rounded.tensor_scale.item() == outer
    sizes = np.abs(x)[..., None] / (units[:, None, None] * np.float64(outer))
    codes = np.where(np.arange(7) % 2, sizes >= ties[:7], sizes > ties[:7]).sum(-1) + 8 * (x < 0)
    assert (rounded.scales.cpu().numpy() == np.arange(1, 127)[:, None]).all()
    assert (rounded.data.cpu().numpy() == codes[..., ::2] + 16 * codes[..., 1::2]).all()


@pytest.mark.costly("simulator", "mxfp4")
@pytest.mark.parametrize("first", ["nvfp4", "mxfp4"])
def test_a_scaled_dot_takes_nvfp4(device, first):
    @tw.kernel
    def product(a, a_scales, b, b_scales, out):
        scales = {"a_scales": a_scales[:128, :BLOCKS], "b_scales": b_scales[:128, :8]}
        left, right = a[:128, :64], b[:128, :64]
        out[:128, :128] = tw.scaled_dot(left, right, **scales, a_format=first, b_format="nvfp4")

    BLOCKS, out = 8 if first == "nvfp4" else 4, torch.zeros(100, 120, device=device)
    a, b = (random_operand(x, n, 96, device=device) for x, n in ((first, 100), ("nvfp4", 120)))
    product(a.data, a.scales, b.data, b.scales, out)
    outer = math.prod(x.tensor_scale or 1 for x in (a, b))
    check(out, lambda x, y: x @ y.T / outer, a, b, working=F32)


@pytest.mark.parametrize("format", ["gptq", "gptq_v2", "awq"])
def test_checkpoints(hardware, format):
    def words(x, order=range(8)):
        """Along the last axis."""
        packed = (x.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1)
        return packed.to(hardware, torch.int32)

    codes, zeros, scales = integers(16, 192, 72), integers(16, 6, 72), normal(6, 72, dtype=F16)
    if format == "awq":
        arrays = [words(x, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros)]
    else:
        arrays = words(codes.T).T, words(zeros - int(format == "gptq") & 15)
    given = arrays[0], scales.to(hardware), arrays[1], format
    expected = (codes - zeros.repeat_interleave(32, 0)) * scales.double().repeat_interleave(32, 0)
    order = torch.arange(192, device=hardware) // 32
    assert torch.equal(values_of(ops.Int4Tensor.from_checkpoint(*given, order)), expected.T)
    with pytest.raises(tw.Error, match="g_idx reorders"):
        ops.Int4Tensor.from_checkpoint(*given, order.flip(0))


def with_block_scales(a, b, a_scale, b_scale):
    k, n = b.shape[-2:]
    wide = values_of(b_scale).repeat_interleave(128, -2).repeat_interleave(128, -1)
    return values_of(a) * values_of(a_scale).repeat_interleave(128, -1)[..., :k], values_of(
        b
    ) * wide[..., :k, :n]


@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [((), 70, 272, 136), costly((2,), 9, 64, 300), costly((), 150, 400, 1)],
)
def test_block_scaled_fp8(device, batch, m, k, n):
    a, b = normal(*batch, m, k, dtype=FP8, device=device), normal(n, k, dtype=FP8, device=device).T
    shapes = (*batch, m, tw.cdiv(k, 128)), (tw.cdiv(k, 128), tw.cdiv(n, 128))
    a_scale, b_scale = (normal(*shape, dtype=F32, device=device).exp() for shape in shapes)
    result = ops.matmul(a, b, a_scale=a_scale, b_scale=b_scale)
    check(result, torch.matmul, *with_block_scales(a, b, a_scale, b_scale))


def experts(ids, epilogue=lambda x: x):
    def layer(a, w, weights, bias):
        rows = a if a.ndim == 3 else a[:, None].expand(-1, ids.shape[1], -1)
        sums = torch.einsum("tjk,tjnk->tjn", rows, w[ids.cpu()]) + bias[ids.cpu()]
        return epilogue(sums) * (weights * (ids.cpu() >= 0))[..., None]

    return layer


def routing(device, tokens=40):
    """Some ids are -1, and expert 1 has no tokens."""
    ids = integers(5, tokens, 2) - 1
    weights, bias = (
        normal(tokens, 2, dtype=F32, device=device),
        normal(4, 136, dtype=BF16, device=device),
    )
    return ids.masked_fill(ids == 1, 0).to(device), weights, bias


@pytest.mark.parametrize(
    ("left", "right"),
    [(BF16, 64), costly("nvfp4", "nvfp4"), costly(64, BF16), costly(BF16, "mxfp4")],
)
@pytest.mark.costly("simulator")
def test_experts_with_a_bias_and_an_epilogue(device, left, right):
    a, w = (
        random_operand(left, 40, 192, device=device),
        random_operand(right, 4, 136, 192, device=device),
    )
    ids, weights, bias = routing(device)
    result = ops.moe_matmul(a, w, ids, weights, bias=bias, epilogue=squashed)
    check(result, experts(ids, squashed), a, w, weights, bias)


@pytest.mark.parametrize("rows", [(40,), costly((40, 2))])
def test_block_scaled_experts(device, rows):
    a, w = (normal(*shape, 272, dtype=FP8, device=device) for shape in (rows, (4, 136)))
    a_scale, b_scale = (
        normal(*shape, dtype=F32, device=device).exp() for shape in ((*rows, 3), (4, 3, 2))
    )
    ids, weights, bias = routing(device)
    result = ops.moe_matmul(a, w, ids, weights, a_scale=a_scale, b_scale=b_scale, bias=bias)
    a, b = with_block_scales(a, w.mT, a_scale, b_scale)
    check(result, experts(ids), a, b.mT, weights, bias)


def check_gradients(op, reference, *operands):
    """The rule for gradients: three times the error of autograd in the operands' own types."""

    def gradients(function, values):
        leaves = [
            x.requires_grad_() for x, y in zip(values, operands) if isinstance(y, torch.Tensor)
        ]
        out = function(*values)
        return torch.autograd.grad(out, leaves, normal(*out.shape, dtype=BF16).to(out))

    plain = [values_of(x).to(getattr(x, "dtype", BF16)) for x in operands]
    found = (
        gradients(op, operands),
        gradients(reference, list(map(values_of, operands))),
        gradients(reference, plain),
    )
    for ours, exact, usual in zip(*found):
        assert (ours.dtype, ours.shape) == (usual.dtype, usual.shape)
        if ours.numel():
            assert errors(ours.cpu(), exact).max() <= 3 * errors(usual, exact).max() + FLOOR


@pytest.mark.parametrize(("left", "right"), [(BF16, 64), costly("nvfp4", BF16), costly(BF16, BF16)])
@pytest.mark.costly("simulator")
def test_gradients_beside_frozen_weights(device, left, right):
    a, b = (
        random_operand(left, 30, 128, device=device),
        random_operand(right, 72, 128, device=device),
    )
    bias = normal(72, dtype=BF16, device=device)
    check_gradients(
        lambda a, b, bias: ops.scaled_matmul(a, b, bias=bias),
        lambda a, b, bias: a @ b.T + bias,
        a,
        b,
        bias,
    )


def test_gradient_of_a_bias(hardware):
    given = (normal(*shape, dtype=BF16, device=hardware) for shape in ((2, 9, 16), (16, 24), (24,)))
    check_gradients(
        lambda a, b, bias: ops.matmul(a, b, bias=bias), lambda a, b, bias: a @ b + bias, *given
    )


@pytest.mark.parametrize(
    ("rows", "right"),
    [((150,), BF16), costly((40, 2), BF16), costly((40,), "mxfp4"), costly((0,), BF16)],
)
@pytest.mark.costly("simulator")
def test_gradients_of_experts(device, rows, right):
    a, w = (
        normal(*rows, 160, dtype=BF16, device=device),
        random_operand(right, 4, 136, 160, device=device),
    )
    ids, weights, bias = routing(device, rows[0])

    def op(a, w, weights, bias):
        return ops.moe_matmul(a, w, ids, weights, bias=bias)

    check_gradients(op, experts(ids), a, w, weights, bias)


@pytest.mark.costly
@pytest.mark.parametrize("quantize", [ops.quantize_int4, lambda w: ops.quantize_mx(w, "nvfp4")])
def test_compiled_training_over_four_bit_weights(quantize):
    def loss(a, w):
        return ops.scaled_matmul(a, quantize(w)).float().square().sum()

    a, w = normal(5, 128, dtype=BF16).requires_grad_(), normal(24, 128, dtype=BF16)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert torch.equal(*(torch.autograd.grad(f(a, w), a)[0] for f in (loss, compiled)))


def ones(*shape, dtype=F32):
    return torch.ones(shape).to(dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.matmul(ones(4, 8), ones(8, 6), bias=ones(4)),
            r"broadcast to the result, which is \(4, 6\)",
        ),
        (
            lambda: ops.matmul(
                ones(4, 256), ones(256, 384), a_scale=ones(4, 2), b_scale=ones(3, 2)
            ),
            "with K before N",
        ),
        (
            lambda: ops.matmul(ones(4, 256), ones(256, 384), b_scale=ones(2, 3)),
            "a_scale is no array",
        ),
        (
            lambda: ops.Int4Tensor(ones(4, 64, dtype=torch.uint8), ones(4, 2), ones(4, 2)),
            "K / group, N",
        ),
        (lambda: ops.quantize_int4(ones(4, 100)), "multiple of 128"),
        (lambda: ops.quantize_mx(ones(4, 16), "nvfp4", rounding="rceil"), "only one way"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
