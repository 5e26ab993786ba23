"""`pytest test/attention/test_combinations.py --attention-rounds 40` runs more of them."""

import zlib

import pytest
from attention import reference
from attention.cases import HANDS, KINDS, deal, options_for
from attention.storage import sequences

ROUNDS = {"cpu": 4, "sm_90a": 1, "gfx942": 1, "gfx950": 1, "gpu": 16}


def pytest_generate_tests(metafunc):
    if "round_" in metafunc.fixturenames:
        asked = metafunc.config.getoption("--attention-rounds", None)
        cases = [
            pytest.param(target, n, marks=[pytest.mark.gpu] * (target == "gpu"))
            for target, rounds in ROUNDS.items()
            for n in range(asked or rounds)
        ]
        metafunc.parametrize(("target", "round_"), cases, indirect=["target"])


@pytest.mark.parametrize("kind", KINDS)
def test_combination(target, round_, kind):
    case, device = deal(target, round_, kind), "cuda" if target == "gpu" else "cpu"
    print(case)
    seed = zlib.crc32(f"{target} {round_} {kind}".encode()) % 10**6
    anything_seen = False
    for lengths in case.storage.batches(case.lengths):
        shapes = {"heads": case.heads, "sizes": case.sizes, "types": case.types}
        batch = sequences(lengths, device, **shapes, seed=seed)
        options = options_for(case, lengths, device, seed)
        fp8_weights = (
            kind == "dense"
            and target in ("sm_90a", "gpu")
            and case.types[0].itemsize == 1
            and lengths[0][0] >= 512
        )
        results = case.storage.run(batch, **options)
        reference.check(results, batch, options, fp8_weights)
        anything_seen |= bool(results[0].any())
    assert anything_seen


@pytest.mark.parametrize(("name", "rounds"), ROUNDS.items())
def test_the_deal_leaves_nothing_out(name, rounds):
    everything = {feature for hand in HANDS for feature in hand}
    for kinds in [[kind] for kind in KINDS] if rounds >= 4 else [KINDS]:
        cases = [deal(name, n, kind) for n in range(rounds) for kind in kinds]
        assert {feature for case in cases for feature in case.features} == everything
        widths = {tuple(min(x.itemsize, 2) for x in case.types) for case in cases}
        assert widths == {(2, 2), (2, 1), (1, 1)}
    pages = [deal(name, n, kind).storage for n in range(rounds) for kind in KINDS[2:]]
    assert {storage.layout for storage in pages} == {"NHD", "HND"}
