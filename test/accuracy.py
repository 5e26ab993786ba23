"""References in PyTorch, and the accuracy rule: against float64, at most twice the error of the
plain computation in the working type, plus 1e-5."""

import math

import torch

FLOOR = 1e-5


def normal(*shape, dtype, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed * 7919 + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def product(a, b):
    """In the operands' type. Hosts are slow at 16-bit products, which sum in f32 anyway."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def plain_attention(q, k, v, scale=None, causal=False):
    """The output, the LSE and the norm of each output's terms, every step in the inputs' type."""
    queries, keys = q.shape[1], k.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = product(q, k.mT) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if causal:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        scores = scores.masked_fill(~seen, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    wide = torch.promote_types(q.dtype, torch.float32)
    out, terms = product(weights, v), product(weights**2, v**2).sqrt()
    return out.transpose(1, 2), scores.to(wide).logsumexp(-1), terms.transpose(1, 2)


def errors(result, exact):
    return torch.where(result.double() == exact, 0, (result.double() - exact).abs())


def assert_accurate(result, exact, plain, what="result"):
    assert result.shape == exact.shape, what
    if result.numel():
        error, allowed = errors(result, exact).max(), 2 * errors(plain, exact).max() + FLOOR
        assert error <= allowed, f"{what} is off by {error:.3g}; the rule allows {allowed:.3g}"


def assert_rows_accurate(result, exact, plain, terms=0):
    """The rule for each row, so that small rows cannot hide behind large ones.

    A row's plain error can be zero by luck, so it counts as at least one rounding of the row's
    largest element, or of the terms that were summed where those cancel.
    """
    if result.numel():
        rounding = exact.abs().clamp(min=terms).amax(-1) * torch.finfo(result.dtype).eps / 2
        allowed = 2 * torch.maximum(errors(plain, exact).amax(-1), rounding) + FLOOR
        bad = ~(errors(result, exact).amax(-1) <= allowed)
        assert not bad.any(), f"{int(bad.sum())} rows break the rule, first {bad.nonzero()[0]}"


def check_attention(results, q, k, v, **options):
    exact = plain_attention(q.double(), k.double(), v.double(), **options)
    plain = plain_attention(q, k, v, **options)
    assert (results[0].dtype, results[1].dtype) == (q.dtype, torch.float32)
    for what, *three in zip(("output", "LSE"), results, exact, plain):
        assert_accurate(*three, what)
    assert_rows_accurate(results[0], exact[0], plain[0], exact[2])


def check_matmul(result, a, b, epilogue=lambda x: x):
    exact = epilogue(a.double() @ b.double())
    plain = epilogue(a.float() @ b.float()).to(result.dtype)
    assert_accurate(result, exact, plain)
    assert_rows_accurate(result, exact, plain)
