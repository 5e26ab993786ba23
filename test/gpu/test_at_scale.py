"""What only a real GPU can show: many programs to a block, huge offsets, memory and graphs."""

import pytest
import torch
from accuracy import check_attention, check_matmul, normal

import tilewright as tw

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def arrays(*shapes):
    return [normal(*x, dtype=BF16, device="cuda", seed=i) for i, x in enumerate(shapes)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_with_many_programs_to_a_block(size, causal):
    q, k, v = arrays((3, 1111, 14, size), (3, 1300, 2, size), (3, 1300, 2, size))
    results = tw.ops.attention(q, k, v, causal=causal, return_lse=True)
    check_attention(results, q, k, v, causal=causal)
    for _ in range(20):
        assert torch.equal(tw.ops.attention(q, k, v, causal=causal), results[0])


@pytest.mark.parametrize(("m", "n", "k"), [(4096, 4096, 4096), (5000, 3000, 520), (2001, 2003, 99)])
def test_large_matmul(m, n, k):
    a, b = arrays((m, k), (k, n))
    check_matmul(tw.ops.matmul(a, b), a, b)


def test_a_batch_past_the_limit_of_a_grid_axis():
    q, k, v = arrays(*[(70000, 3, 1, 16)] * 3)
    check_attention(tw.ops.attention(q, k, v, return_lse=True), q, k, v)


@pytest.mark.parametrize("offset", [0, 1])
def test_offsets_past_32_bits(offset):
    pool = torch.empty(2**32 + 2**20, dtype=BF16, device="cuda")
    k = pool[offset:].as_strided((2, 200, 1, 64), (2**32, 64, 64, 1))
    q, near = arrays(k.shape, k.shape)
    k.copy_(near)
    assert torch.equal(tw.ops.attention(q, k, k), tw.ops.attention(q, near, near))


def test_attention_needs_no_memory_but_its_results():
    for length in (4096, 32768):
        q, k, v = arrays(*[(1, length, 4, 128)] * 3)
        torch.cuda.reset_peak_memory_stats()
        # What is allocated would include the spare ends of blocks that earlier tests have left.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        out, lse = tw.ops.attention(q, k, v, return_lse=True)
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        assert peak - before == out.nbytes + lse.nbytes
        del out, lse


def test_a_graph_replay_sees_new_inputs():
    q, k, v, other = arrays(*[(1, 300, 2, 128)] * 4)
    expected = tw.ops.attention(other, k, v)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tw.ops.attention(q, k, v)
    q.copy_(other)
    graph.replay()
    assert torch.equal(out, expected)
