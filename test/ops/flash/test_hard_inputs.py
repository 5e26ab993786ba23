"""Kinds of input that have broken attention libraries. The cases share few compiled variants."""

import math
from dataclasses import replace

import pytest
import torch
from ops.flash import reference
from ops.flash.storage import (
    BF16,
    F16,
    LARGE_PAGES,
    SMALL_PAGES,
    VARLEN,
    assert_identical,
    bits,
    every_storage,
    filled,
    ragged_storage,
    sequences,
)

import tilewright as tw

OPEN = 10**6  # a window's side that hides nothing
# A window can stand for no mask, a causal one or a band, so one variant serves most tests.
CAUSAL = {"window": (OPEN, 0), "splits": 1}
UNMASKED = {"window": (OPEN, OPEN), "splits": 1}


@every_storage
@pytest.mark.costly("simulator", "cpu-paged128")
def test_rows_that_see_no_key(device, storage):
    out, lse = storage.check(sequences([(200, 30)], device), **CAUSAL)
    assert not out[:170].any()
    assert lse[:170].isneginf().all()
    assert lse[170:].isfinite().all()


@every_storage
@pytest.mark.costly
def test_rows_whose_first_tiles_a_bias_hides(hardware, storage):
    bias = torch.zeros(140, 400, device=hardware)
    bias[::2, :390], bias[1] = -math.inf, -math.inf
    for splits in (1, 3):
        out, lse = storage.check(sequences([(140, 400)], hardware), bias=bias, splits=splits)
        assert not out[1].any()
        assert lse.isneginf().any(1).nonzero().tolist() == [[1]]


@every_storage
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.costly("3-dense", "3-varlen", "3-paged128")
def test_extreme_scores(hardware, storage, splits):
    """Key j scores sign * (j + 1) * magnitude^2 * scale, so one key takes all the weight."""
    q, k, v = sequences([(140, 200)], hardware)[0]
    for magnitude in (2.0**5, 2.0**14, 2.0**50):
        for sign in (1, -1):
            q.zero_()[..., 0] = magnitude
            k.zero_()[:, 0, 0] = sign * magnitude * torch.arange(1, 201)
            out, lse = storage.run([(q, k, v)], scale=0.3, **UNMASKED | {"splits": splits})
            assert torch.equal(out, v[-1 if sign > 0 else 0].expand_as(out))
            top = 0.3 * magnitude**2 * (200 if sign > 0 else -1)
            assert torch.allclose(lse, torch.full_like(lse, top), rtol=1e-6)


@every_storage
@pytest.mark.costly("simulator-dense", "simulator-varlen", "simulator-paged128")
def test_what_unused_slots_hold_changes_nothing(device, storage):
    batch = sequences(storage.batches([(140, 131), (130, 5)])[0], device)
    expected = replace(storage, filler="zeros").check(batch, **UNMASKED)
    for filler in ("nan", "0xff"):
        assert_identical(replace(storage, filler=filler).run(batch, **UNMASKED), expected)


@ragged_storage
@pytest.mark.costly("varlen", "paged128")
def test_what_unused_slots_of_an_fp8_cache_hold_changes_nothing(hardware, storage):
    batch = sequences([(1, 131), (2, 5), (1, 300)], hardware, types=(BF16, torch.float8_e4m3fn))
    expected = replace(storage, filler="zeros").check(batch, splits=2)
    assert_identical(replace(storage, filler="0xff").run(batch, splits=2), expected)


@every_storage
@pytest.mark.costly("simulator-dense", "simulator-paged")
def test_nan_in_neighbouring_sequences_stays_there(device, storage):
    batch = sequences([(135, 70)] * 3, device)
    poisoned = [filled(x.shape, x, "0xff") for x in batch[0]]
    results, expected = (
        storage.run(x, **UNMASKED) for x in ([poisoned, batch[1], poisoned], batch)
    )
    assert_identical([x[135:270] for x in results], [x[135:270] for x in expected])


@ragged_storage
@pytest.mark.costly("simulator")
def test_empty_sequences(device, storage):
    lengths = [(0, 0), (0, 50), (300, 0), (140, 60), (0, 0), (130, 0), (0, 7)]
    storage.check(sequences(lengths, device), **CAUSAL)


