import math
import runpy
from pathlib import Path

import pytest
import torch
from launches import launches
from ops.flash import reference
from ops.flash.storage import DENSE, SMALL_PAGES, VARLEN, assert_identical, every_storage, sequences

import tilewright as tw


@every_storage
@pytest.mark.costly("dense", "varlen", "paged128")
def test_the_documented_multi_item_example(hardware, storage):
    """With equal scores and one-hot values, a row's output lists the keys that it sees."""
    q, k, v = sequences([(8, 8)], hardware)[0]
    v[:, 0] = torch.eye(8, 32)
    positions = torch.tensor([0, 1, 2, 0, 1, 0], dtype=torch.int32, device=hardware)
    out, _ = storage.check([(q * 0, k, v)], prefix_len=2, token_pos_in_items=positions)
    seen = [row.nonzero().flatten().tolist() for row in out[:, 0]]
    assert seen == [[0], [0, 1], [0, 1], [0, 1, 3], [0, 1, 3, 4], [0, 1], [0, 1, 6], [0, 1]]


def assert_never_read(storage, device, hidden, **options):
    """A tile that was masked rather than skipped would give 0 * NaN."""
    q, k, v = sequences([(130, 900)], device)[0]
    expected = storage.check([(q, k, v)], splits=1, **options)
    for keys in hidden:
        v[keys] = math.nan
    assert_identical(storage.run([(q, k, v)], splits=1, **options), expected)


@every_storage
@pytest.mark.costly("simulator")
def test_tiles_outside_a_window_are_skipped(device, storage):
    assert_never_read(storage, device, [slice(0, 512)], window=(100, 0))


def item_positions(device, dtype=torch.int32):
    """Of the 770 keys after a prefix of 130. The last 130 are in items from key 650 on."""
    lengths = 520, 200, 1, 2, 47
    return torch.cat([torch.arange(n) for n in lengths]).to(device, dtype)


@pytest.mark.parametrize("storage", [DENSE, SMALL_PAGES], ids=str)
@pytest.mark.costly
def test_tiles_between_a_prefix_and_the_items_are_skipped(device, storage):
    options = {"prefix_len": 130, "token_pos_in_items": item_positions(device)}
    assert_never_read(storage, device, [slice(256, 640)], **options)


@pytest.mark.costly
@pytest.mark.parametrize(
    "options", [{"splits": 3}, {"window": (700, 0)}, {"diagonal": 300}], ids=str
)
def test_items_of_any_type_beside_other_options(hardware, options):
    prefixes = torch.tensor([130, 0, 2**40], device=hardware)
    positions = item_positions(hardware, torch.int64)
    positions[700::31] = torch.tensor([-(2**40), 300, 2**40])
    batch = sequences([(300, 900), (300, 400), (5, 200)], hardware)
    VARLEN.check(batch, prefix_len=prefixes, token_pos_in_items=positions, **options)


def test_multi_item_scoring_is_one_launch():
    q, positions = torch.zeros(1, 4096, 8, 64, dtype=torch.float16), item_positions("cpu")
    items = {"prefix_len": 130, "token_pos_in_items": positions}
    assert len(launches("sm_90a", tw.ops.attention, q, q, q, **items)) == 1


@pytest.mark.costly
def test_tiles_after_the_diagonal_are_skipped(hardware):
    assert_never_read(VARLEN, hardware, [slice(384, 900)], causal=True, diagonal=0)


@pytest.mark.parametrize("storage", [DENSE, SMALL_PAGES], ids=str)
@pytest.mark.costly("simulator", "dense")
def test_tiles_that_a_mask_mod_hides_are_skipped(device, storage):
    hidden = [slice(0, 128), slice(256, 512), slice(768, 900)]
    shown = torch.ones(900, dtype=torch.int32, device=device)
    for keys in hidden:
        shown[keys] = 0
    assert_never_read(storage, device, hidden, mask_mod=lambda b, h, i, j: shown[j] > 0)


@pytest.mark.costly
def test_one_visible_score_keeps_its_tile(hardware):
    def lone(b, h, i, j):
        return (b == 1) & (h == 1) & (i == 133) & (j == 301)

    _, lse = VARLEN.check(sequences([(140, 400)] * 2, hardware), mask_mod=lone)
    assert lse.isfinite().nonzero().tolist() == [[140 + 133, 1]]


def test_mods_with_torch_functions(hardware):
    def score_mod(score, b, h, i, j):
        return torch.where(i > j, 2 * torch.tanh(score), score - torch.abs(i - j) / 64)

    def mask_mod(b, h, i, j):
        return torch.logical_or(torch.minimum(i, j) < 5, ~((i - j).abs() > 50))

    DENSE.check(sequences([(140, 200)], hardware), score_mod=score_mod, mask_mod=mask_mod)


@pytest.mark.costly
def test_mods_with_tilewright_functions(hardware):
    def written_with(library):
        return {"score_mod": lambda x, b, h, i, j: library.where(j > i, library.sigmoid(x), x)}

    batch = sequences([(140, 200)], hardware)
    reference.check(DENSE.run(batch, **written_with(tw)), batch, written_with(torch))


@pytest.mark.costly
def test_a_score_mod_cannot_uncover_masked_scores(hardware):
    batch = sequences([(140, 200), (30, 20)], hardware)
    VARLEN.check(batch, causal=True, score_mod=lambda x, b, h, i, j: torch.tanh(x))


def documents(ids, gains):
    return {
        "mask_mod": lambda b, h, i, j: ids[i] == ids[j],
        "score_mod": lambda score, b, h, i, j: score * gains[h],
    }


def test_new_closures_with_new_arrays_do_not_recompile(interpreted, hardware, compiled):
    def check(length, width):
        ids = torch.arange(length, dtype=torch.int32, device=hardware) // width
        gains = torch.tensor([0.5, width / 50], device=hardware)
        VARLEN.check(sequences([(length, length)], hardware), splits=1, **documents(ids, gains))

    check(160, 50)
    assert compiled
    compiled.clear()
    check(160, 30)
    check(304, 70)
    assert not compiled


@pytest.mark.costly
def test_a_new_captured_number_or_helper_takes_effect():
    batch = sequences([(140, 200)], "cpu")
    for reach, helper in [(3, lambda x: x), (40, lambda x: x), (40, lambda x: -x)]:

        def near(b, h, i, j, reach=reach, helper=helper):
            return helper(i - j) < reach

        DENSE.check(batch, mask_mod=near, splits=1)


@pytest.mark.parametrize("name", ["paged_prefill", "custom_variant"])
def test_the_examples(name, capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"{name}.py"))
    assert example["main"]() == 0
    assert "right" in capsys.readouterr().out
