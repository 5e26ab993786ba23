"""DTensors and examples/context_parallel.py on two CPU ranks, which talk over loopback.

The test's process is the first rank. The second runs this file, with the name of a function.
"""

import datetime
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accuracy import FLOOR, check_attention, errors, normal
from ops.flash import gradients
from torch.testing import assert_close

import tilewright as tw

TESTS = Path(__file__).parents[1]
EXAMPLE = str(TESTS.parent / "examples" / "context_parallel.py")


def as_rank(rank, function, store):
    patience = datetime.timedelta(seconds=300)
    files = dist.FileStore(store, 2)
    dist.init_process_group("gloo", store=files, rank=rank, world_size=2, timeout=patience)
    try:
        function()
    finally:
        dist.destroy_process_group()


@pytest.fixture
def on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(function):
        store = str(tmp_path / "store")
        other = subprocess.Popen([sys.executable, __file__, function.__name__, store])
        try:
            as_rank(0, function, store)
            assert other.wait(300) == 0
        finally:
            other.kill()

    return run


def gathered(part, axis):
    parts = [torch.empty_like(part := part.detach().contiguous()) for _ in range(2)]
    dist.all_gather(parts, part)
    return torch.cat(parts, axis)


def sequence():
    return [normal(2, 140, h, 32, dtype=torch.bfloat16, seed=n) for n, h in enumerate((4, 2, 2))]


def ring_forward():
    attention = runpy.run_path(EXAMPLE)["ring_attention"]
    for causal in False, True:
        out, lse = attention(*(x.chunk(2, 1)[dist.get_rank()] for x in sequence()), causal)
        check_attention((gathered(out, 1), gathered(lse, 2)), *sequence(), causal=causal)


def test_a_ring_gives_the_attention_of_the_whole_sequence(on_two_ranks):
    for causal in False, True:  # into the cache, or each rank would compile these
        tw.ops.attention(*sequence(), causal=causal, return_lse=True)
    on_two_ranks(ring_forward)


def ring_training():
    example, batch = runpy.run_path(EXAMPLE), list(zip(*sequence()))
    ring, train = example["ring_attention"], example["train"]

    def own(x):
        return x.chunk(2, 1)[dist.get_rank()]

    incoming = gradients.arriving(batch, through_lse=True)
    dout, dlse = (own(x.unflatten(0, (2, -1))) for x in incoming)
    for causal in False, True:
        inputs = [own(x).requires_grad_() for x in sequence()]
        found = torch.autograd.grad(ring(*inputs, causal), inputs, (dout, dlse.mT))
        exact, plain = (
            gradients.expected(batch, x, incoming, {"causal": causal})
            for x in (torch.float64, torch.bfloat16)
        )
        for name, x in zip("qkv", found):
            error = errors(gathered(x, 1).flatten(0, 1), exact[name]).max()
            assert error <= 3 * errors(plain[name], exact[name]).max() + FLOOR

    tokens = normal(1, 64, 256, dtype=torch.float32)
    losses = train(lambda *x: ring(*x, True)[0], own(tokens), 4, example["over_ranks"])
    alone = train(lambda *x: tw.ops.attention(*x, causal=True), tokens, 4)
    assert losses == pytest.approx(alone, rel=0.01) and losses[-1] < 0.9 * losses[0]


@pytest.mark.costly
def test_a_ring_trains(on_two_ranks):
    on_two_ranks(ring_training)


def relative(table, score, b, h, i, j):
    return score + table[b, h, i - j]


def staggered(b, h, i, j):
    return (b + h + j) % 5 > 0


def with_options(q, k, v, table, bias, slopes, sinks):
    mods = {"score_mod": functools.partial(relative, table), "mask_mod": staggered}
    arrays = {"bias": bias, "alibi_slopes": slopes, "sinks": sinks}
    return tw.ops.attention(q, k, v, dropout_p=0.2, seed=3, return_lse=True, **mods, **arrays)


def dtensors():
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))

    def new(*shapes):
        return [normal(*x, dtype=torch.float32, seed=n) for n, x in enumerate(shapes)]

    def cut(x, axis):
        return distribute_tensor(x, mesh, [Shard(axis)])

    def whole(tensors):
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]

    def step(function, inputs):
        results = function(*(inputs := [x.detach().requires_grad_() for x in inputs]))
        loss = sum(x.sin().sum() for x in whole(results))
        return results[0], whole([*results, *torch.autograd.grad(loss, inputs)])

    fast = torch.compile(with_options, fullgraph=True, backend="aot_eager")
    # Uneven batches, heads, one KV head, KV heads that do not divide, and a sharded sequence.
    cases = (0, 2, True), (2, 2, True), (2, 1, True), (2, 3, False), (1, 2, False)
    for function, (axis, kv_heads, stays) in [
        *((with_options, x) for x in cases),
        (fast, cases[1]),
    ]:
        kv = 3, 20, kv_heads, 16
        inputs = new((3, 20, 6, 16), kv, kv, (3, 6, 40), (3, 1, 20, 20), (6,), (6,))
        sharded = [*(cut(x, axis) for x in inputs[:3]), cut(inputs[3], 1), *inputs[4:]]
        out, found = step(function, sharded)
        assert (out.placements == (Shard(axis),)) == stays
        assert_close(found, step(with_options, inputs)[1], rtol=1e-4, atol=1e-4)

    q, k, v = new((5, 4, 16), (3, 2, 8, 16), (3, 2, 8, 16))
    starts, table, lengths = (torch.tensor(x).int() for x in ([0, 2, 5], [[2, 0], [1, 1]], [11, 4]))
    lists = {"block_table": table, "kv_lens": lengths, "layout": "HND"}
    with torch.no_grad():
        out = tw.ops.paged_attention(*(cut(x, 1) for x in (q, k, v)), starts, **lists)
    assert out.placements == (Shard(1),)
    assert_close(out.full_tensor(), tw.ops.paged_attention(q, k, v, starts, **lists))
    out = tw.ops.varlen_attention(cut(q, 1), q, cut(q, 0), starts, starts)
    assert_close(out.full_tensor(), tw.ops.varlen_attention(q, q, q, starts, starts))
    with pytest.raises(tw.Error, match="matmul got a DTensor"):
        tw.ops.matmul(cut(q, 0), q.mT)


@pytest.mark.costly
def test_dtensors_give_one_devices_results_and_gradients(on_two_ranks):
    on_two_ranks(dtensors)


if __name__ == "__main__":
    as_rank(1, globals()[sys.argv[1]], sys.argv[2])
