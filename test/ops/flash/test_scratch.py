"""The merges use only what attention has written to its scratch arrays."""

import math

import pytest
from ops.flash.backward_cases import on
from ops.flash.storage import DENSE, F32, sequences
from ops.flash.test_shares import TABLE, UNEVEN

from tilewright.ops.flash import forward, shares
from tilewright.runtime.arrays import empty
from tilewright.runtime.replay import replays


@pytest.fixture
def scratch(monkeypatch):
    """The scratch arrays so far, which start as poison."""
    arrays = []

    def poisoned(like, shape, element):
        arrays.append(empty(like, shape, element).fill_(math.nan if element == "f32" else 2**30))
        return arrays[-1]

    for module in forward, shares:
        monkeypatch.setattr(module, "empty", poisoned)
    replays.forget()
    yield arrays
    replays.forget()


@on("cpu", "sm_90a")
@pytest.mark.costly("sm_90a")
def test_every_part_of_a_split_is_written(target, scratch):
    batch = sequences([(200, 390)], "cpu", heads=(1, 1), types=(F32, F32))
    DENSE.check(batch, causal=True, splits=3)
    assert scratch and not any(x.isnan().any() for x in scratch)


@on("cpu", "sm_90a")
@pytest.mark.costly("sm_90a")
def test_unwritten_parts_of_shares_are_not_used(target, scratch, monkeypatch):
    monkeypatch.setattr(forward, "share_programs", lambda *_: 7)
    TABLE.check(sequences(UNEVEN, "cpu", heads=(4, 2)), causal=True)
    assert any(x.isnan().any() for x in scratch)
