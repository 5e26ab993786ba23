"""Two blocks divide a program's rows, unless that could change its result."""

import numpy as np
import pytest
import torch
from support.emulations import ptx_launches

import tilewright as tw

ENDINGS = {
    "plain": (lambda x, rows: x, lambda x: x),
    "numbered": (
        lambda x, rows: x + rows[:, None] - tw.max(x, axis=1)[:, None],
        lambda x: x + np.arange(len(x))[:, None] - x.max(1, keepdims=True),
    ),
}
MIXING = {
    "reduced": lambda x, rows: x - tw.max(x, axis=0),
    "scanned": lambda x, rows: tw.cumsum(x, axis=0),
    "reshaped": lambda x, rows: x.T.reshape(x.shape),
}


@tw.kernel
def product(a, b, out, *, N, ending=ENDINGS["plain"][0], negated=False):
    rows = tw.arange(256)
    m, acc = tw.grid(tw.cdiv(a.shape[0], 256)) * 256, tw.zeros((256, N))
    for k in range(0, a.shape[1], 64):
        left = a[m : m + 256, k : k + 64]
        acc = tw.dot(-left if negated else left, b[k : k + 64, :N], acc)
    out[m : m + 256, :N] = ending(acc, m + rows)


PAIRED = product.with_options(pairs=True)


def operands(columns, depth=200, rows=600, dtype=np.float16):
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, x).astype(dtype) for x in ((rows, depth), (depth, columns)))
    return a, b, np.full((rows, columns), np.nan, np.float32)


@pytest.mark.costly("plain")
@pytest.mark.parametrize("name", ENDINGS)
def test_each_half_has_its_own_rows(device, name):
    (a, b, out), (ending, expected) = operands(128), ENDINGS[name]
    tensors = [torch.from_numpy(x).to(device) for x in (a, b, out)]
    PAIRED(*tensors, N=128, ending=ending)
    np.testing.assert_array_equal(tensors[-1].cpu(), expected(a.astype(np.float32) @ b))


@pytest.mark.costly
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_stay_together(name):
    artifact = PAIRED.compile(*operands(32), N=32, ending=MIXING[name], target="sm_90a")
    assert any("pairs declined" in x for x in artifact.remarks) and artifact.code.cluster == 1


@pytest.mark.costly
@pytest.mark.parametrize(
    ("target", "columns", "transposed", "more", "options", "instruction"),
    [
        ("sm_90a", 128, False, {}, {"roles": True}, "multicast"),
        ("sm_100a", 128, False, {}, {"roles": False}, "mma.cta_group::2"),
        ("sm_100a", 256, False, {}, {"warps": 4}, "mma.cta_group::2"),
        ("sm_100a", 96, True, {}, {}, "mma.cta_group::2"),
        ("sm_100a", 256, True, {}, {"stages": 1}, "mma.cta_group::2"),
        ("sm_100a", 128, True, {"negated": True}, {"warps": 4}, "mma.cta_group::2"),
        ("sm_100a", 64, False, {}, {"roles": True}, "tensor.*multicast"),  # a panel has no halves
    ],
)
def test_a_pair_shares_what_it_has_in_common(
    target, columns, transposed, more, options, instruction
):
    a, b, out = operands(columns - 8, depth=712)  # more dots than barriers
    b = b.T.copy().T if transposed else b
    with tw.simulate(target, emulate=True), ptx_launches() as seen:
        PAIRED.with_options(**options)(a, b, out, N=columns, **more)
    assert seen[0].lines(instruction)
    np.testing.assert_array_equal(out, (-a if more else a).astype(np.float32) @ b)
