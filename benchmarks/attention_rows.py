"""Dense attention, forward and backward, and a kernel that the library does not have."""

import math
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from rows import EXAMPLES, Call, Row, Rows, normal, relative_error
from serving_rows import ragged_flashinfer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tilewright as tw

TOKENS, WIDTH = 16384, 2048  # in a batch; heads times head size
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention 2": SDPBackend.FLASH_ATTENTION}

Mod = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Shape:
    size: int
    length: int
    causal: bool = False
    grouped: tuple[int, int] | None = None  # the heads of q, and of k and v

    def __str__(self) -> str:
        length = self.length if self.length % 1024 else f"{self.length // 1024}k"
        heads = ", {}/{} heads".format(*self.grouped) if self.grouped else ""
        return f"d={self.size}, {length}{heads}{', causal' * self.causal}"

    def inputs(self) -> list[torch.Tensor]:
        heads, shared = self.grouped or (WIDTH // self.size,) * 2
        batch = TOKENS // self.length
        return [normal(batch, self.length, x, self.size) for x in (heads, shared, shared)]

    def operations(self, q: torch.Tensor) -> float:
        return 4 * q.numel() * self.length / (2 if self.causal else 1)


def earlier(b, h, i, j):
    return j <= i


def pytorch(peer: str, shape: Shape, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(BACKENDS[peer]):
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in qkv),
            is_causal=shape.causal,
            enable_gqa=bool(shape.grouped),
        )
    return out.transpose(1, 2)


def flex(
    qkv: list[torch.Tensor], score_mod: Mod | None, mask_mod: Mod | None, **options: int
) -> Call:
    """Its block mask is built outside the timing."""
    heads_first = [x.transpose(1, 2).contiguous() for x in qkv]
    batch, length = qkv[0].shape[:2]
    block_mask = mask_mod and create_block_mask(mask_mod, batch, None, length, length, "cuda")
    torch.compiler.reset()  # past its limit on recompiling, Flex would run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda: compiled(*heads_first, score_mod, block_mask, kernel_options=options).transpose(
        1, 2
    )


def forward_row(shape: Shape) -> Row:
    qkv = shape.inputs()
    peers: dict[str, Call] = {"cuDNN": partial(pytorch, "cuDNN", shape, *qkv)}
    if shape.size == 128:
        rows, lengths = [x.flatten(0, 1) for x in qkv], [shape.length] * len(qkv[0])
        peers["FlashInfer"] = ragged_flashinfer(*rows, lengths, shape.causal)
    if (shape.size, shape.length) == (128, 4096):
        peers["FlexAttention"] = flex(qkv, None, earlier if shape.causal else None)
    ours = partial(tw.ops.attention, *qkv, causal=shape.causal)
    return Row(shape.operations(qkv[0]), ours, peers)


def backward_row(shape: Shape) -> Row:
    qkv = shape.inputs()
    out, lse = tw.ops.attention(*qkv, causal=shape.causal, return_lse=True)
    dout, leaves = normal(*out.shape), [x.detach().requires_grad_() for x in qkv]
    theirs = pytorch("cuDNN", shape, *leaves)
    cudnn = partial(torch.autograd.grad, theirs, leaves, dout, retain_graph=True)
    ours = partial(tw.ops.attention_backward, dout, *qkv, out, lse, causal=shape.causal)

    def check(gradients: tuple[torch.Tensor, ...]) -> float:
        return max(map(relative_error, gradients, cudnn()))

    return Row(2.5 * shape.operations(out), ours, {"cuDNN": cudnn}, check)


def sigmoid_row(shape: Shape) -> Row:
    kernel = runpy.run_path(str(EXAMPLES / "sigmoid_attention.py"))["sigmoid_attention"]
    q, k, v = shape.inputs()
    out, scale, bias = torch.empty_like(q), shape.size**-0.5, -math.log(shape.length)

    def ours() -> torch.Tensor:
        kernel(q, k, v, out, scale, bias, causal=shape.causal)
        return out

    def check(result: torch.Tensor) -> float:
        query, key, value = (x[-1, :, -1].float() for x in (q, k, v))
        weights = torch.sigmoid(query @ key.T * scale + bias)
        visible = weights.tril() if shape.causal else weights
        return relative_error(result[-1, :, -1], visible @ value)

    softmax = partial(tw.ops.attention, q, k, v, causal=shape.causal)
    return Row(shape.operations(q), ours, {"ops.attention": softmax}, check)


def both_masks(*sizes: tuple[int, int]) -> list[Shape]:
    return [Shape(*each, causal) for each in sizes for causal in (False, True)]


def table(prefix: str, row: Callable[[Shape], Row], shapes: list[Shape]) -> Rows:
    return {f"{prefix} {shape}": partial(row, shape) for shape in shapes}
