"""Decode batches whose keys are cut into equal shares on the device."""

import math
import random
from unittest import mock

import pytest
import torch
from ops.flash import reference
from ops.flash.storage import SMALL_PAGES, VARLEN, Storage, assert_identical, sequences

import tilewright as tw
from tilewright.jit.kernel import Kernel
from tilewright.ops.flash import forward
from tilewright.ops.flash.batches import Dense
from tilewright.ops.flash.shares import Shares, merge_shares
from tilewright.ops.flash.tiles import Tiles
from tilewright.ops.flash.variant import Mask

TABLE = Storage("paged_attention", 16, kv_lens=True)
CACHE = Storage("attention", kv_lens=True)
UNEVEN = [(1, 40), (0, 50), (1, 1700), (2, 0), (1, 129), (3, 700)]


def costly(*values):
    return pytest.param(*values, marks=pytest.mark.costly)


@pytest.fixture
def shared():
    """Small batches get `count` shares, as large ones get one for each multiprocessor."""
    with (
        mock.patch.object(forward, "share_programs", return_value=7) as count,
        mock.patch.object(forward, "merge", wraps=forward.merge) as merge,
    ):
        yield mock.Mock(count=count, merge=merge)
        assert merge.called


@pytest.mark.parametrize(
    "storage", [TABLE, costly(SMALL_PAGES), costly(VARLEN), costly(CACHE)], ids=str
)
def test_uneven_lengths(device, shared, storage):
    (lengths,) = storage.batches(UNEVEN)
    batch = sequences(lengths, device, heads=(4, 2))
    assert_identical(storage.check(batch, causal=True), storage.run(batch, causal=True))


@pytest.mark.costly
@pytest.mark.parametrize(
    ("heads", "lengths", "options"),
    [
        ((4, 2), [(1, 900), (150, 400), (1, 30), (40, 40)], {"causal": True}),
        ((4, 2), UNEVEN, {"window": (1000, 0), "sinks": torch.tensor([9.0, 0, -3, 2])}),
        ((4, 2), UNEVEN, {"scale": 1e20}),
        ((2, 2), UNEVEN, {}),
        ((160, 1), [(1, 1300), (2, 200), (1, 3)], {"causal": True}),
        ((2, 1), [(n % 3, n % 5 * 40 + 2000 * (n == 280)) for n in range(290)], {}),
    ],
    ids=["mixed", "window and sinks", "huge", "one head", "many heads", "many sequences"],
)
def test_kinds_of_batch(device, shared, heads, lengths, options):
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    TABLE.check(sequences(lengths, device, heads=heads), **options)


@pytest.mark.costly
def test_padding_after_shares(device, shared):
    batch = sequences(UNEVEN, device, heads=(4, 2))
    q, *rest = TABLE.arguments(batch)
    out, lse = TABLE.call([torch.cat([q, q.new_full((70, 4, 32), math.nan)]), *rest], causal=True)
    reference.check((out[:8], lse[:8]), batch, {"causal": True})
    assert not out[8:].any() and lse[8:].isneginf().all()


@tw.kernel
def list_cuts(shares, batch, cuts, *, tiles):
    plan = shares.plan(batch, Mask(), 2, tiles)
    cuts[plan.program, 0], cuts[plan.program, 1] = plan.first, plan.first_tile


def cuts_of(keys, count, device):
    """Where each share starts, for two groups of heads that are items of their own."""
    lengths = torch.tensor(keys, dtype=torch.int32, device=device)
    sizes = count, 1.000001 / count, 0, 2, tw.cdiv(2 * len(keys), count)
    shares = Shares(*sizes, lengths.new_zeros(count, 6), None, None)
    batch, cuts = Dense(len(keys), 1, max(keys), lengths), lengths.new_zeros(count, 2)
    list_cuts(shares, batch, cuts, tiles=Tiles(64, 64, 32, 32))
    return cuts.tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.costly("simulator")
def test_shares_are_equal(device, seed):
    """Each holds its part of all tiles of keys, counting one more for each item that it starts."""
    draw = random.Random(seed)
    keys = [int(2 ** draw.uniform(0, 11)) for _ in range(draw.randint(2, 9) ** (seed + 1))]
    costs, count = [1 + tw.cdiv(n, 64) for n in keys * 2], draw.randint(2, 9)
    starts = [sum(costs[:item]) + tile + (tile > 0) for item, tile in cuts_of(keys, count, device)]
    sizes = torch.tensor([*starts, sum(costs)]).diff()
    assert starts[0] == 0 and 0 <= min(sizes) <= max(sizes) <= sum(costs) / count * 17 / 16 + 3


def test_even_items_are_not_cut(device, shared):
    """Two groups of heads make six items, and one of the seven shares stays empty."""
    TABLE.check(sequences([(1, 640)] * 3, device, heads=(4, 2)), causal=True)
    parts = shared.merge.call_args.args[0].notes.owner[:, 0]
    assert not parts.any()


@pytest.mark.parametrize(
    ("sequences", "queries", "keys", "is_shared"),
    [
        (32, 32, 115_000, True),
        (64, 2111, 260_000, True),
        (1, 1, 32768, False),
        (8, 8, 4096, False),
        (40, 8000, 8000, False),
    ],
)
def test_only_batches_that_can_be_uneven_pay_for_shares(sequences, queries, keys, is_shared):
    def step():
        q, pages = (
            tw.placeholder(x, tw.bf16) for x in ((queries, 32, 128), (keys // 16, 16, 8, 128))
        )
        lengths = sequences + 1, sequences + 1, keys // 16, sequences
        tw.ops.paged_attention(q, pages, pages, *(tw.placeholder([n], tw.i32) for n in lengths))

    with mock.patch.object(Kernel, "__call__", autospec=True) as launch:
        tw.precompile(step, target="sm_90a", multiprocessors=132)
    assert any(x.args[0] is merge_shares for x in launch.call_args_list) == is_shared
