"""FlashAttention's functions, against attention written in PyTorch."""

import pytest
import torch
from accuracy import normal
from ops.flash import reference
from ops.flash.storage import F32, Storage, offsets, sequences

import tilewright as tw
from tilewright.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)


def check(out, lse, batch, **options):
    reference.check((out.flatten(0, -3), lse.mT.flatten(0, -2)), batch, options)


@pytest.mark.costly
def test_the_arguments_are_in_flash_attentions_order(device):
    batch, slopes = sequences([(20, 50)] * 2, device), torch.tensor([0.1, 0.2], device=device)
    arrays = map(torch.stack, zip(*batch))
    out, lse, _ = flash_attn_func(*arrays, 0.0, 0.3, True, (9, -1), 2.0, slopes, False, True)
    check(out, lse, batch, scale=0.3, causal=True, window=(9, -1), softcap=2, alibi_slopes=slopes)


@pytest.mark.costly
def test_dropout_follows_pytorchs_generator_and_trains():
    q, k, v = (x.requires_grad_() for x in normal(3, 1, 20, 2, 16, dtype=F32))
    torch.manual_seed(0)
    first, second = (flash_attn_func(q, k, v, 0.5) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(first, flash_attn_func(q, k, v, 0.5)) and not torch.equal(first, second)
    first.sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), first.sum())  # it is linear in v


@pytest.mark.costly
@pytest.mark.parametrize("page", [0, 16])
def test_varlen(device, page):
    batch = sequences([(3, 40), (9, 17)], device)
    storage = Storage("paged_attention" if page else "varlen_attention", page, kv_lens=bool(page))
    *arrays, table = storage.arguments(batch)[:5]
    arrays += offsets([40, 17], device), 9, 40
    out, lse, _ = flash_attn_varlen_func(
        *arrays, causal=True, return_attn_probs=True, block_table=table if page else None
    )
    check(out, lse, batch, causal=True)


def turned(x, angles, interleaved):
    """Rotary embedding of the first 8 columns, as a product of complex numbers."""
    columns = torch.arange(8).reshape(4, 2) if interleaved else torch.arange(8).reshape(2, 4).T
    pairs = torch.view_as_complex(x[..., columns].contiguous()) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., columns] = torch.view_as_real(pairs)
    return x


@pytest.mark.parametrize("kind", ["dense", "cache_batch_idx", "block_table", "cache_leftpad"])
@pytest.mark.costly("cache_batch_idx", "block_table", "cache_leftpad", "simulator")
def test_a_cache_gains_rotated_keys(device, kind):
    lengths, angles = [15, 4], normal(32, 4, dtype=F32)
    causal = interleaved = kind in ("dense", "cache_leftpad")
    q, k, v = (normal(2, 3, h, 16, dtype=F32, seed=n) for n, h in enumerate((2, 1, 1)))
    caches = normal(2, 6, 16 if kind == "block_table" else 32, 1, 16, dtype=F32, seed=3)
    given = {"cache_batch_idx": [4, 2], "block_table": [[5, 1], [0, 3]], "cache_leftpad": [6, 1]}
    extra = {kind: torch.tensor(given[kind]).int().to(device)} if kind in given else {}
    own = torch.tensor([0, 1] if causal else given[kind]).reshape(2, -1)

    expected, batch = caches.clone(), []
    for b, n in enumerate(lengths):
        rows = expected[:, own[b]].flatten(1, 2)
        rows[0, n : n + 3], rows[1, n : n + 3] = turned(k[b], angles[n : n + 3], interleaved), v[b]
        expected[:, own[b]] = rows.unflatten(1, (own.shape[1], -1))
        start = given[kind][b] if kind == "cache_leftpad" else 0
        queries = turned(q[b], angles[n : n + (3 if causal else 1)], interleaved)
        batch.append([x.to(device) for x in (queries, *rows[:, start : n + 3])])

    caches = caches.to(device)
    rest = k, v, angles.cos(), angles.sin(), torch.tensor(lengths).int()
    out, lse = flash_attn_with_kvcache(
        q.to(device),
        *caches,
        *(x.to(device) for x in rest),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **extra,
    )
    torch.testing.assert_close(caches.cpu(), expected)
    check(out, lse, batch, causal=causal)


def test_left_padding_may_hold_nan():
    batch, pads = sequences([(1, 7), (1, 0), (1, 12)], "cpu", types=(F32, F32)), [3, 9, 0]
    caches = torch.full((2, 3, 12, 1, 32), torch.nan)
    for b, (pad, (_, k, v)) in enumerate(zip(pads, batch)):
        caches[:, b, pad : pad + len(k)] = torch.stack([k, v])
    pads, lengths = torch.tensor([pads, [10, 9, 12]], dtype=torch.int32)
    given = {"cache_seqlens": lengths, "cache_leftpad": pads, "return_softmax_lse": True}
    check(*flash_attn_with_kvcache(torch.stack([x[0] for x in batch]), *caches, **given), batch)


def test_a_full_cache_is_an_error_and_spares_its_neighbour():
    cache, x = torch.zeros(2, 4, 1, 16), torch.ones(2, 1, 1, 16)
    with pytest.raises(tw.Error, match="kv_lens"):
        flash_attn_with_kvcache(x, cache, cache.clone(), x, x, cache_seqlens=4)
    assert not cache.any()
    with pytest.raises(tw.Error, match="no room in 0 pages"):
        table = torch.zeros(2, 0).int()
        flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=0, block_table=table)


@pytest.mark.parametrize(
    "wrong",
    [
        {"cache_seqlens": [1, 2]},
        {"cache_seqlens": torch.zeros(3).int()},
        {"block_table": torch.zeros(2).int()},
        {"cache_leftpad": torch.zeros(1).int()},
        {"rotary_cos": torch.ones(4, 16), "rotary_sin": torch.ones(4, 16)},
        {"rotary_cos": torch.ones(2, 8), "rotary_sin": torch.ones(2, 8), "cache_seqlens": 2},
    ],
)
def test_a_wrong_shape_is_named_before_the_cache_is_written(wrong):
    cache, x = torch.zeros(2, 4, 1, 16), torch.ones(2, 1, 1, 16)
    with pytest.raises(tw.Error, match=next(iter(wrong))):
        flash_attn_with_kvcache(x, cache, cache.clone(), x, x, **{"cache_seqlens": 0} | wrong)
    assert not cache.any()
