"""Attention's gradients, on every target."""

import pytest
import torch
from accuracy import normal
from ops.flash import gradients
from ops.flash.backward_cases import GPU, check, check_huge_bias, check_huge_ties, device_of, on
from ops.flash.storage import BF16, DENSE, F16, F32, VARLEN, assert_identical, sequences

import tilewright as tw


@on("cpu", GPU)
@pytest.mark.parametrize(
    ("storage", "names", "dtype", "sizes"),
    [
        (DENSE, "causal", BF16, (32, 32)),
        (VARLEN, "window+tanh+alibi+sinks+lse", F16, (24, 40)),
        (VARLEN, "diagonal+softsign+bias+dropout+mask_mod+sinks+lse", F32, (16, 16)),
        (DENSE, "items+scale+lse", F32, (16, 7)),
    ],
    ids=["causal", "window", "mask_mod", "items"],
)
@pytest.mark.costly("items", "window")
def test_gradients_meet_the_rule(target, storage, names, dtype, sizes):
    check(target, storage, names, dtype, sizes)


@on("sm_90a", "gfx942", "gfx950")
@pytest.mark.costly("gfx942")
def test_causal_gradients_in_a_simulator(target):
    check(target, DENSE, "causal", heads=(2, 1), lengths=[(135, 70)])


@on("sm_90a", "gfx942", "gfx950")
@pytest.mark.costly
def test_options_of_a_ragged_batch_in_a_simulator(target):
    names = "window+tanh+alibi+bias+sinks+dropout+mask_mod+lse"
    check(target, VARLEN, names, heads=(2, 1))
    if target == "sm_90a":  # where a plain loop has a schedule of its own
        check(target, VARLEN, "causal", heads=(1, 1))


@on(GPU)
@pytest.mark.parametrize(
    ("storage", "names", "dtype", "sizes"),
    [
        (DENSE, "plain", BF16, (128, 128)),
        (DENSE, "causal", BF16, (128, 128)),
        (VARLEN, "causal+sinks", BF16, (128, 128)),
        (DENSE, "window", F16, (64, 64)),
        (DENSE, "causal", BF16, (192, 128)),
        (VARLEN, "causal", BF16, (256, 256)),
        (VARLEN, "causal+bias+dropout", BF16, (128, 128)),
        (VARLEN, "mask_mod+tanh+alibi", BF16, (64, 64)),
    ],
    ids=lambda x: str(x).removeprefix("torch."),
)
def test_gradients_with_full_sized_tiles(target, storage, names, dtype, sizes):
    check(target, storage, names, dtype, sizes)


@on("cpu", GPU)
@pytest.mark.parametrize("shape", [(4, 70, 90), (2, 1, 1, 90), (70, 1)], ids=str)
@pytest.mark.costly
def test_a_broadcast_bias_gets_the_sum_of_its_gradients(target, shape):
    batch = sequences([(70, 90)] * 2, device_of(target), heads=(4, 2))
    bias = normal(*shape, dtype=BF16, device=device_of(target))
    gradients.check(DENSE, batch, through_lse=True, bias=bias)


@on("interpreter", "cpu", "sm_90a", GPU)
@pytest.mark.parametrize("storage", [DENSE, VARLEN], ids=str)
@pytest.mark.costly("dense", "cpu", "sm_90a")
def test_lone_keys_under_dropout(target, storage):
    """Their scores have no gradient, so the plain computation makes no error at all."""
    wide = (99, 99) if storage is VARLEN else (None, None)  # with one variant for ragged batches
    for lengths, window in ([(9, 1), (1, 1)], wide), ([(30, 30)], (0, 0)):
        for each in storage.batches(lengths):
            batch = sequences(each, device_of(target))
            gradients.check(storage, batch, dropout_p=0.3, seed=1, window=window)


@on("cpu", GPU)
@pytest.mark.parametrize("size", [2.0**20, 2.0**50])
def test_huge_scores_leave_no_residue(target, size):
    """Each row's weight is all on one key, so dV sums the gradients of the rows that chose it."""
    batch = sequences([(70, 150)] * 2, device_of(target), heads=(4, 2))
    batch = [(q * size, k * size, v) for q, k, v in batch]
    incoming, options = gradients.arriving(batch, False), {"causal": True}
    found = gradients.computed(DENSE, batch, incoming, options)
    exact = gradients.expected(batch, torch.float64, incoming, options)
    assert all(x.isfinite().all() for x in found.values())
    torch.testing.assert_close(found["v"], exact["v"].to(BF16))


