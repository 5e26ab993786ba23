"""The kernel library. Each op is an ordinary tile program and the code that picks its tiles."""

from typing import cast

from tilewright.ops import int4, mods, quantize
from tilewright.ops.dispatch import Function, routed
from tilewright.ops.flash import append, dropout, entry_points, merge
from tilewright.ops.gemm import dense, moe, scaled
from tilewright.ops.int4 import Int4Tensor
from tilewright.ops.mx import MXTensor
from tilewright.runtime.replay.replays import replayed


def _published(plain: Function) -> Function:
    op = routed(cast(Function, replayed(plain, mods.NAMES)))
    op.__module__ = __name__  # where pickle looks for it
    return op


append_to_pages = _published(append.append_to_pages)
attention = _published(entry_points.attention)
attention_backward = _published(entry_points.attention_backward)
dropout_mask = _published(dropout.dropout_mask)
matmul = _published(dense.matmul)
merge_attention = _published(merge.merge_attention)
moe_matmul = _published(moe.moe_matmul)
paged_attention = _published(entry_points.paged_attention)
quantize_int4 = _published(int4.quantize_int4)
quantize_mx = _published(quantize.quantize_mx)
scaled_matmul = _published(scaled.scaled_matmul)
varlen_attention = _published(entry_points.varlen_attention)
varlen_attention_backward = _published(entry_points.varlen_attention_backward)

__all__ = [
    "Int4Tensor",
    "MXTensor",
    "append_to_pages",
    "attention",
    "attention_backward",
    "dropout_mask",
    "matmul",
    "merge_attention",
    "moe_matmul",
    "paged_attention",
    "quantize_int4",
    "quantize_mx",
    "scaled_matmul",
    "varlen_attention",
    "varlen_attention_backward",
]
