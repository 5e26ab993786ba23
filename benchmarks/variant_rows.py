"""Variants of attention beside compiled FlexAttention, and fp8 attention beside bf16."""

import math
from functools import partial

import torch
from attention_rows import TOKENS, WIDTH, Mod, Shape, earlier, flex
from rows import Call, Row, Rows, normal, relative_error
from torch.nn.attention.flex_attention import create_mask

import tilewright as tw

SIZE, LENGTH = 128, 4096
BATCH, HEADS = TOKENS // LENGTH, WIDTH // SIZE
# Three mantissa bits err by about 2.7% in each of q, k, v and the probabilities.
FP8_TOLERANCE = 0.08


def flex_row(options: dict[str, object], score_mod: Mod | None, mask_mod: Mod | None) -> Row:
    """Only visible scores count as operations."""
    qkv, visible = Shape(SIZE, LENGTH).inputs(), BATCH * LENGTH**2
    if mask_mod:
        visible = int(create_mask(mask_mod, BATCH, None, LENGTH, LENGTH, device="cuda").sum())
    ours = partial(tw.ops.attention, *qkv, **options)
    return Row(4 * visible * WIDTH, ours, {"FlexAttention": flex(qkv, score_mod, mask_mod)})


def window_row(width: int) -> Row:
    def recent(b, h, i, j):
        return (j <= i) & (i - j < width)

    return flex_row({"causal": True, "window": (width - 1, 0)}, None, recent)


def softcap_row(cap: float, causal: bool) -> Row:
    def capped(score, b, h, i, j):
        return cap * torch.tanh(score / cap)

    return flex_row({"softcap": cap, "causal": causal}, capped, earlier if causal else None)


def alibi_row(causal: bool) -> Row:
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)

    def sloped(score, b, h, i, j):
        return score - slopes[h] * (i - j if causal else torch.abs(i - j))

    return flex_row({"alibi_slopes": slopes, "causal": causal}, sloped, earlier if causal else None)


def document_row(documents: int) -> Row:
    """Both contestants get the whole mask, causality included, as one function."""
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(1, LENGTH, (BATCH, documents - 1, 1), generator=generator)
    document = (torch.arange(LENGTH) >= starts).sum(1).int().cuda()

    def same_document(b, h, i, j):
        return (j <= i) & (document[b, i] == document[b, j])

    return flex_row({"mask_mod": same_document}, None, same_document)


def learned_bias_row(causal: bool) -> Row:
    """Forward and backward, with a weight for each head and distance."""
    qkv = [x.requires_grad_() for x in Shape(SIZE, LENGTH).inputs()]
    table, dout = normal(HEADS, 2 * LENGTH).float().requires_grad_(), normal(*qkv[0].shape)

    def biased(score, b, h, i, j):
        return score + table[h, i - j + LENGTH]

    def step(forward: Call) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(forward(), [*qkv, table], dout)

    ours = partial(step, partial(tw.ops.attention, *qkv, score_mod=biased, causal=causal))
    # With its default of three stages, the peer's backward pass overflows shared memory.
    peer = partial(step, flex(qkv, biased, earlier if causal else None, bwd_num_stages=2))

    def check(gradients: tuple[torch.Tensor, ...]) -> float:
        return max(map(relative_error, gradients, peer()))

    operations = 3.5 * Shape(SIZE, LENGTH, causal).operations(dout)
    return Row(operations, ours, {"FlexAttention": peer}, check)


def fp8_row(length: int, causal: bool) -> Row:
    """Quantising is not timed. The error is that of the last 1,024 rows of the last head."""
    wide = [normal(TOKENS // length, length, HEADS, SIZE) for _ in range(3)]
    scales = [x.abs().amax().float().reshape(1) / 448 for x in wide]
    narrow = [(x / s).clamp(-448, 448).to(torch.float8_e4m3fn) for x, s in zip(wide, scales)]
    options = dict(zip(("q_scale", "k_scale", "v_scale"), scales), causal=causal)
    ours = partial(tw.ops.attention, *narrow, **options)
    bf16 = partial(tw.ops.attention, *wide, causal=causal)

    def error(result: torch.Tensor, inputs: list[torch.Tensor] = wide) -> float:
        q, k, v = (x[-1, :, -1].double() for x in inputs)
        scores = q[-1024:] @ k.T / math.sqrt(SIZE)
        if causal:
            scores += torch.full_like(scores, -math.inf).triu(length - 1024 + 1)
        return relative_error(result[-1, -1024:, -1], scores.softmax(-1) @ v)

    def note(_: float) -> str:
        stored = [x.float() * scale for x, scale in zip(narrow, scales)]
        return (
            f"error against float64 {error(ours()):.1e}, or {error(ours(), stored):.1e} "
            f"on the quantised inputs; bf16 {error(bf16()):.1e}"
        )

    operations = 4 * TOKENS * length * WIDTH / (2 if causal else 1)
    return Row(operations, ours, {"ops.attention in bf16": bf16}, error, note, FP8_TOLERANCE)


def rows() -> Rows:
    table: Rows = {
        "variant 4k, causal window 1024": partial(window_row, 1024),
        "variant 4k, causal document mask": partial(document_row, 6),
    }
    for name, row in (
        ("variant 4k, soft cap", partial(softcap_row, 50.0)),
        ("variant 4k, ALiBi", alibi_row),
        ("training 4k, learned relative bias", learned_bias_row),
        ("fp8 attention d=128, 16k", partial(fp8_row, 16384)),
    ):
        table[name] = partial(row, False)
        table[f"{name}, causal"] = partial(row, True)
    return table
