"""What a server needs: block tables, lengths on the device, padding, `out`, appends and MLA."""

import math

import pytest
import torch
from accuracy import normal
from ops.flash import gradients, reference
from ops.flash.storage import (
    BF16,
    DENSE,
    F32,
    SMALL_PAGES,
    VARLEN,
    Storage,
    assert_identical,
    offsets,
    sequences,
)

import tilewright as tw

E4M3 = torch.float8_e4m3fn
CACHE = Storage("attention", kv_lens=True)
TABLE = Storage("paged_attention", 16, kv_lens=True)
LENGTHS = [(3, 150), (1, 0), (0, 20), (2, 33)]


def costly(*values):
    return pytest.param(*values, marks=pytest.mark.costly)


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    "storage",
    [
        TABLE,
        CACHE,
        Storage("paged_attention", 1, kv_lens=True),
        Storage("paged_attention", 128, "HND", kv_lens=True),
    ],
    ids=str,
)
@pytest.mark.costly("simulator", "dense", "paged1-", "paged128")
def test_lengths_on_the_device(device, storage):
    (lengths,) = storage.batches(LENGTHS)
    storage.check(sequences(lengths, device), causal=True)


@pytest.mark.costly
@pytest.mark.parametrize("storage", [CACHE, TABLE], ids=str)
def test_lengths_reach_masks_splits_and_the_scales_of_each_sequence(device, storage):
    (lengths,) = storage.batches([(2, 20), (40, 300), (1, 131)])
    batch = sequences(lengths, device, heads=(4, 2), types=(BF16, E4M3))
    scales = torch.linspace(0.5, 2, 12, device=device).reshape(2, 3, 2)
    options = {"mask_mod": lambda b, h, i, j: (i + j) % 7 != 0, "splits": 2}
    storage.check(batch, k_scale=scales[0], v_scale=scales[1], **options)


