"""Hopper's route for long fp8 queries, on which both dots are fp8."""

import pytest
import torch
from ops.flash import reference
from ops.flash.storage import DENSE, assert_identical, sequences

import tilewright as tw

on_hopper = pytest.mark.parametrize(
    "device", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def fp8_batch(device, keys, sizes=(128, 128), heads=(1, 1), queries=512):
    return sequences(
        [(queries, keys)], device, heads=heads, sizes=sizes, types=[reference.E4M3] * 2
    )


def scales(device, *values):
    return torch.tensor(values, device=device)


@on_hopper
@pytest.mark.parametrize("keys", [1, 128, 260, 600])
@pytest.mark.costly("1-simulator", "600-simulator")
def test_scales_of_any_sign_and_rows_that_see_nothing(device, keys):
    batch = fp8_batch(device, keys, heads=(3, 1))
    options = {
        "causal": True,
        "q_scale": scales(device, 0.7, -0.4, 0),
        "v_scale": 0.02,
        "splits": 1,
    }
    reference.check(DENSE.run(batch, **options), batch, options, fp8_weights=True)


OPTIONS = {
    "plain": lambda device: {"diagonal": 0, "causal": True, "q_scale": 0.7, "k_scale": 1.3},
    "sinks and splits": lambda device: {"sinks": scales(device, 4.0), "splits": 3},
    "dropout": lambda device: {"dropout_p": 0.25, "seed": 7},
    "bias": lambda device: {"bias": torch.linspace(-3, 3, 700, device=device)},
    "mask_mod": lambda device: {"mask_mod": lambda b, h, i, j: i // 200 == j // 300},
    "window and cap": lambda device: {"window": (130, 40), "softcap": 3.0},
    "alibi": lambda device: {"alibi_slopes": scales(device, 0.03), "k_scale": scales(device, -1.0)},
    "huge scores": lambda device: {"scale": 50.0},
}


@on_hopper
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.costly("simulator")
def test_options(device, name):
    batch, options = fp8_batch(device, 700), OPTIONS[name](device)
    reference.check(DENSE.run(batch, **options), batch, options, fp8_weights=True)


@on_hopper
@pytest.mark.parametrize(
    "sizes", [(64, 64), (128, 80), (32, 7), (256, 128), (192, 192), (256, 256)], ids=str
)
@pytest.mark.costly("simulator")
def test_head_sizes(device, sizes):
    batch = fp8_batch(device, 300, sizes, queries=530)
    reference.check(DENSE.run(batch), batch, {}, fp8_weights=True)


@on_hopper
@pytest.mark.costly("simulator")
def test_asking_for_the_lse_changes_no_output(device):
    q, k, v = (x[None] for x in fp8_batch(device, 300)[0])
    with_lse = tw.ops.attention(q, k, v, return_lse=True)
    assert_identical([tw.ops.attention(q, k, v)], with_lse[:1])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_late_keys_count_in_a_long_row(device):
    """The matrix unit's own sums would grow too large to notice them."""
    [(q, k, v)] = fp8_batch(device, 100_000)
    ramp = torch.linspace(1, 8, len(v), device=device)[:, None, None]
    batch = [(q, k, (v.float() + ramp).to(v.dtype))]
    reference.check(DENSE.run(batch, splits=1), batch, {}, fp8_weights=True)
