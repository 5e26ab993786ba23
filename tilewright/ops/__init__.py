"""The kernel library. Each op is an ordinary tile program and the code that picks its tiles."""

from tilewright.ops.flash import (
    attention,
    attention_backward,
    dropout_mask,
    merge_attention,
    paged_attention,
    varlen_attention,
    varlen_attention_backward,
)
from tilewright.ops.gemm import matmul
from tilewright.ops.moe import moe_matmul
from tilewright.ops.mx import MXTensor
from tilewright.ops.quantize import quantize_mx
from tilewright.ops.scaled_gemm import scaled_matmul

__all__ = [
    "MXTensor",
    "attention",
    "attention_backward",
    "dropout_mask",
    "matmul",
    "merge_attention",
    "moe_matmul",
    "paged_attention",
    "quantize_mx",
    "scaled_matmul",
    "varlen_attention",
    "varlen_attention_backward",
]
