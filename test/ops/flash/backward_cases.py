"""Batches and options for the tests of attention's gradients, with seven dots or five."""

import math

import pytest
import torch
from accuracy import normal
from ops.flash import gradients
from ops.flash.storage import BF16, DENSE, F32, sequences

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
# Lengths that end inside a tile, rows that a causal mask blinds, and empty sequences.
LENGTHS = [(70, 150), (0, 40), (135, 50), (2, 0), (1, 1)]
LONG = [(700, 1030), (0, 40), (900, 333), (2, 0), (1, 1), (512, 512)]


def on(*targets):
    return pytest.mark.parametrize("target", targets, indirect=True)


def device_of(target):
    return "cuda" if target == "gpu" else "cpu"


def options_named(names, lengths, heads, device):
    batch, (queries, keys) = len(lengths), (max(x) for x in zip(*lengths))

    def values(*shape):
        return normal(*shape, dtype=F32, device=device, seed=5)

    bias = values(batch, heads, queries, keys)
    bias[values(batch, heads, queries, keys).flip(-1) > 1.3] = -math.inf
    bias[:, :, 3::7] = -math.inf
    document = (torch.arange(max(queries, keys), device=device) // 67).int()
    position = (torch.arange(queries + keys, device=device) % 23).int()
    every = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (37, 5)},
        "diagonal": {"diagonal": -3, "window": (None, 70)},
        "scale": {"scale": -0.2},
        "tanh": {"softcap": 1.5},
        "softsign": {"softcap": 2.0, "softcap_kind": "softsign"},
        "alibi": {"alibi_slopes": values(batch, heads).abs() / 30},
        "bias": {"bias": bias},
        "sinks": {"sinks": values(heads) + 2},
        "dropout": {"dropout_p": 0.3, "seed": 2**40 + 7},
        "mask_mod": {"mask_mod": lambda b, h, i, j: document[i] + h % 2 == document[j]},
        "items": {"prefix_len": 20, "token_pos_in_items": position},
        "lse": {"through_lse": True},
    }
    return {key: value for name in names.split("+") for key, value in every[name].items()}


def check(target, storage, names, dtype=BF16, sizes=(32, 32), heads=(4, 2), lengths=None):
    device = device_of(target)
    for each in storage.batches(lengths or (LONG if target == "gpu" else LENGTHS)):
        batch = sequences(each, device, heads=heads, sizes=sizes, types=(dtype, dtype))
        gradients.check(storage, batch, **options_named(names, each, heads[0], device))


def check_huge_ties(target, storage, names, dtype, sizes=(16, 16), splits=1):
    """Some rows give all their keys one huge score, of either sign, and the others are ordinary."""
    lengths, device = [(150, 140), (150, 140) if storage is DENSE else (33, 40)], device_of(target)
    batch = sequences(lengths, device, heads=(2, 1), sizes=sizes, types=(dtype, dtype))
    for q, k, _ in batch:
        q[..., 0], k[..., 0] = 0, 1
    for row, score in enumerate([2.0**12, -(2.0**17), 2.0**24, -(2.0**31), 2.0**60]):
        batch[0][0][70 + row :: 11, 1] = 0
        batch[0][0][70 + row :: 11, 1, 0] = score
    options = options_named(names, lengths, 2, device) | {"scale": 0.25, "splits": splits}
    if "sinks" in options:
        options["sinks"][1] = 2.0**22  # it ties with the keys of some rows
    gradients.check(storage, batch, blind_rows=False, **options)


def check_huge_bias(target, storage, names, dtype, sizes=(16, 16), splits=1):
    """Whole rows have a huge bias, and other rows have it on their first keys, as padding does."""
    lengths, device = [(70, 150), (70, 150) if storage is DENSE else (33, 40)], device_of(target)
    batch = sequences(lengths, device, heads=(2, 1), sizes=sizes, types=(dtype, dtype))
    bias, limits = normal(2, 2, 70, 150, dtype=dtype, device=device), torch.finfo(dtype)
    bias[..., :5] = limits.min
    for row, value in enumerate([limits.min, -1e30, limits.max, -1e9, -3e6, -1e4]):
        bias[:, :, row::11] = value = max(value, limits.min)
        if abs(value) < 1e30:  # float64 would keep scores that the working type rounds away
            for q, _, _ in batch:
                q[row::11] = 0
    options = options_named(names, lengths, 2, device) | {"bias": bias, "splits": splits}
    if "sinks" in options:
        options["sinks"][0] = limits.min  # it ties with the keys of some rows
    gradients.check(storage, batch, blind_rows=False, **options)
