"""The backward program that adds to dQ too, at lengths that a simulator can afford."""

from functools import partial

import pytest
import torch
from accuracy import normal
from launches import launches
from ops.flash import gradients
from ops.flash.backward_cases import GPU, check, check_huge_bias, check_huge_ties, device_of, on
from ops.flash.storage import BF16, DENSE, F16, F32, VARLEN, assert_identical, sequences
from ops.flash.test_learned import buckets, capped, relative

import tilewright as tw
from tilewright.ops.flash import backward_tiles
from tilewright.runtime.replay import replays

SHORT = [(135, 150), (0, 40), (70, 3), (2, 0), (1, 1)]


@pytest.fixture
def at_any_length(monkeypatch):
    for name in "_KEYS_FOR_FIVE_DOTS", "_KEYS_FOR_A_VARIANT":
        monkeypatch.setattr(backward_tiles, name, 1e-3)
    replays.forget()
    yield
    replays.forget()


@on("sm_90a", GPU)
@pytest.mark.parametrize(
    ("storage", "names", "dtype", "sizes"),
    [
        (DENSE, "plain", BF16, (64, 64)),
        (VARLEN, "causal+sinks+lse", BF16, (128, 128)),
        (DENSE, "window+dropout", F16, (40, 128)),
        (VARLEN, "mask_mod+tanh+bias+alibi", BF16, (64, 64)),
    ],
    ids=["plain", "causal", "dropout", "mask_mod"],
)
@pytest.mark.costly("sm_90a")
def test_they_meet_the_rule(at_any_length, target, storage, names, dtype, sizes):
    check(target, storage, names, dtype, sizes, lengths=None if target == "gpu" else SHORT)


@on("sm_90a", GPU)
@pytest.mark.costly("sm_90a")
def test_huge_rows_are_split_first(at_any_length, target):
    check_huge_ties(target, DENSE, "plain", BF16, (64, 64))
    check_huge_bias(target, VARLEN, "causal+lse", BF16, (64, 64))


@on("sm_90a", GPU)
@pytest.mark.costly("sm_90a")
def test_keys_past_the_end_add_nothing(at_any_length, target):
    """Their score of 0 is far above the others, so that its probability would overflow."""
    batch = sequences([(70, 150)] * 2, device_of(target), heads=(4, 2), sizes=(64, 64))
    for q, k, _ in batch:
        q[..., 0], k[..., 0] = 32, -28
    gradients.check(DENSE, batch)


def by_distance(table, score, b, h, i, j):
    return score + torch.where(i >= j, table[h, (i - j) // 9], table[h, 0] * (j - i) / 99)


@on("sm_90a", GPU)
@pytest.mark.parametrize(
    ("storage", "mod", "size"),
    [(DENSE, relative, 128), (VARLEN, by_distance, 64), (DENSE, buckets, 64), (DENSE, capped, 64)],
    ids=["relative", "by_distance", "buckets", "capped"],
)
@pytest.mark.costly("sm_90a", "capped")
def test_a_learned_table(at_any_length, target, storage, mod, size):
    """The sums by distance serve only the first two."""
    table = normal(5, 300, dtype=F32, device=device_of(target), seed=7)
    for lengths in storage.batches([(135, 150), (70, 3)]):
        batch = sequences(lengths, table.device, sizes=(size, size))
        gradients.check(storage, batch, score_mod=mod, table=table, window=(99, 20))


def test_who_asks_for_a_fixed_order_gets_seven_dots(switch):
    def adds_dq(length, **options):
        x = torch.zeros(1, length, 1, 64, dtype=BF16)
        call = partial(tw.ops.attention_backward, *[x] * 5, torch.zeros(1, 1, length), **options)
        return any(
            given["plan"].adds_dq for _, given in launches("sm_90a", call) if "plan" in given
        )

    assert adds_dq(2048) and adds_dq(2048, causal=True)
    assert not (adds_dq(128) or adds_dq(2048, window=(63, 0)) or adds_dq(2048, deterministic=True))
    switch(True)
    assert not adds_dq(2048)


@on(GPU)
def test_the_switch_outdates_a_recorded_call(target, switch):
    q, k, v, dout = normal(4, 2, 2048, 8, 128, dtype=BF16, device="cuda")
    backward = partial(tw.ops.attention_backward, dout, q, k, v)
    results = tw.ops.attention(q, k, v, return_lse=True)
    expected = backward(*results, deterministic=True)[:3]
    for _ in range(3):
        torch.testing.assert_close(backward(*results)[:3], expected, rtol=0.02, atol=0.002)
    switch(True)
    for _ in range(3):
        assert_identical(backward(*results)[:3], expected)
