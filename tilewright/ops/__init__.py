"""The kernel library. Each op is an ordinary tile program and the code that picks its tiles."""

from tilewright.integrations.dispatch import routed
from tilewright.ops import flash, gemm, moe, quantize, scaled_gemm
from tilewright.ops.mx import MXTensor
from tilewright.runtime.replay import replayed

attention = routed(replayed(flash.attention))
attention_backward = routed(replayed(flash.attention_backward))
dropout_mask = routed(replayed(flash.dropout_mask))
matmul = routed(replayed(gemm.matmul))
merge_attention = routed(replayed(flash.merge_attention))
moe_matmul = routed(replayed(moe.moe_matmul))
paged_attention = routed(replayed(flash.paged_attention))
quantize_mx = routed(replayed(quantize.quantize_mx))
scaled_matmul = routed(replayed(scaled_gemm.scaled_matmul))
varlen_attention = routed(replayed(flash.varlen_attention))
varlen_attention_backward = routed(replayed(flash.varlen_attention_backward))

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
