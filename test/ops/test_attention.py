import math

import ml_dtypes
import numpy as np
import pytest
import torch
from accuracy import check_attention, normal

import tilewright as tw
from tilewright.ops.flash.forward import flash_attention

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def inputs(device, queries, keys, size=128, heads=1, kv_heads=1, batch=1, dtype=BF16, v_size=None):
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, v_size or size)
    return [normal(batch, *x, dtype=dtype, device=device, seed=i) for i, x in enumerate(shapes)]


def check(q, k, v, splits=None, **options):
    results = tw.ops.attention(q, k, v, return_lse=True, splits=splits, **options)
    check_attention(results, q, k, v, **options)
    return results


# Rings have two to four slots of 128 keys, so these make from 0 to stages + 2 iterations.
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(5, 0), (1, 1), (127, 127), (128, 128), (129, 129), (300, 255), (64, 256), (257, 257),
     (1, 384), (130, 385), (128, 513), (3, 767), (400, 100)],
)  # fmt: skip
@pytest.mark.costly("simulator-3-767-False", "simulator-64-256-False", "simulator-5-0-False")
def test_lengths_around_the_tiles(device, queries, keys, causal):
    check(*inputs(device, queries, keys), causal=causal)


@pytest.mark.parametrize("keys", [1, 128, 200, 384, 500, 640, 641])
def test_iteration_counts_with_deep_rings(device, keys):
    check(*inputs(device, 130, keys, size=64, dtype=F16))


@pytest.mark.parametrize("keys", [0, 1, 63, 64, 65, 130, 200, 300, 384])
def test_iteration_counts_in_f32(device, keys):
    check(*inputs(device, 65, keys, size=32, dtype=F32), causal=True, splits=1)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1, F16), (8, F16), (33, F16), (80, BF16), (160, F16), (192, BF16), (200, BF16), (255, BF16),
     (256, BF16), (7, F32), (128, F32), (256, F32)],
)  # fmt: skip
@pytest.mark.costly(
    "simulator-8-",
    "simulator-160",
    "simulator-200",
    "simulator-255",
    "simulator-80",
    "simulator-192",
)
def test_head_sizes(device, size, dtype):
    lengths = (70, 105) if dtype == F32 else (140, 210)  # its tiles are half as large
    check(*inputs(device, *lengths, size, dtype=dtype), causal=True)


def test_values_with_their_own_head_size(device):
    check(*inputs(device, 70, 200, size=192, v_size=128))


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 1), (2, 2)])
def test_grouped_heads_and_batches(device, heads, kv_heads):
    check(*inputs(device, 150, 140, heads=heads, kv_heads=kv_heads, batch=2), causal=True)


def test_heads_first_and_packed_storage(device):
    q = normal(2, 2, 150, 128, dtype=BF16, device=device).transpose(1, 2)
    _, k, v = normal(2, 170, 3, 2, 128, dtype=BF16, device=device).unbind(2)
    check(q, k, v)


def test_each_operand_on_its_own_route(device):
    q, k, v = inputs(device, 130, 264, size=64, heads=2, kv_heads=2)
    unaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    check(
        unaligned, k[:, :, :1].expand_as(k), v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    )
    check(q, torch.stack([k, k], -1)[..., 0], v)


def test_nan_beside_the_arrays_changes_nothing(device):
    arrays = inputs(device, 140, 150, size=72)
    padded = []
    for x in arrays:
        room = x.new_full((1, 300, 2, 128), math.nan)
        room[:, : x.shape[1], :1, :72] = x
        padded.append(room[:, : x.shape[1], :1, :72])
    assert torch.equal(check(*padded, causal=True)[0], check(*arrays, causal=True)[0])


def test_rows_that_see_no_key(device):
    out, lse = check(*inputs(device, 200, 30), causal=True)
    assert not out[:, :170].any()
    assert lse[..., :170].isneginf().all()
    assert lse[..., 170:].isfinite().all()


@pytest.mark.parametrize("magnitude", [30.0, 1e4, 1e15])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_scores(device, magnitude, sign):
    """Key j scores sign * (j + 1) * magnitude^2 * scale, so one key takes all the weight."""
    q, k, v = inputs(device, 20, 200)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0] = magnitude
    k[0, :, 0, 0] = sign * 2.0 ** math.ceil(math.log2(magnitude)) * torch.arange(1, 201)
    out, _ = tw.ops.attention(q, k, v, scale=0.3, return_lse=True)
    assert torch.equal(out, v[:, [-1 if sign > 0 else 0]].expand_as(out))


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scales_that_are_not_positive(device, scale):
    check(*inputs(device, 140, 150, size=32), scale=scale, causal=True)


@pytest.mark.parametrize("shape", [(0, 4, 2, 16), (2, 0, 2, 16), (2, 4, 0, 16)])
def test_empty_results(device, shape):
    q = torch.zeros(shape, dtype=F16, device=device)
    out, lse = tw.ops.attention(q, q, q, return_lse=True)
    assert (out.shape, lse.shape) == (shape, (shape[0], shape[2], shape[1]))


def test_numpy_in_numpy_out():
    q, k, v = inputs("cpu", 40, 50)
    arrays = (x.float().numpy().astype(ml_dtypes.bfloat16) for x in (q, k, v))
    out, _ = tw.ops.attention(*arrays, return_lse=True)
    assert isinstance(out, np.ndarray)
    assert out.dtype == ml_dtypes.bfloat16
    assert np.array_equal(out.astype(np.float32), check(q, k, v)[0].float().numpy())


def test_a_new_length_does_not_recompile(device):
    """Fewer queries than these get a shorter tile, which is another variant."""
    tw.ops.attention(*inputs(device, 128, 16), return_lse=True)
    variants = len(flash_attention.specialiser.family.variants)
    for queries, keys in [(65, 1), (170, 333), (131, 2)]:
        tw.ops.attention(*inputs(device, queries, keys, heads=2, batch=2), return_lse=True)
    assert len(flash_attention.specialiser.family.variants) == variants


@pytest.mark.parametrize(
    ("q", "k", "v", "message"),
    [
        ((4, 2, 8), (4, 2, 8), (4, 2, 8), "each must be"),
        ((1, 4, 2, 8), (1, 4, 2, 8), (1, 5, 2, 8), "k and v must agree"),
        ((1, 4, 2, 8), (1, 4, 2, 16), (1, 4, 2, 8), "q and k must agree"),
        ((1, 4, 3, 8), (1, 4, 2, 8), (1, 4, 2, 8), "a multiple of those of k"),
        ((1, 4, 2, 577), (1, 4, 2, 577), (1, 4, 2, 8), "at most 576"),
    ],
)
def test_bad_shapes_are_named(q, k, v, message):
    with pytest.raises(tw.Error, match=message):
        tw.ops.attention(*(np.zeros(x, np.float32) for x in (q, k, v)))


def test_bad_types_and_scales_are_named():
    x = np.zeros((1, 4, 2, 8), np.float32)
    with pytest.raises(tw.Error, match="q is f32, k is f16"):
        tw.ops.attention(x, x.astype(np.float16), x)
    with pytest.raises(tw.Error, match="scale is nan"):
        tw.ops.attention(x, x, x, scale=math.nan)