@pytest.mark.costly
@pytest.mark.parametrize(("heads", "sizes"), [(16, (576, 512)), (128, (96, 64))], ids=str)
@pytest.mark.parametrize("page", [1, 64])
def test_mla(device, page, heads, sizes):
    """With pages of one key it is sparse, and a row's first tile has no key at all."""
    (size, value_size), counts = sizes, [200, 70]
    pool, q = normal(256, 1, size, dtype=BF16), normal(2, heads, size, dtype=BF16, seed=1)
    table = torch.stack([torch.randperm(256 // page) for _ in counts]).int()
    if page == 1:
        table[0, :130] = table[1, 5::3] = -1
    rows = (table[..., None] * page + torch.arange(page)).flatten(1)
    keys = [pool[x[:n][x[:n] >= 0]].to(device) for x, n in zip(rows, counts)]
    q, pages = q.to(device), pool.to(device).unflatten(0, (-1, page))
    arrays = q, pages, pages[..., :value_size], ints(0, 1, 2, device=device)
    results = Storage("paged_attention", page, kv_lens=True).call(
        [*arrays, table.to(device), ints(*counts, device=device)]
    )
    reference.check(results, [(x[None], k, k[..., :value_size]) for x, k in zip(q, keys)], {})


@pytest.mark.costly
@pytest.mark.parametrize(
    ("storage", "sizes", "dtype"),
    [(DENSE, (512, 512), BF16), (VARLEN, (576, 512), BF16), (DENSE, (300, 40), F32)],
    ids=str,
)
def test_wide_heads_and_their_gradients(device, storage, sizes, dtype):
    batch = sequences([(70, 90)], device, sizes=sizes, types=(dtype, dtype))
    storage.check(batch, causal=True)
    gradients.check(storage, batch, causal=True)


@pytest.mark.parametrize(
    ("storage", "splits"), [(TABLE, 1), costly(SMALL_PAGES, 3), costly(VARLEN, 1)], ids=str
)
def test_padded_rows_of_a_given_out_are_zero(device, storage, splits):
    batch = sequences(LENGTHS, device)
    q, *rest = storage.arguments(batch)
    q = torch.cat([q, q.new_full((20, 2, 32), math.nan)])
    whole = q.new_full((26, 3, 32), 7.0)
    out, lse = storage.call([q, *rest], causal=True, splits=splits, out=whole[:, :2])
    assert out.data_ptr() == whole.data_ptr() and whole[:, 2].eq(7).all()
    reference.check((out[:6], lse[:6]), batch, {"causal": True})
    assert not out[6:].any() and lse[6:].isneginf().all()


@pytest.mark.costly
def test_padded_rows_have_no_gradient_even_with_no_sequence(device):
    for counts in [30, 7], []:
        q, k, v = (x.requires_grad_() for x in normal(3, 80, 2, 32, dtype=BF16).to(device))
        starts, out = offsets(counts, device), torch.ones_like(q)
        assert tw.ops.varlen_attention(q, k, v, starts, starts, out=out) is out
        out.backward(torch.ones_like(out))
        assert not any(x[sum(counts) :].any() for x in (out, q.grad, k.grad, v.grad))
        assert q.grad.isfinite().all()


@pytest.mark.costly
def test_parts_merge_into_a_given_out(device):
    parts, lses = normal(2, 5, 3, 16, dtype=F32), normal(2, 3, 5, dtype=F32)
    out = torch.empty(3, 5, 16, device=device).transpose(0, 1)
    assert tw.ops.merge_attention(parts.to(device), lses.to(device), out=out)[0] is out
    torch.testing.assert_close(out.cpu(), (lses.softmax(0).mT[..., None] * parts).sum(0))


@pytest.mark.parametrize(
    ("dtype", "layout", "index"), [(E4M3, "HND", torch.int64), costly(BF16, "NHD", torch.int32)]
)
def test_append_to_pages(device, dtype, layout, index):
    new = [100 * normal(21, 2, size, dtype=BF16, seed=size) for size in (80, 32)]
    slots = torch.randperm(30)[:21].to(index)
    slots[::5] = -1
    scales = [torch.tensor([0.25, 2.0]), 2.0 ** torch.arange(42).reshape(21, 2).remainder(3)]
    scales = scales if dtype == E4M3 else []
    expected = [torch.ones(30, *x.shape[1:]) for x in new]
    pools = [x.to(device, dtype).unflatten(0, (10, 3)) for x in expected]
    for pool, x, scale in zip(expected, new, scales or [torch.ones(1)] * 2):
        pool[slots[slots >= 0]] = (
            (x / scale[..., None])[slots >= 0].clamp(-448, 448) if scales else x[slots >= 0].float()
        )

    tw.ops.append_to_pages(
        *(x.to(device) for x in new),
        *(x.transpose(1, 2) if layout == "HND" else x for x in pools),
        slots.to(device),
        layout=layout,
        **{name: x.to(device) for name, x in zip(("k_scale", "v_scale"), scales)},
    )
    assert_identical([x.flatten(0, 1).cpu() for x in pools], [x.to(dtype) for x in expected])


def test_rows_may_move_within_their_own_pages(hardware):
    pages = normal(1, 64, 1, 16, dtype=F32, device=hardware)
    expected = torch.cat([pages[:, :1], pages[:, :63]], 1)
    tw.ops.append_to_pages(pages[0, :63], None, pages, None, torch.arange(1, 64, device=hardware))
    assert torch.equal(pages, expected)


@pytest.mark.costly
def test_a_compiled_step_appends_and_then_attends():
    def step(q, k, pages, out):
        tw.ops.append_to_pages(k, None, pages, None, ints(18))
        lists = {"block_table": ints(1)[None], "kv_lens": ints(3)}
        tw.ops.paged_attention(q, pages, pages[..., :16], ints(0, 1), out=out, **lists)

    q, k, pages = (normal(*x, 32, dtype=F32) for x in ((1, 2), (1, 1), (2, 16, 1)))
    keys, out = torch.cat([pages[1, :2, 0], k[0]]), torch.empty(1, 2, 16)
    torch.compile(step, fullgraph=True, backend="aot_eager")(q, k, pages, out)
    assert torch.equal(pages[1, 2], k[0])
    torch.testing.assert_close(out, (q @ keys.T / 32**0.5).softmax(-1) @ keys[:, :16])


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"block_table\[0, 1\] is 4", {"block_table": ints(0, 4)[None]}),
        (r"block_table\[0, 0\] is -1", {"block_table": ints(-1, 1)[None]}),
        ("block_table has 2", {"block_table": ints(0, 1, 2, 3).reshape(2, 2)}),
        ("block_table has shape", {"block_table": ints(0, 1)}),
        (r"kv_lens\[0\] is 33", {"kv_lens": ints(33)}),
        (r"kv_lens\[0\] is -1", {"kv_lens": ints(-1)}),
        ("but got block_table$", {"kv_lens": None}),
        ("but got kv_indices, block_table", {"kv_indices": ints(0)}),
        ("out is f16", {"out": torch.zeros(1, 1, 8).half()}),
        (r"out is f32 \(2,", {"out": torch.zeros(2, 1, 8)}),
    ],
    ids=lambda x: "",
)
def test_bad_tables(message, changes):
    given = {"block_table": ints(0, 1)[None], "kv_lens": ints(17)} | changes
    with pytest.raises(tw.Error, match=message):
        tw.ops.paged_attention(
            torch.zeros(1, 1, 8), *torch.zeros(2, 4, 16, 1, 8), ints(0, 1), **given
        )


def test_bad_lengths_and_slots():
    x = torch.zeros(2, 4, 1, 8)
    for lengths in ints(1, 5), ints(1):
        with pytest.raises(tw.Error, match="kv_lens"):
            tw.ops.attention(x, x, x, kv_lens=lengths)
    with pytest.raises(tw.Error, match="gradients with kv_lens"):
        tw.ops.attention(x.clone().requires_grad_(), x, x, kv_lens=ints(1, 1))
    for slots in ints(0, 1, 2, 8), ints(0, 1, 2, -2), ints(0):
        with pytest.raises(tw.Error, match="slots"):
            tw.ops.append_to_pages(x[0], None, x, None, slots)
