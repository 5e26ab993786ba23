"""Tilewright's kernels are right in the PTX emulator, and each needs its synchronisation."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
from accuracy import check_attention, check_matmul, normal
from support.emulations import ptx_launches

import tilewright as tw
from tilewright import ops
from tilewright.errors import SimulationError

BF16 = torch.bfloat16


@functools.cache
def matmul_launch(target):
    """Each block has two programs, and each ring goes round."""
    kernel = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "matmul.py"))["matmul"]
    a, b, out = (normal(*shape, dtype=BF16) for shape in [(250, 328), (328, 56), (250, 56)])
    with ptx_launches() as launches, tw.simulate(target, emulate=True):
        kernel(a, b, out, BM=64, BN=64)
    check_matmul(out, a, b)
    return launches[0], (a, b, out)


@pytest.mark.parametrize(
    ("target", "removed", "message"),
    [
        ("sm_80", "cp.async.wait_group", "missing wait"),
        ("sm_80", "cp.async.commit_group", "missing wait"),
        ("sm_80", "bar.sync", "race|missing wait|never written"),
        ("sm_90a", "mbarrier.try_wait", "race|missing wait|never written"),
        ("sm_90a", r"mbarrier.arrive\.shared", "deadlock"),
        ("sm_90a", "expect_tx", "deadlock"),
        ("sm_90a", "wgmma.wait_group", "missing wait"),
        ("sm_90a", "wgmma.fence", "missing fence"),
        ("sm_90a", "fence.proxy", "missing fence"),
        ("sm_90a", "bar.warp.sync", "race"),
        ("sm_90a", "cp.async.bulk.wait_group", "missing wait"),
    ],
)
def test_removing_synchronisation_is_reported(target, removed, message):
    launch, _ = matmul_launch(target)
    with pytest.raises(SimulationError, match=message) as error:
        launch.run_without(launch.lines(removed))
    assert "line" in error.value.message


@pytest.mark.parametrize(("target", "removed"), [("sm_80", "bar.sync"), ("sm_90a", "wait_group")])
def test_removing_the_one_in_the_steady_loop_is_reported(target, removed):
    launch, _ = matmul_launch(target)
    busiest = max(launch.lines(removed), key=launch.report.executions.get)
    for seed in range(2):
        with pytest.raises(SimulationError, match=r"race|missing wait"):
            launch.run_without([busiest], seed)


@pytest.mark.costly("sm_75", "sm_80")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a"])
def test_the_library_s_attention(target):
    dtype = torch.float16 if target == "sm_75" else BF16
    q, k, v = (normal(1, n, 1, 64, dtype=dtype, seed=i) for i, n in enumerate((200, 450, 450)))
    with ptx_launches() as launches, tw.simulate(target, emulate=True):
        results = ops.attention(q, k, v, causal=True, return_lse=True)
    assert launches
    check_attention(results, q, k, v, causal=True)


@pytest.mark.parametrize("target", ["sm_75", "sm_80"])
def test_a_bf16_atomic_stays_within_its_array(target):
    @tw.kernel
    def add(cells, places, olds):
        olds[:128] = tw.atomic_add(cells, places[:128], 1.0)

    cells, olds = torch.zeros(5, dtype=BF16), torch.zeros(128, dtype=BF16)
    with tw.simulate(target, emulate=True):
        add(cells[1:3], torch.arange(128, dtype=torch.int32) % 2, olds)
    assert cells.tolist() == [0, 64, 64, 0, 0]
    assert olds.sort().values.tolist() == [n // 2 for n in range(128)]