@on("cpu", GPU)
@pytest.mark.parametrize(
    ("storage", "names", "splits"),
    [(DENSE, "plain", 1), (VARLEN, "window+dropout+sinks", 1), (DENSE, "plain", 3)],
    ids=["plain", "window", "split"],
)
@pytest.mark.costly("window")
def test_huge_scores_that_tie(target, storage, names, splits):
    check_huge_ties(target, storage, names, F32, splits=splits)


@on("sm_90a", "sm_80", "gfx942", "gfx950", GPU)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.costly("sm_80", "gfx", "128")
def test_huge_scores_that_tie_with_matrix_instructions(target, size):
    check_huge_ties(target, DENSE, "plain", BF16, (size, size))


@on("cpu", GPU)
def test_split_keys_count_every_huge_score_that_ties(target):
    """The last part has far fewer keys than the others, and an LSE that does not show it."""
    x = torch.full((1, 260, 1, 16), 1e5, device=device_of(target))
    v = normal(*x.shape, dtype=F32, device=x.device)
    out = tw.ops.attention(x, x, v, splits=3)
    torch.testing.assert_close(out, v.mean(1, keepdim=True).expand_as(out))


def test_merged_parts_whose_huge_lses_tie_share_the_gradient():
    outputs = normal(3, 5, 2, 16, dtype=F32, device="cpu").requires_grad_()
    lses = torch.full((3, 2, 5), 1e9, requires_grad=True)
    found = torch.autograd.grad(tw.ops.merge_attention(outputs, lses)[0].sum(), (outputs, lses))
    plain = (outputs * lses.softmax(0).mT[..., None]).sum()
    torch.testing.assert_close(found, torch.autograd.grad(plain, (outputs, lses)))


@on("cpu", GPU)
@pytest.mark.parametrize(
    ("storage", "names", "dtype"),
    [
        (DENSE, "lse", F32),
        (DENSE, "causal", BF16),
        (VARLEN, "window+tanh+dropout+sinks+lse", F32),
        (VARLEN, "items", F16),
    ],
    ids=["plain", "causal", "window", "items"],
)
@pytest.mark.costly("causal", "window", "items")
def test_a_huge_bias_on_whole_rows(target, storage, names, dtype):
    check_huge_bias(target, storage, names, dtype)


@on("cpu", "sm_90a", GPU)
@pytest.mark.parametrize("names", ["lse", "causal+sinks"])
@pytest.mark.costly
def test_a_huge_bias_with_split_keys(target, names):
    check_huge_bias(target, VARLEN, names, F32, splits=2)


@on("sm_90a", "sm_80", "gfx942", "gfx950", GPU)
@pytest.mark.costly
def test_a_huge_bias_with_matrix_instructions(target):
    size = 128 if target == "gpu" else 32
    check_huge_bias(target, VARLEN, "causal+lse", BF16, (size, size))


@on(GPU)
@pytest.mark.parametrize("storage", [DENSE, VARLEN], ids=str)
def test_gradients_repeat_bit_for_bit(target, storage):
    batch = sequences([(2000, 2000)] * 3, "cuda", heads=(8, 2), sizes=(128, 128))
    incoming = gradients.arriving(batch, False)
    learned = {"bias": normal(2000, dtype=F32, device="cuda"), "sinks": torch.ones(8).cuda()}
    for options in ({"causal": True}, learned):
        options |= {"deterministic": True}
        first, *others = (gradients.computed(storage, batch, incoming, options) for _ in range(4))
        for other in others:
            assert_identical(other.values(), first.values())


@on(GPU)
@pytest.mark.parametrize("deterministic", [False, True])
def test_memory_grows_linearly_with_the_length(target, deterministic):
    def peak(length):
        q, k, v, dout = (normal(1, length, 4, 128, dtype=BF16, device="cuda") for _ in range(4))
        out, lse = tw.ops.attention(q, k, v, causal=True, return_lse=True)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        tw.ops.attention_backward(dout, q, k, v, out, lse, causal=True, deterministic=deterministic)
        sums = 0 if deterministic else 4 * q.numel()
        return torch.cuda.max_memory_allocated() - before - sums, 3 * q.nbytes

    (short, _), (long, results) = peak(4096), peak(32768)
    assert long <= 8.1 * short
    assert long <= 1.05 * results