@every_storage
@pytest.mark.parametrize("lengths", [(0, 0), (0, 20), (140, 0)])
def test_batches_without_queries_or_keys(hardware, storage, lengths):
    out, lse = storage.run(sequences([lengths] * 2, hardware), **CAUSAL)
    assert (out.shape, lse.shape) == ((2 * lengths[0], 2, 32), (2 * lengths[0], 2))
    assert not out.any()
    assert lse.isneginf().all()


@ragged_storage
def test_a_batch_without_sequences(hardware, storage):
    q, k, v, *indices = storage.arguments(sequences([(0, 0)], hardware))
    out, lse = storage.call([q, k, v, *(x[:-1] for x in indices)])
    assert (out.shape, lse.shape) == ((0, 2, 32), (0, 2))


@every_storage
@pytest.mark.costly("simulator")
def test_windows_that_change_the_iteration_count(device, storage):
    """From no iterations, where the band lies before the keys, to more than a ring has slots."""
    batch = sequences([(70, 700)], device)
    for window in [(0, 0), (300, 1), (OPEN, 0)]:
        storage.check(batch, window=window, splits=1)
    storage.check(sequences([(400, 100)], device), window=(3, 3), splits=1)


@every_storage
def test_windows_as_wide_as_an_index(hardware, storage):
    batch = sequences([(140, 300)], hardware)
    storage.check(batch, window=(2**31 - 1, 2**31 - 1), splits=1)


@ragged_storage
@pytest.mark.costly("varlen", "paged128")
def test_odd_head_sizes_and_a_route_for_each_operand(hardware, storage):
    batch = sequences([(70, 140), (5, 33)], hardware, heads=(4, 2), sizes=(33, 7), types=(F16, F16))
    batch = [(q, k[:, :1].expand_as(k), v) for q, k, v in batch]
    q, k, v, *indices = storage.arguments(batch)
    unaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
    shared = k[..., :1, :].expand_as(k)
    spread = [torch.stack([x, x], -1)[..., 0] for x in (v, *indices)]
    reference.check(
        storage.call([unaligned, shared, *spread], causal=True), batch, {"causal": True}
    )


@pytest.mark.parametrize("storage", [SMALL_PAGES, LARGE_PAGES], ids=str)
def test_sequences_that_share_pages(hardware, storage):
    first, second = sequences([(140, 300), (150, 256)], hardware)
    arguments = storage.arguments([first, second])
    indptr, indices = arguments[4:6]
    indices[indptr[1] :] = indices[: 256 // storage.page].clone()
    shared = second[0], first[1][:256], first[2][:256]
    reference.check(storage.call(arguments, **CAUSAL), [first, shared], CAUSAL)


def test_more_splits_than_tiles(hardware):
    SMALL_PAGES.check(sequences([(140, 200), (3, 0), (1, 1)], hardware), **CAUSAL | {"splits": 37})


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.costly("simulator")
def test_merging_parts_gives_the_whole(device, stacked):
    """The reference makes the parts. Some rows see nothing of one part, and some of any."""
    q, k, v = sequences([(70, 60)], device)[0]
    parts = [
        reference.attend(q, k[a:b], v[a:b], 0, torch.float64, {"causal": True, "diagonal": -10 - a})
        for a, b in [(0, 25), (25, 25), (25, 60)]
    ]
    outputs = [out.to(BF16).contiguous() for out, _, _ in parts]
    lses = [lse.T.float().contiguous() for _, lse, _ in parts]
    if stacked:  # and with the axes of a dense batch
        outputs, lses = torch.stack(outputs)[:, None], torch.stack(lses)[:, None]
    out, lse = tw.ops.merge_attention(outputs, lses)
    assert (out.shape, lse.shape) == (outputs[0].shape, lses[0].shape)
    reference.check((out.flatten(0, -3), lse.mT.flatten(0, -2)), [(q, k, v)], {"causal": True})


def test_merging_ignores_the_output_of_a_part_that_saw_nothing(hardware):
    out, lse = VARLEN.run(sequences([(140, 60)], hardware), **UNMASKED)
    unwritten, blind = filled(out.shape, out, "nan"), torch.full_like(lse, -math.inf)
    merged, merged_lse = tw.ops.merge_attention([unwritten, out], [blind.T, lse.T])
    assert torch.equal(bits(merged), bits(out))
    assert torch.allclose(merged_lse, lse.T, rtol=1e-6)
