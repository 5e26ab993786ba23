"""`pytest test/ops/flash --attention-rounds 8 -k dealt` runs more random cases on each target."""

import zlib

import pytest
import torch
from ops.flash import reference
from ops.flash.cases import FEATURES, KINDS, Case, deal, options_for
from ops.flash.storage import BF16, F16, Storage, sequences

ROUNDS = {"cpu": 1, "sm_90a": 0, "gfx942": 0, "gfx950": 0, "gpu": 16}
PREFILL = ("causal", "window", "alibi", "tanh", "scale", "sinks", "diagonal", "value_size")
DECODE = tuple(sorted(FEATURES - set(PREFILL)))
E4M3, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def pytest_generate_tests(metafunc):
    if "round_" in metafunc.fixturenames:
        asked = metafunc.config.getoption("--attention-rounds", None)
        cases = [
            pytest.param(target, n, marks=[pytest.mark.gpu] * (target == "gpu"))
            for target, rounds in ROUNDS.items()
            for n in range(max(asked or 0, rounds))
        ]
        metafunc.parametrize(("target", "round_"), cases, indirect=["target"])


def check(case, target, name):
    print(case)
    device, seed = "cuda" if target == "gpu" else "cpu", zlib.crc32(name.encode()) % 10**6
    anything_seen = False
    for lengths in case.storage.batches(case.lengths):
        shapes = {"heads": case.heads, "sizes": case.sizes, "types": case.types}
        batch = sequences(lengths, device, **shapes, seed=seed)
        options = options_for(case, lengths, device, seed)
        fp8_weights = (
            case.storage.entry == "attention"
            and target in ("sm_90a", "gpu")
            and case.types[0].itemsize == 1
            and lengths[0][0] >= 512
            and case.sizes[1] <= 192
        )
        results = case.storage.run(batch, **options)
        reference.check(results, batch, options, fp8_weights)
        anything_seen |= bool(results[0].any())
    assert anything_seen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.costly("large")
def test_a_dealt_case(target, round_, kind):
    check(deal(target, round_, kind), target, f"{target} {round_} {kind}")


# Two compiles show each simulated target every option. Queries are few, since short tiles
# compile several times as fast; dealt cases have the full ones.
@pytest.mark.parametrize(
    ("target", "page", "layout", "dtype"),
    [("sm_90a", 16, "HND", BF16), ("gfx942", 1, "NHD", F16), ("gfx950", 3, "NHD", BF16)],
    indirect=["target"],
)
@pytest.mark.costly("gfx942")
def test_prefill_with_half_of_the_options(target, page, layout, dtype):
    storage, lengths = Storage("paged_attention", page, layout), [(70, 200), (0, 9), (24, 17)]
    check(Case(storage, PREFILL, (dtype, dtype), (2, 1), (32, 16), lengths), target, "prefill")


@pytest.mark.costly("gfx942")
@pytest.mark.parametrize(
    ("target", "entry", "page", "types"),
    [
        ("sm_90a", "attention", 0, (E4M3, E4M3)),
        ("gfx942", "varlen_attention", 0, (E4M3_FNUZ, E4M3_FNUZ)),
        ("gfx950", "paged_attention", 128, (E4M3, E4M3)),
    ],
    indirect=["target"],
)
@pytest.mark.costly("gfx950")
def test_decode_with_the_other_half(target, entry, page, types):
    storage, lengths = Storage(entry, page, v_transposed=True), [(2, 208), (3, 16)]
    check(Case(storage, DECODE, types, (2, 1), (32, 32), lengths), target, "decode")


@pytest.mark.parametrize("kind", KINDS)
def test_four_rounds_deal_everything_to_each_kind(kind):
    cases = [deal("gpu", n, kind) for n in range(4)]
    assert {feature for case in cases for feature in case.features} == FEATURES
    widths = {tuple(min(x.itemsize, 2) for x in case.types) for case in cases}
    assert widths == {(2, 2), (2, 1), (1, 1)}
