"""Operands gathered through a page table: their results, and their pipeline in the assembly."""

import functools
import re

import numpy as np
import pytest
import torch
from accuracy import check_attention, normal
from support.emulations import emulations

import tilewright as tw
from tilewright.emulators.amdgcn import listing, timing

QUERIES = 129  # the fewest that get the full tile
POOL, PAGE, SIZE = 384, 16, 128  # keys in all, keys in a page, and the head size


@pytest.fixture(params=["gfx942", "gfx950"], autouse=True)
def chip(request):
    with tw.simulate(request.param):
        yield request.param


def prefill(keys, bad=None, without_line=None, pitch=PAGE * SIZE):
    """Checks the library's kernel, and gives its assembly. `bad` entries of the table change once
    the host has checked it, and then stand for pages of zeros."""
    q = normal(QUERIES, 1, SIZE, dtype=torch.bfloat16)
    k, v = (normal(POOL // PAGE, PAGE, 1, SIZE, dtype=q.dtype, seed=seed) for seed in (1, 2))
    if pitch != PAGE * SIZE:  # between pages; only they are ever touched
        room = torch.empty(len(k) * pitch, dtype=q.dtype)
        spread = (
            room.as_strided(k.shape, (pitch, *k.stride()[1:]), n * pitch // 2) for n in (0, 1)
        )
        k, v = (x.copy_(y) for x, y in zip(spread, (k, v)))
    pages = tw.cdiv(keys, PAGE)
    table = torch.from_numpy(np.random.default_rng(keys).permutation(len(k))).int()
    listed = [x[table] for x in (k, v)]
    for x in (k, v):  # the rest of the last page must not matter
        x[table[pages - 1], (keys - 1) % PAGE + 1 :] = torch.nan

    def spoil_table():
        for entry, index in (bad or {}).items():
            table[entry], listed[0][entry], listed[1][entry] = index, 0, 0

    extents = [0, QUERIES], [0, pages], [(keys - 1) % PAGE + 1 if keys else 0]
    of_q, of_k, last = (torch.tensor(x, dtype=torch.int32) for x in extents)
    with emulations(without_line, spoil_table) as runs:
        out, lse = tw.ops.paged_attention(
            q, k, v, of_q, of_k, table, last, causal=True, return_lse=True
        )
    k, v = (x.flatten(0, 1)[None, :keys] for x in listed)
    check_attention((out[None], lse[None]), q[None], k, v, causal=True)
    return runs[-1].assembly


@functools.cache
def assembly_for(chip):
    return prefill(0)


@pytest.mark.costly("gfx950")
def test_each_trip_count():
    """Tiles have 64 keys and the pipeline three or four stages. Four trips are below."""
    for keys in (0, 1, 128, 150, 310, 380):
        prefill(keys)


@pytest.mark.costly("gfx950")
def test_a_bad_page_reads_as_zeros():
    prefill(200, bad={0: -1, 5: POOL // PAGE, 6: 2**31 - 1, 11: -(2**31)})


@pytest.mark.costly
@pytest.mark.parametrize("pitch", [2**25 + 2**23, 2**26, 2**27])
def test_pools_on_either_side_of_32_bit_offsets(pitch):
    """They span 1.8, 2.9 and 5.8 GiB."""
    prefill(380, bad={3: -1, 17: POOL // PAGE}, pitch=pitch)


def test_the_steady_loop(chip):
    assembly = assembly_for(chip)
    assert re.findall(r"vgpr_spill_count: +(\d+)", assembly) == ["0"]
    assert timing.estimate(assembly).share > 0.7
    loop = listing.steady_loop(assembly)
    text = "\n".join(each.text for each in loop)
    # Scalars may wait in lanes from program to program, but none is fetched from there in a trip.
    parked = set(re.findall(r"v_writelane_b32 (v\d+),", assembly))
    assert not [each for each in loop if parked.intersection(each.operands)]
    assert "exec" not in text.replace("vcc, exec", "")  # no lane is ever switched off
    letters = {"v_mfma": "M", "buffer_load.* lds": "K", "buffer_load": "V", "global_load": "i"}
    letters |= {"ds_write": "w", "ds_read": "r", "s_barrier": "|"}
    order = "".join(
        next((letter for name, letter in letters.items() if re.match(name, each.text)), "")
        for each in loop
    )
    if chip == "gfx950":  # both are copied, and the softmax runs under the other group's products
        assert re.sub("[Mri]", "", order) == "||KK||KK" and listing.is_skewed(assembly)
        assert "vmcnt(0)" not in text
        return
    # Both pass through registers, and the next ones load under the products.
    assert re.sub("[Mri]", "", order) == f"|{'w' * 12}|{'V' * 8}"
    products = order.split("|")[-1]
    assert products.index("M") < products.index("V") < products.rindex("V") < products.rindex("M")
    assert products[products.index("M") :].count("r") >= products.count("r") / 2


def test_the_barriers_and_waits_for_memory_are_needed(chip):
    loop = listing.steady_loop(assembly_for(chip))
    barriers = [each for each in loop if each.kind == "barrier"]
    waits = [each for each in loop if "vmcnt" in each.text]
    assert len(barriers) == {"gfx942": 2, "gfx950": 4}[chip]
    # On gfx950 the later waits cover each other, since one of them is for the next indices.
    for guard in (*barriers, *(waits if chip == "gfx942" else waits[:1])):
        with pytest.raises(tw.Error, match=r"race|missing wait"):
            prefill(320 if chip == "gfx942" else 384, without_line=guard.line)


@tw.kernel
def two_products(q, k, v, table, out):
    acc = tw.zeros((128, 32))
    for n in range(0, table.shape[0], 128):
        rows = tw.where(n + tw.arange(128) < table.shape[0], table[n : n + 128], -1)
        scores = tw.dot(q[:128, :32], k[rows, :32].T)
        acc = tw.dot(scores.astype(tw.f16), v[rows, :32], acc)
    out[:128, :32] = acc


@pytest.mark.costly("gfx942")
def test_pages_of_one_row_in_a_pool_past_4_gib():
    """Rows are narrower than the tile. Small integers, so that every sum is exact."""
    random = np.random.default_rng(0)
    pool = np.zeros((2**13 + 100, 2**18), np.float16)  # only the listed rows are ever touched
    k, v = pool[:, :24], pool[:, 24:48]
    rows = random.choice(np.r_[:50, 2**13 - 50 : len(pool)], 600).astype(np.int32)
    q, k[rows], v[rows] = (random.integers(-2, 3, (n, 24)) for n in (128, 600, 600))
    q = np.pad(q, ((0, 0), (0, 8)), constant_values=1)
    rows[[3, 130, 200]] = -1, len(pool), 2**31 - 1
    for count in (4, 132, 596):
        out = np.ones((128, 32), np.float32)
        two_products(q.astype(np.float16), k, v, rows[:count], out)
        good = [row for row in rows[:count] if 0 <= row < len(pool)]
        keys, values = (np.pad(x[good].astype(int), ((0, 0), (0, 8))) for x in (k, v))
        np.testing.assert_array_equal(out, q @ keys.T @ values)
