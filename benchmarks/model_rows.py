"""The shapes that deployed models run: linear layers, dense and paged attention, and experts."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flashinfer
import torch
from attention_rows import BACKENDS
from rows import Call, Row, Rows, normal, relative_error
from serving_rows import TYPES, offsets, workspace
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tilewright as tw

_PAGE = 16


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int


MODELS = {
    "Llama 3.2 1B": Model(2048, 8192, 32, 8, 64),
    "Llama 3.2 3B": Model(3072, 8192, 24, 8, 128),
    "Llama 3 70B": Model(8192, 28672, 64, 8, 128),
    "Qwen2.5 7B": Model(3584, 18944, 28, 4, 128),
    "Qwen2.5 32B": Model(5120, 27648, 40, 8, 128),
    "Mistral NeMo": Model(5120, 14336, 32, 8, 128),
    "Gemma 2 9B": Model(3584, 14336, 16, 8, 256),
    "Phi-3 mini": Model(3072, 8192, 32, 32, 96),
}


def product_row(make: Callable[[], tuple[torch.Tensor, torch.Tensor]]) -> Row:
    a, b = make()
    operations = 2 * a.numel() * b.shape[-1]
    return Row(operations, partial(tw.ops.matmul, a, b), {"cuBLAS": lambda: a @ b})


def linear_row(m: int, n: int, k: int) -> Row:
    return product_row(lambda: (normal(m, k), normal(n, k).T))


def _sdpa(peer: str, *qkv: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(BACKENDS[peer]):
        by_heads, is_grouped = (x.transpose(1, 2) for x in qkv), qkv[0].shape[2] != qkv[1].shape[2]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_heads, enable_gqa=is_grouped, **options).transpose(1, 2)


def _in_window(window: int, length: int) -> Callable[..., torch.Tensor]:
    blocks = create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j < window), None, None, length, length, "cuda"
    )
    torch.compiler.reset()  # past its limit on recompiling, Flex would run uncompiled
    attend = partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    return lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv), enable_gqa=True).transpose(1, 2)


def attention_row(
    sizes: tuple[int, ...],
    training: bool,
    *,
    causal: bool = False,
    bias: bool = False,
    dropout: float = 0.0,
    window: int = 0,
) -> Row:
    """`sizes` are the batch, the length, both counts of heads, and one or two head sizes."""
    batch, length, heads, kv_heads, *widths = sizes
    shapes = (heads, widths[0]), (kv_heads, widths[0]), (kv_heads, widths[-1])
    qkv = [normal(batch, length, *x).requires_grad_(training) for x in shapes]
    added = normal(1, heads, length, length) if bias else None
    names = list(BACKENDS)[: 1 if bias or len(widths) > 1 else None]
    theirs = {"is_causal": causal, "attn_mask": added, "dropout_p": dropout}
    peers: dict[str, Any] = {name: partial(_sdpa, name, **theirs) for name in names}
    options: dict[str, Any] = {"causal": causal, "bias": added}
    if window:
        peers, options["window"] = {"FlexAttention": _in_window(window, length)}, (window - 1, 0)
    if dropout:
        options |= {"dropout_p": dropout, "seed": 1}
    arriving = normal(batch, length, heads, widths[-1])

    def step(attend: Callable[..., torch.Tensor]) -> Call:
        if training:
            return lambda: torch.autograd.grad(attend(*qkv), qkv, arriving)[0]
        return partial(attend, *qkv)

    def with_our_mask(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        kept = tw.ops.dropout_mask(q, (batch, heads, length, length), dropout_p=dropout, seed=1)
        scores = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) / math.sqrt(widths[0])
        return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1) * kept / (1 - dropout), v.float())

    check = (lambda result: relative_error(result, step(with_our_mask)())) if dropout else None
    seen = window or length / (1 + causal)
    operations = 2 * batch * heads * length * seen * (widths[0] + widths[-1])
    ours, others = step(partial(tw.ops.attention, **options)), map(step, peers.values())
    return Row(operations * (3.5 if training else 1), ours, dict(zip(peers, others)), check)


def paged_row(queries: list[int], keys: list[int], heads: tuple[int, ...] = (32, 8, 128)) -> Row:
    counts = [tw.cdiv(x, _PAGE) for x in keys]
    q = normal(sum(queries), heads[0], heads[2])
    pools = tuple(normal(sum(counts), _PAGE, *heads[1:]) for _ in range(2))
    order = torch.randperm(sum(counts), device="cuda").int()
    last = order.new_tensor([(x - 1) % _PAGE + 1 for x in keys])
    table, peers = (offsets(queries), offsets(counts), order, last), {}
    for name in "fa2", "fa3":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend=name)
        wrapper.plan(*table, *heads, _PAGE, causal=True, **TYPES)
        peers[f"FlashInfer {name}"] = partial(wrapper.run, q, pools)
    scores = sum(m * n - m * (m - 1) // 2 for m, n in zip(queries, keys))
    ours = partial(tw.ops.paged_attention, q, *pools, *table, causal=True)
    return Row(4 * scores * heads[0] * heads[2], ours, dict(peers))


def grouped_experts(a: torch.Tensor, w: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """PyTorch's grouped product, with the sorting, gathering and scattering that ours includes."""
    experts, order = ids.flatten().sort()
    numbers = torch.arange(len(w), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, numbers, right=True).int()
    out = torch._grouped_mm(a[order // ids.shape[1]], w.mT, ends)
    return torch.empty_like(out).index_copy(0, order, out).unflatten(0, ids.shape)


def experts_row(experts: int, n: int, k: int, choices: int, tokens: int, training: bool) -> Row:
    leaves = [normal(*x).requires_grad_(training) for x in ((tokens, k), (experts, n, k))]
    ids = torch.rand(tokens, experts, device="cuda").topk(choices).indices.int()
    arriving = normal(tokens, choices, n)

    def step(layer: Callable[..., torch.Tensor]) -> Call:
        if training:
            return lambda: torch.autograd.grad(layer(*leaves, ids), leaves, arriving)[1]
        return partial(layer, *leaves, ids)

    operations = 2 * tokens * choices * n * k * (3 if training else 1)
    return Row(operations, step(tw.ops.moe_matmul), {"grouped bf16": step(grouped_experts)})


def _spread(count: int, least: int, most: int) -> list[int]:
    draw = random.Random(count)
    return [round(math.exp(draw.uniform(math.log(least), math.log(most)))) for _ in range(count)]


def _linear_rows() -> Rows:
    weights, heights = (
        ((6144, 4096), (4096, 14336), (28672, 4096)),
        (1, 16, 64, 128, 256, 512, 2048),
    )
    table: Rows = {
        f"linear {m} x {n} x {k}": partial(linear_row, m, n, k) for n, k in weights for m in heights
    }
    others = {
        "linear, input gradient": lambda: (normal(8192, 14336), normal(14336, 4096)),
        "linear, weight gradient": lambda: (normal(8192, 14336).T, normal(8192, 4096)),
        "128 products of 64 x 512 x 128": lambda: (normal(128, 64, 128), normal(128, 128, 512)),
    }
    return table | {name: partial(product_row, make) for name, make in others.items()}


def _attention_rows() -> Rows:
    cases: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
        "Llama 8k": ((2, 8192, 32, 8, 128), {"causal": True}),
        "GPT-2 1k": ((32, 1024, 12, 12, 64), {"causal": True}),
        "ViT 197": ((512, 197, 12, 12, 64), {}),
        "BERT 512 with dropout": ((96, 512, 12, 12, 64), {"dropout": 0.1}),
        "T5 1k with a bias": ((32, 1024, 16, 16, 64), {"bias": True}),
        "DeepSeek 192/128 4k": ((1, 4096, 64, 64, 192, 128), {"causal": True}),
        "Gemma d=256 4k": ((4, 4096, 16, 8, 256), {"causal": True}),
        "video 32760": ((1, 32760, 12, 12, 128), {}),
        "gpt-oss window 128": ((2, 8192, 64, 8, 64), {"causal": True, "window": 128}),
    }
    return {
        f"{kind} {name}": partial(attention_row, sizes, kind == "training", **options)
        for name, (sizes, options) in cases.items()
        for kind in ("forward", "training")
    }


def _paged_rows() -> Rows:
    even = (1, 1024), (1, 32768), (8, 8192), (20, 4096), (256, 512)
    cases = {f"decode {count} x {keys}": ([1] * count, [keys] * count) for count, keys in even} | {
        "decode 48 x 100 to 32k": ([1] * 48, _spread(48, 100, 32768)),
        "decode one of 100k among 31 of 500": ([1] * 32, [100_000] + [500] * 31),
        "speculative 32 x 4 queries, 1k to 8k": ([4] * 32, _spread(32, 1000, 8192)),
        "chunk of 512 after 16k": ([512], [16384]),
        "chunk of 2048 with 63 decodes": ([2048] + [1] * 63, [6000, *_spread(63, 200, 8192)]),
        "prefill 1 x 512": ([512], [512]),
        "prefill 40 x 20 to 600": (_spread(40, 20, 600),) * 2,
    }
    return {name: partial(paged_row, *lengths) for name, lengths in cases.items()}


def rows() -> Rows:
    return _linear_rows() | _attention_rows() | _paged_rows()


def expert_rows() -> Rows:
    """With one product of a vocabulary's size, on which cuBLAS is slow. No mean counts these."""
    table: Rows = {"linear 4096 x 50257 x 768": partial(linear_row, 4096, 50257, 768)}
    for name, *sizes in ("Qwen3 30B", 128, 1536, 2048, 8), ("Mixtral", 8, 28672, 4096, 2):
        for tokens in 8, 256, 4096:
            table[f"experts of {name}, {tokens} tokens"] = partial(
                experts_row, *sizes, tokens, False
            )
        table[f"training experts of {name}, 4096 tokens"] = partial(experts_row, *sizes, 4096, True)
    return table


def drawn_rows(seed: int = 1, count: int = 20) -> Rows:
    """Once a draw has guided a choice, take another seed."""
    draw, table = random.Random(seed), Rows()
    while len(table) < count:
        name, model = draw.choice(list(MODELS.items()))
        heads, size = model[2:], round(2 ** draw.uniform(0, 12))
        kind = draw.choice(["linear", "linear", "forward", "training", "decode"])
        if kind == "linear":
            qkv = (model.heads + 2 * model.kv_heads) * model.head_size
            weights = (qkv, model.hidden), (2 * model.intermediate, model.hidden), model[:2]
            n, k = draw.choice(weights)
            table[f"{name}: linear {size} x {n} x {k}"] = partial(linear_row, size, n, k)
        elif kind != "decode":
            length = draw.randint(300, 12000)
            sizes = tw.cdiv(12000, length), length, *heads
            row = partial(attention_row, sizes, kind == "training", causal=True)
            table[f"{name}: {kind} {sizes[0]} x {length}"] = row
        elif model.head_size.bit_count() == 1:  # FlashInfer has no others
            keys = _spread(tw.cdiv(size, 32), 200, 16384)
            row = partial(paged_row, [1] * len(keys), keys, heads)
            table[f"{name}: decode {len(keys)} x 200 to 16k"] = row
    return table
