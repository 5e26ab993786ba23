"""The examples that use scans and atomics, beside a specialist's kernels."""

import runpy
from functools import partial

import torch
from rows import EXAMPLES, Row, Rows, normal

_TILE = 128, 144  # stream_k's, tuned for its row: with the default it takes a tenth longer


def delta_rule_row(batch: int, tokens: int, heads: int, size: int = 128) -> Row:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # which takes seconds to import

    rule = runpy.run_path(str(EXAMPLES / "gated_delta_rule.py"))["gated_delta_rule"]
    shape = batch, tokens, heads, size
    q, k, v = (torch.nn.functional.normalize(normal(*shape), dim=-1) for _ in range(3))
    g, beta = (scale * torch.rand(shape[:3], device="cuda") for scale in (-0.05, 1))

    def ours() -> torch.Tensor:
        states, out = g.new_zeros(batch, heads, size, size), torch.empty_like(v)
        rule(q, k, v, g, beta, states, out, partial(torch.empty, device="cuda"))
        return out

    peers = {"flash-linear-attention": lambda: chunk_gated_delta_rule(q, k, v, g, beta)[0]}
    return Row(6 * q.numel() * size, ours, peers, tolerance=2e-2)


def stream_k_row(m: int, n: int, k: int) -> Row:
    kernel = runpy.run_path(str(EXAMPLES / "stream_k.py"))["stream_k"]
    a, w, out = normal(m, k), normal(n, k), normal(m, n)
    members = min(-(-m // _TILE[0]), 4)
    teams = torch.cuda.get_device_properties().multi_processor_count // members
    parts = torch.empty(teams, members, 2, *_TILE, device="cuda")
    arrivals = torch.zeros(teams, members, dtype=torch.int32, device="cuda")

    def ours() -> torch.Tensor:
        kernel(a, w, out, parts, arrivals, BN=_TILE[1])
        return out

    return Row(2 * m * n * k, ours, {"cuBLAS": lambda: a @ w.T})


def rows() -> Rows:
    return {
        "gated delta rule, 4 x 4k, 32 heads": partial(delta_rule_row, 4, 4096, 32),
        "stream-K 512 x 2304 x 16384": partial(stream_k_row, 512, 2304, 16384),
    }
