"""Partners share the loads that they have in common, and no others, whatever their paths."""

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright.dialect import interpreter
from tilewright.dialect.context import new_context
from tilewright.dialect.interpreter.rings import Ring
from tilewright.dialect.parse import parse
from tilewright.errors import SimulationError
from tilewright.ops.gemm.dense import gemm


@tw.kernel
def walk(a, b, plans, out):
    """A plan is a first tile of `b`, a count of steps, and a stride between tiles."""
    i = tw.grid(plans.shape[0])
    tile, acc = plans[i, 0], tw.zeros((128, 128))
    if tile >= 0:
        for k in range(plans[i, 1]):
            left = a[i * 128 : i * 128 + 128, k % 2 * 64 : k % 2 * 64 + 64]
            acc = tw.dot(left, b[tile, :64, :128], acc)
            tile = (tile + plans[i, 2]) % b.shape[0]
    out[i * 128 : i * 128 + 128, :128] = acc


SHARING = walk.with_options(multicast=True, stages=2)
ALIKE = 0, 3, 1
# Two partners take the programs from both ends: first the last two, and then the first two.
PLANS = {
    "alike": ([ALIKE] * 4, 6),
    "odd": ([ALIKE] * 3, 3),
    "other tiles": ([ALIKE, ALIKE, (1, 3, 1), ALIKE], 3),
    "some tiles": ([ALIKE, ALIKE, (0, 3, 3), ALIKE], 5),
    "shorter": ([ALIKE, ALIKE, (0, 2, 1), ALIKE], 2),
    "longer": ([ALIKE, ALIKE, (0, 5, 1), ALIKE], 3),
    "skipped": ([ALIKE, ALIKE, (-1, 3, 1), ALIKE], 0),
}


def operands(plans):
    random, plans = np.random.default_rng(0), np.array(plans, np.int32)
    shapes = (128 * len(plans), 128), (4, 64, 128)
    a, b = (random.integers(-2, 3, x).astype(np.float16) for x in shapes)
    expected = np.zeros((len(plans), 128, 128), np.float32)
    for i, (first, steps, stride) in enumerate(plans):
        for k in range(steps if first >= 0 else 0):
            left = a[i * 128 :][:128, k % 2 * 64 :][:, :64].astype(np.float32)
            expected[i] += left @ b[(first + k * stride) % 4].astype(np.float32)
    expected = expected.reshape(-1, 128)
    return [a, b, plans, np.full_like(expected, np.nan)], expected


@pytest.fixture(scope="module")
def buffered():
    return SHARING.compile(*operands([ALIKE] * 2)[0], target="sm_90a").ir


def run(text, plans, seed=0):
    arrays, expected = operands(plans)
    interpreter.run(parse(text, "walk", new_context()), arrays, workers=2, seed=seed)
    np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.parametrize("case", PLANS)
def test_copies_are_shared_while_partners_are_in_lockstep(buffered, case, monkeypatch):
    (plans, count), meet, met = PLANS[case], Ring.meet, []
    monkeypatch.setattr(Ring, "meet", lambda *x: met.append(x) or meet(*x))
    run(buffered, plans)
    assert len(met) == 2 * count


@pytest.mark.parametrize(
    ("case", "fault"), [("other tiles", "but its partner shares"), ("longer", "partner")]
)
def test_the_simulator_reports_a_copy_that_is_not_the_same(buffered, case, fault):
    lines = buffered.splitlines()
    place = max(i for i, line in enumerate(lines) if '"tile.multicast"' in line)
    head, tail = lines[place].split(")", 1)
    lines[place] = f"%always = arith.constant true\n{head.rpartition(',')[0]}, %always){tail}"
    with pytest.raises(SimulationError, match=fault):
        run("\n".join(lines), PLANS[case][0])


def test_a_product_shares_an_operand_until_one_block_runs_out(monkeypatch):
    meet, met = Ring.meet, []
    monkeypatch.setattr(Ring, "meet", lambda *x: met.append(x) or meet(*x))
    a, b = (np.random.default_rng(0).integers(-2, 3, (n, 128)).astype("f2") for n in (192, 64))
    out, tiles = np.zeros((192, 64), np.float32), {"BM": 64, "BN": 64, "BK": 64}
    with tw.simulate("sm_90a"):
        gemm.with_options(multicast=True)(a, b.T, out, **tiles, epilogue=None)
    np.testing.assert_array_equal(out, a @ b.T)
    assert len(met) == 2 * 2


def test_results_are_right_on_any_path(device):
    random = np.random.default_rng(1)
    plans = [ALIKE] * (1001 if device == "cuda" else 5)
    for i in random.choice(len(plans), len(plans) // 20 + 1):
        plans[i] = random.integers(-1, 4, 3)
    arrays, expected = operands(plans)
    tensors = [torch.from_numpy(x).to(device) for x in arrays]
    SHARING(*tensors)
    np.testing.assert_array_equal(tensors[-1].cpu(), expected)


@pytest.mark.costly
@pytest.mark.parametrize(("rows", "cluster"), [(1024, 1), (4096, 2)])
def test_only_long_fp8_products_take_clusters(rows, cluster):
    def product():
        a, b = (tw.placeholder((n, 4096), tw.f8e4m3) for n in (rows, 4096))
        tw.ops.matmul(a, b.T)

    assert [x.code.cluster for x in tw.precompile(product, target="sm_90a")] == [cluster]
