"""A table alone makes a target: Blackwell's default code, assembled for Hopper."""

import math
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accuracy import assert_accurate, check_matmul, normal, plain_attention
from launches import last_launch
from ops.flash import gradients
from ops.flash.storage import DENSE, LARGE_PAGES, SMALL_PAGES, VARLEN, sequences
from ops.mx_reference import check_scaled_matmul, random_operand

import tilewright as tw
from tilewright.dialect.targets import GPU_TARGETS, SM_120F, Sync
from tilewright.ops.operands import target_of
from tilewright.runtime.arrays import describe

MIXED = replace(SM_120F, name="sm_90a+mma", defaults_from="sm_120f")
BF16 = torch.bfloat16
EXAMPLES = Path(__file__).parents[2] / "examples"
matmul, attention = (runpy.run_path(str(EXAMPLES / f"{x}.py"))[x] for x in ("matmul", "attention"))


@pytest.fixture(autouse=True)
def table(monkeypatch):
    monkeypatch.setitem(GPU_TARGETS, MIXED.name, MIXED)


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, gpu_target):
    """The cases on a GPU are large enough for each block to reuse its rings."""
    where, choose = ("cuda", tw.target) if request.param == "gpu" else ("cpu", tw.simulate)
    with choose(MIXED.name):
        assert target_of(x=describe(torch.zeros(1, device=where))).name == MIXED.name
        yield where


@pytest.mark.parametrize("source", ["example", "library"])
@pytest.mark.parametrize("kernel", [matmul, attention], ids=["matmul", "attention"])
def test_the_code_has_the_tables_instructions(kernel, source):
    is_matmul, arguments = kernel is matmul, {}
    if source == "library":
        a, q = torch.zeros(1024, 1024, dtype=BF16), torch.zeros(1, 200, 1, 64, dtype=BF16)
        call = (tw.ops.matmul, a, a) if is_matmul else (tw.ops.attention, q, q, q)
        kernel, arguments = last_launch(MIXED.name, *call)
    specialiser = kernel.specialiser
    variant = specialiser.variant_on((), arguments or specialiser.example_arguments(), MIXED.name)
    code, ptx = variant.artifact, variant.artifact.code.assembly

    assert set(re.findall(r'instruction = "(\w+)"', code.ir)) == {"mma_m16n8k16"}
    assert set(re.findall(r'route = "(\w+)"', code.ir)) == {"tma"}
    assert "tile.in_role" in code.ir
    for word in (".target sm_90a", "mma.sync", "ldmatrix", "cp.async.bulk.tensor", "mbarrier"):
        assert word in ptx
    assert "wgmma" not in ptx
    assert not is_matmul or "fma." not in ptx  # a softmax has some of its own
    assert (code.spill_bytes, code.remarks) == (0, ())


def test_matmul(device):
    m, n, k = (3000, 4104, 1000) if device == "cuda" else (136, 264, 328)
    a, b = normal(m, k, dtype=BF16, device=device), normal(k, n, dtype=BF16, device=device, seed=1)
    out = a.new_full((m, n), math.nan)
    matmul(a, b, out)
    check_matmul(out, a, b)
    check_matmul(tw.ops.matmul(a, b), a, b)


def test_the_attention_example(device):
    shape = (2, 1500, 12, 128) if device == "cuda" else (1, 200, 1, 128)
    q, k, v = (normal(*shape, dtype=BF16, device=device, seed=seed) for seed in range(3))
    out = torch.full_like(q, math.nan)
    attention(q, k, v, out, 128**-0.5, causal=True)
    exact = plain_attention(q.double(), k.double(), v.double(), causal=True)[0]
    assert_accurate(out, exact, plain_attention(q, k, v, causal=True)[0])


@pytest.mark.parametrize("storage", [DENSE, VARLEN, SMALL_PAGES, LARGE_PAGES], ids=str)
@pytest.mark.costly("paged128", "varlen")
def test_the_librarys_attention(device, storage):
    lengths, heads = ((900, 1100), (32, 4)) if device == "cuda" else ((70, 330), (1, 1))
    storage.check(sequences([lengths] * 2, device, heads=heads, sizes=(64, 64)), causal=True)


def test_attentions_gradients(device):
    lengths, heads = ((500, 700), (8, 2)) if device == "cuda" else ((70, 100), (1, 1))
    gradients.check(DENSE, sequences([lengths], device, heads=heads), causal=True)


def test_scaled_matmul(device):
    a = random_operand(BF16, 70, 320, device=device)
    b = random_operand("mxfp4", 136, 320, device=device, seed=1)
    check_scaled_matmul(tw.ops.scaled_matmul(a, b), a, b)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sync": Sync.MBARRIER}, "has a load role"),
        ({"sync": Sync.COMMIT_GROUP, "roles": ("math",)}, "need mbarriers"),
    ],
)
def test_a_table_needs_ways_to_synchronise_what_it_has(change, message):
    with pytest.raises(tw.Error, match=message):
        replace(MIXED, **change)
